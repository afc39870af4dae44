"""Small inputs of the kinds that break sparse libraries, with answers worked out by hand."""

import itertools
import math

import pytest
import torch
from helpers import FLOATS, assert_near, by_x, on_x_axis, short_name

import torchsparse3d as ts3
import torchsparse3d.nn as spnn
import torchsparse3d.nn.functional as F

LOW = pytest.mark.parametrize("low", FLOATS[:2], ids=short_name)
EACH_AXIS = pytest.mark.parametrize("axis", range(3))


def conv(x, kernel=3, **options):
    """One channel and weights of 1."""
    kernel = (kernel,) * 3 if isinstance(kernel, int) else kernel
    return F.conv3d(x, torch.ones(1, 1, *kernel).to(x.device), **options)


def at(cells, device, **options):
    """Ones at the given (x, y, z), in sample 0."""
    coords = torch.tensor([[0, *cell] for cell in cells])
    return ts3.SparseTensor(torch.ones(len(coords), 1), coords, **options).to(device)


def values(x):
    return (x.feats if isinstance(x, ts3.SparseTensor) else x).detach().cpu().flatten().tolist()


def line(positions, device):
    return torch.tensor([[x, 0, 0] for x in positions], dtype=torch.float32).to(device)


def ones_layer(device, bias=False):
    layer = spnn.Conv3d(1, 1, bias=bias, device=device)
    torch.nn.init.ones_(layer.weight)
    return layer


class TestMixedPrecision:
    @LOW
    def test_backward_outside_the_autocast_block(self, device, low):
        x, layer = on_x_axis([0, 1], device=device), ones_layer(device)
        x.feats.requires_grad_()
        with torch.autocast(device, low):
            out = layer(x)
        assert (values(out), out.dtype) == ([2, 2], low)
        out.feats.sum().backward()
        assert values(x.feats.grad) == [2, 2]
        expected = torch.zeros(1, 1, 3, 3, 3)
        expected[0, 0, :, 1, 1] = torch.tensor([1, 2, 1])
        torch.testing.assert_close(layer.weight.grad.cpu(), expected, rtol=0, atol=0)

    @LOW
    @pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
    @pytest.mark.parametrize("bias", [False, True])
    def test_evaluating_then_training_on_one_tensor(self, device, low, mode, bias):
        x, layer = on_x_axis([0, 1], device=device), ones_layer(device, bias)
        if bias:
            torch.nn.init.constant_(layer.bias, 0.5)
        with torch.autocast(device, low):
            with mode():
                evaluated = layer.eval()(x)
            trained = layer.train()(x)
        assert values(evaluated) == values(trained) == [2 + bias / 2] * 2
        assert evaluated.dtype == trained.dtype == low
        trained.feats.sum().backward()
        assert values(layer.weight.grad[0, 0, :, 1, 1]) == [1, 2, 1]

    def test_an_overflow_reaches_the_grad_scaler(self, device):
        layer, scaler = ones_layer(device), torch.amp.GradScaler(device, init_scale=2.0**20)
        with torch.autocast(device, torch.float16):
            out = layer(on_x_axis([0, 1], device=device))
        scaler.scale(out.feats.float().sum()).backward()
        scaler.step(torch.optim.SGD(layer.parameters(), 1.0))
        scaler.update()
        assert scaler.get_scale() == 2**19 and (layer.weight == 1).all()

    def test_batch_norm_of_equal_half_rows(self, device):
        x = on_x_axis(range(4), [3] * 4, device).half()
        x.feats.requires_grad_()
        out = spnn.BatchNorm(1, device=device)(x)
        out.feats.sum().backward()
        assert values(out) == [0] * 4 and x.feats.grad.isfinite().all()

    def test_a_half_sum_does_not_stall(self, any_device):
        ones = torch.ones(4096, 3, dtype=torch.float16).to(any_device)
        assert values(F.voxelize(ones, ones, 2.0).voxels) == [1] * 3

    def test_half_points_are_measured_in_float32(self, any_device):
        distance = F.nn_distance(line([0], any_device).half(), line([300], any_device).half()).dist1
        assert (values(distance), distance.dtype) == ([90000], torch.float32)


class TestConvolution:
    def test_a_transposed_layer_returns_in_the_first_row_order(self, any_device):
        coarse = conv(on_x_axis([4, 0, 1], [4, 1, 2], any_device), 2, stride=2)
        assert by_x(coarse) == {0: 3, 2: 4}
        fine = conv(coarse.replace_feats(coarse.feats * 2), 2, stride=2, transposed=True)
        assert list(by_x(fine).items()) == [(4, 8), (0, 6), (1, 6)]

    def test_a_transposed_layer_on_a_fresh_voxel(self, any_device):
        x = on_x_axis([0], [3], any_device)
        out = conv(x, 2, stride=2, transposed=True, generative=True)
        assert values(out) == [3] * 8
        assert out.coords.cpu()[:, 1:].tolist() == [*map(list, itertools.product((0, 1), repeat=3))]
        with pytest.raises(ValueError, match=r"target=.*generative=True"):
            conv(x, 2, stride=2, transposed=True)

    def test_each_kernel_has_its_own_map(self, any_device):
        x = on_x_axis([0, 1], device=any_device)
        assert values(conv(x, (1, 3, 3))) == [1, 1]
        assert values(conv(x, 3)) == [2, 2]
        assert values(conv(x, 3, dilation=2)) == [1, 1]

    def test_a_diagonal_is_halved(self, any_device):
        out = conv(at([(i, i, i) for i in range(16)], any_device), 2, stride=2)
        assert out.coords.cpu().tolist() == [[0, j, j, j] for j in range(8)]
        assert values(out) == [2] * 8

    @pytest.mark.parametrize(("start", "end"), [(0, 0), (17, 1), (-1, -1), (-17, -2)])
    def test_one_voxel_survives_four_strides(self, any_device, start, end):
        x = on_x_axis([start], device=any_device)
        for _ in range(4):
            x = conv(x, 2, stride=2)
        assert (by_x(x), x.stride) == ({end: 1}, (16, 16, 16))

    def test_outputs_are_clipped_to_the_dense_shape(self, any_device):
        out = conv(on_x_axis([7], device=any_device, spatial_shape=8), 3, stride=2, padding=1)
        assert (out.coords.cpu().tolist(), out.spatial_shape) == ([[0, 3, 0, 0]], (4, 4, 4))

    def test_a_regular_even_kernel(self, any_device):
        x, weight = at([(1, 1, 1)], any_device, spatial_shape=3), torch.arange(1.0, 9)
        weight = weight.view(1, 1, 2, 2, 2).to(any_device)
        out = F.conv3d(x, weight, padding=0, generative=True)
        assert values(out) == values(out.dense()) == [8, 7, 6, 5, 4, 3, 2, 1]

    def test_a_kernel_wider_than_the_volume(self, any_device):
        x = on_x_axis([0], device=any_device, spatial_shape=(9, 2, 9))
        with pytest.raises(ValueError, match="axis y, extent 2 with kernel size 3, stride 2"):
            conv(x, 3, stride=2, padding=0)

    def test_eight_times_as_many_outputs_as_inputs(self, any_device):
        x = at([(4 * i + 1, 1, 1) for i in range(1000)], any_device)
        assert values(conv(x, 3, stride=2, padding=1)) == [1] * 8000

    @EACH_AXIS
    def test_the_kernel_is_not_flipped(self, any_device, axis):
        x = at([(0, 0, 0), [int(a == axis) for a in range(3)]], any_device)
        x.feats = torch.tensor([[1.0], [10.0]]).to(any_device)
        weight = torch.zeros(1, 1, 3, 3, 3)
        weight[(0, 0, *(slice(None) if a == axis else 1 for a in range(3)))] = torch.tensor(
            [2, 3, 5]
        )
        assert values(F.conv3d(x, weight.to(any_device))) == [53, 32]

    def test_weights_are_out_by_in(self, any_device):
        x = on_x_axis([0]).replace_feats(torch.tensor([[1.0, 0.0]])).to(any_device)
        weight = torch.tensor([[1.0, 2], [3, 4]]).view(2, 2, 1, 1, 1).to(any_device)
        assert values(F.conv3d(x, weight)) == [1, 3]

    def test_groups(self, any_device):
        x = on_x_axis([0]).replace_feats(torch.tensor([[1.0, 10.0]])).to(any_device)
        weight = torch.tensor([2.0, 3.0]).view(2, 1, 1, 1, 1).to(any_device)
        assert values(F.conv3d(x, weight, groups=2)) == [2, 30]

    def test_a_target(self, any_device):
        x, target = on_x_axis([0], device=any_device), on_x_axis([1, 5], device=any_device)
        assert list(by_x(conv(x, target=target)).items()) == [(1, 1), (5, 0)]

    def test_rows_keep_their_order_and_samples_stay_apart(self, any_device):
        coords = torch.tensor([[1, 5, 0, 0], [0, 3, 0, 0], [1, 2, 0, 0]])
        out = conv(ts3.SparseTensor(torch.tensor([[1.0], [2], [4]]), coords).to(any_device))
        assert (out.coords.cpu().tolist(), values(out)) == (coords.tolist(), [1, 2, 4])
        assert list(by_x(out.unbind()[1])) == [5, 2]

    def test_duplicates(self, any_device):
        with pytest.raises(ValueError, match=r"\(0, 0, 0, 0\).*voxelize"):
            conv(on_x_axis([0, 0, 1], device=any_device))

    def test_no_voxels_give_zero_gradients(self, any_device):
        layer = spnn.Conv3d(1, 3, bias=True).to(any_device)
        out = layer(on_x_axis([], device=any_device))
        out.feats.sum().backward()
        assert out.feats.shape == (0, 3)
        assert values(layer.weight.grad) + values(layer.bias.grad) == [0] * 84

    @pytest.mark.parametrize("dtype", FLOATS, ids=short_name)
    def test_twenty_runs_are_bitwise_equal(self, kernel_device, dtype):
        block = at(itertools.product(range(8), repeat=3), "cpu").coords
        feats = torch.randn(512, 32).to(kernel_device, dtype).requires_grad_()
        weight = (torch.randn(32, 32, 3, 3, 3) / 30).to(feats).requires_grad_()

        def run():
            x = ts3.SparseTensor(feats, block.to(kernel_device))
            out = F.conv3d(F.conv3d(x, weight), weight, stride=2)
            grads = torch.autograd.grad(out.feats, (feats, weight), out.feats.detach())
            return out.coords, out.feats, *grads

        first = run()
        assert all(all(map(torch.equal, run(), first)) for _ in range(19))


class TestTensor:
    def test_sum_by_coordinate(self, any_device):
        total = on_x_axis([0, 1], [1, 2], any_device) + on_x_axis([1, 2], [10, 20], any_device)
        assert by_x(total) == {0: 1, 1: 12, 2: 20}

    def test_empty_samples_count(self, any_device):
        x = on_x_axis([0], [2], any_device, batch_size=3)
        for result in (x.dense(), F.global_avg_pool(x), F.global_max_pool(x)):
            assert values(result) == [2, 0, 0]
        assert F.roi_pool3d(x, torch.zeros(0, 7).to(any_device), 2).shape == (0, 1, 2, 2, 2)

    def test_trailing_zeros_survive_the_round_trip(self, any_device):
        volume = torch.tensor([0.0, 0, 2, 0, 0]).view(1, 1, 5, 1, 1).to(any_device)
        assert values(ts3.SparseTensor.from_dense(volume).dense()) == [0, 0, 2, 0, 0]

    def test_prune(self, any_device):
        x = on_x_axis([0, 1, 2], [1, 2, 3], any_device)
        x.feats.requires_grad_()
        out = F.prune(x, torch.tensor([True, False, True]).to(any_device))
        out.feats.sum().backward()
        assert (values(out), values(x.feats.grad)) == ([1, 3], [1, 0, 1])


class TestVoxelization:
    @pytest.mark.parametrize("dtype", FLOATS, ids=short_name)
    @pytest.mark.parametrize("count", [2, 3], ids=["all valid", "one outside"])
    def test_a_mean(self, any_device, dtype, count):
        points = line([0.25, 0.75, 9][:count], any_device)
        feats = torch.tensor([[1], [3], [50]], dtype=dtype)[:count].to(any_device)
        x, rows = F.voxelize(points, feats, 1.0, point_range=(0, 0, 0, 4, 4, 4))
        assert (values(x), x.dtype, values(rows)) == ([2], dtype, [0, 0, -1][:count])

    def test_spvoxelize_skips_negative_rows(self, any_device):
        feats = torch.tensor([[1.0], [3], [10], [99]]).to(any_device).requires_grad_()
        rows = torch.tensor([0, 0, 1, -1]).to(any_device)
        out = F.spvoxelize(feats, rows, F.spcount(rows, 2))
        out.sum().backward()
        assert (values(out), values(feats.grad)) == ([2, 10], [0.5, 0.5, 1, 0])

    def test_a_later_call_leaves_an_earlier_result(self, any_device):
        a, b = line([0.5, 2.5], any_device), line([7.5], any_device)
        first, second = F.voxelize(a, a, 1.0).voxels, F.voxelize(b, b, 1.0).voxels
        assert (by_x(first), by_x(second)) == ({0: 0.5, 2: 2.5}, {7: 7.5})
        assert (values(a[:, 0]), values(b[:, 0])) == ([0.5, 2.5], [7.5])

    def test_interpolation(self, any_device):
        point = torch.tensor([[0.75, 0.5, 0.5]]).to(any_device)
        assert values(F.devoxelize(on_x_axis([0, 1], [0, 10], any_device), point, 1.0)) == [2.5]


CROWDED = {
    "voxelize": lambda p: F.voxelize(p, p, 1.0).voxels.feats,
    "chamfer": lambda p: F.chamfer_distance(p[1:], p[:1]),
    "roiaware": lambda p: F.roiaware_pool3d(
        p, p, p.new_tensor([[0, 0, 0, 4, 4, 4, 0]] * 20), 1, mode="mean"
    ),
    "roi_align": lambda p: F.roi_align3d(
        p[:9].view(1, 1, 3, 3, 3), torch.cat([p[:500, :1] * 0, p[:500], p[:500] + 1], 1), 2
    ),
}


@pytest.mark.parametrize("name", CROWDED)
def test_a_crowded_sum_repeats_under_the_deterministic_flag(device, name, deterministic):
    points = torch.rand(10_000, 3, device=device, requires_grad=True)

    def run():
        out = CROWDED[name](points)
        return out, *torch.autograd.grad(out.sin().sum(), points)

    first = run()
    assert all(all(map(torch.equal, run(), first)) for _ in range(19))


class TestDistances:
    def test_one_point_each(self, any_device):
        nearest = F.nn_distance(line([0], any_device), torch.tensor([[3.0, 4, 0]]).to(any_device))
        assert values(nearest.dist1) == values(nearest.dist2) == [25]

    @pytest.mark.parametrize("length", [20, -1])
    @pytest.mark.parametrize("loss", [F.chamfer_distance, F.earth_mover_distance])
    def test_a_length_outside_the_padding(self, any_device, loss, length):
        x = torch.zeros(1, 15, 3).to(any_device)
        with pytest.raises(ValueError, match=f"x_lengths.*{length}"):
            loss(x, x, x_lengths=torch.tensor([length]).to(any_device))

    @pytest.mark.parametrize("loss", [F.chamfer_distance, F.earth_mover_distance])
    def test_an_empty_cloud(self, any_device, loss):
        x, y = (torch.randn(2, 3, 3).to(any_device).requires_grad_() for _ in range(2))
        out = loss(x, y, x_lengths=torch.tensor([2, 0]).to(any_device), reduction="none")
        out.sum().backward()
        assert 0 < values(out)[0] < values(out)[1] == math.inf
        assert x.grad.cpu().isfinite().all() and y.grad.cpu().isfinite().all()
        assert values(x.grad[0, 2]) + values(x.grad[1]) + values(y.grad[1]) == [0] * 21

    @pytest.mark.parametrize("copies", [1, 10])
    def test_emd_is_not_greedy(self, any_device, copies):
        x, y = (line(ends * copies, any_device).requires_grad_() for ends in ([0, 3], [2, 5]))
        distance = F.earth_mover_distance(x, y)
        distance.backward()
        assert values(distance) == pytest.approx([2])
        assert values(-x.grad) == values(y.grad) == pytest.approx([0.5 / copies, 0, 0] * 2 * copies)

    def test_emd_is_euclidean(self, any_device):
        x, y = line([0, 4], any_device), torch.tensor([[0.0, 0, 0], [-1, 3, 0]]).to(any_device)
        assert values(F.earth_mover_distance(x, y)) == pytest.approx([2.915476])

    def test_emd_of_unequal_sizes(self, any_device):
        x, y = line([0, 1], any_device), line([0, 0.5, 1], any_device)
        assert values(F.earth_mover_distance(x, y)) == pytest.approx([1 / 6])

    @pytest.mark.parametrize("size", [1, 20, 1025])
    def test_emd_of_identical_clouds(self, any_device, size):
        x = torch.rand(size, 3).to(any_device).requires_grad_()
        distance = F.earth_mover_distance(x, x.detach())
        distance.backward()
        assert set(values(distance) + values(x.grad)) == {0}


class TestBoxes:
    CAR = (-49.3915, 17.5002, 0, 6.41644, 2.78625, 1, 3.13511)
    CUBE = (0, 0, 0, 1, 1, 1, 0)

    @pytest.mark.parametrize("iou", [F.box_iou_bev, F.box_iou3d])
    def test_a_box_against_itself_turned(self, any_device, iou):
        a = torch.tensor([self.CAR] * 2 + [self.CUBE] * 3)
        b = a.clone()
        b[:, 6] += math.pi * torch.tensor([0, 1, 1, 1 / 2, 1 / 4])
        a, b = (boxes.to(any_device).requires_grad_() for boxes in (a, b))
        out = iou(a, b, paired=True)
        out.sum().backward()
        assert_near(out, torch.tensor([1, 1, 1, 1, 0.707107]), 1e-5)
        assert a.grad.cpu().isfinite().all() and b.grad.cpu().isfinite().all()

    def test_heading_turns_x_toward_y(self, any_device):
        points = torch.tensor([[1.0, 1, 0], [1, -1, 0]]).to(any_device)
        box = torch.tensor([[0, 0, 0, 4, 1, 1, math.pi / 4]]).to(any_device)
        assert values(F.points_in_boxes(points, box)) == [0, -1]

    @EACH_AXIS
    def test_roi_align_of_a_ramp(self, any_device, axis):
        volume = torch.arange(8.0).expand(1, 1, 3, 5, 8).movedim(4, 2 + axis)
        roi, bins = torch.tensor([[0.0, 1, 1, 1, 2, 2, 2]]), [1, 1, 1]
        roi[0, 4 + axis], bins[axis] = 5, 2
        out = F.roi_align3d(volume.to(any_device), roi.to(any_device), bins)
        assert values(out) == [1.5, 3.5]

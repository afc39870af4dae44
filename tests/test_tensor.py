import copy
import dataclasses
import io
import pickle
from fractions import Fraction

import pytest
import torch
from helpers import assert_matches, by_coordinate, by_x, on_x_axis, random_coords, random_tensor
from torch.utils import _pytree

import torchsparse3d as ts3
import torchsparse3d.nn.functional as F


def shuffled(x):
    order = torch.randperm(len(x.feats)).to(x.device)
    return ts3.SparseTensor(x.feats[order], x.coords[order], x.stride)


def down(x):
    return F.conv3d(x, torch.ones(1, 1, 2, 2, 2, device=x.device), stride=2)


def up(x, **options):
    weight = torch.ones(1, 1, 2, 2, 2, device=x.device)
    return F.conv3d(x, weight, stride=2, transposed=True, **options)


def saved_and_loaded(x):
    file = io.BytesIO()
    torch.save(x, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64])
def test_attributes(any_device, dtype):
    coords = torch.tensor([[2, 5, 0, 1], [0, 3, 4, 1]], dtype=dtype).to(any_device)
    feats = torch.randn(2, 3).to(any_device)
    x = ts3.SparseTensor(feats, coords, (1, 2, 4))
    assert x.feats is feats and x.F is feats and x.C is x.coords
    assert (x.coords.dtype, x.coords.device) == (torch.int32, feats.device)
    assert x.coords.cpu().tolist() == [[2, 5, 0, 1], [0, 3, 4, 1]]
    assert (x.stride, x.spatial_shape, x.batch_size) == ((1, 2, 4), None, 3)
    assert "voxels=2, channels=3" in repr(x)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"coords": torch.zeros(5, 3).int()}, ValueError, r"\[N, 4\], \(batch, x, y, z\).*\[5, 3"),
        ({"coords": torch.zeros(5, 4)}, TypeError, "coords must have an integer dtype"),
        ({"coords": torch.zeros(5, 4).bool()}, TypeError, "coords must have an integer dtype"),
        ({"coords": [[0, 0, 0, 0]] * 5}, TypeError, "coords must be a torch.Tensor"),
        ({"coords": torch.full((5, 4), 2**31)}, ValueError, "does not fit in int32"),
        ({"feats": torch.zeros(6, 1)}, ValueError, r"feats must have shape \[5, C\], got \[6, 1\]"),
        ({"feats": torch.zeros(5)}, ValueError, "feats must have shape"),
        ({"feats": torch.zeros(5, 1).cfloat()}, TypeError, "feats must have dtype"),
        ({"feats": torch.zeros(5, 1, device="meta")}, ValueError, "coords is on device cpu"),
        ({"stride": 0}, ValueError, "stride"),
        ({"stride": 1.5}, TypeError, "stride"),
        ({"stride": (1, 2)}, ValueError, "stride must be one number or three"),
        ({"spatial_shape": (4, 0, 4)}, ValueError, "spatial_shape"),
        ({"batch_size": -1}, ValueError, "batch_size"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        ts3.SparseTensor(**{"feats": torch.zeros(5, 1), "coords": random_coords(5), **changes})


def test_keeps_its_own_coordinates(device):
    coords = torch.tensor([[0, 0, 0, 0], [0, 1, 0, 0]], dtype=torch.int32, device=device)
    x = ts3.SparseTensor(torch.ones(2, 1, device=device), coords)
    coords += 5
    assert by_x(down(x)) == {0: 2}
    with pytest.raises(AttributeError, match="cannot be assigned"):
        x.C = coords


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_editing_coordinates_raises_at_the_next_op(device, mode):
    with mode():
        x = on_x_axis([0, 1], device=device)
        x.coords[:, 1] += 1
        for op in (down, ts3.SparseTensor.dense, F.global_avg_pool, pickle.dumps):
            with pytest.raises(ValueError, match="edited in place"):
                op(x)


def test_assigning_features():
    x = on_x_axis([0, 1])
    other = x.replace_feats(torch.zeros(2, 5))
    x.F = x.F * 3
    assert by_x(x) == {0: 3, 1: 3} and other.feats.shape == (2, 5)
    for feats in (torch.ones(3, 1), torch.ones(2, 1, device="meta")):
        with pytest.raises(ValueError, match="feats"):
            x.feats = feats


def test_resizing_the_features_raises_at_the_next_op(device):
    x = on_x_axis([0, 1], device=device)
    x.feats.t_()
    with pytest.raises(ValueError, match="resized in place"):
        down(x)


def test_conversions(any_device):
    x = down(on_x_axis([0, 1, 4], [1, 2, 4], spatial_shape=(6, 2, 2), batch_size=2))
    x.feats.requires_grad_()
    moved = x.to(any_device, torch.float64)
    assert (moved.device.type, moved.coords.device.type) == (any_device, any_device)
    assert (moved.dtype, moved.coords.dtype) == (torch.float64, torch.int32)
    assert (moved.stride, moved.spatial_shape, moved.batch_size) == ((2, 2, 2), (3, 1, 1), 2)
    assert by_x(up(moved.float())) == by_x(up(moved.cpu().float())) == {0: 3, 1: 3, 4: 4}
    assert moved.feats.requires_grad and not moved.detach().feats.requires_grad
    dtypes = [y.dtype for y in (x.half(), x.bfloat16(), x.double(), x)]
    assert dtypes == [torch.float16, torch.bfloat16, torch.float64, torch.float32]


@pytest.mark.gpu
def test_pinned_transfer():
    x = down(on_x_axis([0, 1, 4], [1, 2, 4])).pin_memory()
    assert x.feats.is_pinned()
    assert by_x(up(x.cuda(non_blocking=True))) == {0: 3, 1: 3, 4: 4}


def test_dense(any_device):
    x = random_tensor(60, 3, any_device, shape=(4, 5, 6), spatial_shape=(4, 5, 7), batch_size=3)
    coords = x.coords.cpu().tolist()

    def reference(feats):
        volume = feats.new_zeros(3, 3, 4, 5, 7)
        for (batch, i, j, k), row in zip(coords, feats):
            volume[batch, :, i, j, k] = row
        return volume

    x.feats.requires_grad_()
    assert_matches(x.dense(), [x.feats], reference, 0)


def test_dense_round_trip(device):
    volume = torch.randn(3, 2, 4, 5, 6) * (torch.rand(3, 2, 4, 5, 6) < 0.2)
    volume[2] = 0
    volume = volume.to(device).requires_grad_()
    x = ts3.SparseTensor.from_dense(volume)
    occupied = (volume != 0).any(1)
    assert x.coords.tolist() == occupied.nonzero().tolist()
    assert (x.spatial_shape, x.batch_size) == ((4, 5, 6), 3)
    assert torch.equal(x.dense(), volume)
    (grad,) = torch.autograd.grad(x.feats.sum(), volume)
    assert torch.equal(grad, occupied[:, None].expand_as(volume).float())


def test_dense_without_a_shape(device):
    assert on_x_axis([2], [7], device).dense().tolist() == [[[[[0]], [[0]], [[7]]]]]
    assert on_x_axis([], device=device).dense().shape == (0, 1, 0, 0, 0)
    with pytest.raises(ValueError, match="negative"):
        on_x_axis([-1], device=device).dense()
    with pytest.raises(ValueError, match="duplicate"):
        on_x_axis([1, 1], device=device).dense()


def test_unbind(any_device):
    coords = torch.tensor([[1, 5, 0, 0], [0, 3, 0, 0], [1, 2, 0, 0]]).to(any_device)
    feats = torch.tensor([[1.0], [2.0], [3.0]]).to(any_device).requires_grad_()
    parts = ts3.SparseTensor(feats, coords, 2, spatial_shape=8, batch_size=3).unbind()
    assert [list(by_x(part).items()) for part in parts] == [[(3, 2)], [(5, 1), (2, 3)], []]
    assert {(p.stride, p.spatial_shape, p.batch_size) for p in parts} == {((2,) * 3, (8,) * 3, 1)}
    assert parts[1].coords.cpu()[:, 0].tolist() == [0, 0]
    parts[1].feats.sum().backward()
    assert feats.grad.cpu().flatten().tolist() == [1, 0, 1]
    assert on_x_axis([], device=any_device).unbind() == ()


@pytest.mark.parametrize("rows", [(40, 40), (40, 7), (0, 7), (7, 0)])
def test_sum_is_on_the_sorted_union(any_device, rows):
    a, b = (random_tensor(count, 3, any_device, shape=(3, 4, 3)) for count in rows)
    cells = [list(by_coordinate(x)) for x in (a, b)]
    union = sorted({*cells[0], *cells[1]})

    def reference(*feats):
        parts = [dict(zip(*pair)) for pair in zip(cells, feats)]
        zero = sum(part.sum(0) for part in feats) * 0
        return torch.stack([sum(part.get(cell, zero) for part in parts) for cell in union])

    inputs = [a.feats.requires_grad_(), b.feats.requires_grad_()]
    total = a + b
    assert list(by_coordinate(total)) == union
    assert_matches(total.feats, inputs, reference, 1e-6)


def test_equal_sets_combine_in_the_first_row_order(any_device):
    a = random_tensor(50, 2, any_device)
    b = shuffled(a.replace_feats(a.feats * 2))
    total, joined = a + b, ts3.cat([a, b, a])
    assert total.coords.cpu().tolist() == joined.coords.cpu().tolist() == a.coords.cpu().tolist()
    feats = a.feats.cpu()
    assert torch.equal(total.feats.cpu(), feats * 3)
    assert torch.equal(joined.feats.cpu(), torch.cat([feats, feats * 2, feats], 1))
    assert torch.equal(sum([a, b, a]).feats.cpu(), feats * 3 + feats)


def test_union_takes_the_wider_bounds_and_dtype():
    a = on_x_axis([0], spatial_shape=(2, 9, 1), batch_size=1).half()
    total = a + on_x_axis([4], spatial_shape=(5, 1, 1), batch_size=3)
    assert (total.spatial_shape, total.batch_size, total.dtype) == ((5, 9, 1), 3, torch.float32)
    assert (a + on_x_axis([-4])).spatial_shape is None


def test_bad_combinations(device):
    a = on_x_axis([0, 1], device=device)
    for other, message in [
        (on_x_axis([0, 1], device=device, stride=2), "different strides"),
        (on_x_axis([0, 0], device=device), "duplicate"),
        (a.to("meta"), "different devices"),
    ]:
        for combine in (lambda p, q: p + q, lambda p, q: ts3.cat([p, q])):
            with pytest.raises(ValueError, match=message):
                combine(a, other)
    with pytest.raises(ValueError, match="1 and 2 channels"):
        a + ts3.cat([a, a])
    with pytest.raises(ValueError, match=r"tensors\[1\] does not have the same voxels"):
        ts3.cat([a, on_x_axis([0, 2], device=device)])
    with pytest.raises(ValueError, match="at least one"):
        ts3.cat([])
    with pytest.raises(TypeError, match=r"tensors\[1\] must be a SparseTensor"):
        ts3.cat([a, a.feats])
    with pytest.raises(TypeError):
        "1" + a


KEEP_THE_LINK = {
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "torch.save": saved_and_loaded,
    "deepcopy": copy.deepcopy,
    "copy": copy.copy,
    "cat": lambda x: ts3.cat([x]),
    "sum": lambda x: x + on_x_axis([7], [0], x.device, stride=2),
    "prune": lambda x: F.prune(x, x.feats[:, 0] > 0),
    "to": lambda x: x.cpu().to(x.device),
    "pytree": lambda x: _pytree.tree_map(torch.clone, x),
}


@pytest.mark.parametrize("name", KEEP_THE_LINK)
def test_the_link_to_the_finer_level_survives(device, name):
    coarse = KEEP_THE_LINK[name](down(on_x_axis([4, 0, 1], [4, 1, 2], device)))
    assert list(by_x(up(coarse)).items()) == [(4, 4), (0, 3), (1, 3)]


def test_pickling_keeps_every_attribute(device):
    x = up(on_x_axis([1], device=device, spatial_shape=(2, 1, 1), batch_size=3), generative=True)
    again = saved_and_loaded(x)
    assert again.stride == (Fraction(1, 2),) * 3 and again.device == x.device
    assert (again.spatial_shape, again.batch_size) == ((4, 2, 2), 3)
    assert torch.equal(again.dense(), x.dense())


def test_a_pickle_holds_no_spare_memory():
    points = torch.rand(10_000, 3)
    assert len(pickle.dumps(F.voxelize(points, points, 1.0).voxels)) < 2000


def test_a_damaged_pickle_is_refused():
    state = on_x_axis([0, 1]).__getstate__()
    flat = [{**state["levels"][0], "coords": torch.zeros(2, 3).int()}]
    for changes, message in [
        ({"feats": torch.ones(1, 1)}, "feats must have shape"),
        ({"levels": flat}, "coords must have shape"),
        ({"format": 99}, "newer"),
    ]:
        with pytest.raises(ValueError, match=message):
            object.__new__(ts3.SparseTensor).__setstate__({**state, **changes})


def test_is_a_dataclass_and_a_pytree(any_device):
    x = on_x_axis([0, 1], [1, 2], stride=2, batch_size=2)
    other = dataclasses.replace(x, feats=x.feats * 2)
    assert (by_x(other), other.stride, other.batch_size) == ({0: 2, 1: 4}, (2, 2, 2), 2)
    moved = _pytree.tree_map(lambda leaf: leaf.to(any_device), {"x": x})["x"]
    assert moved.coords.device.type == any_device and by_x(down(moved)) == {0: 3}
    with pytest.raises(ValueError, match=r"feats must have shape \[2, C\]"):
        _pytree.tree_map(lambda leaf: leaf[:1], x)

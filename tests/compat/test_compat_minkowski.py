"""compat.minkowski, against the peer's rules written out on dicts."""

import copy
import pickle
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from reference import minkowski as rules
from reference.minkowski import as_dict
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import torchsparse3d as ts3
from torchsparse3d import compat
from torchsparse3d.compat import minkowski as ME

Mode = ME.SparseTensorQuantizationMode
POOLS = {"Sum": torch.sum, "Avg": torch.mean, "Max": torch.amax}
WINDOWS = [(3, 1, 1), (2, 1, 1), (4, 1, 2), (1, 2, 1), (2, 2, 1), (3, 2, 2), (3, 3, 1)]


def sample(device, axes=3, stride=1, count=60, **options):
    """With repeats and negative coordinates; sample 1 is empty."""
    sites = torch.randint(-4, 4, (count, axes)) * stride
    coordinates = torch.cat([2 * torch.randint(2, (count, 1)), sites], 1).int().to(device)
    features = torch.randn(count, 3, device=device, dtype=torch.float64, requires_grad=True)
    return ME.SparseTensor(features, coordinates, stride, **options)


def assert_same(out, expected, *leaves):
    ours = as_dict(out)
    assert sorted(ours) == sorted(expected) and len(ours) == len(out)
    results = [torch.stack([rows[site] for site in ours]) for rows in (ours, expected)]
    assert_close(*results)
    assert_close(*(torch.autograd.grad(y.sin().sum(), leaves, retain_graph=True) for y in results))


@pytest.mark.parametrize("axes", [2, 3])
@pytest.mark.parametrize(("size", "stride", "dilation"), WINDOWS)
def test_convolutions(device, axes, size, stride, dilation):
    x, sizes = sample(device, axes, 2), [size, 3, size][:axes]
    window = {"kernel_size": sizes, "stride": stride, "dilation": dilation, "dimension": axes}
    taps = rules.offsets(sizes, [2 * dilation] * axes)
    down = ME.MinkowskiConvolution(3, 4, bias=True, **window).to(x.F)
    y, sites = down(x), {rules.floored(site, [2 * stride] * axes) for site in as_dict(x)}
    expected = rules.convolve(as_dict(x), sites, taps, down.kernel)
    expected = {site: row + down.bias[0] for site, row in expected.items()}
    assert y.tensor_stride == [2 * stride] * axes
    assert_same(y, expected, x.F, down.kernel, down.bias)

    up = ME.MinkowskiConvolutionTranspose(4, 2, **window).to(x.F)
    assert up(y).coordinate_map_key == x.coordinate_map_key
    assert_same(up(y), rules.convolve(as_dict(y), as_dict(x), taps, up.kernel, -1), y.F, up.kernel)
    new = ME.MinkowskiGenerativeConvolutionTranspose(4, 2, **window).to(x.F)
    reached = {rules.moved(site, tap) for site in sites for tap in taps}
    assert_same(new(y), rules.convolve(as_dict(y), reached, taps, new.kernel, -1), y.F, new.kernel)


def test_crosses_channels_and_single_taps(device):
    x = sample(device, 2)
    cross = ME.KernelGenerator((5, 3), region_type=ME.RegionType.HYPER_CROSS, dimension=2)
    conv = ME.MinkowskiConvolution(3, 2, kernel_generator=cross, dimension=2).to(x.F)
    taps = [(0, 0), (1, 0), (2, 0), (-2, 0), (-1, 0), (0, 1), (0, -1)]
    assert_same(conv(x), rules.convolve(as_dict(x), as_dict(x), taps, conv.kernel), conv.kernel)
    conv = ME.MinkowskiChannelwiseConvolution(3, 3, dimension=2).to(x.F)
    taps, matrices = rules.offsets([3, 3], [1, 1]), conv.kernel.diag_embed()
    assert_same(conv(x), rules.convolve(as_dict(x), as_dict(x), taps, matrices), conv.kernel)
    conv = ME.MinkowskiConvolution(3, 2, 1, dimension=2).to(x.F)
    assert_close(conv(x).F, x.F @ conv.kernel)


def test_given_and_expanded_output_coordinates(device):
    x = sample(device, stride=2)
    y = sample(device, coordinate_manager=x.coordinate_manager)  # odd coordinates too
    conv = ME.MinkowskiConvolution(3, 2, 3, dimension=3).to(x.F)
    taps = rules.offsets([3] * 3, [2] * 3)
    for target in (y, y.coordinate_map_key, y.C):
        out = conv(x, target)
        assert torch.equal(out.C, y.C)
        assert_same(out, rules.convolve(as_dict(x), as_dict(y), taps, conv.kernel), x.F)
    conv = ME.MinkowskiConvolution(3, 2, 3, 2, expand_coordinates=True, dimension=3).to(x.F)
    reached = {rules.moved(site, tap) for site in as_dict(x) for tap in taps}
    sites = {site for site in reached if rules.floored(site, [4] * 3) == site}
    assert_same(conv(x), rules.convolve(as_dict(x), sites, taps, conv.kernel), x.F)


@pytest.mark.parametrize("kind", POOLS)
@pytest.mark.parametrize(("size", "stride"), [(3, 1), (3, 2), (3, 3), (64, 64)])
def test_pools(device, kind, size, stride):
    x = sample(device)
    y = getattr(ME, f"Minkowski{kind}Pooling")(size, stride, dimension=3)(x)
    parents = {site: rules.floored(site, [stride] * 3) for site in as_dict(x)}
    if size == stride:
        links = [(parent, site) for site, parent in parents.items()]
    else:
        taps = rules.offsets([size] * 3, [1] * 3)
        links = [(p, rules.moved(p, tap)) for p in set(parents.values()) for tap in taps]
        links = [(parent, site) for parent, site in links if site in parents]
    fine, coarse = as_dict(x), as_dict(y)
    assert_same(y, rules.grouped([(p, fine[site]) for p, site in links], POOLS[kind]), x.F)
    if kind != "Max":
        layer = ME.MinkowskiPoolingTranspose if kind == "Sum" else ME.MinkowskiAvgUnpooling
        expected = rules.grouped([(site, coarse[p]) for p, site in links], POOLS[kind])
        assert_same(layer(size, stride, dimension=3)(y), expected, y.F)


def test_whole_samples(device):
    x = sample(device)
    rows = as_dict(x).items()
    for kind, reduce in POOLS.items():
        pooled = getattr(ME, f"MinkowskiGlobal{kind}Pooling")()(x)
        assert pooled.C[:, 0].tolist() == [0, 2] and pooled.tensor_stride == [0, 0, 0]
        assert_same(pooled, rules.grouped([((s[0], 0, 0, 0), f) for s, f in rows], reduce), x.F)
    spread = pooled.F[x.C[:, 0] // 2]
    assert_close(ME.MinkowskiBroadcastMultiplication()(x, pooled).F, x.F * spread)
    assert_close(ME.MinkowskiBroadcastConcatenation()(x, pooled).F, torch.cat([x.F, spread], 1))
    assert [len(part) for part in x.decomposed_coordinates][1] == 0
    own, norm = x.F[x.C[:, 0] == 2], ME.MinkowskiInstanceNorm(3).to(x.F)
    expected = (own - own.mean(0)) / (own.var(0, correction=0) + 1e-8).sqrt()
    assert_close(norm(x).features_at(2), expected)


def test_repeated_coordinates_keep_the_order_of_their_first_rows(device):
    coordinates = torch.tensor([[0, 5, 0], [0, -0.5, 0], [0, 5.5, 0], [1, 5, 0]], device=device)
    features = torch.tensor([[1.0], [-2], [4], [8]], device=device)
    modes = {"RANDOM_SUBSAMPLE": 1, "UNWEIGHTED_AVERAGE": 2.5, "UNWEIGHTED_SUM": 5, "MAX_POOL": 4}
    for name, first in modes.items():
        x = ME.SparseTensor(features, coordinates, quantization_mode=Mode[name])
        field = ME.TensorField(features, coordinates, quantization_mode=Mode[name])
        for out in (x, field.sparse()):
            assert out.C.tolist() == [[0, 5, 0], [0, -1, 0], [1, 5, 0]]
            assert out.F[:, 0].tolist() == [first, -2, 8]
    assert (x.unique_index.tolist(), x.inverse_mapping.tolist()) == ([0, 1, 3], [0, 1, 0, 2])
    assert x.slice(x).F[:, 0].tolist() == [4, -2, 4, 8]


def test_fields(device):
    x = sample(device)
    points = x.C + nn.functional.pad(torch.rand(len(x), 3, device=device), (1, 0))
    field = ME.TensorField(x.F, points)
    coarse = ME.MinkowskiAvgPooling(2, 2, dimension=3)(field.sparse())
    rows, points = as_dict(coarse), points.tolist()
    held = torch.stack([rows[rules.floored(point, [2] * 3)] for point in points])
    assert_close(coarse.cat_slice(field).F, torch.cat([held, x.F], 1))
    weights = [rules.corner_weights(point, [2] * 3).items() for point in points]
    mixed = [sum(w * rows[corner] for corner, w in own if corner in rows) for own in weights]
    assert_close(coarse.interpolate(field).F, torch.stack(mixed))
    weights = [rules.corner_weights(point, [1] * 3).items() for point in points]
    shares = [(corner, w * row) for own, row in zip(weights, x.F) for corner, w in own]
    assert_same(field.splat(), rules.grouped(shares, torch.sum), x.F)


def test_unions_and_pruning(device):
    x = sample(device, 2, count=30)
    y = sample(device, 2, count=30, coordinate_manager=x.coordinate_manager)
    a, b = as_dict(x), as_dict(y)
    total = rules.grouped([*a.items(), *b.items()], torch.sum)
    assert_same(x + y, total, x.F, y.F)
    assert_same(ME.MinkowskiUnion()(x, y), total, x.F, y.F)
    assert_same(x * y, {s: a.get(s, 0) * b[s] if s in b else a[s] for s in total}, x.F, y.F)
    kept = ME.MinkowskiPruning()(x, x.F[:, 0] > 0)
    assert_same(kept, {site: row for site, row in a.items() if row[0] > 0}, x.F)
    nothing = ME.MinkowskiPruning()(x, x.F[:, 0] > 99)
    grow = ME.MinkowskiGenerativeConvolutionTranspose(3, 2, 3, dimension=2).to(x.F)
    assert ME.MinkowskiMaxPooling(3, 2, dimension=2)(grow(nothing)).shape == (0, 2)


def test_the_managers_maps(device):
    x = sample(device, 2)
    manager, key = x.coordinate_manager, x.coordinate_map_key
    coarse = manager.stride(key, 2)
    fine_sites, sites = list(as_dict(x)), list(map(tuple, manager.get_coordinates(2).tolist()))
    taps = rules.offsets([3, 3], [1, 1])
    pairs = manager.kernel_map(key, coarse, 2, 3).items()
    found = {(t, fine_sites[i], sites[o]) for t, rows in pairs for i, o in rows.T.tolist()}
    every = {(t, rules.moved(site, tap), site) for site in sites for t, tap in enumerate(taps)}
    assert found == {link for link in every if link[1] in fine_sites}
    parents = [sites[row] for row in manager.stride_map(key, coarse)[1].tolist()]
    assert parents == [rules.floored(site, [2, 2]) for site in fine_sites]
    ME.set_sparse_tensor_operation_mode(ME.SparseTensorOperationMode.SHARE_COORDINATE_MANAGER)
    try:
        assert sample(device).coordinate_manager is sample(device).coordinate_manager
    finally:
        ME.set_sparse_tensor_operation_mode(ME.SparseTensorOperationMode(0))
        ME.clear_global_coordinate_manager()


def test_dense(device):
    x = sample(device, stride=2)
    volume, low, stride = x.dense(min_coordinate=torch.IntTensor([-8, -10, -8]))
    back = ME.to_sparse(volume)
    shifted = {(b, i // 2 + 4, j // 2 + 5, k // 2 + 4): f for (b, i, j, k), f in as_dict(x).items()}
    assert (low.tolist(), stride.tolist()) == ([[-8, -10, -8]], [2, 2, 2])
    assert_same(back, shifted, x.F)
    assert torch.equal(ME.MinkowskiToDenseTensor()(ME.to_sparse_all(volume)), volume)


def test_quantizing_and_collating():
    points = np.array([[1.2, 0], [-0.1, 0], [1.4, 0.2], [-0.3, 0.1], [3, 3]])
    found = ME.utils.sparse_quantize(
        points, points[:, :1], np.array([1, 2, 1, 3, 4]), 255, True, True, quantization_size=0.5
    )
    expected = [[[2, 0], [-1, 0], [6, 6]], [[1.2], [-0.1], [3]], [1, 255, 4], [0, 1, 4]]
    assert [part.tolist() for part in found] == [*expected, [0, 1, 0, 1, 2]]
    far = torch.tensor([[2**31 - 1] * 3, [1 - 2**31] * 3, [2**31 - 1] * 3])
    assert ME.utils.sparse_quantize(far, return_maps_only=True).tolist() == [0, 1]
    items = [(points[:2], points[:2], np.arange(2)), (points[4:], points[4:], np.arange(1))]
    coordinates, _, labels = ME.utils.batch_sparse_collate(items)
    assert coordinates.tolist() == [[0, 1, 0], [0, -1, 0], [1, 3, 3]]
    assert labels.tolist() == [0, 1, 0]
    with pytest.warns(UserWarning, match="keeps 1 of this batch's 2"):
        assert len(ME.utils.SparseCollation(2)(items)[0]) == 2
    weight = ME.utils.kaiming_normal_(torch.empty(27, 8, 64), mode="fan_out", nonlinearity="relu")
    assert float(weight.std()) == pytest.approx((2 / 27 / 64) ** 0.5, rel=0.05)


def test_blocks_under_the_peers_names(device, no_stand_ins):
    compat.install("minkowski")
    import MinkowskiEngine.MinkowskiFunctional as MF
    import MinkowskiEngine.MinkowskiOps as ops
    from MinkowskiEngine.modules.resnet_block import Bottleneck

    x = sample(device)
    shortcut = ops.MinkowskiConvolution(3, 8, 1, 2, dimension=3)
    block = Bottleneck(3, 2, stride=2, downsample=shortcut, dimension=3).to(x.F)
    shapes = {name: tuple(value.shape) for name, value in block.state_dict().items()}
    assert shapes["conv1.kernel"] == (3, 2) and shapes["conv2.kernel"] == (27, 2, 2)
    assert shapes["downsample.kernel"] == (1, 3, 8) and shapes["norm3.bn.running_var"] == (8,)
    hidden = MF.relu(block.norm2(block.conv2(MF.relu(block.norm1(block.conv1(x))))))
    expected = MF.relu(block.norm3(block.conv3(hidden)) + shortcut(x))
    assert_same(block(x), as_dict(expected), x.F, block.conv1.kernel)
    assert_close(pickle.loads(pickle.dumps(block))(x).F, expected.F)
    synced = ME.MinkowskiSyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(block))
    assert type(synced.norm1.bn) is nn.SyncBatchNorm
    assert_close(synced.state_dict(), block.state_dict())
    with torch.autocast(device, torch.bfloat16):
        low = block.float()(copy.copy(x).float())
    assert low.dtype == torch.bfloat16
    assert_close(low.F.double(), expected.F, atol=0.2, rtol=0.1)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = ME.MinkowskiConvolution(3, 5, (2, 3, 1), 2, dimension=3)
        self.block = ME.modules.resnet_block.BasicBlock(5, 5, dimension=3)
        self.up = ME.MinkowskiConvolutionTranspose(5, 4, 2, 2, dimension=3)
        self.norm, self.relu = ME.MinkowskiBatchNorm(4), ME.MinkowskiReLU(inplace=True)
        self.head = ME.MinkowskiConvolution(7, 2, 1, bias=True, dimension=3)

    def forward(self, x):
        return self.head(ME.cat(self.relu(self.norm(self.up(self.block(self.down(x))))), x))


@pytest.mark.parametrize("training", [False, True])
def test_an_optimized_network_is_one_program(device, training):
    x = sample(device)
    plain = UNet().to(x.F).train(training)
    optimized, results = ts3.optimize(copy.deepcopy(plain)), []
    # Under a dispatch mode, no layer runs as a program.
    for model, mode in ((plain, FlopCounterMode(display=False)), (optimized, nullcontext())):
        with mode:
            out = model(ME.SparseTensor(x.F, x.C)).F
        leaves = [x.F, *model.parameters()]
        grads = torch.autograd.grad(out.sin().sum(), leaves, retain_graph=True)
        (slope,) = torch.autograd.grad(out.sin().sum(), x.F, create_graph=True)
        second = torch.autograd.grad(slope.square().sum(), leaves, retain_graph=True)
        results.append((out, grads, second, model.state_dict()))
    assert_close(*results)
    assert ts3.explain(optimized).count("Program") == 1


def two_blocks(kind, stride):
    """The first has layers on its shortcut, and the second has none."""
    block = getattr(ME.modules.resnet_block, kind)
    width = 2 * block.expansion
    shortcut = nn.Sequential(
        ME.MinkowskiConvolution(3, width, 1, stride, dimension=3), ME.MinkowskiBatchNorm(width)
    )
    return nn.Sequential(
        block(3, 2, stride, downsample=shortcut, dimension=3), block(width, 2, 1, 2, dimension=3)
    )


@pytest.mark.parametrize(("kind", "stride"), [("BasicBlock", 1), ("Bottleneck", 2)])
@pytest.mark.parametrize(
    "hooked",
    [None, "0.conv1", "0.downsample", "0.downsample.0", "1.norm2", "1.norm2.bn", "1.relu.module"],
)
def test_optimized_blocks_equal_plain_ones(device, kind, stride, hooked):
    x, results = sample(device), []
    plain = two_blocks(kind, stride).to(x.F)
    if hooked:
        plain.get_submodule(hooked).register_forward_hook(lambda _, __, out: out * out)
    for model in (copy.deepcopy(plain), ts3.optimize(plain)):
        given = ME.SparseTensor(x.F.clone(), x.C)
        out = model(given)
        grads = torch.autograd.grad(out.F.sin().sum(), [x.F, *model.parameters()])
        results.append((out.F, out.C, given.F, grads, model.state_dict()))
    assert_close(*results)
    if device == "cpu" and not hooked:  # on CUDA, a float64 layer of one tap is torch's product
        assert ts3.explain(plain).count("Program") == 1


@pytest.mark.parametrize("hooked", ["0.downsample", "0.downsample.0", "1.conv1"])
def test_a_hook_may_detach_a_tensor_of_an_optimized_block(device, hooked):
    """The peer's `detach` changes the tensor itself, and so what the other branch reads."""
    x, results, kept = sample(device), [], []
    plain = two_blocks("BasicBlock", 1).to(x.F)
    layer = plain.get_submodule(hooked)
    layer.register_forward_hook(lambda _, given, __: kept.append(given[0].detach()))
    for model in (copy.deepcopy(plain), ts3.optimize(plain)):
        out = model(ME.SparseTensor(x.F.clone(), x.C))
        leaves = [x.F, *model.parameters()]
        results.append(torch.autograd.grad(out.F.sin().sum(), leaves, materialize_grads=True))
    assert_close(*results)


def test_an_optimized_block_returns_a_tensor_of_its_own(device):
    x, kept = sample(device), []
    block = two_blocks("BasicBlock", 1)[0].to(x.F)
    block.norm2.register_forward_hook(lambda _, __, out: kept.append(out))
    out = ts3.optimize(block)(x)
    kept[0].detach()
    assert out.requires_grad


@pytest.mark.parametrize("name", ["conv1", "downsample.0"])
def test_an_optimized_block_refuses_a_transposed_kernel(device, name):
    x = sample(device)
    block = two_blocks("BasicBlock", 1)[0].to(x.F)
    layer = block.get_submodule(name)
    layer.kernel = nn.Parameter(layer.kernel.mT.contiguous())
    with pytest.raises(ValueError, match="shape"):
        ts3.optimize(block)(x)


def test_an_optimized_block_refuses_a_shortcut_on_other_voxels(device):
    block = ME.modules.resnet_block.BasicBlock(3, 3, stride=2, dimension=3)
    x = ME.SparseTensor(torch.ones(2, 3), torch.tensor([[0, 0, 0, 0], [0, 4, 0, 0]]), device=device)
    with pytest.raises(ValueError, match="same coordinate map key"):
        ts3.optimize(block.to(device))(x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("inputs", "outputs"), [(4, 16), (40, 24), (96, 128)])
def test_every_kernel_reads_the_peers_weight_layout(device, dtype, inputs, outputs):
    coordinates, results = sample(device, count=400).C, []
    conv = ME.MinkowskiConvolution(inputs, outputs, 3, dimension=3).to(device, dtype)
    features = torch.randn(len(coordinates), inputs, device=device, dtype=dtype)
    for own in (dtype, torch.float64):
        x = ME.SparseTensor(features.detach().to(own), coordinates, requires_grad=True)
        out = conv.to(own)(x).F
        results.append((out, *torch.autograd.grad(out.square().sum(), [x.F, conv.kernel])))
    for low, exact in zip(*results):
        assert (low - exact).abs().max() < 0.02 * exact.abs().max()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: ME.MinkowskiConvolution(1, 1, 3, dimension=4), NotImplementedError, "in 4 dim"),
        (lambda x: sample("cpu", 4), NotImplementedError, "in 4 dimensions"),
        (lambda x: ME.MinkowskiConvolution(1, 1, 3), ValueError, "dimension must be given"),
        (lambda x: ME.MinkowskiSumPooling(2, dimension=2)(x), ValueError, "its input has 3"),
        (lambda x: ME.MinkowskiAvgUnpooling(2, 2, dimension=3)(x), ValueError, "this divides"),
        (lambda x: ME.MinkowskiConvolution(6, 1, 3, dimension=3)(x), ValueError, "has 3 channels"),
        (lambda x: x + sample("cpu"), ValueError, "share a coordinate manager"),
        (lambda x: ME.cat(x, ME.MinkowskiGlobalPooling()(x)), ValueError, "same coordinate map"),
        (lambda x: ME.SparseTensor(x.F), ValueError, "give either coordinates"),
        (lambda x: ME.SparseTensor(x.F, x.C / 0), ValueError, "finite"),
        (lambda x: ME.SparseTensor(x.F, x.C - 1), ValueError, "batch"),
        (lambda x: x.dense(), ValueError, "pass min_coordinate"),
        (lambda x: ME.MinkowskiConvolutionFunction, AttributeError, "docs/migration.md"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(sample("cpu"))


def test_tensor_strides_name_the_maps_of_a_kernel_map(device):
    x = sample(device)
    manager, key = x.coordinate_manager, x.coordinate_map_key
    by_keys = manager.kernel_map(key, manager.stride(key, 2), stride=2)
    assert_close(manager.kernel_map(1, [2, 2, 2], stride=2), by_keys)


def test_a_name_that_is_not_served_says_what_to_use():
    with pytest.raises(AttributeError, match="sparse_collate"):
        _ = ME.utils.get_coords_map
    with pytest.raises(NotImplementedError, match="sparse_coo_tensor"):
        sample("cpu").sparse()

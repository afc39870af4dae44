"""Both torchsparse interfaces, against references built from their rules."""

import copy
import pickle

import numpy as np
import pytest
import torch
from helpers import assert_near, random_coords
from reference import torchsparse as reference
from torch import nn

from torchsparse3d.compat import torchsparse as new
from torchsparse3d.compat import torchsparse14 as old

ONE = (1, 1, 1)
SHAPE = (7, 6, 5)
SIZES = [(3, 3, 3), (2, 2, 2), (3, 1, 5), (3, 2, 1), (4, 3, 2), ONE]
STRIDED = [
    ((2, 2, 2), (2, 2, 2)),
    ((3, 3, 3), (2, 2, 2)),
    ((3, 3, 3), (3, 3, 3)),
    ((4, 4, 2), (2, 2, 2)),
    ((3, 2, 1), (1, 2, 1)),
    ((1, 3, 3), (1, 2, 1)),
    (ONE, (2, 2, 2)),
]
versions = pytest.mark.parametrize("ts", [old, new], ids=["1.4", "2.1"])
pytestmark = pytest.mark.usefixtures("exact_float32")


def stored(ts, voxels, stride=ONE):
    coords = torch.tensor(voxels, dtype=torch.int32).reshape(-1, 4)
    return coords if ts is new else (coords * torch.tensor([1, *stride]).int()).roll(-1, 1)


def sample(ts, device="cpu", stride=ONE, low=0, rows=40, **options):
    voxels = [tuple(v) for v in random_coords(rows, SHAPE, low=low).tolist()]
    feats = torch.randn(rows, 2, dtype=torch.float64, device=device, requires_grad=True)
    return ts.SparseTensor(feats, stored(ts, voxels, stride).to(device), stride, **options), voxels


def conv(ts, device, *args, **options):
    return ts.nn.Conv3d(2, 2, *args, bias=True, **options).to(device, torch.float64)


def assert_layer(ts, layer, x, voxels, sites, padding, kernel=None, dilation=1):
    out = layer(x)
    steps = zip(x.s, layer.stride)
    assert out.s == tuple(own // s if layer.transposed else own * s for own, s in steps)
    assert out.C.dtype == torch.int32 and torch.equal(out.C.cpu(), stored(ts, sites, out.s))
    kernel = layer.kernel if kernel is None else kernel
    window = (layer.kernel_size, layer.stride, padding, layer.transposed, dilation)
    expected = reference.convolve(x.F.cpu(), voxels, sites, kernel.cpu(), *window).to(x.F)
    expected = expected + layer.bias
    assert_near(out.F, expected, 1e-12)
    seed, inputs = torch.randn_like(expected), [x.F, *layer.parameters()]
    grads = [torch.autograd.grad(y, inputs, seed, retain_graph=True) for y in (out.F, expected)]
    for actual, wanted in zip(*grads):
        assert_near(actual, wanted, 1e-12, "gradient")
    return out


def hashmap_config(**fields):
    config = new.nn.functional.conv_config.get_default_conv_config()
    config.kmap_mode = "hashmap"
    config.update(fields)
    return config


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("version", ["1.4", "2.1", "hashmap"])
def test_stride_one(device, version, size):
    ts = old if version == "1.4" else new
    options = {"config": hashmap_config()} if version == "hashmap" else {}
    from_corner = version == "2.1" and np.prod(size) % 2 == 0
    padding = (0, 0, 0) if from_corner else reference.centre(size)
    x, voxels = sample(ts, device, (2, 4, 1))
    for transposed in (False, True):
        layer = conv(ts, device, size, transposed=transposed, **options)
        assert assert_layer(ts, layer, x, voxels, voxels, padding).C is x.C


@pytest.mark.parametrize("low", [1, -3])
@pytest.mark.parametrize(("size", "stride"), STRIDED)
def test_old_strided_and_back(device, size, stride, low):
    x, voxels = sample(old, device, (2, 2, 1), low)
    sites, padding = reference.old_sites(voxels, size, stride), reference.centre(size)
    y = assert_layer(old, conv(old, device, size, stride), x, voxels, sites, padding)
    assert y.cmaps is x.cmaps and x.cmaps[y.s] is y.C
    assert torch.equal(old.nn.functional.spdownsample(x.C, stride, size, x.s), y.C)
    assert_layer(old, conv(old, device, size, stride, transposed=True), y, sites, voxels, padding)


@pytest.mark.parametrize(
    ("mode", "shape", "padding"),
    [
        ("default", None, 0),
        ("default", SHAPE, 1),
        ("hashmap", None, 1),
        ("hashmap", SHAPE, 0),
        ("minkowski", None, 0),
    ],
)
@pytest.mark.parametrize(("size", "stride"), STRIDED)
def test_new_strided_and_back(device, size, stride, mode, shape, padding):
    downsample_mode = "minkowski" if mode == "minkowski" else "spconv"
    config = None if mode == "default" else hashmap_config(downsample_mode=downsample_mode)
    down = conv(new, device, size, stride, padding, config=config)
    padding = [(k - 1) // 2 if k % 2 and s == 1 else padding for k, s in zip(size, stride)]
    x, voxels = sample(new, device, spatial_range=shape and (2, *shape))
    sites, out_shape = reference.new_sites(voxels, size, stride, padding, shape)
    out_range = shape and (2, *out_shape)
    if config:
        if mode == "minkowski" or reference.tiles(size, stride):
            sites = reference.divided(voxels, stride)
        found = new.nn.functional.spdownsample(
            x.C, stride, size, padding, out_range, downsample_mode
        )
        assert torch.equal(found.cpu(), stored(new, sites))
        padding = reference.centre(size)
    y = assert_layer(new, down, x, voxels, sites, padding)
    assert y.spatial_range == out_range
    up = conv(new, device, size, stride, 5, transposed=True, config=config)
    assert assert_layer(new, up, y, sites, voxels, padding).spatial_range == x.spatial_range


@pytest.mark.parametrize("size", [(2, 2, 2), (3, 3, 3)])
def test_generative(device, size):
    x, voxels = sample(new, device, (2, 2, 2), rows=10, spatial_range=(2, *SHAPE))
    layer, centre = conv(new, device, size, 2, transposed=True, generative=True), size[0] // 3
    children = {
        (b, *(2 * i + t - centre for i, t in zip(at, tap)))
        for b, *at in voxels
        for tap in reference.taps(size)
    }
    sites = sorted(site for site in children if min(site) >= 0)
    kernel = layer.kernel.flip(0) if centre else layer.kernel
    out = assert_layer(new, layer, x, voxels, sites, centre, kernel)
    assert out.spatial_range == (2, 14, 12, 10)


def line(ts, positions, values, device="cpu", **options):
    coords = stored(ts, [(0, x, 0, 0) for x in positions]).to(device)
    return ts.SparseTensor(torch.tensor(values, device=device).float()[:, None], coords, **options)


def with_taps(ts, taps, *args, **options):
    layer = ts.nn.Conv3d(1, 1, (len(taps), 1, 1), *args, **options)
    layer.kernel.data = torch.tensor(taps).float().view(-1, 1, 1)
    return layer


@versions
def test_dilation_has_no_effect(ts):
    with pytest.warns(UserWarning, match="dilation=2 has no effect"):
        out = with_taps(ts, [2, 3, 5], dilation=2)(line(ts, [0, 1], [1, 10]))
    assert out.F[:, 0].tolist() == [53, 32]


def test_dilation_can_be_applied():
    x, voxels = sample(old)
    layer = conv(old, "cpu", 3, 1, 2)
    layer.apply_dilation = True
    assert_layer(old, layer, x, voxels, voxels, 2, dilation=2)


def test_the_global_config(monkeypatch):
    F, layer = new.nn.functional, with_taps(new, [1, 1], (2, 1, 1))
    assert layer(line(new, [0, 4], [1, 2])).F.tolist() == [[1]]  # an even last voxel is dropped
    with pytest.warns(UserWarning, match="no voxel"):
        assert layer(line(new, [0], [1])).F.shape == (0, 1)
    with pytest.warns(UserWarning, match="set_global_conv_config"):
        F.set_kmap_mode("hashmap")
    F.conv_config.set_global_conv_config(hashmap_config(dataflow=F.Dataflow.GatherScatter))
    try:
        assert layer(line(new, [0, 4], [1, 2])).F.tolist() == [[1], [2]]
        with pytest.raises(ValueError, match="outside the spatial_range"):
            layer(line(new, [4], [1], spatial_range=(1, 5, 1, 1))).dense()
    finally:
        F.conv_config.clear_global_conv_config()


def test_negative_coordinates_need_the_switch():
    layer = with_taps(new, [1, 1], (2, 1, 1))
    with pytest.raises(ValueError, match=r"row 0.*set_allow_negative_coordinates"):
        layer(line(new, [-4, -3, 1], [1, 2, 4]))
    new.tensor.set_allow_negative_coordinates(True)
    try:
        out = layer(line(new, [-3, -2, 1], [1, 2, 4]))
    finally:
        new.tensor.set_allow_negative_coordinates(False)
    assert out.C[:, 1].tolist() == [-1, 0] and out.F[:, 0].tolist() == [2, 4]


@versions
def test_parameters(ts):
    assert ts.nn.Conv3d(4, 5, 1).kernel.shape == (4, 5)
    assert ts.nn.Conv3d(4, 5, 1, 2).kernel.shape == ((4, 5) if ts is old else (1, 4, 5))
    model = nn.Sequential(
        ts.nn.Conv3d(9, 50, 2, 2, bias=True, transposed=True), ts.nn.BatchNorm(50)
    )
    assert list(model.state_dict())[:4] == ["0.kernel", "0.bias", "1.weight", "1.bias"]
    assert model[0].kernel.shape == (8, 9, 50)
    assert model[0].kernel.abs().max().item() == pytest.approx(1 / 20, rel=0.01)


@versions
@pytest.mark.parametrize("size", SIZES)
def test_kernel_offsets(ts, size):
    offsets = ts.nn.utils.get_kernel_offsets(size, (1, 2, 3), 2)
    assert offsets.dtype == torch.int32 and len(offsets) == np.prod(size)
    for tap in reference.taps(size):
        expected = [(t - c) * 2 * s for t, c, s in zip(tap, reference.centre(size), (1, 2, 3))]
        assert offsets[reference.tap_number(tap, size)].tolist() == expected


@versions
@pytest.mark.filterwarnings("ignore:coords has")
def test_edits_and_duplicates(ts, device):
    layer, axis = with_taps(ts, [100, 10, 1]).to(device), int(ts is new)
    x = line(ts, [1, 0, 2], [1, 2, 4], device)
    assert layer(x).F[:, 0].tolist() == [214, 21, 140]
    x.C[:, axis] *= 2
    assert layer(x).F[:, 0].tolist() == [10, 20, 40]
    x.C = line(ts, [1, 0, 1], [0, 0, 0], device).C
    assert layer(x).F[:, 0].tolist() == [210, 21, 240]
    down, up = (with_taps(ts, [1, 10], (2, 1, 1), transposed=t).to(device) for t in (False, True))
    assert up(down(x)).F[:, 0].tolist() == [120, 12, 120]


@versions
def test_row_wise_layers(ts, device):
    x, voxels = sample(ts, device)
    model = nn.Sequential(ts.nn.BatchNorm(2), ts.nn.LeakyReLU(0.2), ts.nn.SiLU(), ts.nn.ReLU())
    plain = nn.Sequential(nn.BatchNorm1d(2), nn.LeakyReLU(0.2), nn.SiLU(), nn.ReLU())
    out = model.to(device, torch.float64)(x)
    assert_near(out.F, plain.to(device, torch.float64)(x.F), 1e-12)
    assert_near(model[0].running_var, plain[0].running_var, 1e-12)
    assert torch.equal(ts.cat([x, x + out]).F, torch.cat([x.F, x.F + out.F], 1))
    assert_near(ts.nn.functional.leaky_relu(x, inplace=False).F, x.F.maximum(x.F / 10), 1e-12)

    normed = ts.nn.GroupNorm(1, 2).to(device, torch.float64)(x).F
    for batch in range(2):
        rows = [i for i, voxel in enumerate(voxels) if voxel[0] == batch]
        assert_near(normed[rows], nn.functional.group_norm(x.F[rows].T[None], 1)[0].T, 1e-12)
        assert_near(ts.nn.GlobalAvgPool()(x)[batch], x.F[rows].mean(0), 1e-12)
        assert_near(ts.nn.GlobalMaxPool()(x)[batch], x.F[rows].amax(0), 0)

    cropped = ts.nn.SparseCrop((1, 0, 2), (5, 9, 4))(x)
    kept = [1 <= a < 5 and 2 <= c < 4 for a, _, c, _ in x.C.tolist()]
    assert torch.equal(cropped.C, x.C[kept]) and torch.equal(cropped.F, x.F[kept])


def test_dense_and_generative_add(device):
    a = line(new, [2, 0], [1, 2], device, spatial_range=(2, 4, 1, 1))
    total = new.generative_add(a, line(new, [3, 2], [10, 20], device))
    assert total.C[:, 1].tolist() == [0, 2, 3] and total._caches is a._caches
    assert total.dense().shape == (2, 4, 1, 1, 1)
    assert total.dense()[0].flatten().tolist() == [2, 0, 21, 10]
    with pytest.raises(ValueError, match="out of bounds"):
        new.generative_add(a, line(new, [4], [1], device))


def test_a_half_operand_gives_a_half_result(device):
    layer, x = with_taps(new, [2, 3, 5], bias=True).to(device), line(new, [0, 1], [1, 10], device)
    expected = layer(x).F
    assert x.half() is x and layer(x).F.dtype == torch.float16
    assert_near(layer(x).F, expected, 1e-3)


@versions
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@torch.no_grad()
def test_copies(ts, clone):
    up = conv(ts, "cpu", 2, 2, transposed=True)
    y = conv(ts, "cpu", 2, 2)(sample(ts)[0])
    assert torch.equal(clone(up)(clone(y)).F, up(y).F)


@versions
def test_no_rows(ts, device):
    x = sample(ts, device, rows=0)[0]
    model = nn.Sequential(conv(ts, device, 3, 2), conv(ts, device, 3, 2, transposed=True))
    assert model(x).F.shape == (0, 2) and model[0](x).C.shape == (0, 4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: with_taps(old, [1, 1])(line(new, [0], [1])), TypeError, "torchsparse14.tensor"),
        (lambda: old.nn.ReLU()(torch.ones(1)), TypeError, "must be a torchsparse SparseTensor"),
        (lambda: with_taps(old, [1, 1])(line(old, [3], [1], stride=2)), ValueError, "multiple of"),
        (lambda: with_taps(old, [1, 1])(line(old, [0], [1, 2])), ValueError, r"shape \[1, C\]"),
        (lambda: old.nn.Conv3d(2, 1)(line(old, [0], [1])), ValueError, "kernel takes 2"),
        (
            lambda: with_taps(new, [1, 1], 2, transposed=True)(line(new, [0], [1], stride=2)),
            ValueError,
            "needs an earlier layer",
        ),
        (
            lambda: with_taps(new, [1, 1])(line(new, [4], [1], spatial_range=(1, 4, 4, 4))),
            ValueError,
            "out of bounds",
        ),
        (
            lambda: new.nn.functional.conv3d(line(new, [0], [1]), torch.ones(8, 1, 1), 3),
            ValueError,
            r"shape \[27, in, out\]",
        ),
        (
            lambda: with_taps(new, [1, 1], config={"kmap_mode": "grid"})(line(new, [0], [1])),
            ValueError,
            "kmap_mode",
        ),
        (lambda: line(new, [0], [1]).dense(), ValueError, "needs a spatial_range"),
        (lambda: new.nn.Conv3d(1, 1, generative=True), ValueError, "needs transposed"),
        (lambda: new.nn.ToBEVReduction(), NotImplementedError, "ToBEVReduction"),
    ],
)
def test_errors_name_their_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_birds_eye_views(device):
    x, voxels = sample(old, device, (2, 2, 2))
    place = tuple(torch.tensor(voxels).T)
    volume = x.F.new_zeros(2, *SHAPE, 2).index_put(place, x.F)
    counts = (volume[..., :1] != 0).sum(2)

    def flat(out, step=2):
        a, b, c, batch = (out.C.long() // torch.tensor([step, step, step, 1], device=device)).T
        assert not b.any() and out.s == (step,) * 3
        return out.F.new_zeros(2, 8, 6, out.F.shape[1]).index_put((batch, a, c), out.F)

    assert_near(flat(old.nn.ToBEVReduction()(x))[:, :7, :5], volume.sum(2) / counts.clamp(1), 1e-12)
    squeezed = old.nn.ToBEVHeightCompression(2, SHAPE).to(device)(x)
    assert_near(squeezed, volume.permute(0, 2, 4, 1, 3).flatten(1, 2), 0)

    layer = old.nn.ToDenseBEVConvolution(2, 3, SHAPE, bias=True).to(device, torch.float64)
    nn.init.normal_(layer.bias)
    expected = torch.einsum("bxyzi,yio->bxzo", volume, layer.kernel) + counts * layer.bias
    assert_near(layer(x), expected.movedim(3, 1), 1e-12)
    sparse = old.nn.ToBEVConvolution(2, 3, 6, stride=2, bias=True).to(device, torch.float64)
    sparse.load_state_dict(dict(layer.named_parameters()))
    pooled = nn.functional.pad(expected, (0, 0, 0, 1, 0, 1)).view(2, 4, 2, 3, 2, 3).sum((2, 4))
    assert_near(flat(sparse(x), 4)[:, :4, :3], pooled, 1e-12)
    with pytest.raises(ValueError, match="the cell on axis 0"):
        old.nn.ToBEVHeightCompression(2, (2, 6, 5)).to(device)(x)

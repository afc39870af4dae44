"""Every kind of convolution against torch's dense layers, in values and gradients."""

import random

import pytest
import torch
from helpers import FLOATS, TOLERANCE, assert_near, random_coords, short_name
from reference.conv import dense_conv, gather_conv, linked_sites

import torchsparse3d as ts3
import torchsparse3d.nn.functional as F

KINDS = [
    "submanifold",
    "transposed submanifold",
    "strided",
    "generative",
    "transposed",
    "transposed generative",
    "target",
    "transposed target",
]
# (in, out, groups): these reach every tile shape, padded channels, groups and depthwise.
CHANNELS = [
    (1, 1, 1),
    (3, 5, 1),
    (4, 16, 1),
    (16, 32, 1),
    (24, 12, 1),
    (32, 19, 1),
    (72, 28, 1),
    (40, 72, 1),
    (64, 64, 1),
    (96, 96, 1),
    (50, 130, 1),
    (128, 96, 1),
    (192, 128, 1),
    (264, 60, 1),
    (6, 9, 3),
    (32, 48, 2),
    (20, 36, 2),
    (16, 16, 16),
    (5, 5, 5),
    (4, 8, 4),
]


def draw_layer(rng, kind, bounded):
    def per_axis(*choices):
        return tuple(rng.choice(choices) for _ in range(3))

    kernel, dilation = per_axis(1, 2, 3, 3, 4), per_axis(1, 1, 2)
    stride = per_axis(1, 2, 2, 3)
    padding = tuple(rng.randint(0, 1 if bounded else 3) for _ in range(3))
    if "submanifold" in kind:
        stride, padding = (1, 1, 1), tuple(d * (k - 1) // 2 for d, k in zip(dilation, kernel))
    elif kind == "generative":
        stride = (1, 1, 1)
    elif stride == (1, 1, 1) and kind in ("strided", "transposed"):
        stride = (2, 1, 2)
    return kernel, stride, padding, dilation


def compare(out, inputs, reference, tolerance):
    """Values, and the gradients of a random projection of them."""
    wide = [tensor.detach().cpu().double().requires_grad_() for tensor in inputs]
    expected = reference(*wide)
    assert_near(out, expected, tolerance)
    projection = torch.randn(out.shape).to(out.dtype)
    grads = torch.autograd.grad(out, inputs, projection.to(out.device))
    wanted = torch.autograd.grad(expected, wide, projection.double())
    for name, grad, reference_grad in zip(("feats", "weight", "bias"), grads, wanted):
        assert_near(grad, reference_grad, tolerance, f"gradient of {name}")


def check_random_layer(seed, kind, channels, device, dtype, tolerance):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    inputs, outputs, groups = channels
    transposed, generative = "transposed" in kind, "generative" in kind
    shape = (7, 8, 7) if rng.random() < 0.5 else None
    kernel, stride, padding, dilation = draw_layer(rng, kind, shape is not None)
    window = {"stride": stride, "padding": padding, "dilation": dilation}
    extent, low = shape or (5, 6, 4), 0 if shape else -3
    coords = random_coords(rng.randint(20, 200), extent, low=low)
    x = ts3.SparseTensor(torch.ones(len(coords), 1), coords, spatial_shape=shape).to(device)

    target, out_shape, out_coords = None, shape, coords
    if kind == "transposed":
        x = F.conv3d(x, torch.ones(1, 1, *kernel, device=device), **window)
    elif "target" in kind:
        out_coords, out_shape = random_coords(90, (6, 5, 6), low=-2), None
        target = ts3.SparseTensor(torch.ones(90, 1), out_coords).to(device)
    elif "submanifold" not in kind:
        if shape:
            layer = torch.conv_transpose3d if transposed else torch.conv3d
            out_shape = layer(torch.ones(1, 1, *shape), torch.ones(1, 1, *kernel), **window).shape[
                2:
            ]
        out_coords = linked_sites(coords, kernel, stride, padding, dilation, transposed, out_shape)

    sides = (inputs, outputs // groups) if transposed else (outputs, inputs // groups)
    sizes = [(len(x.feats), inputs), (*sides, *kernel), (outputs,)]
    feats, weight, bias = (torch.randn(size).to(device, dtype).requires_grad_() for size in sizes)
    options = {"groups": groups, "transposed": transposed, **window}
    out = F.conv3d(
        x.replace_feats(feats), weight, bias, generative=generative, target=target, **options
    )
    assert out.coords.tolist() == out_coords.tolist()
    assert (out.spatial_shape, out.dtype) == (out_shape, dtype)

    def reference(feats, weight, bias):
        return dense_conv(feats, x.coords.cpu(), out_coords, weight, bias, **options)

    compare(out.feats, (feats, weight, bias), reference, tolerance)


@pytest.mark.parametrize("dtype", FLOATS, ids=short_name)
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_equals_dense(device, dtype, kind, exact_float32):
    narrow = [channels for channels in CHANNELS if channels[0] * channels[1] <= 1600]
    for seed, channels in enumerate(narrow):
        check_random_layer(
            100 * KINDS.index(kind) + seed, kind, channels, device, dtype, TOLERANCE[dtype]
        )


@pytest.mark.parametrize("channels", CHANNELS, ids=str)
def test_every_kernel_equals_dense(kernel_device, channels, exact_float32):
    dtypes = FLOATS if kernel_device == "cuda" else FLOATS[2:]
    for seed, dtype in enumerate(dtypes):
        for kind in ("submanifold", "transposed" if seed % 2 else "strided"):
            check_random_layer(seed, kind, channels, kernel_device, dtype, TOLERANCE[dtype])


on_both_cuda_paths = pytest.mark.parametrize(
    "kernel_device",
    [pytest.param(path, marks=pytest.mark.gpu) for path in ("cuda", "sm80")],
    indirect=True,
)


@on_both_cuda_paths
@pytest.mark.parametrize("channels", CHANNELS, ids=str)
def test_tf32_equals_dense(kernel_device, channels):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        for seed, kind in enumerate(("submanifold", "strided", "transposed")):
            check_random_layer(seed, kind, channels, "cuda", torch.float32, TOLERANCE["tf32"])


@on_both_cuda_paths
@pytest.mark.no_sanitizer
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=short_name)
@pytest.mark.parametrize(
    ("inputs", "outputs"), [(48, 64), (64, 28), (96, 96), (128, 64), (32, 128), (100, 250)]
)
def test_tall_tiles_are_right_and_change_no_bit(kernel_device, inputs, outputs, dtype):
    """The rows choose the tiles, but a row's result depends on its own neighbours alone."""
    coords = random_coords(110_000, (240, 240, 5)).cuda()
    feats = torch.randn(len(coords), inputs, device="cuda", dtype=dtype, requires_grad=True)
    weight = torch.randn(outputs, inputs, 3, 3, 3, device="cuda", dtype=dtype, requires_grad=True)

    def reference(feats, weight):
        return gather_conv(feats.cuda(), coords, coords, weight.cuda(), 1, 1).cpu()

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        out = F.conv3d(ts3.SparseTensor(feats, coords), weight).feats
        tolerance = TOLERANCE["tf32" if dtype == torch.float32 else dtype]
        compare(out, (feats, weight), reference, tolerance)
        for width in (4, 50):
            rows = (coords[:, 1] <= width).nonzero()[:, 0].flip(0)
            part = F.conv3d(ts3.SparseTensor(feats[rows], coords[rows]), weight).feats
            whole = coords[rows, 1] < width
            assert torch.equal(part[whole], out[rows[whole]])


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "kernel", "stride"),
    [
        *[(rows, 128, 128, 2, 2) for rows in (1, 127, 129, 100_003)],
        (200_001, 16, 16, 3, 1),
        pytest.param(60_000, 96, 96, 3, 1, marks=pytest.mark.no_sanitizer),
        pytest.param(40_000, 64, 64, 3, 1, marks=pytest.mark.no_sanitizer),
        (20_000, 32, 32, 3, 1),
        pytest.param(110_000, 128, 128, 3, 1, marks=pytest.mark.no_sanitizer),
        (30_000, 64, 32, 3, 2),
        pytest.param(9_000, 384, 256, 3, 1, marks=pytest.mark.no_sanitizer),
        pytest.param(5_000, 64, 64, 5, 1, marks=pytest.mark.no_sanitizer),
        (2_000, 8, 8, 7, 1),
    ],
)
def test_many_rows(kernel_device, rows, inputs, outputs, kernel, stride):
    on_gpu = kernel_device == "cuda"
    rows, dtype = (rows, torch.float16) if on_gpu else (min(rows, 6_001), torch.float32)
    if not on_gpu and inputs > 128:
        rows = 700
    side = int((rows / 2) ** 0.5) + 2
    coords = random_coords(rows, (side, side, 5)).to(kernel_device)
    feats = torch.randn(rows, inputs).to(kernel_device, dtype).requires_grad_()
    weight = torch.randn(outputs, inputs, *[kernel] * 3).to(kernel_device, dtype).requires_grad_()

    def run():
        return F.conv3d(ts3.SparseTensor(feats, coords), weight, stride=stride)

    out = run()

    def reference(feats, weight):
        on_device = (feats.to(kernel_device), coords, out.coords, weight.to(kernel_device))
        return gather_conv(*on_device, stride, (kernel - 1) // 2).cpu()

    compare(out.feats, (feats, weight), reference, TOLERANCE[dtype])
    repeats = [run().feats for _ in range(3)]
    repeats = [(y, *torch.autograd.grad(y, (feats, weight), y.detach())) for y in repeats]
    for repeat in repeats[1:]:
        assert all(map(torch.equal, repeat, repeats[0]))


def after_relu(rows, channels):
    """With a row of zeros and a row without any."""
    feats = torch.randn(rows, channels).relu()
    feats[0], feats[1] = 0, 1
    return feats


@pytest.mark.parametrize(
    "channels", [(32, 64, 1), (64, 96, 1), (72, 128, 1), (200, 192, 1), (80, 128, 2)], ids=str
)
def test_zeros_in_the_input_change_no_bit(kernel_device, channels, exact_float32):
    """The CPU skips zeros where they are many. A second sample without any turns that off."""
    inputs, outputs, groups = channels
    coords = random_coords(2100, (33, 33, 5), samples=1)
    coords[:, 0] = torch.arange(2100) >= 500
    feats = torch.cat([after_relu(500, inputs), torch.randn(1600, inputs)])
    weight = torch.randn(outputs, inputs // groups, 3, 3, 3)

    def run(feats):
        x = ts3.SparseTensor(feats.to(kernel_device), coords.to(kernel_device))
        return F.conv3d(x, weight.to(kernel_device), groups=groups).feats.cpu()

    sparse = torch.cat([feats[:500], after_relu(1600, inputs)])
    out = run(sparse)
    assert torch.equal(out[:500], run(feats)[:500])
    parts = zip(sparse.double().chunk(groups, 1), weight.double().chunk(groups))
    expected = torch.cat([gather_conv(f, coords, coords, w, 1, 1) for f, w in parts], 1)
    assert_near(out, expected, TOLERANCE[torch.float32])


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("place", ["input", "weight"])
def test_zeros_hide_no_value_that_is_not_finite(kernel_device, place, value, exact_float32):
    coords = random_coords(300, (12, 12, 5))
    feats, weight = after_relu(300, 64), torch.randn(64, 64, 3, 3, 3)
    if place == "input":
        feats[7, 63] = value
    else:
        weight[63, 5, 1, 1, 1] = value
    x = ts3.SparseTensor(feats.to(kernel_device), coords.to(kernel_device))
    out = F.conv3d(x, weight.to(kernel_device)).feats.cpu()
    expected = gather_conv(feats, coords, coords, weight, 1, 1)
    assert not expected.isfinite().all()
    assert torch.equal(out.isnan(), expected.isnan()) and torch.equal(out.isinf(), expected.isinf())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"stride": 2},
        {"transposed": True},
        {"stride": 2, "transposed": True, "generative": True},
    ],
    ids=str,
)
def test_first_and_second_derivatives(device, options):
    x = ts3.SparseTensor(torch.ones(9, 1), random_coords(9, (3, 3, 2))).to(device)
    sizes = [(9, 2), (2, 2, 3, 3, 1), (2,)]
    inputs = [torch.randn(s, dtype=torch.float64, device=device, requires_grad=True) for s in sizes]

    def layer(feats, weight, bias):
        return F.conv3d(x.replace_feats(feats), weight, bias, **options).feats

    assert torch.autograd.gradcheck(layer, inputs)
    assert torch.autograd.gradgradcheck(layer, inputs, fast_mode=True)

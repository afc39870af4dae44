"""Inputs and comparisons that the tests share."""

import math

import pytest
import torch

import torchsparse3d as ts3
import torchsparse3d.nn as spnn
from torchsparse3d import _torch

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
# The largest error allowed, as a share of the largest reference value.
TOLERANCE = {
    torch.float16: 1e-3,
    torch.bfloat16: 8e-3,
    torch.float32: 2e-5,
    torch.float64: 1e-12,
    "tf32": 2e-3,
}

whole_graphs = pytest.mark.skipif(_torch.VERSION < (2, 8), reason="fullgraph needs torch 2.8")
selective_checkpoints = pytest.mark.skipif(_torch.VERSION < (2, 5), reason="it came with torch 2.5")
dispatch_modes = pytest.mark.skipif(_torch.FALLBACKS_FORCED, reason="no public API shows a mode")


def short_name(value):
    return str(value).removeprefix("torch.")


def assert_near(actual, expected, tolerance, what="values"):
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    assert actual.shape == expected.shape, what
    if expected.numel():
        error, scale = (actual - expected).abs().max().item(), expected.abs().max().item()
        assert error <= tolerance * scale, f"{what}: error {error:.3g} at scale {scale:.3g}"


def random_coords(rows, shape=(8, 8, 8), samples=2, low=0):
    """Distinct voxels in random order."""
    cells = torch.randperm(samples * math.prod(shape))[:rows]
    coords = torch.stack(torch.unravel_index(cells, (samples, *shape)), 1)
    coords[:, 1:] += low
    return coords.int()


def random_tensor(rows, channels, device="cpu", dtype=torch.float32, shape=(8, 8, 8), **options):
    feats = torch.randn(rows, channels, dtype=torch.float64).to(device, dtype)
    return ts3.SparseTensor(feats, random_coords(rows, shape).to(device), **options)


def on_x_axis(positions, values=None, device="cpu", **options):
    """One channel (ones by default) at the given x, with y = z = 0, in sample 0."""
    coords = torch.tensor([[0, x, 0, 0] for x in positions], dtype=torch.int32).reshape(-1, 4)
    feats = torch.ones(len(coords)) if values is None else torch.tensor(values, dtype=torch.float32)
    return ts3.SparseTensor(feats[:, None].to(device), coords.to(device), **options)


def by_x(x):
    """{x coordinate: first channel}."""
    return dict(zip(x.coords.cpu()[:, 1].tolist(), x.feats.cpu()[:, 0].tolist()))


def by_coordinate(x):
    """{(batch, x, y, z): feature row} on the CPU, in float64 and with its gradient."""
    return dict(zip(map(tuple, x.coords.cpu().tolist()), x.feats.cpu().double()))


def assert_matches(out, inputs, reference, tolerance):
    """`out` against `reference(*inputs)` in float64: values, and gradients of a projection."""
    wide = [tensor.detach().cpu().double().requires_grad_() for tensor in inputs]
    expected = reference(*wide)
    assert_near(out, expected, tolerance)
    projection = torch.randn(out.shape).to(out.dtype)
    grads = torch.autograd.grad(out, inputs, projection.to(out.device))
    wanted = torch.autograd.grad(expected, wide, projection.double())
    for position, (grad, reference_grad) in enumerate(zip(grads, wanted)):
        assert_near(grad, reference_grad, tolerance, f"gradient of input {position}")


class SmallUNet(torch.nn.Module):
    """Every usual kind of layer once: SparseTensor `[N, 2]` to SparseTensor `[N, 3]`."""

    def __init__(self, width=4):
        super().__init__()
        self.stem = spnn.Sequential(spnn.Conv3d(2, width), spnn.BatchNorm(width), spnn.ReLU())
        self.down = spnn.Sequential(
            spnn.Conv3d(width, width, 2, 2), spnn.ResidualBlock(width, width)
        )
        self.up = spnn.Conv3d(width, width, 2, 2, transposed=True, bias=True)
        self.head = spnn.Linear(2 * width, 3)

    def forward(self, x):
        x = self.stem(x)
        return self.head(ts3.cat([self.up(self.down(x)), x]))


def output_and_gradients(model, x, call=None):
    """The output's features, then the gradients that a loss on them gives the parameters."""
    out = (model if call is None else call)(x)
    out = out.feats if isinstance(out, ts3.SparseTensor) else out
    model.zero_grad()
    out.sin().sum().backward()
    return [out.detach(), *(parameter.grad for parameter in model.parameters())]


def assert_all_near(actual, expected, tolerance):
    for position, pair in enumerate(zip(actual, expected, strict=True)):
        assert_near(*pair, tolerance, f"result {position}")

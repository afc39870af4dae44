"""Each bad input to convolution raises an error that names it, and leaves the device usable."""

import warnings

import pytest
import torch
from helpers import by_x, on_x_axis

import torchsparse3d as ts3
import torchsparse3d.nn as spnn
import torchsparse3d.nn.functional as F


def ones(*shape):
    return torch.ones(shape or (1, 1, 3, 3, 3))


def assert_still_works(device):
    assert by_x(F.conv3d(on_x_axis([0, 1], device=device), ones().to(device))) == {0: 2, 1: 2}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": ones(2, 1)}, TypeError, "x must be a SparseTensor, got Tensor"),
        ({"x": on_x_axis([0]).to(torch.int64)}, TypeError, "floating-point features"),
        ({"weight": ones(27, 1, 1)}, ValueError, r"weight must have shape \[C_out"),
        ({"weight": ones(1, 2, 3, 3, 3)}, ValueError, "x has 1 channels.*takes 2"),
        ({"weight": ones(0, 1, 3, 3, 3)}, ValueError, "some channels"),
        ({"weight": ones(1, 1, 3, 0, 3)}, ValueError, "kernel_size"),
        ({"weight": ones(1, 1, 33, 33, 33)}, ValueError, "at most 32768 taps"),
        ({"weight": ones().half()}, TypeError, "weight has dtype torch.float16, but x has"),
        ({"weight": ones().int()}, TypeError, "weight must have a floating"),
        ({"bias": ones(2)}, ValueError, r"bias must have shape \[1\]"),
        ({"bias": ones(1).double()}, TypeError, "bias has dtype"),
        ({"stride": 0}, ValueError, "stride"),
        ({"stride": (2, 2)}, ValueError, "stride must be one number or three"),
        ({"stride": 2.0}, TypeError, "stride must be an integer"),
        ({"dilation": -1}, ValueError, "dilation"),
        ({"padding": 0}, ValueError, r"needs padding \(1, 1, 1\)"),
        ({"padding": -1, "stride": 2}, ValueError, "padding"),
        ({"groups": 0}, ValueError, "groups"),
        ({"groups": 2}, ValueError, "groups=2"),
        ({"output_padding": 1, "stride": 2}, ValueError, "transposed layers only"),
        ({"output_padding": 2, "stride": 2, "transposed": True}, ValueError, "below the stride"),
        ({"transposed": True, "stride": 2}, ValueError, "target="),
        ({"target": ones(2, 4)}, TypeError, "target must be a SparseTensor"),
        ({"target": on_x_axis([0]), "generative": True}, ValueError, "generative"),
        ({"target": on_x_axis([3, 3])}, ValueError, "duplicate"),
    ],
)
def test_bad_arguments(device, changes, error, message):
    given = {"x": on_x_axis([0, 1]), "weight": ones(), **changes}
    with pytest.raises(error, match=message):
        F.conv3d(**{k: v.to(device) if hasattr(v, "to") else v for k, v in given.items()})
    assert_still_works(device)


@pytest.mark.parametrize("name", ["weight", "bias", "target"])
def test_another_device(any_device, name):
    given = {"weight": ones(), "bias": ones(1), "target": on_x_axis([0])}
    other = "meta" if any_device == "cpu" else "cpu"
    given = {k: v.to(other if k == name else any_device) for k, v in given.items()}
    with pytest.raises(ValueError, match=f"{name} is on device {other}"):
        F.conv3d(on_x_axis([0, 1], device=any_device), **given)
    assert_still_works(any_device)


LAYERS = {
    "k3": lambda: spnn.Conv3d(1, 1),
    "k1": lambda: spnn.Conv3d(1, 1, 1),
    "strided": lambda: spnn.Conv3d(1, 1, 2, 2),
    "generative": lambda: spnn.Conv3d(1, 1, 2, 2, transposed=True, generative=True),
    "fused": lambda: spnn.ResidualBlock(1, 1),
    "pool": lambda: spnn.MaxPool3d(2),
}
BIG = 2**31 - 1


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize(
    ("coords", "options", "message"),
    [
        ([[0, 5, 0, 0], [0, 1, 0, 0], [0, 5, 0, 0]], {}, r"rows 0 and 2.*\(0, 5, 0, 0\).*voxelize"),
        ([[0, 1, 1, 1]] * 3000, {}, r"rows 0 and 1.*\(0, 1, 1, 1\)"),
        ([[0, 0, 0, 0], [0, 4, 0, 0]], {"spatial_shape": 4}, r"row 1.*\(0, 4, 0, 0\).*bounds"),
        ([[0, 0, 0, -1]], {"spatial_shape": 4}, r"\(0, 0, 0, -1\).*bounds"),
        ([[0, 0, 0, 0], [-1, 0, 0, 0]], {}, "row 1.*negative batch"),
        ([[-1, 0, 0, 0]], {}, "negative batch"),
        ([[2, 0, 0, 0]], {"batch_size": 2}, "outside batch_size 2"),
        ([[0, 0, 0, 0]], {"batch_size": 0}, "outside batch_size 0"),
        ([[0, -BIG, -BIG, -BIG], [0, BIG, BIG, BIG]], {}, r"2\^62"),
    ],
)
def test_bad_coordinates(device, layer, coords, options, message):
    coords = torch.tensor(coords, dtype=torch.int32, device=device)
    x = ts3.SparseTensor(torch.ones(len(coords), 1, device=device), coords, **options)
    for _ in range(2):  # a failed check is not cached as a success
        with pytest.raises(ValueError, match=message):
            LAYERS[layer]().to(device)(x)
    assert_still_works(device)


def test_outputs_past_int32(device):
    with pytest.raises(ValueError, match="int32"):
        LAYERS["generative"]().to(device)(on_x_axis([2**30], device=device))


def test_a_transposed_layer_of_another_stride(device):
    coarse = spnn.Conv3d(1, 1, 2, 2).to(device)(on_x_axis([0, 1], device=device))
    with pytest.raises(ValueError, match=r"came from stride \(1, 1, 1\).*target="):
        spnn.Conv3d(1, 1, 4, 4, transposed=True).to(device)(coarse)


def test_a_bad_layer_is_refused_when_made():
    for options, message in [
        ({"in_channels": 0}, "in_channels"),
        ({"groups": 3}, "groups=3 must divide"),
        ({"kernel_size": (3, 3)}, "kernel_size"),
    ]:
        with pytest.raises(ValueError, match=message):
            spnn.Conv3d(**{"in_channels": 4, "out_channels": 4, **options})


def test_a_target_from_another_level_warns(device):
    x = ts3.SparseTensor(torch.ones(2, 1), torch.tensor([[0, 0, 0, 0], [0, 5, 0, 0]])).to(device)
    middle = F.max_pool3d(x, 2)
    coarse = F.max_pool3d(middle, 2)
    with pytest.warns(UserWarning, match=r"to \(2, 2, 2\), but target has stride \(1, 1, 1\)"):
        F.upsample(coarse, 2, target=x)
    with pytest.warns(UserWarning, match=r"but target has stride \(4, 4, 4\)"):
        F.conv3d(x, torch.ones(1, 1, 2, 2, 2, device=device), stride=2, target=coarse)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        F.upsample(coarse, 2, target=middle)
        F.upsample(coarse, 2, target=ts3.SparseTensor(middle.feats, middle.coords))


def test_a_warning_names_the_callers_file(device):
    x = ts3.SparseTensor(torch.ones(1, 1), torch.tensor([[0, 5, 0, 0]])).to(device)
    coarse = F.max_pool3d(F.max_pool3d(x, 2), 2)
    with pytest.warns(UserWarning, match="but target has stride") as caught:
        spnn.Upsample(2)(coarse, target=x)
    assert [warning.filename for warning in caught] == [__file__]

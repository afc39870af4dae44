"""The per-sample norms and the row-wise layers, against torch's own."""

import pytest
import torch
from helpers import FLOATS, TOLERANCE, assert_matches, assert_near, random_tensor, short_name
from torch import nn

import torchsparse3d as ts3
import torchsparse3d.nn as spnn
import torchsparse3d.nn.functional as F
from torchsparse3d.nn.functional import rowwise


def dense_group_norm(feats, batch, groups, weight, bias):
    out = torch.zeros_like(feats)
    for sample in batch.unique():
        own = batch == sample
        out[own] = torch.group_norm(feats[own].T[None], groups, weight, bias)[0].T
    return out


@pytest.mark.parametrize("dtype", FLOATS, ids=short_name)
@pytest.mark.parametrize(("rows", "groups"), [(40, 1), (40, 12), (900, 3)])
def test_group_norm(device, dtype, rows, groups):
    x = random_tensor(rows, 12, device, dtype, batch_size=3)
    inputs = [x.feats, *torch.randn(2, 12).to(device, dtype)]
    feats, weight, bias = (tensor.requires_grad_() for tensor in inputs)
    out = F.group_norm(x, groups, weight, bias)
    assert out.dtype == dtype and out.coords is x.coords

    def reference(feats, weight, bias):
        return dense_group_norm(feats, x.coords.cpu()[:, 0], groups, weight, bias)

    assert_matches(out.feats, [feats, weight, bias], reference, TOLERANCE[dtype])


@pytest.mark.parametrize(
    ("layer", "groups"), [(spnn.GroupNorm(2, 6), 2), (spnn.InstanceNorm(6), 6)], ids=["2", "6"]
)
def test_norm_layers_with_a_large_mean(device, layer, groups):
    x = random_tensor(500, 6, device)
    x.feats += 1000
    expected = dense_group_norm(x.feats.cpu().double(), x.coords.cpu()[:, 0], groups, None, None)
    assert_near(layer.to(device)(x).feats, expected, 1e-3)


def test_a_sample_of_one_voxel_is_finite(device):
    x = random_tensor(1, 4, device)
    x.feats.requires_grad_()
    out = spnn.InstanceNorm(4, affine=True).to(device)(x).feats
    out.sum().backward()
    assert not out.any() and not x.feats.grad.any()


ROWWISE = {
    "Linear": (6, 9),
    "LayerNorm": (6,),
    "ReLU": (),
    "LeakyReLU": (0.2,),
    "SiLU": (),
    "GELU": ("tanh",),
    "ELU": (0.5,),
    "RMSNorm": (6, 1e-5),
    "PReLU": (6,),
    "Softplus": (2.0,),
    "Softmax": (1,),
    "LogSoftmax": (-1,),
    **dict.fromkeys(["ReLU6", "Hardswish", "Mish", "Sigmoid", "Tanh"], ()),
}


@pytest.mark.parametrize("dtype", FLOATS, ids=short_name)
@pytest.mark.parametrize("name", ROWWISE)
def test_rowwise_layers_equal_their_namesakes(device, dtype, name):
    layer = getattr(spnn, name)(*ROWWISE[name]).to(device, dtype)
    namesake = getattr(nn, name)(*ROWWISE[name])
    x = random_tensor(300, 6, device, dtype)
    out = layer(x)
    assert out.coords is x.coords and out.dtype == dtype

    def reference(feats, *parameters):
        return torch.func.functional_call(
            namesake, dict(zip(layer.state_dict(), parameters)), feats
        )

    inputs = [x.feats.requires_grad_(), *layer.parameters()]
    # torch's own CPU layer norm adds its parameters' gradients in the narrow dtype.
    slack = 20 if (name, device) == ("LayerNorm", "cpu") else 1
    slack *= 3 if name in ("RMSNorm", "PReLU", "Softmax", "LogSoftmax", "Sigmoid", "Tanh") else 1
    floor = 1e-7 * (name == "Hardswish")  # torch's CUDA kernel has 1 / 6 in float32
    assert_matches(layer(x).feats, inputs, reference, max(slack * TOLERANCE[dtype], floor))


@pytest.mark.parametrize("rows", [0, 1])
def test_sync_batch_norm_alone_on_under_two_rows(device, rows):
    layer = nn.SyncBatchNorm.convert_sync_batchnorm(spnn.BatchNorm(4)).to(device)
    assert not layer(random_tensor(rows, 4, device)).feats.any()
    assert layer.running_var.tolist() == [1] * 4


def test_dropout(device):
    x = random_tensor(500, 8, device)
    layer = spnn.Dropout(0.75)
    out = layer(x).feats
    assert 0.7 < (out == 0).float().mean() < 0.8
    assert torch.equal(out[out != 0], 4 * x.feats[out != 0])
    assert torch.equal(layer.eval()(x).feats, x.feats)


def test_bad_arguments(device):
    x = random_tensor(5, 6, device)
    for layer in (spnn.Linear(4, 2), spnn.LayerNorm(4), spnn.GroupNorm(2, 4), spnn.InstanceNorm(4)):
        with pytest.raises(ValueError, match="x has 6 channels"):
            layer.to(device)(x)
    for layer in (spnn.Linear(6, 2), spnn.LayerNorm(6), spnn.GroupNorm(2, 6), spnn.ReLU()):
        with pytest.raises(TypeError, match="x must be a SparseTensor"):
            layer(x.feats)
    with pytest.raises(ValueError, match="num_groups must divide"):
        F.group_norm(x, 4)
    with pytest.raises(ValueError, match=r"weight must have shape \[6\]"):
        F.group_norm(x, 2, x.feats[0, :1])
    with pytest.raises(ValueError, match="eps"):
        F.group_norm(x, 2, eps=-1)


FUNCTIONS = {
    "relu": {},
    "leaky_relu": {"negative_slope": 0.2},
    "elu": {"alpha": 0.5},
    "gelu": {"approximate": "tanh"},
    "silu": {},
    "softplus": {"beta": 2.0, "threshold": 1.0},
    "sigmoid": {},
    "tanh": {},
    "softmax": {},
    "log_softmax": {},
    "dropout": {"p": 0.25},
    "layer_norm": {"weight": torch.arange(6.0), "bias": torch.ones(6), "eps": 0.1},
    "rms_norm": {"weight": torch.arange(6.0), "eps": 0.1},
}


@pytest.mark.parametrize("name", rowwise.__all__)
def test_rowwise_functions_equal_their_namesakes(device, name):
    options = {k: v.to(device) if torch.is_tensor(v) else v for k, v in FUNCTIONS[name].items()}
    x = random_tensor(50, 6, device)
    axis = [[6]] if "norm" in name else [1] * ("softmax" in name)
    with torch.random.fork_rng([0] * (device == "cuda")):
        out = getattr(F, name)(x, **options)
    assert out.coords is x.coords
    assert torch.equal(out.feats, getattr(nn.functional, name)(x.feats, *axis, **options))
    with pytest.raises(TypeError, match="x must be a SparseTensor"):
        getattr(F, name)(x.feats)


def test_rowwise_applies_any_module(device):
    layer, x = spnn.Rowwise(nn.Bilinear(6, 2, 3)).to(device), random_tensor(50, 6, device)
    other = torch.randn(50, 2, device=device)
    assert torch.equal(layer(x, other).feats, layer.module(x.feats, other))
    with pytest.raises(ValueError, match="feats must have shape"):
        spnn.Rowwise(nn.Flatten(0))(x)


def test_softmax_never_crosses_voxels():
    with pytest.raises(ValueError, match="the channels"):
        spnn.Softmax(0)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOATS[:3], ids=short_name)
@pytest.mark.parametrize("channels", [4, 32, 48, 132, 384, 512])
@pytest.mark.parametrize("rows", [0, 1, 9001])
def test_the_layer_norm_kernel(dtype, channels, rows):
    x = random_tensor(rows, channels, "cuda", dtype, (20, 20, 20)) + 3
    inputs = [x.feats, *torch.randn(2, channels).to("cuda", dtype)]
    _, weight, bias = (tensor.requires_grad_() for tensor in inputs)

    def reference(feats, weight, bias):
        return torch.layer_norm(feats, [channels], weight, bias)

    assert_matches(F.layer_norm(x, weight, bias).feats, inputs, reference, TOLERANCE[dtype])


def test_layer_norm_has_second_derivatives(device):
    x, layer = random_tensor(50, 8, device), spnn.LayerNorm(8).to(device)
    inputs, results = [x.feats.requires_grad_(), *layer.parameters()], []
    for out in (layer(x).feats, nn.LayerNorm.forward(layer, x.feats)):
        grads = torch.autograd.grad(out.sin().sum(), inputs, create_graph=True)
        results.append(torch.autograd.grad(sum(grad.square().sum() for grad in grads), inputs))
    for pair in zip(*results):
        assert_near(*pair, 1e-4)


@pytest.mark.parametrize("same_rows", [True, False])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=short_name)
def test_layer_norm_adds_a_residual_and_casts(device, same_rows, dtype):
    x, layer = random_tensor(300, 8, device), spnn.LayerNorm(8).to(device)
    added = torch.randn_like(x.feats, requires_grad=True)
    residual = ts3.SparseTensor(added.flip(0), x.coords.flip(0))
    x.feats.requires_grad_()
    out = layer(x, residual=x.replace_feats(added) if same_rows else residual, dtype=dtype).feats
    assert out.dtype == (dtype or torch.float32)

    def reference(feats, added, weight, bias):
        return torch.layer_norm(feats, [8], weight, bias) + added

    assert_matches(out, [x.feats, added, *layer.parameters()], reference, TOLERANCE[out.dtype])

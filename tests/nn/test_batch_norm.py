"""Batch norm and the fused blocks against torch's separate layers."""

import copy

import pytest
import torch
from helpers import FLOATS, TOLERANCE, assert_near, random_tensor, short_name
from torch import nn

import torchsparse3d as ts3
import torchsparse3d.nn as spnn


def randomised(module):
    for name, tensor in module.state_dict().items():
        if tensor.dim() == 1:
            tensor.copy_(
                torch.rand(len(tensor)) + 0.5 if "var" in name else torch.randn(len(tensor))
            )
    return module


def with_hooks(module):
    """A copy whose every layer has a hook, so that nothing is fused and torch's norm runs."""
    module = copy.deepcopy(module)
    for layer in module.modules():
        layer.register_forward_hook(lambda *_: None)
    return module


def assert_same_step(ours, theirs, x, tolerance):
    results = []
    for module in (ours, theirs):
        feats = (
            x.feats.detach().to(next(module.parameters()).dtype) if module is theirs else x.feats
        )
        feats = feats.detach().requires_grad_()
        out = module(x.replace_feats(feats)).feats
        torch.manual_seed(1)
        out.backward(torch.randn(out.shape).bfloat16().to(out))
        grads = {f"gradient of {name}": p.grad for name, p in module.named_parameters()}
        results.append({"out": out, "gradient of x": feats.grad, **grads, **module.state_dict()})
    assert list(results[0]) == list(results[1])
    for name, value in results[0].items():
        assert_near(value, results[1][name], tolerance, name)


@pytest.mark.parametrize("dtype", FLOATS, ids=short_name)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("rows", "channels"), [(7, 1), (300, 19), (5000, 96), (40, 5000), (70_000, 16)]
)
def test_equals_torch(device, dtype, training, rows, channels):
    wide = torch.float64 if dtype == torch.float64 else torch.float32
    norm = randomised(spnn.BatchNorm(channels)).to(device, wide).train(training)
    x = random_tensor(rows, channels, device, dtype, (64, 64, 16))
    assert_same_step(norm, with_hooks(norm).double(), x, TOLERANCE[dtype])


@pytest.mark.parametrize(
    "options", [{"momentum": None}, {"track_running_stats": False}, {"affine": False}], ids=str
)
def test_options_follow_torch(any_device, options):
    ours, theirs = spnn.BatchNorm(3, **options).to(any_device), nn.BatchNorm1d(3, **options)
    for training in (True, True, False):
        x = random_tensor(20, 3)
        out = ours.train(training)(x.to(any_device))
        assert_near(out.feats, theirs.train(training)(x.feats), 1e-5)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    for name, value in theirs.state_dict().items():
        assert_near(ours.state_dict()[name], value, 1e-5, name)


def test_large_mean_and_outlying_first_row(device):
    x = random_tensor(60_000, 8, device, shape=(64, 64, 16))
    x.feats = x.feats + 1000
    x.feats[0] = 1200
    expected = nn.functional.batch_norm(x.feats.double(), None, None, training=True)
    assert_near(spnn.BatchNorm(8).to(device)(x).feats[1:], expected[1:], 1e-4)


@pytest.mark.parametrize("rows", [0, 1])
def test_under_two_rows_leaves_statistics(any_device, rows):
    norm = spnn.BatchNorm(4).to(any_device)
    x = random_tensor(rows, 4, any_device)
    out = norm(x.replace_feats(x.feats.requires_grad_())).feats
    out.sum().backward()
    assert out.cpu().tolist() == [[0] * 4] * rows
    assert norm.weight.grad.cpu().tolist() == [0] * 4
    assert norm.running_var.cpu().tolist() == [1] * 4
    assert norm.num_batches_tracked.item() == 0


def test_equal_half_rows_give_zeros(device):
    x = random_tensor(4, 8, device).replace_feats(torch.full((4, 8), 3.0, device=device).half())
    out = spnn.BatchNorm(8).to(device)(x.replace_feats(x.feats.requires_grad_())).feats
    out.backward(torch.rand_like(out))
    assert not out.any()
    assert x.feats.grad.isfinite().all()


BLOCKS = {
    "conv, norm, relu": lambda: spnn.Sequential(
        spnn.Conv3d(8, 16), spnn.BatchNorm(16), spnn.ReLU()
    ),
    "torch's layers": lambda: spnn.Sequential(
        spnn.Conv3d(8, 5, 2, 2), nn.BatchNorm1d(5), nn.ReLU(True)
    ),
    "conv, relu": lambda: spnn.Sequential(spnn.Conv3d(8, 8, groups=8, bias=True), spnn.ReLU()),
    "norm first": lambda: spnn.Sequential(spnn.BatchNorm(8), spnn.ReLU(), spnn.Conv3d(8, 3)),
    "residual": lambda: spnn.ResidualBlock(8, 8),
    "residual, wider": lambda: spnn.ResidualBlock(8, 64),
    "residual, strided": lambda: spnn.ResidualBlock(8, 12, stride=2),
}


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", BLOCKS)
def test_fused_equals_separate(device, name, training):
    block = randomised(BLOCKS[name]()).to(device, torch.float64).train(training)
    x = random_tensor(300, 8, device, torch.float64)
    assert_same_step(block, with_hooks(block), x, 1e-10)


@pytest.mark.parametrize("name", BLOCKS)
def test_folded_inference_equals_separate(kernel_device, name):
    dtype = torch.float16 if kernel_device == "cuda" else torch.float32
    block = randomised(BLOCKS[name]()).to(kernel_device, dtype).eval()
    x = random_tensor(300, 8, kernel_device, dtype)
    with torch.no_grad():
        assert_near(
            block(x).feats, with_hooks(block).double()(x.double()).feats, 2 * TOLERANCE[dtype]
        )


def test_hooks_see_every_layer():
    block = spnn.ResidualBlock(4, 6)
    for layer in block.modules():
        calls = []
        handle = layer.register_forward_hook(lambda *_, calls=calls: calls.append(1))
        block(random_tensor(30, 4))
        handle.remove()
        assert calls == [1], layer


def test_second_derivatives(device):
    block = randomised(spnn.ResidualBlock(2, 2)).to(device, torch.float64)
    x = random_tensor(12, 2, device, torch.float64, (3, 3, 2))
    feats = x.feats.requires_grad_()
    assert torch.autograd.gradgradcheck(lambda f: block(x.replace_feats(f)).feats, [feats])
    grads = [
        torch.autograd.grad(block(x).feats.square().sum(), feats, create_graph=graph)[0]
        for graph in (False, True)
    ]
    assert_near(*grads, 1e-10)


def test_state_dict_is_flat_and_survives_sync_conversion():
    model = randomised(spnn.Sequential(spnn.Conv3d(2, 3), spnn.BatchNorm(3)))
    plain = nn.Sequential(nn.Conv3d(2, 3, 3, bias=False), nn.BatchNorm1d(3))
    plain.load_state_dict(model.state_dict())
    synced = spnn.Sequential(spnn.Conv3d(2, 3), spnn.BatchNorm(3))
    synced = nn.SyncBatchNorm.convert_sync_batchnorm(synced)
    synced.load_state_dict(plain.state_dict())
    assert isinstance(synced[1].norm, nn.SyncBatchNorm)
    assert list(synced.state_dict()) == list(plain.state_dict())
    x = random_tensor(30, 2)
    assert_near(synced.eval()(x).feats, model.eval()(x).feats, 1e-5)


def test_sequential_applies_torch_layers_to_features():
    linear = nn.Linear(3, 4)
    model = spnn.Sequential(linear, nn.Tanh(), spnn.GlobalMaxPool(), nn.Flatten(0))
    x = ts3.SparseTensor(torch.randn(2, 3), torch.tensor([[0, 0, 0, 0], [1, 0, 0, 0]]))
    assert_near(model(x), linear(x.feats).tanh().flatten(), 1e-6)


def test_a_subclass_of_torchs_sequential_gets_the_sparse_tensor():
    class Block(nn.Sequential):
        pass

    x, inner = random_tensor(50, 4), Block(spnn.Conv3d(4, 4), spnn.ReLU())
    assert torch.equal(spnn.Sequential(inner)(x).feats, inner(x).feats)


def test_a_residual_block_takes_a_plain_activation():
    x, block = random_tensor(50, 4), spnn.ResidualBlock(4, 4).eval()
    block.relu = nn.GELU()
    assert_near(block(x).feats, nn.functional.gelu(block.body(x).feats + x.feats), 1e-6)


def test_the_training_flag_freezes_the_statistics():
    norm = spnn.BatchNorm(4)
    norm.training = False
    norm(random_tensor(50, 4))
    assert norm.num_batches_tracked == 0


def test_one_row_passes_a_watched_norm():
    norm = spnn.BatchNorm(4)
    norm.norm.register_forward_hook(lambda *_: None)
    assert norm(random_tensor(1, 4)).feats.tolist() == [[0.0] * 4]


def test_a_kept_graph_gives_the_same_gradients_again(device):
    x, block = random_tensor(300, 8, device), spnn.ResidualBlock(8, 8).to(device)
    loss = block(x).feats.sin().sum()
    first = torch.autograd.grad(loss, list(block.parameters()), retain_graph=True)
    assert all(map(torch.equal, first, torch.autograd.grad(loss, list(block.parameters()))))

"""Compares a model that runs programs with a copy that runs one layer at a time."""

import contextlib
import copy

import torch
from helpers import assert_near
from torch import nn

import torchsparse3d as ts3


@contextlib.contextmanager
def layer_by_layer():
    """A hook on every module keeps containers from recording, and makes torch's norms run."""
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        yield


def randomised(model):
    for name, tensor in model.state_dict().items():
        if tensor.dim() == 1:
            tensor.copy_(
                torch.rand_like(tensor) + 0.5 if "var" in name else torch.randn_like(tensor)
            )
    return model


def tensors_in(result):
    if isinstance(result, tuple | list):
        return [tensor for item in result for tensor in tensors_in(item)]
    for name in ("feats", "features"):
        result = getattr(result, name, result)
    return [result]


def step(model, make_input):
    """The results, the gradients of a loss on them, and the buffers afterwards."""
    torch.manual_seed(1)
    x = make_input()
    leaves = [t for t in (*tensors_in(x), *model.parameters()) if t.requires_grad]
    results = tensors_in(model(x))
    assert all(type(result) is torch.Tensor for result in results)
    with torch.enable_grad():
        losses = [result.sin().sum() for result in results if result.requires_grad]
        grads = torch.autograd.grad(sum(losses), leaves, allow_unused=True) if losses else ()
    return {
        **{f"result {i}": result for i, result in enumerate(results)},
        **{f"needs gradient {i}": torch.tensor(r.requires_grad) for i, r in enumerate(results)},
        **{f"gradient {i}": grad for i, grad in enumerate(grads) if grad is not None},
        **{name: buffer.clone() for name, buffer in model.named_buffers()},
    }


def assert_same(actual, expected, tolerance=1e-9):
    assert list(actual) == list(expected)
    for name, value in expected.items():
        # A bias before a batch norm has no gradient but for rounding, so the scale is at least 1.
        padded = [
            torch.cat([t.detach().flatten().double().cpu(), torch.ones(1)])
            for t in (actual[name], value)
        ]
        assert actual[name].shape == value.shape and actual[name].dtype == value.dtype, name
        assert_near(*padded, tolerance, name)


def assert_like_separate_layers(model, make_input, tolerance=1e-9, optimize=True):
    """In training and evaluation, with and without gradients."""
    plain, fast = model, copy.deepcopy(model)
    if optimize:
        ts3.optimize(fast)
    for training, with_grad in [(True, True), (False, False), (False, True), (True, False)]:
        with torch.set_grad_enabled(with_grad):
            with layer_by_layer():
                expected = step(plain.train(training), make_input)
            assert_same(step(fast.train(training), make_input), expected, tolerance)
    return fast


def programs_in(model):
    return ts3.explain(model).count("Program ")

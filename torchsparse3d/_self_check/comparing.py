"""Runs a function on a device, and compares its results and gradients with float64 on the CPU."""

import contextlib
import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

# Relative to the largest value. A float32 convolution may run as TF32, with float16's precision.
TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def random(*shape: int, seed: int = 0) -> Tensor:
    """Multiples of 1/256 in [0, 1), which every dtype holds exactly."""
    return torch.randint(256, shape, generator=torch.Generator().manual_seed(seed)) / 256


def cloud(*shape: int, seed: int = 0) -> Tensor:
    """Points in the unit cube, with no ties between their distances."""
    return torch.rand(*shape, 3, generator=torch.Generator().manual_seed(seed))


def compare(what: str, found: Tensor, expected: Tensor, tolerance: float) -> None:
    """`tolerance` is relative to the largest expected value."""
    if found.shape != expected.shape:
        raise ArithmeticError(f"{what}: shape {list(found.shape)}, not {list(expected.shape)}")
    expected = expected.detach().cpu().double()
    error = (found.detach().cpu().double() - expected).abs().max() / expected.abs().max()
    if not error <= tolerance:
        raise ArithmeticError(f"{what}: off by {error:.1e}, where {tolerance:.0e} is allowed")


def agree(
    function: Callable[..., Tensor],
    inputs: list[Tensor],
    device: str,
    dtype: torch.dtype = torch.float32,
    *,
    reference: Callable[..., Tensor] | None = None,
    tolerance: float | None = None,
) -> None:
    """Without a `reference` the CPU's float64 kernels are one, as the project's tests hold them to
    plain torch."""

    def results(function: Callable[..., Tensor], device: str, dtype: torch.dtype) -> list[Tensor]:
        leaves = [tensor.detach().to(dtype).to(device).requires_grad_() for tensor in inputs]
        out = function(*leaves)
        return [out, *torch.autograd.grad(out, leaves, _projection(out))]

    found = results(function, device, dtype)
    expected = results(reference or function, "cpu", torch.float64)
    names = ["output", *(f"gradient {number + 1}" for number in range(len(inputs)))]
    for name, ours, theirs in zip(names, found, expected):
        compare(name, ours, theirs, tolerance or TOLERANCES[dtype])


def module_agrees(
    module: nn.Module,
    call: Callable[[nn.Module, str, torch.dtype], Tensor],
    device: str,
    dtype: torch.dtype,
    tolerance: float,
) -> None:
    """A training step of `call(module, device, dtype)`, and then inference.

    A rounding that flips a ReLU changes one row's gradient by much, so only the parameters'
    gradients are compared, all as one.
    """

    def results(device: str, dtype: torch.dtype) -> list[Tensor]:
        own = copy.deepcopy(module).to(device, torch.promote_types(dtype, torch.float32))
        with torch.autocast("cuda", dtype) if dtype.itemsize == 2 else contextlib.nullcontext():
            out = call(own, device, dtype)
            gradients = torch.autograd.grad(out, list(own.parameters()), out.detach() / 64)
            with torch.no_grad():
                inferred = call(own.eval(), device, dtype)
        return [out, torch.cat([gradient.flatten() for gradient in gradients]), inferred]

    on_gpu = torch.device(device).type == "cuda"
    found = results(device, dtype if on_gpu else torch.float32)
    names = ("output", "gradients", "inference")
    for name, ours, theirs in zip(names, found, results("cpu", torch.float64)):
        compare(name, ours, theirs, tolerance)


def _projection(out: Tensor) -> Tensor:
    return (random(out.numel(), seed=9) - 0.25).view(out.shape).to(out.dtype).to(out.device)

"""Autocast for our ops."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..._eager import is_compiling
from ..._torch import is_any_autocast_enabled, may_have_tangents, quick_apply, without_autocast

_DEVICE_TYPES = ("cpu", "cuda")


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """The dtype that autocast wants for a feature op on `tensor`, or None to leave it alone."""
    device_type = "cuda" if tensor.is_cuda else "cpu" if tensor.is_cpu else tensor.device.type
    if device_type not in _DEVICE_TYPES and not torch.amp.is_autocast_available(device_type):
        return None
    if not torch.is_autocast_enabled(device_type) or tensor.dtype == torch.float64:
        return None
    return torch.get_autocast_dtype(device_type)


def wants_grad(*tensors: Tensor | None) -> bool:
    """Every differentiable op asks this, so it also refuses tangents, which a kernel would drop."""
    if may_have_tangents():
        _refuse_tangents(tensors)
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def _refuse_tangents(tensors: tuple[Tensor | None, ...]) -> None:
    if any(t is not None and forward_ad.unpack_dual(t).tangent is not None for t in tensors):
        raise NotImplementedError("torchsparse3d's ops have no forward-mode derivative")


def refuse_second_derivative(what: str) -> None:
    """For a `backward`, where gradients are enabled only under `create_graph`."""
    if torch.is_grad_enabled():
        raise RuntimeError(f"{what} has no second derivative, so it cannot take create_graph=True")


def amp_function(rule: Any) -> Callable[..., Any]:
    """The `apply` of an autograd Function that has `rule`'s `forward` and `backward`.

    `custom_fwd` and `custom_bwd` each serve one device type and cannot be stacked, so this makes a
    Function for each and picks by the first argument. Outside autocast a third stands in, without
    those wrappers and that of `Function.apply`: they take the host longer than most kernels run.
    """

    def function(forward: Callable[..., Any], backward: Callable[..., Any]) -> Any:
        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        return type(rule.__name__.lstrip("_"), (torch.autograd.Function,), methods)

    def backward_without_autocast(ctx: Any, *grads: Any) -> Any:
        if not is_any_autocast_enabled():
            return rule.backward(ctx, *grads)
        with without_autocast():
            return rule.backward(ctx, *grads)

    on_cpu, on_cuda = (
        function(
            torch.amp.custom_fwd(rule.forward, device_type=device_type),
            torch.amp.custom_bwd(rule.backward, device_type=device_type),
        )
        for device_type in _DEVICE_TYPES
    )
    bare_apply = quick_apply(function(rule.forward, backward_without_autocast))

    def apply(first: Tensor, *others: Any) -> Any:
        if is_compiling() or is_any_autocast_enabled():
            return (on_cuda if first.is_cuda else on_cpu).apply(first, *others)
        return bare_apply(first, *others)

    return apply

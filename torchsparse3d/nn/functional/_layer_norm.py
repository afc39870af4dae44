"""Layer norm, with the residual after it and the cast for the next layer in the same kernel."""

from typing import Any

import torch
from torch import Tensor

from ..._checks import FLOATS
from ..._eager import is_eager
from ..._torch import is_nvidia
from ...backend import layer_norm as native
from ...tensor import SparseTensor, on_rows, on_voxels, voxels_of
from ._amp import amp_function, autocast_dtype, wants_grad


def normalized_rows(
    x: SparseTensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    residual: SparseTensor | None = None,
    dtype: torch.dtype | None = None,
) -> SparseTensor:
    feats = x._feats
    if dtype is not None and dtype not in FLOATS:
        raise TypeError(f"dtype must be a floating-point dtype, got {dtype}")
    if residual is not None and not _is_like(residual, x):
        out = normalized_rows(x, weight, bias, eps) + residual
        return out if dtype is None else out.to(dtype)
    added = None if residual is None else residual._feats
    if weight is None or bias is None or dtype == torch.float64 or not _has_kernel(feats, weight):
        out = on_rows(lambda rows: torch.layer_norm(rows, rows.shape[1:], weight, bias, eps), x)
        out = out if added is None else out + added
        return out if dtype is None else out.to(dtype)
    if dtype is None:
        dtype = feats.dtype if autocast_dtype(feats) is None else torch.float32  # as torch's
        dtype = dtype if added is None else torch.promote_types(dtype, added.dtype)
    apply = _layer_norm if wants_grad(feats, weight, bias, added) else _forward
    count = x._voxels.sites.count
    return on_voxels(apply(feats, count, weight, bias, float(eps), added, dtype), x._voxels)


def _is_like(residual: SparseTensor, x: SparseTensor) -> bool:
    """Whether the kernel can add it row by row."""
    feats = residual._feats if voxels_of(residual, "residual").sites is x._voxels.sites else None
    return feats is not None and feats.shape == x._feats.shape and feats.dtype in FLOATS[:3]


def _has_kernel(feats: Tensor, weight: Tensor) -> bool:
    if not (is_eager() and is_nvidia(feats) and feats.is_floating_point()):
        return False
    return weight.device == feats.device and weight.element_size() < 8 and native.takes(feats)


def _forward(
    x: Tensor,
    count: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    residual: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    out = x.new_empty(x.shape, dtype=dtype)
    native.layer_norm(x, count, inner=native.Norm(weight, bias, eps), residual=residual, total=out)
    return out


class _LayerNorm:
    @staticmethod
    def forward(ctx: Any, x: Tensor, count: Tensor | None, weight: Tensor, *others: Any) -> Tensor:
        ctx.save_for_backward(x, weight, others[0])
        ctx.count, ctx.eps = count, others[1]
        return _forward(x, count, weight, *others)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias = ctx.saved_tensors
        if torch.is_grad_enabled():
            x_grad, *sums = _differentiable_grads(x, weight, ctx.eps, grad)
        else:
            norm = native.Norm(weight, bias, ctx.eps)
            grads = native.layer_norm_grad(grad, ctx.count, x.dtype, x=x, inner=norm)
            x_grad, *sums = grads.x, grads.inner_weight, grads.inner_bias
        return x_grad, None, *sums, None, grad if ctx.needs_input_grad[5] else None, None


def _differentiable_grads(
    x: Tensor, weight: Tensor, eps: float, grad: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    x, grad = x.float(), grad.float()
    centred = x - x.mean(1, keepdim=True)
    factor = (centred.square().mean(1, keepdim=True) + eps).rsqrt()
    unit, scaled = centred * factor, grad * weight
    kept = scaled - scaled.mean(1, keepdim=True) - unit * (scaled * unit).mean(1, keepdim=True)
    return kept * factor, (grad * unit).sum(0), grad.sum(0)


_layer_norm = amp_function(_LayerNorm)

"""A block of Point Transformer V3 as one autograd node on CUDA.

For the usual widths the forward pass is one native call. Elsewhere each sum with a residual shares
a kernel with the norms and casts around it, and each bias's gradient with the step before. qkv and
the MLP's hidden features are half of what separate layers keep; here they are computed again.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._torch import VERSION, without_autocast
from ...backend import attention as native
from ...backend.attention import Groups
from ...backend.layer_norm import Norm, layer_norm, layer_norm_grad
from ...geometry import POINTWISE, KernelMap, Sites
from ._amp import amp_function, refuse_second_derivative, wants_grad
from .conv import convolve, weight_grad

LINEARS = ("conv_proj", "qkv", "proj", "fc1", "fc2")
NORMS = ("conv_norm", "norm1", "norm2")


class _Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        weight = self.weight.t()
        return x.mm(weight) if self.bias is None else torch.addmm(self.bias, x, weight)


class Settings(NamedTuple):
    kernel_map: KernelMap  # of the convolution
    groups: Groups
    heads: int
    scale: float
    epsilons: list[float]  # of the norms


def transformer_block(
    x: Tensor, context: Tensor, gates: Tensor | None, settings: Settings, parameters: list[Any]
) -> tuple[Tensor, Tensor]:
    """`x += conv_norm(conv_proj(conv(context)))`, and then attention and an MLP, each on a norm.

    Args:
        context: in the 16-bit dtype of the products.
        gates: float32 `[2, N]`, which multiply the rows of those two branches.
        parameters: the weight and bias of each of `LINEARS` and `NORMS`, and of the convolution.

    Returns:
        The result, and the same in the dtype of `context`.
    """
    if wants_grad(x, context, *parameters):
        results = _block(x, context, gates, settings, *parameters)
    else:
        results, _ = _forward(x, context, gates, settings, _cast(parameters, context.dtype), False)
    return results[0], results[-1]


def _cast(parameters: Sequence[Any], dtype: torch.dtype) -> list[Any]:
    """Under autocast, casts those of the linear layers, all in two launches."""
    if not torch.is_autocast_enabled("cuda"):
        return list(parameters)
    own, others = parameters[: 2 * len(LINEARS)], parameters[2 * len(LINEARS) :]
    present = [tensor for tensor in own if tensor is not None]
    joined = torch.cat([tensor.flatten() for tensor in present]).to(dtype)
    pieces = iter(joined.split([tensor.numel() for tensor in present]))
    return [*(None if each is None else next(pieces).view_as(each) for each in own), *others]


def _layers(parameters: list[Any], settings: Settings) -> tuple[list[_Linear], list[Norm]]:
    pairs = list(zip(parameters[::2], parameters[1::2]))
    norms = [Norm(w, b, eps) for (w, b), eps in zip(pairs[len(LINEARS) :], settings.epsilons)]
    return list(map(_Linear._make, pairs[: len(LINEARS)])), norms


def _forward(
    x: Tensor,
    context: Tensor,
    gates: Tensor | None,
    settings: Settings,
    parameters: list[Any],
    keeps: bool,
) -> tuple[tuple[Tensor, ...], list[Tensor]]:
    """The result, with a narrow copy if it is wide, and with `keeps` what the gradient needs."""
    rows, channels = x.shape
    # Autocast makes a norm's result, and so each sum, float32.
    is_wide = x.dtype is not context.dtype or torch.is_autocast_enabled("cuda")
    out = x.new_empty(rows, channels, dtype=torch.float32 if is_wide else x.dtype)
    narrow = context.new_empty(rows, channels) if is_wide else None
    results = (out,) if narrow is None else (out, narrow)
    hidden = parameters[2 * LINEARS.index("fc1")].shape[0]
    has_kernels = native.has_block_kernels(channels, hidden)
    if not has_kernels or x.dtype not in (torch.float32, context.dtype):
        return results, _in_steps(x, context, gates, settings, parameters, out, narrow)
    kernel_map, groups, heads, scale, epsilons = settings
    kept = []
    if keeps:
        convolved, positions, normed1, normed2 = (context.new_empty(x.shape) for _ in range(4))
        attended = context.new_empty(rows, heads, channels // heads)
        log_sums = x.new_empty(heads, rows, dtype=torch.float32)
        x1, x2 = torch.empty_like(out), torch.empty_like(out)
        kept = [convolved, positions, x1, normed1, attended, log_sums, x2, normed2]
    operands = (x, context, kernel_map.table().entries, kernel_map.outputs.count, gates)
    layers = (groups, heads, scale, epsilons, parameters)
    native.transformer_block(*operands, *layers, kept, out, narrow)
    return results, kept


def _in_steps(
    x: Tensor,
    context: Tensor,
    gates: Tensor | None,
    settings: Settings,
    parameters: list[Any],
    out: Tensor,
    narrow: Tensor | None,
) -> list[Tensor]:
    """For the widths that have no kernel for whole rows: torch does the products."""
    (conv_proj, qkv, proj, fc1, fc2), (conv_norm, norm1, norm2) = _layers(parameters, settings)
    gate1, gate2 = (None, None) if gates is None else gates
    count, shape = settings.kernel_map.outputs.count, x.shape
    convolved = convolve(context, parameters[-2], parameters[-1], settings.kernel_map, 1)
    x1, normed1 = torch.empty_like(out), convolved.new_empty(shape)
    positions = conv_proj(convolved)
    layer_norm(positions, count, inner=conv_norm, residual=x, total=x1, outer=norm1, out=normed1)
    scope = (settings.groups, settings.scale)
    attended, log_sums = native.attention(_by_head(qkv(normed1), settings), *scope)
    x2, normed2 = torch.empty_like(x1), torch.empty_like(normed1)
    branch = proj(attended.view(shape))
    layer_norm(branch, count, gate=gate1, residual=x1, total=x2, outer=norm2, out=normed2)
    branch = fc2(torch.nn.functional.gelu(fc1(normed2)))
    layer_norm(branch, count, gate=gate2, residual=x2, total=out, out=narrow)
    return [convolved, positions, x1, normed1, attended, log_sums, x2, normed2]


def _by_head(qkv: Tensor, settings: Settings) -> Tensor:
    return qkv.view(qkv.shape[0], 3, settings.heads, -1)


def _weight_grad(x: Tensor, grad: Tensor, sites: Sites) -> Tensor:
    """Of a linear layer, in float32."""
    if sites.count is None and VERSION >= (2, 8):
        return torch.mm(grad.t(), x, out_dtype=torch.float32)
    # The convolution's kernel is slower here, but leaves out the padding of a captured graph.
    like = x.new_empty(grad.shape[1], x.shape[1], 1, 1, 1, dtype=torch.float32)
    return weight_grad(x, grad, like, KernelMap(sites, sites, POINTWISE, False), 1).flatten(1)


class _TransformerBlock:
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, context: Tensor, gates: Any, settings: Settings, *parameters: Any
    ) -> tuple[Tensor, ...]:
        cast = _cast(parameters, context.dtype)
        results, kept = _forward(x, context, gates, settings, cast, True)
        ctx.save_for_backward(context, gates, *kept, *cast)
        ctx.set_materialize_grads(False)
        ctx.settings, ctx.dtype = settings, x.dtype
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("attention")
        given = [grad for grad in grads if grad is not None]
        if not given:
            return (None,) * len(ctx.needs_input_grad)
        with without_autocast():
            found = _backward(ctx, *given)
        return tuple(own if needed else None for own, needed in zip(found, ctx.needs_input_grad))


def _backward(ctx: Any, grad: Tensor, other_grad: Tensor | None = None) -> tuple[Any, ...]:
    """The gradients are those of the result and its narrow copy, or of either."""
    context, gates, convolved, *others = ctx.saved_tensors
    positions, x1, normed1, attended, log_sums, x2, normed2, *parameters = others
    settings: Settings = ctx.settings
    (conv_proj, qkv, proj, fc1, fc2), (conv_norm, norm1, norm2) = _layers(parameters, settings)
    gate1, gate2 = (None, None) if gates is None else gates
    kernel_map, sites = settings.kernel_map, settings.kernel_map.outputs
    count, narrow = sites.count, context.dtype

    wide = None if other_grad is None else x2.dtype
    last = layer_norm_grad(
        grad, count, narrow, gate=gate2, residual_dtype=wide, out_grad=other_grad
    )
    grad = grad if other_grad is None else last.residual
    hidden, hidden_grad = fc1(normed2), last.x.mm(fc2.weight)
    fc1_bias = native.bias_grad(hidden_grad, count, gelu_input=hidden)
    fc2_grads = _weight_grad(hidden, last.x, sites), last.x_sum
    del hidden, last
    fc1_grads = _weight_grad(normed2, hidden_grad, sites), fc1_bias
    outer: dict[str, Any] = {"total": x2, "outer": norm2, "out_grad": hidden_grad.mm(fc1.weight)}
    del hidden_grad
    second = layer_norm_grad(grad, count, narrow, gate=gate1, residual_dtype=x1.dtype, **outer)

    proj_grads = _weight_grad(attended.flatten(1), second.x, sites), second.x_sum
    qkv_grad = native.attention_grad(
        _by_head(qkv(normed1), settings),
        *(settings.groups, settings.scale, attended, log_sums),
        second.x.mm(proj.weight).view_as(attended),
    ).flatten(1)
    qkv_grads = _weight_grad(normed1, qkv_grad, sites), native.bias_grad(qkv_grad, count)
    outer = {"total": x1, "outer": norm1, "out_grad": qkv_grad.mm(qkv.weight)}
    del qkv_grad
    inner: dict[str, Any] = {"x": positions, "inner": conv_norm, "residual_dtype": ctx.dtype}
    first = layer_norm_grad(second.residual, count, narrow, **inner, **outer)
    conv_weight, convolved_grad = parameters[-2], first.x.mm(conv_proj.weight)
    context_grad = convolve(convolved_grad, conv_weight, None, kernel_map.reversed(), 1)
    return (
        *(first.residual, context_grad, None, None),
        *(_weight_grad(convolved, first.x, sites), first.x_sum),
        *(*qkv_grads, *proj_grads, *fc1_grads, *fc2_grads),
        *(first.inner_weight, first.inner_bias, first.outer_weight, first.outer_bias),
        *(second.outer_weight, second.outer_bias),
        weight_grad(context, convolved_grad, conv_weight, kernel_map, 1),
        first.x_sum @ conv_proj.weight.float(),  # the sum of the rows of `convolved_grad`
    )


_block = amp_function(_TransformerBlock)

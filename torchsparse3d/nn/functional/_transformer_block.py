"""A block of Point Transformer V3, after its convolution, as one autograd node on CUDA.

Each sum with a residual shares a kernel with the norms and casts around it, and each bias's
gradient with the step before. The norms' results, qkv and the MLP's hidden features are two thirds
of what separate layers keep for the backward pass; here they are computed again.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...backend import attention as native
from ...backend.attention import Groups
from ...backend.layer_norm import Norm, layer_norm, layer_norm_grad
from ...geometry import POINTWISE, KernelMap, Sites
from ._amp import amp_function, wants_grad
from .boxes._arguments import refuse_second_derivative
from .conv import convolve, weight_grad

_WIDE = 128


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None


class Layers(NamedTuple):
    conv_proj: Linear
    qkv: Linear
    proj: Linear
    fc1: Linear
    fc2: Linear
    conv_norm: Norm
    norm1: Norm
    norm2: Norm


class Settings(NamedTuple):
    sites: Sites
    groups: Groups
    heads: int
    scale: float
    epsilons: tuple[float, ...]  # of the three norms

    def layers(self, parameters: tuple[Any, ...]) -> Layers:
        pairs = list(zip(parameters[::2], parameters[1::2]))
        norms = [Norm(*pair, epsilon) for pair, epsilon in zip(pairs[5:], self.epsilons)]
        return Layers._make([*map(Linear._make, pairs[:5]), *norms])

    def multiply(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if min(weight.shape) < _WIDE and weight.dtype != x.dtype:
            return convolve(x, weight.view(*weight.shape, 1, 1, 1), bias, self._identity(), 1)
        weight = weight.to(x.dtype).t()
        return x.mm(weight) if bias is None else torch.addmm(bias.to(x.dtype), x, weight)

    def differentiate(self, x: Tensor, layer: Linear, grad: Tensor) -> tuple[Tensor, Tensor]:
        """The gradients of a linear layer's input and weight."""
        return self.input_grad(layer, grad), self.weight_grad(x, layer, grad)

    def input_grad(self, layer: Linear, grad: Tensor) -> Tensor:
        weight = layer.weight
        if min(weight.shape) < _WIDE and weight.dtype != grad.dtype:
            kernel = weight.view(*weight.shape, 1, 1, 1)
            return convolve(grad, kernel, None, self._identity().reversed(), 1)
        return grad.mm(weight.to(grad.dtype))

    def weight_grad(self, x: Tensor, layer: Linear, grad: Tensor) -> Tensor:
        """By the convolution's kernel, which leaves out the padding rows of a captured graph."""
        like = layer.weight.view(*layer.weight.shape, 1, 1, 1)
        return weight_grad(x, grad, like, self._identity(), 1).flatten(1)

    def _identity(self) -> KernelMap:
        return KernelMap(self.sites, self.sites, POINTWISE, False)


def transformer_block(
    x: Tensor, convolved: Tensor, gates: Tensor | None, settings: Settings, *parameters: Any
) -> Tensor:
    """`x += conv_norm(conv_proj(convolved))`, and then attention and an MLP, each on a norm.

    Args:
        convolved: in the 16-bit dtype of the products.
        gates: float32 `[2, N]`, which multiply the rows of those two branches.
        parameters: the weight and bias of each of `Layers`.
    """
    if wants_grad(x, convolved, *parameters):
        return _block(x, convolved, gates, settings, *parameters)
    return _forward(x, convolved, gates, settings, settings.layers(parameters))[0]


def _forward(
    x: Tensor, convolved: Tensor, gates: Tensor | None, settings: Settings, layers: Layers
) -> tuple[Tensor, ...]:
    """The result, and then what the backward pass needs."""
    count, multiply = settings.sites.count, settings.multiply
    gate1, gate2 = (None, None) if gates is None else gates
    # Autocast makes a norm's result, and so each sum, float32.
    dtype = torch.float32 if torch.is_autocast_enabled("cuda") else convolved.dtype
    dtype = torch.promote_types(dtype, x.dtype)
    x1, x2, out = (x.new_empty(x.shape, dtype=dtype) for _ in range(3))
    normed = convolved.new_empty(x.shape)

    positions = multiply(convolved, *layers.conv_proj)
    inner, outer = layers.conv_norm, layers.norm1
    layer_norm(positions, count, inner=inner, residual=x, total=x1, outer=outer, out=normed)
    qkv = multiply(normed, *layers.qkv).view(len(x), 3, settings.heads, -1)
    attended, log_sums = native.attention(qkv, settings.groups, settings.scale)
    del qkv
    branch = multiply(attended.view(x.shape), *layers.proj)
    layer_norm(branch, count, gate=gate1, residual=x1, total=x2, outer=layers.norm2, out=normed)
    branch = multiply(torch.nn.functional.gelu(multiply(normed, *layers.fc1)), *layers.fc2)
    layer_norm(branch, count, gate=gate2, residual=x2, total=out)
    return out, positions, x1, attended, log_sums, x2


def _normed(x: Tensor, count: Tensor | None, norm: Norm, dtype: torch.dtype) -> Tensor:
    out = x.new_empty(x.shape, dtype=dtype)
    layer_norm(x, count, outer=norm, out=out)
    return out


class _TransformerBlock:
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, convolved: Tensor, gates: Any, settings: Settings, *parameters: Any
    ) -> Tensor:
        out, *kept = _forward(x, convolved, gates, settings, settings.layers(parameters))
        ctx.save_for_backward(convolved, gates, *kept, *parameters)
        ctx.settings, ctx.dtype = settings, x.dtype
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("attention")
        convolved, gates, positions, x1, attended, log_sums, x2, *parameters = ctx.saved_tensors
        settings: Settings = ctx.settings
        layers, count, narrow = (
            settings.layers(tuple(parameters)),
            settings.sites.count,
            convolved.dtype,
        )
        gate1, gate2 = (None, None) if gates is None else gates

        last = layer_norm_grad(grad, count, narrow, gate=gate2)
        normed = _normed(x2, count, layers.norm2, narrow)
        hidden = settings.multiply(normed, *layers.fc1)
        hidden_grad = settings.input_grad(layers.fc2, last.x)
        fc1_bias = native.bias_grad(hidden_grad, count, gelu_input=hidden)
        fc2_weight, fc2_bias = settings.weight_grad(hidden, layers.fc2, last.x), last.x_sum
        del hidden, last
        normed_grad, fc1_weight = settings.differentiate(normed, layers.fc1, hidden_grad)
        del hidden_grad

        second = layer_norm_grad(
            grad,
            count,
            narrow,
            gate=gate1,
            residual_dtype=x1.dtype,
            total=x2,
            outer=layers.norm2,
            out_grad=normed_grad,
        )
        attended_grad, proj_weight = settings.differentiate(
            attended.flatten(1), layers.proj, second.x
        )
        normed = _normed(x1, count, layers.norm1, narrow)
        qkv = settings.multiply(normed, *layers.qkv).view(len(x1), 3, settings.heads, -1)
        saved = (settings.groups, settings.scale, attended, log_sums)
        qkv_grad = native.attention_grad(qkv, *saved, attended_grad.view(attended.shape)).flatten(1)
        del qkv, attended_grad
        qkv_bias = None if layers.qkv.bias is None else native.bias_grad(qkv_grad, count)
        normed_grad, qkv_weight = settings.differentiate(normed, layers.qkv, qkv_grad)
        del qkv_grad

        first = layer_norm_grad(
            second.residual,
            count,
            narrow,
            x=positions,
            inner=layers.conv_norm,
            residual_dtype=ctx.dtype,
            total=x1,
            outer=layers.norm1,
            out_grad=normed_grad,
        )
        convolved_grad, conv_proj_weight = settings.differentiate(
            convolved, layers.conv_proj, first.x
        )
        grads = (
            *(conv_proj_weight, first.x_sum, qkv_weight, qkv_bias, proj_weight, second.x_sum),
            *(fc1_weight, fc1_bias, fc2_weight, fc2_bias, first.inner_weight, first.inner_bias),
            *(first.outer_weight, first.outer_bias, second.outer_weight, second.outer_bias),
        )
        wanted = (own if needed else None for own, needed in zip(grads, ctx.needs_input_grad[4:]))
        return first.residual, convolved_grad, None, None, *wanted


_block = amp_function(_TransformerBlock)

"""Converts a peer's state dict."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from torch import Tensor, nn

from .._checks import check_choice
from ..nn import Conv3d
from . import _pointcept
from ._torchsparse.taps import dense_weight
from .spconv._base import VOXEL_COUNT
from .spconv.conv import SparseConvolution

# The places of the output channels, the kernel and the input channels in each stored layout.
_SPCONV_LAYOUTS = {"spconv": ("oki",), "spconv2.1": ("koi", "oki"), "spconv1": ("kio",)}
_SOURCES = (*_SPCONV_LAYOUTS, "torchsparse", "pointcept")


def convert_state_dict(
    state_dict: Mapping[str, Any], model: nn.Module, source: str, *, reverse_axes: bool = False
) -> dict[str, Any]:
    """A peer's state dict, ready for `model.load_state_dict`. Neither argument is changed.

    Args:
        state_dict: its layers have the names that they have in `model`.
        model: its convolutions are native `Conv3d`s or those of `compat.spconv`. They supply the
            kernel sizes and layer kinds, which a state dict does not hold.
        source: "spconv" (2.2 and later), "spconv2.1" (2.0 and 2.1, where each layer's shape tells
            which of two layouts it has), "spconv1", "torchsparse" (any version), or "pointcept".
            The last is for `models.PointTransformerV3`, and also renames the keys, which are
            those of Pointcept's backbone or of its segmentor.
        reverse_axes: the checkpoint saw z, y, x and `model` sees x, y, z, or the other way round.

    Returns:
        A new dict, with `model`'s keys and weight layouts.
    """
    check_choice("source", source, _SOURCES)
    if source == "pointcept":
        state_dict, source = _pointcept.renamed(state_dict, model), "spconv2.1"
    converted = dict(state_dict)
    for name, layer in model.named_modules(remove_duplicate=False):
        if not isinstance(layer, Conv3d | SparseConvolution):
            continue
        prefix = f"{name}." if name else ""
        key = prefix + ("kernel" if source == "torchsparse" else "weight")
        if key not in converted:
            raise ValueError(
                f"the {source} state dict has no {key!r}; rename its keys to the model's first"
            )
        if layer.groups != 1:
            raise ValueError(f"{name} has groups={layer.groups}, which {source} does not have")
        stored = converted.pop(key)
        kernel = list(layer.kernel_size)
        if source == "torchsparse":
            weight = _from_torchsparse(key, stored, layer, kernel, reverse_axes)
        else:
            weight = _from_spconv(key, stored, layer, kernel, reverse_axes, source)
        converted[prefix + "weight"] = _for_layer(weight, layer).contiguous()
    own = model.state_dict()
    return {k: v for k, v in converted.items() if k in own or not k.endswith(VOXEL_COUNT)}


def _is_matmul(layer: Any) -> bool:
    if isinstance(layer, SparseConvolution):
        return layer.conv1x1
    # A transposed layer that is not generative stands for an inverse one, which has no stride.
    keeps_rows = max(layer.stride) == 1 or (layer.transposed and not layer.generative)
    return max(layer.kernel_size) == 1 and keeps_rows


def _from_spconv(
    key: str, stored: Tensor, layer: Any, kernel: list[int], reverse_axes: bool, source: str
) -> Tensor:
    """`[out, in, *kernel]`."""
    axes = stored.dim() - 2
    if axes >= 1 and all(size == 1 for size in kernel[axes:]):  # 1 or 2 axes, held in the first
        kernel = kernel[:axes]
    kernel = kernel[::-1] if reverse_axes else kernel
    sizes = {"o": [layer.out_channels], "i": [layer.in_channels], "k": kernel}
    shapes = {
        order: [n for part in order for n in sizes[part]] for order in _SPCONV_LAYOUTS[source]
    }
    order = next((order for order, shape in shapes.items() if shape == list(stored.shape)), None)
    if order is None:
        _refuse_shape(key, stored, source, list(shapes.values()))
    if _is_matmul(layer):  # every spconv reads this memory as [in, out]
        return stored.reshape(layer.in_channels, layer.out_channels).T
    merged = stored.reshape([math.prod(sizes[part]) for part in order])
    weight = merged.permute([order.index(part) for part in "oik"]).unflatten(2, kernel)
    return _reversed(weight) if reverse_axes else weight


def _from_torchsparse(
    key: str, stored: Tensor, layer: Any, kernel: list[int], reverse_axes: bool
) -> Tensor:
    kernel = kernel[::-1] if reverse_axes else kernel
    shape = [math.prod(kernel), layer.in_channels, layer.out_channels]
    shapes = [shape, shape[1:]] if shape[0] == 1 else [shape]
    if list(stored.shape) not in shapes or len(kernel) != 3:
        _refuse_shape(key, stored, "torchsparse", shapes)
    generative = layer.transposed and getattr(layer, "generative", True)
    weight = dense_weight(stored, kernel, generative)
    return _reversed(weight) if reverse_axes else weight


def _reversed(weight: Tensor) -> Tensor:
    return weight.permute(0, 1, *range(weight.dim() - 1, 1, -1))


def _for_layer(weight: Tensor, layer: Any) -> Tensor:
    if isinstance(layer, SparseConvolution):
        moved = weight.flatten(1).T if layer.conv1x1 else weight.movedim(1, -1)
    else:
        moved = weight.transpose(0, 1) if layer.transposed else weight
    return moved.reshape(layer.weight.shape)


def _refuse_shape(key: str, stored: Tensor, source: str, shapes: Sequence[list[int]]) -> NoReturn:
    raise ValueError(
        f"{key} has shape {list(stored.shape)}, but {source} stores the model's layer as "
        f"{' or '.join(map(str, shapes))}. Check source= and reverse_axes="
    )

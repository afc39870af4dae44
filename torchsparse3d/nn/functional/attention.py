"""Attention among the voxels of a sample, of a window, or of a patch along a curve."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._checks import ORDERS, Size3, Triple, as_int, as_real, as_triple, check_choice, check_tensor
from ..._eager import is_eager, never_compiled
from ..._torch import is_nvidia
from ...backend import accumulator_dtype
from ...backend import attention as native
from ...backend.attention import HEAD_WIDTHS, Groups
from ...geometry import CoordinateSet
from ...geometry.groups import (
    Curve,
    cached,
    curve_order,
    patch_groups,
    sample_groups,
    window_groups,
)
from ...tensor import SparseTensor, on_voxels, voxels_of
from ._amp import amp_function, autocast_dtype, refuse_second_derivative, wants_grad
from ._padded_attention import Padding

# From this length on, torch's kernels for the widest heads gain more than sorting for them costs.
_LONG_GROUP = 2048


@never_compiled
def serialize(x: SparseTensor, order: str = "z", *, depth: int | None = None) -> Tensor:
    """Sorts the rows by sample, and then along a space-filling curve.

    Args:
        order: "z", "hilbert", or either with "-trans", which swaps x and y.
        depth: the curve fills a cube of side `2**depth`. By default it is
            `(highest coordinate of the batch + 1).bit_length()`, as in Pointcept. An axis that has
            negative coordinates is first shifted to start at 0.

    Returns:
        int64 `[N]`, the rows in that order.
    """
    voxels = voxels_of(x)
    return curve_order(voxels, _checked_curve(order, depth)).to(voxels.device, copy=True)


class CurveOrder(NamedTuple):
    """What `curve_orders` gives, for `attention` alone to read."""

    voxels: CoordinateSet
    finest: CoordinateSet  # whose default depth the curve starts from
    curve: Curve
    drawn: Tensor | None = None  # in place of the curve's, rows that a CUDA graph drew at random


@never_compiled
def curve_orders(
    x: SparseTensor, orders: Sequence[str | CurveOrder], *, shuffle: bool = False
) -> list[CurveOrder]:
    """Curves through one level of a U-Net, each to be given as `attention`'s `order`.

    Args:
        orders: names, as for `serialize`, or this function's result for a finer level. The same
            curves then go on, with a depth that has fallen by log2 of the stride between them.
        shuffle: gives them in a random sequence. A captured module draws it anew in each call.

    Returns:
        A curve for each of `orders`.
    """
    voxels = voxels_of(x)
    orders = [orders] if isinstance(orders, str) else orders
    starts = [
        order
        if isinstance(order, CurveOrder)
        else CurveOrder(voxels, voxels, _checked_curve(order))
        for order in orders
    ]
    among = tuple(sorted({start.curve.order for start in starts}))
    halvings = {finest: _halvings(finest, voxels) for finest in {start.finest for start in starts}}
    found = [
        CurveOrder(voxels, finest, Curve(curve.order, None, halvings[finest], among))
        for _, finest, curve, _ in starts
    ]
    if not shuffle or not found:
        return found
    if voxels.sites.budget is None:
        return [found[i] for i in torch.randperm(len(found), device="cpu").tolist()]
    rows = torch.stack([curve_order(voxels, each.curve, each.finest) for each in found])
    rows = rows[torch.rand(len(found), device=rows.device, dtype=torch.float32).argsort()]
    return [each._replace(drawn=own) for each, own in zip(found, rows)]


def _halvings(finest: CoordinateSet, voxels: CoordinateSet) -> int:
    halvings, level = 0, voxels
    while level.sites is not finest.sites and level.parent is not None:
        level = level.parent
    while tuple(step * 2**halvings for step in finest.stride) < voxels.stride:
        halvings += 1
    scaled = tuple(step * 2**halvings for step in finest.stride)
    if level.sites is not finest.sites or scaled != voxels.stride:
        raise ValueError(
            "orders must come from a level that x was pooled from, by the same power of two on "
            f"each axis. The strides are {finest.stride} and {voxels.stride}"
        )
    return halvings


def attention(
    qkv: SparseTensor,
    heads: int,
    *,
    window: Size3 | None = None,
    shift: Size3 = 0,
    patch: int | None = None,
    order: str | CurveOrder = "z",
    depth: int | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
) -> SparseTensor:
    """Softmax attention within each sample, or within its windows or patches.

    Args:
        qkv: `[N, 3 * heads * D]`, laid out as (3, heads, D).
        window: voxels attend to those that have the same `floor((coords + shift) / window)`.
        patch: they attend within runs of this many rows along `serialize(qkv, order, depth=depth)`.
            A sample's last, shorter run attends to the sample's last `patch` rows.
        order: a curve's name, or one of `curve_orders(qkv, ...)`, which has its own depth.
        scale: multiplies the scores; by default `D ** -0.5`.
        dropout: the share of attention weights to drop. It applies whenever it is given.

    Returns:
        `[N, heads * D]` on the same rows.
    """
    return attend(qkv, heads, Scope.checked(window, shift, patch, order, depth), scale, dropout)


def _checked_curve(order: str, depth: int | None = None) -> Curve:
    check_choice("order", order, ORDERS)
    return Curve(order, None if depth is None else as_int("depth", depth, 0, 32))


class Scope(NamedTuple):
    """Which voxels attend to each other."""

    window: Triple | None
    shift: Triple
    patch: int | None
    curve: Curve | CurveOrder

    @staticmethod
    def checked(
        window: Size3 | None,
        shift: Size3,
        patch: int | None,
        order: str | CurveOrder,
        depth: int | None,
    ) -> "Scope":
        if isinstance(order, CurveOrder) and depth is not None:
            raise ValueError("an order from curve_orders has its own depth")
        scope = Scope(
            None if window is None else as_triple("window", window),
            as_triple("shift", shift, -(2**31)),
            None if patch is None else as_int("patch", patch),
            order if isinstance(order, CurveOrder) else _checked_curve(order, depth),
        )
        if window is not None and patch is not None:
            raise ValueError("give window or patch, not both")
        if window is None and any(scope.shift):
            raise ValueError("shift moves windows, so it needs window=")
        if patch is None and scope.curve != Curve("z"):
            raise ValueError("order and depth lay out patches, so they need patch=")
        return scope

    @staticmethod
    def of_patches(patch: int, order: str | CurveOrder) -> "Scope":
        """For a `patch` that is checked already."""
        curve = order if isinstance(order, CurveOrder) else _checked_curve(order)
        return Scope(None, (0, 0, 0), patch, curve)

    def groups(self, voxels: CoordinateSet) -> Groups:
        if self.patch is not None:
            return patch_groups(voxels, self._rows(voxels), self.patch)
        if self.window is not None:
            return window_groups(voxels, self.window, self.shift)
        return sample_groups(voxels)

    def _rows(self, voxels: CoordinateSet) -> Tensor:
        if isinstance(self.curve, Curve):
            return curve_order(voxels, self.curve)
        own, finest, curve, drawn = self.curve
        if own.sites is not voxels.sites:
            raise ValueError("order comes from curve_orders of other voxels than qkv's")
        return curve_order(voxels, curve, finest) if drawn is None else drawn

    def cache_key(self) -> Hashable | None:
        """It holds no voxels, or their cache would keep them alive. None if drawn at random."""
        if isinstance(self.curve, Curve):
            return self
        return self._replace(curve=self.curve.curve) if self.curve.drawn is None else None


@never_compiled
def attend(
    qkv: SparseTensor, heads: int, scope: Scope, scale: float | None, dropout: float
) -> SparseTensor:
    voxels = voxels_of(qkv, "qkv")
    check_tensor("qkv.feats", qkv._feats, ("N", "3 * heads * D"))
    channels = qkv._feats.shape[1]
    if channels % (3 * as_int("heads", heads)) or not channels:
        raise ValueError(f"qkv must have 3 * heads * D channels, got {channels} for {heads} heads")
    scale = None if scale is None else as_real("scale", scale)
    dropout = as_real("dropout", dropout, 0, 1)
    groups, feats = scope.groups(voxels), qkv._feats
    feats = feats.to(autocast_dtype(feats) or feats.dtype)
    width = feats.shape[1] // (3 * heads)
    scale = width**-0.5 if scale is None else scale
    if not voxels.rows:
        return on_voxels(feats[:, : heads * width].clone(), voxels)
    if scale <= 0:  # fused kernels take the maximum before they scale, so the queries get the sign
        queries, others = feats.tensor_split([heads * width], 1)
        feats, scale = torch.cat([queries * (-1 if scale else 0), others], 1), -scale or 1.0
    on_host = voxels.sites.count is None
    is_long = on_host and width > 32 and groups.longest >= _LONG_GROUP
    if not dropout and not is_long and width <= HEAD_WIDTHS[-1] and has_kernel(feats, feats.dtype):
        return on_voxels(_with_kernel(feats.unflatten(1, (3, heads, width)), groups, scale), voxels)

    def pad() -> Padding:
        return Padding.of(groups, on_host)

    name = scope.cache_key()
    padding = pad() if name is None else cached(voxels, ("padding", name), pad)
    wide = feats if is_nvidia(feats) else feats.to(accumulator_dtype(feats.dtype)).cpu()
    with torch.autocast(wide.device.type, enabled=False):
        out = padding.attend(wide, heads, scale, dropout)
    if out.requires_grad:
        out.register_hook(lambda _: refuse_second_derivative("attention"))
    return on_voxels(out.to(feats.dtype).to(feats.device), voxels)


def has_kernel(like: Tensor, dtype: torch.dtype) -> bool:
    is_native = is_eager() and is_nvidia(like) and dtype in (torch.float16, torch.bfloat16)
    return is_native and native.can_attend(like.get_device())


def _with_kernel(qkv: Tensor, groups: Groups, scale: float) -> Tensor:
    width = qkv.shape[3]
    if width not in HEAD_WIDTHS:
        spare = min(wider for wider in HEAD_WIDTHS if wider > width) - width
        out = _with_kernel(torch.nn.functional.pad(qkv, (0, spare)), groups, scale)
        return out.unflatten(1, (qkv.shape[2], -1))[:, :, :width].flatten(1)
    if wants_grad(qkv):
        return _attention(qkv, groups, scale).flatten(1)
    return native.attention(qkv, groups, scale)[0].flatten(1)


class _Attention:
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, groups: Groups, scale: float) -> Tensor:
        out, log_sums = native.attention(qkv, groups, scale)
        ctx.save_for_backward(qkv, out, log_sums)
        ctx.layout = (groups, scale)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        refuse_second_derivative("attention")
        qkv, out, log_sums = ctx.saved_tensors
        groups, scale = ctx.layout
        return native.attention_grad(qkv, groups, scale, out, log_sums, grad), None, None


_attention = amp_function(_Attention)

"""Normalisation layers."""

from typing import Any

import torch
from torch import Tensor, distributed, nn

from ..._checks import FLOATS
from ..._pending import current_recorder
from ..._torch import is_naming_optimizer_state, names_being_swapped, register_state_dict_post_hook
from ...backend import accumulator_dtype
from ...backend.batch_norm import Statistics
from ...geometry import Sites
from ...geometry.budget import count_of
from ...tensor import SparseTensor, on_rows, on_voxels, voxels_of
from ..functional._batch_norm import batch_norm
from ..functional._layer_norm import normalized_rows
from ..functional.norm import group_norm
from ._hooks import is_plain

_HELD = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")
_FORWARDED = (*_HELD, "num_features", "eps", "momentum", "affine", "track_running_stats")


class _Aliases(dict[str, Any]):
    """A `BatchNorm`'s table of parameters or buffers: it lists none, but finds those of `norm`.

    Tools such as `functional_call` follow a state-dict key to a module, and then use its tables.
    """

    def __init__(self, layers: dict[str, Any], table: str) -> None:
        self._layers, self._table = layers, table

    def _inner(self) -> dict[str, Any]:
        return getattr(self._layers["norm"], self._table)

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or (name in _HELD and name in self._inner())

    def __missing__(self, name: str) -> Any:
        return self._inner()[name]

    def __setitem__(self, name: str, value: Any) -> None:
        if name not in _HELD:
            super().__setitem__(name, value)
        elif not _has_both_names(name):
            self._inner()[name] = value

    def __delitem__(self, name: str) -> None:
        if name in _HELD:
            raise ValueError(f"prune or parametrise {name!r} on the BatchNorm's `norm`")
        super().__delitem__(name)


def _has_both_names(name: str) -> bool:
    """`functional_call` would swap such a tensor twice, and leave the wrong one in the model."""
    key, keys = names_being_swapped()
    return f"{key.removesuffix(name)}norm.{name}" in keys


class BatchNorm(nn.Module):
    """Batch norm over all the voxels of a batch, with the arguments of `torch.nn.BatchNorm1d`.

    It holds that layer as `norm`, so `SyncBatchNorm.convert_sync_batchnorm` works; its attributes
    and state-dict keys are flat all the same. Loading and `functional_call` take `weight` or
    `norm.weight`. On fewer than two rows the result is finite and the
    running statistics stay as they are.

    Args:
        num_features: the channel count.
        eps, momentum, affine, track_running_stats, device, dtype: as for `torch.nn.BatchNorm1d`.
    """

    norm: Any

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.norm = nn.BatchNorm1d(
            num_features, eps, momentum, affine, track_running_stats, device, dtype
        )
        self._parameters = _Aliases(self._modules, "_parameters")
        self._buffers = _Aliases(self._modules, "_buffers")
        register_state_dict_post_hook(self, _flatten_keys)

    def forward(self, x: SparseTensor) -> SparseTensor:
        """`[N, C]` features on x's voxels."""
        voxels = voxels_of(x)
        norm: Any = self._modules["norm"]
        recorder = current_recorder()
        if recorder and type(norm) is nn.BatchNorm1d and recorder.may_skip(norm):
            return on_voxels(record_or_normalize(norm, x._feats, voxels.sites), voxels)
        return on_voxels(apply_norm(norm, x._feats, voxels.sites.count), voxels)

    def __getattr__(self, name: str) -> Any:
        if name in _FORWARDED:
            return getattr(self.norm, name)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FORWARDED:
            if name not in _HELD or not _has_both_names(name):
                setattr(self.norm, name, value)
            return
        super().__setattr__(name, value)
        if name == "training":
            self.norm.training = value

    def reset_running_stats(self) -> None:
        self.norm.reset_running_stats()

    def reset_parameters(self) -> None:
        self.norm.reset_parameters()

    def _fqn_modifiers(self) -> dict[str, str]:
        """Tells `torch.distributed.checkpoint` which child holds each state-dict key.

        It stores an optimiser's state under the parameters' names, whatever this says.
        """
        return {} if is_naming_optimizer_state() else dict.fromkeys(_HELD, "norm")

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        for name in _HELD:
            if prefix + name in state:  # given both, only the user can have put the longer there
                state.setdefault(f"{prefix}norm.{name}", state.pop(prefix + name))
        super()._load_from_state_dict(state, prefix, *args)


def _flatten_keys(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    for name in _HELD:
        if f"{prefix}norm.{name}" in state:
            state[prefix + name] = state.pop(f"{prefix}norm.{name}")


def checked_tensors(norm: Any, channels: int, feats: Tensor) -> tuple[Any, ...]:
    """A BatchNorm1d's weight, bias, running mean and running variance, if they suit the input."""
    if channels != norm.num_features:
        raise ValueError(f"x has {channels} channels, but the batch norm has {norm.num_features}")
    try:  # a tenth of the time of Module.__getattr__
        own, running = norm._parameters, norm._buffers
        tensors = (own["weight"], own["bias"], running["running_mean"], running["running_var"])
    except KeyError:
        tensors = (norm.weight, norm.bias, norm.running_mean, norm.running_var)
    held = tensors[0] if tensors[0] is not None else tensors[2]
    if held is not None and held.device != feats.device:
        raise ValueError(f"the batch norm is on device {held.device}, but x is on {feats.device}")
    gamma, beta, mean, variance = tensors
    if gamma is not None and not (gamma.is_contiguous() and (beta is None or beta.is_contiguous())):
        return gamma.contiguous(), None if beta is None else beta.contiguous(), mean, variance
    return tensors


def statistics_of(norm: Any, mean: Tensor | None, variance: Tensor | None) -> Statistics:
    momentum = -1.0 if norm.momentum is None else norm.momentum
    if norm.training and not norm.track_running_stats:
        return Statistics(None, None, None, momentum, norm.eps, True)
    from_batch = norm.training or mean is None
    return Statistics(
        mean, variance, norm._buffers["num_batches_tracked"], momentum, norm.eps, from_batch
    )


def normalize(norm: Any, feats: Tensor, count: Tensor | None = None, relu: bool = False) -> Tensor:
    """What a plain BatchNorm1d does to `feats`, then the ReLU."""
    if feats.dtype not in FLOATS:
        raise TypeError(f"x must have floating-point features, got dtype {feats.dtype}")
    gamma, beta, mean, variance = checked_tensors(norm, feats.shape[1], feats)
    count = count_of(feats) if count is None else count
    return batch_norm(feats, count, gamma, beta, statistics_of(norm, mean, variance), relu)


def record_or_normalize(norm: Any, feats: Tensor, sites: Sites | None = None) -> Tensor:
    if recorder := current_recorder():
        if (out := recorder.normalize(feats, norm, sites)) is not None:
            return out
        recorder.flush("a batch norm that no program can hold")
    return normalize(norm, feats, None if sites is None else sites.count)


def apply_norm(
    norm: nn.Module, feats: Tensor, count: Tensor | None = None, relu: bool = False
) -> Tensor:
    """A BatchNorm1d or whatever has replaced it, on rows of which there may be fewer than two."""
    if is_plain(norm, nn.BatchNorm1d):
        return normalize(norm, feats, count, relu)
    scarce = norm.training and feats.shape[0] < 2
    if scarce and isinstance(norm, nn.BatchNorm1d):
        return normalize(norm, feats, count, relu)
    synchronized = isinstance(norm, nn.SyncBatchNorm)
    out = _synchronize_scarce_rows(norm, feats) if scarce and synchronized else norm(feats)
    return out.relu() if relu else out


def _synchronize_scarce_rows(norm: Any, feats: Tensor) -> Tensor:
    if not distributed.is_initialized() or distributed.get_world_size(norm.process_group) < 2:
        return normalize(norm, feats)
    running = [t for t in (norm.running_mean, norm.running_var) if t is not None]
    before = [t.clone() for t in running]
    # An empty rank would send its statistics in the input's dtype, and the others in float32.
    out = norm(feats.to(accumulator_dtype(feats.dtype)) if feats.shape[0] == 0 else feats)
    if running:
        # If all the ranks together have one row, torch divides the variance by zero.
        undefined = ~running[1].isfinite()
        for tensor, old in zip(running, before):
            tensor.copy_(torch.where(undefined, old, tensor))
    return out.to(feats.dtype)


class GroupNorm(nn.GroupNorm):
    """Group norm over the voxels of each sample.

    Args:
        num_groups: divides `num_channels`. A group's channels share their mean and variance.
        num_channels: of the input and the result.
        eps: is added to the variance.
        affine: learns a weight and a bias for each channel.
    """

    def forward(self, x: SparseTensor) -> SparseTensor:  # type: ignore[override]
        """`[N, C]` features on x's voxels."""
        voxels_of(x)
        if x.feats.shape[1] != self.num_channels:
            raise ValueError(
                f"x has {x.feats.shape[1]} channels, but the norm has {self.num_channels}"
            )
        return group_norm(x, self.num_groups, self.weight, self.bias, self.eps)


class InstanceNorm(GroupNorm):
    """Normalises each channel over the voxels of each sample.

    Args:
        num_features: the channel count.
        affine: learns a weight and a bias for each channel.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        *,  # torch's third argument is the momentum
        affine: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(num_features, num_features, eps, affine, device, dtype)

    def extra_repr(self) -> str:
        return f"{self.num_channels}, eps={self.eps}, affine={self.affine}"


class LayerNorm(nn.LayerNorm):
    """Normalises the channels of each voxel; see `functional.layer_norm`.

    Args:
        normalized_shape: the channel count.
        eps: is added to the variance.
        elementwise_affine: learns a weight for each channel, and with `bias` a bias.
    """

    def forward(  # type: ignore[override]
        self,
        x: SparseTensor,
        *,
        residual: SparseTensor | None = None,
        dtype: torch.dtype | None = None,
    ) -> SparseTensor:
        """`[N, C]` features on x's voxels, plus any `residual`, then cast to any `dtype`."""
        _check_channels(x, self.normalized_shape)
        return normalized_rows(x, self.weight, self.bias, self.eps, residual, dtype)


class RMSNorm(nn.RMSNorm):
    """Divides the channels of each voxel by their root mean square.

    Args:
        normalized_shape: the channel count.
        eps: is added to the mean square.
        elementwise_affine: learns a weight for each channel.
    """

    def forward(self, x: SparseTensor) -> SparseTensor:  # type: ignore[override]
        """`[N, C]` features on x's voxels."""
        _check_channels(x, self.normalized_shape)
        return on_rows(super().forward, x)


def _check_channels(x: SparseTensor, shape: tuple[int, ...]) -> None:
    voxels_of(x)
    if x.feats.shape[1:] != shape:
        raise ValueError(f"x has {x.feats.shape[1]} channels, but the norm has shape {shape}")

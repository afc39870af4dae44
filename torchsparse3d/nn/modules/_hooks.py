"""Tells when a layer may be bypassed by a kernel that does the same."""

from torch import nn
from torch.nn.modules import module as _module


def is_plain(layer: nn.Module, *kinds: type) -> bool:
    """Whether the layer is exactly one of `kinds`, and no hook would notice a missing call."""
    return type(layer) in kinds and not (
        layer._forward_hooks
        or layer._forward_pre_hooks
        or layer._backward_hooks
        or layer._backward_pre_hooks
        or _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or _module._global_backward_hooks
        or _module._global_backward_pre_hooks
        or "forward" in layer.__dict__
    )

"""Tells when a layer may be bypassed by a kernel that does the same."""

from torch import nn

from ..._torch import GLOBAL_HOOKS


def has_global_hooks() -> bool:
    return any(GLOBAL_HOOKS)


def is_watched(layer: nn.Module) -> bool:
    """Whether a hook of its own, or a replaced `forward`, would notice a missing call."""
    own = layer.__dict__
    return bool(
        own["_forward_hooks"]
        or own["_forward_pre_hooks"]
        or own["_backward_hooks"]
        or own["_backward_pre_hooks"]
        or "forward" in own
    )


def is_plain(layer: nn.Module, *kinds: type) -> bool:
    """Whether the layer is exactly one of `kinds`, and no hook would notice a missing call."""
    return type(layer) in kinds and not is_watched(layer) and not has_global_hooks()

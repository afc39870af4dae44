"""`torchsparse.nn.functional.conv_config`. Only `kmap_mode` and `downsample_mode` count."""

import enum
import warnings
from typing import Any

__all__ = [
    "Dataflow",
    "clear_global_conv_config",
    "get_conv_mode",
    "get_default_conv_config",
    "get_global_conv_config",
    "set_conv_mode",
    "set_downsample_mode",
    "set_global_conv_config",
    "set_kmap_mode",
]


class Dataflow(enum.Enum):
    ImplicitGEMM = 0
    GatherScatter = 1
    FetchOnDemand = 2


class _Config(dict[str, Any]):
    """Its keys are attributes too."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"a convolution's config has no {name!r}") from None

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def copy(self) -> "_Config":
        return _Config(self)


_chosen: dict[str, Any] = {"config": None, "conv_mode": 0}


def get_default_conv_config(conv_mode: Any = 0, training: bool = False) -> Any:
    return _Config(
        dataflow=Dataflow.ImplicitGEMM,
        ifsort=False,
        kmap_mode="hashmap_on_the_fly",
        downsample_mode="spconv",
        split_mask_num=1,
        split_mask_num_bwd=3,
        epsilon=0.0,
        mm_thresh=0,
        FOD_fusion=True,
    )


def get_global_conv_config() -> Any:
    return _chosen["config"]


def set_global_conv_config(conv_config: Any) -> None:
    """For every layer that has no `config` of its own."""
    _chosen["config"] = conv_config


def clear_global_conv_config() -> None:
    _chosen["config"] = None


def get_conv_mode() -> Any:
    return _chosen["conv_mode"]


def set_conv_mode(conv_mode: Any) -> None:
    """Only tunes torchsparse's speed."""
    _chosen["conv_mode"] = conv_mode


def set_kmap_mode(kmap_mode: str) -> None:
    _warn_of_no_effect("kmap_mode", kmap_mode)


def set_downsample_mode(downsample_mode: str) -> None:
    _warn_of_no_effect("downsample_mode", downsample_mode)


def _warn_of_no_effect(field: str, value: str) -> None:
    if value != get_default_conv_config()[field]:
        warnings.warn(
            f"set_{field}({value!r}) has no effect, as in torchsparse 2.1's source; set {field} in "
            "a config and pass that to set_global_conv_config",
            stacklevel=3,
        )

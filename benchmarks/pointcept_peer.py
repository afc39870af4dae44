"""Pointcept's own `PT-v3m1` file, from a checkout on PYTHONPATH, on spconv and torch's kernels."""

import importlib
import importlib.util
import sys
import types
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from . import spconv_peer
from .scans import Voxels


def is_installed() -> bool:
    return importlib.util.find_spec("pointcept") is not None


def _flash_attention(
    qkv: Tensor, starts: Tensor, max_seqlen: int, dropout_p: float, softmax_scale: float
) -> Tensor:
    runs = (starts, starts, max_seqlen, max_seqlen)
    flash = torch.ops.aten._flash_attention_forward
    return flash(*qkv.unbind(1), *runs, dropout_p, False, False, scale=softmax_scale)[0]


def _segment_csr(rows: Tensor, starts: Tensor, reduce: str) -> Tensor:
    return torch.segment_reduce(rows, reduce, offsets=starts, unsafe=True)


def _model_file() -> Any:
    """Its packages' `__init__` files import every other model, and so are passed over."""
    spconv_peer._spconv()
    models = Path(importlib.import_module("pointcept").__path__[0]) / "models"
    replaced: dict[str, dict[str, Any]] = {
        "pointcept.models": {"__path__": [str(models), str(models / "point_transformer_v3")]},
        "pointcept.models.point_prompt_training": {"PDNorm": None},
        "pointcept.engines.hooks": {"HookBase": object},
        "flash_attn": {"flash_attn_varlen_qkvpacked_func": _flash_attention},
        "torch_scatter": {"segment_csr": _segment_csr},
    }
    for name, contents in replaced.items():
        vars(sys.modules.setdefault(name, types.ModuleType(name))).update(contents)
    return importlib.import_module("pointcept.models.point_transformer_v3m1_base")


class Segmentor(nn.Module):
    def __init__(self, in_channels: int, num_classes: int, **options: Any) -> None:
        super().__init__()
        self.backbone = _model_file().PointTransformerV3(in_channels, **options)
        self.seg_head = nn.Linear(64, num_classes)

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        return self.seg_head(self.backbone(dict(batch)).feat)


def batch_of(x: Voxels) -> dict[str, Tensor]:
    """What its loader gives."""
    return {
        "feat": x.feats,
        "coord": x.feats[:, :3].float(),
        "grid_coord": x.coords[:, 1:].long(),
        "offset": x.coords[:, 0].bincount().cumsum(0),
    }

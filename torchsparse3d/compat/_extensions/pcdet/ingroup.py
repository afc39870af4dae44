"""`ingroup_inds_cuda`."""

import torch
from torch import Tensor

__all__ = ["forward"]


def forward(group_inds: Tensor, out_inds: Tensor) -> None:
    """Numbers the members of each group from 0, in row order."""
    groups, order = group_inds.sort(stable=True)
    ranks = torch.arange(len(groups), device=groups.device) - torch.searchsorted(groups, groups)
    out_inds[order] = ranks.to(out_inds.dtype)

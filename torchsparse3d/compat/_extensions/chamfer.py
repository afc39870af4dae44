"""`chamfer` and `chamfer_3D`. GRNet's copy returns its results, and AtlasNet's fills tensors."""

import torch
from torch import Tensor

from ...backend import points as backend
from ...nn import functional as F
from ...nn.functional.points._clouds import as_pair

__all__ = ["backward", "forward"]


def forward(xyz1: Tensor, xyz2: Tensor, *outputs: Tensor) -> list[Tensor] | int:
    """The squared distances of each cloud to the other, and then the int32 indices."""
    dist1, idx1, dist2, idx2 = F.nn_distance(xyz1.detach(), xyz2.detach())
    results = [dist1, dist2, idx1.clamp(min=0).int(), idx2.clamp(min=0).int()]
    if not outputs:
        return results
    for output, result in zip(outputs, results, strict=True):
        output.copy_(result)
    return 1


@torch.no_grad()
def backward(xyz1: Tensor, xyz2: Tensor, *others: Tensor) -> list[Tensor] | int:
    """`others` is (idx1, idx2, grad1, grad2), or (out1, out2, grad1, grad2, idx1, idx2)."""
    *outputs, grad1, grad2, idx1, idx2 = others if len(others) == 6 else others[2:] + others[:2]
    x, y = (cloud.points for cloud in as_pair(xyz1, xyz2, None, None, ("xyz1", "xyz2")))
    nearest = (idx.long().clamp(0, to.shape[1] - 1) for idx, to in ((idx1, y), (idx2, x)))
    pulls = (grad.to(x.dtype) for grad in (grad1, grad2))
    grads = backend.nn_distance_backward(x, y, None, None, *nearest, *pulls)
    if not outputs:
        return list(grads)
    for output, grad in zip(outputs, grads):
        output += grad
    return 1

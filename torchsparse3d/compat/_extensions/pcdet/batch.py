"""`pointnet2_batch_cuda`: the kernels of `pointnet2_ops`, with sizes first and results last."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._points import sample
from ..pointnet2 import kernels

__all__ = [
    "ball_query_wrapper",
    "farthest_point_sampling_wrapper",
    "furthest_point_sampling_wrapper",
    "gather_points_grad_wrapper",
    "gather_points_wrapper",
    "group_points_grad_wrapper",
    "group_points_wrapper",
    "three_interpolate_grad_wrapper",
    "three_interpolate_wrapper",
    "three_nn_wrapper",
]


def _filling(kernel: Callable[..., Tensor], is_gradient: bool = False) -> Callable[..., None]:
    """Takes sizes, the kernel's tensors and then the result. A gradient is added to it."""

    @torch.no_grad()
    def fill(*arguments: int | Tensor) -> None:
        *inputs, out = (value for value in arguments if isinstance(value, Tensor) and value.dim())
        if is_gradient:
            out += kernel(*inputs, out.shape[2])
        else:
            out.copy_(kernel(*inputs))

    return fill


gather_points_wrapper = group_points_wrapper = _filling(kernels.group_points)
gather_points_grad_wrapper = group_points_grad_wrapper = _filling(kernels.group_points_grad, True)
three_interpolate_wrapper = _filling(kernels.three_interpolate)
three_interpolate_grad_wrapper = _filling(kernels.three_interpolate_grad, True)


def ball_query_wrapper(
    b: int, n: int, m: int, radius: float, k: int, new_xyz: Tensor, xyz: Tensor, idx: Tensor
) -> None:
    idx.copy_(kernels.ball_query(new_xyz, xyz, radius, k))


def three_nn_wrapper(
    b: int, n: int, m: int, unknown: Tensor, known: Tensor, dist2: Tensor, idx: Tensor
) -> None:
    squares, indices = kernels.three_nn(unknown, known)
    dist2.copy_(squares)
    idx.copy_(indices)


def farthest_point_sampling_wrapper(
    b: int, n: int, k: int, xyz: Tensor, temp: Tensor, idx: Tensor
) -> None:
    """Unlike that of `pointnet2_ops`, it skips no point."""
    idx.copy_(sample(xyz, k, 1024))


furthest_point_sampling_wrapper = farthest_point_sampling_wrapper  # its name up to OpenPCDet 0.3

"""Distances, losses and sampling on point clouds."""

from .chamfer import chamfer_distance, density_aware_chamfer, nn_distance
from .cosine import cosine_embedding_criterion
from .grouping import gather_points, interpolate_points, pad_points, three_interpolate
from .search import ball_query, farthest_point_sample, knn

__all__ = [
    "ball_query",
    "chamfer_distance",
    "cosine_embedding_criterion",
    "density_aware_chamfer",
    "farthest_point_sample",
    "gather_points",
    "interpolate_points",
    "knn",
    "nn_distance",
    "pad_points",
    "three_interpolate",
]

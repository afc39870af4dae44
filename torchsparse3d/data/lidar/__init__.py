"""LiDAR data sets, augmentation and simulated scenes."""

from .augment import augment_scan
from .semantic_kitti import SemanticKitti
from .simulated import SimulatedStreets

__all__ = ["SemanticKitti", "SimulatedStreets", "augment_scan"]

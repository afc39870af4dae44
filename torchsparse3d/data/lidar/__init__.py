"""LiDAR data sets, augmentation and simulated scenes."""

from .augment import augment_scan
from .box_folder import BoxFolder
from .calibration import KittiCalibration
from .kitti import Kitti
from .kitti_writer import write_kitti_labels, write_kitti_results
from .pasting import ObjectBank
from .semantic_kitti import SemanticKitti
from .simulated import SimulatedStreets

__all__ = [
    "BoxFolder",
    "Kitti",
    "KittiCalibration",
    "ObjectBank",
    "SemanticKitti",
    "SimulatedStreets",
    "augment_scan",
    "write_kitti_labels",
    "write_kitti_results",
]

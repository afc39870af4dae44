"""The two-stage 3D detector and its parts."""

from .detections import BoxTargets, Detections
from .proposals import BevProposalHead
from .refinement import RefinementHead
from .two_stage import TwoStageDetector

__all__ = ["BevProposalHead", "BoxTargets", "Detections", "RefinementHead", "TwoStageDetector"]

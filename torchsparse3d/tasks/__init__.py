"""Segmentation, detection and completion, from a folder of data to a prediction."""

from ._completer import Completer
from ._detector import Detector
from ._segmenter import Segmenter
from ._task import load

__all__ = ["Completer", "Detector", "Segmenter", "load"]

"""Replays a network, map building included, from CUDA graphs."""

from .module import capture

__all__ = ["capture"]

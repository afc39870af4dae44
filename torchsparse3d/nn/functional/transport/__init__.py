"""The earth mover's distance."""

from .earth_mover import EarthMoverMatching, earth_mover_distance

__all__ = ["EarthMoverMatching", "earth_mover_distance"]

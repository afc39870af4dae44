"""What `python -m torchsparse3d` runs. On most cards it is the only test that ever will."""

from .checks import CHECKS
from .speed import speed_table

__all__ = ["CHECKS", "speed_table"]

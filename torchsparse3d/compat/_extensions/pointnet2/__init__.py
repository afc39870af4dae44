"""The packages `pointnet2_ops` and `pointnet2`, whose contents are their submodules."""

__version__ = "3.0.0"
__all__ = ["__version__"]

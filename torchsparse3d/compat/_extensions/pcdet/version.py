"""`pcdet.version`, which OpenPCDet's build would write."""

__version__ = "0.6.0"
__all__ = ["__version__"]

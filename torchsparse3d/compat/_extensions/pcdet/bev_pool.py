"""`bev_pool_ext`, which OpenPCDet imports whatever the model."""

from ..._unsupported import unsupported

__all__ = ["bev_pool_backward", "bev_pool_forward"]

bev_pool_forward = bev_pool_backward = unsupported(
    "BEVFusion's bev_pool", "build OpenPCDet's extensions, and leave 'pcdet' out of the stand-ins"
)

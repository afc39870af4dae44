"""Functions on sparse tensors, points and boxes."""

from . import boxes as _boxes
from . import points as _points
from . import rowwise as _rowwise
from . import transport as _transport
from .attention import attention, curve_orders, serialize
from .boxes import *
from .conv import conv3d
from .detection import decode_detections, roi_geometry
from .devoxelize import devoxelize, lookup, voxel_centers
from .norm import group_norm
from .point_voxel import calc_ti_weights, spcount, spdevoxelize, sphash, sphashquery, spvoxelize
from .points import *
from .pool import avg_pool3d, broadcast, global_avg_pool, global_max_pool, max_pool3d
from .resample import prune, to_bev, upsample
from .rowwise import *
from .transport import *
from .voxelize import voxelize

__all__ = [
    "attention",
    "avg_pool3d",
    "broadcast",
    "calc_ti_weights",
    "conv3d",
    "curve_orders",
    "decode_detections",
    "devoxelize",
    "global_avg_pool",
    "global_max_pool",
    "group_norm",
    "lookup",
    "max_pool3d",
    "prune",
    "roi_geometry",
    "serialize",
    "spcount",
    "spdevoxelize",
    "sphash",
    "sphashquery",
    "spvoxelize",
    "to_bev",
    "upsample",
    "voxel_centers",
    "voxelize",
]
__all__ += _points.__all__
__all__ += _transport.__all__
__all__ += _boxes.__all__
__all__ += _rowwise.__all__

"""Each module that is a shell over a function passes on every option, and can be pickled."""

import inspect
import pickle

import pytest
from op_cases import FUNCTIONS, LAYERS, Sizes, assert_agree, flattened
from test_layers import ROWWISE

import torchsparse3d.nn as spnn

SHELLS = {
    "avg_pool3d": "AvgPool3d",
    "box_corners": "BoxCorners",
    "box_iou3d": "BoxIoU3d",
    "box_iou_bev": "BoxIoUBEV",
    "chamfer_distance": "ChamferLoss",
    "cosine_embedding_criterion": "CosineEmbeddingCriterion",
    "decode_boxes": "DecodeBoxes",
    "density_aware_chamfer": "DensityAwareChamferLoss",
    "devoxelize": "Devoxelize",
    "earth_mover_distance": "EMDLoss",
    "encode_boxes": "EncodeBoxes",
    "gather_points": "GatherPoints",
    "global_avg_pool": "GlobalAvgPool",
    "global_max_pool": "GlobalMaxPool",
    "knn": "KNN",
    "max_pool3d": "MaxPool3d",
    "pad_points": "PadPoints",
    "prune": "Prune",
    "roi_align3d": "RoIAlign3d",
    "roi_grid_points": "RoIGridPoints",
    "roi_pool3d": "RoIPool3d",
    "roiaware_pool3d": "RoIAwarePool3d",
    "roipoint_pool3d": "RoIPointPool3d",
    "spdevoxelize": "SpDevoxelize",
    "spvoxelize": "SpVoxelize",
    "three_interpolate": "ThreeInterpolate",
    "to_bev": "ToBEV",
    "upsample": "Upsample",
    "voxelize": "Voxelize",
}
TESTED_APART = {
    "Attention",
    "ChamferDistance",
    "Conv3d",
    "Dropout",
    "GroupNorm",
    "InstanceNorm",
    "PointTransformerBlock",
    "Rowwise",
    "Sequential",
    *ROWWISE,
}


def test_no_module_is_left_out():
    known = {*SHELLS.values(), *(case.name for case in LAYERS), *TESTED_APART}
    assert set(spnn.__all__) - known == {"functional"}


@pytest.mark.parametrize(
    "case", [case for case in FUNCTIONS if case.op in SHELLS], ids=lambda case: case.name
)
def test_equals_its_function(case, device):
    kind, arguments = getattr(spnn, SHELLS[case.op]), case.arguments(Sizes(), device)
    called = inspect.signature(kind.forward).parameters
    layer = kind(**{name: value for name, value in arguments.items() if name not in called})
    twin = pickle.loads(pickle.dumps(layer))
    assert repr(twin) == repr(layer)
    result = twin(**{name: value for name, value in arguments.items() if name in called})
    assert_agree(flattened(result), case(arguments), 1e-12)

"""A valid call of every public op, at any size. The shared op tests run each of them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from helpers import random_coords
from torch.utils import _pytree

import torchsparse3d as ts3
import torchsparse3d.nn as spnn
import torchsparse3d.nn.functional as F


class Sizes(NamedTuple):
    """Draws inputs on the CPU in float64."""

    n: int = 23  # voxels or points
    m: int = 5  # boxes, queries or the other cloud's points
    c: int = 3  # channels

    def normal(self, *shape):
        return torch.randn(shape, dtype=torch.float64)

    def uniform(self, low, high, *shape):
        return low + (high - low) * torch.rand(shape, dtype=torch.float64)

    def extent(self):
        return max(4, round(self.n ** (1 / 3)) + 1)

    def voxels(self, rows=None):
        rows = self.n if rows is None else rows
        side = max(self.extent(), self._replace(n=rows).extent())
        coords = random_coords(rows, (side,) * 3)
        return ts3.SparseTensor(self.normal(rows, self.c), coords, spatial_shape=side, batch_size=2)

    def points(self, rows=None):
        return self.uniform(0, self.extent(), self.n if rows is None else rows, 3)

    def batch(self, rows):
        return torch.randint(2, (rows,))

    def rows(self, limit, *shape):
        return torch.randint(-1, limit, shape)

    def boxes(self, rows=None):
        rows = self.m if rows is None else rows
        centres = self.uniform(1, self.extent() - 1, rows, 3)
        return torch.cat([centres, self.uniform(2, 4, rows, 3), self.uniform(-4, 4, rows, 1)], 1)

    def rois(self):
        low = self.uniform(-1, self.extent() - 1, self.m, 3)
        return torch.cat([self.batch(self.m)[:, None], low, low + self.uniform(0, 4, self.m, 3)], 1)

    def clouds(self, first="x", second="y"):
        return {
            first: self.normal(2, self.n, 3),
            second: self.normal(2, self.m, 3),
            f"{first}_lengths": torch.tensor([self.n, (self.n + 1) // 2]),
            f"{second}_lengths": torch.tensor([(self.m + 1) // 2, self.m]),
        }

    def scene(self):
        batches = {"point_batch": self.batch(self.n), "box_batch": self.batch(self.m)}
        return {"points": self.points(), "boxes": self.boxes(), **batches}


@dataclasses.dataclass
class Case:
    name: str  # the op's, then an optional "-variant"
    draw: Callable[[Sizes], dict]
    wrt: str = ""  # the arguments that get gradients
    # The result's dtype. "same": the input's. "autocast": that, or autocast's. "wide": at least
    # float32.
    precision: str = "same"
    twice: bool = True  # it has a second derivative; otherwise asking for one raises
    function: Callable | None = None  # by default the op of that name in F
    error: float = 1  # how many roundings a result takes

    @property
    def op(self):
        return self.name.split("-")[0]

    def call(self, arguments):
        return (self.function or getattr(F, self.op))(**arguments)

    def __call__(self, arguments):
        return flattened(self.call(arguments))

    def arguments(self, sizes=None, device="cpu", dtype=torch.float64, grad=True):
        return self.prepared(self.draw(sizes or Sizes()), device, dtype, grad)

    def prepared(self, arguments, device, dtype, grad=True):
        """A fresh copy, whose `wrt` arguments are leaves that want gradients."""

        def convert(name, tensor):
            own = dtype if tensor.is_floating_point() else tensor.dtype
            tensor = tensor.detach().to(own, copy=True).to(device)
            return tensor.requires_grad_(grad and name in self.wrt.split())

        return {
            name: map_tensors(functools.partial(convert, name), value)
            for name, value in arguments.items()
        }

    def leaves(self, arguments):
        return tensors_in([arguments[name] for name in self.wrt.split()])


def flattened(result):
    """The tensors of a result, in a list."""
    tensors = []
    for part in result if isinstance(result, tuple) else [result]:
        tensors += [part.feats, part.coords] if isinstance(part, ts3.SparseTensor) else [part]
    return tensors


def map_tensors(function, value):
    """Applies to plain tensors and to the features of sparse ones."""
    return _pytree.tree_map_only(torch.Tensor, function, value)


def tensors_in(value):
    return [leaf for leaf in _pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def conv_case(variant, kernel, function=None, **options):
    def draw(d):
        x, groups = d.voxels(), d.c if variant == "depthwise" and d.c else 1
        sides = (d.c, 4) if options.get("transposed") else (4 * groups, d.c // groups)
        target = {"target": d.voxels(d.m)} if variant == "target" else {}
        weight, bias = d.normal(*sides, *kernel) / 3, d.normal(4 * groups)
        return {"x": x, "weight": weight, "bias": bias, "groups": groups, **target, **options}

    return Case(f"conv3d-{variant}", draw, "x weight bias", "autocast", function=function)


def conv_back_up(x, **options):
    voxels = F.max_pool3d(x, 2) if isinstance(x, ts3.SparseTensor) else x
    return F.conv3d(voxels, **options)


def voxelize_case(reduce, **options):
    def draw(d):
        feats = {"points": d.points(), "feats": d.normal(d.n, d.c), "batch": d.batch(d.n)}
        return {**feats, "voxel_size": (2.0, 1.0, 4.0), "reduce": reduce, **options}

    return Case(f"voxelize-{reduce}", draw, "feats")


def devoxelize_case(mode):
    def draw(d):
        points = {"points": d.points(d.m), "batch": d.batch(d.m)}
        return {"x": d.voxels(), **points, "voxel_size": 1.0, "mode": mode}

    return Case(f"devoxelize-{mode}", draw, "x")


def sparse_case(name, function=None, **options):
    return Case(name, lambda d: {"x": d.voxels(), **options}, "x", function=function)


def attention_case(variant, **options):
    def draw(d):
        return {"qkv": d._replace(c=6 * d.c).voxels(), "heads": 2, **options}

    return Case(f"attention-{variant}", draw, "qkv", "autocast", twice=False, error=2)


def cloud_case(name, **options):
    return Case(name, lambda d: {**d.clouds(), **options}, "x y", "wide", twice=False)


def roi_case(name, **options):
    def draw(d):
        volume = d.normal(2, d.c, 4, min(d.n, 3), 5) if name.endswith("dense") else d.voxels()
        rule = {"output_size": (2, 1, 3), "spatial_scale": 0.75, **options}
        return {"input": volume, "rois": d.rois(), **rule}

    return Case(name, draw, "input", twice=False)


def roiaware_case(variant, **options):
    def draw(d):
        return {**d.scene(), "feats": d.normal(d.n, d.c), "output_size": (2, 1, 3), **options}

    return Case(f"roiaware_pool3d-{variant}", draw, "feats", twice=False)


def iou_cases(name):
    def draw(d):
        return {"a": d.boxes(), "b": d.boxes(), "paired": True}

    yield Case(name, lambda d: {"a": d.boxes(d.n), "b": d.boxes()}, precision="wide")
    yield Case(f"{name}-paired", draw, "a b", "wide", twice=False)


def nms_case(name, boxes):
    def draw(d):
        ranking = {"scores": d.normal(d.n), "groups": d.batch(d.n)}
        return {"boxes": boxes(d.boxes(d.n)), **ranking, "threshold": 0.25, "max_keep": 9}

    return Case(name, draw)


def layer_case(name, make, inputs, wrt="x", **traits):
    """A layer that has no function. Its parameters are the argument `parameters`."""

    def draw(d):
        shapes = {key: value.shape for key, value in make(d.c).named_parameters()}
        parameters = {key: d.uniform(0.5, 1, *shape) for key, shape in shapes.items()}
        signs = {key: d.normal(*shape).sign() for key, shape in shapes.items()}
        parameters = {key: value * signs[key] for key, value in parameters.items()}
        return {**inputs(d), "parameters": parameters, "channels": d.c}

    def function(parameters, channels, **given):
        like = next(iter(parameters.values()))
        layer = make(channels).to(like.device, like.dtype)
        return torch.func.functional_call(layer, parameters, (), given)

    return Case(name, draw, f"{wrt} parameters", function=function, **traits)


def one_input(d):
    return {"x": d.voxels()}


def grid_pool(channels):
    pool = spnn.RoIGridPool([channels], 1.0, radii=[1.5], grid_size=2, channels=2, k=3, window=1)
    for layer in pool.modules():
        if isinstance(layer, torch.nn.BatchNorm1d):
            layer.eps = 0.1  # or a single voxel's rounding errors are magnified 300 times
    return pool


def fused_block(channels):
    return spnn.ResidualBlock(channels, channels, (3, 1, 1), eps=0.1)


FUNCTIONS = [
    conv_case("submanifold", (3, 3, 3)),
    conv_case("depthwise", (3, 1, 3), dilation=(1, 1, 2)),
    conv_case("strided", (3, 2, 3), stride=2, padding=1),
    conv_case("transposed", (2, 2, 2), conv_back_up, stride=2, transposed=True),
    conv_case("generative", (2, 1, 2), stride=2, transposed=True, generative=True),
    conv_case("target", (2, 3, 2)),
    voxelize_case("mean"),
    voxelize_case("sum", batch_size=3, max_points=2, max_voxels=6),
    voxelize_case("max", point_range=(0, 0.5, 0, 3.5, 4, 4)),
    voxelize_case("first", max_voxels=6),
    voxelize_case("majority"),
    devoxelize_case("trilinear"),
    devoxelize_case("nearest"),
    Case("voxel_centers", lambda d: {"x": d.voxels(), "voxel_size": 0.3}, precision="wide"),
    Case("lookup", lambda d: {"x": d.voxels(), "coords": random_coords(d.m, (d.m + 1, 4, 4))}),
    Case(
        "spvoxelize",
        lambda d: {
            "feats": d.normal(d.n, d.c),
            "coords": d.rows(d.m, d.n),
            "counts": torch.randint(4, (d.m,)),
        },
        "feats",
        "autocast",
    ),
    Case(
        "spdevoxelize",
        lambda d: {
            "feats": d.normal(d.m, d.c),
            "coords": d.rows(d.m, d.n, 8),
            "weights": d.uniform(0, 1, d.n, 8),
        },
        "feats",
    ),
    Case("spcount", lambda d: {"coords": d.rows(d.m, d.n), "num": d.m}),
    Case("sphash", lambda d: {"coords": d.rows(9, d.n, 4), "offsets": d.rows(2, d.m, 3)}),
    Case("sphashquery", lambda d: {"queries": d.rows(9, d.m), "references": d.rows(9, d.n)}),
    Case(
        "calc_ti_weights",
        lambda d: {"coords": d.points(), "idx_query": d.rows(3, d.n, 8), "scale": 2},
        precision="wide",
    ),
    sparse_case("max_pool3d", kernel_size=3, stride=2, padding=1, dilation=1),
    sparse_case("avg_pool3d", kernel_size=(3, 2, 1), stride=1),
    sparse_case("global_avg_pool"),
    sparse_case("global_max_pool"),
    Case("broadcast", lambda d: {"values": d.normal(2, d.c), "x": d.voxels()}, "values"),
    Case("serialize", lambda d: {"x": d.voxels(), "order": "hilbert"}),
    attention_case("samples"),
    attention_case("windows", window=(2, 3, 4), shift=1),
    attention_case("patches", patch=4, order="z-trans"),
    sparse_case("upsample-nearest", scale_factor=(2, 1, 2), generative=True),
    sparse_case("upsample-trilinear", scale_factor=2, generative=True, mode="trilinear"),
    sparse_case("to_bev-stack"),
    sparse_case("to_bev-max", mode="max"),
    Case("prune", lambda d: {"x": d.voxels(), "keep": d.normal(d.n) > -0.5}, "x"),
    Case(
        "group_norm",
        lambda d: {
            "x": d.voxels(),
            "num_groups": 1,
            "weight": d.normal(d.c),
            "bias": d.normal(d.c),
            "eps": 0.01,
        },
        "x weight bias",
    ),
    cloud_case("nn_distance"),
    cloud_case("chamfer_distance-l2", reduction="none"),
    cloud_case("chamfer_distance-l1", kind="l1"),
    cloud_case("density_aware_chamfer", alpha=0.5, count_power=0.5),
    cloud_case("earth_mover_distance-certified", tol=0.0),
    cloud_case("earth_mover_distance-approxmatch", method="approxmatch"),
    Case(
        "cosine_embedding_criterion",
        lambda d: {"similarity": d.normal(d.n, d.m), "label": d.rows(2, d.n, d.m), "margin": 0.1},
        "similarity",
        "wide",
    ),
    Case("knn", lambda d: {**d.clouds("query", "x"), "k": 2}, "query x", "wide"),
    Case("ball_query", lambda d: {**d.clouds("query", "x"), "radius": 1.5, "k": 3}),
    Case(
        "farthest_point_sample",
        lambda d: {"x": d.normal(2, d.n, 3), "k": d.m, "lengths": torch.tensor([d.n, d.n // 2])},
    ),
    Case(
        "gather_points",
        lambda d: {"x": d.normal(2, d.n, d.c), "indices": d.rows(d.n, 2, d.m, 4)},
        "x",
    ),
    Case(
        "interpolate_points",
        lambda d: {
            "feats": d.normal(2, d.n, d.c),
            "indices": d.rows(d.n, 2, d.m, 4),
            "weights": d.normal(2, d.m, 4),
        },
        "feats weights",
    ),
    Case(
        "three_interpolate",
        lambda d: {**d.clouds("query", "x"), "feats": d.normal(2, d.m, d.c)},
        "feats",
    ),
    Case(
        "pad_points",
        lambda d: {"points": d.normal(d.n, d.c), "batch": d.batch(d.n), "batch_size": 3},
        "points",
    ),
    roi_case("roi_pool3d-dense"),
    roi_case("roi_pool3d-sparse"),
    roi_case("roi_align3d-dense", sampling_ratio=-1),
    roi_case("roi_align3d-sparse", sampling_ratio=2, aligned=False),
    roiaware_case("max"),
    roiaware_case("mean", mode="mean", sparse=True),
    Case(
        "roipoint_pool3d",
        lambda d: {**d.scene(), "feats": d.normal(d.n, d.c), "num_points": 4, "extra_width": 0.25},
        "points feats",
        twice=False,
    ),
    Case(
        "voxel_query",
        lambda d: {
            "x": d.voxels(),
            "query": d.points(d.m),
            "batch": d.batch(d.m),
            "voxel_size": 1.0,
            "radius": 1.7,
            "k": 3,
            "window": 2,
        },
    ),
    *iou_cases("box_iou_bev"),
    *iou_cases("box_iou3d"),
    *iou_cases("box_intersection_bev"),
    nms_case("nms_bev", lambda boxes: boxes),
    nms_case("nms3d", lambda b: torch.cat([b[:, :3] - b[:, 3:6] / 2, b[:, :3] + b[:, 3:6] / 2], 1)),
    Case("points_in_boxes", Sizes.scene),
    Case("points_in_boxes_mask", Sizes.scene),
    Case("box_corners", lambda d: {"boxes": d.boxes()}, "boxes", "wide"),
    Case("roi_grid_points", lambda d: {"boxes": d.boxes(), "grid_size": 2}, "boxes", "wide"),
    Case(
        "encode_boxes",
        lambda d: {"boxes": d.boxes(), "anchors": d.boxes()},
        "boxes anchors",
        "wide",
    ),
    Case(
        "decode_boxes",
        lambda d: {"residuals": d.normal(d.m, 7), "anchors": d.boxes()},
        "residuals anchors",
        "wide",
    ),
    Case(
        "decode_detections-refined",
        lambda d: {
            "outputs": d.normal(d.m, 8),
            "anchors": d.boxes(),
            "anchor_scores": d.uniform(0, 1, d.m),
            "scale": 0.25,
        },
        precision="wide",
    ),
    Case(
        "decode_detections-axis",
        lambda d: {"outputs": d.normal(d.m, 11), "anchors": d.boxes()},
        precision="wide",
    ),
    Case("roi_geometry", lambda d: {**d.scene(), "output_size": (2, 1, 3)}, precision="wide"),
    Case(
        "f_score", lambda d: {**d.clouds(), "threshold": 1.0}, "", "wide", True, ts3.metrics.f_score
    ),
]
METHODS = [
    sparse_case("dense", lambda x: ts3.SparseTensor.dense(x)),
    Case(
        "from_dense",
        lambda d: {"volume": d.normal(min(d.n, 2), d.c, 2, 3, 4), "mask": d.rows(2, 2, 3, 4)},
        "volume",
        function=lambda volume, mask: ts3.SparseTensor.from_dense(volume * (mask > 0)),
    ),
    sparse_case("unbind", lambda x: ts3.SparseTensor.unbind(x)),
    Case(
        "add", lambda d: {"a": d.voxels(), "b": d.voxels(d.m)}, "a b", function=lambda a, b: a + b
    ),
    Case(
        "multiply",
        lambda d: {"x": d.voxels(), "w": d.normal(d.c)},
        "x w",
        function=lambda x, w: x * w,
    ),
    sparse_case("cat", lambda x: ts3.cat([x, x])),
    sparse_case("sparse_collate", lambda x: ts3.sparse_collate([x, x])),
]
LAYERS = [
    layer_case("BatchNorm", lambda c: spnn.BatchNorm(c, eps=0.1), one_input),
    layer_case("Linear", lambda c: spnn.Linear(c, 5), one_input, precision="autocast"),
    layer_case("ResidualBlock", fused_block, one_input, precision="autocast", error=30),
    layer_case(
        "RoIGridPool",
        grid_pool,
        lambda d: {"levels": [d.voxels()], "boxes": d.boxes(), "box_batch": d.batch(d.m)},
        "levels",
        precision="autocast",
        twice=False,
        error=30,
    ),
]
CASES = FUNCTIONS + METHODS + LAYERS


def backward(case, arguments, outputs, layout=lambda projection: projection):
    """The gradients of a projection of the outputs, which is exact in every dtype."""
    outputs = [out for out in outputs if out.requires_grad]
    if not case.wrt:
        assert not outputs
        return []
    generator = torch.Generator().manual_seed(1)
    projections = [torch.randint(-8, 9, out.shape, generator=generator) / 8 for out in outputs]
    projections = [layout(p.to(out.dtype).to(out.device)) for p, out in zip(projections, outputs)]
    return list(torch.autograd.grad(outputs, case.leaves(arguments), projections))


def run(case, arguments):
    """The outputs, then the gradients."""
    outputs = case(arguments)
    return outputs + backward(case, arguments, outputs)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, check_device=False)


def assert_agree(actual, expected, tolerance):
    """Integers are equal. Floats are near, and not finite in the same places."""
    assert len(actual) == len(expected)
    for position, (got, wanted) in enumerate(zip(actual, expected)):
        got, wanted = got.detach().cpu(), wanted.detach().cpu()
        bound = 0
        if wanted.is_floating_point():
            got, wanted = got.double(), wanted.double()
            finite = wanted[wanted.isfinite()].abs()
            bound = tolerance * max(finite.max().item() if len(finite) else 0, 0.01)
        torch.testing.assert_close(
            got, wanted, rtol=0, atol=bound, equal_nan=True, msg=f"result {position}: {{}}".format
        )

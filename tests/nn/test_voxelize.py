"""voxelize, devoxelize, voxel_centers and lookup, against loops over the points."""

import itertools
import math
from fractions import Fraction

import pytest
import torch
from helpers import (
    FLOATS,
    TOLERANCE,
    assert_matches,
    assert_near,
    by_x,
    on_x_axis,
    random_coords,
    short_name,
)

import torchsparse3d as ts3
import torchsparse3d.nn as spnn
import torchsparse3d.nn.functional as F

SIZE = (0.3, 0.5, 0.7)
RANGE = (-1.0, -1.2, -0.9, 1.1, 1.0, 0.5)
REDUCTIONS = {"mean": torch.mean, "sum": torch.sum, "max": lambda rows, dim: rows.max(dim).values}


def points_of_each_voxel(points, batch, point_range=None, max_points=None, max_voxels=None):
    low = point_range[:3] if point_range else (0, 0, 0)
    voxels = {}
    for number, (point, sample) in enumerate(zip(points.tolist(), batch.tolist())):
        if not all(map(math.isfinite, point)):
            continue
        if point_range and not all(a <= p < b for p, a, b in zip(point, low, point_range[3:])):
            continue
        cell = (sample, *(math.floor((p - a) / s) for p, a, s in zip(point, low, SIZE)))
        if cell not in voxels and sum(other[0] == sample for other in voxels) == max_voxels:
            continue
        if len(voxels.setdefault(cell, [])) != max_points:
            voxels[cell].append(number)
    return dict(sorted(voxels.items()))


def check_voxelize(device, dtype, reduce, count=400, spread=0.7, **options):
    points, batch = torch.randn(count, 3) * spread, torch.randint(3, (count,))
    points[5, 0], points[9, 1], points[11, 2] = math.nan, math.inf, -math.inf
    feats = torch.randn(count, 19).to(device, dtype).requires_grad_()
    x, rows = F.voxelize(
        points.to(device), feats, SIZE, batch=batch.to(device), reduce=reduce, **options
    )
    voxels = points_of_each_voxel(points, batch, **options)
    row_of = {point: row for row, members in enumerate(voxels.values()) for point in members}
    assert list(map(tuple, x.coords.cpu().tolist())) == list(voxels)
    assert rows.cpu().tolist() == [row_of.get(point, -1) for point in range(count)]
    assert (x.dtype, rows.dtype, x.batch_size, x.stride) == (dtype, torch.int64, 3, (1, 1, 1))
    assert x.spatial_shape == ((7, 5, 2) if "point_range" in options else None)

    def reference(feats):
        return torch.stack([REDUCTIONS[reduce](feats[members], 0) for members in voxels.values()])

    assert_matches(x.feats, [feats], reference, TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", FLOATS, ids=short_name)
@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_voxelize(device, dtype, reduce):
    check_voxelize(device, dtype, reduce)
    check_voxelize(device, dtype, reduce, count=6000, spread=0.05)


@pytest.mark.parametrize("point_range", [None, RANGE])
@pytest.mark.parametrize(("max_points", "max_voxels"), [(None, None), (2, None), (None, 9), (1, 9)])
def test_voxelize_limits(any_device, point_range, max_points, max_voxels):
    options = {"point_range": point_range} if point_range else {}
    check_voxelize(
        any_device, torch.float32, "mean", max_points=max_points, max_voxels=max_voxels, **options
    )


def test_range_is_half_open_and_its_shape_forgives_rounding(device):
    kitti = (0, -40, -3, 70.4, 40, 1)
    below = math.nextafter(70.4, 0)
    points = [[0, -40, -3], [below, 0, 0], [70.4, 0, 0], [-1e-300, 0, 0]]
    points = torch.tensor(points, dtype=torch.float64, device=device)
    x, rows = F.voxelize(points, points, (0.05, 0.05, 0.1), point_range=kitti)
    assert x.spatial_shape == (1408, 1600, 40)
    assert x.coords.tolist() == [[0, 0, 0, 0], [0, 1407, 800, 30]]
    assert rows.tolist() == [0, 1, -1, -1]
    points = torch.tensor([[1.000005, 0, 0]], dtype=torch.float64, device=device)
    x, _ = F.voxelize(points, points, 0.1, point_range=(0, 0, 0, 1.000009, 1, 1))
    assert (x.spatial_shape, x.coords.tolist()) == ((10, 10, 10), [[0, 9, 0, 0]])


@pytest.mark.parametrize("dtype", FLOATS, ids=short_name)
def test_points_on_faces_are_placed_in_float64(device, dtype):
    points = (torch.randint(-2000, 2000, (3000, 3)).double() * 0.05).to(dtype)
    x, rows = F.voxelize(points.to(device), points.to(device), 0.05)
    expected = [[math.floor(p / 0.05) for p in point] for point in points.tolist()]
    assert x.coords[rows, 1:].tolist() == expected
    assert torch.equal(F.devoxelize(x, points.to(device), 0.05, mode="nearest"), x.feats[rows])


def test_one_crowded_voxel_among_many_keeps_its_precision(device):
    points = torch.zeros(400_000, 3, device=device)
    points[:20_000, 0] = torch.arange(20_000)
    x, _ = F.voxelize(points, torch.full_like(points[:, :1], 0.1), 1.0)
    assert_near(x.feats, torch.full((20_000, 1), 0.1), 1e-5)


def test_max_takes_the_first_of_ties_and_any_nan(device):
    feats = torch.tensor([[-2, 1], [-1, math.nan], [-1, 5]], device=device, requires_grad=True)
    x, _ = F.voxelize(torch.zeros(3, 3, device=device), feats, 1.0, reduce="max")
    assert x.feats[0, 0] == -1 and x.feats[0, 1].isnan()
    assert torch.autograd.grad(x.feats.sum(), feats)[0].tolist() == [[0, 0], [1, 1], [0, 0]]


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_no_point_is_kept(any_device, reduce):
    feats = torch.ones(4, 2).to(any_device).requires_grad_()
    points = torch.full((4, 3), 9.0).to(any_device)
    layer = spnn.Voxelize(SIZE, point_range=RANGE, reduce=reduce, max_points=2, max_voxels=2)
    x, rows = layer(points, feats, batch_size=2)
    assert (x.feats.shape, x.batch_size, rows.cpu().tolist()) == ((0, 2), 2, [-1] * 4)
    x.feats.sum().backward()
    assert not feats.grad.cpu().any()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"points": torch.zeros(2, 4)}, ValueError, r"points must have shape \[P, 3\]"),
        ({"points": torch.zeros(2, 3).int()}, TypeError, "points must have a floating"),
        ({"points": torch.full((2, 3), 1e12)}, ValueError, r"points\[0\].*point_range"),
        ({"feats": torch.zeros(3, 1)}, ValueError, r"feats must have shape \[2, C\]"),
        ({"voxel_size": 0}, ValueError, "voxel_size must be positive"),
        ({"voxel_size": math.nan}, ValueError, "voxel_size must be positive"),
        ({"voxel_size": (1, 1)}, ValueError, "voxel_size must be one number or three"),
        ({"voxel_size": "1"}, TypeError, "voxel_size"),
        ({"batch": torch.tensor([0, -1])}, ValueError, r"batch\[1\] is -1"),
        ({"batch": torch.tensor([0, 2]), "batch_size": 2}, ValueError, r"batch\[1\] is 2"),
        ({"batch": torch.tensor([0, 2**40])}, ValueError, r"batch\[1\]"),
        ({"batch": torch.zeros(2)}, TypeError, "batch must have an integer"),
        ({"batch_size": 0}, ValueError, "batch_size"),
        ({"point_range": (0, 0, 0, 1, 1)}, ValueError, "point_range"),
        ({"point_range": (0, 0, 0, 1, 0, 1)}, ValueError, "point_range"),
        ({"point_range": (0, 0, 0, 1, 1, math.inf)}, ValueError, "point_range"),
        ({"point_range": (0, 0, 0, 1, 1, 1e12)}, ValueError, "point_range spans"),
        ({"point_range": 5.0}, TypeError, "point_range"),
        ({"reduce": "min"}, ValueError, "reduce must be one of"),
        ({"max_points": 0}, ValueError, "max_points"),
        ({"max_voxels": 1.5}, TypeError, "max_voxels"),
    ],
)
def test_voxelize_bad_arguments(device, changes, error, message):
    given = {"points": torch.zeros(2, 3), "feats": torch.zeros(2, 1), "voxel_size": 1, **changes}
    with pytest.raises(error, match=message):
        F.voxelize(**{k: v.to(device) if torch.is_tensor(v) else v for k, v in given.items()})


def test_layers_check_their_arguments_when_made():
    for layer, options in [
        (spnn.Voxelize, {"voxel_size": -1}),
        (spnn.Voxelize, {"voxel_size": 1, "reduce": "min"}),
        (spnn.Voxelize, {"voxel_size": 1, "max_points": 0}),
        (spnn.Devoxelize, {"voxel_size": 1, "point_range": (0, 1)}),
        (spnn.Devoxelize, {"voxel_size": 1, "mode": "cubic"}),
    ]:
        with pytest.raises(ValueError, match=list(options)[-1]):
            layer(**options)


def reading_matrix(coords, points, batch, size, low, mode):
    """[P, N]: each point's weight on each voxel."""
    position = (points.double() - torch.tensor(low).double()) / size
    offsets = position[:, None] - (coords[:, 1:] + 0.5)
    if mode == "nearest":
        weights = ((offsets >= -0.5) & (offsets < 0.5)).all(2).double()
    else:
        weights = (1 - offsets.abs()).clamp(0).prod(2)
    weights = weights.nan_to_num(0) * (batch[:, None] == coords[:, 0])
    return weights / weights.sum(1, keepdim=True).clamp(1e-300)


def check_devoxelize(device, dtype, mode, stride, low):
    coords = random_coords(70, (4, 4, 4), low=0 if any(low) else -2)
    feats = torch.randn(70, 5).to(device, dtype).requires_grad_()
    x = ts3.SparseTensor(feats, coords.to(device), stride)
    size = torch.tensor([a * float(b) for a, b in zip(SIZE, x.stride)], dtype=torch.float64)
    points = (torch.randn(300, 3) * 2 * size + torch.tensor(low)).float()
    points[3, 0], points[4, 1], points[5, 2] = math.nan, math.inf, 1e30
    batch = torch.randint(2, (300,))
    point_range = (*low, 99, 99, 99) if any(low) else None
    layer = spnn.Devoxelize(SIZE, point_range=point_range, mode=mode)
    out = layer(x, points.to(device), batch.to(device))
    matrix = reading_matrix(coords, points, batch, size, low, mode)
    assert out.dtype == dtype and 10 < matrix.sum() < 297
    assert_matches(out, [feats], lambda feats: matrix @ feats, TOLERANCE[dtype])


@pytest.mark.parametrize("mode", ["trilinear", "nearest"])
@pytest.mark.parametrize("stride", [1, (2, 4, 3), Fraction(1, 2), Fraction(3, 2)], ids=str)
def test_devoxelize_at_every_level(any_device, mode, stride):
    for low in [(0, 0, 0), (-1.5, 2.0, 0.25)]:
        check_devoxelize(any_device, torch.float32, mode, stride, low)


@pytest.mark.parametrize("dtype", FLOATS, ids=short_name)
def test_devoxelize_in_every_dtype(device, dtype):
    check_devoxelize(device, dtype, "trilinear", 1, (0, 0, 0))


def test_values_sit_at_the_voxel_centers(any_device):
    x = on_x_axis([0, -3], [1, 2], any_device, stride=(2, 1, 4))
    grid = {"voxel_size": 0.5, "point_range": (1, 2, 3, 9, 9, 9)}
    centers = F.voxel_centers(x, **grid)
    assert centers.cpu().tolist() == [[1.5, 2.25, 4], [-1.5, 2.25, 4]]
    assert (centers.dtype, centers.device) == (torch.float32, x.device)
    assert F.devoxelize(x, centers, **grid).cpu().tolist() == [[1], [2]]
    assert F.voxel_centers(x.half(), 1).dtype == torch.float32
    assert F.voxel_centers(x.double(), 1).dtype == torch.float64
    with pytest.raises(TypeError, match="dtype"):
        F.voxel_centers(x, 1, dtype=torch.int32)


@pytest.mark.parametrize("point_range", [None, (0, -4_321_000, 0, 10, -4_320_000, 10)])
def test_survey_centers_are_not_rounded_in_silence(any_device, point_range):
    point = torch.tensor([[1.025, -4_320_978.625, 2.075]], dtype=torch.float64).to(any_device)
    grid = {"voxel_size": 0.05, "point_range": point_range}
    x, _ = F.voxelize(point, point.float(), **grid)
    with pytest.raises(ValueError, match=r"4,32.*dtype=torch\.float64"):
        F.voxel_centers(x, **grid)
    assert_near(F.voxel_centers(x, **grid, dtype=torch.float64), point, 1e-14)
    assert F.voxel_centers(x, **grid, dtype=torch.float32).dtype == torch.float32


def test_a_voxel_of_weight_zero_is_not_read(device):
    x = on_x_axis([0, 1], [3, math.nan], device)
    assert F.devoxelize(x, torch.full((1, 3), 0.5, device=device), 1).item() == 3


def test_devoxelize_bad_arguments(device):
    x = on_x_axis([0], device=device, batch_size=2)
    points, batch = torch.zeros(2, 3, device=device), torch.tensor([0, 2], device=device)
    with pytest.raises(ValueError, match="2 samples, so batch must"):
        F.devoxelize(x, points, 1)
    for mode in ("nearest", "trilinear"):
        with pytest.raises(ValueError, match=r"batch\[1\] is 2"):
            F.devoxelize(x, points, 1, batch=batch, mode=mode)
    with pytest.raises(ValueError, match="points is on device"):
        F.devoxelize(x, points.to("meta"), 1)


def test_lookup(any_device):
    coords = random_coords(100, (5, 5, 5), low=-2)
    x = ts3.SparseTensor(torch.ones(100, 1), coords).to(any_device)
    row_of = {tuple(cell): row for row, cell in enumerate(coords.tolist())}
    queries = list(itertools.product(range(-1, 3), *[range(-3, 4)] * 3))
    queries += [(b, i + 2**32, j, k) for b, i, j, k in row_of]
    queries += [(0, 2**31 - 1, -(2**31), 0), (2**31 - 1, 0, 0, 0)]
    rows = F.lookup(x, torch.tensor(queries).to(any_device))
    assert rows.dtype == torch.int64
    assert rows.cpu().tolist() == [row_of.get(query, -1) for query in queries]


def test_the_ends_of_int32_do_not_wrap(device):
    ends = [-(2**31), 2**31 - 1]
    x = on_x_axis(ends, [1, 2], device)
    assert by_x(F.conv3d(x, torch.ones(1, 1, 3, 3, 3, device=device))) == dict(zip(ends, [1, 2]))
    points = torch.tensor([[end + 0.75, 0.5, 0.5] for end in ends], dtype=torch.float64)
    assert F.devoxelize(x, points.to(device), 1).tolist() == [[1], [2]]

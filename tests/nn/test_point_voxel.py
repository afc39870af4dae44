"""spvoxelize and its relatives."""

import itertools
import math

import pytest
import torch
from helpers import FLOATS, TOLERANCE, assert_matches, assert_near, short_name

import torchsparse3d.nn as spnn
import torchsparse3d.nn.functional as F


def check_spvoxelize(device, dtype, points):
    rows = torch.randint(-2, 11, (points,))
    counts = torch.randint(1, 9, (12,))
    counts[3] = 0
    feats = torch.randn(points, 21).to(device, dtype).requires_grad_()
    matrix = (rows == torch.arange(12)[:, None]).double() / counts[:, None]
    matrix[3] = 0
    out = spnn.SpVoxelize()(feats, rows.int().to(device), counts.int().to(device))
    assert out.dtype == dtype
    assert_matches(out, [feats], lambda feats: matrix @ feats, TOLERANCE[dtype])


def check_spdevoxelize(device, dtype, points):
    rows = torch.randint(-3, 12, (points, 8))
    weights = torch.rand(points, 8).to(dtype)
    feats = torch.randn(12, 21).to(device, dtype).requires_grad_()
    matrix = ((rows[:, :, None] == torch.arange(12)) * weights[:, :, None].double()).sum(1)
    out = spnn.SpDevoxelize()(feats, rows.int().to(device), weights.to(device))
    assert out.dtype == dtype
    assert_matches(out, [feats], lambda feats: matrix @ feats, TOLERANCE[dtype])


@pytest.mark.parametrize("check", [check_spvoxelize, check_spdevoxelize])
@pytest.mark.parametrize("points", [50, 3000])
@pytest.mark.parametrize("dtype", FLOATS, ids=short_name)
def test_equals_a_matrix_product(device, dtype, points, check):
    check(device, dtype, points)


@pytest.mark.parametrize("low", FLOATS[:2], ids=short_name)
@pytest.mark.parametrize("given", FLOATS, ids=short_name)
def test_spvoxelize_under_autocast(device, low, given):
    feats = torch.tensor([[1.0], [3], [10]], dtype=given, device=device, requires_grad=True)
    rows = torch.tensor([0, 0, 1], device=device)
    with torch.autocast(device, low):
        out = F.spvoxelize(feats, rows, F.spcount(rows, 2))
    assert out.dtype == (given if given == torch.float64 else low)
    out.sum().backward()
    assert (out.tolist(), feats.grad.tolist()) == ([[2], [10]], [[0.5], [0.5], [1]])


def test_a_sum_is_rounded_once(device):
    feats = torch.full((4, 1), 2.0**15, dtype=torch.float16, device=device)
    rows = torch.zeros(4, dtype=torch.int32, device=device)
    with torch.autocast(device, torch.bfloat16):
        assert F.spvoxelize(feats, rows, rows[:1] + 1).item() == 2**17


def test_a_count_of_zero_passes_nothing_either_way(device):
    feats = torch.tensor([[math.inf]], device=device, requires_grad=True)
    zero = torch.zeros(1, dtype=torch.int32, device=device)
    out = F.spvoxelize(feats, zero, zero)
    out.backward(feats.detach())
    assert (out.item(), feats.grad.item()) == (0, 0)


def test_indices_may_be_reused_before_backward():
    feats = torch.ones(2, 1, requires_grad=True)
    rows, counts = torch.tensor([0, 1]), torch.tensor([1, 2])
    out = F.spvoxelize(feats, rows, counts)
    rows.zero_()
    counts.fill_(7)
    out.sum().backward()
    assert feats.grad.tolist() == [[1], [0.5]]


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64])
def test_spcount(any_device, dtype):
    rows = torch.randint(-3, 20, (500,), dtype=dtype)
    counts = F.spcount(rows.to(any_device), 300)
    assert counts.dtype == torch.int32
    assert counts.cpu().tolist() == [rows.tolist().count(row) for row in range(300)]


def fnv1a(words):
    value = 14695981039346656037
    for word in words:
        value = (value ^ word % 2**32) * 1099511628211 % 2**64
    return value >> 60 ^ value % 2**60


def test_sphash(any_device):
    coords = torch.randint(-(2**30), 2**30, (30, 4), dtype=torch.int32)
    offsets = torch.randint(-2, 3, (5, 3), dtype=torch.int32)
    assert F.sphash(coords.to(any_device)).cpu().tolist() == list(map(fnv1a, coords.tolist()))
    moved = [
        [fnv1a([b, x + i, y + j, z + k]) for b, x, y, z in coords.tolist()]
        for i, j, k in offsets.tolist()
    ]
    assert F.sphash(coords.to(any_device), offsets.to(any_device)).cpu().tolist() == moved


@pytest.mark.parametrize("count", [0, 1, 40])
def test_sphashquery(any_device, count):
    references = torch.randint(-20, 20, (count,)) * 2**55
    queries = torch.randint(-25, 25, (7, 30)) * 2**55
    known = references.tolist()
    expected = [[known.index(q) if q in known else -1 for q in row] for row in queries.tolist()]
    found = F.sphashquery(queries.to(any_device), references.to(any_device))
    assert found.cpu().tolist() == expected


@pytest.mark.parametrize("scale", [1, 4])
def test_calc_ti_weights(any_device, scale):
    coords, rows = torch.randn(40, 4).double() * 9, torch.randint(-1, 3, (40, 8))
    rows[0] = -1
    position = coords[:, 1:] / scale
    corners = position.floor()[:, None] + torch.tensor(list(itertools.product((0, 1), repeat=3)))
    expected = (1 - (position[:, None] - corners).abs()).prod(2) * (rows >= 0)
    expected /= expected.sum(1, keepdim=True) + 1e-8
    for given in (coords, coords[:, 1:]):
        weights = F.calc_ti_weights(given.to(any_device), rows.to(any_device), scale)
        assert_near(weights, expected, 1e-12)


def test_bad_arguments(device):
    feats, rows = torch.ones(3, 2, device=device), torch.tensor([0, 1, 2], device=device)
    for call, error, message in [
        (lambda: F.spvoxelize(feats, rows, rows[1:]), ValueError, "row 2, but there are only 2"),
        (lambda: F.spvoxelize(feats, rows, -rows), ValueError, "counts must not be negative"),
        (lambda: F.spvoxelize(feats, rows[1:], rows), ValueError, r"coords must have shape \[3\]"),
        (lambda: F.spvoxelize(feats, rows.float(), rows), TypeError, "coords must have an integer"),
        (lambda: F.spvoxelize(feats, rows, rows.to("meta")), ValueError, "counts is on device"),
        (lambda: F.spdevoxelize(feats, rows[:, None] + 1, feats[:, :1]), ValueError, "row 3"),
        (lambda: F.spdevoxelize(feats, rows[:, None], feats), ValueError, "weights must have"),
        (lambda: F.spcount(rows, 2), ValueError, "row 2"),
        (lambda: F.spcount(rows, -1), ValueError, "num"),
        (lambda: F.sphash(rows), ValueError, r"coords must have shape \[N, 4\]"),
        (lambda: F.sphashquery([1], rows), TypeError, "queries must be a torch.Tensor"),
        (lambda: F.calc_ti_weights(feats, rows), ValueError, "coords must have shape"),
    ]:
        with pytest.raises(error, match=message):
            call()

"""Operators, and values for each sample."""

import operator
import pickle

import numpy as np
import pytest
import torch
from helpers import assert_matches, by_x, on_x_axis, random_tensor

import torchsparse3d as ts3
import torchsparse3d.nn.functional as F

OPERATORS = [operator.add, operator.sub, operator.mul, operator.truediv]


@pytest.mark.parametrize("operation", OPERATORS)
@pytest.mark.parametrize("number", [2, 0.5, np.float32(3), np.int64(-2)])
def test_a_number_on_either_side(device, operation, number):
    x = random_tensor(20, 3, device)
    assert operation(x, number).feats.equal(operation(x.feats, float(number)))
    assert operation(number, x).feats.equal(operation(float(number), x.feats))
    assert operation(number, x).coords is x.coords


@pytest.mark.parametrize("operation", OPERATORS)
@pytest.mark.parametrize("shape", [(), (3,), (1, 3), (20, 1), (20, 3)])
def test_a_plain_tensor_on_either_side(device, operation, shape):
    x = random_tensor(20, 3, device, torch.float64)
    other = torch.randn(shape, dtype=x.dtype, device=device, requires_grad=True)
    inputs = [x.feats.requires_grad_(), other]
    assert_matches(operation(x, other).feats, inputs, operation, 1e-12)
    assert_matches(operation(other, x).feats, inputs[::-1], operation, 1e-12)


@pytest.mark.parametrize("shape", [(20,), (2, 1), (1, 20, 1)])
def test_a_tensor_that_would_change_the_shape_is_refused(shape):
    with pytest.raises(ValueError, match="does not broadcast"):
        random_tensor(20, 1) * torch.ones(shape)


@pytest.mark.parametrize("other", ["2", None, [1.0], 1j])
def test_other_operands_are_refused(other):
    with pytest.raises(TypeError):
        random_tensor(20, 1) - other


def test_sparse_operands_go_by_coordinate(device):
    a, b = on_x_axis([0, 1], [6, 8], device), on_x_axis([1, 0], [2, 3], device)
    assert [by_x(c) for c in (a - b, a * b, a / b)] == [{0: 3, 1: 6}, {0: 18, 1: 16}, {0: 2, 1: 4}]
    other = on_x_axis([5, 1], [1, 2], device)
    assert by_x(a - other) == {0: 6, 1: 6, 5: -1} and by_x(-a) == {0: -6, 1: -8}
    with pytest.raises(ValueError, match="same voxels"):
        a * other
    with pytest.raises(ValueError, match="strides"):
        a / on_x_axis([0, 1], device=device, stride=2)


def test_one_channel_gates_many(device):
    gate, wide = on_x_axis([1, 0], [2, 3], device), on_x_axis([0, 1], device=device)
    wide = wide.replace_feats(torch.ones(2, 2, device=device))
    assert (wide * gate).feats.tolist() == [[3, 3], [2, 2]]
    assert (gate / wide).feats.tolist() == [[2, 2], [3, 3]]
    with pytest.raises(ValueError, match="channel"):
        wide * ts3.cat([wide, wide])


def test_a_clone_has_its_own_features():
    x = on_x_axis([0, 1])
    x.clone().feats.zero_()
    assert by_x(x) == by_x(x.clone()) == {0: 1, 1: 1}


def test_batch_and_lengths(any_device):
    coords = torch.tensor([[2, 0, 0, 0], [0, 0, 0, 0], [2, 1, 0, 0]])
    x = ts3.SparseTensor(torch.ones(3, 1), coords, batch_size=4).to(any_device)
    assert x.batch.tolist() == [2, 0, 2] and x.lengths.tolist() == [1, 0, 2, 0]
    assert {(t.dtype, t.device) for t in (x.batch, x.lengths)} == {(torch.int64, x.device)}


def test_batch_and_lengths_can_still_be_attributes():
    x = on_x_axis([0, 1])
    x.batch, x.lengths = "mine", None
    assert (x.batch, x.lengths) == ("mine", None)
    assert pickle.loads(pickle.dumps(x)).lengths.tolist() == [2]


def test_broadcast(device):
    x = random_tensor(600, 1, device, batch_size=3)
    values = torch.randn(3, 5, device=device, requires_grad=True)
    assert_matches(F.broadcast(values, x).feats, [values], lambda v: v[x.batch.cpu()], 1e-5)
    with pytest.raises(ValueError, match=r"values must have shape \[3, C\]"):
        F.broadcast(values[:2], x)


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.bool, torch.float16])
@pytest.mark.parametrize("shape", [(400,), (400, 3)])
def test_labels_are_voxelized_by_choice(any_device, dtype, shape):
    points, labels = torch.rand(400, 3) * 4 - 0.5, torch.randint(4, shape).to(dtype)
    if dtype == torch.int64:
        labels += 2**60  # which no float tells apart
    options = {"voxel_size": 1.0, "point_range": (0, 0, 0, 3, 3, 3), "max_points": 6}
    given = (points.to(any_device), labels.to(any_device))
    first, rows = F.voxelize(*given, reduce="first", **options)
    majority = F.voxelize(*given, reduce="majority", **options).voxels
    assert first.dtype == majority.dtype == dtype
    for row, pair in enumerate(zip(first.feats.tolist(), majority.feats.tolist(), strict=True)):
        columns = labels.view(400, -1)[rows.cpu() == row].T.tolist()
        assert pair[0] == [column[0] for column in columns]
        assert pair[1] == [max(sorted(column), key=column.count) for column in columns]


def test_averaging_labels_names_the_remedy():
    with pytest.raises(TypeError, match="'majority'"):
        F.voxelize(torch.zeros(2, 3), torch.tensor([1, 2]), 1.0)

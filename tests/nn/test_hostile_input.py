"""Seeded property tests. Whatever an op is given, it raises a deliberate error or gives what the
CPU gives, and it never hangs. Under the sanitizers these also show that it stays in bounds.

TS3D_FUZZ_ROUNDS=1000 searches further.
"""

import math
import os
import random
import traceback

import pytest
import torch
from helpers import FLOATS, TOLERANCE
from op_cases import CASES, FUNCTIONS, Sizes, assert_agree, map_tensors, run, tensors_in

import torchsparse3d as ts3

ROUNDS = int(os.environ.get("TS3D_FUZZ_ROUNDS", 6))
WILD_FLOATS = [math.nan, math.inf, -math.inf, 0.0, -1.0, 1e-42, 3e9, -3e9, 1e19, 3e38, -3e38, 1e300]
WILD_INTEGERS = [-1, -2, 0, 1000, 2**31 - 1, -(2**31), 2**31, 2**32, 2**63 - 1, -(2**63)]
WILD_OPTIONS = [0, -1, 2**31, 2**70, 1e-300, 1e300, math.nan, math.inf, None, "3", (), (1, 2), 1.5]
pytestmark = [pytest.mark.usefixtures("exact_float32"), pytest.mark.filterwarnings("ignore")]


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def rounds(case):
    for number in range(ROUNDS):
        rng = random.Random(f"{case.name} {number}")
        torch.manual_seed(rng.getrandbits(32))
        yield rng


def attempt(case, arguments, device, dtype):
    """The results, or None if the call is refused. A failure deeper down is let through."""
    try:
        results = run(case, case.prepared(arguments, device, dtype))
    except (ValueError, TypeError) as error:
        assert is_ours(error), f"not a deliberate error: {error!r}"
        return None
    return [result.cpu() for result in results]


def is_ours(error):
    """Whether a `raise` statement of the package made it."""

    frame = traceback.extract_tb(error.__traceback__)[-1]
    return "torchsparse3d" in frame.filename and frame.line.startswith("raise")


def assert_refused_or_alike(case, arguments, device, dtype):
    results = attempt(case, arguments, device, dtype)
    if device == "cpu":
        return
    expected = attempt(case, arguments, "cpu", dtype)
    assert (results is None) == (expected is None)
    for result, wanted in zip(results or [], expected or []):
        assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
        assert result.is_floating_point() or torch.equal(result, wanted)


@each(CASES)
def test_odd_shapes(case, device):
    for rng in rounds(case):
        n, m = rng.choice([2, 3, 31, 33, 65, 129, 257]), rng.choice([1, 2, 7, 17, 33])
        arguments = case.arguments(
            Sizes(n, m, rng.choice([1, 2, 7, 8, 17, 33])), "cpu", torch.float32
        )
        expected = run(case, case.prepared(arguments, "cpu", torch.float64))
        results = run(case, case.prepared(arguments, device, torch.float32))
        assert_agree(results, expected, 5 * case.error * TOLERANCE[torch.float32])


def spoiled(tensor, rng):
    wild = WILD_FLOATS if tensor.is_floating_point() else WILD_INTEGERS
    if tensor.dtype == torch.bool:
        return torch.full_like(tensor, rng.random() < 0.5)
    tensor = tensor.clone() if tensor.is_floating_point() else tensor.long()
    pool = torch.tensor(rng.sample(wild, 2), dtype=tensor.dtype)
    share = rng.choice([1.5 / tensor.numel(), 0.3, 1])
    return torch.where(
        torch.rand(tensor.shape) < share, pool[torch.randint(2, tensor.shape)], tensor
    )


@each(CASES)
def test_wild_values(case, device):
    for rng in rounds(case):
        arguments = case.draw(Sizes(rng.choice([23, 150]), rng.choice([5, 70])))
        names = [name for name, value in arguments.items() if tensors_in(value)]
        for name in rng.sample(names, min(len(names), rng.choice([1, 1, 2]))):
            arguments[name] = map_tensors(lambda t, rng=rng: spoiled(t, rng), arguments[name])
        assert_refused_or_alike(case, arguments, device, rng.choice(FLOATS))


def displaced(x, rng):
    """The same voxels, unbounded and moved to the ends of int32 or far apart."""
    coords = x.coords.long()
    for axis in rng.sample([1, 2, 3], rng.choice([1, 1, 3])):
        column = coords[:, axis]
        top = 2**31 - 1 - int(column.max())
        column += rng.choice([top, -(2**31), top * (column % 2), -(2**19) * (column % 3), -3])
    return ts3.SparseTensor(x.feats, coords, rng.choice([1, 2, 2**30]))


def takes_voxels(case):
    return any(isinstance(value, ts3.SparseTensor) for value in case.draw(Sizes()).values())


@each([case for case in CASES if takes_voxels(case) and case.name != "dense"])
def test_extreme_coordinates(case, device):
    for rng in rounds(case):
        arguments = case.draw(Sizes())
        for name, value in arguments.items():
            if isinstance(value, ts3.SparseTensor):
                arguments[name] = displaced(value, rng)
        assert_refused_or_alike(case, arguments, device, torch.float32)


@each(FUNCTIONS)
def test_wild_options(case, device):
    arguments = case.draw(Sizes())
    options = [name for name, value in arguments.items() if not tensors_in(value)]
    for name in sorted(set(options) - {"paired"}):  # which decides whether there is a gradient
        for value in WILD_OPTIONS:
            assert_refused_or_alike(case, {**arguments, name: value}, device, torch.float32)


@each(FUNCTIONS)
def test_a_tensor_of_another_shape(case, device):
    arguments = case.draw(Sizes())
    for name, value in arguments.items():
        if not isinstance(value, torch.Tensor):
            continue
        shapes = [value[None], value[0]]
        for axis, size in enumerate(value.shape):
            shapes += [value.narrow(axis, 0, size - 1), value.narrow(axis, 0, 0)]
            shapes.append(torch.cat([value, value], axis))
        for other in shapes:
            assert_refused_or_alike(case, {**arguments, name: other}, device, torch.float32)

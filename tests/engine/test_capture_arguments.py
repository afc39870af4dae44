"""Captured modules that take stand-ins' tensors or several arguments, against eager copies."""

import copy
import math
import pickle

import pytest
import torch
from engine_checks import assert_same, layer_by_layer, randomised, tensors_in
from helpers import random_coords
from torch import nn

import torchsparse3d as ts3
import torchsparse3d.nn as spnn
from torchsparse3d.compat import spconv, torchsparse, torchsparse14
from torchsparse3d.engine.capture.call import Call
from torchsparse3d.engine.capture.padded import PaddedInput, capacities_for, measure
from torchsparse3d.geometry.budget import Budget

SHAPE = (13, 12, 11)
gpu = pytest.mark.gpu
pytestmark = pytest.mark.filterwarnings("error:.*ran eagerly")


def random_feats(rows, device, channels=4):
    return torch.randn(rows, channels, dtype=torch.float64).to(device).requires_grad_()


class Spconv(nn.Module):
    """Norms and linear layers in containers and by hand, on recorded and on finished features."""

    def __init__(self):
        super().__init__()
        self.stem = spconv.SparseSequential(
            nn.BatchNorm1d(4), spconv.SubMConv3d(4, 6, 1), nn.GELU(), nn.BatchNorm1d(6)
        )
        self.down = spconv.SparseConv3d(6, 8, 3, 2, 1, indice_key="down")
        self.same = spconv.SparseSequential(spconv.SubMConv3d(8, 8, 3), nn.LayerNorm(8))
        self.pool = spconv.SparseMaxPool3d(2)
        self.up = spconv.SparseInverseConv3d(8, 6, 3, "down")
        self.norms = nn.ModuleList([nn.BatchNorm1d(8), nn.BatchNorm1d(8)])
        self.head = nn.Linear(12, 3)

    def forward(self, x):
        x = self.stem(x)
        y = self.down(x)
        y = self.same(y.replace_feature(self.norms[0](y.features).relu()))
        y = y.replace_feature(self.norms[1](y.features.sin()))
        joined = torch.cat([self.up(y).features, x.features], 1)
        return self.head(joined.tanh()), x, y, self.pool(y).dense()

    @staticmethod
    def arguments(rows, device):
        coords = random_coords(rows, SHAPE).to(device)
        return (spconv.SparseConvTensor(random_feats(rows, device), coords, SHAPE, 2),)


class Torchsparse(nn.Module):
    """Both strided layers have a border rule that depends on the input's extent."""

    library = torchsparse

    def __init__(self):
        super().__init__()
        layers = self.library.nn
        self.down = nn.Sequential(layers.Conv3d(4, 8, 2, 2), layers.BatchNorm(8), layers.ReLU())
        self.deeper = nn.Sequential(layers.Conv3d(8, 8, 3, 2), layers.SiLU(), layers.BatchNorm(8))
        self.up = nn.Sequential(layers.Conv3d(8, 4, 2, 2, transposed=True), layers.Conv3d(4, 4, 1))
        self.pool = layers.GlobalAvgPool()

    def forward(self, x):
        y = self.down(x)
        return self.up(y) + x, self.deeper(y), self.pool(y)

    @classmethod
    def arguments(cls, rows, device):
        coords = random_coords(rows, SHAPE if rows % 2 else (12, 11, 9)).to(device)
        coords = coords if cls.library is torchsparse else coords.roll(-1, 1)
        return (cls.library.SparseTensor(random_feats(rows, device), coords),)


class Torchsparse14(Torchsparse):
    library = torchsparse14


class Conditioned(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.embed = spnn.Conv3d(6, 8), nn.Linear(1, 8)
        self.norm, self.head = nn.BatchNorm1d(8), nn.Linear(8, 2)

    @ts3.optimize
    def forward(self, time, x, scale, guide):
        y = self.conv(ts3.cat([x, guide]))
        y = y + spnn.functional.broadcast(self.embed(time[:, None]), y)
        return self.head(self.norm(y.feats * scale).sin()), y

    @staticmethod
    def arguments(rows, device, scale=0.5):
        coords = random_coords(rows, SHAPE).to(device)
        x = ts3.SparseTensor(random_feats(rows, device), coords, batch_size=2)
        time = torch.rand(2, dtype=torch.float64).to(device).requires_grad_()
        return time, x, scale, x.replace_feats(random_feats(rows, device, 2))


MODELS = [Spconv, Torchsparse, Torchsparse14, Conditioned]


def made(kind, device):
    return randomised(kind().double()).to(device)


def outcome(model, results, inputs):
    results = tensors_in(results)
    loss = sum(result.sin().sum() for result in results)
    grads = torch.autograd.grad(loss, [*inputs, *model.parameters()])
    return dict(enumerate([*results, *grads, *[buffer.clone() for buffer in model.buffers()]]))


def step(model, args):
    results = model(*args)
    inputs = [t for t in tensors_in(args) if isinstance(t, torch.Tensor)]
    return results, outcome(model, results, inputs)


def described(result):
    names = ("indices", "coords", "spatial_shape", "spatial_range", "stride", "batch_size")
    found = [] if isinstance(result, torch.Tensor) else [getattr(result, n, None) for n in names]
    return type(result), [v.tolist() if isinstance(v, torch.Tensor) else v for v in found]


@pytest.mark.parametrize("kind", MODELS)
def test_training_equals_eager_at_every_size(kind, device):
    plain = made(kind, device)
    fast = ts3.capture(copy.deepcopy(plain), [kind.arguments(rows, device) for rows in (701, 600)])
    for rows in (701, 250, 651):
        args = kind.arguments(rows, device)
        ours, actual = step(fast, args)
        with layer_by_layer():
            theirs, expected = step(plain, args)
        assert_same(actual, expected, 1e-7)
        assert list(map(described, ours)) == list(map(described, theirs))


@pytest.mark.parametrize("kind", MODELS)
def test_a_padded_pass_equals_a_plain_one(kind, device):
    """What a graph records. It needs no GPU, so it can be tested where there is none."""
    plain = made(kind, device)
    model, call = copy.deepcopy(plain), Call.of(kind.arguments(500, device))
    eager, budget = measure(plain, call)
    expected = outcome(plain, eager, call.tensors)
    capacities = capacities_for([budget], 1.5)
    padded = PaddedInput(call, capacities[0], [True] * len(call.tensors))
    padded.load(call)
    results = tensors_in(padded.run(model, Budget(capacities[1:])))
    for result in results:
        rows = dict(zip(capacities, budget.sizes)).get(len(result), len(result))
        result.register_hook(lambda grad, rows=rows: poisoned(grad, rows))
    used = [result[: len(expected[i])] for i, result in enumerate(results)]
    actual = outcome(model, used, padded.leaves)
    assert_same(
        {i: actual[i][: len(e)] if e.dim() else actual[i] for i, e in expected.items()}, expected
    )


def poisoned(grad, rows):
    return torch.cat([grad[:rows], torch.full_like(grad[rows:], math.nan)])


def test_a_tuple_of_sparse_tensors_is_a_list_of_examples(device):
    conv = spnn.Conv3d(4, 4).double().to(device)
    examples = tuple(Conditioned.arguments(rows, device)[1] for rows in (100, 300))
    with torch.no_grad():
        assert torch.equal(ts3.capture(conv, examples)(examples[1]).feats, conv(examples[1]).feats)


def test_another_number_is_recorded_again_and_copies_work(device):
    plain = made(Conditioned, device)
    fast = ts3.capture(copy.deepcopy(plain), Conditioned.arguments(300, device))
    for scale in (0.5, 2.0, 0.5):
        args = Conditioned.arguments(200, device, scale)
        assert_same(step(fast, args)[1], step(plain, args)[1], 1e-7)
    assert_same(step(pickle.loads(pickle.dumps(fast)), args)[1], step(plain, args)[1], 1e-7)


def test_arguments_that_no_graph_can_take_are_refused():
    model, (time, x, scale, guide) = Conditioned(), Conditioned.arguments(50, "cpu")
    with pytest.raises(TypeError, match="one argument must be a SparseTensor"):
        ts3.capture(model, (time, scale))
    with pytest.raises(TypeError, match="got list"):
        ts3.capture(model, ([time], x, scale, guide))
    with pytest.raises(ValueError, match="replace_feats"):
        ts3.capture(model, (time, x, scale, Conditioned.arguments(50, "cpu")[3]))
    with pytest.raises(ValueError, match="is on meta"):
        ts3.capture(model, (time.to("meta"), x, scale, guide))
    with pytest.raises(ValueError, match="must agree"):
        ts3.capture(model, [(time, x, scale, guide), (time[:1], x, scale, guide)])


@gpu
def test_other_arguments_run_eagerly():
    plain = made(Conditioned, "cuda")
    fast = ts3.capture(copy.deepcopy(plain), Conditioned.arguments(300, "cuda"))
    time, x, scale, guide = Conditioned.arguments(200, "cuda")
    elsewhere = ts3.SparseTensor(guide.feats, guide.coords, batch_size=2)
    with pytest.warns(UserWarning, match="keyword arguments"):
        fast(time, x, scale, guide=guide), plain(time, x, scale, guide)
    with pytest.warns(UserWarning, match="replace_feats"):
        args = (time, x, scale, elsewhere)
        assert_same(step(fast, args)[1], step(plain, args)[1])


@gpu
@pytest.mark.filterwarnings("ignore:.*duplicate rows")
def test_a_stand_in_keeps_its_rules_for_coordinates():
    plain = made(Torchsparse, "cuda")
    fast = ts3.capture(copy.deepcopy(plain), Torchsparse.arguments(701, "cuda"))
    (x,) = Torchsparse.arguments(301, "cuda")
    x.coords[5] = x.coords[9]
    with pytest.warns(UserWarning, match="duplicates"):
        assert_same(step(fast, (x,))[1], step(plain, (x,))[1])
    x.coords[5, 2] = -1
    with pytest.raises(ValueError, match="negative"):
        fast(x)


@gpu
def test_a_result_on_edited_coordinates_is_refused():
    class Shifted(nn.Module):
        def forward(self, x):
            return spconv.SparseConvTensor(x.features, x.indices // 1, SHAPE, 2)

    with pytest.raises(RuntimeError, match="coordinates of its own"):
        ts3.capture(Shifted(), Spconv.arguments(300, "cuda"))

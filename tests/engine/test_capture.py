"""A captured module against the same module run eagerly."""

import copy
import gc
import pickle

import pytest
import torch
from helpers import assert_near, random_coords, random_tensor
from torch import nn
from torch.nn.utils import prune

import torchsparse3d as ts3
import torchsparse3d.nn as spnn

SHAPE = (24, 20, 16)
gpu = pytest.mark.gpu
pytestmark = pytest.mark.filterwarnings("error:.*ran eagerly")


def sample(rows, device="cuda", dtype=torch.float64):
    return random_tensor(rows, 4, device, dtype, SHAPE, spatial_shape=SHAPE, batch_size=2)


class Mixed(nn.Module):
    """Every layer that can be captured, and results of every kind."""

    def __init__(self):
        super().__init__()
        self.stem = spnn.Sequential(
            spnn.Conv3d(4, 8, bias=True), spnn.GELU(), nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU()
        )
        self.down = spnn.Sequential(
            spnn.ResidualBlock(8, 16, stride=2), spnn.GroupNorm(2, 16), spnn.LayerNorm(16)
        )
        self.up = spnn.Sequential(
            spnn.MaxPool3d(2), spnn.Upsample(), spnn.Conv3d(16, 8, 3, 2, transposed=True)
        )
        self.grow = spnn.Sequential(
            spnn.Conv3d(16, 2, 2, 2, transposed=True, generative=True), spnn.AvgPool3d(3, 1)
        )
        self.head = spnn.Linear(16, 3)

    def forward(self, x):
        fine = self.stem(x)
        coarse = self.down(fine)
        scores = self.head(ts3.cat([self.up(coarse) + fine, fine])).feats
        pooled = spnn.GlobalAvgPool()(coarse) + spnn.GlobalMaxPool()(coarse)
        return {
            "scores": scores,
            "levels": (coarse, self.grow(coarse)),
            "pooled": pooled,
            "bev": spnn.ToBEV()(coarse),
        }


def step(model, x):
    feats = x.feats.detach().requires_grad_()
    leaves = torch.utils._pytree.tree_leaves(out := model(x.replace_feats(feats)))
    model.zero_grad()
    sum(leaf.float().sin().mean() for leaf in leaves).backward()
    grads = [feats.grad, *(p.grad for p in model.parameters())]
    return out, [*leaves, *grads, *(value.clone() for value in model.state_dict().values())]


def assert_same(actual, expected, tolerance=1e-7):
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected):
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


def twins(model, examples, **options):
    before = copy.deepcopy(model.state_dict())
    plain, captured = copy.deepcopy(model), ts3.capture(model, examples, **options)
    assert list(captured.state_dict()) == list(before)
    assert_same(list(captured.state_dict().values()), list(before.values()), 0)
    return plain, captured


def test_training_equals_eager_at_every_size(device):
    plain, captured = twins(
        Mixed().to(device).double(), [sample(900, device), sample(1000, device)]
    )
    history = []
    for rows in (1000, 37, 1100, 2, 600):
        x = sample(rows, device)
        history.append((step(captured, x), step(plain, x)))
        for model in (plain, captured):
            torch.optim.SGD(model.parameters(), 0.01).step()
    for (ours, actual), (theirs, expected) in history:  # results outlive later calls
        assert_same(actual, expected)
        for own, other in zip(ours["levels"], theirs["levels"]):
            assert torch.equal(own.coords, other.coords)
            assert (own.stride, own.spatial_shape) == (other.stride, other.spatial_shape)
    up = spnn.Conv3d(16, 1, 3, 2, transposed=True).to(device).double()
    assert_near(up(ours["levels"][0]).feats, up(theirs["levels"][0]).feats, 1e-7)


@gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_minkunet_in_other_modes(dtype):
    plain, captured = twins(ts3.models.MinkUNet(4, 5).cuda(), sample(4000, dtype=torch.float32))
    tolerance = 0.02 if dtype == torch.float16 else 0.15
    for rows in (3000, 4100):
        x = sample(rows, dtype=torch.float32)
        with torch.autocast("cuda", dtype):
            ours, theirs = step(captured.train(), x)[0], step(plain.train(), x)[0]
            assert_near(ours, theirs, tolerance)
            assert_near(captured.head.weight.grad, plain.head.weight.grad, tolerance)
            plain.load_state_dict(captured.state_dict())
            with torch.inference_mode():
                assert torch.equal(captured.eval()(x), plain.eval()(x))


@gpu
def test_weight_gradients_are_whole_before_they_are_added():
    """They are computed on other streams. With no input gradient, nothing else delays the sum."""

    class Twice(spnn.Sequential):
        def forward(self, x):
            return super().forward(x).feats * super().forward(x).feats.cos()

    plain = Twice(spnn.Conv3d(4, 256, 7), spnn.BatchNorm(256)).cuda().double()
    captured = ts3.capture(copy.deepcopy(plain), [sample(6000)])
    for rows in (6000, 5000, 7000):
        x = sample(rows)
        grads = [torch.autograd.grad(m(x).sum(), [*m.parameters()]) for m in (captured, plain)]
        assert_same(*grads)


@gpu
def test_empty_input():
    _, captured = twins(ts3.models.MinkUNet(4, 5, 0.25).cuda().double(), sample(100))
    out = captured(sample(0))
    out.sum().backward()
    assert out.shape == (0, 5)
    assert not any(parameter.grad.any() for parameter in captured.parameters())


@gpu
@pytest.mark.parametrize("level", ["input", "coarse"])
def test_overflow_reruns_eagerly_and_changes_no_state(level):
    block = random_coords(400, (6, 6, 6)).cuda()
    example = ts3.SparseTensor(sample(400).feats, block, spatial_shape=SHAPE, batch_size=2)
    plain, captured = twins(Mixed().cuda().double(), example)
    x = sample(2000 if level == "input" else 400)
    with pytest.warns(UserWarning, match="more voxels"):
        actual = step(captured, x)[1]
    assert_same(actual, step(plain, x)[1])
    assert_same(step(captured, example)[1], step(plain, example)[1])


@gpu
@pytest.mark.parametrize(("fault", "message"), [(None, "duplicate"), (99, "out of bounds")])
def test_invalid_coordinates_raise(fault, message):
    plain, captured = twins(Mixed().cuda().double(), sample(500))
    x = sample(400)
    coords = x.coords.clone()
    coords[7] = coords[3] if fault is None else coords.new_tensor([0, fault, 0, 0])
    with pytest.raises(ValueError, match=message):
        captured(ts3.SparseTensor(x.feats, coords, spatial_shape=SHAPE, batch_size=2))
    assert_same(step(captured, x)[1], step(plain, x)[1])


class Foreign(nn.Module):
    def __init__(self, op):
        super().__init__()
        self.conv, self.op = spnn.Conv3d(4, 4), op

    def forward(self, x):
        return self.op(self.conv(x).feats)


@gpu
@pytest.mark.parametrize(
    "op",
    [
        nn.BatchNorm1d(4),
        nn.Linear(4, 4),
        lambda f: f - f.mean(0),
        lambda f: f / len(f),
        lambda f: (f - f.mean(0)).argmax(1),
        lambda f: (f - f.mean(0)).masked_fill(torch.arange(4, device="cuda") == 0, -torch.inf),
        lambda f: f.nan_to_num(0).abs().mean(0),
    ],
)
def test_ops_that_read_padding_are_refused(op):
    with pytest.raises(RuntimeError, match="padding rows"):
        ts3.capture(Foreign(op).cuda().double(), sample(1000), headroom=1)


@gpu
def test_a_read_back_is_refused_and_leaves_the_device_usable():
    model = Foreign(lambda f: f * f[0, 0].item()).cuda().double()
    with torch.no_grad(), pytest.raises(RuntimeError, match="waits for the GPU"):
        ts3.capture(model, sample(300))
    assert torch.rand(3, device="cuda").lt(1).all()


@gpu
def test_padding_moves_no_extreme_of_the_coordinates():
    class Shift(nn.Module):
        def forward(self, x):
            return x.coords - x.coords.amin(0)

    x = sample(2)
    assert torch.equal(ts3.capture(Shift(), sample(300))(x), Shift()(x))


@gpu
def test_captured_in_inference_mode_and_then_trained():
    with torch.inference_mode():
        example = sample(300)
    model = spnn.ResidualBlock(4, 4).cuda().double()
    plain = copy.deepcopy(model)
    with torch.inference_mode():
        captured = ts3.capture(model, example)
    assert_same(step(captured, x := sample(200))[1], step(plain, x)[1])


@gpu
def test_a_parameter_from_outside_is_refused():
    outer = torch.ones((), device="cuda", requires_grad=True)
    with pytest.raises(RuntimeError, match="own parameters"):
        ts3.capture(Foreign(lambda f: f * outer).cuda().double(), sample(300))


CHANGES = {
    "bias": lambda m: setattr(m[0], "bias", nn.Parameter(m[0].weight.new_ones(4))),
    "pruning": lambda m: prune.l1_unstructured(m[0], "weight", 0.5),
    "eps": lambda m: setattr(m[1], "eps", 0.5),
    "slope": lambda m: setattr(m[2], "negative_slope", 0.5),
    "layer": lambda m: m[3].append(spnn.GELU()),
    "hook": lambda m: m[0].register_forward_hook(lambda _, x, out: out + x[0]),
}


@gpu
@pytest.mark.parametrize("change", CHANGES)
def test_follows_changes_to_the_module(change):
    layers = (spnn.Conv3d(4, 4), spnn.BatchNorm(4), spnn.LeakyReLU(), spnn.Sequential())
    model = spnn.Sequential(*layers).cuda().double()
    plain, captured = twins(model, sample(300))
    assert_same(step(captured, x := sample(200))[1], step(plain, x)[1])
    for module in (plain, model):
        CHANGES[change](module)
    for _ in range(2):
        assert_same(step(captured, x)[1], step(plain, x)[1])


def test_attributes_and_state_dict_are_the_modules(device):
    norm = spnn.BatchNorm(4).to(device).double()
    captured = ts3.capture(norm, sample(300, device))
    captured.eps = 0.25
    assert norm.eps == 0.25
    assert list(captured.state_dict()) == list(norm.state_dict())
    captured.load_state_dict(norm.state_dict() | {"weight": torch.full((4,), 3.0)})
    assert norm.weight.tolist() == [3.0] * 4


@gpu
def test_two_forwards_before_one_backward():
    plain, captured = twins(spnn.ResidualBlock(4, 8).cuda().double(), sample(500))
    a, b = sample(400), sample(450)
    (plain(a).feats.sin().sum() + plain(b).feats.cos().sum()).backward()
    with pytest.warns(UserWarning, match="awaits its backward"):
        (captured(a).feats.sin().sum() + captured(b).feats.cos().sum()).backward()
    assert_same(*([p.grad for p in model.parameters()] for model in (captured, plain)))


@gpu
def test_follows_replaced_parameters_and_layers():
    model = spnn.Sequential(spnn.Conv3d(4, 4), spnn.ReLU()).cuda().double()
    with torch.no_grad():
        captured, x = ts3.capture(model, sample(300)), sample(200)
        model[0].weight = nn.Parameter(model[0].weight * 3)
        assert torch.equal(captured(x).feats, model(x).feats)
        model[1] = spnn.SiLU()
        assert torch.equal(captured(x).feats, model(x).feats)


@gpu
def test_a_change_of_mode_between_training_calls_counts_each_batch_once():
    plain, captured = twins(spnn.ResidualBlock(4, 8).cuda().double(), sample(500))
    for frozen in (False, True, False, False):
        x = sample(400)
        for model in (plain, captured):
            model.body[0].weight.requires_grad_(not frozen)
        assert_same(step(captured, x)[1], step(plain, x)[1])


@gpu
def test_a_second_backward_pass_accumulates():
    plain, captured = twins(spnn.ResidualBlock(4, 8).cuda().double(), sample(500))
    x = sample(400)
    for model in (plain, captured):
        out = model(x).feats
        out.sin().sum().backward(retain_graph=True)
        out.cos().sum().backward()
    assert_same(*([p.grad for p in model.parameters()] for model in (captured, plain)))


@gpu
def test_dropout_draws_anew():
    captured = ts3.capture(
        spnn.Sequential(spnn.Conv3d(4, 4), spnn.Dropout()).cuda().double(), x := sample(300)
    )
    with torch.no_grad():
        assert not torch.equal(captured(x).feats, captured(x).feats)


def test_copies_are_independent(device):
    x = sample(200, device)
    with torch.no_grad():
        captured = ts3.capture(spnn.ResidualBlock(4, 4).to(device).double().eval(), x)
        expected = captured(x).feats
        for twin in (copy.deepcopy(captured), pickle.loads(pickle.dumps(captured))):
            assert torch.equal(twin(x).feats, expected)
            twin.body[0].weight.zero_()
            assert not torch.equal(twin(x).feats, expected)
        assert torch.equal(captured(x).feats, expected)


def test_bad_arguments():
    model, x = spnn.Conv3d(4, 4), sample(10, "cpu")
    with pytest.raises(ValueError, match="headroom"):
        ts3.capture(model, x, headroom=0.5)
    with pytest.raises(ValueError, match="at least one"):
        ts3.capture(model, [])
    with pytest.raises(TypeError, match=r"examples\[1\] must be a SparseTensor"):
        ts3.capture(model, [x, x.feats])
    with pytest.raises(ValueError, match="must agree"):
        ts3.capture(model, [x, random_tensor(10, 4)])


@gpu
def test_deterministic_mode_is_recorded_again():
    model = spnn.Sequential(spnn.Linear(4, 32), spnn.MaxPool3d(5, 1)).cuda()
    x = sample(12_000, dtype=torch.float32)
    fast, seed = ts3.capture(model, x), torch.randn(12_000, 32, device="cuda")
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        runs = [torch.autograd.grad(fast(x).feats, model[0].weight, seed)[0] for _ in range(8)]
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(torch.equal(run, runs[0]) for run in runs)


@gpu
def test_the_precision_of_products_is_recorded_again():
    model = spnn.Sequential(spnn.Linear(4, 256), spnn.Linear(256, 256)).cuda()
    x = sample(2000, dtype=torch.float32)
    torch.set_float32_matmul_precision("high")
    try:
        fast = ts3.capture(model, x)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_near(fast(x).feats, model(x).feats, 1e-5)


@gpu
def test_dropped_modules_leave_no_memory_behind():
    x, in_use = sample(500, dtype=torch.float32), []
    for _ in range(8):
        step(ts3.capture(Mixed().cuda(), x), x)
        gc.collect()
        in_use.append(torch.cuda.memory_allocated())
    assert max(in_use) - in_use[0] < 2**20, in_use

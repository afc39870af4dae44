"""`optimize` changes no result, whatever the model's own code does."""

import concurrent.futures
import copy
import inspect
import pickle
import random

import pytest
import torch
from awkward_scripts import SCRIPTS, Scripted, scripted
from engine_checks import (
    assert_like_separate_layers,
    assert_same,
    layer_by_layer,
    programs_in,
    randomised,
    step,
)
from helpers import assert_near, random_coords, random_tensor
from interface_styles import NATIVE, STYLES, WIDTH
from torch import nn
from torch.nn import functional as dense
from torch.utils.checkpoint import checkpoint

import torchsparse3d as ts3
import torchsparse3d.nn as spnn
from benchmarks import styles
from torchsparse3d._torch import FALLBACKS_FORCED
from torchsparse3d.compat import spconv


class RandomModel(nn.Module):
    """Random ops on random earlier values of a level, with a visit to a coarser one."""

    def __init__(self, style, seed, depth=0):
        super().__init__()
        pick = random.Random(seed)
        self.style, self.layers, self.plan = style, nn.ModuleList(), []
        kinds = ["conv"] * 4 + ["norm"] * 3 + ["relu", "relu", "add", "add", "cat", "tanh", "twice"]
        for count in range(1, pick.randint(6, 16)):
            kind = "coarse" if depth == 0 and count == 4 else pick.choice(kinds)
            layer = {
                "conv": lambda: style.conv(pick.choice([1, 3, 3]), bias=pick.random() < 0.5),
                "twice": lambda: style.conv(),
                "norm": lambda: nn.BatchNorm1d(WIDTH, affine=pick.random() < 0.8),
                "cat": lambda: nn.Linear(2 * WIDTH, WIDTH),
                "coarse": lambda: nn.Sequential(
                    style.conv(2, 2, key="down"),
                    RandomModel(style, seed + 1000, 1),
                    style.conv(2, 2, up=True, key="down"),
                ),
            }.get(kind, nn.Identity)()
            self.layers.append(layer.requires_grad_(pick.random() < 0.85))
            first = count - 1 if pick.random() < 0.75 else pick.randrange(count)
            self.plan.append((kind, first, pick.randrange(count)))
        self.returned = [] if depth else pick.sample(range(1, count), pick.randint(0, 2))

    def forward(self, x):
        values, feats, put = [x], self.style.feats, self.style.put
        for layer, (kind, first, second) in zip(self.layers, self.plan):
            a, b = values[first], values[second]
            values.append(
                {
                    "twice": lambda f, a, b: f(f(a)),
                    "norm": lambda f, a, b: put(a, f(feats(a))),
                    "relu": lambda f, a, b: put(a, dense.relu(feats(a))),
                    "tanh": lambda f, a, b: put(a, feats(a).tanh()),
                    "add": lambda f, a, b: put(a, feats(a) + feats(b)),
                    "cat": lambda f, a, b: put(a, f(torch.cat([feats(a), feats(b)], 1))),
                }.get(kind, lambda f, a, b: f(a))(layer, a, b)
            )
        return [values[-1], *(values[i] for i in self.returned)] if self.returned else values[-1]


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("style", STYLES, ids=lambda style: style.name)
def test_random_models(device, style, seed):
    model = randomised(RandomModel(style, seed)).to(device, torch.float64)
    assert programs_in(assert_like_separate_layers(model, lambda: style.tensor(device), 1e-8))


@pytest.mark.parametrize("seed", range(10))
def test_second_derivatives_of_random_models(device, seed):
    plain = randomised(RandomModel(STYLES[seed % 2], seed)).to(device, torch.float64)
    results = []
    for model in (ts3.optimize(copy.deepcopy(plain)), plain):
        torch.manual_seed(1)
        x = model.style.tensor(device)
        out = model(x)
        loss = model.style.feats(out[0] if type(out) is list else out).sin().sum()
        leaves = [model.style.feats(x), *(p for p in model.parameters() if p.requires_grad)]
        (slope,) = torch.autograd.grad(loss, leaves[0], create_graph=True)
        grads = torch.autograd.grad(slope.square().sum(), leaves, allow_unused=True)
        grads = [torch.zeros_like(t) if g is None else g for t, g in zip(leaves, grads)]
        results.append(dict(enumerate([slope, *grads, *model.buffers()])))
    assert_same(*results, 1e-8)


@pytest.mark.parametrize("network", [styles.UNet, styles.Backbone, styles.FlatBackbone])
def test_networks_written_for_spconv(device, network, monkeypatch):
    monkeypatch.setattr(styles.UNet, "WIDTHS", (4, 4, 6, 8, 8, 8, 6, 4, 4))
    model = network(spconv).to(device, torch.float64)

    def make():
        coords = random_coords(60, (48, 16, 16)).to(device)
        feats = torch.randn(60, 4, dtype=torch.float64).to(device)
        return spconv.SparseConvTensor(feats, coords, (48, 16, 16), 2)

    fast = ts3.optimize(copy.deepcopy(model))
    for _ in range(2):
        assert_same(step(fast, make), step(model, make), 1e-6)
    whole = 2 if network is styles.FlatBackbone else 1
    assert programs_in(fast) == whole or device == "cuda"  # which starts its GPU early


ACTIVATIONS = [
    *[nn.LeakyReLU(0.2, inplace) for inplace in (False, True)],
    *[nn.ELU(0.7, inplace) for inplace in (False, True)],
    *[nn.SiLU(inplace) for inplace in (False, True)],
    nn.GELU(),
]


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=repr)
def test_an_activation_stays_in_its_program(device, activation):
    style = STYLES[0]
    layers = (style.conv(), spnn.BatchNorm(WIDTH), activation, style.conv(), activation, nn.ReLU())
    model = randomised(spnn.Sequential(*layers).double()).to(device)
    fast = assert_like_separate_layers(model, lambda: style.tensor(device))
    assert ts3.explain(fast).count("Program") == 1 and ts3.explain(fast).count("activation") == 2

    def second_derivative(model):
        torch.manual_seed(2)
        x = style.tensor(device)
        (slope,) = torch.autograd.grad(model(x).feats.sin().sum(), x.feats, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), model[0].weight)[0]

    with layer_by_layer():
        expected = second_derivative(model)
    assert_near(second_derivative(fast), expected, 1e-9)


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.__name__)
def test_awkward_models(device, script):
    assert_like_separate_layers(scripted(script, device), lambda: NATIVE.tensor(device))


@pytest.mark.skipif(FALLBACKS_FORCED, reason="torch's public API tells neither")
class TestAProgramThatEndsInsideARegion:
    def test_of_torch_func(self, device):
        def transforms(m, x):
            plain = x.feats.detach()
            y = m.a(x).feats
            slope = torch.func.grad(lambda t: (t * y).sin().sum())(plain)
            return slope, m.block(x), torch.vmap(torch.sin)(plain)

        assert_like_separate_layers(scripted(transforms, device), lambda: NATIVE.tensor(device))

    def test_of_checkpointing_still_notices_an_edit(self):
        def editing(m, x):
            y = m.a(x)
            z = m.b(y).feats
            checkpoint(torch.sin, x.feats, use_reentrant=False)
            y.feats.mul_(2)
            return z

        with pytest.raises(RuntimeError, match="inplace"):
            ts3.optimize(scripted(editing))(NATIVE.tensor("cpu")).sum().backward()


@pytest.mark.filterwarnings("ignore")
def test_a_traced_dense_head_is_torchs_own():
    head, rows = nn.Sequential(nn.BatchNorm1d(WIDTH), nn.ReLU()).eval(), torch.randn(2, 5, WIDTH)
    expected = head(rows[1])
    assert torch.equal(torch.jit.trace(ts3.optimize(head), rows[0])(rows[1]), expected)


def residual_by_hand(m, x):
    y = m.b(x.replace_feats(m.norm(m.a(x).feats).relu()))
    return m.block(m.down(y + x))


def test_explain_names_the_layers_and_the_ends():
    model = ts3.optimize(scripted(lambda m, x: m.b(x.replace_feats(m.norm(m.a(x).feats).tanh()))))
    assert ts3.explain(model).startswith("No layers ran")
    model(NATIVE.tensor("cpu"))
    assert ts3.explain(model) == (
        "Program 1:\n  convolution a, batch norm norm\n  ended by Tensor.tanh\n\n"
        "Program 2:\n  convolution b\n  ended by the end of the call"
    )


def test_a_kept_result_gets_its_whole_gradient(device):
    plain = scripted(residual_by_hand, device)
    results = []
    for model in (ts3.optimize(copy.deepcopy(plain)), plain):
        torch.manual_seed(1)
        kept = []
        model.a.register_forward_hook(lambda *call, kept=kept: kept.append(call[2].feats))
        model.b.register_forward_hook(lambda *call, kept=kept: kept.append(call[2].feats))
        out = model(NATIVE.tensor(device)).feats
        assert type(kept[0]) is torch.Tensor
        kept[0].retain_grad()
        (direct,) = torch.autograd.grad(out.sin().sum(), kept[1], retain_graph=True)
        out.sum().backward()
        results.append(dict(enumerate([*kept, kept[0].grad, direct])))
    assert_same(*results)


def test_independent_results_go_backward_in_turn(device):
    def interleaved(m, x):
        x = x.detach()
        first, second = m.a(x), m.b(x)
        return m.norm(first.feats), m.block(second).feats

    plain = scripted(interleaved, device)
    fast = ts3.optimize(copy.deepcopy(plain))
    x = NATIVE.tensor(device)
    for model in (plain, fast):
        first, second = model(x)
        first.sin().sum().backward()
        assert model.b.weight.grad is None
        second.sin().sum().backward()
    grads = [
        {n: p.grad for n, p in m.named_parameters() if p.grad is not None} for m in (fast, plain)
    ]
    assert_same(*grads)


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_layers_before_an_exception_have_run(error):
    def failing(m, x):
        m.kept = m.norm(m.a(x).feats)
        raise error

    model = ts3.optimize(scripted(failing))
    with pytest.raises(error):
        model(NATIVE.tensor("cpu"))
    assert model.norm.num_batches_tracked == 1 and type(model.kept) is torch.Tensor
    assert not torch.overrides.has_torch_function((model.kept,))


def test_a_result_of_a_failed_program_raises():
    def keeping(m, x):
        m.__dict__["kept"] = m.a(x).feats

    model, coords = ts3.optimize(scripted(keeping)), torch.zeros(2, 4, dtype=torch.int32)
    with pytest.raises(ValueError, match="duplicate"):
        model(ts3.SparseTensor(torch.ones(2, WIDTH).double(), coords))
    with pytest.raises(RuntimeError, match="duplicate"):
        model.kept.sum()


@pytest.mark.parametrize("style", STYLES, ids=lambda style: style.name)
def test_an_input_can_be_tried_again_after_its_program_failed(device, style, monkeypatch):
    def out_of_memory(*_):
        raise MemoryError

    def make():
        torch.manual_seed(1)
        return style.tensor(device)

    plain = nn.Sequential(style.conv(2, 2), style.conv(), style.conv(2, 2))
    fast, x = ts3.optimize(copy.deepcopy(plain.to(device, torch.float64))), make()
    with monkeypatch.context() as patch, pytest.raises(MemoryError) as failure:
        patch.setattr("torchsparse3d.engine.run._run", out_of_memory)
        fast(x)
    assert_same(step(fast, lambda: x), step(plain, make))
    del failure  # until now its frames have kept the new levels alive


def test_torchs_norm_still_refuses_one_row(device):
    model = ts3.optimize(scripted(lambda m, x: m.norm(m.down(x).feats), device))
    x = ts3.SparseTensor(torch.ones(2, WIDTH).double(), torch.tensor([[0, 0, 0, 0], [0, 1, 0, 0]]))
    with pytest.raises(ValueError, match="more than 1 value"):
        model(x.to(device))


def test_copies_and_pickles_have_their_own_weights():
    model, x = scripted(residual_by_hand).eval(), NATIVE.tensor("cpu")
    keys, signature, expected = list(model.state_dict()), inspect.signature(model.forward), model(x)
    assert ts3.optimize(ts3.optimize(model)) is model and type(model) is Scripted
    assert (list(model.state_dict()), inspect.signature(model.forward)) == (keys, signature)
    others = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    model.a.weight.data.zero_()
    for other in others:
        assert_near(other(x).feats, expected.feats, 1e-12)
        assert programs_in(other) == 1


def test_a_replica_runs_as_itself():
    model = ts3.optimize(scripted(lambda m, x: m))
    replica = model._replicate_for_data_parallel()
    assert replica(None) is replica


def test_threads_share_a_model_and_an_input(device):
    model, x = scripted(residual_by_hand, device).eval(), NATIVE.tensor(device)
    with layer_by_layer():
        expected = model(x).feats
    ts3.optimize(model)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for _ in range(10):
            fresh = ts3.SparseTensor(x.feats, x.coords, batch_size=2)
            for out in pool.map(model, [fresh] * 4):
                assert_near(out.feats, expected, 1e-12)


def test_a_function_mode_of_the_model_reaches_the_layers_of_its_containers(device):
    class TanhAsSine(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, _, args=(), kwargs=None):
            return (torch.sin if func is torch.tanh else func)(*args, **(kwargs or {}))

    class Model(nn.Sequential):
        def forward(self, x):
            with TanhAsSine():
                return self[0](x).feats

    convs = [spnn.Conv3d(4, 4).to(device, torch.float64) for _ in range(2)]
    x = random_tensor(60, 4, device, torch.float64)
    inner = convs[0](x)
    expected = convs[1](inner.replace_feats(inner.feats.sin())).feats
    model = Model(spnn.Sequential(convs[0], nn.Tanh(), convs[1]))
    torch.testing.assert_close(ts3.optimize(model)(x), expected)


def test_inference_mode(device):
    model, x = scripted(residual_by_hand, device).eval(), NATIVE.tensor(device)
    expected = model(x).feats
    with torch.inference_mode():
        out = ts3.optimize(model)(x).feats
    assert out.is_inference()
    assert_near(out, expected, 1e-12)


@pytest.mark.no_sanitizer
@pytest.mark.parametrize("part", ["the model", "a layer"])
def test_compiling(part):
    plain = scripted(residual_by_hand)
    fast = ts3.optimize(copy.deepcopy(plain))
    (fast if part == "the model" else fast.norm).compile(backend="aot_eager")
    for _ in range(3):
        assert_same(*(step(model, lambda: NATIVE.tensor("cpu")) for model in (fast, plain)))


@pytest.mark.gpu
def test_a_model_with_a_stream_of_its_own():
    side = torch.cuda.Stream()

    def two_streams(m, x):
        torch.cuda._sleep(10**8)
        y = m.a(x)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            z = m.b(y).feats.sin()
        torch.cuda.current_stream().wait_stream(side)
        return z + y.feats

    plain, x = scripted(two_streams, "cuda"), NATIVE.tensor("cuda")
    with torch.no_grad():
        plain(x)  # builds the index, which would wait for the GPU
        x = x.replace_feats(x.feats * 2)
        assert_near(ts3.optimize(copy.deepcopy(plain))(x), plain(x), 1e-12)


def test_only_modules_and_methods_are_taken():
    for wrong in (3, nn.Linear):
        with pytest.raises(TypeError, match=r"torch\.nn\.Module"):
            ts3.optimize(wrong)


@pytest.mark.skipif(FALLBACKS_FORCED, reason="no public call counts a tensor's edits")
def test_an_edit_that_no_mode_sees_raises():
    class Swaps(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = spnn.Conv3d(WIDTH, WIDTH).double()

        def forward(self, x, other):
            y = self.conv(x)
            x.feats.set_(other)
            return y

    x = STYLES[0].tensor("cpu").detach()
    with torch.no_grad(), pytest.raises(RuntimeError, match="changed before the layer had run"):
        ts3.optimize(Swaps())(x, torch.zeros_like(x.feats))


def test_norms_are_left_as_they_were_and_their_later_changes_count(device):
    style = STYLES[1]
    model = randomised(RandomModel(style, 3).double()).to(device)
    fast = ts3.optimize(copy.deepcopy(model))
    before = [set(vars(layer)) for layer in fast.modules() if isinstance(layer, nn.BatchNorm1d)]
    changes = [
        lambda norm: None,
        lambda norm: setattr(norm, "momentum", None),
        lambda norm: setattr(norm, "momentum", 0.5),
        lambda norm: setattr(norm, "track_running_stats", False),
        lambda norm: norm.register_forward_hook(lambda _, x, out: 2 * out),
    ]
    for change in changes:
        for each in (model, fast):
            norms = [layer for layer in each.modules() if isinstance(layer, nn.BatchNorm1d)]
            list(map(change, norms))
        with layer_by_layer():
            expected = step(model, lambda: style.tensor(device))
        assert_same(step(fast, lambda: style.tensor(device)), expected)
    assert before and [set(vars(norm)) for norm in norms] == before

"""Containers run as programs, and nobody can tell."""

import copy
import gc
import itertools
import pickle
import weakref

import pytest
import torch
from engine_checks import (
    assert_like_separate_layers,
    assert_same,
    layer_by_layer,
    programs_in,
    randomised,
    step,
)
from helpers import assert_near, random_coords, random_tensor
from torch import nn

import torchsparse3d as ts3
import torchsparse3d.nn as spnn
from torchsparse3d.geometry import KernelMap


def block(inputs, outputs, *window, **options):
    conv = spnn.Conv3d(inputs, outputs, *window, **options)
    return [conv, spnn.BatchNorm(outputs), spnn.ReLU()]


def inputs(channels, device, rows=200, dtype=torch.float64, **options):
    def make():
        x = random_tensor(rows, channels, device, dtype, **options)
        return x.replace_feats(x.feats.requires_grad_())

    return make


NETWORKS = {
    "biases before norms": lambda: spnn.Sequential(
        *block(4, 6, bias=True), *block(6, 5, bias=True)
    ),
    "bias and no norm": lambda: spnn.Sequential(spnn.Conv3d(4, 4, bias=True), spnn.ReLU()),
    "norm and ReLU first": lambda: spnn.Sequential(spnn.BatchNorm(4), nn.ReLU(True), *block(4, 3)),
    "two norms": lambda: spnn.Sequential(*block(4, 4), nn.BatchNorm1d(4, affine=False)),
    "cumulative norm": lambda: spnn.Sequential(spnn.Conv3d(4, 4), spnn.BatchNorm(4, momentum=None)),
    "down and up": lambda: spnn.Sequential(
        *block(4, 6, 3, 2), *block(6, 6, 2, 2), *block(6, 4, 2, 2, transposed=True)
    ),
    "generative": lambda: spnn.Sequential(
        *block(4, 4, 2, 2), *block(4, 2, 2, 2, transposed=True, generative=True), *block(2, 2)
    ),
    "spreading": lambda: spnn.Sequential(*block(4, 2, generative=True), *block(2, 2, 3, 2)),
    "transposed in place": lambda: spnn.Sequential(*block(4, 4), *block(4, 4, transposed=True)),
    "wide window": lambda: spnn.Sequential(
        *block(4, 2), *block(2, 2, 7), *block(2, 2, 4, 4, padding=0)
    ),
    "groups": lambda: spnn.Sequential(*block(4, 8, groups=2), *block(8, 8, groups=8, dilation=2)),
    "residual blocks": lambda: spnn.Sequential(
        spnn.ResidualBlock(4, 4), spnn.ResidualBlock(4, 6, stride=2), spnn.ResidualBlock(6, 3)
    ),
    "other layers between": lambda: spnn.Sequential(
        *block(4, 4), nn.GELU(), *block(4, 4, 2, 2), spnn.MaxPool3d(2), spnn.ResidualBlock(4, 4)
    ),
    "linear layers": lambda: spnn.Sequential(
        *(spnn.Linear(4, 6), spnn.BatchNorm(6), spnn.GELU(), spnn.Linear(6, 6, False)),
        *(spnn.GELU("tanh"), spnn.GELU(), spnn.Linear(6, 3), spnn.ReLU(True)),
    ),
    "pooling": lambda: spnn.Sequential(
        *(spnn.Conv3d(4, 6), spnn.MaxPool3d(2), spnn.BatchNorm(6), spnn.MaxPool3d(3, 1)),
        *(spnn.ReLU(), spnn.MaxPool3d(3, 2), *block(6, 4, 3, 2, transposed=True)),
        *(spnn.MaxPool3d(7, 1), spnn.MaxPool3d(2)),
    ),
    "a layer used twice": lambda: spnn.Sequential(*block(4, 4) * 2),
}


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("name", NETWORKS)
def test_equals_separate_layers(device, name, optimize):
    model = randomised(NETWORKS[name]()).to(device, torch.float64)
    fast = assert_like_separate_layers(model, inputs(4, device), optimize=optimize)
    assert programs_in(fast)


def test_pooling_without_a_gradient_stays_in_its_program(device):
    model = NETWORKS["pooling"]()[:6].to(device, torch.float64)
    with torch.no_grad():
        model(inputs(4, device)())
    assert ts3.explain(model).count("Program") == 1 and ts3.explain(model).count("max pool") == 3


@pytest.mark.parametrize("channels", [3, 8])
@pytest.mark.parametrize("rows", [1, 64, 65, 4097, 9000])
def test_bias_gradient_before_a_frozen_norm(device, rows, channels):
    conv, norm, _ = block(2, channels, bias=True)
    model = randomised(spnn.Sequential(conv, norm)).to(device, torch.float64).eval()
    out = model(random_tensor(rows, 2, device, torch.float64, (32, 32, 8))).feats
    seed = torch.randn_like(out)
    out.backward(seed)
    scale = norm.weight / (norm.running_var + norm.eps).sqrt()
    assert_near(conv.bias.grad, seed.sum(0) * scale, 1e-12)


@pytest.mark.parametrize("frozen", [(0,), (1,), (0, 1), (3,), (3, 4), (0, 1, 3, 4)], ids=str)
def test_frozen_layers_get_no_gradient(device, frozen):
    model = randomised(NETWORKS["biases before norms"]()).to(device, torch.float64)
    for position in frozen:
        model[position].requires_grad_(False)
    assert_like_separate_layers(model, lambda: random_tensor(99, 4, device, torch.float64))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", ["biases before norms", "residual blocks", "a layer used twice"])
def test_a_second_derivative_counts_its_batch_once(device, name, training):
    model = randomised(NETWORKS[name]()).to(device, torch.float64).train(training)

    def penalised(model):
        torch.manual_seed(1)
        x = inputs(4, device)()
        (slope,) = torch.autograd.grad(model(x).feats.sin().sum(), x.feats, create_graph=True)
        grads = torch.autograd.grad(slope.square().sum(), list(model.parameters()))
        return dict(enumerate([slope, *grads, *model.buffers()]))

    with layer_by_layer():
        expected = penalised(copy.deepcopy(model))
    assert_same(penalised(model), expected)


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
@pytest.mark.filterwarnings("ignore:.*backward hook")
def test_global_hooks_see_every_layer(kind, monkeypatch):
    monkeypatch.setattr(nn.modules.module, "_global_is_full_backward_hook", None)
    model, x = spnn.Sequential(*block(4, 4), spnn.ResidualBlock(4, 4)), random_tensor(50, 4)
    model(x)
    seen = []
    register = getattr(nn.modules.module, f"register_module_{kind}_hook")
    with register(lambda layer, *_: seen.append(layer)):
        model(x).feats.sum().backward()
    norms = {layer for layer in model.modules() if type(layer) is nn.BatchNorm1d}
    # A backward hook fires only for a layer that takes and returns plain tensors.
    assert set(seen) >= (norms if "backward" in kind else set(model.modules()))


def test_maps_are_built_once(device, monkeypatch):
    model = spnn.Sequential(*block(4, 4), *block(4, 4), *block(4, 4, 2, 2), *block(4, 4)).to(device)
    x, built = random_tensor(200, 4, device, batch_size=2), []
    keep = KernelMap.keep_table
    monkeypatch.setattr(KernelMap, "keep_table", lambda *a: built.append(a[1]) or keep(*a))
    first = model(x)
    assert len(built) == 3
    first.feats.sum().backward()
    assert len(built) == 4  # the way back from the coarse level
    model(x).feats.sum().backward()
    with layer_by_layer():
        model(x).feats.sum().backward()
    assert len(built) == 4
    model[0](random_tensor(200, 4, device))
    assert len(built) == 5


CHANGES = {
    "epsilon": lambda m: setattr(m[1], "eps", 0.5),
    "one norm's mode": lambda m: m[3].body[1].eval(),
    "a new parameter": lambda m: setattr(m[0], "weight", nn.Parameter(m[0].weight.detach() * 2)),
    "new data": lambda m: setattr(m[0].weight, "data", m[0].weight.data * 2),
    "transposed data": lambda m: setattr(m[0].weight, "data", m[0].weight.data.transpose(0, 1)),
    "a bias": lambda m: setattr(m[0], "bias", nn.Parameter(m[1].bias.detach().clone())),
    "a new buffer": lambda m: setattr(m[1], "running_mean", m[1].running_mean + 1),
    "another layer": lambda m: m[3].body.__setitem__(2, nn.Tanh()),
    "one more layer": lambda m: m[3].body.append(spnn.ReLU()),
    "one layer fewer": lambda m: m.pop(2),
    "a hook": lambda m: m[3].body[0].register_forward_hook(lambda _, x, y: x[0]),
    "a new forward": lambda m: setattr(m[2], "forward", lambda x: x),
    "frozen weights": lambda m: m[0].requires_grad_(False),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_the_first_call_counts(device, name):
    fast = randomised(spnn.Sequential(*block(4, 4), spnn.ResidualBlock(4, 4)))
    plain = copy.deepcopy(fast.to(device, torch.float64))
    for is_changed in (False, False, True):
        if is_changed:
            CHANGES[name](fast), CHANGES[name](plain)
        with layer_by_layer():
            expected = step(plain, inputs(4, device))
        assert_same(step(fast, inputs(4, device)), expected)


def test_a_later_call_is_checked_too():
    model = spnn.Sequential(*block(4, 4))
    model(random_tensor(50, 4))
    with pytest.raises(ValueError, match="x has 3 channels"):
        model(random_tensor(50, 3))
    model[0].double()
    with pytest.raises(TypeError, match=r"weight has dtype torch\.float64"):
        model(random_tensor(50, 4))


@pytest.mark.parametrize("fault", ["duplicate", "out of bounds", "outside batch_size"])
def test_bad_coordinates_change_no_statistics(device, fault):
    model = spnn.Sequential(*block(4, 4, 2, 2)).to(device)
    coords = random_coords(50).to(device)
    coords[7] = {"duplicate": coords[3], "out of bounds": coords.new_tensor([0, 8, 0, 0])}.get(
        fault, coords.new_tensor([2, 0, 0, 0])
    )
    x = ts3.SparseTensor(torch.randn(50, 4, device=device), coords, spatial_shape=8, batch_size=2)
    with pytest.raises(ValueError, match=f"(?=.*{fault}).*rows? [37]"):
        model(x)
    assert model[1].num_batches_tracked == 0


@pytest.mark.parametrize("rows", [0, 1, 30_000])
def test_scattered_voxels_and_tiny_inputs(device, rows):
    """Scattered voxels need more index nodes and more outputs than are guessed at first."""
    model = spnn.Sequential(spnn.Conv3d(2, 2, 3, 2), spnn.Conv3d(2, 2, 3, 2)).to(device).double()

    def make():
        coords = torch.randint(2**19, (rows, 4)) * torch.tensor([0, 1, 1, 1])
        feats = torch.randn(rows, 2, dtype=torch.float64, device=device, requires_grad=True)
        return ts3.SparseTensor(feats, coords.to(device), batch_size=1)

    with layer_by_layer():
        expected = step(model, make)
    assert_same(step(model, make), expected)


def test_a_large_network_is_several_autograd_nodes():
    """Its last layers' gradients arrive before the first layers' are computed, as DDP needs."""
    model = spnn.Sequential(*(spnn.Conv3d(256, 256) for _ in range(9)))  # 7 MB each
    out = model(random_tensor(4, 256)).feats
    node, sizes = out.grad_fn, []
    while node is not None:
        sources = [source for source, _ in node.next_functions]
        sizes.append(sum(hasattr(source, "variable") for source in sources))
        node = next((source for source in sources if not hasattr(source, "variable")), None)
    assert sizes == [1, 4, 4]


def test_a_segment_ends_where_that_saves_no_more():
    """25 MB are reached inside the second block, where a norm's result would then be saved."""
    model = spnn.Sequential(
        spnn.Conv3d(256, 256), *(spnn.ResidualBlock(256, 256) for _ in range(3))
    )
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        model(random_tensor(5, 256))
    assert len({t.data_ptr() for t in saved if t.shape == (5, 256)}) == 2 + 3 * 3


def test_training_on_many_voxels(device):
    """Its levels are all built before its first layer."""
    model = randomised(spnn.Sequential(*block(1, 2, 2, 2), *block(2, 2, 2, 2), *block(2, 1)))
    coords = torch.ones(1, 64, 64, 33).nonzero().to(device)
    feats = torch.randn(len(coords), 1, dtype=torch.float64).to(device).requires_grad_()
    plain = copy.deepcopy(model.to(device, torch.float64))
    with layer_by_layer():
        expected = step(plain, lambda: ts3.SparseTensor(feats, coords))
    assert_same(step(model, lambda: ts3.SparseTensor(feats, coords)), expected)


def test_float32_biases_and_norms_get_their_own_gradients(device):
    """They share an allocation."""
    torch.manual_seed(0)
    layers = [*block(4, 5, bias=True), spnn.Conv3d(5, 3, bias=True), *block(3, 6, bias=True)]
    model = randomised(spnn.Sequential(*layers)).to(device)
    make = inputs(4, device, dtype=torch.float32)
    for training in (True, False):
        exact = copy.deepcopy(model.train(training)).double()
        with layer_by_layer():
            expected = step(exact, lambda: make().to(torch.float64))
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            actual = step(model, make)
        assert_same(actual, {name: t.to(actual[name]) for name, t in expected.items()}, 1e-3)
    for _ in range(2):  # the second pass adds in place
        model.train()(make()).feats.square().sum().backward()
    before = [p.grad.clone() for p in model.parameters()]
    model[1].weight.grad.fill_(7)
    assert sum(not p.grad.equal(old) for p, old in zip(model.parameters(), before)) == 1


def test_an_activation_between_blocks_is_not_saved(device):
    model, x = (
        spnn.Sequential(*block(8, 8), *block(8, 8), *block(8, 8)),
        random_tensor(99, 8, device),
    )
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.shape) or t, lambda t: t
    ):
        model.to(device)(x)
    assert saved.count((99, 8)) == 4  # the input, and each convolution's result


def test_nothing_outlives_its_use(device):
    gc.disable()
    try:
        model, x = ts3.models.MinkUNet(4, 3, 0.125).to(device), random_tensor(99, 4, device)
        for _ in range(2):
            model(x).sum().backward()
        watched = [x.feats, x._voxels.sites, model, *model.parameters()]
        watched = list(map(weakref.ref, watched))
        del model, x
        assert not any(reference() is not None for reference in watched)
    finally:
        gc.enable()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("width", [0.1, 0.5])
def test_autocast_stays_near_float64(dtype, width):
    model = randomised(ts3.models.MinkUNet(4, 5, width)).cuda().eval()
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm1d):
            layer.bias.data.fill_(2)  # few ReLUs are then near their bend
            layer.weight.data.fill_(0.5)
    make = inputs(4, "cuda", 3000, torch.float32, shape=(32, 32, 16))
    with layer_by_layer():
        expected = step(copy.deepcopy(model).double(), inputs(4, "cuda", 3000, shape=(32, 32, 16)))
    for _ in range(2):
        with torch.autocast("cuda", dtype):
            actual = step(model, make)
        assert actual["result 0"].dtype == dtype
        assert_near(actual["result 0"], expected["result 0"], 8 * torch.finfo(dtype).eps)
        grads = [
            [run[name].flatten() for name in run if name[0] == "g"] for run in (actual, expected)
        ]
        assert_near(*map(torch.cat, grads), 40 * torch.finfo(dtype).eps)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_weights_that_are_packed_together(dtype):
    """Runs of each kernel, one longer than a launch takes, and a weight too large to share one."""
    widths = [16, *[32] * 15, 64, 64, 96, 48, 384, 256, 64, 40, 24]
    layers = [spnn.Conv3d(a, b, bias=a < 64) for a, b in itertools.pairwise(widths)]
    layers[18:18] = [spnn.Conv3d(96, 96, 2, 2), spnn.Conv3d(96, 96, 2, 2, transposed=True)]
    model = spnn.Sequential(*layers).to("cuda", dtype)
    for layer in layers:
        layer.weight.data *= 2.5  # keeps the features' scale
    make = inputs(16, "cuda", 500, dtype)
    with torch.no_grad():
        with layer_by_layer():
            expected = step(model, make)
        assert_same(step(model, make), expected, 2 * torch.finfo(dtype).eps)


@pytest.mark.gpu
def test_a_norm_is_not_folded_before_its_statistics_are_updated():
    learning, fixed = nn.BatchNorm1d(32, momentum=1.0), nn.BatchNorm1d(32).eval()
    layers = (spnn.Conv3d(32, 32), learning, spnn.Conv3d(32, 32), fixed)
    plain = spnn.Sequential(*layers).cuda().half()
    fixed.running_mean, fixed.running_var = learning.running_mean, learning.running_var
    fast, make = copy.deepcopy(plain), inputs(32, "cuda", 300, torch.float16)
    with torch.no_grad():
        with layer_by_layer():
            expected = step(plain, make)
        assert_same(step(fast, make), expected, 4e-3)


def test_a_hook_that_an_earlier_layer_adds_is_called():
    calls, handles = [], []

    class Hooking(nn.Module):
        def forward(self, x):
            hook = nn.modules.module.register_module_forward_pre_hook
            handles.append(hook(lambda layer, _: calls.append(type(layer))))
            return x

    try:
        spnn.Sequential(*block(4, 4), Hooking(), spnn.Conv3d(4, 4))(random_tensor(20, 4))
    finally:
        handles[0].remove()
    assert calls == [spnn.Conv3d]


def test_a_container_that_holds_itself_raises():
    model = spnn.Sequential()
    model.append(model)
    with pytest.raises(RecursionError):
        model(random_tensor(20, 4))


def test_an_unknown_batch_size_ends_no_program(device):
    """The second sample has only a voxel that the layer drops."""
    coords = torch.tensor([[0, 0, 0, 0], [0, 1, 1, 1], [1, 4, 4, 4]], device=device)
    x = ts3.SparseTensor(torch.ones(3, 4, device=device), coords, spatial_shape=5)
    model = spnn.Sequential(*block(4, 4), *block(4, 4, 2, 2), *block(4, 4, 2, 2))
    y = model.to(device).eval()(x)
    assert programs_in(model) == 1 and len(y.feats) == 1
    assert pickle.loads(pickle.dumps(y)).batch_size == y.batch_size == 2


def test_a_second_derivative_takes_saved_tensors_of_any_strides():
    model = spnn.Sequential(spnn.Conv3d(4, 4), spnn.BatchNorm(4)).double()
    x = random_tensor(60, 4, dtype=torch.float64)

    def weight_gradient(unpack):
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, unpack):
            loss = model(x).feats.sin().sum()
        return torch.autograd.grad(loss, model[0].weight, create_graph=True)[0]

    strided = weight_gradient(lambda saved: torch.stack([saved, saved], -1)[..., 0])
    torch.testing.assert_close(strided, weight_gradient(lambda saved: saved))

"""Saving, averaging and restoring weights, through the tools that people use for it."""

import copy
import pickle

import pytest
import torch
from helpers import SmallUNet, assert_all_near, assert_near, output_and_gradients, random_tensor
from torch import nn
from torch.func import functional_call
from torch.nn.utils import prune
from torch.optim import swa_utils

import torchsparse3d as ts3
import torchsparse3d.nn as spnn

BUILDERS = {
    "small": SmallUNet,
    "norm": lambda: spnn.BatchNorm(2),
    "minkunet": lambda: ts3.models.MinkUNet(2, 3, 0.125),
    "copied": lambda: copy.deepcopy(SmallUNet()),
    "unpickled": lambda: pickle.loads(pickle.dumps(SmallUNet())),
    "synchronised": lambda: nn.SyncBatchNorm.convert_sync_batchnorm(SmallUNet()),
    "captured": lambda: ts3.capture(SmallUNet(), random_tensor(200, 2)),
    "captured norm": lambda: ts3.capture(spnn.BatchNorm(2), random_tensor(200, 2)),
    "nested capture": lambda: nn.Sequential(ts3.capture(SmallUNet(), random_tensor(200, 2))),
}


@pytest.fixture(params=BUILDERS)
def pair(request):
    """Two models of one kind, which differ in every parameter and buffer."""
    models = [BUILDERS[request.param]().eval() for _ in range(2)]
    for number, model in enumerate(models):
        for tensor in tensors(model):
            tensor.detach().add_(torch.rand(tensor.shape).div(20).add(number / 10).to(tensor))
    return models


def tensors(model):
    return [*model.parameters(), *model.buffers()]


def by_own_name(model):
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def feats(out):
    return getattr(out, "feats", out)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("given", ["keys", "names", "keys then names", "names then keys"])
def test_loading_takes_either_name_and_prefers_the_parameters(pair, given, assign):
    model, other = pair
    model.load_state_dict(either_name(given, model, other), assign=assign)
    assert_all_near(tensors(model), tensors(other), 0)


def either_name(given, model, other):
    """The other model's values, mixed with stale ones of the first under the state-dict keys."""
    stale, names = copy.deepcopy(model.state_dict()), by_own_name(other)
    return {
        "keys": other.state_dict(),
        "names": names,
        "keys then names": stale | names,
        "names then keys": {**names, **stale, **names},
    }[given]


@pytest.mark.parametrize("given", ["keys", "names", "keys then names", "names then keys"])
def test_functional_call_takes_either_name_and_restores_the_model(pair, given):
    (model, other), x = pair, random_tensor(200, 2)
    before = tensors(model)
    with torch.no_grad():  # a norm that needs no gradient joins its convolution, and rounds less
        out = functional_call(model, either_name(given, model, other), x)
        assert torch.equal(feats(out), feats(other(x)))
    assert all(now is then for now, then in zip(tensors(model), before, strict=True))


def test_functional_call_trains_a_state_dict(device):
    model, other, x = SmallUNet().to(device), SmallUNet().to(device), random_tensor(200, 2, device)
    state = {key: value.clone() for key, value in other.state_dict().items()}
    leaves = [
        state[name.replace("norm.", "")].requires_grad_() for name, _ in other.named_parameters()
    ]
    functional_call(model, state, x).feats.sin().sum().backward()
    assert_all_near([leaf.grad for leaf in leaves], output_and_gradients(other, x)[1:], 1e-5)
    assert_all_near(state.values(), other.state_dict().values(), 1e-6)
    assert model.stem[1].num_batches_tracked == 0


def test_every_key_finds_its_tensor(pair):
    model = pair[0]
    for key, tensor in model.state_dict(keep_vars=True).items():
        find = model.get_parameter if isinstance(tensor, nn.Parameter) else model.get_buffer
        assert find(key) is tensor


def test_pruning_the_outer_layer_names_the_inner():
    with pytest.raises(ValueError, match="`norm`"):
        prune.random_unstructured(spnn.BatchNorm(4), "weight", 0.5)


def test_a_captured_module_runs_the_hooks_of_loading():
    model, seen = SmallUNet(), []
    model.register_load_state_dict_post_hook(lambda module, keys: seen.append(module))
    ts3.capture(model, random_tensor(200, 2)).load_state_dict(model.state_dict())
    assert seen == [model]


def torch_average(model):
    average = swa_utils.get_ema_multi_avg_fn(0.75)
    averaged = swa_utils.AveragedModel(model, multi_avg_fn=average, use_buffers=False)
    averaged.update_parameters(model)
    return lambda: averaged.update_parameters(model), lambda: averaged.module.state_dict()


def package_average(model):
    options = {"beta": 0.75, "min_value": 0.75, "update_after_step": 0, "update_every": 1}
    averaged = pytest.importorskip("ema_pytorch").EMA(model, **options)
    averaged.update()
    averaged.update()
    return averaged.update, averaged.ema_model.state_dict


def shadow_average(model):
    """What research code writes: a dict by parameter name, laid over the state dict."""
    shadow = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}

    def update():
        for name, parameter in model.named_parameters():
            shadow[name].lerp_(parameter.detach(), 0.25)

    return update, lambda: model.state_dict() | shadow


@pytest.mark.parametrize("tool", [torch_average, package_average, shadow_average])
def test_moving_averages(pair, tool):
    model, other = pair
    expected = [0.75 * a + 0.25 * b for a, b in zip(model.parameters(), other.parameters())]
    update, averaged = tool(model)
    model.load_state_dict(other.state_dict())
    update()
    other.load_state_dict(averaged())
    assert_all_near(other.parameters(), expected, 1e-6)


def test_accelerate_fills_an_empty_model(device, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model, x = SmallUNet().to(device), random_tensor(200, 2, device)
    model(x)
    torch.save(model.state_dict(), tmp_path / "weights.bin")
    with accelerate.init_empty_weights():
        twin = SmallUNet()
    places = {"": 0 if device == "cuda" else "cpu"}
    twin = accelerate.load_checkpoint_and_dispatch(twin, str(tmp_path / "weights.bin"), places)
    assert list(by_own_name(twin)) == list(by_own_name(model))
    assert_near(twin.eval()(x).feats, model.eval()(x).feats, 0)

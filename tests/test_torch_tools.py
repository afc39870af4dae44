"""Checkpointing, copies, files, optimisers and loaders treat our models like any other."""

import copy
import io
import pickle

import pytest
import torch
from helpers import SmallUNet, assert_all_near, assert_near, output_and_gradients, random_tensor
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import torchsparse3d as ts3
import torchsparse3d.nn as spnn


def without_maps(x):
    return ts3.SparseTensor(x.feats, x.coords)


@pytest.mark.parametrize("low", [None, torch.bfloat16], ids=["float32", "autocast"])
@pytest.mark.parametrize("part", ["whole", "down"])
@pytest.mark.parametrize("maps_built", [False, True])
def test_activation_checkpointing(device, low, part, maps_built):
    model, x = SmallUNet().to(device), random_tensor(200, 2, device)

    def call(x, wrap=lambda layer, x: layer(x)):
        with torch.autocast(device, low, enabled=low is not None):
            if part == "whole":
                return wrap(model, x)
            x = model.stem(x)
            return model.head(ts3.cat([model.up(wrap(model.down, x)), x]))

    def recomputed(x):
        return call(x, lambda layer, x: checkpoint(layer, x, use_reentrant=False))

    expected = output_and_gradients(model, x, call)
    results = output_and_gradients(model, x if maps_built else without_maps(x), recomputed)
    assert_all_near(results, expected, 0)


def test_reentrant_checkpointing_of_the_features(device):
    model, x = SmallUNet().to(device), random_tensor(200, 2, device)
    x.feats.requires_grad_()

    def recomputed(x):
        return checkpoint(lambda f: model(x.replace_feats(f)).feats, x.feats, use_reentrant=True)

    results = output_and_gradients(model, x, recomputed)
    assert_all_near(results, output_and_gradients(model, x), 0)


def test_saved_tensors_can_be_offloaded(device):
    model, x = SmallUNet().to(device), random_tensor(200, 2, device)
    with torch.autograd.graph.save_on_cpu():
        results = output_and_gradients(model, x)
    assert_all_near(results, output_and_gradients(model, x), 0)


def test_a_retained_graph_gives_the_same_gradients_again(device):
    model = SmallUNet().to(device)
    out = model(random_tensor(200, 2, device)).feats
    arguments = (out, list(model.parameters()), torch.randn_like(out))
    first = torch.autograd.grad(*arguments, retain_graph=True)
    assert_all_near(torch.autograd.grad(*arguments), first, 0)


def test_a_gradient_penalty_through_a_network(device):
    model, x = SmallUNet().to(device).double(), random_tensor(60, 2, device, torch.float64)

    def penalty():
        out = model(x).feats.sin().sum()
        return torch.autograd.grad(out, x.feats, create_graph=True)[0].square().sum()

    x.feats.requires_grad_()
    weight = model.stem[0].weight
    direction = torch.randn_like(weight)
    slope = (torch.autograd.grad(penalty(), weight)[0] * direction).sum()
    weight.data += 1e-7 * direction
    above = penalty().detach()
    weight.data -= 2e-7 * direction
    assert_near(slope, (above - penalty()) / 2e-7, 1e-5)


def test_inference_mode_then_training(device):
    model, x = SmallUNet().to(device), random_tensor(200, 2, device)
    expected = output_and_gradients(model, without_maps(x))
    with torch.inference_mode():
        levels = model.eval().down(model.stem(x))
        model.up(levels)
    assert_all_near(output_and_gradients(model.train(), x), expected, 0)


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), saved_and_loaded]
)
def test_a_copy_of_a_used_model_is_equal_and_independent(device, duplicate):
    model, x = SmallUNet().to(device), random_tensor(200, 2, device)
    expected = output_and_gradients(model, x)
    twin = duplicate(model)
    assert list(twin.state_dict()) == list(model.state_dict())
    assert_all_near(twin.state_dict().values(), model.state_dict().values(), 0)
    for tensor in model.state_dict().values():
        tensor.zero_()
    assert_all_near(output_and_gradients(twin, x), expected, 0)


def test_safetensors(device, tmp_path):
    files = pytest.importorskip("safetensors.torch")
    model, twin = (ts3.models.MinkUNet(2, 3, 0.125).to(device) for _ in range(2))
    x = random_tensor(200, 2, device)
    model(x)
    files.save_model(model, tmp_path / "model.safetensors")
    files.load_model(twin, tmp_path / "model.safetensors")
    assert torch.equal(twin.eval()(x), model.eval()(x))


def test_a_model_made_on_the_meta_device_takes_its_weights(device):
    model, x = SmallUNet().to(device), random_tensor(200, 2, device)
    with torch.device("meta"):
        twin = SmallUNet()
    twin.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    assert_all_near(output_and_gradients(twin, x), output_and_gradients(model, x), 0)


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.SGD])
def test_fused_optimisers_leave_no_stale_weights(device, optimizer):
    model, x = SmallUNet().to(device), random_tensor(200, 2, device)
    step = optimizer(model.parameters(), 0.01, fused=True).step
    with torch.autocast(device, torch.bfloat16, cache_enabled=False):
        for _ in range(2):
            output_and_gradients(model.train(), x)
            with torch.no_grad():
                before = model.eval()(x).feats
                step()
                after, fresh = model(x).feats, copy.deepcopy(model)(without_maps(x)).feats
            assert torch.equal(after, fresh) and not torch.equal(after, before)


def test_a_parametrised_weight(device):
    model, x = SmallUNet().to(device), random_tensor(200, 2, device)
    expected = model(x).feats
    layer = parametrizations.weight_norm(model.down[1].body[0])
    assert_near(output_and_gradients(model, x)[0], expected, 2e-3)
    assert all(parameter.grad.any() for parameter in layer.parameters())


def test_a_functional_call_uses_the_given_parameters_and_buffers(device):
    model, other, x = SmallUNet().to(device), SmallUNet().to(device), random_tensor(200, 2, device)
    other(x)  # so that its running statistics differ too
    named = (dict(other.named_parameters()), dict(other.named_buffers()))
    before = model.eval()(x).feats
    assert_near(torch.func.functional_call(model, named, x).feats, other.eval()(x).feats, 2e-3)
    assert torch.equal(model(x).feats, before)


def test_pruned_weights_act_as_zeros(device):
    model = spnn.Sequential(spnn.Conv3d(2, 8), spnn.BatchNorm(8), spnn.ReLU()).to(device)
    zeroed, x = copy.deepcopy(model), random_tensor(200, 2, device)
    for layer, twin in [(model[0], zeroed[0]), (model[1].norm, zeroed[1])]:
        prune.random_unstructured(layer, "weight", 0.5)
        twin.weight.detach().mul_(layer.weight_mask)
    assert_near(output_and_gradients(model, x)[0], zeroed(x).feats, 2e-3)
    assert not model[0].weight_orig.grad[model[0].weight_mask == 0].any()


def test_weight_averaging_finds_the_batch_norms(device):
    model, x = spnn.Sequential(spnn.BatchNorm(2)).to(device), random_tensor(200, 2, device)
    torch.optim.swa_utils.update_bn([x], model)
    assert_near(model[0].running_mean, x.feats.mean(0), 1e-5)


class Scans(torch.utils.data.Dataset):
    """Voxelizes in the worker, with enough points for the kernels to ask for threads."""

    def __len__(self):
        return 4

    def __getitem__(self, number):
        points = torch.rand(20_000, 3, generator=torch.Generator().manual_seed(number)) * 10
        x = spnn.functional.voxelize(points, points[:, :2], 1.0).voxels
        return {"x": x, "number": number}


@pytest.mark.no_sanitizer
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_loader_workers(device, start):
    model = SmallUNet().to(device)
    options = {"batch_size": 2, "collate_fn": ts3.sparse_collate_fn}
    expected = list(DataLoader(Scans(), **options))
    options.update(num_workers=2, multiprocessing_context=start, timeout=120)
    loader = DataLoader(Scans(), pin_memory=device == "cuda", **options)
    for batch, wanted in zip(loader, expected, strict=True):
        assert batch["number"].tolist() == wanted["number"].tolist()
        assert device == "cpu" or batch["x"].feats.is_pinned()
        x = batch["x"].to(device, non_blocking=True)
        assert torch.equal(x.coords.cpu(), wanted["x"].coords)
        assert torch.equal(model(x).feats, model(wanted["x"].to(device)).feats)

"""Tools that watch torch's operators: FLOP counters, selective checkpointing and export."""

import contextlib
import functools

import pytest
import torch
from helpers import (
    SmallUNet,
    assert_all_near,
    dispatch_modes,
    random_coords,
    random_tensor,
    selective_checkpoints,
)
from torch import nn
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torchsparse3d as ts3
import torchsparse3d.nn as spnn
import torchsparse3d.nn.functional as F
from torchsparse3d._torch import FALLBACKS_FORCED
from torchsparse3d.compat import spconv, torchsparse, torchsparse14

pytestmark = pytest.mark.skipif(FALLBACKS_FORCED, reason="no public call tells that a mode is on")


def flops(run):
    with FlopCounterMode(display=False) as counter:
        run()
    return counter.get_total_flops()


def count_pairs(x, kernel, **options):
    ones = x.replace_feats(torch.ones_like(x.feats[:, :1], dtype=torch.float64))
    return int(F.conv3d(ones, ones.feats.new_ones(1, 1, *[kernel] * 3), **options).feats.sum())


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize(
    "kernel, options",
    [
        (3, {}),
        (1, {}),
        (3, {"stride": 2}),
        (2, {"stride": 2, "transposed": True, "generative": True}),
        (6, {"stride": 6, "transposed": True, "generative": True}),
    ],
)
@dispatch_modes
def test_flops_count_the_linked_pairs(device, groups, kernel, options):
    x = random_tensor(300, 4, device)
    conv = spnn.Conv3d(4, 6, kernel, groups=groups, **options).to(device)
    block = spnn.Sequential(conv, spnn.BatchNorm(6), spnn.ReLU()).to(device)
    expected = 2 * count_pairs(x, kernel, **options) * 4 * 6 // groups
    assert flops(lambda: conv(x)) == expected
    assert flops(torch.no_grad()(lambda: block.eval()(x))) == expected
    x.feats.requires_grad_()
    assert flops(lambda: block.train()(x).feats.sum().backward()) == 3 * expected


@dispatch_modes
def test_flops_of_the_stand_ins(device):
    x = random_tensor(300, 4, device)
    expected = 2 * count_pairs(x, 3) * 4 * 6
    for layer, given in [
        (spconv.SubMConv3d(4, 6, 3), spconv.SparseConvTensor(x.feats, x.coords, [8] * 3, 2)),
        (torchsparse.nn.Conv3d(4, 6), torchsparse.SparseTensor(x.feats, x.coords)),
        (torchsparse14.nn.Conv3d(4, 6), torchsparse14.SparseTensor(x.feats, x.coords.roll(-1, 1))),
    ]:
        assert flops(functools.partial(layer.to(device), given)) == expected


def native():
    layers = [SmallUNet(), spnn.GroupNorm(1, 3), spnn.MaxPool3d(2), spnn.Upsample(2)]
    return spnn.Sequential(*layers), ts3.SparseTensor, "feats"


def for_spconv():
    model = spconv.SparseSequential(
        spconv.SubMConv3d(2, 4, 3, bias=False, indice_key="a"),
        nn.BatchNorm1d(4),
        spconv.SparseConv3d(4, 4, 3, 2, 1, indice_key="b"),
        spconv.SparseInverseConv3d(4, 4, 3, "b"),
        spconv.SparseMaxPool3d(2),
    )
    return model, lambda f, c: spconv.SparseConvTensor(f, c, [8] * 3, 2), "features"


def for_torchsparse(version, roll):
    conv = version.nn.Conv3d
    layers = [
        conv(2, 4),
        version.nn.BatchNorm(4),
        conv(4, 4, 3, 2),
        conv(4, 4, 3, 2, transposed=True),
    ]
    layers.append(version.nn.GroupNorm(2, 4))
    return nn.Sequential(*layers), lambda f, c: version.SparseTensor(f, c.roll(roll, 1)), "feats"


@pytest.mark.filterwarnings("ignore:.*duplicate rows")
@pytest.mark.parametrize("saved", ["nothing", "products", "results"])
@pytest.mark.parametrize("made_inside", [False, True])
@pytest.mark.parametrize(
    "build, repeats",
    [
        (native, 0),
        (for_spconv, 0),
        (for_spconv, 5),
        (functools.partial(for_torchsparse, torchsparse, 0), 0),
        (functools.partial(for_torchsparse, torchsparse14, -1), 5),
    ],
)
@selective_checkpoints
def test_selective_checkpointing_on_new_coordinates(device, build, repeats, made_inside, saved):
    model, make, field = build()
    model.to(device)
    coords = random_coords(200).to(device)
    coords = torch.cat([coords, coords[:repeats]])
    feats = torch.randn(len(coords), 2, device=device, requires_grad=True)

    def policy(context, op, *args, **kwargs):
        if saved == "results":  # all that nothing writes on later
            return op._schema.name.startswith("torchsparse3d") or op is torch.ops.aten.roll.default
        return saved == "products" and "conv" in op._schema.name

    def results(call):
        if made_inside:
            out = call(lambda feats: model(make(feats, coords.clone())), feats)
        else:
            out = call(model, make(feats, coords.clone()))
        out = getattr(out, field)
        return [out, *torch.autograd.grad(out.sin().sum(), [feats, *model.parameters()])]

    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, policy)
    selective = functools.partial(checkpoint.checkpoint, use_reentrant=False, context_fn=contexts)
    assert_all_near(results(selective), results(lambda function, x: function(x)), 1e-4)


class ReadsCoords(nn.Module):
    def forward(self, x):
        return F.global_avg_pool(x.replace_feats(x.feats + x.coords[:, 1:3]))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("used_before", [False, True])
@pytest.mark.parametrize("build", [SmallUNet, ReadsCoords])
def test_export_leaves_its_input_unharmed(device, build, used_before, strict):
    model, first = build().to(device).eval(), random_tensor(200, 2, device)
    expected = model(first)
    x = ts3.SparseTensor(first.feats, first.coords)
    if used_before:
        model(x)
    with contextlib.suppress(Exception):  # whether it is refused depends on the version of torch
        torch.export.export(model, (x,), strict=strict)
    out = model(x)
    assert torch.equal(getattr(out, "feats", out), getattr(expected, "feats", expected))
    assert type(x.coords) is torch.Tensor

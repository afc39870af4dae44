"""compat.spconv against dense references, and under the habits of real model code."""

import copy
import gc
import pickle
import warnings
import weakref
from collections import OrderedDict

import pytest
import torch
from helpers import TOLERANCE, assert_near, short_name
from spconv_networks import random_input, random_network, unet
from torch import nn
from torch.nn import functional as dense
from torch.utils.checkpoint import checkpoint

import torchsparse3d as ts3
from benchmarks.compat import second_backbone
from torchsparse3d.compat import _rows
from torchsparse3d.compat import spconv as sp

pytestmark = pytest.mark.usefixtures("exact_float32")


def tensor(rows, channels, shape, device="cpu", dtype=torch.float64, samples=2):
    feats, indices, *layout = random_input(rows, channels, shape, samples)
    return sp.SparseConvTensor(
        feats.to(device, dtype).requires_grad_(), indices.to(device), *layout
    )


def line(positions, values, device="cpu", length=16):
    indices = torch.tensor([[0, x] for x in positions], dtype=torch.int32, device=device)
    feats = torch.tensor(values, dtype=torch.float32, device=device)[:, None].requires_grad_()
    return sp.SparseConvTensor(feats, indices, [length], 1)


def with_taps(layer, taps, device="cpu"):
    layer.weight.data = torch.tensor(taps, dtype=torch.float32).view(1, -1, 1)
    return layer.to(device)


def three_taps(device="cpu"):
    return with_taps(sp.SubMConv1d(1, 1, 3, bias=False, indice_key="same"), [100, 10, 1], device)


def column(x):
    return x.features[:, 0].tolist()


def occupancy(x):
    return x.replace_feature(torch.ones_like(x.features[:, :1])).dense()


def assert_matches(out, volume, present, inputs):
    assert torch.equal(occupancy(out) > 0, present > 0)
    actual, expected = out.dense(), volume * (present > 0)
    assert_near(actual, expected, 1e-12)
    seed = torch.randn_like(expected)
    grads = [torch.autograd.grad(y, inputs, seed, retain_graph=True) for y in (actual, expected)]
    for own, wanted in zip(*grads):
        assert_near(own, wanted, 1e-12, "gradient")


@pytest.mark.parametrize("ndim", [1, 2, 3])
@pytest.mark.parametrize(
    "window", [((3, 3, 3), 2, 1, 1), ((2, 3, 1), (2, 1, 2), 0, 1), ((3, 2, 2), 1, 1, 2)]
)
def test_convolutions_equal_dense_ones(device, ndim, window):
    kernel, stride, padding, dilation = (v[:ndim] if isinstance(v, tuple) else v for v in window)
    conv, transpose = (getattr(dense, f"{name}{ndim}d") for name in ("conv", "conv_transpose"))
    x = tensor(12 * ndim**2, 3, (11, 7, 9)[:ndim], device)
    ones = x.features.new_ones(1, 1, *kernel)
    geometry = {"stride": stride, "padding": padding, "dilation": dilation}

    def make(kind, *args, **kwargs):
        layer = getattr(sp, f"{kind}{ndim}d")(*args, **kwargs).to(device, torch.float64)
        return layer, layer.weight.movedim(-1, 1), [x.features, *layer.parameters()]

    down, weight, inputs = make("SparseConv", 3, 4, kernel, indice_key="k", **geometry)
    y = down(x)
    present = conv(occupancy(x), ones, **geometry)
    assert_matches(y, conv(x.dense(), weight, down.bias, **geometry), present, inputs)

    up, weight, inputs = make("SparseInverseConv", 4, 2, kernel, "k")
    z = up(y)
    assert z.indices is x.indices
    volume = transpose(
        dense.pad(y.dense(), (0, 1) * ndim), weight.transpose(0, 1), up.bias, **geometry
    )
    assert_matches(z, volume[(..., *map(slice, x.spatial_shape))], occupancy(x), inputs)

    grow, weight, inputs = make("SparseConvTranspose", 3, 2, kernel, **geometry)
    out = grow(x)
    shape = sp.ops.get_deconv_output_size(
        x.spatial_shape, grow.kernel_size, grow.stride, grow.padding, grow.dilation, [0] * ndim
    )
    crop = (..., *map(slice, shape))
    volume = transpose(x.dense(), weight.transpose(0, 1), grow.bias, **geometry)
    assert_matches(out, volume[crop], transpose(occupancy(x), ones, **geometry)[crop], inputs)

    same, weight, inputs = make("SubMConv", 3, 2, (3, 1, 5)[:ndim], dilation=dilation)
    volume = conv(x.dense(), weight, same.bias, padding="same", dilation=dilation)
    assert_matches(same(x), volume, occupancy(x), inputs)


@pytest.mark.parametrize("ndim", [1, 2, 3])
@pytest.mark.parametrize("window", [(2, 2, 0), (3, 2, 1), (3, 1, 1)])
def test_pools_equal_dense_ones(device, ndim, window):
    x = tensor(10 * ndim**2, 3, (12, 7, 9)[:ndim], device)
    average = getattr(dense, f"avg_pool{ndim}d")
    present = average(occupancy(x), *window)
    out = getattr(sp, f"SparseAvgPool{ndim}d")(*window)(x)
    assert_matches(out, average(x.dense(), *window) / present.clamp(1e-9), present, [x.features])
    out = getattr(sp, f"SparseMaxPool{ndim}d")(*window)(x)
    volume = getattr(dense, f"max_pool{ndim}d")(x.dense(), *window).relu()
    assert_matches(out, volume, present, [x.features])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=short_name)
@pytest.mark.parametrize("channels", [(4, 16), (32, 24), (40, 33), (64, 128)], ids=str)
def test_every_kernel_reads_the_stored_weight_layout(kernel_device, channels, dtype):
    layer = sp.SubMConv3d(*channels, (3, 1, 5), bias=False).to(kernel_device, dtype)
    x = tensor(150, channels[0], (5, 4, 6), kernel_device, dtype)
    out = layer(x).dense()
    weight = layer.weight.double().movedim(-1, 1)
    expected = dense.conv3d(x.dense().double(), weight, padding="same") * occupancy(x)
    seed, inputs = torch.randn_like(out), [x.features, layer.weight]
    actual = [out, *torch.autograd.grad(out, inputs, seed)]
    for own, wanted in zip(
        actual, [expected, *torch.autograd.grad(expected, inputs, seed.double())]
    ):
        assert_near(own, wanted, TOLERANCE[dtype])


def test_global_pools_count_every_sample(device):
    x = line([3, 1, 1], [-4, -1, -7], device)
    x.batch_size = 2
    assert sp.SparseGlobalMaxPool()(x).tolist() == [[-1], [0]]
    assert sp.SparseGlobalAvgPool()(x).tolist() == [[-4], [0]]


def test_a_layer_of_one_tap_reads_its_weight_as_in_by_out():
    layer = sp.SubMConv1d(2, 2, 1, bias=False)
    layer.weight.data = torch.tensor([[[1.0, 2]], [[3, 4]]])
    x = line([99], [0]).replace_feature(torch.tensor([[1.0, 0]]))  # never indexed
    assert layer(x).features.tolist() == [[1, 2]]


def layer_by_layer(model):
    twin = copy.deepcopy(model)
    for layer in twin.modules():
        layer.register_forward_hook(lambda *_: None)
    return twin


@pytest.mark.parametrize(
    "build",
    [
        lambda: second_backbone(sp, 4, 4),
        lambda: unet(sp, (4, 6, 8)),
        *[lambda n=n: random_network(sp, n, 3, (4, 6), average=True) for n in range(2)],
    ],
)
def test_fusion_changes_nothing(device, build):
    model, x = build().to(device, torch.float64), tensor(60, 4, (25, 12, 12), device)
    results = []
    for one in (model, layer_by_layer(model)):
        out = one(x).features
        grads = torch.autograd.grad(out.sin().sum(), [x.features, *one.parameters()])
        with torch.no_grad():
            results.append([out, torch.cat([g.flatten() for g in grads]), one.eval()(x).features])
        results[-1] += one.buffers()
    for actual, expected in zip(*results):
        assert_near(actual, expected, 1e-9)


def test_a_plain_backbone_is_fused(device, monkeypatch):
    model, x = (
        second_backbone(sp, 4, 4).to(device),
        tensor(60, 4, (41, 8, 8), device, torch.float32),
    )
    for kind in (nn.BatchNorm1d, nn.ReLU):
        monkeypatch.setattr(kind, "forward", None)
    model(x)
    programs = ts3.explain(model).split("Program")[1:]
    assert [program.count("convolution") for program in programs] == [1, 1, 3, 3, 3, 1]


@pytest.mark.parametrize("order", ["nrcnn", "rcrn", "cnrrnc", "cdnr", "ccn"])
def test_layers_in_any_order(order):
    kinds = {
        "c": lambda: sp.SparseConv1d(2, 2, 2, padding=1),
        "n": lambda: nn.BatchNorm1d(2),
        "r": nn.ReLU,
        "d": sp.ToDense,
    }
    model, x = sp.SparseSequential(*(kinds[k]() for k in order)).double(), tensor(9, 2, (20,))
    actual, expected = (one(x) for one in (model, layer_by_layer(model)))
    assert_near(*(y if "d" in order else y.dense() for y in (actual, expected)), 1e-9)


def test_hooks_and_overrides_are_called():
    calls = []

    class Counted(sp.SubMConv1d):
        def forward(self, x):
            calls.append("override")
            return super().forward(x)

    inner = sp.SparseSequential(sp.SubMConv1d(1, 1, 3), nn.BatchNorm1d(1), nn.ReLU())
    for layer in (*inner, inner):
        layer.register_forward_hook(lambda layer, *_: calls.append(type(layer).__name__))
    sp.SparseSequential(inner, Counted(1, 1, 3))(line([0, 1], [1, 2]))
    assert calls == ["SubMConv1d", "BatchNorm1d", "ReLU", "SparseSequential", "override"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast(device, dtype):
    model, x = unet(sp, (8, 16)).to(device).eval(), tensor(90, 8, (6, 6, 6), device, torch.float32)
    expected = model(x).features
    with torch.autocast(device, dtype):
        assert model[1](x)[1].features.dtype == dtype
        out = model(x).features
    assert_near(out, expected, 0.03)
    out.float().sum().backward()
    for parameter in model.parameters():
        assert parameter.grad.dtype == torch.float32 and parameter.grad.is_contiguous()


class StoredNegated(nn.Module):
    def forward(self, weight):
        return -weight

    right_inverse = forward


@torch.no_grad()
def test_inference_follows_every_change_of_a_weight(device):
    conv = sp.SubMConv2d(3, 3, 3, bias=False)
    model = sp.SparseSequential(conv, nn.BatchNorm1d(3)).to(device, torch.float64).eval()
    x = tensor(30, 3, (5, 5), device)

    def prune():
        conv.weight.data = conv.weight.data[:2]
        model.add(nn.BatchNorm1d(2).to(device, torch.float64).eval(), "1")

    for change in (
        lambda: None,
        lambda: conv.weight.data.normal_(),
        lambda: setattr(conv.weight, "data", torch.randn_like(conv.weight)),
        lambda: setattr(conv.weight, "data", conv.weight.data.transpose(1, 2)),
        lambda: setattr(conv, "weight", nn.Parameter(conv.weight.contiguous() * 2)),
        prune,
    ):
        change()
        assert_near(model(x).features, layer_by_layer(model)(x).features, 1e-12)
    memory = weakref.ref(conv.weight.untyped_storage())
    model.float()
    assert memory() is None


@pytest.mark.parametrize("checkpointed", [False, True])
def test_parametrized_weights_and_checkpointing(device, checkpointed):
    model, x = unet(sp, (2, 4)).to(device, torch.float64), tensor(40, 2, (6, 6, 6), device)
    expected = model(x).features
    (wanted,) = torch.autograd.grad(expected.sin().sum(), x.features)
    for layer in filter(sp.modules.is_sparse_conv, list(model.modules())):
        nn.utils.parametrize.register_parametrization(layer, "weight", StoredNegated())
    out = (checkpoint(model, x, use_reentrant=False) if checkpointed else model(x)).features
    assert_near(out, expected, 1e-9)
    assert_near(torch.autograd.grad(out.sin().sum(), x.features)[0], wanted, 1e-9)


def test_the_container():
    conv = three_taps()
    model = sp.SparseSequential(OrderedDict(first=conv), second=nn.Linear(1, 2))
    model.add(sp.ToDense())
    model.add(nn.Flatten(), "flat")
    assert [name for name, _ in model.named_children()] == ["first", "second", "2", "flat"]
    assert len(model) == 4 and model[0] is conv and model[-1] is model.flat
    assert model(line([0], [1])).shape == (1, 32)
    assert sp.modules.is_spconv_module(conv) and not sp.modules.is_spconv_module(model[1])
    assert isinstance(conv, sp.conv.SparseConvolution)


def test_no_rows(device):
    model = random_network(sp, 0, 3, (4,), average=True).to(device)
    model.add(nn.Linear(4, 7).to(device))
    out = model(tensor(0, 4, (9, 9, 9), device, torch.float32))
    assert out.features.shape == (0, 7) and out.indices.shape == (0, 4) and not out.dense().any()
    out.features.sum().backward()
    assert all(not parameter.grad.any() for parameter in model.parameters())


def test_other_devices(any_device):
    model = sp.SparseSequential(
        sp.SparseConv1d(1, 2, 2, 2, indice_key="k"), nn.ReLU(), sp.SparseInverseConv1d(2, 1, 2, "k")
    )
    expected = model(line([5, 0, 1], [1, 2, 3]))
    out = model.to(any_device)(line([5, 0, 1], [1, 2, 3], any_device))
    assert_near(out.features, expected.features, 1e-5)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_an_edit_drops_the_maps(device, mode):
    conv, down = (
        three_taps(device),
        with_taps(sp.SparseConv1d(1, 1, 2, 2, bias=False), [1, 1], device),
    )
    with mode():
        x = conv(line([0, 1], [1, 2], device))
        assert column(x) == [12, 120]
        x.indices[:, 1:] *= 2
        assert column(conv(x)) == [120, 1200]
        coarse = down(x)
        assert column(conv(coarse)) == [240, 2400]
        coarse.indices[0, 1] = 2
        assert column(conv(coarse)) == [12120, 1212]
        coarse.indices = coarse.indices.flip(0)
        assert column(conv(coarse)) == [240, 2400]


def test_an_edit_through_numpy_is_seen():
    x = three_taps()(line([0, 1], [1, 2]))
    x.indices.numpy()[1, 1] = 5
    assert column(three_taps()(x)) == [120, 1200]


def test_indices_are_checked_only_when_indexed(device):
    """Merging two levels passes through states that are not valid."""
    down = with_taps(sp.SparseConv1d(1, 1, 2, 2, bias=False), [1, 1], device)
    fine = line([1, 13], [1, 2], device)
    coarse = down(fine)
    coarse.indices[:, 1:] *= 2
    with pytest.raises(ValueError, match=r"indices row 1, \[0, 12\], is out of bounds.*\[8\]"):
        three_taps(device)(coarse)
    merged = fine.replace_feature(torch.cat([fine.features, coarse.features]))
    with pytest.raises(ValueError, match=r"features must have shape \[2, C\]"):
        merged.dense()
    merged.indices = torch.cat([fine.indices, coarse.indices])
    assert column(three_taps(device)(merged)) == [110, 220, 11, 22]
    coarse.spatial_shape[0] = 13
    assert coarse.dense()[0, 0, 12] == 2 and fine.spatial_shape == [16]


def test_an_inverse_layer_follows_pruned_rows_and_outlives_an_edit():
    down = with_taps(sp.SparseConv1d(1, 1, 2, 2, bias=False, indice_key="k"), [1, 1])
    up = with_taps(sp.SparseInverseConv1d(1, 1, 2, "k", bias=False), [1, 10])
    x = line([4, 1, 0], [4, 2, 1])
    y = down(x)
    x.indices[:, 1] += 3
    y = y.replace_feature(y.features[:1])
    y.indices = y.indices[:1]
    out = up(y)
    assert column(out) == [0, 30, 3] and out.indices[:, 1].tolist() == [4, 1, 0]
    record = y.find_indice_pair("k")
    assert (record.spatial_shape, record.out_spatial_shape, record.ksize) == ([16], [8], [2])


def test_maps_are_shared_by_indices_and_freed_with_the_tensors():
    model, x = unet(sp, (2, 2)), tensor(30, 2, (6, 6, 6), dtype=torch.float32)
    indices = x.indices
    gc.disable()
    try:
        out = model(x)
        twin = sp.SparseConvTensor(out.features, out.indices, out.spatial_shape, out.batch_size)
        assert twin._rows() is x._rows()
        sites = weakref.ref(x._rows().voxels.sites)
        del x, out, twin
        assert sites() is None and indices is not None
    finally:
        gc.enable()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@torch.no_grad()
def test_copies(clone):
    down, up = sp.SparseConv2d(2, 2, 3, 2, indice_key="k"), sp.SparseInverseConv2d(2, 2, 3, "k")
    y = down(tensor(20, 2, (7, 7), dtype=torch.float32))
    expected, twin = up(y), clone(y)
    y.indices.zero_()
    out = clone(up)(twin)
    assert torch.equal(out.features, expected.features) and torch.equal(
        out.indices, expected.indices
    )


def test_a_layer_can_be_reshaped_after_use():
    conv, x = three_taps(), line([0, 2], [1, 2])
    assert column(conv(x)) == [10, 20]
    conv.dilation = [2]
    assert column(conv(x)) == [12, 120]


@pytest.fixture
def first_duplicate(monkeypatch):
    monkeypatch.setattr(_rows.Duplicates, "warned", False)


@pytest.mark.usefixtures("first_duplicate")
def test_duplicates_warn_once_and_keep_every_row(device):
    x = line([1, 0, 1, 2], [1, 2, 3, 4], device)
    with pytest.warns(UserWarning, match=r"1 duplicate rows: rows 0 and 2 are both \[0, 1\]"):
        out = three_taps(device)(x)
    assert column(out) == [214, 21, 234, 140] and out.indices is x.indices
    assert torch.autograd.grad(out.features.sum(), x.features)[0][:, 0].tolist() == [
        111,
        210,
        10,
        12,
    ]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        x = line([1, 0, 1, 2], [1, 2, 3, 4], device)
        y = with_taps(sp.SparseConv1d(1, 1, 2, 2, bias=False, indice_key="k"), [1, 10], device)(x)
    up = with_taps(sp.SparseInverseConv1d(1, 1, 2, "k", bias=False), [1, 2], device)
    assert column(y) == [12, 4] and column(up(y)) == [24, 12, 24, 4]
    assert x.dense()[0, 0, :3].tolist() == [2, 1, 4]
    assert column(sp.SparseAvgPool1d(2)(x)) == [1.5, 4]
    assert column(sp.functional.sparse_add(x, x)) == [4, 8, 8]


@pytest.mark.filterwarnings("ignore:indices has")
def test_gradients_with_duplicates(device):
    model, x = unet(sp, (2, 2)).to(device, torch.float64), tensor(12, 2, (3, 3, 3), device)
    x.indices[7:] = x.indices[:5].clone()
    weight = model[0].rest.conv.weight

    def run(feats, weight):
        twin = x.replace_feature(feats)
        return torch.func.functional_call(model, {"0.rest.conv.weight": weight}, twin).features

    assert torch.autograd.gradcheck(run, (x.features, weight), fast_mode=True)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([[0, 3], [0, -1]], r"row 1, \[0, -1\], is out of bounds"),
        ([[0, 16], [0, 16]], "row 0.*out of bounds"),
        ([[0, 3], [1, 3]], "outside the batch size 1"),
        ([[-1, 3], [0, 3]], "negative batch index"),
    ],
)
def test_stray_indices_raise(device, rows, message):
    x = line([0, 1], [1, 2], device)
    x.indices = torch.tensor(rows, dtype=torch.int32, device=device)
    with pytest.raises(ValueError, match=message):
        three_taps(device)(x)


def keyed(*layers):
    return lambda x: sp.SparseSequential(*layers)(x)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: sp.SubMConv4d(1, 1, 3), NotImplementedError, "SubMConv4d"),
        (lambda x: sp.SparseMaxPool4d(3), NotImplementedError, "SparseMaxPool4d"),
        (lambda x: sp.SubMConv1d(2, 2, 3, groups=2), NotImplementedError, "groups=2"),
        (lambda x: sp.SparseConvolution(1, 1, 1, act_type=1), NotImplementedError, "act_type"),
        (lambda x: sp.ops.get_indice_pairs(x), NotImplementedError, "ops.get_indice_pairs"),
        (lambda x: sp.functional.indice_conv(x), NotImplementedError, "indice_conv"),
        (lambda x: three_taps()(x).indice_dict["same"].masks, NotImplementedError, "pair_fwd"),
        (lambda x: setattr(x, "features", x.features), ValueError, "replace_feature"),
        (lambda x: three_taps()(x.features), TypeError, "must be a compat.spconv.SparseConv"),
        (lambda x: sp.SparseConvTensor(x.features, x.indices, [4, 4], 1), ValueError, r"\[N, 3\]"),
        (lambda x: sp.SparseConvTensor(x.features, x.indices / 1, [4], 1), TypeError, "integer"),
        (lambda x: sp.SparseConv2d(1, 1, (3, 3, 3)), ValueError, "kernel_size must be one number"),
        (lambda x: sp.SparseConv1d(1, 1, 1, padding=1), ValueError, "needs padding 0"),
        (keyed(sp.SubMConv1d(1, 1, 2)), ValueError, "odd kernel sizes"),
        (keyed(sp.SubMConv2d(1, 1, 3)), ValueError, "takes 2 axes"),
        (keyed(sp.SubMConv1d(2, 1, 3)), ValueError, "x has 1 channels"),
        (keyed(sp.SubMConv1d(2, 1, 1)), ValueError, r"\[N, 2\]"),
        (keyed(sp.SparseConv1d(1, 1, 17)), ValueError, "extent 16 with kernel size 17"),
        (keyed(three_taps(), sp.SubMConv1d(1, 1, 5, indice_key="same")), ValueError, "must agree"),
        (keyed(three_taps(), sp.SparseMaxPool1d(2, indice_key="same")), ValueError, "in use"),
        (keyed(three_taps(), sp.SparseInverseConv1d(1, 1, 3, "same")), ValueError, "an earlier"),
        (
            keyed(sp.SparseMaxPool1d(2, indice_key="k"), sp.SparseInverseConv1d(1, 1, 3, "k")),
            ValueError,
            r"needs kernel size \[2\]",
        ),
        (lambda x: sp.functional.sparse_add(x, line([0], [1], length=4)), ValueError, "must agree"),
        (lambda x: sp.AddTable()([x, line([0], [1])]), ValueError, "AddTable needs"),
    ],
)
def test_errors_name_their_cause(call, error, message):
    with pytest.raises(error, match=message):
        call(line([0, 1], [1, 2]))


def test_point_to_voxel(device):
    nan = float("nan")
    points = [[1.5, 0.5, 0, 1], [0.5, 1, 0, 2], [1.2, 0, 0, 3], [1.9, 0, 0, 4], [nan, 0, 0, 5]]
    points = torch.tensor([*points, [2, 0, 0, 6], [0, 0, 0, 7]], device=device)
    voxeliser = sp.utils.PointToVoxel([1, 1, 1], [0, 0, 0, 2, 2, 1], 4, 2, 2, device)
    voxels, indices, counts, ids = voxeliser.generate_voxel_with_id(points)
    assert voxels[..., 3].tolist() == [[1, 3], [2, 0]] and counts.tolist() == [2, 1]
    assert indices.tolist() == [[0, 0, 1], [0, 1, 0]] and ids.tolist() == [0, 1, 0, 0, -1, -1, -1]
    assert voxeliser(points, empty_mean=True)[0][..., 3].tolist() == [[1, 3], [2, 2]]
    spread = sp.utils.gather_features_by_pc_voxel_id(counts, ids, 9)
    assert spread.tolist() == [2, 1, 2, 2, 9, 9, 9]
    for none in (points[:0], points[4:6]):
        assert [part.shape for part in voxeliser(none)] == [(0, 2, 4), (0, 3), (0,)]
    with pytest.raises(ValueError, match=r"pc must have shape \[N, 4\]"):
        voxeliser(points[:, :3])


def test_point_to_voxel_divides_in_float32(device):
    y = (torch.arange(1600, dtype=torch.float64) * 0.05 - 40).float()
    expected = ((y.numpy() + 40) / torch.tensor([0.05]).numpy()).astype(int)
    assert (expected != ((y.double() + 40) / 0.05).long().numpy()).any()
    _, indices, _, ids = sp.PointToVoxel(
        [0.05], [-40, 40], 1, 1600, 1, device
    ).generate_voxel_with_id(y[:, None].to(device))
    assert indices[ids, 0].tolist() == expected.tolist()


def test_a_dense_identity_gives_a_tensor_of_its_own():
    x = line([1, 2], [3, 4])
    out = sp.SparseSequential(nn.Identity())(x)
    out.spatial_shape = [8]
    assert x.spatial_shape == [16] and torch.equal(out.features, x.features)

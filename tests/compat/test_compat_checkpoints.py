"""A converted state dict gives native layers the results of the peer's layers."""

import pytest
import torch
from helpers import assert_near, random_coords
from torch import nn

import torchsparse3d as ts3
import torchsparse3d.nn as spnn
from torchsparse3d.compat import convert_state_dict, spconv, torchsparse, torchsparse14

SHAPE = (9, 8, 7)


def spconv_model():
    return spconv.SparseSequential(
        spconv.SubMConv3d(4, 4, (3, 1, 5)),
        nn.BatchNorm1d(4),
        spconv.SubMConv3d(4, 6, 1),
        spconv.SparseConv3d(6, 4, (3, 2, 1), (2, 2, 1), (1, 0, 0), indice_key="k"),
        spconv.SparseInverseConv3d(4, 6, (3, 2, 1), "k"),
        spconv.SparseConv3d(6, 4, 1, 2, record_voxel_count=True),
        spconv.SparseConvTranspose3d(4, 5, (2, 3, 2), 2),
    ).double()


def native_model(step):
    def conv(inputs, outputs, kernel, stride=(1, 1, 1), padding=None, **options):
        window = {"stride": stride[::step], "padding": padding and padding[::step]}
        return spnn.Conv3d(inputs, outputs, kernel[::step], bias=True, **window, **options)

    return spnn.Sequential(
        conv(4, 4, (3, 1, 5)),
        spnn.BatchNorm(4),
        conv(4, 6, (1, 1, 1)),
        conv(6, 4, (3, 2, 1), (2, 2, 1)),
        conv(4, 6, (3, 2, 1), (2, 2, 1), transposed=True),
        conv(6, 4, (1, 1, 1), (2, 2, 2)),
        conv(4, 5, (2, 3, 2), (2, 2, 2), (0, 0, 0), transposed=True, generative=True),
    ).double()


def saved_by(source, model):
    """The state dict as an older spconv would hold it."""
    state = model.state_dict()
    order = {"spconv1": (1, 2, 3, 4, 0), "spconv2.1": (1, 2, 3, 0, 4)}.get(source)
    for name, layer in model.named_children():
        keeps_layout = order is None or (source == "spconv2.1" and name == "3")
        if spconv.modules.is_sparse_conv(layer) and not keeps_layout:
            moved = layer.weight.detach().permute(order)
            same_memory = layer.weight.detach().reshape(moved.shape)
            state[f"{name}.weight"] = same_memory if layer.conv1x1 else moved.contiguous()
    return state


@pytest.mark.parametrize("reverse_axes", [False, True])
@pytest.mark.parametrize("source", ["spconv", "spconv2.1", "spconv1"])
def test_spconv_to_native(source, reverse_axes):
    step, columns = (-1, [0, 3, 2, 1]) if reverse_axes else (1, [0, 1, 2, 3])
    peer, native = spconv_model(), native_model(step)
    feats, coords = torch.randn(200, 4).double(), random_coords(200, SHAPE)
    state = saved_by(source, peer)
    keys = list(state)
    native.load_state_dict(convert_state_dict(state, native, source, reverse_axes=reverse_axes))
    assert list(state) == keys
    out = native(ts3.SparseTensor(feats, coords[:, columns], spatial_shape=SHAPE[::step])).dense()
    expected = peer(spconv.SparseConvTensor(feats, coords, SHAPE, 2)).dense()
    assert_near(out.transpose(2, 4) if reverse_axes else out, expected, 1e-12)


@pytest.mark.parametrize("source", ["spconv2.1", "spconv1"])
def test_older_layouts_to_the_stand_in(source):
    peer, model = spconv_model(), spconv_model()
    with pytest.raises(RuntimeError, match="convert_state_dict"):
        model.load_state_dict(saved_by(source, peer))
    model.load_state_dict(convert_state_dict(saved_by(source, peer), model, source))
    torch.testing.assert_close(model.state_dict(), peer.state_dict(), rtol=0, atol=0)


def test_a_framework_can_replace_the_loader(monkeypatch):
    def load(layer, state, prefix, *args):
        layer.weight.data = state[prefix + "weight"].movedim(-1, 0)

    monkeypatch.setattr(spconv.SparseModule, "_load_from_state_dict", load, raising=False)
    layer, stored = spconv.SubMConv3d(2, 4, 3), torch.randn(3, 3, 3, 2, 4)
    layer.load_state_dict({"weight": stored})
    assert torch.equal(layer.weight[1], stored[..., 1])


@pytest.mark.parametrize(
    ("source", "key", "stored"),
    [
        ("spconv", "weight", torch.tensor([1.0, 3, 2, 4]).view(2, 1, 1, 1, 2)),
        ("spconv1", "weight", torch.tensor([1.0, 3, 2, 4]).view(1, 1, 1, 2, 2)),
        ("torchsparse", "kernel", torch.tensor([[1.0, 3], [2, 4]])),
    ],
)
def test_one_tap(source, key, stored):
    converted = convert_state_dict({key: stored}, spnn.Conv3d(2, 2, 1), source)
    assert converted["weight"].flatten(1).tolist() == [[1, 2], [3, 4]]


def test_two_axes_to_native():
    peer, native = spconv.SubMConv2d(2, 4, (3, 5)), spnn.Conv3d(2, 4, (3, 5, 1), bias=True)
    native.load_state_dict(convert_state_dict(peer.state_dict(), native, "spconv"))
    feats, coords = torch.randn(30, 2), random_coords(30, (5, 6, 1))
    expected = peer(spconv.SparseConvTensor(feats, coords[:, :3], (5, 6), 2)).features
    assert_near(native(ts3.SparseTensor(feats, coords)).feats, expected, 1e-5)


@pytest.mark.parametrize("reverse_axes", [False, True])
def test_torchsparse_to_native(reverse_axes):
    step, columns = (-1, [0, 3, 2, 1]) if reverse_axes else (1, [0, 1, 2, 3])

    def build(package, step):
        return [
            package.Conv3d(3, 4, (3, 1, 5)[::step], bias=True),
            package.BatchNorm(4),
            package.Conv3d(4, 5, 2, 2),
            package.Conv3d(5, 4, (2, 3, 4)[::step]),
            package.Conv3d(4, 3, 2, 2, transposed=True),
            package.Conv3d(3, 2, 1),
        ]

    peer, native = nn.Sequential(*build(torchsparse14.nn, 1)), spnn.Sequential(*build(spnn, step))
    state = convert_state_dict(peer.state_dict(), native, "torchsparse", reverse_axes=reverse_axes)
    native.load_state_dict(state)
    feats, coords = torch.randn(200, 3), random_coords(200, SHAPE)
    expected = peer(torchsparse14.SparseTensor(feats, coords.roll(-1, 1))).F
    assert_near(native(ts3.SparseTensor(feats, coords[:, columns])).feats, expected, 1e-5)


def test_generative_kernels_are_flipped():
    options = {"transposed": True, "generative": True}
    peer, native = (package.Conv3d(2, 3, 3, 2, **options) for package in (torchsparse.nn, spnn))
    native.load_state_dict(convert_state_dict(peer.state_dict(), native, "torchsparse"))
    feats, coords = torch.randn(20, 2), random_coords(20, low=1)
    expected = peer(torchsparse.SparseTensor(feats, coords, 2)).F
    assert_near(native(ts3.SparseTensor(feats, coords, 2)).feats, expected, 1e-5)


def test_errors_name_the_entry():
    state, native = spconv_model().state_dict(), native_model(1)
    with pytest.raises(ValueError, match=r"0\.weight has shape \[4, 3, 1, 5, 4\], but spconv1"):
        convert_state_dict(state, native, "spconv1")
    with pytest.raises(ValueError, match=r"no '0\.kernel'"):
        convert_state_dict(state, native, "torchsparse")
    with pytest.raises(ValueError, match="source must be one of"):
        convert_state_dict(state, native, "minkowski")

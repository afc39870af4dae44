"""spconv 1's layers, against torch's dense ones."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from torchsparse3d.compat import spconv1 as sp


@pytest.fixture
def x(device):
    indices = (torch.rand(2, 5, 6, 7, device=device) < 0.3).nonzero().int()
    feats = torch.randn(len(indices), 3, device=device, dtype=torch.float64, requires_grad=True)
    return sp.SparseConvTensor(feats, indices, [5, 6, 7], 2)


def at(volume, x):
    return volume.movedim(1, -1)[x.indices.long().unbind(1)]


def assert_same(out, volume, *leaves):
    results = (out.features, at(volume, out))
    assert_close(
        *[(y, torch.autograd.grad(y.sin().sum(), leaves, retain_graph=True)) for y in results]
    )


def test_down_and_back_up(x):
    down = sp.SparseConv3d(3, 4, (3, 2, 3), 2, 1, indice_key="down").to(x.features)
    up = sp.SparseInverseConv3d(4, 2, (3, 2, 3), "down").to(x.features)
    spread = sp.SparseConvTranspose3d(4, 2, 2, 2).to(x.features)
    assert down.weight.shape == (3, 2, 3, 3, 4)
    for _ in range(2):
        y = down(x)
        weight = down.weight.permute(4, 3, 0, 1, 2)
        assert_same(y, torch.conv3d(x.dense(), weight, down.bias, 2, 1), x.features, down.weight)
    for layer, padding in ((up, 1), (spread, 0)):
        weight = layer.weight.permute(3, 4, 0, 1, 2)
        volume = torch.conv_transpose3d(y.dense(), weight, layer.bias, 2, padding)
        assert_same(layer(y), volume, x.features, layer.weight)
    assert torch.equal(up(y).indices, x.indices)


def test_a_shared_key_takes_the_first_layers_neighbours(x):
    first, sibling, larger, smaller = (
        sp.SubMConv3d(3, 2, size, bias=False, indice_key="k").to(x.features)
        for size in [(1, 3, 3), (3, 1, 3), 3, (1, 1, 3)]
    )
    for layer in (first, sibling, larger):
        weight = layer.weight.flatten(0, 2)[:9].view(1, 3, 3, 3, 2).permute(4, 3, 0, 1, 2)
        assert_same(layer(x), torch.conv3d(x.dense(), weight, padding=(0, 1, 1)), layer.weight)
    with pytest.raises(ValueError, match="share indice_key 'k'"):
        smaller(x)
    _, indices, pairs, counts, shape = x.indice_dict["k"]
    assert torch.equal(indices, x.indices) and shape == [5, 6, 7]
    assert pairs.shape == (2, 9, len(indices)) and counts[4] == len(indices)


def test_features_are_assigned_and_containers_assign_them(x):
    feats, pointwise = x.features, sp.SparseConv3d(3, 2, 1, stride=2).to(x.features)
    out = sp.SparseSequential(nn.ReLU(), pointwise)(x)
    assert torch.equal(x.features, feats.relu())
    assert_close(out.features, feats.relu() @ pointwise.weight[0, 0, 0] + pointwise.bias)
    pooled = sp.SparseMaxPool3d(3)(x)
    pooled.features = -pooled.features
    assert torch.equal(pooled.dense(), -torch.max_pool3d(x.dense(), 3, 1))

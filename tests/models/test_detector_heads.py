"""The detector's shortcuts against dense layers and the public ops."""

from fractions import Fraction

import pytest
import torch
from reference.detection import assert_same_boxes
from torch import nn

import torchsparse3d as ts3
import torchsparse3d.nn.functional as F
from torchsparse3d.models import BevProposalHead
from torchsparse3d.models.detector import bev_network
from torchsparse3d.models.detector.pooling import centres_of

pytestmark = pytest.mark.usefixtures("exact_float32")


def dense_network(network, bev):
    def blocks(layers, x):
        for conv, norm in zip(layers[0::3], layers[1::3]):
            weight, stride = conv.weight[..., 0], conv.stride[:2]
            if conv.transposed:
                x = torch.conv_transpose2d(x, weight, None, stride)
                x = x[:, :, : bev.shape[2], : bev.shape[3]]
            else:
                x = torch.conv2d(x, weight, None, stride, 1)
            own = norm.state_dict(keep_vars=True)
            statistics = (own[name].clone() for name in ("running_mean", "running_var"))
            affine = (own["weight"], own["bias"])
            x = nn.functional.batch_norm(x, *statistics, *affine, norm.training, eps=1e-3).relu()
        return x

    fine = blocks(network.fine, bev)
    return blocks(network.merge, fine + blocks(network.coarse, fine)).movedim(1, -1).flatten(0, 2)


def test_the_bev_network_equals_dense_layers_in_every_mode(device):
    network = bev_network.BevNetwork(3, 8).to(device, torch.float64)
    bev = torch.randn(2, 3, 7, 10, dtype=torch.float64, device=device, requires_grad=True)
    leaves = [bev, *network.parameters()]
    for _ in range(2):  # the grid is first made for inference, and the weights change in between
        with torch.inference_mode():
            torch.testing.assert_close(network.eval()(bev).feats, dense_network(network, bev))
        actual, expected = network.train()(bev).feats, dense_network(network, bev)
        torch.testing.assert_close(actual, expected)
        seed = torch.randn_like(actual)
        grads = [torch.autograd.grad(out, leaves, seed) for out in (actual, expected)]
        torch.testing.assert_close(*grads)
        for parameter in network.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)


def test_the_bev_network_builds_its_maps_once(device, monkeypatch):
    network = bev_network.BevNetwork(3, 8).to(device).eval()
    bev = torch.randn(1, 3, 6, 9, device=device)
    with torch.no_grad():
        first = network(bev).feats
        monkeypatch.delattr("torchsparse3d.backend.index.conv_table")
        assert network(bev).feats.equal(first)


@pytest.mark.gpu
def test_a_captured_bev_network_outlives_the_cache_of_grids():
    class Maps(bev_network.BevNetwork):
        def forward(self, x):
            return super().forward(F.to_bev(x)).feats

    x = ts3.SparseTensor.from_dense(torch.randn(1, 16, 40, 30, 1, device="cuda"))
    network = Maps(16, 16).cuda().eval()
    with torch.no_grad():
        expected, captured = network(x), ts3.capture(network, x)
        for shift in range(1, 20):
            network(ts3.SparseTensor.from_dense(torch.ones(1, 16, 30 + shift, 31, 1).cuda()))
        torch.testing.assert_close(captured(x), expected)


def test_proposals_are_decoded_at_their_cell_and_class(device):
    anchors, origin, cell = 0.5 + torch.rand(3, 4), torch.tensor([2, -7]), torch.tensor([0.4, 0.7])
    sample, i, j, kind = torch.unravel_index(torch.arange(210), (2, 5, 7, 3))
    residuals, heading, logits = torch.randn(210, 6) / 2, 3 * torch.randn(210), torch.randn(210)
    front = heading + torch.rand(210) - 0.5  # this pair need only point roughly the right way
    angles = [(2 * heading).cos(), (2 * heading).sin(), front.cos(), front.sin()]
    codes = torch.column_stack([residuals, *angles])
    bev = torch.cat([logits.view(2, 5, 7, 3), codes.view(2, 5, 7, 30)], 3).movedim(3, 1)

    head = BevProposalHead(33, anchors, origin, cell, 33).to(device)
    head.network.forward = lambda bev: ts3.SparseTensor.from_dense(bev[..., None])
    head.score.forward = lambda x: x.replace_feats(x.feats[:, :3].clone())
    head.box.forward = lambda x: x.replace_feats(x.feats[:, 3:].clone())
    found = head(bev.to(device), candidates=20)[0]
    found = found.select((found.batch - found.scores).argsort())

    best = (logits.view(2, 105).topk(20).indices + torch.tensor([[0], [105]])).flatten()
    centres = origin + (torch.stack([i, j], 1) + 0.5) * cell
    expected = F.decode_boxes(
        torch.column_stack([residuals, heading]),
        torch.column_stack([centres, anchors[kind], torch.zeros(210)]),
    )
    assert_same_boxes(found.boxes.cpu(), expected[best])
    wanted = (logits.sigmoid()[best], kind[best], sample[best])
    torch.testing.assert_close(found[1:], wanted, check_device=False)


def test_centres_are_those_of_the_public_op(device):
    grid = ((0.05, 0.07, 0.1), (-3.0, -40.0, -2.5, 70.0, 40.0, 1.0))
    coords = torch.tensor([[0, 0, 0, 0], [1, 170, 199, 1]], device=device)
    for stride in (1, (8, 4, 16), Fraction(1, 2)):
        x = ts3.SparseTensor(torch.ones(2, 1, device=device), coords, stride)
        expected = F.voxel_centers(x, grid[0], point_range=grid[1])
        torch.testing.assert_close(centres_of(x, *grid), expected)

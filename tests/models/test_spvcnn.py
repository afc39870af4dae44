import math

import pytest
import torch
from helpers import assert_near

import torchsparse3d as ts3


def small_model(device="cpu"):
    return ts3.models.SPVCNN(2, 3, width=0.125, voxel_size=0.1, dropout=0.0).to(device)


def cloud(count, device="cpu"):
    points = torch.randn(count, 3) * torch.tensor([2, 2, 0.2])
    return points.to(device), torch.randn(count, 2).to(device)


def test_scores_depend_on_neither_the_point_order_nor_the_batch(device):
    model = small_model(device).double().eval()
    points, feats = (tensor.double() for tensor in cloud(400, device))
    batch = torch.randint(2, (400,), device=device)
    scores = model(points, feats, batch)
    own = (batch == 1).nonzero()[:, 0].flip(0)
    assert scores.shape == (400, 3)
    assert_near(model(points[own], feats[own]), scores[own], 1e-10)


def test_gradient_equals_a_finite_difference(device):
    model = small_model(device).double()
    points, feats = (tensor.double() for tensor in cloud(300, device))
    projection, direction = torch.randn(300, 3).to(feats), torch.randn_like(feats)

    def loss(feats):
        return (model(points, feats) * projection).sum()

    loss(feats.requires_grad_()).backward()
    slope = (loss(feats + 1e-8 * direction) - loss(feats - 1e-8 * direction)) / 2e-8
    assert_near((feats.grad * direction).sum(), slope, 1e-4)
    assert all(parameter.grad.any() for parameter in model.parameters())


@pytest.mark.no_sanitizer
def test_learns_under_autocast(device):
    model = small_model(device)
    points, feats = cloud(300, device)
    labels = (feats > 0).sum(1)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(15):
        with torch.autocast(device, torch.bfloat16):
            scores = model(points, feats)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(scores.float(), labels).backward()
        optimizer.step()
    assert (scores.argmax(1) == labels).float().mean() > 0.8


@pytest.mark.parametrize("count", [0, 1])
def test_trains_on_under_two_points(device, count):
    model = small_model(device)
    scores = model(*cloud(count, device))
    scores.sum().backward()
    assert scores.shape == (count, 3) and scores.isfinite().all()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_a_point_that_is_not_finite_leaves_the_others_alone(device):
    model = small_model(device).eval()
    points, feats = cloud(200, device)
    points[0, 0] = feats[0, 0] = math.nan
    assert_near(model(points, feats)[1:], model(points[1:], feats[1:]), 1e-3)

"""Plain twins of the detection ops, which turn vectors as complex numbers."""

import math

import torch


def turned(vectors, angle):
    flat = torch.view_as_real(torch.complex(vectors[..., 0], vectors[..., 1]) * (1j * angle).exp())
    return torch.cat([flat, vectors[..., 2:]], -1)


def decoded(residuals, anchors):
    bounded, size = residuals[:, :6].clamp(-3, 3), anchors[:, 3:6]
    diagonal = size[:, :2].norm(dim=1)
    offset = turned(
        bounded[:, :3] * torch.stack([diagonal, diagonal, size[:, 2]], 1), anchors[:, 6]
    )
    heading = anchors[:, 6] + residuals[:, 6]
    return torch.column_stack([anchors[:, :3] + offset, bounded[:, 3:].exp() * size, heading])


def described_bins(points, box, shape):
    """`[7, *shape]`, for one box."""
    local, cell = turned(points - box[:3], -box[6]), box[3:6] / torch.tensor(shape)
    places = ((local + box[3:6] / 2) / cell).floor()
    bins = points.new_zeros(*shape, 7)
    for place in torch.cartesian_prod(*map(torch.arange, shape)):
        if (inside := (places == place).all(1)).any():
            mean, centre = local[inside].mean(0), (place + 0.5) * cell - box[3:6] / 2
            bins[tuple(place)] = torch.cat([mean - centre, mean, torch.ones(1)])
    return bins.movedim(3, 0)


def assert_same_boxes(actual, expected):
    torch.testing.assert_close(actual[:, :6], expected[:, :6], atol=1e-4, rtol=1e-5)
    assert (1j * (actual[:, 6] - expected[:, 6])).exp().angle().abs().max() < 1e-4
    assert actual[:, 6].abs().max() <= math.pi + 1e-6

"""The detector's fused arithmetic against the same in plain tensor ops."""

import math

import torch

import torchsparse3d.nn.functional as F
from torchsparse3d.backend.detector import describe_rois, proposal_boxes, refined_boxes

OPERATORS = torch.ops.torchsparse3d


def random_rois(count):
    return torch.cat(
        [30 * torch.randn(count, 3), 0.5 + 4 * torch.rand(count, 3), 3 * torch.randn(count, 1)], 1
    )


def turned(vectors, angle):
    flat = torch.view_as_real(torch.complex(vectors[..., 0], vectors[..., 1]) * (1j * angle).exp())
    return torch.cat([flat, vectors[..., 2:]], -1)


def run(function, device, *arguments):
    moved = [a.to(device) if isinstance(a, torch.Tensor) else a for a in arguments]
    return [result.cpu() for result in function(*moved)]


def assert_same_boxes(actual, expected):
    torch.testing.assert_close(actual[:, :6], expected[:, :6], atol=1e-4, rtol=1e-5)
    assert (1j * (actual[:, 6] - expected[:, 6])).exp().angle().abs().max() < 1e-4
    assert actual[:, 6].abs().max() <= math.pi + 1e-5


def proposal_inputs():
    anchors, grid = 0.5 + torch.rand(3, 4), torch.tensor([[2, -7], [0.4, 0.7]])
    return (
        torch.randn(50, 30) / 2,
        torch.randn(50),
        torch.randint(210, (50,)),
        anchors,
        grid,
        (5, 7),
    )


def test_proposals_are_decoded_at_their_cell_and_class(any_device):
    codes, logits, slots, anchors, grid, _ = inputs = proposal_inputs()
    sample, i, j, kind = torch.unravel_index(slots, (2, 5, 7, 3))
    heading = 3 * torch.randn(50)
    front = heading + torch.rand(50) - 0.5  # this pair need only point roughly the right way
    angles = [(2 * heading).cos(), (2 * heading).sin(), front.cos(), front.sin()]
    codes.view(50, 3, 10)[range(50), kind, 6:] = torch.stack(angles, 1)
    centres = grid[0] + (torch.stack([i, j], 1) + 0.5) * grid[1]
    expected = F.decode_boxes(
        torch.column_stack([codes.view(50, 3, 10)[range(50), kind, :6], heading]),
        torch.column_stack([centres, anchors[kind], torch.zeros(50)]),
    )
    boxes, scores, classes, batch = run(proposal_boxes, any_device, *inputs)
    assert_same_boxes(boxes, expected)
    torch.testing.assert_close((scores, classes, batch), (logits.sigmoid(), kind, sample))


def test_refinement_works_in_each_rois_own_axes(any_device):
    rois, outputs, earlier = random_rois(50), torch.randn(50, 8), torch.rand(50)
    outputs[0, 3], outputs[1, 0], outputs[2, 7] = 900, math.nan, math.nan
    own_frame = torch.nn.functional.pad(rois[:, 3:6], (3, 1))
    expected = turned(F.decode_boxes((0.2 * outputs[:, :7]).clamp(max=3), own_frame), rois[:, 6])
    expected += rois - own_frame
    wanted = (earlier * outputs[:, 7].sigmoid()).sqrt()
    expected[1:3], wanted[1:3] = 1, 0
    boxes, scores = run(refined_boxes, any_device, outputs, rois, earlier, 0.2)
    assert_same_boxes(boxes, expected)
    torch.testing.assert_close(scores, wanted)


def test_rois_are_described_in_their_own_axes(any_device):
    rois, classes = random_rois(9), torch.randint(2, (9,))
    centres = F.roi_grid_points(rois, (4, 3, 2))
    points = centres + 0.1 * torch.randn_like(centres)
    occupied = torch.rand(9, 4, 3, 2, 1) < 0.5
    means = torch.nn.functional.pad(points, (0, 1), value=1) * occupied
    surface, summary = run(describe_rois, any_device, means, rois, classes, 2)

    own = rois[:, None, None, None]
    in_bin, in_roi = (turned(points - c, -own[..., 6]) for c in (centres, own[..., :3]))
    expected = torch.nn.functional.pad(torch.cat([6 * in_bin, in_roi / 2], 4), (0, 2), value=1)
    torch.testing.assert_close(surface, expected * occupied, atol=2e-4, rtol=0)
    distance = rois[:, :2].norm(dim=1, keepdim=True)
    sight = turned(rois[:, :2], -rois[:, 6]) / distance
    expected = torch.cat([sight, distance / 30, rois[:, 3:6] - 2.3, torch.eye(2)[classes]], 1)
    torch.testing.assert_close(summary, expected)


def test_opcheck(device):
    rois, classes = random_rois(5), torch.randint(2, (5,))
    calls = {
        OPERATORS.proposal_boxes: proposal_inputs(),
        OPERATORS.describe_rois: (torch.rand(5, 4, 3, 2, 4), rois, classes, 2),
        OPERATORS.refined_boxes: (torch.randn(5, 8), rois, torch.rand(5), 0.1),
    }
    for operator, arguments in calls.items():
        moved = [a.to(device) if isinstance(a, torch.Tensor) else a for a in arguments]
        torch.library.opcheck(
            operator.default, moved, test_utils=("test_schema", "test_faketensor")
        )

import math

import pytest
import torch
from reference.detection import assert_same_boxes, decoded, described_bins, turned

import torchsparse3d.nn.functional as F


def random_boxes(count, spread=30):
    columns = [spread * torch.randn(count, 3), 0.5 + 4 * torch.rand(count, 3)]
    return torch.column_stack([*columns, 3 * torch.randn(count)])


def run(function, device, *arguments, **options):
    def moved(value):
        return value.to(device) if isinstance(value, torch.Tensor) else value

    results = function(*map(moved, arguments), **{k: moved(v) for k, v in options.items()})
    return [result.cpu() for result in results]


def test_residuals_are_scaled_bounded_and_in_each_anchors_axes(device):
    anchors, outputs, earlier = random_boxes(50), 3 * torch.randn(50, 8), torch.rand(50)
    outputs[0, 3], outputs[1, 0], outputs[2, 6] = 900, -900, 40
    options = {"anchor_scores": earlier, "scale": 0.25}
    boxes, scores = run(F.decode_detections, device, outputs, anchors, **options)
    assert_same_boxes(boxes, decoded(outputs[:, :7] / 4, anchors))
    torch.testing.assert_close(scores, (earlier * outputs[:, 7].sigmoid()).sqrt())


def test_a_turn_is_read_from_its_axis_and_its_front(device):
    anchors, residuals, logits = random_boxes(50), torch.randn(50, 7), torch.randn(50)
    turn = residuals[:, 6].mul_(3)
    front = turn + 3 * torch.rand(50) - 1.5  # this pair need only point roughly the right way
    angles = [(2 * turn).cos() / 2, (2 * turn).sin() / 2, front.cos(), front.sin()]
    outputs = torch.column_stack([residuals[:, :6], *angles, logits])
    boxes, scores = run(F.decode_detections, device, outputs, anchors)
    assert_same_boxes(boxes, decoded(residuals, anchors))
    torch.testing.assert_close(scores, logits.sigmoid())


@pytest.mark.parametrize("columns", [8, 11])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_row_that_overflowed_scores_nothing(device, columns, value):
    """Row i is broken in input column i, and the last row is sound."""
    rows = torch.rand(columns + 9, columns + 8) + 0.1
    rows.diagonal().fill_(value)
    outputs, anchors, earlier = rows[:, :columns], rows[:, columns:-1], rows[:, -1]
    boxes, scores = run(F.decode_detections, device, outputs, anchors, anchor_scores=earlier)
    assert (boxes[:-1] == 1).all() and (scores[:-1] == 0).all()
    assert scores[-1] > 0 and (boxes[-1] != 1).all()


def test_outputs_of_another_width_are_refused():
    with pytest.raises(ValueError, match=r"\[R, 8\] or \[R, 11\], got \[2, 7\]"):
        F.decode_detections(torch.ones(2, 7), torch.ones(2, 7))


def test_points_and_sensor_are_described_in_each_boxs_axes(device):
    boxes, points = random_boxes(6, 1).double(), 1.5 * torch.randn(400, 3).double()
    boxes[0, :2] = 0
    point_batch, box_batch = torch.randint(2, (400,)), torch.arange(6) % 2
    batches = {"point_batch": point_batch, "box_batch": box_batch}
    bins, view = run(F.roi_geometry, device, points, boxes, (4, 3, 2), **batches)
    expected = [
        described_bins(points[point_batch == sample], box, (4, 3, 2))
        for box, sample in zip(boxes, box_batch)
    ]
    torch.testing.assert_close(bins, torch.stack(expected))
    assert 0.05 < bins[:, 6].mean() < 0.95
    distance = boxes[:, :2].norm(dim=1, keepdim=True)
    sight = (turned(boxes[:, :2], -boxes[:, 6]) / distance).nan_to_num(0)
    torch.testing.assert_close(view, torch.cat([sight, distance], 1))

import math

import pytest
import torch
from reference import average_precision as reference

from torchsparse3d.metrics import average_precision
from torchsparse3d.models import BoxTargets, Detections


def crowded(count):
    boxes = torch.rand(count, 7).double() * torch.tensor([2, 2, 1, 1, 1, 1, 0])
    boxes[:, 3:6] += 2
    return boxes, torch.randint(3, (count,)), torch.randint(5, (count,)) * 1000


def turned(boxes, angle):
    """The whole scene about z, which changes no overlap."""
    x, y, z, *sizes, heading = boxes.unbind(1)
    cos, sin = math.cos(angle), math.sin(angle)
    return torch.stack([x * cos - y * sin, x * sin + y * cos, z, *sizes, heading + angle], 1)


@pytest.mark.parametrize("kind, axes", [("3d", 3), ("bev", 2)])
@pytest.mark.parametrize("points", [11, 40])
def test_it_equals_the_definition(device, kind, axes, points):
    (boxes, kinds, frames), (true_boxes, true_kinds, true_frames) = crowded(150), crowded(60)
    true_kinds[:5] = -1
    scores, least = torch.randint(20, (150,)) / 20, [0.3, 0.5, 0.4, 0.5]  # with ties
    found = Detections(*(f.to(device) for f in (turned(boxes, 2), scores, kinds, frames)))
    true = BoxTargets(*(f.to(device) for f in (turned(true_boxes, 2), true_kinds, true_frames)))
    expected = [
        reference.average_precision(
            list(zip(*(f[kinds == k].tolist() for f in (boxes, scores, frames)))),
            list(zip(*(f[true_kinds == k].tolist() for f in (true_boxes, true_frames)))),
            *(least[k], axes, points),
        )
        for k in range(4)
    ]
    ap = average_precision(found, true, 4, iou=least, kind=kind, recall_points=points)
    assert ap.tolist() == pytest.approx(expected, nan_ok=True) and 0.1 < min(expected[:3]) < 1


def test_cases_worked_out_by_hand():
    boxes = torch.tensor([[x, -5, 0, 4, 2, 1.5, 1] for x in (-20.0, 0, 20)])
    zeros = torch.zeros(3, dtype=torch.int64)
    true, found = BoxTargets(boxes, zeros, zeros), Detections(boxes, torch.ones(3), zeros, zeros)
    assert average_precision(found, true, 1, iou=1).item() == 1
    assert average_precision(found.select(zeros[:0]), true, 1).item() == 0
    assert average_precision(found._replace(batch=zeros + 1), true, 1).item() == 0
    twice = found.select(torch.tensor([0, 0, 1]))
    assert average_precision(twice, true, 1, recall_points=3).item() == pytest.approx(5 / 9)
    for arguments, options, message in [
        ((found._replace(classes=zeros + 1), true, 1), {}, r"detections\.classes\[0\]"),
        ((found._replace(scores=zeros / 0), true, 1), {}, r"detections\.scores\[0\]"),
        ((found, true._replace(boxes=-boxes), 1), {}, r"targets\.boxes\[0\]"),
        ((found, true, 1), {"iou": [0.5, 0.7]}, "iou must be one number"),
        ((found, true, 1), {"iou": 50}, "iou must be from 0 to 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            average_precision(*arguments, **options)

import math

import numpy as np
import pytest
import torch

from torchsparse3d.data import SimulatedStreets, augment_scan
from torchsparse3d.data.lidar._raycast import Prism, cast


def in_box_frames(points, boxes):
    """[M, P, 3]"""
    offset = points[None, :, :3] - boxes[:, None, :3]
    turned = torch.complex(offset[..., 0], offset[..., 1]) * torch.exp(-1j * boxes[:, 6:])
    return torch.stack([turned.real, turned.imag, offset[..., 2]], -1)


def test_ray_casting_equals_marching_along_the_rays():
    rng = np.random.default_rng(0)
    prisms = [Prism(0, 0, 0, 99, 99, -3, -1.7, False, 0, 0, -1, 0)]
    for i in range(14):
        x, y = rng.uniform(3, 9, 2) * rng.choice([-1, 1], 2)
        size, bottom = rng.uniform(1.5, 4, 2), rng.uniform(-2, 0.5)
        prisms.append(
            Prism(x, y, rng.uniform(-4, 4), *size, bottom, bottom + 1.5, i % 2, 0, 0, i, 0)
        )
    azimuths, slopes = np.linspace(-3.1, 3.1, 41), np.array([-0.4, -0.15, -0.12, 0, 0.1])
    hits = cast(prisms, azimuths, slopes, rng)

    reach = np.arange(0.002, 16, 0.004)
    flat, z = np.exp(1j * azimuths)[:, None, None] * reach, slopes[:, None] * reach
    entries = []
    for p in prisms:
        local = (flat - complex(p.x, p.y)) * np.exp(-1j * p.heading)
        u, v = abs(local.real) * 2 / p.length, abs(local.imag) * 2 / p.width
        inside = ((np.hypot if p.rounded else np.maximum)(u, v) < 1) & (z > p.bottom) & (z < p.top)
        entries.append(np.where(inside, reach, np.inf).min(-1))
    entries = np.array(entries)
    np.testing.assert_allclose(hits.distance, entries.min(0), atol=0.005)
    np.testing.assert_array_equal(hits.prism, np.where(entries.min(0) < 99, entries.argmin(0), -1))
    np.testing.assert_array_equal(hits.in_line, np.isfinite(entries[1:]).sum((1, 2)))
    assert len(np.unique(hits.prism)) > 8


def test_boxes_hold_the_points_of_their_class():
    scenes = list(SimulatedStreets(3, columns=512))
    for scene in scenes:
        on_object = scene.labels < 3
        local = in_box_frames(scene.points[on_object], scene.boxes)
        inside = (local.abs() <= scene.boxes[:, None, 3:6] / 2 + 0.08).all(-1)
        inside &= scene.classes[:, None] == scene.labels[on_object]
        assert inside.any(0).all() and inside.any(1).all()
        assert ((scene.visibility > 0) & (scene.visibility <= 1)).all()
    labels = torch.cat([scene.labels for scene in scenes])
    assert labels.unique().tolist() == list(range(len(SimulatedStreets.label_names)))


def test_a_scene_depends_on_its_seed_and_index_alone():
    def points(length, seed, index):
        return SimulatedStreets(length, seed, beams=8, columns=64)[index].points

    assert points(5, 1, 4).equal(points(9, 1, 4)) and points(5, 1, -1).equal(points(5, 1, 4))
    assert not points(5, 1, 0).equal(points(5, 0, 1))
    with pytest.raises(IndexError):
        points(5, 1, 5)


def test_the_sensor_keeps_to_its_view_and_range():
    x, y = SimulatedStreets(1, field_of_view=60, max_range=20)[0].points.T[:2]
    assert 29 < torch.atan2(y, x).abs().max().rad2deg() < 30
    assert 15 < torch.hypot(x, y).max() < 21.5
    assert SimulatedStreets(1, max_range=0.5)[0].boxes.shape == (0, 7)


@pytest.mark.parametrize("name", ["beams", "columns", "field_of_view", "max_range"])
def test_a_bad_sensor_is_refused(name):
    with pytest.raises(ValueError, match=name):
        SimulatedStreets(1, **{name: 0})


def test_augmentation_keeps_points_in_their_place_in_the_box(device):
    points, boxes = torch.randn(50, 4, device=device), torch.rand(3, 7, device=device) * 3 + 1
    before = points.clone(), boxes.clone()
    expected = in_box_frames(points, boxes) / boxes[:, None, 3:6]
    signs = set()
    for _ in range(12):
        with torch.autocast(device):
            moved, moved_boxes = augment_scan(points, boxes, rotation=math.pi, scale=(1.2, 2))
        local = in_box_frames(moved, moved_boxes) / moved_boxes[:, None, 3:6]
        sign = float((local[..., 1] * expected[..., 1]).sum().sign())
        signs.add(sign)
        torch.testing.assert_close(local, expected * local.new_tensor([1, sign, 1]))
        assert moved[:, 3].equal(points[:, 3]) and (moved_boxes[:, 3] > 1.19 * boxes[:, 3]).all()
    assert signs == {-1, 1}
    assert points.equal(before[0]) and boxes.equal(before[1])
    assert augment_scan(points, mirror=False, rotation=0, scale=(1, 1)).points.equal(points)


@pytest.mark.parametrize(
    "options",
    [{"scale": 1.0}, {"scale": (2, 1)}, {"rotation": math.nan}, {"boxes": torch.ones(2, 6)}],
)
def test_bad_augmentation_is_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        augment_scan(torch.ones(2, 3), **options)

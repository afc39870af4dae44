import csv

import pytest
import torch
from example_runs import call_main

import torchsparse3d as ts3
from torchsparse3d.tasks import Detector
from torchsparse3d.tasks._frames import Augmentation

pytestmark = pytest.mark.no_sanitizer
TINY = {"preset": "small", "width": 0.125, "device": "cpu"}
NAMES = ("vehicle", "walker", "rider")


def streets(root, count=5, change=lambda points, boxes: None):
    """All around a sensor at floor level, with raw intensities and a ring column."""
    for part in ("points", "labels"):
        (root / part).mkdir(parents=True)
    for index, scene in enumerate(
        ts3.data.SimulatedStreets(count, beams=24, columns=512, max_range=14)
    ):
        points = torch.column_stack([scene.points, torch.arange(len(scene.points)) % 24])
        points[:, 2:4] = torch.stack([points[:, 2] + 1.73, 255 * points[:, 3]], 1)
        boxes = scene.boxes + torch.tensor([0, 0, 1.73, 0, 0, 0, 0])
        change(points, boxes)
        points.numpy().tofile(root / f"points/{index}.bin")
        rows = zip(boxes.tolist(), scene.classes)
        lines = [" ".join(map(str, [*box, NAMES[kind]])) for box, kind in rows]
        (root / f"labels/{index}.txt").write_text("\n".join(lines))
    return root


@pytest.fixture(autouse=True)
def no_pictures(monkeypatch):
    monkeypatch.setattr("torchsparse3d.pictures.draw", lambda *args, **options: None)


def test_a_short_run_scores_what_it_learned_and_predicts_alike_everywhere(tmp_path, device):
    data, scan = streets(tmp_path / "data"), tmp_path / "data/points/0.bin"
    options = ["--out", tmp_path, "--device", device]
    small = ["--preset", "small", "--width", 0.25, "--steps", 60, "--no-augment", "--workers", 0]
    call_main("detect", "--data", data, *small, *options)
    call_main("detect", "--checkpoint", tmp_path / "checkpoint.pt", "--scan", scan, *options)
    task = ts3.tasks.load(tmp_path / "checkpoint.pt", device)
    assert task.evaluate(data, split="train")["ap"]["vehicle"] > 0.7
    found = task.predict(scan)
    with (tmp_path / "0-boxes.csv").open() as file:
        names, *numbers = zip(*list(csv.reader(file))[1:])
    assert names == tuple(task.class_names[kind] for kind in found.classes)
    written = torch.tensor([list(map(float, column)) for column in numbers]).T
    assert (written - torch.column_stack([found.scores, found.boxes])).abs().max() < 6e-4
    cloud = ts3.data.read_points(scan, columns=5)
    for given in (cloud, task.dataset(data)[0].points):
        torch.testing.assert_close(task.predict(given), found)
    far = torch.tensor([6e5, 4e6, 300], dtype=torch.float64)
    moved = task.predict(ts3.data.PointCloud(cloud.xyz + far, cloud.fields), sensor=far.tolist())
    assert (moved.boxes[0, :3] - far - found.boxes[0, :3]).abs().max() < 0.01


def test_classes_columns_anchors_and_range_come_from_the_data(tmp_path):
    task = Detector.from_data(streets(tmp_path), **TINY)
    assert task.class_names == tuple(sorted(NAMES)) and len(task.features) == 2
    assert task.anchors[1] == pytest.approx([0.8, 4.2, 1.75, 1.55], rel=0.2)
    low, high = torch.tensor(task.point_range).view(2, 3)
    centres = torch.cat([frame.boxes[:, :3] for frame in task.dataset(tmp_path)])
    assert ((centres > low) & (centres < high)).all() and low[0] == -high[0] and high[0] < 20


def test_a_flat_range_and_chosen_classes(tmp_path):
    chosen = {"point_range": (-8, -8, 0, 8, 8, 1), "voxel_size": 0.2, "features": ["xyz"]}
    task = Detector.from_data(streets(tmp_path), classes=["Vehicle"], **chosen, **TINY)
    assert list(task.fit(tmp_path, steps=1)["ap"]) == ["Vehicle"]
    assert task.predict(tmp_path / "points/0.bin").boxes.shape[1] == 7


def test_fit_takes_any_data_set(device):
    frames = [
        tuple(s)[:1] + tuple(s)[2:4]
        for s in ts3.data.SimulatedStreets(2, columns=256, max_range=12)
    ]
    task = Detector.from_data(frames, **TINY)
    before = [p.clone() for p in task.parameters()]
    assert 0 <= task.fit(frames, frames, steps=2, device=device, workers=0)["map"] <= 1
    assert not any(a.cpu().equal(b) for a, b in zip(task.parameters(), before) if a.dim() == 5)


@pytest.mark.parametrize(
    "change, options, message",
    [
        (lambda points, boxes: None, ["--classes", "Car"], r"classes found are: .*vehicle \("),
        (lambda points, boxes: boxes[:, :6].mul_(1000), [], "must be in metres"),
        (lambda points, boxes: boxes[:, :2].add_(5e5), [], "the sensor's frame"),
        (lambda points, boxes: points[:, 2].sub_(30), [], "boxes hold a point"),
        (lambda points, boxes: None, ["--point-range", 50, 50, 0, 60, 60, 3], "lie in the range"),
    ],
)
@pytest.mark.filterwarnings("ignore:no box in")
def test_data_that_would_teach_nothing_is_refused(tmp_path, change, options, message):
    with pytest.raises(SystemExit, match=message):
        call_main("detect", "--data", streets(tmp_path, 2, change), "--out", tmp_path, *options)
    assert not (tmp_path / "checkpoint.pt").exists()


def test_augmented_boxes_keep_their_points_on_every_side():
    scene = ts3.data.SimulatedStreets(1, columns=256, max_range=20)[0]
    change, sides = Augmentation((-20, -20, -3, 20, 20, 1), None, 3), set()
    inside = ts3.nn.functional.points_in_boxes(scene.points[:, :3], scene.boxes)
    for _ in range(8):
        points, boxes, _ = change(scene)
        assert (ts3.nn.functional.points_in_boxes(points[:, :3], boxes) != inside).sum() < 3
        sides.add(bool((points[:, 0] * scene.points[:, 0]).sum() > 0))
    assert sides == {True, False}

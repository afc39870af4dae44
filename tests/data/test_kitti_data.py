import math
import struct
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import torchsparse3d as ts3
import torchsparse3d.nn.functional as F
from torchsparse3d.data import (
    Kitti,
    KittiCalibration,
    ObjectBank,
    write_kitti_labels,
    write_kitti_results,
)
from torchsparse3d.data.kitti_labels import read_kitti_labels

CALIBRATION = """P0: 1 0 0 0 0 1 0 0 0 0 1 0
P2: 700 0 600 0 0 700 180 0 0 0 1 0
R0_rect: 1 0 0 0 1 0 0 0 1
Tr_velo_to_cam: 0 -1 0 0 0 0 -1 0 1 0 0 0
"""
LABELS = """Car 0 0 -0.1 0 0 50 50 1.5 1.6 4 2 1.7 20 0
DontCare -1 -1 -10 0 0 9 9 -1 -1 -1 -1000 -1000 -1000 -10
Van 0 0 0 0 0 50 50 2 2 5 -4 1.7 30 1
"""
POINTS = [[20, -2, -1, 0.5], [-20, 2, 1, 0], [10, -9, 0, 0], [10, 9, 0, 0], [math.nan, 0, 0, 0]]


@pytest.fixture
def root(tmp_path):
    for name, content in {
        "training/calib/000007.txt": CALIBRATION.encode(),
        "training/label_2/000007.txt": LABELS.encode(),
        "training/velodyne/000007.bin": np.array(POINTS, "<f4").tobytes(),
        "ImageSets/train.txt": b"000007\n",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    return tmp_path


def test_a_frame_worked_out_by_hand(root):
    (frame,) = Kitti(root)
    assert frame.boxes[0].tolist() == pytest.approx([20, -2, -0.95, 4, 1.6, 1.5, -math.pi / 2])
    assert frame.classes.tolist() == [0, -1]
    assert frame.points.tolist() == [POINTS[0], POINTS[2]]
    whole = Kitti(root, [7], camera_view=False, class_names=["Van"])[0]
    assert len(whole.points) == 5 and whole.classes.tolist() == [-1, 0]


def test_an_image_sets_the_view(root):
    (root / "training/image_2").mkdir()
    header = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", 1224, 370)
    (root / "training/image_2/000007.png").write_bytes(header)
    frame = Kitti(root)[0]
    assert frame.calibration.image_size == (1224, 370) and frame.points.tolist() == POINTS[:1]


@pytest.mark.filterwarnings("ignore:no label of this split")
def test_frames_without_objects_or_labels(root):
    (root / "training/label_2/000007.txt").write_text("")
    assert Kitti(root, None)[0].boxes.shape == (0, 7)
    (root / "training/label_2/000007.txt").unlink()
    with pytest.raises(FileNotFoundError, match=r"000007\.txt"):
        Kitti(root)[0]
    (root / "training/label_2").rmdir()
    (root / "training").rename(root / "testing")
    (root / "ImageSets/test.txt").write_text("7")
    assert Kitti(root, "test")[0].classes.shape == (0,)


@pytest.mark.parametrize(
    "name, old, new, message",
    [
        (
            "training/calib/000007.txt",
            "P2: 700 0",
            "P2: 700",
            "line 2: P2: expected 12 numbers, got 11",
        ),
        ("training/calib/000007.txt", "180", "l80", "line 2: expected a finite number"),
        ("training/calib/000007.txt", "R0_rect", "R1", "no line that starts with R0_rect"),
        ("training/calib/000007.txt", "P0", "P2", "line 2: P2: it is given twice"),
        ("training/calib/000007.txt", "0 -1 0 0", "0 0 0 0", "must start with a rotation"),
        ("training/label_2/000007.txt", " 30 1", " 30", "line 3"),
        ("training/label_2/000007.txt", "2 2 5", "2 0 5", "label 3: sizes must be positive"),
        ("ImageSets/train.txt", "\n", "\n7.5", "line 2: expected a frame id"),
        ("ImageSets/train.txt", "\n", "\n7", "line 2: frame 7 is on line 1 too"),
    ],
)
def test_a_broken_file_is_named_with_its_line(root, name, old, new, message):
    (root / name).write_text((root / name).read_text().replace(old, new))
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        Kitti(root)[0]


def test_a_stray_space_is_not_taken_for_a_score(root):
    path, car = root / "training/label_2/000007.txt", LABELS.splitlines()[0]
    path.write_text(f"{car} 0.9")
    assert Kitti(root)[0].classes.tolist() == [0]
    path.write_text(car.replace("1.6", "1 .6"))
    message = r"000007\.txt, label 1: expected 15 fields"
    with pytest.raises(ValueError, match=message):
        Kitti(root)[0]
    with pytest.raises(ValueError, match=message):
        ts3.metrics.kitti_ap(path.parent, path.parent, ["000007"])


def test_missing_splits_and_scans_are_named(root):
    with pytest.raises(FileNotFoundError, match="that folder has: train"):
        Kitti(root, "val")
    with pytest.raises(FileNotFoundError, match=r"such as 000008\.bin"):
        Kitti(root, [7, 8])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("separator", ["  ", "\t", ",", ";"])
def test_files_as_other_tools_save_them(root, encoding, separator):
    expected = repr(Kitti(root)[0].calibration)
    lines = [line.replace(" ", separator) for line in reversed(CALIBRATION.splitlines())]
    (root / "training/calib/000007.txt").write_bytes("\r\n\r\n".join(lines).encode(encoding))
    (root / "ImageSets/train.txt").write_bytes(f"7{separator}\r\n\r\n".encode(encoding))
    assert repr(Kitti(root)[0].calibration) == expected


def test_results_worked_out_by_hand(root, device):
    frame, path = Kitti(root)[0], root / "results" / "000007.txt"
    boxes = frame.boxes[:1].repeat(3, 1)
    boxes[1:, :2] = torch.tensor([[-20.0, 0], [5, 30]])
    fields = [boxes, torch.tensor([0.5, 0.5000001, 0]), torch.tensor([0, 2, 1])]
    write_kitti_results(path, *(field.to(device) for field in fields), frame.calibration)
    written = read_kitti_labels(path)
    assert written.names.tolist() == ["Car", "Cyclist", "Pedestrian"]
    assert written.alpha[0] == pytest.approx(-0.0997, abs=1e-4)
    assert [*written.sizes[0], *written.locations[0], written.rotation_y[0]] == [
        1.5,
        1.6,
        4,
        2,
        1.7,
        20,
        0,
    ]
    corners = [600, 180 + 700 * 0.2 / 20.8, 600 + 700 * 4 / 19.2, 180 + 700 * 1.7 / 19.2]
    np.testing.assert_allclose(written.image_boxes, [corners, [0] * 4, [0] * 4], atol=1e-3)
    assert written.scores[1] > written.scores[0]

    write_kitti_results(path, *(field[:0] for field in fields), frame.calibration)
    assert path.read_text() == ""
    with pytest.raises(ValueError, match=r"classes\[0\]"):
        write_kitti_results(path, boxes, fields[1], fields[2] - 1, frame.calibration)
    boxes[1, 3] = math.inf
    with pytest.raises(ValueError, match=r"boxes\[1\] must be finite"):
        write_kitti_results(path, *fields, frame.calibration)


def test_real_labels_survive_a_round_trip(real_data, tmp_path):
    frames = Kitti(real_data("kitti"), "trainval")
    errors, points_per_car = [], []
    for frame in frames:
        own = frame.classes >= 0
        write_kitti_labels(
            tmp_path / "a.txt", frame.boxes[own], frame.classes[own], frame.calibration
        )
        ours = read_kitti_labels(tmp_path / "a.txt")
        theirs = read_kitti_labels(frames.label_dir / f"{frame.frame_id}.txt")
        rows = np.isin(theirs.names, frames.class_names)
        for field in ("sizes", "locations", "rotation_y"):
            np.testing.assert_allclose(
                getattr(ours, field), getattr(theirs, field)[rows], atol=1e-3
            )
        cars = ours.names == "Car"
        errors += np.abs(ours.image_boxes - theirs.image_boxes[rows])[cars].max(1).tolist()
        owner = F.points_in_boxes(frame.points[:, :3], frame.boxes[frame.classes == 0])
        points_per_car += (owner + 1).bincount(minlength=cars.sum() + 1)[1:].tolist()
    # KITTI's image boxes were drawn on the images, so they are near the projections, not equal.
    assert np.median(errors) < 2 and np.median(points_per_car) > 50


def test_pasted_objects_bring_their_points_and_touch_nothing():
    scenes = list(ts3.data.SimulatedStreets(5, field_of_view=80, columns=1024, max_range=40))
    bank, scene = ObjectBank(scenes[1:]), scenes[0]
    before = scene.points.clone()
    points, boxes, classes = bank.paste(scene.points, scene.boxes, scene.classes, (20, 0, 4))
    own = len(scene.boxes)
    assert scene.points.equal(before) and boxes[:own].equal(scene.boxes)
    assert (classes[own:] == 0).any() and not (classes[own:] == 1).any()
    assert (classes == 0).sum() <= 20
    assert (F.box_iou_bev(boxes, boxes) > 0).equal(torch.eye(len(boxes), dtype=torch.bool))
    for box in boxes[own:]:
        source, original = next(
            (s, b) for s in scenes[1:] for b in s.boxes if b[[0, 1, 6]].equal(box[[0, 1, 6]])
        )
        expected = source.points[F.points_in_boxes(source.points[:, :3], original[None]) == 0]
        pasted = points[F.points_in_boxes(points[:, :3], box[None]) == 0]
        expected[:, 2] += box[2] - original[2]
        assert len(pasted) >= 5
        torch.testing.assert_close(pasted, expected)


@pytest.mark.parametrize("ground, centre", [(-1.5, -0.5), (0.5, -1.0)])
def test_a_pasted_object_stands_on_ground_that_is_near(ground, centre):
    boxes = torch.tensor([[11, 1, -1, 1, 1, 2, 0], [21, 1, -1, 1, 1, 2, 0.0]])
    points = boxes[:, :4].repeat(5, 1)
    bank = ObjectBank([SimpleNamespace(points=points, boxes=boxes, classes=torch.tensor([0, -1]))])
    scan = torch.tensor([[10.1, 0.1, ground, 0], [math.nan, 0, math.nan, 0]])
    pasted = bank.paste(scan, boxes[:0], torch.zeros(0, dtype=torch.int64))
    assert pasted.boxes[:, 2].tolist() == [centre] and pasted.points[2:, 2].tolist() == [centre] * 5


def test_an_empty_bank_changes_nothing():
    points, boxes = torch.rand(9, 4), torch.ones(1, 7)
    pasted = ObjectBank([]).paste(points, boxes, torch.tensor([0]))
    assert pasted.points.equal(points) and pasted.boxes.equal(boxes)


def test_a_calibration_checks_its_matrices():
    with pytest.raises(ValueError, match=r"projection must have shape \[3, 4\]"):
        KittiCalibration(np.eye(3), np.eye(3, 4))


@pytest.mark.parametrize(
    "rotation",
    [[[0, -1, 0], [-1, 0, 0], [0, 0, -1]], [[0, -1, 0], [0, 0, 1], [1, 0, 0]]],
    ids=["looking straight down", "mirrored"],
)
def test_a_camera_that_gives_no_heading_is_refused(rotation):
    with pytest.raises(ValueError, match="must have KITTI's axes"):
        KittiCalibration(np.eye(3, 4), np.pad(rotation, ((0, 0), (0, 1))))


def test_a_split_is_a_name_or_ids(root):
    assert Kitti(root, torch.tensor([7])).frame_ids == ["000007"]
    with pytest.raises(TypeError, match="split must be a name"):
        Kitti(root, root / "ImageSets/train.txt")


def test_close_float64_scores_stay_apart(root):
    frame, scores = Kitti(root)[0], torch.tensor([1 - 1e-12, 1 - 2e-12], dtype=torch.float64)
    write_kitti_results(root / "a.txt", frame.boxes, scores, 0 * frame.classes, frame.calibration)
    assert read_kitti_labels(root / "a.txt").scores.tolist() == scores.tolist()


@pytest.mark.parametrize(
    "change, error",
    [
        ({"class_names": "Car"}, TypeError),
        ({"calibration": "calib/000007.txt"}, TypeError),
        ({"occlusion": torch.tensor([0, 4])}, ValueError),
        ({"boxes": -torch.ones(2, 7)}, ValueError),
    ],
)
def test_the_writer_names_a_bad_argument_and_writes_nothing(root, change, error):
    frame = Kitti(root)[0]
    given = {"boxes": frame.boxes, "classes": 0 * frame.classes, "calibration": frame.calibration}
    with pytest.raises(error, match=f"^{next(iter(change))}"):
        write_kitti_labels(root / "a.txt", **given | change)
    assert not (root / "a.txt").exists()

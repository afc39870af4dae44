import math
import re

import numpy as np
import pytest
import torch
from example_runs import call_main

from torchsparse3d.data import SemanticKitti, SimulatedStreets
from torchsparse3d.metrics import confusion_matrix, segmentation_scores

TINY = ["--preset", "small", "--width", 0.125, "--voxel-size", 0.5, "--workers", 0]


def write_sequence(root, name, labels=(40, 50 + (7 << 16), 0, 252)):
    folder = root / "sequences" / name
    (folder / "velodyne").mkdir(parents=True)
    points = np.arange(16, dtype="<f4")
    points.tofile(folder / "velodyne" / "000000.bin")
    if labels is not None:
        (folder / "labels").mkdir()
        np.array(labels, "<u4").tofile(folder / "labels" / "000000.label")
    return folder


def test_scores_equal_set_arithmetic(device):
    prediction, target = torch.randint(4, (500,)), torch.randint(-1, 3, (500,))
    confusion = confusion_matrix(prediction.to(device), target.to(device), 5)
    counted = target >= 0
    iou = [
        float(
            ((prediction == k) & (target == k)).sum()
            / (((prediction == k) | (target == k)) & counted).sum()
        )
        for k in range(5)
    ]
    scores = segmentation_scores(confusion)
    assert confusion[0, 3] == ((target == 0) & (prediction == 3)).sum()
    assert scores.iou.tolist() == pytest.approx(iou, nan_ok=True)
    assert scores.accuracy == pytest.approx(float((prediction == target)[counted].float().mean()))
    assert scores.miou == pytest.approx(sum(iou[:3]) / 5)
    assert segmentation_scores(confusion, absent="skip").miou == pytest.approx(sum(iou[:3]) / 3)


def test_narrow_labels_and_no_points():
    labels = torch.tensor([18, 255, 18], dtype=torch.uint8)
    assert confusion_matrix(labels, labels, 19, ignore_index=255)[18, 18] == 2
    with pytest.raises(ValueError, match="0 to 18, got 255"):
        confusion_matrix(labels, labels, 19)
    scores = segmentation_scores(confusion_matrix(labels[:0], labels[:0], 3))
    assert math.isnan(scores.miou) and math.isnan(scores.accuracy)


def test_semantic_kitti_maps_ids_and_finds_the_labelled_sequences(tmp_path):
    write_sequence(tmp_path, "03")
    write_sequence(tmp_path, "11", None)
    for root in (tmp_path, tmp_path / "sequences"):
        (scan,) = SemanticKitti(root)
        assert scan.labels.tolist() == [8, 12, -1, 0]
        assert scan.points.equal(torch.arange(16.0).view(4, 4))
    assert SemanticKitti(tmp_path, [3, "11"])[1].labels.tolist() == [-1] * 4


def test_broken_semantic_kitti_files_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="sequences/NN/velodyne"):
        SemanticKitti(tmp_path)
    write_sequence(tmp_path, "00", [40, 40])
    write_sequence(tmp_path, "01", [40, 40, 7, 40])
    (write_sequence(tmp_path, "02") / "velodyne" / "000000.bin").write_bytes(bytes(30))
    for index, message in enumerate(["label must have 4 bytes", "label has 7", "000000.bin"]):
        with pytest.raises(ValueError, match=message):
            SemanticKitti(tmp_path)[index]
    with pytest.raises(FileNotFoundError, match="sequence 08; it has 00, 01, 02"):
        SemanticKitti(tmp_path, 8)


def test_real_roads_lie_below_real_buildings(real_data):
    scans = SemanticKitti(real_data("semantickitti"))
    for points, labels in scans:
        road, building = (
            points[labels == scans.label_names.index(n), 2] for n in ("road", "building")
        )
        assert abs(road.median() + 1.75) < 0.2 and building.median() > road.median() + 0.5


@pytest.mark.no_sanitizer
@pytest.mark.parametrize("model", ["minkunet", "spvcnn"])
def test_the_example_learns_and_labels_a_file(tmp_path, capsys, monkeypatch, device, model):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr(
        "segment.SIMULATED_SENSORS", {"small": {"beams": 16, "columns": 128, "max_range": 25}}
    )
    options = ["--out", tmp_path, "--device", device]
    call_main(
        "segment",
        *TINY,
        *options,
        "--model",
        model,
        "--steps",
        30,
        "--batch-size",
        1,
        "--val-scans",
        2,
    )
    before, after = map(float, re.findall(r"accuracy ([\d.]+)%.*?mIoU", capsys.readouterr().out))
    assert after > max(before, 60)
    assert (tmp_path / "prediction.png").stat().st_size > 10_000

    points = SimulatedStreets(1, columns=64)[0].points.numpy()
    points[7] = np.nan
    np.column_stack([np.float32(range(len(points))), points]).tofile(tmp_path / "own.bin")
    options += ["--columns", "id,x,y,z,intensity"]
    call_main(
        "segment",
        *options,
        "--checkpoint",
        tmp_path / "checkpoint.pt",
        "--scan",
        tmp_path / "own.bin",
    )
    assert (np.load(tmp_path / "own-labels.npy") < 0).nonzero()[0].tolist() == [7]


@pytest.mark.parametrize(
    "names, options, expected",
    [
        ("00 08 09", [], "sequences 00 09; holding out 1 of 08"),
        ("00 98 99", [], "sequences 00 98; holding out 1 of 99"),
        ("00 98 99", ["--val-sequences", 0], "sequences 98 99; holding out 1 of 00"),
        ("00 98 99", ["--train-sequences", 99], "sequences 99; holding out 1 of 98"),
        ("04", [], "sequences 04; holding out 0 of none"),
    ],
)
def test_the_example_chooses_sequences(tmp_path, capsys, monkeypatch, names, options, expected):
    monkeypatch.setattr("torchsparse3d.pictures.draw", lambda *args, **options: None)
    for name in names.split():
        write_sequence(tmp_path, name)
    write_sequence(tmp_path, "11", None)
    call_main("segment", *TINY, "--data", tmp_path, "--out", tmp_path, "--steps", 1, *options)
    assert expected in capsys.readouterr().out


def test_the_example_refuses_to_score_on_what_it_trains_on(tmp_path):
    write_sequence(tmp_path, "00")
    options = ["--train-sequences", 0, "--val-sequences", 0]
    with pytest.raises(SystemExit, match="both trained on and held out"):
        call_main("segment", *TINY, "--data", tmp_path, "--out", tmp_path, *options)


def write_streets(root, names, scale=1):
    for name, scene in zip(names, SimulatedStreets(len(names), beams=16, columns=128)):
        folder = write_sequence(root, name, np.where(scene.points[:, 3] > 0.3, 40, 50))
        (scene.points * torch.tensor([1, 1, 1, scale])).numpy().tofile(
            folder / "velodyne/000000.bin"
        )
    return folder


def test_a_scan_is_prepared_as_the_training_scans_were(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("torchsparse3d.pictures.draw", lambda *args, **options: None)
    scan = write_streets(tmp_path, ["00", "08"], scale=220) / "velodyne/000000.bin"
    call_main("segment", *TINY, "--data", tmp_path, "--out", tmp_path, "--steps", 25, "--lr", 0.03)
    scored = float(re.findall(r"Held-out scans: accuracy ([\d.]+)", capsys.readouterr().out)[-1])
    weights = ["--checkpoint", tmp_path / "checkpoint.pt"]
    call_main("segment", *weights, "--scan", scan, "--out", tmp_path)
    right = np.load(tmp_path / "000000-labels.npy") == SemanticKitti(tmp_path, 8)[0].labels.numpy()
    assert scored > 70 and 100 * right.mean() == pytest.approx(scored, abs=0.1)


def test_a_missing_held_out_label_is_found_before_training(tmp_path):
    folder = write_streets(tmp_path, ["00", "08"])
    for number in range(1, 102):
        (folder / f"velodyne/{number:06}.bin").symlink_to("000000.bin")
        (folder / f"labels/{number:06}.label").symlink_to("000000.label")
    (folder / "labels/000077.label").unlink()
    with pytest.raises(SystemExit, match=r"000077\.label"):
        call_main("segment", *TINY, "--data", tmp_path, "--out", tmp_path, "--steps", 1)
    assert not (tmp_path / "checkpoint.pt").exists()


def test_own_ids_need_classes_and_give_submission_files(tmp_path, monkeypatch):
    monkeypatch.setattr("torchsparse3d.pictures.draw", lambda *args, **options: None)
    write_sequence(tmp_path, "00", [0, 1, 1, 0])
    write_sequence(tmp_path, "11", None)
    options = [*TINY, "--data", tmp_path, "--out", tmp_path / "run", "--steps", 1]
    with pytest.warns(UserWarning), pytest.raises(SystemExit, match=r"ids are \[0, 1\]"):
        call_main("segment", *options)
    call_main("segment", *options, "--classes", "low=5+0,high=1", "--test-sequences", 11)
    written = np.fromfile(tmp_path / "run/sequences/11/predictions/000000.label", "<u4")
    assert len(written) == 4 and {*written} <= {5, 1}

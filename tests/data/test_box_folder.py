import numpy as np
import pytest
import torch

from torchsparse3d.data import BoxFolder, ObjectBank, SimulatedStreets, write_points

SCAN = SimulatedStreets(1, beams=16, columns=256)[0].points
LINES = "1 2 0.5 4 2 1.5 0.25 van\n-3 4 0.5 0.4 0.4 1 -3 Traffic cone\n"
BOXES = [[1, 2, 0.5, 4, 2, 1.5, 0.25], [-3, 4, 0.5, 0.4, 0.4, 1, -3]]

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def folder(root, names=("a",), lines=LINES, scan=SCAN):
    for part in ("points", "labels", "ImageSets"):
        (root / part).mkdir(exist_ok=True)
    for name in names:
        scan.numpy().tofile(root / "points" / f"{name}.bin")
        (root / "labels" / f"{name}.txt").write_text(lines)
    return root


@pytest.mark.parametrize(
    "lines",
    [
        LINES,
        f"Drive 7\nx y z dx dy dz heading name\n\n{LINES}".replace("\n", "\r\n"),
        LINES.replace(" ", ", ").replace("Traffic,", "Traffic"),
        LINES.replace(" ", ";").replace(".", ",").replace("Traffic;", "Traffic "),
        LINES.replace(" ", "\t").replace("Traffic\t", "Traffic "),
    ],
)
def test_labels_as_people_save_them(tmp_path, lines):
    frames = BoxFolder(folder(tmp_path, lines=lines))
    assert frames.class_names == ("Traffic cone", "van") and frames[0].classes.tolist() == [1, 0]
    np.testing.assert_allclose(frames[0].boxes, BOXES, rtol=1e-6)
    assert BoxFolder(tmp_path, class_names=["VAN"])[0].classes.tolist() == [0, -1]


@pytest.mark.parametrize(
    "lines, message",
    [
        ("van 1 2 0 4 2 1 0\n" + LINES, "line 1: expected x y z"),
        (LINES + "1 2 0 4 2 1 0", "line 3: expected x y z"),
        ("1 2 0 4 2 1 0 0.5 0.1 van", "line 1: expected x y z"),
        ("1 2 0 4 2 1 0 van 0.9", "line 1: expected x y z"),
        ("1,2,0,4,2,1,0,van,checked", "line 1: expected x y z"),
        ("1 2 0 4 2 1 90 van", "line 1: the heading must be in radians"),
        ("1 2 0 4 0 1 0 van", "line 1: sizes must be positive"),
        ("x y z h w l yaw name\n" + LINES, "line 1: the columns must be in the order"),
        ("#DIV/0!,2,0,4,2,1,0,van\n" + LINES, "line 1: expected x y z"),
        ("Not found", "line 1: expected x y z"),
    ],
)
def test_a_broken_label_is_named_at_once(tmp_path, lines, message):
    with pytest.raises(ValueError, match=rf"a\.txt, {message}"):
        BoxFolder(folder(tmp_path, lines=lines))


@pytest.mark.parametrize("width", [3, 4, 5, 6])
def test_the_width_of_raw_scans_comes_from_the_files(tmp_path, width):
    scan = torch.cat([SCAN, torch.rand(len(SCAN), 2)], 1)[:3000, :width].contiguous()
    frames = BoxFolder(folder(tmp_path, scan=scan))
    assert frames.columns == width and frames[0].points.equal(scan)


def test_scans_of_other_formats_must_share_their_features(tmp_path):
    folder(tmp_path, "ab")
    for name, fields in (("a", ["ring", "intensity"]), ("b", ["intensity"])):
        (tmp_path / f"points/{name}.bin").unlink()
        write_points(
            tmp_path / f"points/{name}.ply", SCAN[:, :3], dict.fromkeys(fields, SCAN[:, 3])
        )
    assert BoxFolder(tmp_path).features == ("intensity", "ring")
    with pytest.raises(ValueError, match=r"b\.ply has no ring"):
        BoxFolder(tmp_path)[1]
    assert BoxFolder(tmp_path, features=["intensity"])[1].points.equal(SCAN)


def test_a_name_keeps_its_number(tmp_path):
    lines = '1 2 0 4 2 1 0 Pole #1\n1 2 0 4 2 1 0 "Pole #2" # leaning\n'
    assert BoxFolder(folder(tmp_path, lines=lines)).class_names == ("Pole #1", "Pole #2")


def test_survey_coordinates_are_not_rounded_in_silence(tmp_path):
    (folder(tmp_path) / "points/a.bin").unlink()
    write_points(tmp_path / "points/a.ply", SCAN[:, :3].double() + 1000)
    assert (BoxFolder(tmp_path)[0].points - 1000 - SCAN[:, :3]).abs().max() < 1e-4
    write_points(tmp_path / "points/a.ply", SCAN[:, :3].double() + 4e6)
    with pytest.raises(ValueError, match=r"a\.ply lies too far from the origin"):
        BoxFolder(tmp_path)[0]


def test_splits_and_missing_files(tmp_path):
    def splits():
        return ["".join(BoxFolder(tmp_path, split).frame_ids) for split in ("train", "val")]

    folder(tmp_path, "12345")
    assert splits() == ["1234", "5"]
    (tmp_path / "ImageSets/val.txt").write_text("002\n")
    assert splits() == ["1345", "2"]
    with pytest.warns(UserWarning, match=r"found are: van \(5\), Traffic cone"):
        BoxFolder(tmp_path, class_names=["Car"])
    (tmp_path / "labels/2.txt").unlink()
    with pytest.raises(FileNotFoundError, match=r"such as 2\.txt"):
        BoxFolder(tmp_path, "val")


def test_objects_of_every_class_are_pasted():
    boxes = torch.tensor([[5.0 * k, 0, 0, 1, 1, 1, 0] for k in range(6)])
    scene = SimulatedStreets(1, columns=1)[0]
    frame = scene._replace(points=boxes[:, :4].repeat(5, 1), boxes=boxes, classes=torch.arange(6))
    pasted = ObjectBank([frame]).paste(torch.ones(1, 4), boxes[:0], frame.classes[:0])
    assert sorted(pasted.classes.tolist()) == list(range(6))

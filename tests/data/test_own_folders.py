"""Folders in a public data set's layout that hold somebody's own data."""

import math
import warnings

import numpy as np
import pytest
import torch

import torchsparse3d as ts3
from torchsparse3d.data import (
    Kitti,
    KittiCalibration,
    MeshShapes,
    ObjectBank,
    PairedShapes,
    SemanticKitti,
    write_kitti_labels,
    write_points,
)
from torchsparse3d.data.kitti_labels import read_kitti_labels

AXES = np.array([[0, -1, 0], [0, 0, -1], [1, 0, 0.0]])
CAR = "Car 0 0 -0.1 0 0 50 50 1.5 1.6 4 2 1.7 20 0"
SCAN = ts3.data.SimulatedStreets(1, beams=16, columns=512, field_of_view=60)[0].points.numpy()
TETRAHEDRON = "OFF\n4 4 0\n0 0 0\n2 0 0\n0 3 0\n0 0 4\n3 0 1 2\n3 0 1 3\n3 0 2 3\n3 1 2 3\n"

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content.tobytes())


def kitti(root, name="000007", scan=SCAN, labels=CAR, centre=(600, 180), rotation=AXES):
    to_camera = " ".join(map(str, np.pad(rotation, ((0, 0), (0, 1))).ravel()))
    write(
        root / f"training/calib/{name}.txt",
        f"P2: 700 0 {centre[0]} 0 0 700 {centre[1]} 0 0 0 1 0\nR0_rect: 1 0 0 0 1 0 0 0 1\n"
        f"Tr_velo_to_cam: {to_camera}",
    )
    write(root / f"training/label_2/{name}.txt", labels)
    write(root / f"training/velodyne/{name}.bin", scan)
    write(root / "ImageSets/train.txt", name)
    return root


def semantic(root, scan=SCAN, ids=(40,), sequence="00"):
    write(root / sequence / "velodyne/000000.bin", scan)
    write(root / sequence / "labels/000000.label", np.resize(np.array(ids, "<u4"), len(scan)))
    return root


def either(layout, root, scan, **options):
    if layout == "kitti":
        return Kitti(kitti(root, scan=scan), camera_view=False, **options)
    return SemanticKitti(semantic(root, scan), **options)


@pytest.mark.parametrize("layout", ["kitti", "semantic"])
@pytest.mark.parametrize("width", [3, 5, 6, 8])
def test_scans_of_another_width_are_refused_until_it_is_given(tmp_path, layout, width):
    extra = np.random.default_rng(0).random((len(SCAN), 4), np.float32) * [64, 1, 1, 1]
    scan = np.column_stack([SCAN, extra]).astype("<f4")[: len(SCAN) // 4 * 4, :width]
    with pytest.raises(ValueError, match=f"columns={width}"):
        either(layout, tmp_path, scan)[0]
    assert either(layout, tmp_path, scan, columns=width)[0].points.tolist() == scan.tolist()


@pytest.mark.parametrize("layout", ["kitti", "semantic"])
def test_doubles_are_refused_and_named_columns_are_put_in_order(tmp_path, layout):
    with pytest.raises(ValueError, match="float64"):
        either(layout, tmp_path, SCAN.astype("f8") * 1.001)[0]
    scan = np.column_stack([np.ones(len(SCAN), "f4"), SCAN])
    points = either(layout, tmp_path, scan, columns=["ring", "x", "y", "z", "intensity"])[0].points
    assert points.tolist() == np.roll(scan, -1, 1).tolist()
    with pytest.warns(UserWarning, match="no finite point"):
        either(layout, tmp_path, SCAN[:0])[0]


def test_labels_tell_the_width_of_a_scan_too_short_to_judge(tmp_path):
    with pytest.raises(ValueError, match="pass columns=5"):
        SemanticKitti(semantic(tmp_path, np.ones((8, 5), "f4")))[0]


@pytest.mark.parametrize("name", ["000007.jpg", "000007.JPEG", "000007.bmp", "000008.png"])
def test_the_size_of_any_image_is_read(tmp_path, name):
    image = pytest.importorskip("PIL.Image").new("L", (1920, 1080))
    (kitti(tmp_path, centre=(960, 540)) / "training/image_2").mkdir()
    image.save(tmp_path / "training/image_2" / name)
    frame = Kitti(tmp_path)[0]
    assert frame.calibration.image_size == (1920, 1080) and len(frame.points) == len(SCAN)


def test_an_assumed_size_that_does_not_suit_the_camera_is_reported(tmp_path):
    kitti(tmp_path, centre=(960, 540))
    with pytest.warns(UserWarning, match="image_size=") as caught:
        Kitti(tmp_path)[0]
    assert f"only 0 of the {len(SCAN):,} points" in str(caught[-1].message)
    with pytest.warns(UserWarning, match=r"\(960, 540\)"):
        KittiCalibration.read(tmp_path / "training/calib/000007.txt")
    assert len(Kitti(tmp_path, image_size=(1920, 1080))[0].points) == len(SCAN)


def test_a_scan_behind_the_camera_is_reported(tmp_path):
    with pytest.warns(UserWarning, match="only 0 of"):
        Kitti(kitti(tmp_path, scan=-SCAN))[0]


@pytest.mark.parametrize("names", [["Vehicle"], ["Vehicle", "Pedestrian", "Cyclist"], ["Van"], []])
def test_labels_of_other_classes_are_listed(tmp_path, names):
    kitti(tmp_path, labels="\n".join(CAR.replace("Car", name) for name in names))
    with pytest.warns(UserWarning, match=f"found are: {names[0] if names else 'none'}"):
        Kitti(tmp_path)
    if names:
        assert Kitti(tmp_path, class_names=names)[0].classes.tolist() == list(range(len(names)))


def test_a_foreign_class_beside_kitti_s_is_named(tmp_path):
    names = ("Car", "Pedestrian", "Cyclist", "Van", "SUV")
    kitti(tmp_path, labels="\n".join(CAR.replace("Car", name) for name in names))
    with pytest.warns(UserWarning, match="labels named SUV"):
        Kitti(tmp_path)[0]


@pytest.mark.parametrize(
    "label, result, message",
    [
        (CAR.replace("Car", "Bus"), CAR.replace("Car", "Bus"), r"are: Bus \(1\)"),
        (CAR, CAR.replace("Car", "Vehicle"), r"results in .* are: Vehicle \(1\)"),
        ("", CAR, "labels in .* are: none"),
        (CAR.replace("Car 0 0", "Car 0 3"), CAR, "no label in .* counts"),
        (CAR, CAR.replace("50 50", "0.4 0.4"), "no result in .* counts"),
    ],
)
def test_kitti_ap_says_why_it_scores_nothing(tmp_path, label, result, message):
    write(tmp_path / "labels/0.txt", label)
    write(tmp_path / "results/0.txt", f"{result} 0.9")
    with pytest.warns(UserWarning, match=message):
        ts3.metrics.kitti_ap(tmp_path / "labels", tmp_path / "results", ["0"])


@pytest.mark.parametrize("ids", [(0,), (0, 1), (*[0] * 99, 10)])
def test_semantic_labels_that_are_nearly_all_ignored_are_listed(tmp_path, ids):
    with pytest.warns(UserWarning, match=r"ids found are: 0 \("):
        SemanticKitti(semantic(tmp_path, ids=ids))[0]


def test_nothing_comes_up_empty_in_silence(tmp_path):
    with pytest.warns(UserWarning, match="empty"):
        Kitti(kitti(tmp_path), [])
    with pytest.warns(UserWarning, match="empty"):
        SemanticKitti(semantic(tmp_path), [])
    with pytest.warns(UserWarning, match="only 0 of 1 objects"):
        ObjectBank([Kitti(tmp_path)[0]._replace(classes=torch.tensor([-1]))])
    (tmp_path / "training/label_2").rename(tmp_path / "training/label_02")
    with pytest.warns(UserWarning, match="no frame has a box"):
        Kitti(tmp_path)
    (tmp_path / "00/labels").rename(tmp_path / "00/label")
    with pytest.warns(UserWarning, match="no point there has a label"):
        SemanticKitti(tmp_path, [0])


@pytest.mark.parametrize(
    "name, listed",
    [
        ("001", "001"),
        ("001", "1"),
        ("0000000012", "12.bin"),
        ("1541962107.100241", "1541962107.100241"),
        ("2011_09_26-0005", "frame_id\n2011_09_26-0005.bin"),
    ],
)
def test_frames_have_any_names(tmp_path, name, listed):
    write(kitti(tmp_path, name) / "ImageSets/train.txt", listed)
    for split in ("train", [name], None):
        assert [frame.frame_id for frame in Kitti(tmp_path, split)] == [name]


def test_an_id_that_fits_two_frames_is_refused(tmp_path):
    kitti(kitti(tmp_path, "01"), "001")
    assert Kitti(tmp_path, ["01"]).frame_ids == ["01"]
    with pytest.raises(ValueError, match="1 could be any of 001, 01"):
        Kitti(tmp_path, [1])


def test_sequences_have_any_names_and_scans_any_case(tmp_path):
    for name in ("1", "002", "yard"):
        semantic(tmp_path, sequence=name)
    (tmp_path / "1/velodyne/000000.bin").rename(tmp_path / "1/velodyne/000000.BIN")
    assert len(SemanticKitti(tmp_path)) == 3
    assert SemanticKitti(tmp_path, [1, 2]).sequences == ("1", "002")


@pytest.mark.parametrize("yaw, pitch", [(4.9, 0), (0, 7), (90, 0), (-170, 20)])
def test_headings_are_exact_for_a_turned_camera(tmp_path, yaw, pitch):
    (a, b), (c, d) = ((math.cos(t), math.sin(t)) for t in np.radians([yaw, pitch]))
    turn = np.array([[c, 0, -d], [0, 1, 0], [d, 0, c]]) @ [[a, b, 0], [-b, a, 0], [0, 0, 1]]
    rotation, lines, boxes = AXES @ turn, [], []
    for heading in (-3, -0.8, 0.3, 2.2):
        x, _, z = rotation @ [math.cos(heading), math.sin(heading), 0]
        place = " ".join(map(str, rotation @ [20 * a, 20 * b, -1.5]))
        lines.append(f"Car 0 0 0 0 0 50 50 1.5 1.6 4 {place} {math.atan2(-z, x)}")
        boxes.append([20 * a, 20 * b, -0.75, 4, 1.6, 1.5, heading])
    kitti(tmp_path, labels="\n".join(lines), rotation=rotation)
    frame = Kitti(tmp_path, camera_view=False)[0]
    np.testing.assert_allclose(frame.boxes, boxes, atol=1e-5)
    write_kitti_labels(tmp_path / "again.txt", frame.boxes, frame.classes, frame.calibration)
    again, wanted = read_kitti_labels(tmp_path / "again.txt"), [float(n.split()[-1]) for n in lines]
    np.testing.assert_allclose(again.rotation_y, wanted, atol=1e-4)
    np.testing.assert_allclose(again.alpha, wanted, atol=1e-4)  # the boxes are straight ahead


def pair(root, name, points, suffix=".ply"):
    for side in ("partial", "complete"):
        write_points(root / side / f"{name}{suffix}", points)


def test_shapes_are_found_through_links_and_in_tables(tmp_path):
    root = tmp_path / "pairs"
    pair(root, "chairs/a", torch.rand(9, 3))
    pair(root, "chairs/b", torch.rand(9, 3), ".csv")
    pair(tmp_path / "elsewhere", "c", torch.rand(9, 3))
    for side in ("partial", "complete"):
        (root / side / "lamps").symlink_to(tmp_path / "elsewhere" / side)
        (root / side / "chairs/up").symlink_to(root / side)
    assert [shape.name for shape in PairedShapes(root)] == ["chairs/a", "chairs/b", "lamps/c"]
    (root / "partial/chairs/a.ply").unlink()
    with pytest.warns(UserWarning, match=r"a\.ply, have no scan"):
        PairedShapes(root)
    (tmp_path / "elsewhere").rename(tmp_path / "moved")
    with pytest.raises(FileNotFoundError, match="lamps links to"):
        PairedShapes(root)


def test_meshes_are_found_through_links_and_those_left_out_are_counted(tmp_path):
    write(tmp_path / "meshes/a.off", TETRAHEDRON)
    write(tmp_path / "elsewhere/b.off", TETRAHEDRON)
    (tmp_path / "meshes/more").symlink_to(tmp_path / "elsewhere")
    assert len(MeshShapes(tmp_path / "meshes", views=1)) == 2
    write(tmp_path / "meshes/c.fbx", "")
    write_points(tmp_path / "meshes/d.ply", torch.rand(9, 3))
    with pytest.warns(UserWarning, match=r"2 files, such as .*c\.fbx, are left out"):
        MeshShapes(tmp_path / "meshes")


def test_pairs_in_survey_coordinates_keep_their_precision(tmp_path):
    far = torch.rand(500, 3, dtype=torch.float64) * 2 + torch.tensor([5e5, 5e6, 100])
    pair(tmp_path, "far", far)
    for cloud in PairedShapes(tmp_path, partial_size=500, complete_size=500)[0][:2]:
        assert cloud[:, 1].sort().values.equal(far[:, 1].sort().values)
    pair(tmp_path, "a-near-one", far - far[0])
    assert PairedShapes(tmp_path)[0].partial.dtype == torch.float32
    with pytest.raises(ValueError, match=r"far\.ply .* dtype=torch\.float64"):
        PairedShapes(tmp_path)[1]
    assert len(PairedShapes(tmp_path, dtype=torch.float64)[1].complete[:, 1].unique()) == 500


def test_a_far_scan_of_a_near_shape_and_unread_formats(tmp_path):
    pair(tmp_path, "a", near := torch.rand(500, 3, dtype=torch.float64))
    write_points(tmp_path / "partial/a.ply", near + 5e6)
    assert len(PairedShapes(tmp_path)[0].partial[:, 1].unique()) == 500
    pair(tmp_path, "b", near, ".obj")
    with pytest.warns(UserWarning, match=r"b\.obj, are left out"):
        PairedShapes(tmp_path)


@pytest.mark.parametrize("link", ["02", "01/labels"])
def test_a_sequence_behind_a_broken_link_is_missed(tmp_path, link):
    write(semantic(tmp_path) / "01/velodyne/000000.bin", SCAN)
    (tmp_path / link).symlink_to(tmp_path / "unmounted")
    with pytest.raises(FileNotFoundError, match=f"{link} links to"):
        SemanticKitti(tmp_path)
    assert len(SemanticKitti(tmp_path, [0])) == 1


def test_rotations_in_degrees_are_reported(tmp_path):
    with pytest.warns(UserWarning, match="must be in radians"):
        Kitti(kitti(tmp_path, labels=CAR.removesuffix("0") + "90"))[0]


def test_the_real_data_sets_raise_no_warning(real_data):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert len(list(Kitti(real_data("kitti"), "trainval"))) == 44
        assert len(list(SemanticKitti(real_data("semantickitti")))) == 4


def test_a_label_map_and_submission_files(tmp_path):
    scans = SemanticKitti(semantic(tmp_path, ids=(60, 252, 0)))
    path = scans.write_prediction(tmp_path / "out", 0, scans[0].labels)
    assert path == tmp_path / "out/sequences/00/predictions/000000.label"
    assert np.fromfile(path, "<u4")[:3].tolist() == [40, 10, 0]
    own = SemanticKitti(semantic(tmp_path, ids=(0, 7, 3, 40)), label_map={"a": [0], "b": [3, 7]})
    assert own.label_names == ("a", "b") and own[0].labels[:4].tolist() == [0, 1, 1, -1]
    with pytest.raises(ValueError, match="the id 3 twice"):
        SemanticKitti(tmp_path, label_map={"a": [3], "b": [3]})

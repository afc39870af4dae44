import re

import numpy as np
import pytest
import torch
from example_runs import call_main

import torchsparse3d as ts3
from torchsparse3d.data import PointCloud, read_points, write_points
from torchsparse3d.tasks import Segmenter

pytestmark = pytest.mark.no_sanitizer
TINY = {"preset": "small", "width": 0.125}
CLASSES = "ground=2,plants=3+4,building=6"
FAR = torch.tensor([6.5e5, 5.2e6, 900], dtype=torch.float64)


def village(seed=0, side=40, density=3):
    """A slope with a house and a bush in every square of ten metres, in survey coordinates."""
    xyz = torch.rand(density * side**2, 3, generator=torch.Generator().manual_seed(seed)).double()
    xyz[:, :2] *= side
    house, bush = (((xyz[:, :2] % 10 - middle).abs() < 2).all(1) for middle in (2.5, 7.5))
    classes = torch.where(house, 6, torch.where(bush, 3 + (xyz[:, 2] > 0.5), 2)).to(torch.uint8)
    classes[::50] = 7
    xyz[:, 2] = 0.1 * xyz[:, 0] + 4 * house + bush * (0.5 + 2 * xyz[:, 2])
    intensity = (9000 + 5000 * (xyz[:, 1] * 99).sin()).int()
    fields = {"intensity": intensity, "classification": classes, "gps_time": xyz[:, 0] + 3e8}
    return PointCloud((xyz + FAR).round(decimals=2), fields)


def truth(cloud):
    return torch.tensor([-1, -1, 0, 1, 1, -1, 2, -1])[cloud.classification.long()]


@pytest.fixture(autouse=True)
def no_pictures(monkeypatch):
    monkeypatch.setattr("torchsparse3d.pictures.draw", lambda *args, **options: None)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    pytest.importorskip("lazrs")
    root = tmp_path_factory.mktemp("survey")
    write_points(root / "data/tile.laz", village())
    task = Segmenter.from_data(root / "data", classes=CLASSES, tile_size=12, device="cpu", **TINY)
    return root, task.fit(root / "data", steps=40, lr=0.03, out=root)


def test_it_learns_a_survey_and_scores_a_strip_that_it_did_not_see(trained):
    root, scores = trained
    task = ts3.tasks.load(root / "checkpoint.pt")
    assert task.class_names == ("ground", "plants", "building") and task.features == ("intensity",)
    assert scores["miou"] > 0.8 and task.evaluate(root / "data", split="val") == scores
    seen, unseen = (
        task.dataset(root / "data", split)[0].labels != -2 for split in ("train", "val")
    )
    assert (seen != unseen).all() and unseen.mean() == pytest.approx(0.2, abs=0.01)
    assert np.ptp(village().xyz.numpy()[unseen, :2], axis=0).min() < 9


def test_every_way_to_predict_agrees(trained, tmp_path, device):
    laspy = pytest.importorskip("laspy")
    checkpoint, scan = trained[0] / "checkpoint.pt", tmp_path / "new.laz"
    write_points(scan, village(1))
    options = ["--scan", scan, "--out", tmp_path, "--device", device]
    call_main("segment", "--checkpoint", checkpoint, *options)
    labels, cloud = torch.from_numpy(np.load(tmp_path / "new-labels.npy")), read_points(scan)
    assert (labels == truth(cloud)).float().mean() > 0.9
    task = ts3.tasks.load(checkpoint, device)
    for given in (scan, cloud, torch.column_stack([cloud.xyz, cloud.intensity])):
        assert task.predict(given).equal(labels)
    before, after = laspy.read(scan), laspy.read(tmp_path / "new-labelled.laz")
    assert np.array_equal(after.classification, np.array([2, 3, 6])[labels])
    after.classification = before.classification
    assert after.points.array.tobytes() == before.points.array.tobytes()
    assert read_points(tmp_path / "new-labelled.laz").header == cloud.header


def test_tiles_leave_no_seams_and_need_no_order(trained, monkeypatch):
    task, cloud = ts3.tasks.load(trained[0] / "checkpoint.pt"), village(2, side=110)
    cloud.xyz[5] = torch.nan
    whole = task.predict(cloud)
    assert (whole < 0).nonzero().tolist() == [[5]]
    monkeypatch.setattr("torchsparse3d.tasks._tiles._FEWEST_TILE_CELLS", 2)
    monkeypatch.setattr("torchsparse3d.tasks._tiles._ROWS_AT_ONCE", 5000)
    order = torch.randperm(len(cloud))
    moved = PointCloud(cloud.xyz[order] - FAR, cloud[order].fields)
    assert (task.predict(moved) != whole[order]).float().mean() < 0.01
    monkeypatch.setattr("torchsparse3d.tasks._tiles._MOST_TILE_POINTS", 30_000)
    thinned = task.predict(cloud)
    assert (thinned < 0).sum() == 1 and (thinned == whole).float().mean() > 0.9
    assert task.predict(cloud[:0]).shape == (0,)


@pytest.mark.parametrize("name", ["Topography.laz", "ign_870000_6618000.las"])
def test_a_real_tile_keeps_all_but_its_labels(tmp_path, real_data, monkeypatch, name):
    pytest.importorskip("lazrs")
    monkeypatch.setattr("torchsparse3d.data.files._las_parts._POINTS_AT_ONCE", 20_000)
    path = real_data("survey") / name
    task = Segmenter.from_data(path, device="cpu", **TINY)
    indices, labelled = task.predict_file(path, tmp_path)
    before, after = read_points(path), read_points(labelled)
    values = np.array(list(map(int, task.class_names)))
    assert np.array_equal(after.fields.pop("classification"), values[np.load(indices)])
    assert after.header == before.header and after.xyz.equal(before.xyz)
    assert all(field.equal(before[key]) for key, field in after.fields.items())


@pytest.mark.parametrize("suffix", [".ply", ".pcd", ".csv", ".npz"])
def test_other_formats_keep_their_fields(trained, tmp_path, suffix):
    task, cloud = ts3.tasks.load(trained[0] / "checkpoint.pt"), village(side=12)
    cloud.xyz[0] = torch.nan
    write_points(tmp_path / f"a{suffix}", PointCloud(cloud.xyz - FAR, cloud.fields))
    before = read_points(tmp_path / f"a{suffix}")
    indices, labelled = task.predict_file(tmp_path / f"a{suffix}", tmp_path)
    after = read_points(labelled)
    assert {k: v.dtype for k, v in after.fields.items()} == {
        k: v.dtype for k, v in before.fields.items()
    }
    assert after.classification.tolist() == [7, *np.array([2, 3, 6])[np.load(indices)[1:]]]
    assert after.gps_time.equal(before.gps_time) and after.xyz[1:].equal(before.xyz[1:])


def test_classes_may_be_words_and_files_may_be_split(tmp_path, capsys):
    for name in ("train/a", "train/b", "val/c"):
        cloud = village(side=10)
        kinds = np.where(cloud.classification == 2, "floor", "thing")
        write_points(tmp_path / f"{name}.csv", cloud.xyz, {"Kind": kinds})
    options = ["--preset", "small", "--width", 0.125, "--steps", 1, "--out", tmp_path / "run"]
    options += ["--data", tmp_path, "--label-field", "Kind", "--resume", "auto"]
    for _ in range(2):
        call_main("segment", *options)
    printed = capsys.readouterr().out
    assert re.search(r"Classes: floor, thing\n.*none\nVoxel size.*\nTraining on 2 files\n", printed)
    assert printed.count("Resuming after step 1") == 1
    task = ts3.tasks.load(tmp_path / "run/checkpoint.pt")
    assert {*read_points(task.predict_file(tmp_path / "val/c.csv", tmp_path)[1]).kind} <= {
        "floor",
        "thing",
    }


def test_every_fifth_file_is_held_out(tmp_path):
    for name in "abcdef":
        write_points(tmp_path / f"{name}.ply", village(side=10))
    task = Segmenter.from_data(tmp_path, **TINY)
    names = [
        "".join(p.stem for p in task.dataset(tmp_path, s).paths) for s in ("train", "val", None)
    ]
    assert names == ["abcdf", "e", "abcdef"] and task.class_names == tuple("23467")


@pytest.mark.parametrize("scale", [0.01, 1, 1000])
def test_the_voxel_size_follows_the_data_s_units(tmp_path, scale):
    cloud = village()
    write_points(tmp_path / "a.ply", PointCloud((cloud.xyz - FAR) * scale, cloud.fields))
    assert Segmenter.from_data(tmp_path, **TINY).voxel_size == pytest.approx(0.7 * scale)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"label_field": "kind"}, "has no kind; it has: intensity, classification, gps_time"),
        ({"label_field": "intensity"}, "from 2 to 256 classes"),
        ({"classes": "water=9"}, r"values of classification are: 2 \("),
        ({"classes": "a=2,b=2"}, "the value 2 twice"),
        ({"classes": "a=2,a=3"}, "each name once"),
        ({"features": ["red"]}, "has no red"),
        ({"features": ["Classification"]}, "cannot be a feature"),
    ],
)
def test_bad_options_are_named_before_training(tmp_path, options, message):
    write_points(tmp_path / "a.ply", village(side=20))
    with pytest.raises(ValueError, match=message):
        Segmenter.from_data(tmp_path, **TINY, **options)


def test_features_unlike_the_training_data_s_are_reported(trained):
    task, cloud = ts3.tasks.load(trained[0] / "checkpoint.pt"), village(side=10)
    with pytest.raises(ValueError, match="has no intensity"):
        task.predict(PointCloud(cloud.xyz))
    with pytest.warns(UserWarning, match="other units"):
        task.predict(PointCloud(cloud.xyz, {"intensity": cloud.intensity // 256}))


@pytest.mark.parametrize("model", ["minkunet", "spvcnn", "ptv3"])
def test_fit_takes_any_data_set_and_goes_on_from_the_present_weights(tmp_path, device, model):
    cloud = village(side=12)
    items = [{"points": cloud.xyz, "labels": truth(cloud)}]
    task = Segmenter.from_data(items, model=model, device=device, **TINY)
    assert task.tile_size and task.class_names == ("0", "1", "2")
    task.fit(items, steps=2, workers=0)
    before, state = [p.clone() for p in task.parameters()], torch.get_rng_state()
    assert task.fit(items, items, steps=1, lr=1e-6, workers=0)["accuracy"] >= 0
    assert 0 < max((a - b).abs().max() for a, b in zip(task.parameters(), before)) < 1e-5
    assert torch.get_rng_state().equal(state)
    task.save(tmp_path / "own.pt")
    assert (
        ts3.tasks.load(tmp_path / "own.pt", device)
        .predict(cloud)
        .equal(task.train().predict(cloud))
    )
    assert task.training


def test_a_scan_s_intensities_may_have_gaps_but_not_words(tmp_path):
    task = Segmenter(["a", "b"], **TINY)
    (tmp_path / "own.csv").write_text("x,y,z,intensity\n1,2,3,nan\n4,5,6,0.5\n")
    with pytest.warns(UserWarning, match="no intensity for 1 points"):
        assert task.predict(tmp_path / "own.csv").min() >= 0
    (tmp_path / "own.csv").write_text("x,y,z,intensity\n1,2,3,high\n")
    with pytest.raises(ValueError, match="intensity must be one number"):
        task.predict(tmp_path / "own.csv")


@pytest.mark.parametrize("suffix", [".bin", ".npy"])
def test_a_new_file_may_lack_the_column_of_labels(tmp_path, suffix):
    cloud = village(side=20)
    xyz, fields = (cloud.xyz - FAR).float(), {"a": cloud.intensity, "b": cloud.classification}
    write_points(tmp_path / f"data/old{suffix}", xyz, fields)
    write_points(tmp_path / f"new{suffix}", xyz, {"a": cloud.intensity})
    task = Segmenter.from_data(tmp_path / "data", columns=[*"xyz", "intensity", "label"], **TINY)
    assert task.predict(tmp_path / f"new{suffix}").equal(
        task.predict(tmp_path / f"data/old{suffix}")
    )
    task.save(tmp_path / "own.pt")
    with pytest.raises(SystemExit, match="needs --data or --scan"):
        call_main("segment", "--checkpoint", tmp_path / "own.pt")


def test_a_voxel_size_in_other_units_is_refused():
    cloud = village(side=12)
    with pytest.raises(ValueError, match=r"voxels of 0\.0005 would have no neighbours"):
        Segmenter.from_data([(cloud.xyz, truth(cloud))], voxel_size=0.0005)

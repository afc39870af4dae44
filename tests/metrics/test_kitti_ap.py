import math
import tarfile

import numpy as np
import pytest
from reference import kitti_ap as reference

from torchsparse3d.metrics import kitti_ap

LEVELS = ("easy", "moderate", "hard")


def thing(place, name="Car", height=50, **fields):
    return {
        "name": name,
        "truncation": 0,
        "occlusion": 0,
        "alpha": 0,
        "image": (100 * place, 100, 100 * place + 60, 100 + height),
        "size": (1.5, 1.6, 4),
        "location": (10 * place, 1.7, 20),
        "ry": 0,
        **fields,
    }


def line(item):
    values = [item["name"], item["truncation"], item["occlusion"], item["alpha"], *item["image"]]
    values += [*item["size"], *item["location"], item["ry"]]
    return " ".join(map(str, values + ([item["score"]] if "score" in item else []))) + "\n"


def written(folder, frames):
    ids = [f"{number:06}" for number in range(len(frames))]
    for side, name in enumerate(("labels", "results")):
        (folder / name).mkdir(exist_ok=True)
        for frame_id, frame in zip(ids, frames):
            (folder / name / f"{frame_id}.txt").write_text("".join(map(line, frame[side])))
    return folder / "labels", folder / "results", ids


def cars(count, found=None, **fields):
    labels = [thing(place, **fields) for place in range(count)]
    return labels, [{**car, "score": 0.9 - i / 1000} for i, car in enumerate(labels[:found])]


def extra(label=None, **fields):
    return [thing(0, label)] if label else [], [thing(0, score=1, **fields)]


# The values are those of OpenPCDet's evaluator.
@pytest.mark.parametrize(
    ("frames", "r40", "r11"),
    [
        ([cars(1)], 0, 9.0909),
        ([cars(10)], 22.5, 27.2727),
        ([cars(40)], 97.5, 90.9091),
        ([cars(41)], 100, 100),
        ([cars(80, 40)], 50, 54.5455),
        ([cars(80), extra()], 98.7654, 98.7654),
        ([cars(80), extra("Truck")], 98.7654, 98.7654),
        ([cars(80), extra("Van")], 100, 100),
        ([cars(80), extra("DontCare")], 98.7654, 98.7654),
        ([cars(80), extra(height=30)], [100, 98.7654, 98.7654], [100, 98.7654, 98.7654]),
        ([cars(80, height=40)], [0, 100, 100], [0, 100, 100]),
        ([([], []), cars(41), ([], [])], 100, 100),
        ([cars(5, 0)], 0, 0),
        ([extra()], 0, 0),
        ([([], [])], 0, 0),
    ],
)
@pytest.mark.filterwarnings("ignore:kitti_ap scores only")
def test_small_cases(tmp_path, frames, r40, r11):
    files = written(tmp_path, frames)
    for points, expected in ((40, r40), (11, r11)):
        ap = kitti_ap(*files, recall_points=points)
        np.testing.assert_allclose([ap["Car"]["3d"][d] for d in LEVELS], expected, atol=1e-4)
        assert ap["Cyclist"]["3d"] == dict.fromkeys(LEVELS, 0)


def crowded_frame(rng):
    """Objects of all kinds in a few spots, so that labels compete for detections."""
    names = ["Car", "Car", "Van", "Pedestrian", "Person_sitting", "Cyclist", "Truck", "DontCare"]

    def near(spot, name, **fields):
        left, top = 100 * spot + rng.normal(0, 4), rng.normal(100, 2)
        return thing(
            spot,
            name,
            image=(left, top, left + 60, top + rng.choice([24, 30, 38, 42, 46, 50, 50])),
            size=np.array([1.5, 1.6, 4]) + rng.normal(0, 0.1, 3),
            location=np.array([3 * spot, 1.7, 20]) + rng.normal(0, 0.15, 3),
            ry=spot + rng.normal(0, 0.1),
            alpha=rng.normal(),
            **fields,
        )

    spots = [(rng.integers(3), rng.choice(names)) for _ in range(rng.integers(10))]
    labels = [
        near(*spot, occlusion=rng.choice([0, 0, 0, 1, 2, 3]), truncation=rng.choice(4) ** 3 / 50)
        for spot in spots
    ]
    guesses = 2 * spots + [(rng.integers(4), rng.choice(names[:6])) for _ in range(4)]
    return labels, [near(*guess, score=rng.integers(-5, 30) / 10) for guess in guesses]


@pytest.mark.parametrize("loose", [False, True])
def test_equals_plain_loops(tmp_path, monkeypatch, loose):
    monkeypatch.setattr("torchsparse3d.metrics._pairs._PAIRS_AT_ONCE", 1000)
    rng = np.random.default_rng(int(loose))
    frames = [crowded_frame(rng) for _ in range(30)]
    ap = kitti_ap(*written(tmp_path, frames), loose=loose)
    for name, overlaps in {
        "Car": (0.7, 0.5),
        "Pedestrian": (0.5, 0.25),
        "Cyclist": (0.5, 0.25),
    }.items():
        for metric in ("2d", "bev", "3d"):
            least = overlaps[loose and metric != "2d"]
            assert ap[name][metric]["hard"] > 0
            for level in LEVELS:
                expected = 100 * reference.curves(frames, name, metric, level, least)[:, 1:].mean(1)
                assert ap[name][metric][level] == pytest.approx(expected[0], abs=1e-9)
                if metric == "2d":
                    assert ap[name]["aos"][level] == pytest.approx(expected[1], abs=1e-9)


@pytest.mark.no_sanitizer
def test_equals_the_development_kit(tmp_path, real_data):
    folder = real_data("kitti/eval")
    for archive in ("label_2_all.tar.xz", "devkit_car/results.tar.xz"):
        with tarfile.open(folder / archive) as files:
            for member in filter(tarfile.TarInfo.isfile, files):
                (tmp_path / member.name).parent.mkdir(exist_ok=True)
                (tmp_path / member.name).write_bytes(files.extractfile(member).read())
    ap = kitti_ap(tmp_path / "label_2", tmp_path / "data", [f"{i:06}" for i in range(7480)])
    stats = {"2d": "detection", "bev": "detection_ground", "3d": "detection_3d"}
    for metric, name in {**stats, "aos": "orientation"}.items():
        curves = np.loadtxt(folder / f"devkit_car/stats_car_{name}.txt")
        found = [ap["Car"][metric][level] for level in LEVELS]
        np.testing.assert_allclose(found, 100 * curves[:, 1:].mean(1), rtol=0, atol=1e-3)


def test_unknown_alpha_has_no_orientation_score(tmp_path):
    ap = kitti_ap(*written(tmp_path, [cars(41, alpha=-10)]))["Car"]
    assert ap["2d"]["easy"] == 100 and math.isnan(ap["aos"]["easy"])


def test_files_without_image_boxes_score_nothing_and_say_why(tmp_path):
    with pytest.warns(UserWarning, match="no (label|result) in .* has an image box") as caught:
        ap = kitti_ap(*written(tmp_path, [cars(41, image=(0, 0, 0, 0))]))
    assert ap["Car"]["3d"]["easy"] == 0 and len(caught) == 2


def test_errors_say_where(tmp_path):
    labels, results, ids = written(tmp_path, [cars(3), cars(3)])
    for bad, error, message in [
        ("000000", TypeError, "frame_ids must be a list"),
        ([0], TypeError, r"frame_ids\[0\]"),
        ([], ValueError, "at least one"),
        (ids + ids[1:], ValueError, "'000001' comes 2 times"),
        (["000007"], FileNotFoundError, "no label file .*000007.txt"),
    ]:
        with pytest.raises(error, match=message):
            kitti_ap(labels, results, bad)
    with pytest.raises(ValueError, match="recall_points"):
        kitti_ap(labels, results, ids, recall_points=41)
    with pytest.raises(ValueError, match=r"000000\.txt has no scores"):
        kitti_ap(results, labels, ids)
    path = results / "000001.txt"
    path.write_text(path.read_text() + "Car 0 0 0 1 2 3\n")
    with pytest.raises(ValueError, match=r"000001\.txt, line 4"):
        kitti_ap(labels, results, ids)
    path.unlink()
    with pytest.raises(FileNotFoundError, match=r"no result file .*000001\.txt"):
        kitti_ap(labels, results, ids)

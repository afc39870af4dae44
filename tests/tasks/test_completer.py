import pytest
import torch

import torchsparse3d as ts3
from torchsparse3d.tasks import Completer

pytestmark = pytest.mark.no_sanitizer
TINY = {"preset": "small", "resolution": 16, "width": 0.125, "points": 256, "emd_points": 32}
SHAPES = ts3.data.ProceduralShapes(5, partial_size=300, complete_size=400)


def pairs(root, change):
    for number, shape in enumerate(SHAPES):
        for side in ("partial", "complete"):
            ts3.data.write_points(root / side / f"{number}.ply", change(getattr(shape, side)))
    return root


def test_pairs_score_alike_at_any_scale_place_and_up_axis(tmp_path):
    far = torch.tensor([5e8, 4e9, 0], dtype=torch.float64)
    plain = pairs(tmp_path / "plain", lambda points: points * 8)
    survey = pairs(tmp_path / "survey", lambda points: points.double().roll(1, 1) * 2048 + far)
    expected, scores = Completer(**TINY).evaluate(plain), Completer(up="z", **TINY).evaluate(survey)
    assert scores["input"] == pytest.approx(expected["input"], rel=0.02)
    assert scores["cd_l1"] == pytest.approx(expected["cd_l1"], rel=0.02)
    assert 0.01 < scores["input"]["cd_l1"] < 0.1


def test_a_folder_of_pairs_trains_and_the_checkpoint_keeps_its_up_axis(tmp_path, device):
    task, data = Completer(up="z", **TINY), pairs(tmp_path / "pairs", lambda points: points)
    names = [sorted(s.name for s in task.dataset(data, split)) for split in ("train", "val")]
    assert names == [["1", "2", "3"], ["0", "4"]]
    task.fit(data, steps=2, batch_size=2, device=device, workers=0, out=tmp_path)
    loaded, scan = ts3.tasks.load(tmp_path / "checkpoint.pt", device), SHAPES[0].partial
    assert loaded.predict(scan).equal(task.predict(scan, up="z"))
    assert not loaded.predict(scan).equal(task.predict(scan, up="y"))
    assert ts3.tasks.load(tmp_path / "checkpoint.pt", points=99).predict(scan).shape == (99, 3)


def test_meshes_are_turned_about_their_own_up_axis(tmp_path):
    (tmp_path / "a.off").write_text("OFF\n3 1 0\n0 0 0\n1 0 0\n0 0 9\n3 0 1 2\n")
    for shape in ts3.data.MeshShapes(tmp_path, views=3, up="z", partial_size=64, complete_size=999):
        assert (shape.complete.amax(0) - shape.complete.amin(0))[2] > 0.9

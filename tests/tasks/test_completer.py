import math

import pytest
import torch

import torchsparse3d as ts3
from torchsparse3d.tasks import Completer
from torchsparse3d.tasks._poses import aligned_pose, tilted_pose
from torchsparse3d.tasks._training import _orthogonalised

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


def test_a_box_gets_one_pose_at_any_heading(device):
    faces = torch.rand(3, 600, 3, dtype=torch.float64)
    for axis in range(3):
        faces[axis, :, axis] = 0
    box = faces.flatten(0, 1) * torch.tensor([3, 1, 2])
    headings = torch.arange(8, dtype=torch.float64) * math.radians(43.5)
    plan = torch.complex(box[:, 0], box[:, 2]) * torch.exp(1j * headings)[:, None]
    scans = torch.stack([plan.real, box[:, 1].expand(8, -1), plan.imag], 2).to(device) + 1e6
    scans[:, 0, 0] = math.inf
    pose = aligned_pose(scans)
    aligned = pose.into(scans)[:, 1:]
    assert (aligned.cpu() - (box[1:] - box[1:].mean(0))).abs().max() < 0.07  # a step is 1.5 degrees
    assert (pose.out_of(aligned) - scans[:, 1:]).abs().max() < 1e-8


def test_a_tilt_is_a_rotation_of_at_most_its_angle(device):
    axes = tilted_pose(torch.zeros(900, 1, 3, device=device), 40).axes.cpu()
    assert (axes @ axes.mT - torch.eye(3)).abs().max() < 1e-5 and axes.det().min() > 0
    angles = axes[:, 1, 1].clamp(max=1).acos().rad2deg()
    assert 35 < angles.max() < 40.01 and 200 < (angles > 0).sum() < 400


def test_an_orthogonalised_step_keeps_the_singular_vectors_and_evens_the_values(device):
    momentum = torch.randn(8, 4, 3, 3, 3) * torch.logspace(-5, -4, 8)[:, None, None, None, None]
    u, _, vh = torch.linalg.svd(momentum.flatten(1), full_matrices=False)
    step = _orthogonalised(momentum.to(device)).float().cpu().flatten(1) / (0.2 * 108**0.5)
    values = u.T @ step @ vh.T
    assert (values.diag() - 0.9).abs().max() < 0.32
    assert (values - values.diag().diag()).abs().max() < 0.1


@pytest.mark.parametrize("refine", [0, 1])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, refine):
    whole, broken, resumed = (Completer(refine=refine, tilt=30, **TINY) for _ in range(3))
    whole.fit(SHAPES, steps=4, batch_size=2)

    def stop(module, inputs):
        if (tmp_path / "checkpoint.pt").exists():
            raise InterruptedError

    broken.register_forward_pre_hook(stop)
    with pytest.raises(InterruptedError):
        broken.fit(SHAPES, steps=4, batch_size=2, save_every=2, out=tmp_path)
    resumed.fit(SHAPES, resume=True, out=tmp_path)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    first = Completer(refine=refine, **TINY).network.stem[0].weight
    assert (whole.network.stem[0].weight - first).abs().max() > 1e-3

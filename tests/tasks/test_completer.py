import math

import pytest
import torch

import torchsparse3d as ts3
import torchsparse3d.nn.functional as F
from torchsparse3d.tasks import Completer
from torchsparse3d.tasks._flaws import flawed
from torchsparse3d.tasks._poses import aligned_pose, levelled_pose, tilted_pose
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
    box = box_faces(600)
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
    whole, broken, resumed = (
        Completer(refine=refine, tilt=30, flaws=True, **TINY) for _ in range(3)
    )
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


def box_faces(count):
    """Three faces of a box of 3 by 1 by 2."""
    faces = torch.rand(3, count, 3, dtype=torch.float64)
    for axis in range(3):
        faces[axis, :, axis] = 0
    return (faces.flatten(0, 1) * torch.tensor([3, 1, 2]))[torch.randperm(3 * count)]


def test_a_tilted_box_is_stood_up(device):
    tilts = tilted_pose(torch.zeros(18, 1, 3), 40).axes.double()
    scans = (box_faces(300) @ tilts.mT + 1e6).to(device)
    scans[:, 0, 0] = math.inf
    level = levelled_pose(scans, 40)
    assert tilts[:, 1, 1].min() < math.cos(0.3)
    assert (level.axes.cpu() @ tilts)[:, 1, 1].min() > math.cos(math.radians(3))
    aligned = aligned_pose(level.into(scans))
    both = level.then(aligned).into(scans)[:, 1:]
    assert (both - aligned.into(level.into(scans))[:, 1:]).abs().max() < 1e-3


def test_a_ball_is_left_as_it_stands(device):
    ball = torch.nn.functional.normalize(torch.randn(4, 2048, 3, device=device), dim=2)
    assert levelled_pose(ball, 40).axes[:, 1, 1].min() > math.cos(math.radians(12))


def test_flaws_take_parts_away_and_move_the_rest_little(device):
    scans = SHAPES[0].partial.expand(200, -1, -1).to(device)
    nearest = F.nn_distance(flawed(scans), scans)
    assert nearest.dist1.sqrt().mean() < 0.004 and nearest.dist1.max() < 0.08**2
    lost = (nearest.dist2 > 0.025**2).float().mean(1)
    assert lost.max() < 0.5 and 30 < (lost > 0.01).sum() < 150


def test_a_checkpoint_stands_a_scan_up_and_answers_in_its_frame(tmp_path, device):
    task, scan = Completer(tilt=40, flaws=True, **TINY), box_faces(300)
    task.fit(SHAPES, steps=2, batch_size=2, device=device, workers=0, out=tmp_path)
    loaded, (cos, sin) = ts3.tasks.load(tmp_path / "checkpoint.pt", device), (0.9, 0.19**0.5)
    tilt = torch.tensor([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]], dtype=torch.float64)
    # The network's own answer changes with the slightest turn, so it is made to echo its input.
    seen = []
    loaded.network.register_forward_hook(
        lambda _, inputs, output: seen.append(inputs[0]) or output._replace(points=inputs[0])
    )
    assert F.nn_distance(loaded.predict(scan @ tilt.T), scan @ tilt.T).dist1.max() < 1e-10
    assert (seen[0].amax(1) - seen[0].amin(1))[0, 1] < 1.2  # tilted, it is 2.2 high

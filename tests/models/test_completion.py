import math
import re

import pytest
import torch
from data.test_shapes import TETRAHEDRON
from example_runs import call_main
from helpers import assert_near, short_name

import torchsparse3d.nn.functional as F
from torchsparse3d.data import ProceduralShapes, read_points, write_points
from torchsparse3d.models import CompletionNet
from torchsparse3d.models._refinement import _planes
from torchsparse3d.tasks import load

TINY = ["--preset", "small", "--resolution", 16, "--width", 0.125, "--points", 512]
TINY += ["--emd-points", 32, "--batch-size", 2, "--val-shapes", 4, "--workers", 0]
REFINE = pytest.mark.parametrize("refine", [0, 2])


def tiny_network(device, refine=0):
    return CompletionNet(1500, resolution=16, width=0.125, refine=refine).to(device)


def scans(count, device):
    shapes = list(ProceduralShapes(count, partial_size=200, complete_size=500))
    return [torch.stack(clouds).to(device) for clouds in list(zip(*shapes))[:2]]


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16], ids=short_name)
@REFINE
def test_every_parameter_learns_and_points_stay_float32(device, dtype, refine):
    model, (partial, complete) = tiny_network(device, refine), scans(2, device)
    with torch.autocast(device, dtype, enabled=dtype is not None):
        completion = model(partial)
        loss = completion.occupancy_loss(complete) + F.chamfer_distance(completion.points, complete)
    assert completion.points.shape == (2, 1500, 3) and completion.points.dtype == torch.float32
    loss.backward()
    for name, parameter in model.named_parameters():
        assert parameter.grad.isfinite().all() and parameter.grad.any(), name


def test_the_occupancy_loss_marks_the_voxels_that_hold_true_points(device):
    partial, complete = scans(2, device)
    complete[0, 0] = 50
    completion = tiny_network(device)(partial)
    expected = []
    for logits in completion.occupancy:
        low, side = completion.center - completion.reach, logits.spatial_shape[0]
        cells = ((complete - low) / (2 * completion.reach) * side).floor().long().tolist()
        occupied = {(sample, *cell) for sample in range(2) for cell in cells[sample]}
        terms = [
            math.log1p(math.exp(-logit if tuple(voxel) in occupied else logit))
            for voxel, (logit,) in zip(logits.coords.tolist(), logits.feats.tolist())
        ]
        expected.append(sum(terms) / len(terms))
    actual = completion.occupancy_loss(complete).item()
    assert actual == pytest.approx(sum(expected) / len(expected), rel=1e-4)


@REFINE
def test_a_prediction_follows_its_scan_and_ignores_the_rest(device, refine):
    model, partial = tiny_network(device, refine).double().eval(), scans(2, device)[0].double()
    alone = model(partial[1:, :150]).points
    assert_near((model(partial[1:, :150] * 1000 + 4e6).points - 4e6) / 1000, alone, 1e-9)
    lengths = torch.tensor([200, 150], device=device)
    assert_near(model(partial, lengths).points[1:], alone, 1e-9)
    partial[1, 150:, 0] = math.nan
    assert_near(model(partial).points[1:], alone, 1e-9)


@pytest.mark.parametrize("bias", [-1e4, 1e4])
@REFINE
def test_there_are_always_enough_points_and_never_too_many_voxels(device, bias, refine):
    model = CompletionNet(50, resolution=32, width=0.05, refine=refine).to(device).eval()
    for stage in model.decoder:
        for name, parameter in stage.occupancy.named_parameters():
            parameter.data.fill_(bias if name.endswith("bias") else 0)
    completion = model(torch.ones(2, 1, 3, device=device))
    assert completion.points.shape == (2, 50, 3) and completion.points.isfinite().all()
    assert len(completion.occupancy[-1].feats) <= 2 * (8 * 4 * 16**2 + 1)


def test_refining_some_clouds_gives_those_the_same_points(device):
    model, partial = tiny_network(device, 2).double().eval(), scans(3, device)[0].double()
    every, some = model(partial).points, model(partial, refined=2).points
    assert_near(some[:2], every[:2], 1e-9)
    assert (some[2] - every[2]).abs().max() > 0.01


def test_a_plane_s_normal_is_its_neighbours_least_principal_axis(device):
    points = torch.randn(2, 60, 3, dtype=torch.float64) * torch.tensor([1, 1, 0.001])
    points = points @ torch.linalg.qr(torch.randn(3, 3, dtype=torch.float64))[0]
    rows = torch.cdist(points, points).topk(8, largest=False).indices
    near = points[torch.arange(2)[:, None, None], rows].flatten(0, 1)
    normals = torch.linalg.svd(near - near.mean(1, keepdim=True)).Vh[:, 2]
    planes = _planes(points.to(device), 8)
    assert_near(planes.middle.T.cpu(), near.mean(1) - points.flatten(0, 1), 1e-9)
    error = planes.across.permute(2, 0, 1).cpu() - normals[:, :, None] * normals[:, None]
    assert error.abs().max() < 0.1


def test_bad_arguments():
    with pytest.raises(ValueError, match="resolution must be 16, 32, 64 or 128"):
        CompletionNet(resolution=48)
    with pytest.raises(ValueError, match=r"partial must have shape \[B, N, 3\]"):
        tiny_network("cpu")(torch.zeros(9, 3))
    with pytest.raises(ValueError, match="each a finite point"):
        tiny_network("cpu")(torch.zeros(2, 9, 3), torch.tensor([9, 0]))


@pytest.mark.no_sanitizer
def test_the_example_learns_and_completes_a_file(device, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    options = ["--out", tmp_path, "--device", device]
    for steps in (1, 40):
        call_main("complete", *TINY, *options, "--steps", steps, "--lr", 0.03)
    untrained, trained = map(float, re.findall(r"prediction +([\d.]+)", capsys.readouterr().out))
    assert trained < 0.5 * untrained
    assert (tmp_path / "prediction.png").stat().st_size > 10_000

    def completed(points, *more):
        write_points(tmp_path / "own.ply", points)
        scan = ["--checkpoint", tmp_path / "checkpoint.pt", "--scan", tmp_path / "own.ply"]
        call_main("complete", *options, *scan, *more)
        return read_points(tmp_path / "own-complete.ply").xyz

    partial = scans(1, "cpu")[0][0].double()
    partial[7] = math.nan
    far = torch.tensor([5e5, 4e6, 100])
    plain = completed(partial)
    assert plain.shape == (512, 3)
    assert load(tmp_path / "checkpoint.pt", device).predict(partial).equal(plain)
    turned = completed(partial[:, [2, 0, 1]] + far, "--up", "z") - far
    assert F.chamfer_distance(turned[:, [1, 2, 0]], plain, kind="l1") < 0.005


@pytest.mark.no_sanitizer
def test_the_example_trains_on_pcn_and_on_meshes(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("torchsparse3d.pictures.draw", lambda *args, **options: None)
    pcn, meshes = tmp_path / "pcn", tmp_path / "meshes"
    for split, views in (("train", 3), ("val", 1), ("test", 2)):
        scanned = [f"partial/0269/a/{view:02}.pcd" for view in range(views)]
        for name in ("complete/0269/a.pcd", *scanned):
            (pcn / split / name).parent.mkdir(parents=True, exist_ok=True)
            write_points(pcn / split / name, torch.rand(100, 3))
    meshes.mkdir()
    for name in "ab":
        (meshes / f"{name}.off").write_text(TETRAHEDRON)
    options = [*TINY, "--out", tmp_path / "run", "--steps", 1]

    call_main(
        "complete", *options, "--data", pcn, "--test", meshes, "--steps", 2, "--eval-every", 1
    )
    assert re.findall(r"(\d+) scans", capsys.readouterr().out) == ["1", "1", "4"]
    call_main("complete", *options, "--data", meshes, "--test", pcn, pcn / "train")
    assert re.findall(r"(\d+) scans", capsys.readouterr().out) == ["4", "2", "3"]
    with pytest.raises(SystemExit, match="--scan needs --checkpoint"):
        call_main("complete", *options, "--scan", meshes / "a.off")


@pytest.mark.no_sanitizer
def test_a_run_for_real_scans_scores_a_folder_afterwards(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("torchsparse3d.pictures.draw", lambda *args, **options: None)
    (tmp_path / "a.off").write_text(TETRAHEDRON)
    options, own = [*TINY, "--out", tmp_path / "run"], ["--data", tmp_path]
    call_main("complete", *options, "--varied", "--flaws", "--tilt", 40, "--steps", 1)
    trained = ["--checkpoint", tmp_path / "run/checkpoint.pt"]
    call_main("complete", *options, *own, *trained)
    assert len(set(re.findall(r"partial input +([\d.]+)", capsys.readouterr().out))) == 2
    with pytest.raises(SystemExit, match="--varied is for the procedural shapes"):
        call_main("complete", *options, *own, "--varied")

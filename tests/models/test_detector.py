import copy
import math
import re
import warnings

import numpy as np
import pytest
import torch
from example_runs import call_main

import torchsparse3d as ts3
import torchsparse3d.nn.functional as F
from torchsparse3d.models import (
    BevProposalHead,
    BoxTargets,
    Detections,
    RefinementHead,
    TwoStageDetector,
)

RANGE = (0, -6.4, -2.6, 16.8, 6.4, 1)  # 21 by 16 cells from above: odd, and not square
TINY = ["--preset", "small", "--width", 0.125, "--workers", 0]
poolings = pytest.mark.parametrize("pooling", ["aware", "grid"])


def detector(device, **options):
    options = {"point_range": RANGE, "voxel_size": (0.1, 0.1, 0.15), "width": 0.25, **options}
    return TwoStageDetector(proposals=8, score_threshold=0, **options).to(device)


def street(device, index=0):
    scene = ts3.data.SimulatedStreets(9, beams=24, columns=512, field_of_view=80, max_range=20)[
        index
    ]
    targets = BoxTargets(scene.boxes, scene.classes, torch.zeros_like(scene.classes))
    return scene.points.to(device), BoxTargets(*(field.to(device) for field in targets))


def fit(module, steps, *inputs):
    optimizer = torch.optim.Adam(module.parameters(), 5e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        sum(module(*inputs)[1].values()).backward()
        optimizer.step()
        schedule.step()


def objects(device):
    """Headings in every quadrant, in two samples."""
    boxes = [
        [3.1, -2.2, -1, 4, 1.7, 1.5, 0.6],
        [9.6, 2.9, -0.8, 3.6, 1.5, 1.6, 2.4],
        [3.3, -2.0, -1.1, 1.8, 0.7, 1.7, -2.6],
        [12.2, 1.4, -0.9, 4.4, 1.8, 1.4, -1.3],
    ]
    fields = (boxes, [0, 0, 1, 0], [0, 0, 1, 1])
    return BoxTargets(*(torch.tensor(field, device=device) for field in fields))


def heading_errors(a, b):
    return ((a[:, 6] - b[:, 6] + math.pi) % math.tau - math.pi).abs()


@pytest.mark.no_sanitizer
def test_the_proposal_head_gives_back_the_boxes_that_it_learned(device):
    head = BevProposalHead(4, [(-1, 4, 1.6, 1.5), (-1, 2, 0.6, 1.7)], (0, -6), (0.8, 1.0), 16)
    bev, targets = torch.randn(2, 4, 19, 12, device=device), objects(device)
    fit(head.to(device), 150, bev, targets)
    found = head(bev, candidates=30)[0]
    found = found.select(F.nms_bev(found.boxes, found.scores, 0.1, groups=found.batch, max_keep=2))
    found = found.select((found.batch * 100 + found.boxes[:, 0]).argsort())
    assert found.classes.equal(targets.classes) and found.batch.equal(targets.batch)
    assert F.box_iou3d(found.boxes, targets.boxes, paired=True).min() > 0.85
    assert heading_errors(found.boxes, targets.boxes).max() < 0.1


@pytest.mark.no_sanitizer
@poolings
def test_the_refinement_head_moves_proposals_onto_their_objects(device, pooling):
    targets = objects(device)
    points = F.roi_grid_points(targets.boxes, 4).flatten(0, 3)
    x, _ = F.voxelize(
        points,
        torch.randn_like(points),
        0.2,
        batch=targets.batch.repeat_interleave(64),
        point_range=RANGE,
    )
    rois = targets.boxes + targets.boxes.new_tensor([0.15, -0.1, 0.1, 0.3, -0.1, 0.1, 0.15])
    rois[1, 6] -= math.pi
    # The last proposal is on an object of the other sample.
    rows = [0, 1, 2, 3, 1]
    batch = torch.tensor([0, 0, 1, 1, 1], device=device)
    proposals = Detections(rois[rows], rois.new_ones(5), targets.classes[rows], batch)
    head = RefinementHead([3], 2, 0.2, RANGE, pooling=pooling, channels=4).to(device)
    fit(head, 120, [x], proposals, targets)
    refined = head([x], proposals)[0]
    assert F.box_iou3d(rois, targets.boxes, paired=True).max() < 0.75
    assert F.box_iou3d(refined.boxes[:4], targets.boxes, paired=True).min() > 0.9
    assert refined.scores[:4].min() > 0.9 and refined.scores[4] < 0.3

    none, losses = head([x], proposals.select(batch < 0), targets)
    assert none.boxes.shape == (0, 7) and sum(losses.values()) == 0


@poolings
@pytest.mark.parametrize("case", ["street", "no objects", "no points", "objects out of range"])
def test_every_parameter_gets_a_finite_gradient(device, pooling, case):
    """DDP hangs if one process leaves a parameter out."""
    model, (points, targets) = detector(device, pooling=pooling), street(device)
    if case == "no objects":
        targets = BoxTargets(*(field[:0] for field in targets))
    elif case == "no points":
        points = points[:0]
    elif case == "objects out of range":
        targets.boxes[:, 0] -= 500
    sum(model(points, targets=targets).values()).backward()
    for name, parameter in model.named_parameters():
        assert parameter.grad.isfinite().all(), name
        assert case != "street" or parameter.grad.any(), name


@poolings
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_keeps_boxes_and_losses_in_float32(device, pooling, dtype):
    model, (points, targets) = detector(device, pooling=pooling), street(device)
    exact = model(points, targets=targets)
    with torch.autocast(device, dtype):
        losses, found = model(points, targets=targets), model.eval()(points)
    assert {value.dtype for value in (*losses.values(), found.boxes, found.scores)} == {
        torch.float32
    }
    for name in ("proposal_score", "proposal_box"):
        torch.testing.assert_close(losses[name], exact[name], rtol=0.03, atol=0)


@poolings
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_converted_model_runs(device, pooling, dtype):
    model, (points, targets) = detector(device, pooling=pooling), street(device)
    exact = model(points, targets=targets)
    losses = model.to(dtype)(points, targets=targets)
    torch.testing.assert_close(losses["proposal_box"], exact["proposal_box"], rtol=0.03, atol=0)
    assert model.eval()(points).boxes.dtype == torch.float32


def test_a_bfloat16_head_keeps_its_cells_in_place(device):
    head = BevProposalHead(1, [(-1, 3.9, 1.6, 1.5)], (0.1, 0), (0.4, 0.4), 4).to(device)
    head.box[2].weight.data.zero_()
    bev = torch.ones(1, 1, 176, 1, device=device, dtype=torch.bfloat16)
    boxes = head.bfloat16()(bev)[0].boxes.cpu()
    torch.testing.assert_close(boxes[:, 0].sort().values, 0.3 + 0.4 * torch.arange(176))
    assert (boxes[:, 3] == 3.9).all()


@poolings
def test_a_sample_is_detected_alike_alone_and_in_a_batch(device, pooling, exact_float32):
    model, scans = detector(device, pooling=pooling), [street(device, i)[0] for i in range(2)]
    with torch.no_grad():
        for _ in range(20):  # untrained statistics would leave all cells with one score
            model(scans[1])
    model.eval()
    broken = scans[0].new_tensor([[math.nan, 0, -1, 0.5], [8, 0, -1, math.inf]])
    points = torch.cat([scans[0], broken, scans[1]])
    batch = 2 * (torch.arange(len(points), device=device) >= len(scans[0]))
    before = points.clone()
    together, alone = model(points, batch, 3), copy.deepcopy(model)(scans[1])
    torch.testing.assert_close(points, before, equal_nan=True)
    assert len(alone.boxes) > 2 and (together.scores.diff() <= 0).all()
    torch.testing.assert_close(
        together.select(together.batch == 2)[:3], alone[:3], atol=1e-3, rtol=0
    )
    assert F.box_iou_bev(alone.boxes, alone.boxes).triu(1).max() <= model.nms_threshold


@pytest.mark.parametrize("training", [False, True])
def test_a_captured_detector_equals_the_plain_one(device, training, exact_float32):
    plain, scenes = detector(device), [street(device, i) for i in range(3)]
    with torch.no_grad():
        for _ in range(20):
            plain(scenes[0][0])
    own = copy.deepcopy(plain.train(training))
    with torch.set_grad_enabled(training), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*ran eagerly")
        captured = own.capture([points for points, _ in scenes])
        assert captured.state_dict().keys() == plain.state_dict().keys()
        for points, targets in scenes:
            results = []
            for model, owner in ((plain, plain), (captured, own)):
                torch.manual_seed(0)
                results.append(model(points, targets=targets if training else None))
                if training:
                    owner.zero_grad()
                    sum(results.pop().values()).backward()
                    results.append([p.grad / p.grad.norm() for p in owner.parameters()])
            torch.testing.assert_close(*results, atol=0.02 if training else 1e-3, rtol=0)


@pytest.mark.parametrize(
    "field, value", [("boxes", math.nan), ("scores", -0.5), ("classes", -1), ("batch", 1)]
)
def test_a_bad_proposal_is_named(device, field, value):
    points, (boxes, classes, batch) = street(device)[0], objects(device)
    x, _ = F.voxelize(points[:, :3], points, 0.4, point_range=RANGE)
    proposals = Detections(boxes, boxes.new_ones(4), classes, 0 * batch)
    getattr(proposals, field)[2] = value
    with pytest.raises(ValueError, match=rf"proposals\.{field}\[2\] must be"):
        RefinementHead([4], 2, 0.4, RANGE, channels=2).to(device)([x], proposals)


def test_bad_levels_and_points_are_named():
    points, (boxes, classes, batch) = street("cpu")[0][:, :3], objects("cpu")
    x, _ = F.voxelize(points, points, 0.4, batch_size=2, point_range=RANGE)
    head = RefinementHead([3, 3], 2, 0.4, RANGE, channels=2)
    proposals, stray = Detections(boxes, torch.ones(4), classes, batch), torch.tensor([0, 2])
    for levels, surface, error, message in [
        (x, {}, TypeError, "levels must be a list"),
        ([x, x.unbind()[0]], {}, ValueError, r"one batch size, got \[2, 1\]"),
        ([x, x], {"points": points}, ValueError, "need point_batch"),
        ([x, x], {"point_batch": stray}, ValueError, "point_batch needs points"),
        ([x, x], {"points": points[:2], "point_batch": stray}, ValueError, r"point_batch\[1\]"),
    ]:
        with pytest.raises(error, match=message):
            head(levels, proposals, **surface)


def test_a_sample_without_points_has_no_detections(any_device):
    model, (points, _) = detector(any_device).eval(), street(any_device)
    assert model(points[:0]).boxes.shape == (0, 7)
    batch = torch.ones(len(points), dtype=torch.int64, device=any_device)
    assert model(points, batch, 3).batch.cpu().unique().tolist() == [1]


@pytest.mark.parametrize(
    "layer", ["proposal_head.box.2", "proposal_head.score", "refinement_head.context"]
)
def test_overflow_reaches_the_loss_and_never_the_boxes(device, layer):
    model, (points, targets) = detector(device), street(device)
    model.get_submodule(layer).bias.data.fill_(torch.nan)
    assert sum(model(points, targets=targets).values()).isnan()
    assert len(model.eval()(points).boxes) == 0


@pytest.mark.parametrize(
    "field, value", [("boxes", math.inf), ("boxes", 0), ("classes", 3), ("batch", 2), ("batch", -1)]
)
def test_a_bad_target_is_named(device, field, value):
    points, targets = street(device)[0], objects(device)
    getattr(targets, field)[2] = value
    with pytest.raises(ValueError, match=rf"targets\.{field}\[2\] must be"):
        detector(device)(points, None, 2, targets=targets)


@pytest.mark.parametrize(
    "options",
    [
        {"pooling": "max"},
        {"anchors": [(1, 2, 3)]},
        {"anchors": [(math.nan, 1, 2, 3)]},
        {"anchors": [(1, 2, 0, 3)]},
        {"point_range": (0, 0, 0, 9, 9, 1)},
        {"point_range": (0, 9)},
        {"nms_threshold": 2},
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        detector("cpu", **options)


@pytest.mark.no_sanitizer
def test_the_example_learns_and_detects_in_a_file(tmp_path, capsys, device):
    pytest.importorskip("matplotlib")
    options = ["--out", tmp_path, "--device", device]
    call_main("detect", *TINY, *options, "--width", 0.25, "--steps", 30, "--val-scenes", 10)
    bev_ap = re.search(r"Car +refined.*/ +([\d.]+) /[^/]*\n", capsys.readouterr().out)[1]
    assert float(bev_ap) > 10
    assert (tmp_path / "detections.png").stat().st_size > 10_000

    streets = ts3.data.SimulatedStreets(
        1, 5, beams=40, columns=1024, field_of_view=80, max_range=30
    )
    scene, sensor = streets[0], torch.tensor([6e5, 4e6, 300, 0]).double()  # in a map's frame
    scan = tmp_path / "own.csv"
    np.savetxt(scan, (scene.points + sensor).roll(1, 1), "%.3f", ",")
    options += ["--checkpoint", tmp_path / "checkpoint.pt", "--scan", scan]
    options += ["--columns", "intensity,x,y,z"]
    with pytest.raises(SystemExit, match=r"from the sensor.*--sensor X Y Z"):
        call_main("detect", *options)
    with pytest.raises(SystemExit, match="no point in the detector's range"):
        call_main("detect", *options, "--sensor", *sensor[:2].tolist(), 350)
    call_main("detect", *options, "--sensor", *sensor[:3].tolist())
    best = np.loadtxt(tmp_path / "own-boxes.csv", delimiter=",", skiprows=1, usecols=range(2, 9))
    best = torch.from_numpy(best[:1])
    best[:, :3] -= sensor[:3]
    assert F.box_iou_bev(best, scene.boxes).max() > 0.4


@pytest.mark.no_sanitizer
def test_the_example_runs_on_kitti(tmp_path, capsys, monkeypatch, real_data):
    monkeypatch.setattr("torchsparse3d.pictures.draw", lambda *args, **options: None)
    root = tmp_path / "kitti"
    (root / "ImageSets").mkdir(parents=True)
    for folder in ("training", "testing"):
        (root / folder).mkdir()
        for part in ("velodyne", "calib", "label_2")[: 2 + (folder == "training")]:
            (root / folder / part).symlink_to(real_data("kitti").resolve() / "training" / part)
    for split, ids in {"train": "3\n4", "val": "8", "test": "9"}.items():
        (root / "ImageSets" / f"{split}.txt").write_text(ids)
    call_main("detect", *TINY, "--data", root, "--steps", 1, "--out", tmp_path)
    assert "AP (R40)" in capsys.readouterr().out
    weights = ["--checkpoint", tmp_path / "checkpoint.pt"]
    call_main("detect", *weights, "--val-split", "test", "--out", tmp_path)
    printed = capsys.readouterr().out
    assert "AP (R40)" not in printed and "written and not scored" in printed
    with pytest.raises(SystemExit, match="--val-scenes is for simulated streets"):
        call_main("detect", "--data", root, "--val-scenes", 5, "--out", tmp_path)
    assert sorted(path.stem for path in (tmp_path / "refined").iterdir()) == ["000008", "000009"]


@pytest.mark.parametrize("overflow", [math.nan, math.inf])
def test_overflowed_cells_do_not_crowd_out_the_others(device, overflow):
    head = BevProposalHead(4, [(-1, 4, 1.6, 1.5)], (0, -6), (0.8, 1.0), 16).to(device).eval()
    bev, logits = torch.randn(1, 4, 9, 8, device=device), []

    def spoil(layer, inputs, out):
        logits.append(out.feats[30:, 0].clone())
        out.feats[:30] = overflow

    head.score.register_forward_hook(spoil)
    with torch.no_grad():
        scores = head(bev, candidates=10)[0].scores
    torch.testing.assert_close(scores.sort(descending=True)[0], logits[0].topk(10)[0].sigmoid())


def test_a_range_in_map_coordinates_is_refused():
    bounds = (6e5, 4e6, -3, 6e5 + 16, 4e6 + 16, 1)
    for make in (
        lambda: TwoStageDetector(point_range=bounds),
        lambda: RefinementHead([4], 1, 0.4, bounds),
        lambda: BevProposalHead(4, [(-1, 4, 1.6, 1.5)], bounds[:2], (0.4, 0.4)),
    ):
        with pytest.raises(ValueError, match="float32 boxes are too coarse"):
            make()


@poolings
def test_a_detector_built_on_the_meta_device_takes_weights(device, pooling):
    model, (points, _) = detector(device, pooling=pooling).eval(), street(device)
    with torch.device("meta"):
        twin = detector("meta", pooling=pooling)
    twin.to_empty(device=device).eval().load_state_dict(model.state_dict())
    with torch.no_grad():
        torch.testing.assert_close(twin(points), model(points))


@poolings
def test_it_trains_when_the_default_dtype_is_float64(device, pooling):
    points, targets = street(device)
    torch.set_default_dtype(torch.float64)
    try:
        model = detector(device, pooling=pooling)
        sum(model(points, targets=targets).values()).backward()
    finally:
        torch.set_default_dtype(torch.float32)
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())

"""Trains a two-stage detector of cars, pedestrians and cyclists, scores it, and draws its boxes.

python examples/detect.py --preset small     simulated streets, in two minutes on a CPU
python examples/detect.py --data DIR         KITTI
python examples/detect.py --checkpoint runs/detect/checkpoint.pt --scan FILE
"""

import argparse
import functools
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from _detection_data import Augmented, Batch, LabelledSimulation, collate, collate_named
from _lidar import add_scan_options, check_scan_options, note_intensities, read_lidar
from _loading import check_files
from _training import Run, argument_parser, at_least, batches, load_weights, positive, start, train
from torch import Tensor, nn
from tqdm import tqdm

import torchsparse3d as ts3
from torchsparse3d.models import Detections

CLASSES = ts3.data.SimulatedStreets.class_names
DIFFICULTIES = ("easy", "moderate", "hard")
PRESETS: dict[str, dict[str, Any]] = {
    "full": {"width": 1.0, "batch_size": 4, "lr": 3e-3},
    "small": {"width": 0.5, "batch_size": 2, "lr": 5e-3, "steps": 400},
}
DETECTORS: dict[str, dict[str, Any]] = {
    "full": {},
    "small": {
        "point_range": (0, -12.8, -2.6, 32, 12.8, 1),
        "voxel_size": (0.1, 0.1, 0.15),
        "proposals": 32,
    },
}
SIMULATED_SENSORS: dict[str, dict[str, Any]] = {
    "full": {},
    "small": {"beams": 40, "columns": 1024, "max_range": 30.0},
}
SIMULATED_STEPS, SIMULATED_HELD_OUT = 1000, {"full": 200, "small": 60}
EPOCHS, FEWEST_STEPS = 80, 1000
DRAWN_ABOVE = 0.3


def make_parser() -> argparse.ArgumentParser:
    parser = argument_parser(__doc__)
    add = parser.add_argument
    add("--data", type=Path, help="a KITTI folder; default: simulated streets")
    add("--train-split", metavar="NAME", help="a list in ImageSets; default: train")
    add("--val-split", metavar="NAME", help="default: val; test writes results without scoring")
    add("--val-scenes", type=at_least(1), metavar="N", help="simulated scenes to score")
    add("--augment", action=argparse.BooleanOptionalAction, help="default: with --data only")
    add("--pooling", choices=("aware", "grid"), help="the second stage's RoI pooling")
    add("--width", type=positive, help="scales every channel count")
    add_scan_options(parser, "detect in")
    return parser


def defaults(args: argparse.Namespace) -> dict[str, Any]:
    check_scan_options(args)
    if (args.train_split or args.val_split) and not args.data:
        raise ValueError("--train-split and --val-split need --data")
    if args.val_scenes and args.data and not args.checkpoint:
        raise ValueError("--val-scenes is for simulated streets; with --data, use --val-split")
    source: dict[str, Any]
    if args.data:
        source = {"train_split": "train", "val_split": "val"}
    else:
        source = {"steps": SIMULATED_STEPS, "val_scenes": SIMULATED_HELD_OUT[args.preset]}
    return {"pooling": "aware", "augment": bool(args.data), **source, **PRESETS[args.preset]}


def load_data(run: Run) -> tuple[Any, Any]:
    """The training frames and those to score."""
    args = run.args
    if args.data is None:
        sensor = {"field_of_view": 80.0, **SIMULATED_SENSORS[args.preset]}
        training = ts3.data.SimulatedStreets(1_000_000, seed=0, **sensor)
        held_out = ts3.data.SimulatedStreets(args.val_scenes, seed=1, **sensor)
        scored = LabelledSimulation(held_out, args.out / "labels")
        return Augmented(training, None) if args.augment else training, scored
    val = ts3.data.Kitti(args.data, args.val_split)
    if not val.label_dir.is_dir():
        run.print(f"There is no {val.label_dir}, so results are written and not scored")
    if args.checkpoint:
        return [], val
    frames = ts3.data.Kitti(args.data, args.train_split)
    if not frames.label_dir.is_dir():
        raise ValueError(f"training needs labels, and there is no {frames.label_dir}")
    check_files(frames, 16)
    check_files(val, 200)
    note_intensities(args, frames)
    args.steps = args.steps or max(
        EPOCHS * len(frames) // (args.batch_size * run.world_size), FEWEST_STEPS
    )
    shared = len(set(frames.frame_ids) & set(val.frame_ids)) * (frames.label_dir == val.label_dir)
    run.print(f"Training on {len(frames)} frames; scoring {len(val)}, {shared} of them trained on")
    if not args.augment:
        return frames, val
    rows = tqdm(range(len(frames)), "collecting objects", leave=False, disable=not run.is_main)
    return Augmented(frames, ts3.data.ObjectBank(frames[row] for row in rows)), val


def losses(model: nn.Module, batch: Batch) -> dict[str, Tensor]:
    return model(batch.points, batch.frame, batch.size, targets=batch.targets)


@torch.no_grad()
def detect(
    run: Run, model: nn.Module, points: Tensor, *batch: Any, refine: bool = True
) -> Detections:
    with run.autocast():
        found = model(points.to(run.device), *batch, refine=refine)
    return Detections(*(field.cpu() for field in found))


def measure(run: Run, model: nn.Module, frames: Any, stages: Sequence[str]) -> dict[str, Any]:
    """Writes each stage's KITTI result files. The first process gets their AP, given labels."""
    for batch in batches(run, frames, 2 * run.args.batch_size, collate=collate_named):
        for stage in stages:
            inputs = (batch.points, batch.frame, len(batch.names))
            found = detect(run, model, *inputs, refine=stage == "refined")
            for index, (name, calibration) in enumerate(zip(batch.names, batch.calibrations)):
                boxes, scores, classes, _ = found.select(found.batch == index)
                path = run.args.out / stage / f"{name}.txt"
                ts3.data.write_kitti_results(path, boxes, scores, classes, calibration)
    run.gather(None)  # waits for the other processes' files
    return {
        stage: ts3.metrics.kitti_ap(frames.label_dir, run.args.out / stage, frames.frame_ids)
        for stage in stages
        if run.is_main and frames.label_dir.is_dir()
    }


def evaluate_untrained(run: Run, model: nn.Module, frames: Any) -> None:
    for ap in measure(run, model.eval(), frames, ["refined"]).values():
        scores = ", ".join(f"{name} {ap[name]['3d']['moderate']:.1f}" for name in CLASSES)
        print(f"3D AP (moderate) before training: {scores}")


def evaluate(run: Run, model: nn.Module, frames: Any) -> None:
    stages = measure(run, model, frames, ["proposals", "refined"])
    if stages:
        print(f"{'AP (R40)':22}{'3D easy / moderate / hard':>28}{'BEV easy / moderate / hard':>30}")
    for name, (stage, ap) in itertools.product(CLASSES, stages.items()):
        solid, flat = (
            " / ".join(f"{ap[name][metric][level]:5.1f}" for level in DIFFICULTIES)
            for metric in ("3d", "bev")
        )
        print(f"{name:12}{stage:10}{solid:>28}{flat:>30}")


def draw(model: Any, points: Tensor, found: Detections, truth: Tensor | None, path: Path) -> None:
    boxes, scores, classes, _ = found.select(found.scores > DRAWN_ABOVE)
    ts3.pictures.draw(
        points,
        path,
        boxes=boxes,
        box_scores=scores,
        box_labels=classes,
        true_boxes=truth,
        class_names=CLASSES,
        crop=model.point_range,
        width=1200,
    )
    print(f"Wrote {path}")


def detect_in_file(run: Run, model: Any) -> None:
    points = read_lidar(run.args)
    low, high = points.new_tensor(model.point_range).view(2, 3)
    if not ((points[:, :3] >= low) & (points[:, :3] < high)).all(1).any():
        raise ValueError(
            f"{run.args.scan} has no point in the detector's range, {model.point_range} from the "
            "sensor. x must be forward, z up, and --sensor X Y Z about 1.7 m above the road"
        )
    found = detect(run, model, points)
    lines = ["class,score,x,y,z,dx,dy,dz,heading"]
    boxes = found.boxes.double()
    boxes[:, :3] += boxes.new_tensor(run.args.sensor or [0, 0, 0])
    for box, score, kind in zip(boxes.tolist(), found.scores.tolist(), found.classes.tolist()):
        lines.append(",".join([CLASSES[kind], *(f"{value:.3f}" for value in (score, *box))]))
    path = run.args.out / f"{run.args.scan.stem}-boxes.csv"
    path.write_text("\n".join(lines) + "\n")
    print(*lines, f"Wrote {path}", sep="\n")
    draw(model, points, found, None, path.with_suffix(".png"))


def main() -> None:
    with start("detect", make_parser(), defaults) as run:
        args = run.args
        options = {"width": args.width, "pooling": args.pooling, **DETECTORS[args.preset]}
        model = ts3.models.TwoStageDetector(**options).to(run.device)
        if args.scan:
            return detect_in_file(run, load_weights(run, model))
        training, scored = load_data(run)
        if run.saved is None and args.data is None:
            evaluate_untrained(run, model, scored)
        score = functools.partial(evaluate, run, model, scored)
        train(run, model, training, losses, collate=collate, evaluate=score)
        score()
        run.print(f"Wrote result files to {args.out / 'refined'}")
        if run.is_main:
            frame = scored[0]
            truth = frame.boxes[frame.classes >= 0]
            found = detect(run, model, frame.points)
            draw(model, frame.points, found, truth, args.out / "detections.png")


if __name__ == "__main__":
    main()

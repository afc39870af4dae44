"""Trains a two-stage detector, scores it, and draws its boxes.

python examples/detect.py --preset small     simulated streets, in two minutes on a CPU
python examples/detect.py --data DIR         a folder with points/ and labels/, or KITTI
python examples/detect.py --checkpoint runs/detect/checkpoint.pt --scan FILE
"""

import argparse
from pathlib import Path
from typing import Any

from _command import Command, NameList, at_least, one_line_errors, positive, say, task_parser
from _simulated_kitti import SimulatedKitti

import torchsparse3d as ts3

SETTINGS = ("width", "pooling", "classes", "features", "point_range", "voxel_size")
SIMULATED_SENSORS: dict[str, dict[str, Any]] = {
    "full": {},
    "small": {"beams": 40, "columns": 1024, "max_range": 30.0},
}
SIMULATED_STEPS, SIMULATED_HELD_OUT = {"full": 1000, "small": 400}, {"full": 200, "small": 60}


def make_parser() -> argparse.ArgumentParser:
    parser = task_parser(__doc__)
    add = parser.add_argument
    add("--data", type=Path, help="a folder with points and labels, or KITTI; default: simulated")
    add(
        "--classes",
        nargs="+",
        action=NameList,
        help="as Car,Bus; default: all that are found, or KITTI's three",
    )
    add(
        "--features",
        nargs="+",
        action=NameList,
        help="as intensity,ring, or xyz for none; default: all columns",
    )
    add(
        "--point-range", type=float, nargs=6, metavar="X", help="x0 y0 z0 x1 y1 z1; default: fitted"
    )
    add(
        "--voxel-size",
        type=positive,
        nargs="+",
        metavar="SIZE",
        help="one or three; default: fitted",
    )
    add("--train-split", metavar="NAME", help="a list in ImageSets; default: train")
    add(
        "--val-split",
        metavar="NAME",
        help="default: val; test writes KITTI results without scoring",
    )
    add("--val-scenes", type=at_least(1), metavar="N", help="simulated scenes to score")
    add("--augment", action=argparse.BooleanOptionalAction, help="default: with --data only")
    add("--pooling", choices=("aware", "grid"), help="the second stage's RoI pooling")
    add("--width", type=positive, help="scales every channel count")
    add("--sensor", type=float, nargs=3, metavar=("X", "Y", "Z"), help="its place in --scan")
    return parser


def run(command: Command) -> None:
    args = command.args
    task = command.loaded(SETTINGS)
    if args.scan:
        for path in command.predict(task, "sensor")[:1]:
            print(path.read_text(encoding="utf-8"), end="")
        return
    if command.changed.keys() & {"train_split", "val_split", "classes"} and not args.data:
        raise ValueError("--train-split, --val-split and --classes need --data")
    if args.val_scenes and args.data and not args.checkpoint:
        raise ValueError("--val-scenes is for simulated streets; with --data, use --val-split")
    settings = command.given("preset", "seed", *SETTINGS)
    train: Any
    val: Any
    if args.data:
        reading = command.given("columns", "decimal")
        settings |= command.given("device", "train_split") | reading
        task = task or ts3.tasks.Detector.from_data(args.data, **settings)
        options = command.given("train_split", "val_split") | reading
        other_data = args.checkpoint and "data" in command.changed
        val = task.dataset(args.data, None if other_data else "val", **options)
        if not args.checkpoint:
            train = task.dataset(args.data, "train", **options)
            shared = len(set(train.frame_ids) & set(val.frame_ids)) * (args.val_split != "test")
            say(f"Training on {len(train)} frames; scoring {len(val)}, {shared} of them trained on")
    else:
        task = task or ts3.tasks.Detector(rescale_above=10, **settings).to(args.device)
        sensor = {"field_of_view": 80.0, **SIMULATED_SENSORS[args.preset]}
        train = ts3.data.SimulatedStreets(1_000_000, seed=0, **sensor)
        args.val_scenes = args.val_scenes or SIMULATED_HELD_OUT[args.preset]
        val = SimulatedKitti(
            ts3.data.SimulatedStreets(args.val_scenes, seed=1, **sensor), args.out / "labels"
        )
        args.steps = args.steps or SIMULATED_STEPS[args.preset]

    if args.checkpoint:
        command.evaluate(task, val, "Held-out frames")
    else:
        augment = bool(args.data) if args.augment is None else args.augment
        command.fit(task, train, val, augment=augment, eval_first=not args.data)
    if hasattr(val, "label_dir"):
        say(f"Wrote result files to {args.out / 'refined'}")
    command.draw(task, val if len(val) else train, "detections.png")


def main() -> None:
    parser = make_parser()
    with one_line_errors(parser.prog):
        run(Command("detect", parser))


if __name__ == "__main__":
    main()

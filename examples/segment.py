"""Trains a network to label every point of a cloud, scores it, and draws its prediction.

python examples/segment.py --preset small     simulated streets, in two minutes on a CPU
python examples/segment.py --data DIR         labelled point files, or SemanticKITTI
python examples/segment.py --checkpoint runs/segment/checkpoint.pt --scan FILE
"""

import argparse
from pathlib import Path
from typing import Any

from _command import Command, NameList, at_least, one_line_errors, positive, say, task_parser
from torch.utils.data import Subset

import torchsparse3d as ts3

SETTINGS = ("model", "width", "voxel_size", "tile_size", "classes", "label_field", "features")
SIMULATED_SENSORS: dict[str, Any] = {
    "full": {},
    "small": {"beams": 32, "columns": 512, "max_range": 40.0},
}
SIMULATED_STEPS = {"full": 800, "small": 400}
QUICKLY_SCORED = 100


def make_parser() -> argparse.ArgumentParser:
    parser = task_parser(__doc__)
    add = parser.add_argument
    add("--data", type=Path, help="labelled point files or SemanticKITTI; default: simulated")
    add("--label-field", metavar="NAME", help="default: classification, label or class")
    add("--classes", help="as ground=2,plants=3+4+5; default: each value found")
    add(
        "--features",
        nargs="+",
        action=NameList,
        help="as intensity,red, or xyz for none; default: the usual ones",
    )
    add("--train-sequences", nargs="+", metavar="NN", help="default: all other labelled ones")
    add("--val-sequences", nargs="+", metavar="NN", help="default: 08, or the last labelled one")
    add("--test-sequences", nargs="+", metavar="NN", help="write their files for the benchmark")
    add("--val-scans", type=at_least(1), metavar="N", help="score only so many, evenly spread")
    add("--model", choices=("minkunet", "spvcnn", "ptv3"))
    add("--width", type=positive, help="scales every channel count")
    add("--voxel-size", type=positive, help="default: from the point files, else the preset's")
    add("--tile-size", type=positive, help="the side of a training crop; default: from the files")
    add("--sensor", type=float, nargs=3, metavar=("X", "Y", "Z"), help="its place in --scan")
    return parser


def run(command: Command) -> None:
    args = command.args
    task = command.loaded(SETTINGS)
    if args.scan:
        command.predict(task, "sensor")
        return say(f"The labels are indices in: {', '.join(task.class_names)}")
    if not args.data and (args.train_sequences or args.val_sequences or args.test_sequences):
        raise ValueError("--train-sequences, --val-sequences and --test-sequences need --data")
    settings = command.given("preset", "seed", "device", "columns", "decimal", *SETTINGS)
    submitted: Any = args.test_sequences and ts3.data.SemanticKitti(
        args.data, args.test_sequences, columns=args.columns
    )
    train: Any
    if args.data:
        task = task or ts3.tasks.Segmenter.from_data(args.data, **settings)
        options = command.given(
            "train_sequences", "val_sequences", "val_scans", "columns", "decimal"
        )
        other_data = args.checkpoint and "data" in command.changed
        val = task.dataset(args.data, None if other_data else "val", **options)
        train = [] if other_data else task.dataset(args.data, "train", **options)
    else:
        sensor = SIMULATED_SENSORS[args.preset]
        train = ts3.data.SimulatedStreets(100_000, seed=0, **sensor)
        val = ts3.data.SimulatedStreets(args.val_scans or 20, seed=1, **sensor)
        task = task or ts3.tasks.Segmenter.from_data(train, **settings)
        args.steps = args.steps or SIMULATED_STEPS[args.preset]

    if not args.checkpoint:
        command.fit(task, train, val, eval_first=len(val) <= QUICKLY_SCORED and not task.tile_size)
    elif len(val):
        command.evaluate(task, val, "Held-out scans")
    if isinstance(train, ts3.data.SemanticKitti):
        count = min(len(train), QUICKLY_SCORED)
        command.evaluate(
            task, Subset(train, [i * len(train) // count for i in range(count)]), "Training scans"
        )
    if submitted:
        write_submission(command, task, submitted)
    command.draw(task, val if len(val) else train, "prediction.png")


def write_submission(command: Command, task: Any, scans: ts3.data.SemanticKitti) -> None:
    scans.label_map, scans.label_names = task.classes, task.class_names
    for index, path in enumerate(scans.paths):
        labels = task.predict(path, **command.given("amp", "columns"))
        scans.write_prediction(command.args.out, index, labels)
    say(f"Wrote {len(scans)} files to {command.args.out / 'sequences'}")


def main() -> None:
    parser = make_parser()
    with one_line_errors(parser.prog):
        run(Command("segment", parser))


if __name__ == "__main__":
    main()

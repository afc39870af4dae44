"""Trains a network to complete partial scans of objects, scores it, and draws its predictions.

python examples/complete.py --preset small     procedural shapes, in three minutes on a CPU
python examples/complete.py --data DIR         a folder of meshes or of pairs, or the PCN data set
python examples/complete.py --checkpoint runs/complete/checkpoint.pt --test DIR
python examples/complete.py --checkpoint runs/complete/checkpoint.pt --scan FILE
"""

import argparse
from pathlib import Path
from typing import Any

from _command import Command, at_least, one_line_errors, positive, task_parser

import torchsparse3d as ts3

SETTINGS = ("resolution", "width", "refine", "points", "emd_points", "up", "align", "tilt", "flaws")
PROCEDURAL_VAL_SHAPES, SMALL_VAL_SHAPES = 240, 48


def make_parser() -> argparse.ArgumentParser:
    parser = task_parser(__doc__)
    add = parser.add_argument
    add("--data", type=Path, help="a folder of meshes or pairs, or PCN; default: procedural shapes")
    add("--test", type=Path, nargs="+", metavar="DIR", help="also score all the shapes in these")
    add("--val-shapes", type=at_least(1), metavar="N", help="score only so many, picked at random")
    add("--resolution", type=int, choices=(16, 32, 64, 128), help="of the finest voxel grid")
    add("--width", type=positive, help="scales every channel count")
    add("--refine", type=at_least(0), metavar="ROUNDS", help="that move points onto the surface")
    add(
        "--align", action=argparse.BooleanOptionalAction, help="turn scans to the grid; default: on"
    )
    add("--tilt", type=float, metavar="DEGREES", help="tip some training shapes by up to so much")
    add(
        "--varied",
        action="store_true",
        default=None,
        help="train on random assemblies too, without --data",
    )
    add(
        "--flaws",
        action="store_true",
        default=None,
        help="give training scans a real camera's holes and strays",
    )
    add("--points", type=at_least(1), help="in a prediction and in a complete shape")
    add("--emd-points", type=at_least(1), help="the EMD loss and score use so many of them")
    add(
        "--up",
        choices=("x", "y", "z"),
        help="the vertical axis in the files; default: y, or as trained",
    )
    return parser


def shapes(args: argparse.Namespace, task: Any, split: str) -> Any:
    if args.data and args.varied and not args.checkpoint:
        raise ValueError("--varied is for the procedural shapes, so it cannot go with --data")
    if args.data:
        return task.dataset(args.data, split, val_shapes=args.val_shapes)
    if task.up != "y":
        raise ValueError("the procedural shapes stand along y, so --up needs --data or --scan")
    count = 1_000_000 if split == "train" else args.val_shapes or PROCEDURAL_VAL_SHAPES
    seed, varied = int(split == "val"), bool(args.varied) and split == "train"
    return ts3.data.ProceduralShapes(
        count, seed=seed, varied=varied, complete_size=task.network.num_points
    )


def run(command: Command) -> None:
    args = command.args
    task = command.loaded(SETTINGS)
    if args.scan:
        command.predict(task)
        return
    task = task or ts3.tasks.Completer(**command.given("preset", "seed", *SETTINGS)).to(args.device)
    args.val_shapes = args.val_shapes or (SMALL_VAL_SHAPES if args.preset == "small" else None)
    tests = [task.dataset(folder, val_shapes=args.val_shapes) for folder in args.test or ()]
    for own in tests:
        task.check(own)
    if not (args.checkpoint and tests):
        val = shapes(args, task, "val")
        if args.checkpoint:
            command.evaluate(task, val, "Held-out shapes")
        else:
            command.fit(task, shapes(args, task, "train"), val)
        command.draw(task, val if len(val) else shapes(args, task, "train"), "prediction.png")
    for number, own in enumerate(tests):
        command.evaluate(task, own, str(args.test[number]))
        command.draw(task, own, f"test-{number + 1}.png")


def main() -> None:
    parser = make_parser()
    with one_line_errors(parser.prog):
        run(Command("complete", parser))


if __name__ == "__main__":
    main()

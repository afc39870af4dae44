"""Trains a network to complete partial scans of objects, scores it, and draws its predictions.

python examples/complete.py --preset small     procedural shapes, in two minutes on a CPU
python examples/complete.py --data DIR         the PCN data set, or a folder of meshes
python examples/complete.py --checkpoint runs/complete/checkpoint.pt --test DIR
python examples/complete.py --checkpoint runs/complete/checkpoint.pt --scan FILE
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from _files import add_file_options, file_options
from _loading import check_files
from _training import (
    Run,
    argument_parser,
    at_least,
    batches,
    load_weights,
    positive,
    start,
    train,
)
from torch import Tensor, nn
from torch.utils.data import Subset, default_collate

import torchsparse3d as ts3
import torchsparse3d.nn.functional as F

PRESETS = {
    "full": {
        **{"resolution": 64, "width": 1.0, "points": 16384, "emd_points": 1024},
        **{"steps": 2000, "batch_size": 32, "lr": 4e-3},
    },
    "small": {
        **{"resolution": 32, "width": 0.25, "points": 4096, "emd_points": 128},
        **{"steps": 500, "batch_size": 8, "lr": 1e-2, "val_shapes": 48},
    },
}
SCAN_POINTS = 2048
# These three suit shapes of about unit size. Real depth cameras are noisy, and simulated ones not.
CHAMFER_WEIGHT, EMD_WEIGHT, MOST_NOISE = 20.0, 2.0, 0.005
PROCEDURAL_VAL_SHAPES = 240
DRAWN_SHAPES = 6


def make_parser() -> argparse.ArgumentParser:
    parser = argument_parser(__doc__)
    add = parser.add_argument
    add("--data", type=Path, help="a PCN folder or a folder of meshes; default: procedural shapes")
    add("--test", type=Path, nargs="+", metavar="DIR", help="also score all the shapes in these")
    add("--val-shapes", type=at_least(1), metavar="N", help="score only so many, picked at random")
    add("--resolution", type=int, choices=(16, 32, 64, 128), help="of the finest voxel grid")
    add("--width", type=positive, help="scales every channel count")
    add("--points", type=at_least(1), help="in a prediction and in a complete shape")
    add("--emd-points", type=at_least(1), help="the EMD loss and score use so many of them")
    add("--scan", type=Path, help="complete this one point file, with --checkpoint")
    add("--up", choices=("x", "y", "z"), help="the axis that points up in --scan; default: y")
    add_file_options(parser)
    return parser


def defaults(args: argparse.Namespace) -> dict[str, Any]:
    if args.scan and not args.checkpoint:
        raise ValueError("--scan needs --checkpoint")
    if args.up and not args.scan:
        raise ValueError("--up applies only to --scan")
    return PRESETS[args.preset]


def load_shapes(run: Run, folder: Path | None, split: str) -> Any:
    """`split` is "train", "val", or "all" for a folder that is only scored."""
    options = {"partial_size": SCAN_POINTS, "complete_size": run.args.points}
    training = split == "train"
    if folder is None:
        count = 1_000_000 if training else run.args.val_shapes or PROCEDURAL_VAL_SHAPES
        return ts3.data.ProceduralShapes(count, seed=int(not training), **options)
    if (folder / "partial").is_dir():
        if split != "all":
            raise ValueError(f"{folder} has no train and val folders; score it with --test")
        return ts3.data.PairedShapes(folder, **options)
    if any((folder / name / "partial").is_dir() for name in ("train", "val", "test")):
        return ts3.data.PairedShapes(folder / ("test" if split == "all" else split), **options)
    return ts3.data.MeshShapes(folder, split, views=100 if training else 8, **options)


def thinned(points: Tensor, count: int) -> Tensor:
    """`count` of each cloud's points, at even steps through its rows."""
    return points[:, torch.arange(count, device=points.device) * points.shape[1] // count]


def losses(model: nn.Module, batch: ts3.data.Shape, emd_points: int) -> dict[str, Tensor]:
    noise = MOST_NOISE * torch.rand_like(batch.partial[:, :1, :1]).square()
    completion = model(batch.partial + noise * torch.randn_like(batch.partial))
    chamfer = F.chamfer_distance(completion.points, batch.complete, kind="l1")
    few = thinned(completion.points, emd_points), thinned(batch.complete, emd_points)
    return {
        "occupancy": completion.occupancy_loss(batch.complete),
        "chamfer": CHAMFER_WEIGHT * chamfer,
        "emd": EMD_WEIGHT * F.earth_mover_distance(*few, tol=0.1),
    }


@torch.no_grad()
def predict(run: Run, model: nn.Module, partial: Tensor) -> Tensor:
    with run.autocast():
        return model.eval()(partial).points


def scores(points: Tensor, complete: Tensor, emd_points: int) -> Tensor:
    """`[B, 4]`: CD-L1, CD-L2 and EMD in thousandths, and the F-score."""
    few = thinned(points, emd_points), thinned(complete, emd_points)
    columns = [
        1000 * F.chamfer_distance(points, complete, kind="l1", reduction="none"),
        1000 * F.chamfer_distance(points, complete, kind="l2", reduction="none"),
        1000 * F.earth_mover_distance(*few, reduction="none"),
        ts3.metrics.f_score(points, complete, reduction="none"),
    ]
    return torch.stack(columns, 1)


def picked(shapes: Any, count: int | None) -> Subset:
    """The same random choice in every run, so that the first few are a mixture too."""
    order = torch.randperm(len(shapes), generator=torch.Generator().manual_seed(0))
    return Subset(shapes, order[:count].tolist())


def evaluate(run: Run, model: nn.Module, shapes: Any, title: str, picture: Path | None) -> None:
    args = run.args
    shapes = picked(shapes, args.val_shapes)
    totals = torch.zeros(2, 4)
    for batch in batches(run, shapes, args.batch_size, collate=default_collate):
        for row, points in enumerate((batch.partial, predict(run, model, batch.partial))):
            totals[row] += scores(points, batch.complete, args.emd_points).sum(0).cpu()
    means = torch.stack(run.gather(totals)).sum(0) / len(shapes)
    run.print(f"{title}, {len(shapes)} scans (distances x 1000)")
    run.print(f"  {'':14}{'CD-L1':>8}{'CD-L2':>8}{'EMD':>8}{'F@0.01':>8}")
    for name, (l1, l2, emd, f_score) in zip(("partial input", "prediction"), means.tolist()):
        run.print(f"  {name:14}{l1:8.2f}{l2:8.3f}{emd:8.1f}{f_score:8.3f}")
    if picture and run.is_main:
        shown = default_collate([shapes[i] for i in range(min(DRAWN_SHAPES, len(shapes)))])
        prediction = predict(run, model, shown.partial.to(run.device))
        rows = {"input": shown.partial, "prediction": prediction, "truth": shown.complete}
        draw(run, rows, shown.name, picture)


def draw(run: Run, rows: dict[str, Tensor], names: Any, path: Path, up: str = "y") -> None:
    panels = [
        ts3.pictures.Panel(cloud, title=f"{name}: {row}")
        for row, clouds in rows.items()
        for name, cloud in zip(names, clouds)
    ]
    columns = len(names) if len(names) > 1 else len(rows)
    ts3.pictures.draw(panels, path, view="3d", up=up, columns=columns, width=340)
    run.print(f"Wrote {path}")


def complete_file(run: Run, model: nn.Module) -> None:
    path = run.args.scan
    points = ts3.data.read_points(path, **file_options(run.args)).xyz
    points = points[points.isfinite().all(1)]
    if not len(points):
        raise ValueError(f"{path} holds no finite point")
    # The network learnt on scans of this density.
    partial = points[torch.randperm(len(points))[:SCAN_POINTS]]
    up = run.args.up or "y"
    turn = 1 - "xyz".index(up)  # cycling the axes is a rotation
    prediction = predict(run, model, partial.roll(turn, 1)[None].to(run.device))
    prediction = prediction.roll(-turn, 2).cpu()
    target = run.args.out / f"{path.stem}-complete.ply"
    ts3.data.write_points(target, prediction[0])
    run.print(f"Wrote {target}")
    rows = {"input": points[None], "prediction": prediction}
    draw(run, rows, [path.stem], target.with_suffix(".png"), up)


def main() -> None:
    with start("complete", make_parser(), defaults) as run:
        args = run.args
        folders = vars(args).pop("test") or []  # they are no part of a checkpoint
        model = ts3.models.CompletionNet(args.points, resolution=args.resolution, width=args.width)
        model.to(run.device)
        if args.scan:
            return complete_file(run, load_weights(run, model)) if run.is_main else None
        scored = [(str(folder), load_shapes(run, folder, "all")) for folder in folders]
        if not (args.checkpoint and folders):
            scored.insert(0, ("Held-out shapes", load_shapes(run, args.data, "val")))
        for _, shapes in scored[not args.data and len(scored) > len(folders) :]:
            check_files(shapes, 200)
        train(
            run,
            model,
            None if args.checkpoint else load_shapes(run, args.data, "train"),
            lambda model, batch: losses(model, batch, args.emd_points),
            collate=default_collate,
            evaluate=lambda: evaluate(run, model, scored[0][1], scored[0][0], None),
        )
        first_folder = len(scored) - len(folders)
        for number, (title, shapes) in enumerate(scored, 1 - first_folder):
            picture = f"test-{number}.png" if number else "prediction.png"
            evaluate(run, model, shapes, title, args.out / picture)


if __name__ == "__main__":
    main()

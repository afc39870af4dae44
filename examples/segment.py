"""Trains a network to label every point of a LiDAR scan, scores it, and draws its prediction.

python examples/segment.py --preset small     simulated streets, in two minutes on a CPU
python examples/segment.py --data DIR         SemanticKITTI
python examples/segment.py --checkpoint runs/segment/checkpoint.pt --scan FILE
"""

import argparse
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from _lidar import add_scan_options, check_scan_options, note_intensities, read_lidar
from _loading import check_files
from _training import (
    Run,
    argument_parser,
    at_least,
    batches,
    load_weights,
    positive,
    start,
    to_device,
    train,
)
from torch import Tensor, nn
from torch.utils.data import Dataset, Subset

import torchsparse3d as ts3
import torchsparse3d.nn.functional as F

PRESETS = {
    "full": {"width": 1.0, "voxel_size": 0.05, "batch_size": 2, "lr": 3e-3},
    "small": {"width": 0.25, "voxel_size": 0.2, "batch_size": 2, "lr": 1e-2, "steps": 400},
}
SIMULATED_SENSORS: dict[str, Any] = {
    "full": {},
    "small": {"beams": 32, "columns": 512, "max_range": 40.0},
}
EPOCHS, FEWEST_STEPS = 15, 800
SCORED_TRAINING_SCANS = 100


def make_parser() -> argparse.ArgumentParser:
    parser = argument_parser(__doc__)
    add = parser.add_argument
    add("--data", type=Path, help="a SemanticKITTI folder; default: simulated streets")
    add("--train-sequences", nargs="+", metavar="NN", help="default: all other labelled ones")
    add("--val-sequences", nargs="+", metavar="NN", help="default: 08, or the last labelled one")
    add("--val-scans", type=at_least(1), metavar="N", help="score only so many, evenly spread")
    add("--model", choices=("minkunet", "spvcnn"))
    add("--width", type=positive, help="scales every channel count")
    add("--voxel-size", type=positive, help="in metres")
    add_scan_options(parser, "label")
    return parser


def defaults(args: argparse.Namespace) -> dict[str, Any]:
    check_scan_options(args)
    if (args.train_sequences or args.val_sequences) and not args.data:
        raise ValueError("--train-sequences and --val-sequences need --data")
    return {"model": "minkunet", **PRESETS[args.preset]}


class Batch(NamedTuple):
    points: Tensor  # [P, 4], the scans one after another
    labels: Tensor  # [P]
    scan: Tensor  # [P], the scan that each point is from
    size: int


def collate(scans: list[Any]) -> Batch:
    points, labels = (torch.cat([scan[field] for scan in scans]) for field in (0, 1))
    scan = torch.repeat_interleave(torch.tensor([len(scan[0]) for scan in scans]))
    usable = points.isfinite().all(1)
    if not usable.all():
        points, labels, scan = points[usable], labels[usable], scan[usable]
    return Batch(points, labels, scan, len(scans))


class Augmented(Dataset):
    def __init__(self, scans: Any) -> None:
        self.scans = scans

    def __len__(self) -> int:
        return len(self.scans)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        scan = self.scans[index]
        return ts3.data.augment_scan(scan.points, rotation=math.pi).points, scan.labels


class Segmenter(nn.Module):
    """Class scores `[P, classes]` for the points of a batch."""

    def __init__(self, args: argparse.Namespace, classes: int) -> None:
        super().__init__()
        self.voxel_size = args.voxel_size
        self.network: nn.Module
        if args.model == "spvcnn":
            self.network = ts3.models.SPVCNN(4, classes, args.width, voxel_size=args.voxel_size)
        else:
            self.network = ts3.models.MinkUNet(4, classes, args.width)

    def forward(self, batch: Batch) -> Tensor:
        xyz = batch.points[:, :3]
        # x and y would drown height and intensity at their own scale.
        feats = torch.cat([batch.points[:, :2] / 30, batch.points[:, 2:]], 1)
        if isinstance(self.network, ts3.models.SPVCNN):
            return self.network(xyz, feats, batch.scan, batch.size).float()
        x, rows = F.voxelize(xyz, feats, self.voxel_size, batch=batch.scan, batch_size=batch.size)
        return self.network(x).float().index_select(0, rows.clamp(min=0))


def losses(model: nn.Module, batch: Batch) -> dict[str, Tensor]:
    """Cross-entropy, and a soft IoU that gives rare classes as much say as common ones."""
    log_chances = model(batch).log_softmax(1)
    classes = torch.arange(log_chances.shape[1], device=log_chances.device)
    truth = (batch.labels[:, None] == classes).float()  # all zero for an unlabelled point
    chances = log_chances.exp() * (batch.labels[:, None] >= 0)
    overlap, sizes = (chances * truth).sum(0), truth.sum(0)
    missed = (1 - overlap / (chances.sum(0) + sizes - overlap).clamp(min=1)) * (sizes > 0)
    return {
        "entropy": -(log_chances * truth).sum() / sizes.sum().clamp(min=1),
        "iou": missed.sum() / (sizes > 0).sum().clamp(min=1),
    }


def load_data(run: Run) -> tuple[Any, Any]:
    """The training scans and the held-out ones."""
    args = run.args
    if args.data is None:
        args.steps = args.steps or FEWEST_STEPS
        sensor = SIMULATED_SENSORS[args.preset]
        training = ts3.data.SimulatedStreets(100_000, seed=0, **sensor)
        return training, ts3.data.SimulatedStreets(args.val_scans or 20, seed=1, **sensor)
    labelled = ts3.data.SemanticKitti(args.data).sequences
    chosen = args.train_sequences or ()
    chosen = chosen and ts3.data.SemanticKitti(args.data, chosen).sequences
    free = [name for name in labelled if name not in chosen]
    held_out = ["08"] if "08" in free else free[-1:] * (len(labelled) > 1)
    unseen = ts3.data.SemanticKitti(args.data, args.val_sequences or held_out)
    seen = ts3.data.SemanticKitti(
        args.data, chosen or [n for n in free if n not in unseen.sequences]
    )
    for name in seen.sequences + unseen.sequences:
        if name not in labelled:
            raise ValueError(f"sequence {name} has no labels; {', '.join(labelled)} have")
    if both := set(seen.sequences) & set(unseen.sequences):
        raise ValueError(f"sequence {min(both)} cannot be both trained on and held out")
    run.print(
        f"Training on {len(seen)} scans of sequences {' '.join(seen.sequences)}; "
        f"holding out {len(unseen)} of {' '.join(unseen.sequences) or 'none'}"
    )
    check_files(seen, 16)
    check_files(unseen, 200)
    note_intensities(args, seen)
    steps = EPOCHS * len(seen) // (args.batch_size * run.world_size)
    args.steps = args.steps or max(steps, FEWEST_STEPS)
    return seen, spread(unseen, args.val_scans or len(unseen))


def spread(scans: Any, count: int) -> Subset:
    count = min(count, len(scans))
    return Subset(scans, [i * len(scans) // count for i in range(count)])


@torch.no_grad()
def predict(run: Run, model: nn.Module, batch: Batch) -> Tensor:
    with run.autocast():
        return model.eval()(batch).argmax(1)


def evaluate(run: Run, model: nn.Module, scans: Any, names: tuple[str, ...], title: str) -> Tensor:
    """Prints the scores, and returns each class's IoU."""
    confusion = torch.zeros(len(names), len(names), dtype=torch.int64)
    for batch in batches(run, scans, collate=collate):
        confusion += ts3.metrics.confusion_matrix(
            predict(run, model, batch), batch.labels, len(names)
        ).cpu()
    confusion = torch.stack(run.gather(confusion)).sum(0)
    scores = ts3.metrics.segmentation_scores(confusion)
    line = f"{title}: accuracy {scores.accuracy:.1%}, mIoU {scores.miou:.1%}"
    if (present := int(confusion.any(1).sum())) < len(names):
        miou = ts3.metrics.segmentation_scores(confusion, absent="skip").miou
        line += f" ({miou:.1%} over the {present} of {len(names)} classes that occur)"
    run.print(line)
    return scores.iou


def draw(run: Run, points: Tensor, names: tuple[str, ...], path: Path, **labels: Tensor) -> None:
    panels = [ts3.pictures.Panel(points, labels=own, title=title) for title, own in labels.items()]
    ts3.pictures.draw(panels, path, crop=(-35, -25, -5, 35, 25, 10), class_names=names, width=900)
    run.print(f"Wrote {path}")


def label_file(run: Run, model: nn.Module, names: tuple[str, ...]) -> None:
    points = read_lidar(run.args).to(run.device)
    usable = points.isfinite().all(1)
    labels = torch.full_like(usable, -1, dtype=torch.int64)
    scan = torch.zeros_like(labels)[usable]
    labels[usable] = predict(run, model, Batch(points[usable], scan, scan, 1))
    path = run.args.out / f"{run.args.scan.stem}-labels.npy"
    np.save(path, labels.cpu().numpy())
    run.print(f"Wrote {path}: each point's index in {', '.join(names)}")
    draw(run, points, names, path.with_suffix(".png"), prediction=labels)


def main() -> None:
    with start("segment", make_parser(), defaults) as run:
        args = run.args
        names = (ts3.data.SemanticKitti if args.data else ts3.data.SimulatedStreets).label_names
        model = Segmenter(args, len(names)).to(run.device)
        if args.scan:
            return label_file(run, load_weights(run, model), names)
        seen, unseen = load_data(run)
        if run.saved is None and 0 < len(unseen) <= SCORED_TRAINING_SCANS:
            evaluate(run, model, unseen, names, "Held-out scans, before training")

        def score() -> Tensor:
            if args.data:
                some = spread(seen, SCORED_TRAINING_SCANS)
                iou = evaluate(run, model, some, names, "Training scans")
            return evaluate(run, model, unseen, names, "Held-out scans") if len(unseen) else iou

        train(run, model, Augmented(seen), losses, collate=collate, evaluate=score)
        for name, value in zip(names, score().tolist()):
            run.print(f"  {name:14}{'-' if math.isnan(value) else format(value, '.1%'):>6}")
        if run.is_main:
            batch = to_device(collate([(unseen if len(unseen) else seen)[0]]), run.device)
            prediction = predict(run, model, batch)
            draw(
                run,
                batch.points,
                names,
                args.out / "prediction.png",
                prediction=prediction,
                truth=batch.labels,
            )


if __name__ == "__main__":
    main()

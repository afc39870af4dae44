"""Describes a point file and draws it.

python examples/show.py scan.las --color intensity --view 3d
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
from _command import file_parser, positive
from torch import Tensor

import torchsparse3d as ts3
import torchsparse3d.nn.functional as F

MOST_CLASSES = 40


def make_parser() -> argparse.ArgumentParser:
    parser = file_parser(__doc__)
    add = parser.add_argument
    add("file", type=Path)
    add("--color", type=str.lower, metavar="FIELD", help="a field, or rgb; default: the height")
    add("--view", choices=("top", "3d"), default="top")
    add("--up", choices=("x", "y", "z"), default="z")
    add("--voxel-size", type=positive, help="also draw the voxels of this size")
    add("--out", type=Path, help="default: runs/show/<name>.png")
    return parser


def describe(cloud: ts3.data.PointCloud, finite: Tensor) -> None:
    print(f"{len(cloud):,} points, {len(finite):,} of them finite")
    for axis, values in zip("xyz", finite.T) if len(finite) else ():
        print(f"  {axis} from {values.min():.3f} to {values.max():.3f}")
    print(f"Fields: {', '.join(cloud.fields) or 'none'}")


def colouring(cloud: ts3.data.PointCloud, name: str | None) -> tuple[dict[str, Any], list[str]]:
    """The panel's arguments, and the names of its classes."""
    if name is None:
        return {}, []
    if name == "rgb":
        rgb = cloud.stack("red", "green", "blue")
        white = 65535 if (rgb > 255).any() else 255 if (rgb > 1).any() else 1
        return {"colors": rgb / white}, []
    field = np.asarray(cloud[name])
    classes, labels = np.unique(field, return_inverse=True)
    if field.dtype.kind == "U" or (len(classes) <= MOST_CLASSES and (classes % 1 == 0).all()):
        return {"labels": labels}, [str(value).removesuffix(".0") for value in classes]
    return {"values": field}, []


def voxel_panel(finite: Tensor, size: float) -> ts3.pictures.Panel:
    # A range around the points keeps survey coordinates within reach of 32-bit voxel numbers.
    low, high = finite.double().aminmax(dim=0)
    point_range = torch.cat([(low / size).floor() * size - size, high + size]).tolist()
    x, _ = F.voxelize(finite, finite, size, point_range=point_range)
    title = f"{len(x.feats):,} voxels, by height"
    return ts3.pictures.Panel(x, voxel_size=size, point_range=point_range, title=title)


def show(args: argparse.Namespace) -> None:
    cloud = ts3.data.read_points(args.file, columns=args.columns, decimal=args.decimal)
    finite = cloud.xyz[cloud.xyz.isfinite().all(1)]
    describe(cloud, finite)
    content, names = colouring(cloud, args.color)
    panels = [ts3.pictures.Panel(cloud, title=args.file.name, **content)]
    if args.voxel_size and len(finite):
        panels.append(voxel_panel(finite, args.voxel_size))
    path = args.out or Path("runs") / "show" / f"{args.file.stem}.png"
    ts3.pictures.draw(panels, path, view=args.view, up=args.up, class_names=names, width=900)
    print(f"Wrote {path}")


def main() -> None:
    parser = make_parser()
    try:
        show(parser.parse_args())
    except KeyError as error:
        raise SystemExit(f"{parser.prog}: error: {error.args[0]}") from None
    except (ValueError, TypeError, OSError, ImportError) as error:
        raise SystemExit(f"{parser.prog}: error: {error}") from None


if __name__ == "__main__":
    main()

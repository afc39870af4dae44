"""Reads a user's own scan for the LiDAR examples."""

import argparse
import sys
from pathlib import Path
from typing import Any

import torch
from _files import add_file_options, file_options
from torch import Tensor

import torchsparse3d as ts3

INTENSITY_FIELDS = ("intensity", "reflectance", "remission", "reflectivity", "scalar_intensity")
FARTHEST_MEDIAN = 200.0  # metres; a scan that lies farther out is in a map's frame


def add_scan_options(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument("--scan", type=Path, help=f"{purpose} this point file, with --checkpoint")
    parser.add_argument(
        "--sensor",
        type=float,
        nargs=3,
        metavar=("X", "Y", "Z"),
        help="its place in --scan; default: 0 0 0",
    )
    add_file_options(parser)


def check_scan_options(args: argparse.Namespace) -> None:
    if args.scan and not args.checkpoint:
        raise ValueError("--scan needs --checkpoint")
    if args.sensor and not args.scan:
        raise ValueError("--sensor needs --scan")
    if not torch.tensor(args.sensor or 0.0).isfinite().all():
        raise ValueError(f"--sensor must be finite, got {args.sensor}")


def read_lidar(args: argparse.Namespace) -> Tensor:
    """`--scan` as float32 `[P, 4]`: x, y and z from the sensor, and an intensity from 0 to 1."""
    path, sensor = args.scan, args.sensor
    guess_scale = not getattr(args, "raw_intensity", False)
    cloud = ts3.data.read_points(path, **file_options(args))
    xyz = cloud.xyz.double()  # map coordinates have half-metre steps in float32
    usable = xyz[xyz.isfinite().all(1)]
    if len(usable) == 0:
        raise ValueError(f"{path} has no finite points")
    middle, origin = usable.median(0).values, xyz.new_tensor(sensor or [0, 0, 0])
    if (distance := (middle - origin).norm()) > FARTHEST_MEDIAN:
        place = " ".join(f"{value:.1f}" for value in middle.tolist())
        raise ValueError(
            f"{path} lies around {place}, {distance:,.0f} m from the sensor. It must be in metres, "
            "and --sensor X Y Z must be a place in it about 1.7 m above the road"
        )
    return torch.column_stack([(xyz - origin).float(), _intensity(cloud, path, guess_scale)])


def _intensity(cloud: ts3.data.PointCloud, path: Path, guess_scale: bool) -> Tensor:
    name = next((name for name in INTENSITY_FIELDS if name in cloud), None)
    if name is None:
        print(f"{path} has no intensity, so 0 is used", file=sys.stderr)
        return torch.zeros(len(cloud))
    if not isinstance(cloud[name], Tensor) or cloud[name].dim() != 1:
        raise ValueError(f"{path}: {name} must be one number a point")
    intensity = cloud[name].float()
    if gaps := int((cloud.xyz.isfinite().all(1) & ~intensity.isfinite()).sum()):
        print(f"{path} has no intensity for {gaps:,} points, so 0 is used", file=sys.stderr)
    intensity = intensity.nan_to_num(0, 0, 0)
    if guess_scale and (highest := intensity_scale([intensity])) > 1:
        print(f"{path} has intensities above 1, so they are divided by {highest}", file=sys.stderr)
        intensity = intensity / highest
    return intensity


def intensity_scale(intensities: list[Tensor]) -> int:
    values = torch.cat(intensities).nan_to_num(0, 0, 0)
    return 65535 if (values > 255).any() else 255 if (values > 1).any() else 1


def note_intensities(args: argparse.Namespace, scans: Any) -> None:
    """Notes for the checkpoint whether a new run trains on intensities above 1."""
    if not args.resume and not args.checkpoint:
        some = range(0, len(scans), max(len(scans) // 16, 1))
        args.raw_intensity = intensity_scale([scans[i].points[:, 3] for i in some]) > 1

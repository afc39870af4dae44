"""Chooses a segmenter's classes, features, voxels and crops from its data."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from ..data import PointCloud, SemanticKitti
from ..nn import functional as F
from ._clouds import (
    FARTHEST_MEDIAN,
    Columns,
    Features,
    check_has_points,
    feature_names,
    field_of,
    fitted_scaling,
    numbered_features,
)
from ._loading import Items, parts_of, progress_bar, sampled, source_of
from ._point_files import (
    LABEL_FIELDS,
    Value,
    classes_found,
    classes_of,
    count_values,
    counts_listed,
    files_of,
    label_field_of,
    read_cloud,
)
from ._sequences import is_semantic_kitti
from ._task import Data, Settings
from ._tiles import patch_of, tile_size_for, voxel_size_for

_USUAL_FEATURES = ("intensity", "red", "green", "blue", "return_number", "number_of_returns")
_CROPS = {"full": (150, 60_000), "small": (64, 6_000)}  # the most layers, and a crop's voxels
_SAMPLED_CLOUDS, _SAMPLED_POINTS = 8, 50_000
_WIDEST_SPACING = 32  # voxels; not even a network's coarsest level joins points so far apart


def settings_for(data: Data, given: Settings, options: Settings) -> Settings:
    """`given`, with all that it lacks. `options` are those of `read_points`."""
    if "features" in given:
        given = given | {"features": feature_names(given["features"])}
    if not isinstance(data, str | os.PathLike):
        return _for_items(data, given)
    if not is_semantic_kitti(Path(data)):
        return _for_files(files_of(Path(data), "all")[0], given, options)
    label_map: Settings = {"label_map": classes_of(given["classes"])} if "classes" in given else {}
    scans = SemanticKitti(data, columns=options["columns"], **label_map)
    features = scans._reader.settle_features(scans.paths[0])
    if given.get("features", features) != features:
        raise ValueError(f"the features of these scans are {features}, got {given['features']}")
    own = {
        "classes": scans.label_map,
        "features": features,
        "reading": (".bin", options["columns"]),
    }
    return _for_items(scans, own | given)


def _for_items(data: Items, given: Settings) -> Settings:
    if len(data) == 0:
        raise ValueError("there is no training data")
    points = [parts_of(item, "points", "labels")[0] for item in sampled(data, 16)]
    names = given.get("features", numbered_features(np.shape(points[0])[1] - 3))
    clouds = list(map(Features(names, None).columns, points))
    classes = given.get("classes") or getattr(source_of(data), "label_names", None)
    if classes is None:
        everything = (parts_of(item, "points", "labels")[1] for item in sampled(data, 1000))
        highest = max(int(torch.as_tensor(own).max()) for own in everything if len(own))
        classes = [str(number) for number in range(highest + 1)]
    own = {"classes": classes, "features": names, **fitted_scaling(names, clouds), **given}
    middles = [np.nanmedian(cloud.xyz, 0) for cloud in clouds if len(cloud.xyz)]
    if "tile_size" in given or np.linalg.norm(middles, axis=1).max() > FARTHEST_MEDIAN:
        return _sizes([patch_of(cloud.xyz) for cloud in clouds[:_SAMPLED_CLOUDS]], own) | own
    return own


def _for_files(paths: Sequence[Path], given: Settings, options: Settings) -> Settings:
    wanted, field = given.get("features", _USUAL_FEATURES), given.get("label_field")
    chosen = set(sampled(paths, _SAMPLED_CLOUDS))
    counts: Counter[Value] = Counter()
    samples, patches, names = [], [], list(wanted)
    for path in progress_bar("reading", paths, leave=False, delay=1):
        cloud = read_cloud(path, (*wanted, *([field.lower()] if field else LABEL_FIELDS)), options)
        check_has_points(cloud.xyz.numpy(), str(path))
        field = label_field_of(cloud, field, path)
        counts += count_values(np.asarray(cloud[field]))
        if "features" in given:
            Features(wanted, None).columns(cloud, str(path))
        names = [name for name in names if field_of(cloud, name)]
        if path in chosen:
            patches.append(patch_of(cloud.xyz.numpy()))
            samples.append(_thinned(cloud))
        del cloud
    if field in given.get("features", ()):
        raise ValueError(f"{field} holds the labels, so it cannot be a feature")
    if "features" not in given:
        names = [name for name in names if name != field and _varies(name, samples)]
    classes = (
        classes_of(given["classes"]) if "classes" in given else classes_found(counts, str(field))
    )
    if not any(value in counts for own in classes.values() for value in own):
        raise ValueError(
            f"no point has one of the classes. The values of {field} are: {counts_listed(counts)}"
        )
    clouds: list[Columns] = list(map(Features(names, None).columns, samples))
    own = {"features": names, **fitted_scaling(names, clouds), "rescale_above": None}
    own["reading"] = (paths[0].suffix.lower(), options["columns"], options["decimal"])
    return own | _sizes(patches, given) | given | {"classes": classes, "label_field": field}


def _thinned(cloud: PointCloud) -> PointCloud:
    return cloud[np.arange(0, len(cloud), max(len(cloud) // _SAMPLED_POINTS, 1))]


def _varies(name: str, samples: Sequence[PointCloud]) -> bool:
    values = np.concatenate([np.asarray(cloud[str(field_of(cloud, name))]) for cloud in samples])
    return values.ndim == 1 and values.dtype.kind in "iuf" and len(np.unique(values)) > 1


def _sizes(patches: Sequence[np.ndarray], given: Settings) -> Settings:
    layers, voxels = _CROPS[given["preset"]]
    middle = len(patches) // 2
    size = given.get("voxel_size") or sorted(voxel_size_for(own, layers) for own in patches)[middle]
    if (
        "voxel_size" in given
        and (spacing := min(map(_spacing, patches))) > _WIDEST_SPACING * size > 0
    ):
        raise ValueError(
            f"voxels of {size:g} would have no neighbours: the points are about {spacing:.2g} apart"
        )
    return {
        "voxel_size": size,
        "tile_size": sorted(tile_size_for(p, size, voxels) for p in patches)[middle],
    }


def _spacing(patch: np.ndarray) -> float:
    points = torch.from_numpy(patch)
    distances = F.knn(points[:: max(len(points) // 1000, 1)], points, 2).distances[:, 1]
    return float(distances.nan_to_num(0, 0).median().sqrt())

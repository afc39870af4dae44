"""What release 0.1 stores, written out by hand. Every later release must open it.

Do not edit these values to suit a change: add a new format beside the old one.
"""

import copyreg
import hashlib
import io
import math
import pickle
import sys
import types
from fractions import Fraction
from unittest import mock

import numpy as np
import pytest
import torch
from example_runs import call_main
from torch import tensor

import torchsparse3d as ts3
import torchsparse3d.nn as spnn
import torchsparse3d.nn.functional as F
from torchsparse3d.compat import spconv, torchsparse, torchsparse14

pytestmark = pytest.mark.no_sanitizer


class Record:
    """A pickled object as its class's name and its state, with none of our code involved."""

    path = ""

    def __setstate__(self, state):
        self.state = state


def taken_apart(value):
    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith("torchsparse3d"):
                return type(name, (Record,), {"path": f"{module}.{name}"})
            return super().find_class(module, name)

    return plain(Unpickler(io.BytesIO(pickle.dumps(value))).load())


def plain(value):
    if isinstance(value, Record):
        return value.path, plain(value.state)
    if isinstance(value, torch.Tensor):
        return value.dtype, value.tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return type(value)(map(plain, value)) if isinstance(value, list | tuple) else value


def stored(path, state, save=pickle.dump):
    """The file that `save` writes for an instance of the class at `path`."""
    module, _, name = path.rpartition(".")
    members = {"__reduce_ex__": lambda self, _: (copyreg.__newobj__, (type(self),), state)}
    kind = type(name, (), {"__module__": module, **members})
    file = io.BytesIO()
    with mock.patch.dict(sys.modules, {module: types.SimpleNamespace(**{name: kind})}):
        save(kind(), file)
    return io.BytesIO(file.getvalue())


def int32(rows):
    return tensor(rows, dtype=torch.int32)


SPARSE_TENSOR = {
    "format": 1,
    "feats": tensor([[3.0], [4.0]]),
    "levels": [
        {
            "coords": int32([[0, 0, 0, 0], [1, 2, 0, 0]]),
            "stride": ((1, 1), (2, 1), (2, 1)),
            "spatial_shape": (3, 1, 1),
            "batch_size": 3,
        },
        {
            "coords": int32([[1, 4, 0, 1], [0, 1, 0, 0]]),
            "stride": ((1, 2), (1, 1), (1, 1)),
            "spatial_shape": (6, 2, 2),
            "batch_size": 3,
        },
    ],
}


@pytest.mark.parametrize(
    ("save", "load"),
    [(pickle.dump, pickle.load), (torch.save, lambda file: torch.load(file, weights_only=True))],
    ids=["pickle", "torch.save"],
)
def test_a_sparse_tensor_opens(save, load):
    x = load(stored("torchsparse3d.SparseTensor", SPARSE_TENSOR, save))
    assert (x.feats.tolist(), x.coords.tolist()) == ([[3], [4]], [[0, 0, 0, 0], [1, 2, 0, 0]])
    assert (x.stride, x.spatial_shape, x.batch_size) == ((1, 2, 2), (3, 1, 1), 3)
    fine = F.upsample(x)
    assert (fine.feats.tolist(), fine.coords.tolist()) == ([[4], [3]], [[1, 4, 0, 1], [0, 1, 0, 0]])
    assert (fine.stride, fine.spatial_shape) == ((Fraction(1, 2), 1, 1), (6, 2, 2))


def test_a_sparse_tensor_is_stored_so():
    fine = ts3.SparseTensor(
        tensor([[4.0], [3.0]]),
        tensor([[1, 4, 0, 1], [0, 1, 0, 0]]),
        (Fraction(1, 2), 1, 1),
        spatial_shape=(6, 2, 2),
        batch_size=3,
    )
    assert taken_apart(F.max_pool3d(fine, 2)) == (
        "torchsparse3d.SparseTensor",
        plain(SPARSE_TENSOR),
    )


FEATS, COORDS, XYZ = tensor([[5.0]]), int32([[0, 2, 4, 0]]), tensor([[1.0, 2.0, 3.0]])
NO_CACHES = torchsparse.utils.tensor_cache.TensorCache()
RECORDS = {
    "data.PointCloud": (
        ts3.data.PointCloud(XYZ, {"ring": tensor([7])}),
        {"xyz": XYZ, "fields": {"ring": tensor([7])}},
    ),
    "compat.spconv.core.SparseConvTensor": (
        spconv.SparseConvTensor(FEATS, COORDS, [3, 5, 1], 2),
        {
            **{"features": FEATS, "indices": COORDS, "spatial_shape": [3, 5, 1], "batch_size": 2},
            **{"indice_dict": {}, "grid": None, "voxel_num": None},
        },
    ),
    "compat.torchsparse.tensor.SparseTensor": (
        torchsparse.SparseTensor(FEATS, COORDS, 2, (1, 3, 5, 1)),
        {
            **{"feats": FEATS, "coords": COORDS, "stride": (2, 2, 2)},
            **{"spatial_range": (1, 3, 5, 1), "_caches": NO_CACHES},
        },
    ),
    "compat.torchsparse14.tensor.SparseTensor": (
        torchsparse14.SparseTensor(FEATS, COORDS, 2),
        {"feats": FEATS, "coords": COORDS, "stride": (2, 2, 2), "cmaps": {}, "kmaps": {}},
    ),
    "compat.torchsparse.PointTensor": (
        torchsparse14.PointTensor(FEATS, XYZ),
        {
            **{"F": FEATS, "C": XYZ, "idx_query": {}, "weights": {}},
            "additional_features": {"idx_query": {}, "counts": {}},
        },
    ),
}


@pytest.mark.parametrize("name", RECORDS)
def test_other_records_are_stored_so_and_open(name):
    path, (value, state) = f"torchsparse3d.{name}", RECORDS[name]
    assert taken_apart(value) == (path, taken_apart(state))
    opened = pickle.load(stored(path, state))
    assert type(opened) is type(value)
    assert taken_apart({key: getattr(opened, key) for key in state}) == taken_apart(state)


def test_the_caches_of_torchsparse_are_stored_so():
    path = "torchsparse3d.compat.torchsparse.utils.tensor_cache.TensorCache"
    assert taken_apart(NO_CACHES) == (path, {"cmaps": {}, "kmaps": {}, "hashmaps": {}})


def layout(module):
    """In order, because an optimiser's state goes by the position of each parameter."""
    state = module.state_dict()
    assert "torchsparse3d" not in str(pickle.dumps(state))
    return " ".join(f"{key}:{'x'.join(map(str, value.shape))}" for key, value in state.items())


def batch_norm(prefix):
    names = ("weight:4", "bias:4", "running_mean:4", "running_var:4", "num_batches_tracked:")
    return " ".join(prefix + name for name in names)


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (spnn.Conv3d(4, 6, (1, 2, 3), groups=2, bias=True), "weight:6x2x1x2x3 bias:6"),
        (spnn.Conv3d(4, 6, (1, 2, 3), 2, groups=2, transposed=True), "weight:4x3x1x2x3"),
        (spnn.Linear(2, 4), "weight:4x2 bias:4"),
        (spnn.BatchNorm(4), batch_norm("")),
        (spnn.GroupNorm(2, 4), "weight:4 bias:4"),
        (spnn.InstanceNorm(4, affine=True), "weight:4 bias:4"),
        (spnn.LayerNorm(4), "weight:4 bias:4"),
        (
            spnn.ResidualBlock(2, 4),
            f"body.0.weight:4x2x3x3x3 {batch_norm('body.1.')} body.3.weight:4x4x3x3x3 "
            f"{batch_norm('body.4.')} shortcut.0.weight:4x2x1x1x1 {batch_norm('shortcut.1.')}",
        ),
    ],
    ids=lambda value: type(value).__name__,
)
def test_the_state_dicts_of_layers(layer, expected):
    assert layout(layer) == expected


def waves(*shape, seed=0):
    """Irregular values from -1 to 1 that depend on no random generator."""
    steps = torch.arange(math.prod(shape), dtype=torch.float64)
    return (steps * steps * 0.37 + steps + seed).sin().float().view(shape)


def fixed_weights(module):
    state = {}
    for seed, (key, value) in enumerate(module.state_dict().items()):
        values = waves(*value.shape, seed=seed)
        if value.dim() > 1:
            values = values * (3 / value[0].numel()) ** 0.5
        else:
            values = values / 4 + key.endswith(("weight", "running_var"))
        state[key] = values.to(value.dtype)
    return state


POINTS = (waves(600, 4) + 1) * tensor([3.0, 3.0, 0.5, 0.5])
GRID = {"voxel_size": (0.2, 0.2, 0.05), "point_range": (0, 0, -0.5, 6.4, 6.4, 1.5)}


def voxels():
    x, _ = F.voxelize(POINTS[:, :3], POINTS, **GRID)
    return ts3.SparseTensor(x.feats, x.coords, spatial_shape=(32, 32, 41))


def best_detection(model):
    found = model(POINTS)
    return torch.cat([found.boxes[0], found.scores[:1]])


def detector(pooling):
    return ts3.models.TwoStageDetector(width=0.5, pooling=pooling, score_threshold=0.0, **GRID)


NETWORKS = {
    "MinkUNet": (lambda: ts3.models.MinkUNet(4, 5, 0.25), lambda model: model(voxels())),
    "SPVCNN": (
        lambda: ts3.models.SPVCNN(4, 5, 0.25, voxel_size=0.2),
        lambda model: model(POINTS[:, :3], POINTS),
    ),
    "SecondBackbone": (
        lambda: ts3.models.SecondBackbone(4, 0.5),
        lambda model: model(voxels())[-1].feats,
    ),
    "CompletionNet": (
        lambda: ts3.models.CompletionNet(256, resolution=16, width=0.25),
        lambda model: model(POINTS[None, :, :3]).points,
    ),
    "detector, aware": (lambda: detector("aware"), best_detection),
    "detector, grid": (lambda: detector("grid"), best_detection),
    "RoIGridPool": (
        lambda: spnn.RoIGridPool([4], radii=[0.8], grid_size=2, channels=8, **GRID),
        lambda model: model([voxels()], tensor([[3, 3, 0.5, 4, 2, 1, 0.3]])),
    ),
}
# A digest of the keys and shapes, and two projections of the result that release 0.1 gives.
RELEASED = {
    "MinkUNet": ("409234ec682e", -13.4146, -7.76182),
    "SPVCNN": ("f30b80a9cc5e", -102.403, 375.556),
    "SecondBackbone": ("b22fe9749f08", -3.1658, -1.38738),
    "CompletionNet": ("32f8e00828a5", -9.54706, 56.4922),
    "detector, aware": ("c2c4dd9ec223", 1.82212, 1.06911),
    "detector, grid": ("0b87d5b3e8fa", 9.30198, 3.53209),
    "RoIGridPool": ("6add269c63b3", 4.69734, -1.40147),
}


@pytest.mark.parametrize("name", NETWORKS)
@torch.no_grad()
def test_a_networks_weights_keep_their_layout_and_meaning(name):
    make, call = NETWORKS[name]
    model, (digest, *projections) = make().eval(), RELEASED[name]
    assert hashlib.sha256(layout(model).encode()).hexdigest()[:12] == digest
    model.load_state_dict(fixed_weights(model))
    out = call(model).flatten()
    assert (waves(2, len(out)) @ out).tolist() == pytest.approx(projections, rel=1e-3)


def checkpoint(example, config, model, optimizer=None):
    shared = {"preset": "small", "steps": 2, "batch_size": 2, "lr": 0.01, "seed": 0}
    return {
        "format": 1,
        "example": example,
        "config": {**shared, "sync_bn": False, **config},
        "paths": ["data"] if config.get("data") else [],
        "step": 1,
        "model": model,
        "optimizer": optimizer,
        "scaler": {},
        "random": [{"cpu": torch.Generator().manual_seed(5).get_state()}],
    }


def test_a_checkpoint_resumes(tmp_path):
    model = {"0.weight": waves(2, 4), "0.bias": waves(2), "1.weight": waves(2), "1.bias": waves(2)}
    model |= {"1.running_mean": torch.zeros(2), "1.running_var": torch.ones(2)}
    model |= {"1.num_batches_tracked": tensor(1), "3.weight": waves(1, 2), "3.bias": waves(1)}
    order = ("0.weight", "3.weight", "0.bias", "1.weight", "1.bias", "3.bias")  # matrices first
    # Moments so large that they alone set the next step.
    moments = {
        index: {
            "step": tensor(1e4),
            "exp_avg": torch.full_like(model[key], 1e6 * index),
            "exp_avg_sq": torch.full_like(model[key], 1e12),
        }
        for index, key in enumerate(order)
    }
    group = {"lr": 0.01, "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0.0, "fused": True}
    groups = [{**group, "params": [0, 1]}, {**group, "params": [2, 3, 4, 5]}]
    saved = checkpoint("toy", {"hidden": 2}, model, {"state": moments, "param_groups": groups})
    torch.save(saved, tmp_path / "checkpoint.pt")

    weights = call_main("toy_example", "--resume", "--out", tmp_path, "--device", "cpu")["weights"]
    for index, key in enumerate(order):
        step = 0.005 * 0.9 * index / 0.99**0.5  # the last step has half the peak rate
        torch.testing.assert_close(weights[key], model[key] - step, rtol=0, atol=1e-6)
    written = torch.load(tmp_path / "checkpoint.pt", weights_only=True)
    assert written.keys() > saved.keys() and written["config"].items() >= saved["config"].items()


def test_a_segmentation_checkpoint_opens(tmp_path):
    network = ts3.models.MinkUNet(4, 19, 0.25).eval()
    network.load_state_dict(fixed_weights(network))
    x, rows = F.voxelize(POINTS[:, :3], POINTS / tensor([30, 30, 1, 1]), 0.3)
    network.head.bias.data -= network(x).detach().mean(0)  # or one class would win everywhere
    config = {"data": "/gone", "train_sequences": None, "val_sequences": ["08"], "val_scans": None}
    config |= {"model": "minkunet", "width": 0.25, "voxel_size": 0.3}
    apply_to_a_file(tmp_path, "segment", config, network.state_dict(prefix="network."))
    expected = network(x).argmax(1)[rows]
    assert len(expected.unique()) > 5
    assert np.load(tmp_path / "own-labels.npy").tolist() == expected.tolist()


def test_a_completion_checkpoint_opens(tmp_path):
    network = ts3.models.CompletionNet(256, resolution=16, width=0.25).eval()
    network.load_state_dict(fixed_weights(network))
    config = {"data": None, "val_shapes": 48, "resolution": 16, "width": 0.25, "points": 256}
    config |= {"emd_points": 128, "up": None}
    apply_to_a_file(tmp_path, "complete", config, network.state_dict())
    points = ts3.data.read_points(tmp_path / "own-complete.ply").xyz
    assert F.chamfer_distance(points, network(POINTS[None, :, :3]).points[0]) < 1e-6


def test_a_detection_checkpoint_opens(tmp_path):
    grid = {"point_range": (0, -12.8, -2.6, 32, 12.8, 1), "voxel_size": (0.1, 0.1, 0.15)}
    network = ts3.models.TwoStageDetector(width=0.5, proposals=32, **grid).eval()
    network.load_state_dict(fixed_weights(network))
    config = {"data": None, "train_split": None, "val_split": None, "val_scenes": 60}
    config |= {"augment": False, "pooling": "aware", "width": 0.5}
    apply_to_a_file(tmp_path, "detect", config, network.state_dict())
    best = ts3.data.read_points(tmp_path / "own-boxes.csv").xyz[0]
    assert best.tolist() == pytest.approx(best_detection(network)[:3].tolist(), abs=0.01)


def test_a_loaded_completer_thins_a_scan_as_the_first_release_did(tmp_path):
    scan = waves(3000, 3)
    torch.manual_seed(0)
    network = ts3.models.CompletionNet(256, resolution=16, width=0.25).eval()
    expected = network(scan[torch.randperm(3000)[:2048]][None]).points[0]
    config = {"data": None, "resolution": 16, "width": 0.25, "points": 256, "emd_points": 128}
    torch.save(checkpoint("complete", config, network.state_dict()), tmp_path / "old.pt")
    torch.testing.assert_close(ts3.tasks.load(tmp_path / "old.pt").predict(scan), expected)


def test_a_loaded_segmenter_scales_intensities_as_the_first_release_did(tmp_path):
    network = ts3.models.MinkUNet(4, 11, 0.25).eval()
    points = torch.rand(500, 4) * tensor([9, 9, 2, 3])
    x, rows = F.voxelize(points[:, :3], points / tensor([30, 30, 1, 255]), 0.3)
    network.head.bias.data -= network(x).detach().mean(0)
    config = {"data": None, "model": "minkunet", "width": 0.25, "voxel_size": 0.3}
    torch.save(checkpoint("segment", config, network.state_dict(prefix="network.")), tmp_path / "a")
    with pytest.warns(UserWarning, match="divided by 255"):
        labels = ts3.tasks.load(tmp_path / "a").predict(points)
    assert labels.equal(network(x).argmax(1)[rows]) and len(labels.unique()) > 3


def apply_to_a_file(folder, example, config, weights):
    torch.save(checkpoint(example, config, weights), folder / "old.pt")
    POINTS.numpy().tofile(folder / "own.bin")
    options = ["--checkpoint", folder / "old.pt", "--scan", folder / "own.bin", "--device", "cpu"]
    with mock.patch("torchsparse3d.pictures.draw"):
        call_main(example, *options, "--out", folder)

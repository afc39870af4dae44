"""Code and files made for another version, and the usual slips, get their remedy or just work."""

import subprocess
import sys
import warnings

import pytest
import torch
from helpers import assert_near, random_coords

import torchsparse3d as ts3
import torchsparse3d.nn as spnn
from torchsparse3d.compat import spconv, torchsparse, torchsparse14


def scene(samples, order, shape=(16, 16, 16)):
    """(batch, x, y, z), as a loader might order it."""
    coords = random_coords(300, shape, samples)
    if order == "by sample":
        return coords[coords[:, 0].argsort()]
    return coords.unique(dim=0) if order == "sorted" else coords


def convolve(version, coords, device="cpu", **options):
    x = version.SparseTensor(torch.ones(len(coords), 1), coords).to(device)
    return version.nn.Conv3d(1, 1, **options).to(device)(x)


@pytest.mark.parametrize("order", ["by sample", "sorted", "shuffled"])
@pytest.mark.parametrize("samples", [1, 2, 8])
def test_the_other_versions_columns_are_noticed(device, samples, order):
    coords = scene(samples, order)
    with pytest.warns(UserWarning, match='"torchsparse14"'):
        convolve(torchsparse, coords.roll(-1, 1), device)
    with pytest.warns(UserWarning, match=r'"torchsparse"'):
        convolve(torchsparse14, coords, device)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("order", ["by sample", "sorted"])
@pytest.mark.parametrize(
    "samples, shape", [(1, (16, 16, 16)), (4, (16, 16, 1)), (8, (16, 16, 1)), (32, (16, 16, 16))]
)
def test_the_right_columns_pass_in_silence(samples, shape, order):
    coords = scene(samples, order, shape)
    convolve(torchsparse, coords)
    convolve(torchsparse14, coords.roll(-1, 1))


@pytest.mark.parametrize("shift", [(8, 0, 0, 0), (0, 8, 0, 0)])
def test_negative_coordinates_in_the_old_order_name_the_old_version(shift):
    with pytest.raises(ValueError, match='"torchsparse14"'):
        convolve(torchsparse, scene(2, "sorted").roll(-1, 1) - torch.tensor(shift))


def test_the_old_caches_and_layers_name_their_version():
    with pytest.raises(AttributeError, match='"torchsparse14"'):
        torchsparse.SparseTensor(None, None).cmaps.setdefault(1, None)
    old, new = torchsparse14.nn.Conv3d(1, 1), torchsparse.nn.Conv3d(1, 1)
    with pytest.raises(ValueError, match='"torchsparse14"'):
        new.__setstate__(vars(old))
    with pytest.raises(ValueError, match='"torchsparse"'):
        old.__setstate__(vars(new))


def test_a_border_rule_that_leaves_no_voxel_warns(device):
    flat = scene(1, "sorted", (20, 20, 1))
    with pytest.warns(UserWarning, match="no voxel"):
        assert len(convolve(torchsparse, flat, device, kernel_size=2, stride=2).feats) == 0
    corner = torch.tensor([[0, 4, 4, 4]], device=device)
    x = spconv.SparseConvTensor(torch.ones(1, 1, device=device), corner, [5] * 3, 1)
    with pytest.warns(UserWarning, match="no voxel"):
        spconv.SparseMaxPool3d(2)(x)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        convolve(torchsparse, flat[:0], device, kernel_size=2, stride=2)


@pytest.mark.parametrize(
    "run",
    [
        lambda f, c, shape: spconv.SubMConv3d(1, 1, 3)(spconv.SparseConvTensor(f, c, shape, 2)),
        lambda f, c, shape: spnn.Conv3d(1, 1)(ts3.SparseTensor(f, c, spatial_shape=shape)),
    ],
)
def test_a_shape_taken_from_the_highest_coordinates(run):
    coords, feats = random_coords(100), torch.ones(100, 1)
    with pytest.raises(TypeError, match=r"amax\(0\) \+ 1"):
        run(feats, coords, coords.max(0))
    with pytest.raises(ValueError, match="add 1 to the highest"):
        run(feats, coords, coords.numpy()[:, 1:].max(0))


def in_new_process(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


LOAD = """
import sys, torch, torchsparse3d.compat
if sys.argv[2] == "without":
    sys.modules["cumm"] = None
torchsparse3d.compat.install()
model, x = torch.load(sys.argv[1], weights_only=False)
model.load_state_dict(model.state_dict())
torch.save(model, sys.argv[1] + "2")
torch.save(torch.load(sys.argv[1] + "2", weights_only=False)(x), sys.argv[1] + ".out")
"""


@pytest.mark.no_sanitizer
@pytest.mark.parametrize("cumm", ["with", "without"])
def test_a_whole_model_saved_by_spconv(tmp_path, cumm):
    real = pytest.importorskip("spconv.pytorch")

    def build(sp):
        model = sp.SparseSequential(
            sp.SubMConv3d(2, 4, 3, indice_key="a"),
            sp.SparseBatchNorm(4),
            sp.SparseConv3d(4, 4, 2, 2, indice_key="b"),
            sp.SparseInverseConv3d(4, 4, 2, "b"),
            sp.SparseMaxPool3d(2),
            sp.ToDense(),
        )
        return model, sp.SparseConvTensor(feats, coords, [8] * 3, 2)

    feats, coords = torch.randn(100, 2), random_coords(100)
    saved, (model, x) = build(real), build(spconv)
    model.load_state_dict(saved[0].state_dict())
    torch.save(saved, tmp_path / "model")
    in_new_process(LOAD, tmp_path / "model", cumm)
    assert_near(torch.load(tmp_path / "model.out"), model(x), 1e-6)

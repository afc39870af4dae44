import importlib
import importlib.util
import sys
import types

import numpy as np
import pytest
import torch

from torchsparse3d import compat
from torchsparse3d.compat import _rows

pytestmark = pytest.mark.usefixtures("no_stand_ins")


def peer_modules():
    return [name for name in sys.modules if name.split(".")[0] in ("spconv", "torchsparse")]


def test_spconv_imports():
    compat.install("spconv")
    import spconv
    import spconv.pytorch as sp
    from spconv.core import ConvAlgo
    from spconv.pytorch import functional as Fsp
    from spconv.pytorch.conv import SparseConvolution, SubMConv4d
    from spconv.pytorch.modules import is_spconv_module
    from spconv.pytorch.utils import PointToVoxel

    assert sp is spconv.pytorch is compat.spconv and "torchsparse" not in sys.modules
    assert float(spconv.__version__[2:]) >= 2.2 and importlib.util.find_spec("spconv")
    spconv.constants.SPCONV_USE_DIRECT_TABLE = False
    layer = sp.SubMConv3d(1, 1, 3, algo=ConvAlgo.Native)
    assert isinstance(layer, SparseConvolution) and is_spconv_module(layer)
    assert Fsp is compat.spconv.functional and PointToVoxel is compat.spconv.PointToVoxel
    assert issubclass(SubMConv4d, torch.nn.Module)
    with pytest.raises(ImportError, match=r"spconv\.pytorch\.quantization"):
        importlib.import_module("spconv.pytorch.quantization")


def test_the_numpy_voxeliser():
    compat.install()
    from spconv.utils import Point2VoxelGPU3d, VoxelGeneratorV2

    generator = VoxelGeneratorV2(
        voxel_size=[1, 1, 2], point_cloud_range=np.array([0, 0, 0, 4, 3, 2]), max_num_points=2
    )
    found = generator.generate(np.array([[3.5, 1, 1, 9], [9, 9, 9, 9]], np.float32))
    assert generator.grid_size.tolist() == [4, 3, 1]
    assert found["voxels"].tolist() == [[[3.5, 1, 1, 9], [0, 0, 0, 0]]]
    assert found["coordinates"].tolist() == [[0, 1, 3]]
    assert found["num_points_per_voxel"].tolist() == [1]
    with pytest.raises(NotImplementedError, match="Point2VoxelGPU3d"):
        Point2VoxelGPU3d()


def test_the_tensorview_voxeliser_without_cumm(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    compat.install()
    import cumm.tensorview as tv
    from spconv.utils import Point2VoxelCPU3d, VoxelGenerator

    grid, points = ([1, 1, 2], [0, 0, 0, 4, 3, 2]), np.array([[3.5, 1, 1, 9]], np.float32)
    found = Point2VoxelCPU3d(*grid, 4, 10, 2).point_to_voxel(tv.from_numpy(points))
    expected = [[[[3.5, 1, 1, 9], [0, 0, 0, 0]]], [[0, 1, 3]], [1]]
    assert [part.numpy().tolist() for part in found] == expected
    assert [part.tolist() for part in VoxelGenerator(*grid, 2).generate(points)] == expected


@pytest.mark.parametrize("interface", ["torchsparse", "torchsparse14"])
def test_torchsparse_imports(interface):
    compat.install(interface)
    compat.install(interface)
    import torchsparse
    import torchsparse.backends
    import torchsparse.nn as spnn
    import torchsparse.nn.functional as F
    from torchsparse.nn.functional.devoxelize import calc_ti_weights
    from torchsparse.nn.modules.conv import Conv3d
    from torchsparse.nn.utils import fapply, get_kernel_offsets
    from torchsparse.tensor import PointTensor, SparseTensor
    from torchsparse.utils import make_ntuple
    from torchsparse.utils.collate import sparse_collate_fn
    from torchsparse.utils.quantize import sparse_quantize

    assert torchsparse is getattr(compat, interface) and "spconv" not in sys.modules
    assert (SparseTensor, PointTensor) == (torchsparse.SparseTensor, torchsparse.PointTensor)
    assert Conv3d is spnn.Conv3d and calc_ti_weights is F.calc_ti_weights
    assert all(map(callable, (fapply, get_kernel_offsets, sparse_collate_fn, sparse_quantize)))
    assert make_ntuple(2, ndim=3) == (2, 2, 2)
    with pytest.raises(ImportError, match=r"torchsparse\.backbones"):
        importlib.import_module("torchsparse.backbones")


def test_a_refused_call_installs_nothing():
    with pytest.raises(ValueError, match="only one of"):
        compat.install("torchsparse", "torchsparse14")
    with pytest.raises(ValueError, match="must be one of"):
        compat.install("spconv", "fvdb")
    sys.modules["torchsparse"] = types.ModuleType("torchsparse")
    with pytest.raises(RuntimeError, match="torchsparse is imported already"):
        compat.install(strict=True)
    assert peer_modules() == ["torchsparse"] and not _rows.Duplicates.strict


def test_versions_cannot_be_swapped():
    compat.install("torchsparse14")
    with pytest.raises(RuntimeError, match="one version only"):
        compat.install("torchsparse")


def test_strict_refuses_duplicates(device):
    compat.install(strict=True)
    coords = torch.tensor([[0, 1, 1, 1], [0, 2, 2, 2], [0, 1, 1, 1]], device=device)
    feats = torch.ones(3, 1, device=device)
    with pytest.raises(ValueError, match=r"rows 0 and 2 are both \[0, 1, 1, 1\]"):
        compat.spconv.SparseConvTensor(feats, coords, [3, 3, 3], 1).dense()
    with pytest.raises(ValueError, match="duplicate"):
        compat.torchsparse.nn.Conv3d(1, 1).to(device)(
            compat.torchsparse.SparseTensor(feats, coords)
        )


def test_spconv_1_imports():
    compat.install("spconv")
    import spconv
    from spconv.modules import SparseModule

    assert spconv.SubMConv3d is compat.spconv1.SubMConv3d is not spconv.pytorch.SubMConv3d
    assert issubclass(spconv.SubMConv3d, spconv.conv.SparseConvolution)
    assert SparseModule is spconv.pytorch.SparseModule

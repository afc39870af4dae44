"""The point-voxel and data functions of the torchsparse interfaces, used as SPVCNN uses them."""

import itertools

import numpy as np
import pytest
import torch
from helpers import assert_near

from torchsparse3d.compat import torchsparse as new
from torchsparse3d.compat import torchsparse14 as old

versions = pytest.mark.parametrize("ts", [old, new], ids=["1.4", "2.1"])


def fnv(row):
    value = 14695981039346656037
    for word in row:
        value = (value ^ (word % 2**32)) * 1099511628211 % 2**64
    return (value >> 60) ^ (value % 2**60)


@versions
def test_sphash_moves_the_first_three_columns(ts, device):
    coords = torch.tensor([[3, -4, 5, 1], [0, 0, 0, 2]], dtype=torch.int32, device=device)
    offsets = torch.tensor([[0, 0, 0], [1, 2, -9]], dtype=torch.int32, device=device)
    expected = [[fnv([3, -4, 5, 1]), fnv([0, 0, 0, 2])], [fnv([4, -2, -4, 1]), fnv([1, 2, -9, 2])]]
    assert ts.nn.functional.sphash(coords, offsets).tolist() == expected
    assert ts.nn.functional.sphash(coords).tolist() == expected[0]


def voxelized(points):
    F = old.nn.functional
    hashes = F.sphash(points.C.floor().int())
    rows = F.sphashquery(hashes, hashes.unique())
    counts = F.spcount(rows.int(), len(hashes.unique()))
    coords = F.spvoxelize(points.C.floor(), rows, counts).round().int()
    x = old.SparseTensor(F.spvoxelize(points.F, rows, counts), coords, 1)
    x.cmaps.setdefault(x.stride, x.coords)
    return x, rows


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_coordinates_pass_through_spvoxelize_under_autocast(device, dtype):
    coords = torch.cat([4097 + 3 * torch.rand(50, 3), torch.ones(50, 1)], 1)
    points = old.PointTensor(torch.randn(50, 4), coords).to(device)
    with torch.autocast(device, dtype):
        x, rows = voxelized(points)
        assert x.F.dtype == torch.float32
        assert old.nn.Conv3d(4, 4).to(device)(x).F.dtype == dtype
    assert torch.equal(x.C[rows], points.C.floor().int())


def interpolated(x, positions, scale):
    """Trilinear over the corners that exist. Positions and voxels are (x, y, z, batch)."""
    table = {tuple(voxel): row for row, voxel in enumerate(x.C.tolist())}
    results = []
    for *at, batch in positions.tolist():
        rows, weights = [], []
        for corner in itertools.product((0, 1), repeat=3):
            voxel = [(p // scale + d) * scale for p, d in zip(at, corner)]
            if (*voxel, batch) in table:
                rows.append(table[(*voxel, batch)])
                weights.append(np.prod([1 - abs(p - v) / scale for p, v in zip(at, voxel)]))
        results.append(x.F.new_tensor(weights) @ x.F[rows] / (sum(weights) + 1e-8))
    return torch.stack(results)


def test_points_to_voxels_and_back(device):
    F = old.nn.functional
    coords = torch.cat([8 * torch.rand(60, 3) - 2, torch.randint(2, (60, 1))], 1).double()
    points = old.PointTensor(torch.randn(60, 3).double().requires_grad_(), coords).to(device)
    fine = voxelized(points)[0]
    x = old.nn.Conv3d(3, 3, 2, 2).to(device, torch.float64)(fine)
    cells = torch.cat([(points.C[:, :3] / 2).floor().int() * 2, points.C[:, 3:].int()], 1)
    corners = old.nn.utils.get_kernel_offsets(2, x.s, 1, device=device)
    rows = F.sphashquery(F.sphash(cells, corners), F.sphash(x.C))
    weights = F.calc_ti_weights(points.C, rows, scale=2)
    out = F.spdevoxelize(x.F, rows.T.contiguous(), weights.T.contiguous())
    expected = interpolated(x, points.C, 2)
    assert_near(out, expected, 1e-12)
    grads = [
        torch.autograd.grad(y.sin().sum(), points.F, retain_graph=True) for y in (out, expected)
    ]
    assert_near(grads[0][0], grads[1][0], 1e-12)

    # Version 2.1's models find the same corners with its hash table.
    table = new.backend.GPUHashTable(torch.zeros(1), torch.zeros(1))
    halve = torch.tensor([2, 2, 2, 1], device=device)
    table.insert_coords(torch.cat([x.C, x.C]) // halve)
    size, stride = (new.utils.make_tensor((n, n, n), torch.int32, device) for n in (2, 1))
    found = table.lookup_coords(cells // halve, size, stride, np.prod((2, 2, 2))) - 1
    assert torch.equal(found.long(), rows.T)
    assert_near(new.nn.functional.calc_ti_weights(points.C / 2, found), weights.T, 1e-12)

    # A tensor rebuilt by hand, with the caches carried over, can still be upsampled.
    rebuilt = old.SparseTensor(x.F * 2, x.C, x.s)
    rebuilt.cmaps, rebuilt.kmaps = x.cmaps, x.kmaps
    up = old.nn.Conv3d(3, 3, 2, 2, transposed=True).to(device, torch.float64)
    assert up(rebuilt).C is fine.C
    assert_near(up(rebuilt).F, 2 * up(x).F, 1e-12)


@versions
@pytest.mark.parametrize("spread", [3, 2**29])
def test_sparse_quantize(ts, spread):
    quantize = ts.utils.quantize.sparse_quantize
    points = np.random.default_rng(0).uniform(-spread, spread, (200, 3))
    before, cells = points.copy(), [tuple(p // (1, 2, 0.5)) for p in points]
    voxels, index, inverse = quantize(points, (1, 2, 0.5), return_index=True, return_inverse=True)
    assert voxels.dtype == np.int32 and list(map(tuple, voxels)) == sorted(set(cells))
    assert index.tolist() == [cells.index(tuple(voxel)) for voxel in voxels]
    assert list(map(tuple, voxels[inverse])) == cells and (points == before).all()
    assert (quantize(points, (1, 2, 0.5), return_inverse=True)[1] == inverse).all()
    assert quantize(points[:0]).shape == (0, 3)
    with pytest.raises(ValueError, match="row 1"):
        quantize(np.array([[0, 0, 0], [np.nan, 0, 0]]))


@versions
def test_collation(ts):
    def item(n):
        x = ts.SparseTensor(np.full((n, 2), n, np.float32), np.full((n, 3), 7, np.int32))
        return {"x": x, "inner": {"pose": np.eye(2), "label": torch.tensor(n)}, "name": str(n)}

    collate = ts.utils.collate.sparse_collate_fn
    batch = collate([item(1), item(2)])
    second = [7, 7, 7, 1] if ts is old else [1, 7, 7, 7]
    assert type(batch["x"]) is ts.SparseTensor and batch["x"].C.dtype == torch.int32
    assert batch["x"].C[1:].tolist() == [second] * 2 and batch["x"].F[:, 0].tolist() == [1, 2, 2]
    assert batch["inner"]["pose"].shape == (2, 2, 2) and batch["inner"]["label"].tolist() == [1, 2]
    assert batch["name"] == ["1", "2"] and collate([(1,), (2,)]) == [(1,), (2,)]
    with pytest.raises(ValueError, match=r"inputs\[0\] must have coords of shape \[3, 3\]"):
        ts.utils.collate.sparse_collate([batch["x"]])

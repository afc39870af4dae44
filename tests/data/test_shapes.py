import numpy as np
import pytest
import torch

import torchsparse3d.nn.functional as F
from torchsparse3d.data import (
    MeshShapes,
    PairedShapes,
    ProceduralShapes,
    sample_mesh,
    scan_mesh,
    write_points,
)

SMALL = {"partial_size": 256, "complete_size": 4096}
TETRAHEDRON = "OFF\n4 4 0\n0 0 0\n2 0 0\n0 3 0\n0 0 4\n3 0 1 2\n3 0 1 3\n3 0 2 3\n3 1 2 3\n"


def soup(count):
    return torch.randn(3 * count, 3).double(), torch.arange(3 * count).view(count, 3)


def first_hits(corners, camera, directions):
    """Each ray's parameter at the first triangle that it meets, by solving for every pair."""
    a, b, c = corners.unbind(1)
    columns = torch.broadcast_tensors((a - b)[None], (a - c)[None], directions[:, None])
    u, v, t = torch.linalg.solve(torch.stack(columns, 3), (a - camera)[None, :, :, None]).unbind(2)
    return t.masked_fill((u < -1e-7) | (v < -1e-7) | (u + v > 1 + 1e-7), np.inf).amin((1, 2))


def test_a_scan_holds_only_first_hits():
    mesh, camera = soup(30), torch.tensor([9.0, -7, 5]).double()
    points = scan_mesh(mesh, camera, resolution=48)
    assert len(points) > 200
    assert (first_hits(mesh[0][mesh[1]], camera, points - camera) - 1).abs().max() < 1e-9


def test_a_scan_has_no_holes():
    vertices = torch.tensor([[-1.0, -1, 0], [1, -1, 0], [1, 1, 0], [-1, 1, 0]])
    points = scan_mesh((vertices, torch.tensor([[0, 1, 2], [0, 2, 3]])), (0, 0, 5), resolution=41)
    side = len(points[:, 0].round(decimals=4).unique())
    assert side >= 27 and len(points) == side**2


def test_samples_are_uniform_by_area():
    small = torch.tensor([[0.0, 0, 0], [1, 0, 0], [0, 1, 0]])
    mesh = torch.cat([small, 2 * small + torch.tensor([0, 0, 1])]), torch.arange(6).view(2, 3)
    points = sample_mesh(mesh, 50_000)
    on_small = points[points[:, 2] == 0]
    assert len(on_small) == pytest.approx(10_000, rel=0.04)
    assert (on_small >= 0).all() and (on_small.sum(1) <= 1 + 1e-6).all()
    assert (on_small.sum(1) < 0.5).float().mean() == pytest.approx(0.25, abs=0.02)
    assert (on_small[:, 0] > 0.5).float().mean() == pytest.approx(0.25, abs=0.02)
    assert not points.equal(sample_mesh(mesh, 50_000, seed=1))


@pytest.mark.parametrize(("varied", "kinds"), [(False, 12), (True, 16)])
def test_procedural_scans_show_a_part_of_their_shape(varied, kinds):
    shapes = list(ProceduralShapes(24, varied=varied, **SMALL))
    assert len({shape.name.split("-")[0] for shape in shapes}) == kinds
    partial, complete = (torch.stack(clouds) for clouds in list(zip(*shapes))[:2])
    assert partial.shape == (24, 256, 3) and complete.shape == (24, 4096, 3)
    diagonals = (complete.amax(1) - complete.amin(1)).norm(dim=1)
    assert 0.95 < diagonals.min() <= diagonals.max() <= 1
    nearest = F.nn_distance(partial, complete)
    assert nearest.dist1.max() < 0.05**2
    assert (nearest.dist2 > 0.05**2).float().mean() > 0.2


def test_a_shape_depends_on_its_seed_and_index_alone():
    first = ProceduralShapes(5, **SMALL)[-2]
    assert first.partial.equal(ProceduralShapes(9, **SMALL)[3].partial)
    assert not first.complete.equal(ProceduralShapes(5, seed=1, **SMALL)[3].complete)


@pytest.mark.filterwarnings("ignore:.*are left out")
def test_meshes_are_split_by_file_and_clouds_are_passed_over(tmp_path):
    (tmp_path / "deep").mkdir()
    for name in ("a", "b", "c", "d", "deep/e"):
        (tmp_path / f"{name}.off").write_text(TETRAHEDRON)
    write_points(tmp_path / "cloud.ply", torch.rand(9, 3))
    train, val = (MeshShapes(tmp_path, split, views=2, **SMALL) for split in ("train", "val"))
    assert sorted(shape.name for shape in train) == list("bbccdd")
    assert sorted(shape.name for shape in val) == ["a", "a", "deep/e", "deep/e"]
    assert not val[0].partial.equal(val[2].partial)


@pytest.mark.filterwarnings("ignore:.*are left out")
def test_real_meshes_can_be_scanned(real_data):
    shapes = MeshShapes(real_data("shapes"), views=1, **SMALL)
    assert len(shapes) == 26
    for index in range(0, 26, 5):
        partial, complete, _ = shapes[index]
        assert F.nn_distance(partial, complete).dist1.max() < 0.05**2


def test_scans_find_their_shapes_in_both_layouts(tmp_path):
    files = {
        "complete/0269/plane.pcd": 1,
        "partial/0269/plane/00.pcd": 2,
        "partial/0269/plane/01.pcd": 3,
        "complete/sofa.npy": 4,
        "partial/sofa.ply": 5,
    }
    for name, value in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        write_points(tmp_path / name, torch.tensor([[value] * 3, [np.nan] * 3]))
    found = [
        (shape.name, shape.partial.unique().item(), shape.complete.unique().item())
        for shape in PairedShapes(tmp_path, **SMALL)
    ]
    assert found == [("0269/plane/00", 2, 1), ("0269/plane/01", 3, 1), ("sofa", 5, 4)]
    (tmp_path / "complete/sofa.npy").unlink()
    with pytest.raises(ValueError, match=r"sofa\.ply has no complete shape"):
        PairedShapes(tmp_path)


def test_bad_meshes_and_folders(tmp_path):
    vertices, triangles = soup(2)
    with pytest.raises(ValueError, match="camera must be more than"):
        scan_mesh((vertices, triangles), vertices.mean(0))
    with pytest.raises(ValueError, match="6 vertices, but a triangle uses 6"):
        sample_mesh((vertices, triangles + 1), 5)
    with pytest.raises(ValueError, match="holds no meshes"):
        MeshShapes(tmp_path)
    with pytest.raises(FileNotFoundError, match="complete is not a folder"):
        PairedShapes(tmp_path)
    (tmp_path / "flat.off").write_text("OFF\n3 1 0\n0 0 0\n1 0 0\n2 0 0\n3 0 1 2\n")
    with pytest.raises(ValueError, match=r"flat\.off: .* some area"):
        MeshShapes(tmp_path)[0]
    with pytest.raises(ValueError, match="only one mesh"):
        MeshShapes(tmp_path, "train")

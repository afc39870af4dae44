"""Files as real tools write them, against the counts and extents that other readers found."""

import csv

import numpy as np
import pytest

from torchsparse3d.data import read_mesh, read_points

NO_XYZ = {"pdal_sized_dims.ply", "pcl_brisk_descriptors_gt.pcd"}
# The manifest's readers refuse these, so each is compared with a count or with a twin.
ODD = {
    "pcl_bunny.pcd": 397,
    "pdal_simple_text.ply": "pdal_simple_binary.ply",
    "pdal_utm17_comma.pcd": "pdal_utm17_space.pcd",
    "trimesh_fuze_ascii.ply": "trimesh_fuze.ply",
}


@pytest.fixture
def manifest(real_data):
    for package in ("laspy", "lazrs", "lzf"):
        pytest.importorskip(package)
    root = real_data("formats").parent
    with open(root / "MANIFEST.tsv") as file:
        return {root / row["file"]: row for row in csv.DictReader(file, delimiter="\t")}


def test_counts_and_extents(manifest):
    counted = {path: row for path, row in manifest.items() if row["points"]}
    assert len(counted) > 100
    for path, row in counted.items():
        xyz = read_points(path, columns=6 if "indoor" in path.parts else None).xyz.numpy()
        assert len(xyz) == int(row["points"]), path
        if len(xyz):
            extent = [float(v) for v in f"{row['min_xyz']} {row['max_xyz']}".split()]
            found = [*np.nanmin(xyz, 0), *np.nanmax(xyz, 0)]
            assert np.allclose(found, extent, rtol=1e-7, atol=6e-4), path


def test_odd_files(manifest):
    uncounted = [p for p, row in manifest.items() if "formats" in p.parts and not row["points"]]
    assert {path.name for path in uncounted} == {*NO_XYZ, *ODD}
    for path in uncounted:
        if path.name in NO_XYZ:
            with pytest.raises(ValueError, match=f"{path.name}.*no xyz"):
                read_points(path)
        elif isinstance(ODD[path.name], int):
            assert len(read_points(path)) == ODD[path.name]
        else:
            twin = read_points(path.with_name(ODD[path.name]))
            assert np.allclose(read_points(path).xyz, twin.xyz, rtol=0, atol=1e-6)


def test_text_keeps_digits_that_its_header_would_lose(real_data):
    cloud = read_points(real_data("formats") / "pcd/pdal_utm17_space.pcd")
    assert cloud.xyz[0].tolist() == [289814.15, 4320978.61, 170.76]


def test_packed_colours(manifest, real_data):
    folder = real_data("formats") / "pcd"
    first, *others = (
        read_points(folder / f"pypcd4_{encoding}.pcd").stack("red", "green", "blue")
        for encoding in ("binary", "binary_compressed")
    )
    text = read_points(folder / "pypcd4_ascii.pcd")  # 4.2108e+06 is 0x404070
    assert text.stack("red", "green", "blue")[0].tolist() == [0x40, 0x40, 0x70]
    assert len(first.unique(dim=0)) > 1
    assert all(first.equal(other) for other in others)


def test_triangle_counts(manifest):
    meshes = {
        path: row["format"] for path, row in manifest.items() if "triangles=" in row["format"]
    }
    assert len(meshes) > 5
    for path, description in meshes.items():
        assert len(read_mesh(path).triangles) == int(description.split("triangles=")[1]), path


def test_meshes_agree_with_trimesh(real_data):
    trimesh = pytest.importorskip("trimesh")
    for path in sorted(real_data("shapes").glob("free_meshes/*.ply"))[:3]:
        mesh, expected = read_mesh(path), trimesh.load_mesh(path, process=False)
        assert np.array_equal(mesh.vertices, expected.vertices)
        assert np.array_equal(mesh.triangles, expected.faces)


def test_mixed_polygons_agree_in_all_encodings(real_data):
    folder = real_data("formats") / "ply"
    first, *others = (
        read_mesh(folder / f"happly_platonic_shelf{name}.ply").triangles
        for name in ("", "_ascii", "_big_endian")
    )
    assert len(first) == 4 + 12 + 8 + 36 + 20  # the five solids
    assert all(first.equal(other) for other in others)


@pytest.mark.parametrize(
    ("folder", "width"), [("semantickitti", 4), ("nuscenes", 5), ("indoor", 6)]
)
def test_wrong_widths_are_named(real_data, folder, width):
    path = min(real_data(folder).rglob("*.bin"))
    for wrong in {3, 4, 5, 6, 7} - {width}:
        with pytest.raises(ValueError, match=f"pass columns={width}"):
            read_points(path, columns=wrong)

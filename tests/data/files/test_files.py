import pickle
import struct
import sys
import zipfile

import numpy as np
import pytest
import torch

import torchsparse3d.nn.functional as F
from torchsparse3d.data import PointCloud, read_mesh, read_points, write_points

WITH_FIELDS = [
    *((suffix, None) for suffix in (".npz", ".ply", ".pcd", ".las", ".laz", ".csv", ".tsv")),
    *((suffix, None) for suffix in (".xyz", ".pts")),
    (".ply", "ascii"),
    (".pcd", "ascii"),
    (".pcd", "binary_compressed"),
]
FORMATS = [*WITH_FIELDS, (".npy", None), (".obj", None), (".off", None)]
ORIGIN = torch.tensor([4_320_978.0, 5_648_349.0, 170.0], dtype=torch.float64)


def written(folder, suffix, encoding, *content):
    if suffix in (".las", ".laz"):
        pytest.importorskip("laspy")
    if encoding == "binary_compressed":
        pytest.importorskip("lzf")
    path = folder / f"cloud{suffix}"
    write_points(path, *content, encoding=encoding)
    return path


def scan(rows=2000, width=4):
    xyz = torch.randn(rows, 3) * torch.tensor([20, 20, 1])
    return torch.cat([xyz, torch.rand(rows, width - 3)], 1).numpy()


@pytest.mark.parametrize(("suffix", "encoding"), WITH_FIELDS)
@pytest.mark.parametrize("rows", [0, 1, 50])
def test_fields_survive(tmp_path, suffix, encoding, rows):
    fields = {c: torch.randint(256, (rows,), dtype=torch.uint8) for c in ("red", "green", "blue")}
    fields["intensity"] = torch.randint(60000, (rows,))
    if suffix != ".pts":
        fields["score"] = torch.rand(rows)
    xyz = torch.randn(rows, 3)
    cloud = read_points(written(tmp_path, suffix, encoding, xyz, fields))
    assert torch.allclose(cloud.xyz.float(), xyz, rtol=0, atol=3e-7 * (suffix in (".las", ".laz")))
    for name, values in fields.items() if rows else ():
        is_16_bit = suffix in (".las", ".laz") and values.dtype == torch.uint8
        assert cloud[name].float().equal(values.float() * (256 if is_16_bit else 1))


@pytest.mark.parametrize(("suffix", "encoding"), FORMATS)
@pytest.mark.filterwarnings("ignore:float32 would move")
def test_survey_coordinates_keep_their_millimetres(tmp_path, suffix, encoding):
    millimetres = torch.arange(30).reshape(10, 3)
    xyz = ORIGIN + (millimetres.double() + 0.5) / 1000
    cloud = read_points(written(tmp_path, suffix, encoding, xyz))
    assert (cloud.xyz - xyz).abs().max() < 1e-6
    limits = (*ORIGIN.tolist(), *(ORIGIN + 1).tolist())
    voxels, _ = F.voxelize(cloud.xyz, torch.ones(10, 1), 0.001, point_range=limits)
    assert voxels.coords[:, 1:].long().equal(millimetres)


@pytest.mark.parametrize(("suffix", "encoding"), [f for f in FORMATS if f[0][:3] != ".la"])
def test_nan_rows_come_back(tmp_path, suffix, encoding):
    xyz = torch.tensor([[torch.nan] * 3, [1.5, 2, 3], [torch.nan] * 3])
    assert read_points(written(tmp_path, suffix, encoding, xyz)).xyz.isnan().equal(xyz.isnan())


@pytest.mark.parametrize(
    ("suffix", "encoding"), [f for f in FORMATS if f[0] not in (".csv", ".tsv", ".xyz", ".obj")]
)
def test_truncation_is_refused(tmp_path, suffix, encoding):
    path = written(tmp_path, suffix, encoding, torch.randn(200, 3))
    data = path.read_bytes()
    for size in (2, 20, 60, 130, 300, len(data) // 2, len(data) - 100):
        path.write_bytes(data[:size])
        with pytest.raises(ValueError, match=path.name):
            read_points(path)


@pytest.mark.parametrize(
    ("suffix", "encoding"), [f for f in FORMATS if f[0] in (".ply", ".pcd", ".pts", ".off")]
)
def test_a_billion_claimed_points_are_refused(tmp_path, suffix, encoding):
    path = written(tmp_path, suffix, encoding, torch.ones(777, 3))
    path.write_bytes(path.read_bytes().replace(b"777", b"1000000000"))
    with pytest.raises(ValueError, match="claims 1,000,000,000 points"):
        read_points(path)


HEADERS_THAT_SAY_TOO_LITTLE = {
    "count": lambda data: data.replace(b" 777\n", b" 700\n"),
    "type": lambda data: data.replace(b"double", b"float").replace(b"SIZE 8 8 8", b"SIZE 4 4 4"),
    "text mode": lambda data: data.replace(b"\n", b"\r\n"),
}


@pytest.mark.parametrize("suffix", [".ply", ".pcd"])
@pytest.mark.parametrize("fault", HEADERS_THAT_SAY_TOO_LITTLE)
@pytest.mark.filterwarnings("ignore:float32 would move")
def test_bytes_that_the_header_does_not_describe_are_refused(tmp_path, suffix, fault):
    xyz = ORIGIN + torch.randn(777, 3, dtype=torch.float64)
    path = written(tmp_path, suffix, "binary", xyz)
    data = path.read_bytes()
    path.write_bytes(data + bytes(100) + b"\n")  # padding, as PCL leaves it
    assert read_points(path).xyz.equal(xyz)
    path.write_bytes(HEADERS_THAT_SAY_TOO_LITTLE[fault](data))
    with pytest.raises(ValueError, match="more than its header describes"):
        read_points(path)


def test_rows_that_a_ply_header_does_not_count_are_refused(tmp_path):
    path = written(tmp_path, ".ply", "ascii", torch.ones(777, 3))
    path.write_bytes(HEADERS_THAT_SAY_TOO_LITTLE["count"](path.read_bytes()))
    with pytest.raises(ValueError, match="line 708 is a row more"):
        read_points(path)


@pytest.mark.parametrize("suffix", [".las", ".laz"])
@pytest.mark.parametrize("position", [100, 247])  # the counts of records and of points
def test_false_las_counts_are_refused(tmp_path, suffix, position):
    path = written(tmp_path, suffix, None, torch.randn(100, 3))
    data = bytearray(path.read_bytes())
    struct.pack_into("<I", data, position, 10**9)
    path.write_bytes(data)
    with pytest.raises(ValueError, match="claims"):
        read_points(path)


@pytest.mark.parametrize("suffix", [".las", ".laz", ".pcd"])
def test_a_count_left_at_zero_is_refused(tmp_path, suffix):
    encoding = "binary_compressed" if suffix == ".pcd" else None
    path = written(tmp_path, suffix, encoding, torch.randn(777, 3))
    data = bytearray(path.read_bytes().replace(b" 777\n", b" 0\n"))
    if suffix != ".pcd":
        struct.pack_into("<Q", data, 247, 0)
    path.write_bytes(data)
    with pytest.raises(ValueError, match=r"counts no points|more than its header describes"):
        read_points(path)


def test_a_count_of_columns_keeps_an_array_s_names(tmp_path):
    np.save(tmp_path / "a.npy", np.array([(7, 1, 2, 3)], [(name, "f4") for name in "ixyz"]))
    assert read_points(tmp_path / "a.npy", columns=4).xyz.tolist() == [[1, 2, 3]]


def test_false_numpy_shapes_are_refused(tmp_path):
    with open(tmp_path / "a.npy", "wb") as file:
        header = {"descr": "<f8", "fortran_order": False, "shape": (10**10, 3)}
        np.lib.format.write_array_header_1_0(file, header)
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.write(tmp_path / "a.npy", "points.npy")
    for name in ("a.npy", "a.npz"):
        with pytest.raises(ValueError, match="claims"):
            read_points(tmp_path / name)


def test_nothing_is_unpickled(tmp_path):
    objects = np.array([{"a": 1}] * 2)
    np.save(tmp_path / "a.npy", objects)
    np.savez(tmp_path / "a.npz", points=objects)
    for name in ("a.npy", "a.npz"):
        with pytest.raises(ValueError, match="pickled"):
            read_points(tmp_path / name)
    np.savez(tmp_path / "b.npz", points=np.ones((2, 3)), notes=objects, label=[4, 5])
    assert list(read_points(tmp_path / "b.npz").fields) == ["label"]


def test_numpy_layouts(tmp_path):
    rows = scan(40)
    path = tmp_path / "a.npy"
    for array in (rows, np.asfortranarray(rows.astype(">f4")), rows[None]):
        np.save(path, array)
        cloud = read_points(path, columns=["y", "x", "z", "Label"])
        assert np.array_equal(cloud.stack("y", "x", "z", "label"), rows)
    np.save(path, np.rec.fromarrays(rows.T, names="T,X,Y,Z"))
    assert np.array_equal(read_points(path).xyz, rows[:, 1:])
    np.save(path, rows.T)
    with pytest.raises(ValueError, match="transpose"):
        read_points(path)


def test_bin_widths(tmp_path):
    for name, width, fields in [
        ("a.bin", 4, ["intensity"]),
        ("a.pcd.bin", 5, ["intensity", "ring"]),
    ]:
        rows = scan(width=width)
        write_points(tmp_path / name, rows[:, :3], {"rest": rows[:, 3:]})
        assert (tmp_path / name).read_bytes() == rows.tobytes()
        assert np.array_equal(read_points(tmp_path / name).stack("x", "y", "z", *fields), rows)


@pytest.mark.parametrize("width", [3, 5, 6, 7, 8, 9])
def test_a_bin_of_another_width_is_refused(tmp_path, width):
    rows = scan(width=width)
    rows[:, 3:] *= 255
    rows.tofile(tmp_path / "a.bin")
    with pytest.raises(ValueError, match=rf"a\.bin.*columns={width}"):
        read_points(tmp_path / "a.bin")
    assert len(read_points(tmp_path / "a.bin", columns=width)) == len(rows)


def test_other_bin_faults(tmp_path):
    path = tmp_path / "a.bin"
    scan().astype("f8").tofile(path)
    with pytest.raises(ValueError, match="float64"):
        read_points(path)
    path.write_bytes(scan().tobytes()[:-4])
    with pytest.raises(ValueError, match="truncated"):
        read_points(path)


def test_a_regular_grid_is_plausible(tmp_path):
    write_points(tmp_path / "a.bin", torch.ones(20, 10, 3).nonzero())
    assert len(read_points(tmp_path / "a.bin")) == 600


@pytest.mark.parametrize("encoding", ["ascii", "binary", "binary_compressed"])
def test_pypcd4_reads_our_pcd(tmp_path, encoding):
    pypcd4 = pytest.importorskip("pypcd4")
    rows = scan(50)
    path = written(tmp_path, ".pcd", encoding, rows[:, :3], {"intensity": rows[:, 3]})
    assert np.array_equal(pypcd4.PointCloud.from_path(path).numpy(), rows)


@pytest.mark.parametrize("encoding", ["ascii", "binary"])
def test_trimesh_reads_our_ply(tmp_path, encoding):
    trimesh = pytest.importorskip("trimesh")
    xyz, rgb = scan(50, 3), np.arange(150, dtype=np.uint8).reshape(50, 3)
    path = written(tmp_path, ".ply", encoding, xyz, dict(zip(("red", "green", "blue"), rgb.T)))
    cloud = trimesh.load(path)
    assert np.array_equal(cloud.vertices, xyz) and np.array_equal(cloud.colors[:, :3], rgb)


@pytest.mark.parametrize(
    ("name", "xyz", "fields", "message"),
    [
        ("a.bin", ORIGIN[None] + 0.123, {}, "float32"),
        ("a.bin", torch.ones(1, 3), {"id": [2**25 + 1]}, "would change id by up to 1"),
        ("a.obj", torch.ones(1, 3), {"label": [1]}, "would lose the fields label"),
        ("a.pts", torch.ones(1, 3), {"label": [1]}, "PTS holds only"),
        ("a.las", torch.ones(1, 3), {"intensity": [0.5]}, "integers from 0 to 65535"),
        ("a.las", torch.full((1, 3), torch.nan), {}, "NaN"),
        ("a.ply", torch.ones(1, 3), {"id": [2**60 + 1]}, "64-bit"),
        ("a.npy", torch.ones(1, 3), {"id": [2**60 + 1]}, "64-bit"),
        ("a.ply", torch.ones(1, 3), {"label": [1, 2]}, r"shape \[1\]"),
        ("a.ply", torch.ones(1, 4), {}, r"\[P, 3\]"),
        ("a.e57", torch.ones(1, 3), {}, "suffix"),
    ],
)
def test_a_refused_write_leaves_the_old_file(tmp_path, name, xyz, fields, message):
    if name == "a.las":
        pytest.importorskip("laspy")
    path = tmp_path / name
    path.write_text("old")
    with pytest.raises(ValueError, match=message):
        write_points(path, xyz, fields)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


def test_a_missing_package_gives_the_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "laspy", None)
    with pytest.raises(ImportError, match=r"pip install 'laspy\[lazrs\]'"):
        write_points(tmp_path / "a.las", torch.ones(1, 3))


def test_the_record(tmp_path, device):
    cloud = PointCloud(torch.ones(2, 3, device=device), {"label": torch.tensor([1, 2])})
    write_points(tmp_path / "a.npz", cloud, {"kept": [True, False]})
    cloud = pickle.loads(pickle.dumps(read_points(tmp_path / "a.npz")))
    assert cloud.label.tolist() == [1, 2] and cloud["kept"].tolist() == [1, 0]
    with pytest.raises(AttributeError, match="this cloud has x, y, z, label, kept"):
        _ = cloud.intensity


MESHES = {
    "a.obj": "v 0 0 0\nv 1 0 0\nv 1 1 0\nv 0 1 0\nf 1/1 2/1 3/1 4/1\nv 0 0 1\nf -5//1 -4 \\\n -1\n",
    "a.off": "OFF5 2 0\n0 0 0\n1 0 0\n1 1 0\n0 1 0\n0 0 1\n4 0 1 2 3 255 0 0\n3 0 1 4\n",
}


@pytest.mark.parametrize("name", MESHES)
def test_polygons_become_fans(tmp_path, name):
    (tmp_path / name).write_text(MESHES[name])
    vertices, triangles = read_mesh(tmp_path / name)
    assert vertices[4].tolist() == [0, 0, 1]
    assert triangles.tolist() == [[0, 1, 2], [0, 2, 3], [0, 1, 4]]


@pytest.mark.parametrize(("face", "message"), [("", "no faces"), ("f 1 1 9", "vertex 8")])
def test_bad_meshes(tmp_path, face, message):
    (tmp_path / "a.obj").write_text(f"v 0 0 0\n{face}\n")
    with pytest.raises(ValueError, match=message):
        read_mesh(tmp_path / "a.obj")


@pytest.mark.parametrize("name", ["a.stl", "a.glb"])
def test_meshes_through_trimesh(tmp_path, name):
    box = pytest.importorskip("trimesh").creation.box((1, 2, 4))
    box.export(tmp_path / name)
    vertices, triangles = read_mesh(tmp_path / name)
    assert np.array_equal(vertices[triangles], box.triangles)


@pytest.mark.parametrize(("offset", "value"), [(8, 1), (10, 99)], ids=["flags", "method"])
def test_a_damaged_archive_is_refused_by_name(tmp_path, offset, value):
    write_points(path := tmp_path / "a.npz", torch.rand(5, 3))
    data = bytearray(path.read_bytes())
    data[data.index(b"PK\x01\x02") + offset] = value
    path.write_bytes(data)
    with pytest.raises(ValueError, match=r"a\.npz: it is not an \.npz archive"):
        read_points(path)


@pytest.mark.parametrize("scale", [100, 1000])
def test_a_bin_of_whole_numbers_is_read_as_float32_and_refused_as_float64(tmp_path, scale):
    scan = np.random.default_rng(0).uniform([10, -9, -2, 0], [40, 9, 0, 1], (3000, 4))
    scan, path = (scan * scale).round(), tmp_path / "a.bin"
    scan.astype(np.float32).tofile(path)
    assert np.array_equal(read_points(path).xyz.numpy(), scan[:, :3])
    scan.tofile(path)
    with pytest.raises(ValueError, match="float64"):
        read_points(path)


@pytest.mark.parametrize("low, high", [(0, 1), (-1, 1), (-10, 10), (0, 20), (-50, 50)])
def test_a_bin_of_float16_is_refused_and_its_values_as_float32_are_read(tmp_path, low, high):
    scan = np.random.default_rng(0).uniform(low, high, (3000, 4)).astype(np.float16)
    scan.astype(np.float32).tofile(path := tmp_path / "a.bin")
    assert np.array_equal(read_points(path).xyz.numpy(), scan[:, :3])
    scan.tofile(path)
    with pytest.raises(ValueError, match="another type"):
        read_points(path)


def test_a_bin_far_from_the_origin_is_not_taken_for_float16(tmp_path):
    scan = np.random.default_rng(0).uniform(0, 9, (3000, 4)) + np.array([2**19, 2**22, 2**18, 0])
    scan.astype(np.float32).tofile(path := tmp_path / "a.bin")
    assert np.array_equal(read_points(path).xyz.numpy(), scan.astype(np.float32)[:, :3])

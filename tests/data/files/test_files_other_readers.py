"""Conversions between formats, as Open3D, PDAL, laspy and a plain parser see them."""

import csv
import shutil
import subprocess

import numpy as np
import pytest

from torchsparse3d.data import read_points, write_points

RANDOM = np.random.default_rng(0)
XYZ = RANDOM.uniform(-50, 50, (20, 3)).round(3)
NORMALS = RANDOM.uniform(-1, 1, (20, 3)).round(3)
COLOURS = RANDOM.integers(256, size=(20, 3))
RGB = ("red", "green", "blue")


def table(path, header, *parts):
    np.savetxt(path, np.hstack([XYZ, *parts]), "%.9g", header=header, comments="")


def ply(path, kind, names, *parts):
    lines = [f"property double {axis}" for axis in "xyz"]
    lines += [f"property {kind if k < 3 else 'float'} {n}" for k, n in enumerate(names.split())]
    table(
        path, "\n".join(["ply\nformat ascii 1.0\nelement vertex 20", *lines, "end_header"]), *parts
    )


def pcd(path):
    header = (
        "FIELDS x y z rgb normal_x normal_y normal_z\nTYPE F F F U F F F\nPOINTS 20\nDATA ascii"
    )
    table(path, header, COLOURS @ [[65536], [256], [1]], NORMALS)


def las(path, factor):
    laspy = pytest.importorskip("laspy")
    data = laspy.create(point_format=3)
    data.header.scales = [0.001] * 3
    data.x, data.y, data.z = XYZ.T
    data.red, data.green, data.blue = COLOURS.T * factor
    data.write(path)


SOURCES = {
    "n.txt": lambda path: table(path, "X Y Z R G B Nx Ny Nz", COLOURS, NORMALS),
    "n_pdal.txt": lambda path: table(
        path, "X Y Z Red Green Blue NormalX NormalY NormalZ", COLOURS * 257, NORMALS
    ),
    "n.ply": lambda path: ply(path, "uchar", "red green blue nx ny nz", COLOURS, NORMALS),
    "n_float.ply": lambda path: ply(path, "float", "r g b nx ny nz", COLOURS / 255, NORMALS),
    "n.pcd": pcd,
    "n.npz": lambda path: np.savez(path, points=XYZ, colors=COLOURS / 255, normals=NORMALS),
    "16.las": lambda path: las(path, 257),
    "8.las": lambda path: las(path, 1),
    "a.xyzrgb": lambda path: table(path, "", COLOURS / 255),
    "a.pts": lambda path: table(path, "20", COLOURS),
}


def by_hand(path):
    """Binary PLY and PCD, with the names and types that their own programs expect."""
    head, body = path.read_bytes().split(
        b"end_header\n" if path.suffix == ".ply" else b"binary\n", 1
    )
    lines = [line.split() for line in head.decode().splitlines()]
    if path.suffix == ".ply":
        types = {"uchar": "u1", "char": "i1", "int": "i4", "float": "f4", "double": "f8"}
        rows = np.frombuffer(body, [(w[2], types[w[1]]) for w in lines if w[0] == "property"])
        assert rows["red"].dtype == "u1"
        colours, normals = np.stack([rows[c] for c in RGB], 1), ("nx", "ny", "nz")
    else:
        names, sizes, kinds = (line[1:] for line in lines[1:4])
        rows = np.frombuffer(body, [(n, k.lower() + s) for n, k, s in zip(names, kinds, sizes)])
        colours = rows["rgb"][:, None] >> np.array([16, 8, 0], "u4") & 255
        normals = ("normal_x", "normal_y", "normal_z")
        assert all(rows[name].dtype == "f4" for name in (*"xyz", *normals) if name in names)
    has_normals = normals[0] in rows.dtype.names
    normals = np.stack([rows[name] for name in normals], 1) if has_normals else None
    return np.stack([rows[axis] for axis in "xyz"], 1), colours, normals


def by_laspy(path):
    data = pytest.importorskip("laspy").read(path)
    has_normals = "nx" in data.point_format.dimension_names
    normals = np.stack([data.nx, data.ny, data.nz], 1) if has_normals else None
    return data.xyz, np.stack([data[c] for c in RGB], 1) // 256, normals


def by_open3d(path):
    cloud = pytest.importorskip("open3d").io.read_point_cloud(str(path))
    return np.asarray(cloud.points), np.asarray(cloud.colors) * 255, np.asarray(cloud.normals)


def by_pdal(path):
    if not shutil.which("pdal"):
        pytest.skip("needs PDAL")
    out = path.with_name("pdal.csv")
    command = ["pdal", "translate", path, out, "--writers.text.precision=7"]
    subprocess.run(command, check=True, timeout=60)
    with out.open() as file:
        rows = [{k.lower().replace("_", ""): v for k, v in r.items()} for r in csv.DictReader(file)]

    def take(*names):
        return np.array([[float(row[n]) for n in names] for row in rows if names[0] in row])

    if path.suffix == ".pcd":
        if "rgb" not in rows[0]:
            pytest.skip("this PDAL drops the PCD fields that it does not know")
        colours = take("rgb").astype(int) >> [16, 8, 0] & 255
    else:
        colours = take(*RGB) // (1 if path.suffix == ".ply" else 256)
    return take(*"xyz"), colours, take("normalx", "normaly", "normalz")


CASES = [
    *((reader, s, None) for reader in (by_hand, by_open3d, by_pdal) for s in (".ply", ".pcd")),
    *((reader, s, None) for reader in (by_laspy, by_pdal) for s in (".las", ".laz")),
    *((reader, s, "ascii") for reader in (by_open3d, by_pdal) for s in (".ply", ".pcd")),
    (by_open3d, ".pcd", "binary_compressed"),
    (by_open3d, ".xyzrgb", None),
]


@pytest.mark.parametrize(
    ("source", "reader", "suffix", "encoding"),
    [
        (source, *case)
        for source in SOURCES
        for case in CASES
        if source.split(".")[1] != case[1][1:].replace("laz", "las")
    ],
)
def test_points_colours_and_normals_arrive(tmp_path, source, reader, suffix, encoding):
    if suffix in (".las", ".laz"):
        pytest.importorskip("lazrs")
    if encoding == "binary_compressed":
        pytest.importorskip("lzf")
    SOURCES[source](tmp_path / source)
    write_points(tmp_path / f"out{suffix}", read_points(tmp_path / source), encoding=encoding)
    xyz, colours, normals = reader(tmp_path / f"out{suffix}")
    assert np.abs(xyz - XYZ).max() < 1e-5 and np.abs(colours - COLOURS).max() < 1e-3
    if source.startswith("n") and suffix != ".xyzrgb":
        assert np.abs(normals - NORMALS).max() < 1e-6

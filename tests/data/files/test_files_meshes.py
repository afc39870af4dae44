"""Polygons of mixed sizes in each format, against fans built one by one."""

import struct

import numpy as np
import pytest

from torchsparse3d.data import read_mesh, read_points
from torchsparse3d.data.files import _ply

RANDOM = np.random.default_rng(0)
VERTICES = RANDOM.integers(-99, 99, (50, 3)) / 4
FACES = [RANDOM.integers(50, size=size).tolist() for size in RANDOM.integers(2, 7, 20000)]
FANS = [[face[0], *face[k : k + 2]] for face in FACES for k in range(1, len(face) - 1)]


def joined(values):
    return " ".join(map(str, values))


def assert_is_the_mesh(path):
    vertices, triangles = read_mesh(path)
    assert triangles.tolist() == FANS
    assert np.array_equal(vertices, VERTICES) and np.array_equal(read_points(path).xyz, VERTICES)


def ply(encoding, length, faces_first, with_more):
    def row(*parts):
        if encoding == "ascii":
            return f"{joined(v for _, values in parts for v in values)}\n".encode()
        order = ">" if "big" in encoding else "<"
        return b"".join(struct.pack(f"{order}{len(values)}{c}", *values) for c, values in parts)

    code = {"uchar": "B", "int": "i"}[length]
    corners = f"property list {length} int vertex_indices\n"
    if with_more:
        corners = f"property short flag\n{corners}property list uchar float uv\nproperty uchar r\n"
    rows = []
    for face in FACES:
        parts = [(code, [len(face)]), ("i", face)]
        more = [("h", [-1]), *parts, ("B", [face[0]]), ("f", [0.5] * face[0]), ("B", [9])]
        rows.append(row(*(more if with_more else parts)))
    axes = "".join(f"property float {axis}\n" for axis in "xyz")
    elements = [
        (f"element vertex 50\n{axes}", b"".join(row(("f", v)) for v in VERTICES.tolist())),
        (f"element face {len(FACES)}\n{corners}", b"".join(rows)),
    ]
    headers, bodies = zip(*(elements[::-1] if faces_first else elements))
    return f"ply\nformat {encoding} 1.0\n{''.join(headers)}end_header\n".encode() + b"".join(bodies)


@pytest.mark.parametrize("encoding", ["ascii", "binary_little_endian", "binary_big_endian"])
@pytest.mark.parametrize(
    "layout", [("uchar", False, False), ("int", True, False), ("uchar", True, True)]
)
def test_ply(tmp_path, encoding, layout):
    path, data = tmp_path / "a.ply", ply(encoding, *layout)
    path.write_bytes(data)
    assert_is_the_mesh(path)
    path.write_bytes(data[:-40])
    with pytest.raises(ValueError, match="truncated"):
        read_points(path)


def test_one_quad_does_not_make_read_points_walk_every_face(tmp_path, monkeypatch):
    walk, walked = _ply._walk, []
    monkeypatch.setattr(_ply, "_walk", lambda *given: walked.append(given[2].rows) or walk(*given))
    head = "ply\nformat binary_little_endian 1.0\nelement vertex 1\n"
    head += "".join(f"property uchar {axis}\n" for axis in "xyz")
    head += "element face 200001\nproperty list uchar uchar vertex_indices\nend_header\n"
    triangles = bytes([3, 0, 0, 0]) * 100_000
    body = bytes([1, 2, 3]) + triangles + bytes([4, 0, 0, 0, 0]) + triangles
    (tmp_path / "a.ply").write_bytes(head.encode() + body)
    assert read_points(tmp_path / "a.ply").xyz.tolist() == [[1, 2, 3]] and sum(walked) < 20_000


@pytest.mark.parametrize("corner", ["{}", "{}/7", "{}//8", "{}/7/8"])
def test_obj(tmp_path, corner):
    lines = [f"  v\t{joined(v)}{' 1 0 0' * (k % 2)} # v\nvn 0 0 1" for k, v in enumerate(VERTICES)]
    for k, face in enumerate(FACES):
        lines += ["f " + joined(corner.format(c - 50 if k % 3 else c + 1) for c in face)]
        lines += ["usemtl f"] * (k % 100 == 0)
    (tmp_path / "a.obj").write_text("\n".join(lines))
    assert_is_the_mesh(tmp_path / "a.obj")


@pytest.mark.parametrize("colour", ["", " 255 0 0", " 0.5 0.5 1e-1"])
def test_off(tmp_path, colour):
    faces = [f"{len(face)} {joined(face)}{colour}" for face in FACES]
    lines = ["OFF", f"50 {len(FACES)} 0", *map(joined, VERTICES), "# faces", *faces]
    (tmp_path / "a.off").write_text("\n".join(lines))
    assert_is_the_mesh(tmp_path / "a.off")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.obj", "v 0 0 0\nf 1 1 1\nf 1 a 1\n", "line 3 is cut short or damaged"),
        ("a.obj", "v 0 0 0\nf 1 1 /1\n", "line 2 is cut short or damaged"),
        ("a.obj", "v 0 0 0\nv 1 1\nf 1 1 1\n", "line 2 holds 2 values"),
        ("a.obj", "v 0 0 0\nv 0 0 1\nf 1 1.5 1\n", "vertex 0.5"),
        ("a.obj", "v 0 0 0\nf 1 0 1\n", "vertex -1"),
        ("a.off", "OFF\n1 1 0\n0 0 0\n3 0 0\n", "line 4 is cut short or damaged"),
        ("a.off", "OFF\n", "line 1 is cut short or damaged"),
    ],
)
def test_damage_is_named(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=message):
        read_mesh(tmp_path / name)

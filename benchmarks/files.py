"""Reading large tables and meshes, beside `np.loadtxt` on the same numbers."""

import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from torchsparse3d.data import read_mesh, read_points

from .timing import require_agreement

POINTS = 1_000_000


def cpu_seconds(call: Callable[[], Any], iterations: int) -> float:
    times = []
    for _ in range(iterations):
        start = time.process_time()
        call()
        times.append(time.process_time() - start)
    return min(times)


def rows_of(layout: str, table: np.ndarray) -> str:
    return (layout * len(table)) % tuple(table.ravel().tolist())


def tables(values: np.ndarray) -> Iterator[tuple[str, str]]:
    plain = rows_of("%.3f,%.3f,%.3f,%d\n", values)
    yield "plain numbers", "x,y,z,w\n" + plain
    yield "an empty cell in the last row", "x,y,z,w\n" + plain[: plain.rindex(",") + 1]
    yield "a column of words", "x,y,z,w\n" + rows_of("%.3f,%.3f,%.3f,tree %d\n", values)
    yield "quoted names", "x,y,z,w\n" + rows_of('%.3f,%.3f,%.3f,"Pole #%d, old"\n', values)
    yield "decimal commas", "x;y;z;w\n" + plain.replace(",", ";").replace(".", ",")
    yield "trailing separators", "x,y,z,w,\n" + plain.replace("\n", ",\n")
    yield "thousands", "x;y;z;w\n" + rows_of("%.3f;%.3f;%.3f;1,%03d.5\n", values)
    yield "spaces and words", "x y z w\n" + rows_of("%.3f %.3f %.3f tree%d\n", values)


def text_meshes(xyz: np.ndarray, faces: np.ndarray) -> Iterator[tuple[str, str]]:
    vertices = rows_of("v %.3f %.3f %.3f\n", xyz)
    yield "triangles.obj", vertices + rows_of("f %d %d %d\n", faces + 1)
    yield "one quad.obj", vertices + rows_of("f %d %d %d\n", faces + 1) + "f 1 2 3 4\n"
    corners = np.repeat(faces + 1, 2, 1)
    yield "corners as 7//7.obj", vertices + rows_of("f %d//%d %d//%d %d//%d\n", corners)
    body = rows_of("%.3f %.3f %.3f\n", xyz) + rows_of("3 %d %d %d\n", faces)
    yield "triangles.off", f"OFF\n{len(xyz)} {len(faces)} 0\n{body}"
    yield "one quad.off", f"OFF\n{len(xyz)} {len(faces) + 1} 0\n{body}4 0 1 2 3\n"


def binary_ply(xyz: np.ndarray, lengths: np.ndarray) -> bytes:
    header = (
        f"ply\nformat binary_little_endian 1.0\nelement vertex {len(xyz)}\n"
        "property float x\nproperty float y\nproperty float z\n"
        f"element face {len(lengths)}\nproperty list uchar int vertex_indices\nend_header\n"
    )
    sizes = 1 + 4 * lengths
    faces = np.zeros(sizes.sum(), np.uint8)
    faces[np.cumsum(sizes) - sizes] = lengths
    return header.encode() + xyz.astype("<f4").tobytes() + faces.tobytes()


def compare(folder: Path, iterations: int) -> Iterator[dict[str, Any]]:
    random = np.random.default_rng(0)
    values = np.c_[
        random.uniform(-100, 100, (POINTS, 3)).round(3), random.integers(256, size=POINTS)
    ]
    xyz, faces = values[:, :3], random.integers(POINTS, size=(2 * POINTS, 3))

    def loadtxt(text: str, delimiter: str | None) -> float:
        (folder / "plain").write_text(text)
        return cpu_seconds(lambda: np.loadtxt(folder / "plain", delimiter=delimiter), iterations)

    def row(case: str, read: Callable[[], Any], beside: str, seconds: float) -> dict[str, Any]:
        require_agreement(case, np.abs(read().numpy() - xyz).max(), 1e-5)
        ours = cpu_seconds(read, iterations)
        return {
            "case": case,
            "s": ours,
            "beside": beside,
            "its s": seconds,
            "ratio": ours / seconds,
        }

    seconds, path = loadtxt(rows_of("%.3f,%.3f,%.3f,%d\n", values), ","), folder / "a.csv"
    for case, text in tables(values):
        path.write_text(text)
        yield row(f"CSV, {case}", lambda: read_points(path).xyz, "np.loadtxt", seconds)

    seconds = loadtxt(rows_of("%.3f %.3f %.3f\n", xyz) + rows_of("%d %d %d\n", faces), None)
    for name, text in text_meshes(xyz, faces):
        path = folder / f"a{name[-4:]}"
        path.write_text(text)
        case = f"{name[-3:].upper()}, {name[:-4]}"
        yield row(case, lambda path=path: read_mesh(path).vertices, "np.loadtxt", seconds)

    path, triangles = folder / "a.ply", np.full(2 * POINTS, 3)
    path.write_bytes(binary_ply(xyz, triangles))
    seconds = cpu_seconds(lambda: read_points(path), iterations)
    one_quad = triangles + (np.arange(2 * POINTS) == POINTS)
    for case, lengths in {
        "one quad": one_quad,
        "half quads": random.integers(3, 5, 2 * POINTS),
    }.items():
        path.write_bytes(binary_ply(xyz, lengths))
        yield row(f"binary PLY, {case}", lambda: read_points(path).xyz, "triangles only", seconds)


def run_cpu(data: Path, peer: bool, iterations: int) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        return list(compare(Path(folder), iterations))

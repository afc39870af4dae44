"""A cloud keeps what its file said, and takes on another format's conventions."""

import copy
import pickle
import struct

import numpy as np
import pytest
import torch

from torchsparse3d.data import PointCloud, read_points, write_points

RGB = ("red", "green", "blue")


def rewritten(folder, name, content, fields=None, rows=slice(None), **options):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    cloud = pickle.loads(pickle.dumps(read_points(folder / name)))[rows]
    write_points(folder / name, cloud, fields, **options)
    data = (folder / name).read_bytes()
    return data.decode() if isinstance(content, str) else data


TABLES = {
    "a.csv": "Site 7\nPt;Northing (m);Easting (m);Height;Class\n"
    'A 1;2,5;1,25;3;6\n"b;c";5,5;4,5;6;2\n',
    "b.csv": "1.5,2.5,3.5,6\n4.5,5.5,6.5,2\n",
    "a.txt": "//X Y Z Class\n1.5 2.5 3.5 6\n4.5 5.5 6.5 2\n",
    "b.txt": "X,Y,Z,Scan Time,Class\nm,m,m,s,-\n1.5,2.5,3.5,0.25,6\n4.5,5.5,6.5,0.5,2\n",
    "a.pts": "2\n1.5 2.5 3.5 -100 255 0 7\n4.5 5.5 6.5 9 1 2 3\n",
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_comes_back_as_it_was(tmp_path, name):
    assert rewritten(tmp_path, name, TABLES[name]) == TABLES[name]


def test_labels_go_into_a_table(tmp_path):
    text = rewritten(tmp_path, "a.csv", TABLES["a.csv"], {"CLASS": [1, 9], "score": [0.5, 1.0]})
    assert text.splitlines()[1:] == [
        "Pt;Northing (m);Easting (m);Height;Class;score",
        "A 1;2,5;1,25;3;1;0,5",
        '"b;c";5,5;4,5;6;9;1,0',
    ]
    text = rewritten(tmp_path, "b.txt", TABLES["b.txt"], {"Scan Time": [7, 8]})
    assert text.splitlines()[2:] == ["1.5,2.5,3.5,7,6", "4.5,5.5,6.5,8,2"]


def test_a_new_field_does_not_become_z(tmp_path):
    rewritten(tmp_path, "a.csv", TABLES["a.csv"], {"elevation": [70, 80]})
    assert read_points(tmp_path / "a.csv").z.tolist() == [3, 6]


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".txt", ".npz"])
def test_words_are_written(tmp_path, suffix):
    words = ["#1", "Tree #12", 'a, "b"', "", "# c", "12 #4", "Höhe"]
    xyz = torch.rand(7, 3, dtype=torch.float64)
    write_points(tmp_path / f"a{suffix}", xyz, {"kind": words})
    cloud = read_points(tmp_path / f"a{suffix}")
    assert cloud.kind.tolist() == words and cloud.xyz.equal(xyz)
    with pytest.raises(TypeError, match="only text tables"):
        write_points(tmp_path / "a.ply", cloud)


PLY = (
    "ply\nformat {} 1.0\ncomment in metres\nelement vertex 2\nproperty ushort Red\n"
    "property float x\nproperty float y\nproperty float z\nproperty uint scalar_Label\nend_header\n"
)
PCD = (
    "# made by hand\nVERSION 0.7\nFIELDS X Y Z rgba Ring\nSIZE 4 4 4 4 2\nTYPE F F F U U\n"
    "COUNT 1 1 1 1 1\nWIDTH 1\nHEIGHT 2\nVIEWPOINT 0 0 -2 0 1 0 0\nPOINTS 2\nDATA {}\n"
)


@pytest.mark.parametrize(
    ("name", "content", "encoding"),
    [
        ("a.ply", PLY.format("ascii") + "300 0.1 2.5 3.5 7\n9 4.5 5.5 6.5 8\n", "ascii"),
        ("a.ply", PLY.format("binary_little_endian").encode() + bytes(range(36)), None),
        ("a.pcd", PCD.format("ascii") + "0.1 2.5 3.5 4278256131 7\n4.5 5.5 6.5 9 8\n", "ascii"),
        ("a.pcd", PCD.format("binary").encode() + bytes(range(36)), None),
    ],
)
def test_ply_and_pcd_come_back_as_they_were(tmp_path, name, content, encoding):
    assert rewritten(tmp_path, name, content, encoding=encoding) == content


def test_selected_rows_are_no_grid(tmp_path):
    data = rewritten(tmp_path, "a.pcd", PCD.format("binary").encode() + bytes(36), rows=[1])
    assert b"WIDTH 1\nHEIGHT 1\nVIEWPOINT 0 0 -2 0 1 0 0\nPOINTS 1\n" in data


def test_labels_keep_the_stored_type_while_it_holds_them(tmp_path):
    content = PLY.format("binary_little_endian").encode() + bytes(36)
    data = rewritten(tmp_path, "a.ply", content, {"scalar_label": torch.tensor([5, 6])})
    assert b"property uint scalar_Label" in data and data.endswith(struct.pack("<I", 6))
    rewritten(tmp_path, "a.ply", content, {"scalar_Label": torch.tensor([5, -1])})
    assert read_points(tmp_path / "a.ply").scalar_label.tolist() == [5, -1]


def test_numpy_files_keep_their_names(tmp_path):
    table, labels = np.arange(8, dtype="f4").reshape(2, 4), np.array([1, 2], "u2")
    np.savez(tmp_path / "a.npz", points=table, Labels=labels, kept=labels > 1)
    write_points(tmp_path / "b.npz", read_points(tmp_path / "a.npz"), {"labels": [3, 4]})
    with np.load(tmp_path / "b.npz") as arrays:
        assert list(arrays) == ["points", "Labels", "kept"] and arrays["kept"].dtype == bool
        assert np.array_equal(arrays["points"], table)
        assert arrays["Labels"].tolist() == [3, 4] and arrays["Labels"].dtype == "u2"
    np.save(tmp_path / "a.npy", np.rec.fromarrays([labels, *table.T[:3]], names="Id,X,Y,Z"))
    write_points(tmp_path / "b.npy", read_points(tmp_path / "a.npy"))
    assert (tmp_path / "a.npy").read_bytes() == (tmp_path / "b.npy").read_bytes()


def test_real_files_read_the_same_again(tmp_path, real_data):
    pytest.importorskip("lzf")
    paths = [p for kind in ("ply", "pcd", "text") for p in real_data("formats").glob(f"{kind}/*")]
    for path in (p for p in paths if "sized_dims" not in p.name and "brisk" not in p.name):
        cloud = read_points(path)
        encoding = cloud.header.get("encoding")
        if "utm17" in path.name and encoding:  # survey coordinates under a header that says float
            continue
        write_points(tmp_path / path.name, cloud, encoding=encoding)
        again = read_points(tmp_path / path.name)
        assert again.header["names"] == cloud.header["names"], path
        expected, found = ({"xyz": c.xyz, **c.fields} for c in (cloud, again))
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True, msg=str(path))


def test_one_field_has_one_name(tmp_path):
    (tmp_path / "a.csv").write_text("x,y,z,Label\n1,2,3,4\n")
    cloud = read_points(tmp_path / "a.csv")
    assert cloud["Label"] == 4 and "LABEL" in cloud
    cloud.fields["Label"] = torch.tensor([5])
    write_points(tmp_path / "a.ply", cloud)
    assert read_points(tmp_path / "a.ply").fields == {"label": 5}
    write_points(tmp_path / "a.ply", PointCloud(cloud.xyz, {"Label": [6]}), {"label": [7]})
    assert read_points(tmp_path / "a.ply").fields == {"label": 7}
    with pytest.raises(ValueError, match="'a' and 'A' name the same field"):
        write_points(tmp_path / "a.ply", cloud, {"a": [1], "A": [2]})


def test_what_is_assigned_is_written(tmp_path):
    (tmp_path / "a.csv").write_text("x,y,z,Label\n1,2,3,4\n")
    cloud = read_points(tmp_path / "a.csv")
    before = cloud.xyz
    cloud.label, cloud.z, cloud.note = torch.tensor([5]), cloud.z + 1, "no field"
    write_points(tmp_path / "a.csv", cloud)
    assert (tmp_path / "a.csv").read_text() == "x,y,z,Label\n1,2,4,5\n"
    assert before.tolist() == [[1, 2, 3]] and cloud.note == "no field"


def test_a_las_field_is_replaced_under_pdals_name(tmp_path):
    pytest.importorskip("laspy")
    write_points(tmp_path / "a.las", torch.rand(2, 3))
    write_points(tmp_path / "b.las", cloud := read_points(tmp_path / "a.las"), {"GpsTime": [1, 2]})
    again = read_points(tmp_path / "b.las")
    assert again.gps_time.tolist() == [1, 2] and list(again.fields) == list(cloud.fields)


@pytest.mark.parametrize(
    ("suffix", "row"), [(".pts", "1.5 2.5 3.5 9 1 1 1"), (".xyzrgb", "1.5 2.5 3.5 1.0 1.0 1.0 9")]
)
def test_colours_stand_where_other_programs_read_them(tmp_path, suffix, row):
    fields = {"intensity": [9], **dict.fromkeys(RGB, np.ones(1))}
    write_points(tmp_path / f"a{suffix}", [[1.5, 2.5, 3.5]], fields)
    assert (tmp_path / f"a{suffix}").read_text().splitlines()[-1] == row


def test_rows_are_selected(device):
    xyz = torch.arange(12.0, device=device).reshape(4, 3)
    fields = {"label": torch.arange(4, device=device), "kind": np.array([*"abcd"])}
    cloud = PointCloud(xyz, fields, {"comments": ["a"]})
    mask = cloud.label % 2 == 1
    for rows in (mask, mask.cpu().numpy(), mask.nonzero()[:, 0], [1, -1], slice(1, None, 2)):
        part = cloud[rows]
        assert part.xyz.equal(xyz[1::2]) and part.label.tolist() == [1, 3]
        assert part.kind.tolist() == ["b", "d"] and part.header == cloud.header
    assert cloud[[2]].kind.tolist() == ["c"] and len(cloud[[]]) == 0
    part.header["comments"].clear()
    assert copy.deepcopy(cloud).header == {"comments": ["a"]}
    for rows in (0, mask.to(torch.uint8)):
        with pytest.raises(TypeError):
            cloud[rows]


def test_a_cloud_stored_without_a_header_opens():
    old = PointCloud.__new__(PointCloud)
    old.__setstate__({"xyz": torch.ones(2, 3), "fields": {}})
    assert old.header == {} and len(old[:1]) == 1


def test_a_dark_selection_keeps_the_scale_of_its_file(tmp_path):
    colours = dict.fromkeys(RGB, np.array([200, 60000], "u2"))
    write_points(tmp_path / "a.ply", torch.rand(2, 3), colours)
    write_points(tmp_path / "a.pcd", read_points(tmp_path / "a.ply")[:1])
    assert read_points(tmp_path / "a.pcd").red.tolist() == [0]


def test_fields_from_no_file_stay_as_given(tmp_path):
    fields = {name: torch.rand(5) for name in (*RGB, "normal_x", "normal_y", "normal_z")}
    write_points(tmp_path / "a.ply", torch.rand(5, 3), fields)
    write_points(tmp_path / "b.ply", read_points(tmp_path / "a.ply"))
    torch.testing.assert_close(read_points(tmp_path / "b.ply").fields, fields, rtol=0, atol=0)


@pytest.mark.parametrize("encoding", ["ascii", "binary"])
def test_pcd_is_float32_unless_that_moves_points(tmp_path, encoding, recwarn):
    xyz, path = torch.rand(50, 3, dtype=torch.float64) * 100, tmp_path / "a.pcd"
    xyz[0] = torch.nan
    write_points(path, xyz + 500, encoding=encoding)
    assert b"SIZE 4 4 4\n" in path.read_bytes() and not recwarn
    with pytest.warns(UserWarning, match="holds doubles.*Open3D"):
        write_points(path, xyz + 5000, encoding=encoding)
    assert b"SIZE 8 8 8\n" in path.read_bytes() and read_points(path).xyz[1:].equal(xyz[1:] + 5000)

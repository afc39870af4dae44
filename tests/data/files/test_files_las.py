"""LAS and LAZ: what a round trip keeps, and what the specification asks of a new file."""

import pickle
import struct
import warnings

import numpy as np
import pytest
import torch

from torchsparse3d.data import read_points, write_points

laspy = pytest.importorskip("laspy")
pytest.importorskip("lazrs")

WKT = b'PROJCS["made up"]\0'
GEO_KEYS = struct.pack("<8H", 1, 1, 0, 1, 3072, 0, 1, 2949)


def survey(path, point_format=1, version="1.2", rows=300, extras=()):
    """A file of random bytes in every field, with a coordinate system."""
    header = laspy.LasHeader(version=version, point_format=point_format)
    header.scales, header.offsets = [0.00025, 0.01, 0.001], [270000, 5270000, -3.5]
    header.file_source_id, header.system_identifier = 77, "scanner"
    header.global_encoding.value = 17 if point_format >= 6 else 1
    system = (2112, "", WKT) if point_format >= 6 else (34735, "", GEO_KEYS)
    header.vlrs += [laspy.VLR("LASF_Projection", *system), laspy.VLR("maker", 5, "notes", b"\0ab")]
    header.add_extra_dims(list(extras))
    las = laspy.LasData(header, laspy.ScaleAwarePointRecord.zeros(rows, header=header))
    raw = las.points.array.view("u1")
    raw[:] = np.random.default_rng(0).integers(0, 120, raw.shape)
    if version == "1.4":
        las.evlrs = laspy.vlrs.vlrlist.VLRList([laspy.VLR("maker", 6, "long", b"x" * 70000)])
    las.write(path)
    return path


def said(path):
    """All that laspy finds in a file, but for the points."""
    header = laspy.read(path).header
    records = [
        (r.user_id, r.record_id, r.description, r.record_data_bytes())
        for r in [*header.vlrs, *(header.evlrs or [])]
        if r.user_id != "laszip encoded"
    ]
    identity = header.file_source_id, header.uuid, header.system_identifier, header.creation_date
    layout = header.version, header.point_format.id, *header.scales, *header.offsets
    return records, identity, layout, header.global_encoding.value


def assert_same(path, other):
    assert said(path) == said(other)
    assert laspy.read(path).points.array.tobytes() == laspy.read(other).points.array.tobytes()


EXTRAS = [
    laspy.ExtraBytesParams("Pulse width", "u2", "in ns", scales=[0.1], offsets=[5.0], no_data=[9]),
    laspy.ExtraBytesParams("Intensity", "u8"),
    laspy.ExtraBytesParams("Normal", "3f4"),
    laspy.ExtraBytesParams("Reserved", "7u1"),
]


@pytest.mark.parametrize("point_format", range(11))
@pytest.mark.parametrize("suffix", [".las", ".laz"])
def test_a_round_trip_keeps_everything(tmp_path, point_format, suffix):
    version = "1.2" if point_format < 4 else "1.3" if point_format < 6 else "1.4"
    source = survey(tmp_path / "a.las", point_format, version, extras=EXTRAS)
    if suffix == ".laz" and point_format > 8:
        with pytest.raises(ValueError, match="waveforms of several scanner channels"):
            write_points(tmp_path / "b.laz", read_points(source))
        las = laspy.read(source)
        las.scanner_channel[:] = 0
        las.write(source)
    write_points(tmp_path / f"b{suffix}", pickle.loads(pickle.dumps(read_points(source))))
    assert_same(source, tmp_path / f"b{suffix}")


def test_real_files_come_back_the_same(tmp_path, real_data):
    paths = [*real_data("formats").glob("las/*"), *real_data("survey").glob("*.la?")]
    assert len(paths) > 10
    for path in paths:
        write_points(tmp_path / path.name, read_points(path))
        assert_same(path, tmp_path / path.name)


def test_selected_rows_keep_the_header(tmp_path):
    source = survey(tmp_path / "a.laz", 6, "1.4")
    cloud = read_points(source)
    mask = cloud.intensity > 15000
    write_points(tmp_path / "b.laz", cloud[mask])
    las = laspy.read(tmp_path / "b.laz")
    assert said(source) == said(tmp_path / "b.laz")
    assert np.array_equal(las.points.array, laspy.read(source).points.array[mask.numpy()])
    assert np.array_equal(las.header.maxs, cloud.xyz[mask].amax(0))
    write_points(tmp_path / "b.laz", cloud[:0])
    assert said(source) == said(tmp_path / "b.laz") and not len(read_points(tmp_path / "b.laz"))


@pytest.mark.parametrize("name", ["classification", "Classification", "CLASSIFICATION"])
def test_labels_are_replaced_and_nothing_else(tmp_path, name):
    source, labels = survey(tmp_path / "a.las", extras=EXTRAS), torch.arange(300) % 32
    write_points(tmp_path / "b.las", read_points(source), {name: labels})
    expected = laspy.read(source)
    expected.classification = labels.numpy()
    assert said(source) == said(tmp_path / "b.las")
    assert laspy.read(tmp_path / "b.las").points.array.tobytes() == expected.points.array.tobytes()


def test_extra_fields_come_and_go(tmp_path):
    cloud = read_points(survey(tmp_path / "a.las", extras=EXTRAS))
    del cloud.fields["normal"]
    widths = torch.rand(300)  # which steps of 0.1 do not hold
    write_points(tmp_path / "b.las", cloud, {"score": torch.ones(300), "Pulse width": widths})
    las = laspy.read(tmp_path / "b.las")
    names = ["Pulse width", "Intensity", "Reserved", "score"]
    assert list(las.point_format.extra_dimension_names) == names
    assert np.array_equal(las["Pulse width"], widths)
    assert np.array_equal(las["Reserved"], cloud.reserved)


def test_bytes_that_no_record_describes_are_kept(tmp_path):
    source = survey(tmp_path / "a.las", extras=EXTRAS[3:])
    source.write_bytes(source.read_bytes().replace(b"LASF_Spec", b"LASF_Gone"))
    cloud = read_points(source)
    write_points(tmp_path / "b.las", cloud)
    assert_same(source, tmp_path / "b.las")
    write_points(tmp_path / "b.las", cloud, {"label": torch.arange(300)})
    again = read_points(tmp_path / "b.las")
    assert again.extrabytes.equal(cloud.extrabytes) and again.label.equal(torch.arange(300))


def test_the_scale_gives_way_when_it_would_move_points(tmp_path):
    cloud = read_points(survey(tmp_path / "a.las"))
    cloud.xyz += torch.tensor([100.0, 0.004, 1e7], dtype=torch.float64)
    write_points(tmp_path / "b.las", cloud)
    las = laspy.read(tmp_path / "b.las")
    assert (las.header.scales[0], las.header.offsets[0]) == (0.00025, 270000)
    assert np.abs(las.xyz - cloud.xyz.numpy()).max(0)[[0, 2]].max() < 1e-3
    cloud = cloud[:1]
    write_points(tmp_path / "b.las", cloud)
    assert np.abs(laspy.read(tmp_path / "b.las").xyz - cloud.xyz.numpy()).max() < 1e-8


def test_a_format_without_a_coordinate_system_warns_of_its_loss(tmp_path, recwarn):
    write_points(tmp_path / "bare.las", torch.rand(5, 3))
    write_points(tmp_path / "bare.ply", read_points(tmp_path / "bare.las"))
    cloud = read_points(survey(tmp_path / "a.las"))
    write_points(tmp_path / "b.las", cloud)
    assert not [w for w in recwarn if "coordinate system" in str(w.message)]
    with pytest.warns(UserWarning, match="coordinate system is left out"):
        write_points(tmp_path / "a.ply", cloud)
    assert read_points(tmp_path / "a.ply").xyz.equal(cloud.xyz)


def test_the_point_format_grows_for_new_fields(tmp_path):
    cloud = read_points(survey(tmp_path / "a.las"))
    colours = dict.fromkeys(("red", "green", "blue"), torch.full((300,), 200, dtype=torch.uint8))
    write_points(tmp_path / "b.las", cloud, colours)
    las = laspy.read(tmp_path / "b.las")
    assert las.point_format.id == 3 and (las.red == 200 * 256).all()
    with pytest.warns(UserWarning, match="classification above 31.*coordinate system"):
        write_points(tmp_path / "b.las", cloud, {"classification": torch.full((300,), 64)})
    again = read_points(tmp_path / "b.las")
    assert (again.classification == 64).all() and again.xyz.equal(cloud.xyz)
    assert again.scan_angle_rank.equal(cloud.scan_angle_rank)
    assert (again.scan_angle * 0.006 - cloud.scan_angle_rank).abs().max() < 0.004


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64, torch.float32])
def test_a_new_file_follows_version_1_4(tmp_path, dtype):
    colours = dict.fromkeys(("red", "green", "blue"), torch.tensor([0, 1, 255], dtype=dtype))
    write_points(tmp_path / "a.las", torch.rand(3, 3), colours)
    data = (tmp_path / "a.las").read_bytes()
    (start,), (by_return,) = struct.unpack_from("<I", data, 96), struct.unpack_from("<Q", data, 255)
    assert data[24:26] == b"\1\4" and data[104] == 7 and data[6] & 16 and by_return == 3
    rows = np.frombuffer(data, "u1", offset=start).reshape(3, 36)
    assert (rows[:, 14] == 0x11).all()  # return 1 of 1
    assert rows[:, 30:].copy().view("<u2").T.tolist() == [[0, 256, 65280]] * 3


def test_other_programs_names_find_their_place(tmp_path):
    fields = {"GpsTime": [1.5], "ReturnNumber": [2], "scalar_Classification": [6.0]}
    write_points(tmp_path / "a.las", torch.ones(1, 3), {**fields, "scalar_Intensity": [0.5]})
    las = laspy.read(tmp_path / "a.las")
    assert (las.gps_time[0], las.return_number[0], las.classification[0]) == (1.5, 2, 6)
    assert las.number_of_returns[0] == 2 and las.scalar_intensity[0] == 0.5


@pytest.mark.parametrize(("day", "year"), [(0, 1), (0, 0), (0, 2020), (400, 9999), (65535, 65535)])
def test_any_date_and_maker_are_read_and_kept(tmp_path, day, year):
    source = survey(tmp_path / "a.las")
    data = bytearray(
        source.read_bytes().replace(b"scanner", b"H\xf6henme").replace(b"notes", b"n\xf6tes")
    )
    data[25] = 0  # version 1.0
    struct.pack_into("<HH", data, 90, day, year)
    source.write_bytes(data)
    write_points(tmp_path / "b.las", read_points(source))
    assert (tmp_path / "b.las").read_bytes() == data


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("point_format", "version"), [(1, "1.2"), (6, "1.4")])
def test_a_damaged_laz_is_read_or_refused_by_name(tmp_path, point_format, version):
    path = survey(tmp_path / "a.laz", point_format, version, rows=20)
    data = path.read_bytes()
    (start,) = struct.unpack_from("<I", data, 96)
    (table,) = struct.unpack_from("<q", data, start)
    refused = 0
    compression = data.index(b"laszip encoded") + 52
    for position in [*range(94, 107), *range(compression, start + 8), *range(table, table + 10)]:
        for value in (0, 255):
            path.write_bytes(data[:position] + bytes([value]) + data[position + 1 :])
            try:
                read_points(path)
            except ValueError as error:
                assert "a.laz" in str(error)
                refused += 1
    assert refused > 30


@pytest.mark.parametrize("chunk_size", [0, 2**32 - 1])
def test_a_laz_from_before_chunks_is_read(tmp_path, chunk_size):
    path = survey(tmp_path / "a.laz")
    data, expected = bytearray(path.read_bytes()), laspy.read(path).xyz
    (start,) = struct.unpack_from("<I", data, 96)
    (table,) = struct.unpack_from("<q", data, start)
    compression = data.index(b"laszip encoded") + 52
    data[compression] = 1
    struct.pack_into("<I", data, compression + 12, chunk_size)
    path.write_bytes(data[:start] + data[start + 8 : table])
    assert np.array_equal(read_points(path).xyz, expected)


def test_a_false_size_in_a_chunk_is_not_allocated(tmp_path):
    path = survey(tmp_path / "a.laz", 6, "1.4")
    data = bytearray(path.read_bytes())
    (start,) = struct.unpack_from("<I", data, 96)
    struct.pack_into("<I", data, start + 8 + 30 + 4, 2**32 - 1)
    path.write_bytes(data)
    with pytest.raises(ValueError, match=r"a\.laz.*bytes in a chunk"):
        read_points(path)


def test_points_that_damage_has_scattered_are_reported(tmp_path):
    path = tmp_path / "a.laz"
    write_points(path, torch.rand(60000, 3))
    data = bytearray(path.read_bytes())
    data[20000:20004] = bytes(4)
    path.write_bytes(data)
    with (
        pytest.raises((ValueError, UserWarning), match=r"a\.laz.*damaged"),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("error")
        read_points(path)

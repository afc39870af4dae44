import pytest

from torchsparse3d.data.kitti_labels import read_kitti_labels

CAR = "Car 0.1 2 -1.5 10 20 30 40 1.5 1.6 4 2 1.7 20 0.25"
COLUMNS = "type cut hidden alpha left top right bottom h w l x y z ry"


def read(tmp_path, text):
    (tmp_path / "a.txt").write_text(text)
    return read_kitti_labels(tmp_path / "a.txt")


@pytest.mark.parametrize(
    "text",
    [
        CAR,
        f"# one car\n\n{CAR.lower()}  # parked\n",
        f"My objects\n{COLUMNS}\n{CAR}",
        CAR.replace(" ", ", "),
        f"{CAR};",
        CAR.replace("Car", "\uff23ar"),
        CAR.replace(" ", ";").replace(".", ","),
    ],
)
def test_every_field_lands_in_its_place(tmp_path, text):
    *columns, scores = read(tmp_path, text)
    expected = ["Car", 0.1, 2, -1.5, [10, 20, 30, 40], [1.5, 1.6, 4], [2, 1.7, 20], 0.25]
    assert [column.tolist() for column in columns] == [[value] for value in expected]
    assert scores is None


def test_only_a_hash_that_starts_a_word_starts_a_comment(tmp_path):
    labels = read(tmp_path, f"{CAR.replace('Car', 'Bus#2')} 0.5\n{CAR} 0.75")
    assert labels.names.tolist() == ["Bus#2", "Car"] and labels.scores.tolist() == [0.5, 0.75]


@pytest.mark.parametrize("text", ["", "\n# none\n", COLUMNS])
def test_no_objects(tmp_path, text):
    assert read(tmp_path, text).locations.shape == (0, 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("<html>\nNot found", "line 2: expected 15 fields"),
        (f"Car\n{CAR}", "line 1: expected 15 fields"),
        (f"Ca\n{CAR}", "line 1: expected 15 fields"),
        (f"{CAR}\n{CAR} 0.9", "line 2: expected 15 fields as above, got 16"),
        (CAR.replace("1.7", "nan"), "line 1: expected a finite number, got 'nan'"),
        (f"{CAR.replace('Car', 'Bus;')}\n{CAR}", "line 1: expected 15 fields"),
        (CAR.replace(" 30 ", " 1,030 "), "line 1: '1,030' and '0.1' disagree on the decimal mark"),
        (f"{COLUMNS.replace('h w l', 'l w h')}\n{CAR}", "line 1: the columns must be in the order"),
        (f"{CAR.replace('Car', 'Pole #1')}\n{CAR}", "line 1: expected a finite number, got '#1'"),
        (CAR.replace("Car", "0"), "line 1: expected a class name"),
    ],
)
def test_a_broken_line_is_named(tmp_path, text, message):
    with pytest.raises(ValueError, match=f"a.txt, {message}"):
        read(tmp_path, text)


@pytest.mark.parametrize("total", [CAR.replace("Car", "Total"), "Sum;;;;3", "Grand Total: 7 8"])
def test_a_last_row_of_totals_is_no_object(tmp_path, total):
    with pytest.warns(UserWarning, match="line 3: it is taken for a row of totals"):
        assert read(tmp_path, f"{CAR}\n{CAR}\n{total}\n").names.tolist() == ["Car", "Car"]

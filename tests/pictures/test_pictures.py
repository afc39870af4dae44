import io
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from example_runs import call_main

import torchsparse3d as ts3
from torchsparse3d.pictures import Panel, draw

image = pytest.importorskip("matplotlib.image")
RED, BLUE = (1.0, 0.0, 0.0), (0.0, 0.0, 1.0)


def pixels(picture):
    return image.imread(io.BytesIO(picture._repr_png_()))[..., :3]


def middle_of(picture, color):
    """(column, row) of the pixels that have this colour."""
    rows, columns = (np.abs(pixels(picture) - color).max(2) < 0.02).nonzero()
    assert len(rows)
    return columns.mean(), rows.mean()


def test_top_view_has_x_to_the_right_and_y_up(device):
    points = torch.tensor([[0.0, 0, 0], [4, 2, 0], [math.nan, 0, 0]], device=device)
    picture = draw(points.requires_grad_(), colors=[RED, BLUE, BLUE], width=300)
    (x0, y0), (x1, y1) = middle_of(picture, RED), middle_of(picture, BLUE)
    assert x1 > x0
    assert (x1 - x0) / (y0 - y1) == pytest.approx(2, rel=0.05)


@pytest.mark.parametrize("up", "xyz")
def test_up_axis_points_up_the_page(up):
    points = np.zeros((2, 3))
    points[1, "xyz".index(up)] = 1
    picture = draw(points, colors=[RED, BLUE], view="3d", up=up, width=300)
    (x0, y0), (x1, y1) = middle_of(picture, RED), middle_of(picture, BLUE)
    assert abs(x1 - x0) < 1 and y1 < y0 - 20


def test_near_points_hide_far_ones():
    shown = pixels(draw([[0, 0, 1], [0, 0, 0]], colors=[RED, BLUE], width=400))
    assert (shown == RED).all(2).any() and not (shown == BLUE).all(2).any()


def test_voxels_cover_their_cells():
    x = ts3.SparseTensor(torch.ones(1, 1), torch.tensor([[0, 1, 2, 0]]), stride=2)
    picture = draw(x, voxel_size=0.5, point_range=(10, 20, 0, 30, 40, 5))
    corners = picture.figure.axes[0].collections[0].get_paths()[0].vertices
    assert np.allclose([corners.min(0), corners.max(0)], [[11, 22], [12, 23]])


def test_heading_turns_from_x_towards_y():
    picture = draw(boxes=[[5, 0, 0, 4, 2, 1, math.pi / 2]])
    segments = np.array(picture.figure.axes[0].collections[-1].get_segments())
    assert np.allclose([segments.min((0, 1)), segments.max((0, 1))], [[4, -2], [6, 2]])
    assert np.allclose(segments[-1], [[5, 0], [5, 2]])


def test_panels_share_colours_and_limits(tmp_path):
    points = torch.rand(2, 3)
    panels = [Panel(points, labels=[70, 252]), Panel(points * 9, labels=[252, 252]), Panel()]
    path = tmp_path / "new" / "panels.png"
    figure = draw(panels, path, class_names={252: "car"}, width=200).figure
    assert image.imread(path).shape[1] == 600
    assert len({axes.get_xlim() for axes in figure.axes}) == 1
    first, second = ({*map(tuple, a.collections[0].get_facecolors())} for a in figure.axes[:2])
    assert second < first
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["70", "car"]


def test_classes_take_chosen_colours():
    points = [[0, 0, 0], [1, 0, 0]]
    chosen = draw(points, labels=[7, 3], class_colors={7: "red", 3: BLUE}, width=200)
    assert chosen.figure.axes[0].collections[0].get_facecolors()[:, :3].tolist() == [
        [*RED],
        [*BLUE],
    ]
    cars = [
        draw(points[:1], labels=[names.index("car")], class_names=names).figure.axes[0]
        for names in (["car", "road"], ["road", "car"])
    ]
    assert np.array_equal(*(axes.collections[0].get_facecolors() for axes in cars))


@pytest.mark.parametrize("color", ["kind", "rgb", "echo", "z"])
def test_a_survey_file_is_shown(tmp_path, capsys, color):
    rows = [f"289814,{k}01;4320978,5;{k};{k % 2};{6000 * k};0;9;0,{k}" for k in range(1, 9)]
    (tmp_path / "a.csv").write_text("\n".join(["x;y;z;kind;red;green;blue;echo", *rows]))
    options = ["--color", color, "--voxel-size", 0.5, "--out", tmp_path / "a.png"]
    call_main("show", tmp_path / "a.csv", *options)
    assert "289814.101 to 289814.801" in capsys.readouterr().out
    assert image.imread(tmp_path / "a.png").std() > 0
    with pytest.raises(SystemExit, match=r"no field 'speed'.*echo"):
        call_main("show", tmp_path / "a.csv", "--color", "speed")


def test_crop_drops_points_and_boxes():
    boxes = [[0, 0, 0, 1, 1, 1, 0], [50, 0, 0, 1, 1, 1, 0]]
    options = {"values": [1, 2], "boxes": boxes, "box_scores": [0.25, 0.5]}
    axes = draw([[0, 0, 0], [99, 0, 0]], crop=(-1, -1, -1, 1, 1, 1), **options).figure.axes[0]
    assert axes.get_xlim()[1] < 1
    assert [text.get_text() for text in axes.texts] == ["0.25"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": [1]}, r"labels must have shape \[2\]"),
        ({"labels": [0.5, 1]}, "values="),
        ({"labels": [0, 1], "values": [0, 1]}, "one of"),
        ({"colors": [[300, 0, 0]] * 2}, "0..255"),
        ({"boxes": [[0] * 6]}, r"\[R, 7\]"),
        ({"view": "side"}, "view"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        draw(torch.rand(2, 3), **options)


@pytest.mark.no_sanitizer
def test_missing_matplotlib_gives_the_command():
    code = "import sys; sys.modules['matplotlib'] = None\n"
    code += "import torchsparse3d as ts3; ts3.pictures.draw()"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install 'matplotlib'" in result.stderr


def test_a_path_without_a_suffix_gets_a_png(tmp_path):
    draw(torch.rand(5, 3), tmp_path / "scan")
    assert (tmp_path / "scan").read_bytes().startswith(b"\x89PNG")

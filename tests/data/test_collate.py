from collections import namedtuple

import numpy as np
import pytest
import torch
from helpers import on_x_axis, random_tensor

import torchsparse3d as ts3
import torchsparse3d.nn.functional as F

Pair = namedtuple("Pair", "voxels label")


def test_collate_counts_empty_samples_and_keeps_row_order(any_device):
    options = {"device": any_device, "stride": 2, "spatial_shape": 9}
    parts = [
        on_x_axis([5, 2], [1, 2], **options),
        on_x_axis([], **options),
        on_x_axis([5], [3], batch_size=2, **options),
        on_x_axis([0], [4], **options),
        on_x_axis([], **options),
    ]
    batch = ts3.sparse_collate(parts)
    assert batch.coords.cpu()[:, :2].tolist() == [[0, 5], [0, 2], [2, 5], [4, 0]]
    assert batch.feats.cpu().flatten().tolist() == [1, 2, 3, 4]
    assert (batch.batch_size, batch.stride, batch.spatial_shape) == (6, (2, 2, 2), (9, 9, 9))
    assert parts[3].coords.cpu().tolist() == [[0, 0, 0, 0]]


def test_collate_undoes_unbind(device):
    x = random_tensor(80, 2, device, spatial_shape=8, batch_size=3)
    assert torch.equal(ts3.sparse_collate(x.unbind()).dense(), x.dense())


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: on_x_axis([0], stride=2), "stride"),
        (lambda: on_x_axis([0], spatial_shape=4), "spatial_shape"),
        (lambda: on_x_axis([0]).half(), "dtype"),
        (lambda: random_tensor(1, 2), "channel count"),
        (lambda: on_x_axis([0]).to("meta"), "device"),
    ],
)
def test_unlike_tensors_are_refused(other, message):
    with pytest.raises(ValueError, match=rf"tensors\[1\] has {message}"):
        ts3.sparse_collate([on_x_axis([0]), other()])


def test_bad_samples():
    with pytest.raises(ValueError, match="at least one"):
        ts3.sparse_collate([])
    with pytest.raises(ValueError, match="duplicate"):
        ts3.sparse_collate([on_x_axis([1, 1])])
    with pytest.raises(TypeError, match=r"tensors\[1\] must be a SparseTensor"):
        ts3.sparse_collate_fn([on_x_axis([1]), None])
    with pytest.raises(ValueError, match="keys"):
        ts3.sparse_collate_fn([{"a": 1}, {"b": 1}])


def test_collate_fn_walks_containers():
    def sample(n):
        return {
            "pair": Pair(on_x_axis(range(n)), n),
            "tuple": (np.full(3, n), 0.5),
            "labels": torch.arange(n),
            "reversed": np.arange(3)[::-1],
            "classes": np.array(["Car"] * n),
            "name": f"scan{n}",
            "nothing": None,
        }

    batch = ts3.sparse_collate_fn([sample(1), sample(2)])
    assert batch["pair"].voxels.coords[:, :2].tolist() == [[0, 0], [1, 0], [1, 1]]
    assert batch["pair"].label.tolist() == [1, 2]
    assert [part.tolist() for part in batch["tuple"]] == [[[1] * 3, [2] * 3], [0.5, 0.5]]
    assert [labels.tolist() for labels in batch["labels"]] == [[0], [0, 1]]
    assert batch["reversed"].tolist() == [[2, 1, 0]] * 2
    assert [names.tolist() for names in batch["classes"]] == [["Car"], ["Car", "Car"]]
    assert (batch["name"], batch["nothing"]) == (["scan1", "scan2"], [None, None])


@pytest.mark.parametrize("second", [["Tram"], ["Tram", "Truck"]], ids=["unequal", "equal"])
def test_a_list_of_objects_stays_with_its_sample(second):
    samples = [{"names": ["Car", "Van"]}, {"names": second}]
    assert ts3.sparse_collate_fn(samples)["names"] == [["Car", "Van"], second]


def test_lists_of_fields_and_of_views_are_batched():
    samples = [[{"views": [on_x_axis([n]), on_x_axis([-n])]}, n] for n in (1, 2)]
    inputs, labels = ts3.sparse_collate_fn(samples)
    assert [view.coords[:, 1].tolist() for view in inputs["views"]] == [[1, 2], [-1, -2]]
    assert labels.tolist() == [1, 2]


@pytest.mark.parametrize("values", [[(1,), (1, 2)], [[], [on_x_axis([1])]]], ids=["tuple", "views"])
def test_fields_of_unequal_length_are_refused(values):
    with pytest.raises(ValueError, match="one length in every sample"):
        ts3.sparse_collate_fn([{"value": value} for value in values])


@pytest.mark.parametrize("values", [[None, 3], [3, None]])
def test_a_missing_value_gives_a_list_wherever_it_is(values):
    assert ts3.sparse_collate_fn([{"label": value} for value in values]) == {"label": values}


@pytest.mark.parametrize("counts", [(50, 50, 50), (50, 0, 30)], ids=["equal", "unequal"])
@pytest.mark.parametrize(
    "wrap, unwrap",
    [
        (lambda own: own, lambda batch: batch),
        (lambda own: {"input": own, "label": 1}, lambda batch: batch["input"]),
        (lambda own: ([own, own], 1), lambda batch: batch[0][1]),
        (lambda own: own._asdict(), lambda batch: batch.values()),
    ],
    ids=["alone", "in a dict", "among views", "as a dict"],
)
def test_voxelized_points_get_rows_of_the_batch(device, counts, wrap, unwrap):
    clouds = [torch.rand(count, 3, device=device) * 5 for count in counts]
    samples = [F.voxelize(cloud, cloud, 1, point_range=(0, 0, 0, 4, 4, 4)) for cloud in clouds]
    before = [sample.point_to_voxel.clone() for sample in samples]
    voxels, rows = unwrap(ts3.sparse_collate_fn(list(map(wrap, samples))))
    for number, (cloud, own) in enumerate(zip(clouds, rows, strict=True)):
        inside = (cloud < 4).all(1)
        assert (own[~inside] == -1).all() and (voxels.coords[own[inside], 0] == number).all()
        assert voxels.coords[own[inside], 1:].equal(cloud[inside].int())
        assert samples[number].point_to_voxel.equal(before[number])


def test_rows_that_are_parted_from_their_voxels_are_reported():
    sample = {"x": on_x_axis([0]), "point_to_voxel": torch.tensor([0])}
    with pytest.warns(UserWarning, match="stays rows of each sample"):
        assert ts3.sparse_collate_fn([sample] * 2)["point_to_voxel"].tolist() == [[0], [0]]

"""compat.spconv against spconv itself: its CPU wheel on one thread, or its CUDA wheel."""

import inspect

import numpy as np
import pytest
import torch
from helpers import assert_near
from spconv_networks import in_voxel_order, random_input, random_network, unet
from torch import nn

from benchmarks.compat import second_backbone
from torchsparse3d.compat import spconv as ours
from torchsparse3d.compat.spconv._package import Point2VoxelCPU

theirs = pytest.importorskip("spconv.pytorch")
CPU_WHEEL = pytest.importorskip("spconv.cppconstants").CPU_ONLY_BUILD
KITTI = ([0.05, 0.05, 0.1], [0, -40, -3, 70.4, 40, 1])

pytestmark = [
    pytest.mark.no_sanitizer,
    pytest.mark.filterwarnings("ignore:Using a non-tuple", "ignore:Sparse invariant"),
]


@pytest.fixture(autouse=True)
def oracle(request, monkeypatch, exact_float32):
    on_gpu = request.node.get_closest_marker("gpu") is not None
    if on_gpu == CPU_WHEEL:
        pytest.skip(f"needs spconv's {'CUDA' if on_gpu else 'CPU'} wheel")
    if CPU_WHEEL:
        monkeypatch.setattr(theirs.ops, "get_current_stream", lambda: 0)  # its backward asks
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # with more, its CPU kernels race
    yield
    torch.set_num_threads(threads)


def assert_same_network(build, sample, device, gradients=True):
    """The same voxels, values, gradients and statistics in training, and values in inference."""
    feats, indices, *layout = sample
    dtype, tolerance = (torch.float64, 1e-9) if device == "cpu" else (torch.float32, 2e-4)
    models = [build(sp).to(device, dtype) for sp in (theirs, ours)]
    for layer in models[0].modules():
        if isinstance(layer, nn.BatchNorm1d):
            layer.weight.data.uniform_(0.5, 1.5)
            layer.bias.data.normal_(std=0.3)
    models[1].load_state_dict(models[0].state_dict())
    assert list(models[1].state_dict()) == list(models[0].state_dict())

    def run(training):
        results = []
        for sp, model in zip((theirs, ours), models):
            model.train(training)
            if CPU_WHEEL and sp is theirs:  # which cannot add a bias in evaluation mode
                for layer in filter(theirs.modules.is_sparse_conv, model.modules()):
                    layer.train()
            leaf = feats.to(device, dtype).clone().requires_grad_(training)
            with torch.set_grad_enabled(training):
                out = model(sp.SparseConvTensor(leaf, indices.to(device), *layout))
            results.append((leaf, out.spatial_shape, *in_voxel_order(out)))
        (_, shape, voxels, values), (_, own_shape, own_voxels, own_values) = results
        assert len(voxels) and own_shape == shape and torch.equal(own_voxels, voxels)
        assert_near(own_values, values, tolerance)
        return [(leaf, values) for leaf, _, _, values in results]

    results = run(True)
    for (name, expected), actual in zip(models[0].named_buffers(), models[1].buffers()):
        assert_near(actual, expected, tolerance, name)
    if gradients:
        seed = torch.randn_like(results[0][1])
        expected, actual = (
            torch.autograd.grad(values, [leaf, *model.parameters()], seed)
            for (leaf, values), model in zip(results, models)
        )
        largest = max(grad.abs().max() for grad in expected)
        for name, own, grad in zip(
            ["input", *dict(models[0].named_parameters())], actual, expected
        ):
            # A bias before a batch norm has no gradient but rounding.
            scale = largest if name.endswith("bias") else grad.abs().max()
            assert (own - grad).abs().max() <= 5 * tolerance * scale, name
    run(False)


SHAPES = {1: (400,), 2: (30, 27), 3: (14, 12, 13)}


@pytest.mark.parametrize("ndim", [1, 2, 3])
@pytest.mark.parametrize("seed", range(8))
def test_random_networks(ndim, seed):
    sample = random_input(150, 3, SHAPES[ndim])
    assert_same_network(lambda sp: random_network(sp, seed, ndim, (3, 5, 8)), sample, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("average", [False, True])
@pytest.mark.parametrize("ndim", [1, 2, 3])
@pytest.mark.parametrize("seed", range(2))
def test_random_networks_on_the_gpu(ndim, seed, average):
    # One width, as spconv tunes itself for each. Its average pool has a wrong gradient.
    sample = random_input(150, 16, SHAPES[ndim])
    assert_same_network(
        lambda sp: random_network(sp, seed, ndim, (16,), average), sample, "cuda", not average
    )


def test_second_backbone(device):
    assert_same_network(second_backbone, random_input(400, 4, (41, 24, 32)), device)


def test_unet(device):
    assert_same_network(
        lambda sp: unet(sp, (16, 32, 32)), random_input(500, 16, (16, 12, 20)), device
    )


def test_layers_with_rules_of_their_own(device):
    def build(sp):
        return sp.SparseSequential(
            sp.SubMConv3d(16, 16, 3, stride=2, padding=5),
            sp.SparseConv3d(16, 16, 3, 2, 2, 2, indice_key="wide"),
            sp.SparseInverseConv3d(16, 16, 3, "wide"),
            sp.SparseConv3d(16, 16, 1, 2, indice_key="thin", record_voxel_count=True),
            sp.SparseInverseConv3d(16, 16, 1, "thin"),
            sp.conv.SparseConvolution(3, 16, 16, 3, 2, 1, output_padding=1, transposed=True),
        )

    assert_same_network(build, random_input(300, 16, (9, 8, 7)), device)


def test_tensor_methods(device):
    samples = [random_input(rows, 3, (5, 6)) for rows in (20, 30, 5)]
    results = []
    for sp in (theirs, ours):
        a, b, c = (
            sp.SparseConvTensor(f.to(device), i.to(device), *rest) for f, i, *rest in samples
        )
        total = sp.functional.sparse_add(a, b, c)
        again = sp.SparseConvTensor.from_dense(a.dense(channels_first=False))
        doubled = sp.AddTable()([a, a + a.features])
        results.append([total.indices, total.features, again.indices, again.features])
        results[-1].append(sp.ToDense()(doubled))
        if not CPU_WHEEL:
            results[-1].append(sp.SparseGlobalMaxPool()(b))
            results[-1].append(sp.tables.AddTableMisaligned()([a, b]).dense())
    for expected, actual in zip(*results):
        torch.testing.assert_close(actual, expected)


def test_constructors_take_the_same_arguments():
    def arguments(kind):
        return [(p.name, p.default) for p in inspect.signature(kind.__init__).parameters.values()]

    for name, kind in vars(theirs).items():
        if inspect.isclass(kind) and name.startswith(("Sparse", "SubM")) and "4d" not in name:
            assert arguments(getattr(ours, name)) == arguments(kind), name
        elif inspect.isclass(kind) and kind.__module__.startswith("spconv"):
            assert hasattr(ours, name)


def test_tensors_have_the_attributes_that_wrappers_copy():
    expected, actual = (sp.SparseConvTensor(*random_input(3, 2, (4, 4))) for sp in (theirs, ours))
    assert set(vars(expected)) <= set(dir(actual))


def test_initial_weights_have_the_same_spread():
    expected, actual = (sp.SparseInverseConv3d(24, 200, 3, "key") for sp in (theirs, ours))
    for name in ("weight", "bias"):
        spreads = [getattr(layer, name).abs().max().item() for layer in (expected, actual)]
        assert spreads[1] == pytest.approx(spreads[0], rel=0.05)


def voxelized(points, grid, *limits, device="cpu"):
    arguments = (*grid, points.shape[1], *limits, torch.device(device))
    kinds = (pytest.importorskip("spconv.pytorch.utils").PointToVoxel, ours.utils.PointToVoxel)
    return [kind(*arguments).generate_voxel_with_id(points.to(device)) for kind in kinds]


def points_on_voxel_faces():
    steps = torch.randint(-3, 30, (4000, 3)) * torch.tensor([0.05, 0.05, 0.1], dtype=torch.float64)
    return torch.cat([(steps + torch.tensor([0, -4, -3])).float(), torch.rand(4000, 1)], 1)


@pytest.mark.parametrize("limits", [(5000, 5), (300, 2)])
@pytest.mark.parametrize("ndim", [2, 3])
def test_point_to_voxel(ndim, limits):
    grid = (KITTI[0][:ndim], [0, -4, -3][:ndim] + [1.23, 4, -1][:ndim])
    for expected, actual in zip(*voxelized(points_on_voxel_faces(), grid, *limits)):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_point_to_voxel_on_a_scan(device, real_data):
    scan = np.fromfile(real_data("kitti") / "training/velodyne/000000.bin", np.float32)
    points = torch.from_numpy(scan.reshape(-1, 4))
    expected, actual = voxelized(points, KITTI, 80000, 5, device=device)
    assert len(actual[1]) == len(expected[1])
    # On CUDA, spconv's voxel order and its choice of points differ from run to run.
    assert torch.equal(actual[3] >= 0, expected[3] >= 0)
    kept = actual[3] >= 0
    for part in (1, 2):
        assert torch.equal(actual[part][actual[3][kept]], expected[part][expected[3][kept]])


@pytest.mark.parametrize("layer", ["SparseConv3d", "SparseConvTranspose3d"])
def test_pair_tables(layer):
    indices = (torch.rand(2, 5, 6, 7) < 0.2).nonzero().int().contiguous()
    tables = []
    for sp in (theirs, ours):
        conv = getattr(sp, layer)(1, 1, (3, 2, 3), 2, 1, indice_key="k")
        out = conv(sp.SparseConvTensor(torch.ones(len(indices), 1), indices, [5, 6, 7], 2))
        record, sites = out.indice_dict["k"], out.indices.tolist()
        taps = record.indice_pairs.permute(1, 2, 0).tolist()
        pairs = [sorted((i, sites[o]) for i, o in tap if i >= 0) for tap in taps]
        tables.append((pairs, record.indice_pairs.shape, record.indice_pair_num.tolist()))
    assert tables[0] == tables[1]
    for tap, rows in zip(pairs, record.pair_fwd.tolist(), strict=True):
        assert tap == sorted((i, site) for i, site in zip(rows, sites, strict=True) if i >= 0)


def test_the_tensorview_voxeliser():
    from cumm import tensorview
    from spconv.utils import Point2VoxelCPU3d

    points = tensorview.from_numpy(np.random.default_rng(0).uniform(-1, 5, (300, 4)).astype("f4"))
    kinds = (Point2VoxelCPU3d, Point2VoxelCPU)
    voxelisers = [kind([1, 0.5, 2], [0, 0, 0, 4, 4, 4], 4, 40, 3) for kind in kinds]
    assert voxelisers[0].grid_size == voxelisers[1].grid_size
    for expected, found in zip(*(v.point_to_voxel(points) for v in voxelisers), strict=True):
        np.testing.assert_allclose(found.numpy(), expected.numpy(), atol=1e-6, strict=True)

"""`torch.compile` gives eager mode's results, and does not compile again for each size."""

import copy

import pytest
import torch
from helpers import SmallUNet, assert_all_near, output_and_gradients, random_tensor, whole_graphs
from op_cases import FUNCTIONS, METHODS, Sizes, assert_agree, backward, flattened, run
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import torchsparse3d as ts3
import torchsparse3d.nn as spnn
from torchsparse3d import _torch

pytestmark = [pytest.mark.no_sanitizer, pytest.mark.usefixtures("exact_float32")]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    # Past its limit the compiler would fall back to eager mode, and every test would pass.
    settings = ("fail_on_recompile_limit_hit", "fail_on_cache_limit_hit")
    known = [name for name in settings if hasattr(torch._dynamo.config, name)]
    with torch._dynamo.config.patch(dict.fromkeys(known[:1], True)):
        yield
    torch.compiler.reset()


def without_recompiling(enforced=True):
    if not hasattr(torch.compiler, "set_stance"):
        return torch._dynamo.config.patch(error_on_recompile=enforced)
    return torch.compiler.set_stance("fail_on_recompile" if enforced else "default")


def scan(rows, device):
    return random_tensor(rows, 2, device, shape=(12, 12, 12))


def assert_trains_like_eager(model, compiled, eager, x):
    expected = output_and_gradients(eager, ts3.SparseTensor(x.feats, x.coords))
    assert_all_near(output_and_gradients(model, x, compiled), expected, 2e-4)
    assert_all_near(model.buffers(), eager.buffers(), 1e-5)


@pytest.mark.skipif(_torch.FALLBACKS_FORCED, reason="each frame then compiles by itself")
def test_new_voxel_counts_do_not_recompile(device):
    model = SmallUNet().to(device)
    eager, compiled = copy.deepcopy(model), torch.compile(model, backend="aot_eager")
    for rows in (10, 1000):
        assert_trains_like_eager(model, compiled, eager, scan(rows, device))
    with without_recompiling():
        for rows in (300, 77, 2000):
            assert_trains_like_eager(model, compiled, eager, scan(rows, device))


@pytest.mark.skipif(_torch.FALLBACKS_FORCED, reason="no public call makes the compiler skip frames")
def test_a_whole_network_stays_under_the_recompile_limit(device):
    model = ts3.models.MinkUNet(2, 3, 0.125).to(device).eval()
    compiled = torch.compile(model, backend="eager")
    for rows, is_warm in [(10, False), (1000, False), (300, True)]:
        x = scan(rows, device)
        with without_recompiling(is_warm):
            assert_all_near([compiled(x)], [model(x)], 1e-5)


class DownAndUp(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = spnn.Sequential(spnn.Conv3d(2, 4, 3, 2), spnn.BatchNorm(4), spnn.SiLU())
        self.up = spnn.Conv3d(4, 2, 2, 2, transposed=True, bias=True)

    def forward(self, x):
        return self.up(self.down(x)) + x


def check_one_graph(model, device, sizes, **options):
    eager, warmer = copy.deepcopy(model), copy.deepcopy(model)
    compiled = torch.compile(model, fullgraph=True, **options)
    for step, rows in enumerate(sizes):
        x = scan(rows, device)
        x.feats.requires_grad_()
        keeps_the_maps = warmer(x)
        with without_recompiling(step > 1):
            assert_trains_like_eager(model, compiled, eager, x)
        del keeps_the_maps


@whole_graphs
def test_one_graph_once_the_maps_are_built(device):
    check_one_graph(DownAndUp().to(device), device, (100, 300, 1500), backend="aot_eager")


@whole_graphs
def test_one_graph_counts_the_samples_of_a_recorded_level(device):
    x = random_tensor(200, 2, device)
    coarse = spnn.Sequential(spnn.Conv3d(2, 4, 2, stride=2), spnn.ReLU()).to(device)(x)
    pool = spnn.GlobalAvgPool()
    compiled = torch.compile(pool, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(coarse), pool(coarse))


def test_a_graph_is_not_reused_for_voxels_that_only_look_alike(device):
    x, weight = scan(300, device), torch.randn(2, 2, 3, 3, 3, device=device)
    order = torch.randperm(300, device=device)
    others = [x, ts3.SparseTensor(x.feats[order], x.coords[order]), scan(300, device)]

    def add_and_read(x, other):
        return (x + other).feats, spnn.functional.conv3d(x, weight, target=other).feats

    def read(x, other):
        return [spnn.functional.conv3d(x, weight, target=other).feats]

    for function in (add_and_read, read):
        expected = [function(x, other) for other in others]
        compiled = torch.compile(function, backend="eager")
        for other, wanted in zip(others, expected):
            assert_all_near(compiled(x, other), wanted, 0)


def test_other_tracers_are_refused_where_they_would_miss_a_kernel(device):
    x, other = scan(30, device), scan(30, device)
    layer = spnn.Conv3d(2, 2).to(device)
    with pytest.raises(RuntimeError, match="cannot be recorded"):
        make_fx(lambda *parts: layer(ts3.SparseTensor(*parts)).feats)(x.feats, x.coords)
    loss = spnn.ChamferLoss()
    traced = make_fx(lambda a, b: loss(a, b))(x.feats, x.feats + 1)
    assert torch.equal(traced(other.feats, x.feats), loss(other.feats, x.feats))


@pytest.mark.gpu
@whole_graphs
def test_one_graph_with_inductor():
    check_one_graph(SmallUNet().cuda(), "cuda", (100, 1500, 700))


# These make new voxels or need a count on the host, so they run eagerly between two graphs.
BREAK_THE_GRAPH = (
    "attention",
    "serialize",
    "add",
    "devoxelize",
    "pad_points",
    "prune",
    "roi_align3d-sparse",
    "roi_pool3d-sparse",
    "roiaware_pool3d-mean",
    *(["multiply"] if _torch.VERSION < (2, 13) else []),  # it takes `x * tensor` for torch's own
    "unbind",
    "voxel_query",
    "voxelize",
)


@pytest.mark.gpu  # only because tracing them all takes minutes
@pytest.mark.parametrize("case", FUNCTIONS + METHODS, ids=lambda case: case.name)
@whole_graphs
def test_every_op(case, device="cuda"):
    whole = not case.name.startswith(BREAK_THE_GRAPH)
    compiled = torch.compile(lambda given: case.call(given), backend="aot_eager", fullgraph=whole)
    for step, sizes in enumerate([Sizes(23, 5), Sizes(31, 9), Sizes(41, 11)]):
        arguments = case.arguments(sizes, device, torch.float32)
        keeps_the_maps = case.call(arguments)
        with without_recompiling(whole and step == 2):
            outputs = flattened(compiled(arguments))
        assert_agree(outputs + backward(case, arguments, outputs), run(case, arguments), 1e-5)
        del keeps_the_maps


@pytest.mark.gpu
@whole_graphs
def test_the_compilers_cuda_graphs():
    model, x = DownAndUp().cuda().eval(), scan(300, "cuda")
    compiled = torch.compile(model, mode="reduce-overhead", fullgraph=True)
    keeps_the_maps = model(x)
    with torch.no_grad():
        for _ in range(4):  # a warm-up, the recording and replays
            x = x.replace_feats(torch.randn_like(x.feats))
            torch.testing.assert_close(compiled(x).feats, model(x).feats, rtol=1e-3, atol=1e-3)
    del keeps_the_maps


@pytest.mark.skipif(_torch.VERSION >= (2, 7), reason="a newer compiler follows the layers")
def test_an_old_torch_says_which_one_compiles_whole_graphs():
    model = spnn.Sequential(spnn.Conv3d(1, 2))
    x = ts3.SparseTensor(torch.ones(1, 1), torch.zeros(1, 4, dtype=torch.int32))
    with pytest.raises(RuntimeError, match=r"needs torch 2\.8"):
        torch.compile(model, fullgraph=True, backend="eager")(x)

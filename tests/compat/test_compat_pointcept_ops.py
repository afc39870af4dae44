"""What Pointcept imports: pointops, torch_scatter, torch_cluster and flash_attn."""

import itertools

import pytest
import torch
from reference import extensions, point
from torch.testing import assert_close

from torchsparse3d.compat._extensions import flash_attn, pointops, torch_cluster, torch_scatter

SIZES, QUERY_SIZES = [70, 2, 40], [5, 3, 6]


class Scene:
    def __init__(self, device):
        self.xyz = point.lattice(sum(SIZES), 3, side=3).to(device)
        self.queries = point.lattice(sum(QUERY_SIZES), 3, side=3).to(device)
        sizes = torch.tensor([SIZES, QUERY_SIZES], device=device)
        self.offset, self.new_offset = sizes.cumsum(1).int()
        self.batch, self.new_batch = map(torch.repeat_interleave, sizes)
        self.clouds = self.xyz, self.offset, self.queries, self.new_offset
        apart = (self.new_batch[:, None] != self.batch).cpu()
        self.squares = point.pairwise(self.queries, self.xyz).masked_fill(apart, torch.inf)

    def nearest(self, k):
        squares, rows = (part[:, :k] for part in self.squares.sort(dim=1, stable=True))
        missing = squares.isinf()
        found = (
            rows.masked_fill(missing, -1).int(),
            squares.sqrt().masked_fill(missing, 1e5).float(),
        )
        return [part.to(self.xyz.device) for part in found]


@pytest.fixture
def scene(device):
    return Scene(device)


def assert_same_with_gradients(ours, expected, *leaves, **tolerances):
    pulls = torch.randn_like(expected)
    grads = (torch.autograd.grad(out, leaves, pulls) for out in (ours, expected))
    assert_close((ours, next(grads)), (expected, next(grads)), **tolerances)


def test_neighbours_and_groups(scene):
    rows, distances = scene.nearest(4)
    assert_close(pointops.knn_query(4, *scene.clouds), (rows, distances))
    assert not pointops.knn_query(1, scene.xyz, scene.offset)[1].any()
    feats = torch.randn(len(scene.xyz), 5, device=rows.device, requires_grad=True)
    grouped, idx = pointops.knn_query_and_group(feats, *scene.clouds, nsample=4, with_xyz=True)
    expected = torch.cat([scene.xyz[rows] - scene.queries[:, None], feats[rows]], 2)
    assert torch.equal(idx, rows)
    assert_same_with_gradients(grouped, expected * (rows >= 0)[..., None], feats)
    assert pointops.grouping(rows, feats.half(), scene.xyz).dtype == torch.float32

    weights = torch.nn.functional.normalize(1 / (distances[:, :3] + 1e-8), 1)
    expected = (feats[rows[:, :3]] * (weights * (rows[:, :3] >= 0))[..., None]).sum(1)
    mixed = pointops.interpolation(scene.xyz, scene.queries, feats, scene.offset, scene.new_offset)
    assert_same_with_gradients(mixed, expected, feats)
    assert torch.equal(pointops.offset2batch(scene.offset), scene.batch)
    assert torch.equal(pointops.batch2offset(scene.batch), scene.offset)


def test_shells(scene):
    even, distances = pointops.ball_query(6, 0.8, 0.3, *scene.clouds)
    drawn, _ = pointops.random_ball_query(6, 0.8, 0.3, *scene.clouds)
    for squares, ours, far, random in zip(scene.squares, even.tolist(), distances, drawn.tolist()):
        order = squares.argsort(stable=True).tolist()
        rows = [i for i in order if squares[i] == 0 or 0.3**2 <= squares[i] < 0.8**2]
        kept = [rows[len(rows) * i // 6] for i in range(6)] if len(rows) > 6 else rows
        assert ours == (kept + [-1] * 6)[:6]
        assert_close(far[: len(kept)].cpu(), squares[kept].sqrt().float())
        assert len(set(random[: len(kept)]) & set(rows)) == len(kept) == 6 - random.count(-1)
    assert (even[:, -1] >= 0).any() and (even[:, -1] < 0).any() and not torch.equal(even, drawn)


def test_sampling(scene):
    parts = zip(scene.xyz.split(SIZES), QUERY_SIZES, [0, 70, 72])
    expected = [start + i for x, k, start in parts for i in extensions.block_sample(x, k, 1024)]
    chosen = pointops.farthest_point_sampling(scene.xyz, scene.offset, scene.new_offset)
    assert chosen.dtype == torch.int32 and chosen.tolist() == expected


def test_cluster_searches(scene):
    batches = scene.batch, scene.new_batch
    rows = scene.nearest(3)[0].tolist()
    edges = [[query, row] for query, own in enumerate(rows) for row in own if row >= 0]
    assert torch_cluster.knn(scene.xyz, scene.queries, 3, *batches).T.tolist() == edges
    hits = [own.nonzero()[:4, 0].tolist() for own in scene.squares < 0.25]
    edges = [[query, row] for query, own in enumerate(hits) for row in own]
    assert torch_cluster.radius(scene.xyz, scene.queries, 0.5, *batches, 4).T.tolist() == edges

    line = scene.xyz.new_tensor([0, 1, 3, 7])
    assert torch_cluster.knn_graph(line, 1).tolist() == [[1, 0, 1, 2], [0, 1, 2, 3]]
    graph = torch_cluster.radius_graph(line, 2.5, flow="target_to_source")
    assert graph.tolist() == [[0, 1, 1, 2], [1, 0, 2, 1]]
    both = torch_cluster.fps(line.repeat(2), ratio=0.6, random_start=False, ptr=[0, 4, 8])
    assert both.tolist() == [0, 3, 2, 4, 7, 6]
    draws = {tuple(torch_cluster.fps(line.repeat(2), ptr=[0, 4, 8]).tolist()) for _ in range(60)}
    assert {draw[2:] for draw in draws} == {(4, 7), (5, 7), (6, 7), (7, 4)}
    flat = line.new_tensor([[0, 0], [11, 9], [2, 8], [2, 2], [8, 3]]) - 20
    assert torch_cluster.grid_cluster(flat, line.new_tensor([5, 5])).tolist() == [0, 5, 3, 0, 1]


def reduce_by_loop(src, index, size, reduce):
    """Along the first dimension."""
    rules = {
        "sum": lambda rows: rows.sum(0),
        "mean": lambda rows: rows.mean(0),
        "max": lambda rows: rows.max(0).values,
        "min": lambda rows: rows.min(0).values,
    }
    groups = [src[index == i] for i in range(size)]
    return torch.stack([rules[reduce](rows) if len(rows) else rows.sum(0) for rows in groups])


@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "min"])
def test_reductions(device, reduce):
    src = point.lattice(40, 3, 2, side=3).to(device).requires_grad_()
    index = torch.randint(5, (40,), device=device) * 2
    ordered = index.sort().values
    indptr = torch.searchsorted(ordered, torch.arange(1, 8, device=device))
    whole = index[:, None].expand(40, 3)
    for ours, groups, part in [
        (torch_scatter.scatter(src, index, 0, dim_size=11, reduce=reduce), index, slice(11)),
        (torch_scatter.scatter(src, whole, 0, reduce=reduce), index, slice(9)),
        (
            torch_scatter.scatter(src.movedim(0, 2), index, reduce=reduce).movedim(2, 0),
            index,
            slice(9),
        ),
        (torch_scatter.segment_coo(src, ordered, reduce=reduce), ordered, slice(9)),
        (torch_scatter.segment_csr(src, indptr, reduce=reduce), ordered, slice(1, 7)),
    ]:
        assert_same_with_gradients(ours, reduce_by_loop(src, groups, 11, reduce)[part], src)
    assert torch_scatter.scatter(src[:0], index[:0], 0, reduce=reduce).shape == (0, 3, 2)


def test_extremes_outputs_integers_and_softmax(device):
    src, index = torch.tensor([[-3, -1, -1, 4], [0, 0, 0, 2]], device=device)
    assert [t.tolist() for t in torch_scatter.scatter_max(src, index)] == [[-1, 0, 4], [1, 4, 3]]
    assert torch_scatter.scatter_mean(src, index).tolist() == [-2, 0, 4]
    out = src.new_tensor([0, 7, 4])
    assert torch_scatter.scatter_min(src, index, out=out)[1].tolist() == [0, 4, 4]
    assert torch_scatter.scatter_add(src, index, out=out) is out and out.tolist() == [-8, 7, 8]
    assert torch_scatter.gather_csr(out, src.new_tensor([0, 2, 2, 3])).tolist() == [-8, -8, 8]
    assert torch_scatter.gather_coo(out, index).tolist() == [-8, -8, -8, 8]
    many = torch.ones(3000, device=device, dtype=torch.bfloat16)
    assert torch_scatter.scatter_mean(many, many.long()).tolist() == [0, 1]
    scores = (100 + torch.randn(4, 2, device=device)).requires_grad_()
    expected = torch.cat([scores[:3].softmax(0), scores[3:].softmax(0)])
    assert_same_with_gradients(torch_scatter.scatter_softmax(scores, index, 0), expected, scores)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("query_sizes", "key_sizes"), [([4, 4], [6, 6]), ([5, 0, 3, 2], [3, 4, 7, 0])]
)
def test_attention_within_runs(device, causal, query_sizes, key_sizes):
    q = torch.randn(sum(query_sizes), 4, 8, device=device, requires_grad=True)
    kv = torch.randn(sum(key_sizes), 2, 2, 8, device=device, requires_grad=True)
    starts = [q.new_tensor([0, *itertools.accumulate(s)]).int() for s in (query_sizes, key_sizes)]
    ours = flash_attn.flash_attn_varlen_kvpacked_func(
        q, kv, *starts, max(query_sizes), max(key_sizes), causal=causal
    )
    runs = zip(q.split(query_sizes), kv.split(key_sizes))
    expected = [extensions.attention(q, *kv.unbind(1), causal, 8**-0.5) for q, kv in runs]
    assert_same_with_gradients(ours, torch.cat(expected), q, kv, atol=1e-4, rtol=1e-4)


def test_attention_as_point_transformer_calls_it(device):
    qkv = torch.randn(11, 3, 2, 16, device=device).bfloat16()
    starts = torch.tensor([0, 4, 8, 11], device=device, dtype=torch.int32)
    with torch.autocast(device, torch.float16):
        ours = flash_attn.flash_attn_varlen_qkvpacked_func(
            qkv, starts, max_seqlen=4, dropout_p=0, softmax_scale=0.3
        )
    expected = [extensions.attention(*run.unbind(1), False, 0.3) for run in qkv.float().split(4)]
    assert_close(ours, torch.cat(expected).bfloat16(), atol=0.02, rtol=0.02)
    with pytest.raises(NotImplementedError, match="window_size"):
        flash_attn.flash_attn_qkvpacked_func(qkv[None], window_size=(2, 2))

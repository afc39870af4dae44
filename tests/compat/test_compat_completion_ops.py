"""The extensions of completion code: pointnet2_ops, chamfer, emd and knn_cuda."""

import pytest
import torch
from reference import extensions, point
from reference.emd import approxmatch_plan
from scipy.optimize import linear_sum_assignment
from torch.testing import assert_close

from torchsparse3d import compat


@pytest.fixture(autouse=True)
def installed(no_stand_ins):
    compat.install("pointnet2", "chamfer", "emd", "knn_cuda")


def gradients(value, *leaves):
    return torch.autograd.grad(value.sin().sum(), leaves)


@pytest.mark.parametrize(("size", "k"), [(1, 3), (20, 30), (300, 140), (1300, 40)])
def test_sampling_has_the_kernels_ties_repeats_and_blind_spot(device, size, k):
    from pointnet2_ops.pointnet2_utils import furthest_point_sample

    clouds = point.lattice(4, size, 3, side=2)
    clouds[0, 0], clouds[1, size // 2 :], clouds[2] = 2**-6, 0, 0
    chosen = furthest_point_sample(clouds.to(device), k)
    expected = [extensions.block_sample(c, k, 512, c.square().sum(1) > 1e-3) for c in clouds]
    assert chosen.dtype == torch.int32 and chosen.tolist() == expected


def test_grouping_and_interpolation(device):
    from pointnet2._ext import group_points_grad, three_interpolate_grad
    from pointnet2_ops import pointnet2_utils as ops

    xyz, centres = point.lattice(2, 50, 3, side=4).to(device), point.lattice(2, 9, 3, side=6)
    centres, feats = centres.to(device), torch.randn(2, 5, 50, device=device, requires_grad=True)
    idx = ops.ball_query(0.75, 4, xyz, centres)
    balls = [[extensions.ball(q, x, 0.75, 4, [0] * 4) for q in c] for c, x in zip(centres, xyz)]
    assert idx.dtype == torch.int32 and idx.tolist() == balls
    grouped = torch.stack([f[:, rows.long()] for f, rows in zip(feats, idx)])
    ours = ops.grouping_operation(feats, idx)
    assert torch.equal(ours, grouped) and ours.is_contiguous()
    assert torch.equal(ops.gather_operation(feats, idx[..., 1]), grouped[..., 1])
    expected = gradients(grouped, feats)[0]
    assert_close(gradients(ours, feats)[0], expected)
    assert_close(group_points_grad(grouped.detach().cos(), idx, 50), expected)

    distances, idx = ops.three_nn(centres, xyz)
    squares, rows = map(torch.stack, zip(*(point.knn(c, x, 3) for c, x in zip(centres, xyz))))
    assert_close((distances.cpu(), idx.cpu()), (squares.sqrt().float(), rows.int()))
    weight = torch.rand(2, 9, 3, device=device)
    mixed = torch.stack([(f[:, r.long()] * w).sum(2) for f, r, w in zip(feats, idx, weight)])
    ours, expected = ops.three_interpolate(feats, idx, weight), gradients(mixed, feats)[0]
    assert ours.is_contiguous()
    assert_close((ours, gradients(ours, feats)[0]), (mixed, expected))
    assert_close(three_interpolate_grad(mixed.detach().cos(), idx, weight, 50), expected)
    distances, idx = ops.three_nn(centres, xyz[:, :2])
    assert distances[..., 2].isinf().all() and not idx[..., 2].any()


def test_a_repositorys_own_function_may_change_a_group_in_place(device):
    from pointnet2_ops import _ext

    class Group(torch.autograd.Function):
        forward = staticmethod(lambda ctx, feats: _ext.group_points(feats, idx))
        backward = staticmethod(lambda ctx, grad: _ext.group_points_grad(grad, idx, 3))

    idx = torch.tensor([[[0, 2], [2, 2]]], device=device, dtype=torch.int32)
    feats = torch.ones(1, 1, 3, device=device, requires_grad=True)
    Group.apply(feats).mul_(2).sum().backward()
    assert feats.grad.tolist() == [[[2, 0, 6]]]


def test_set_abstraction_and_propagation(device, exact_float32):
    from pointnet2_ops import pointnet2_modules as layers

    xyz, feats = torch.rand(1, 40, 3, device=device) + 1, torch.randn(1, 2, 40, device=device)
    down = layers.PointnetSAModule([2, 6], 5, 0.4, 3).to(device).eval()
    assert {"mlps.0.0.weight", "mlps.0.1.running_var"} <= set(down.state_dict())
    centres, pooled = down(xyz, feats)
    assert torch.equal(centres[0], xyz[0, extensions.block_sample(xyz[0], 5, 512)])
    for centre, ours in zip(centres[0], pooled[0].T):
        rows = extensions.ball(centre, xyz[0], 0.4, 3, None)
        group = torch.cat([(xyz[0, rows] - centre).T, feats[0][:, rows]])
        assert_close(ours, down.mlps[0](group[None, :, None]).amax(3).flatten())

    whole = layers.PointnetSAModule(mlp=[6, 4], bn=False).to(device)
    nothing, summary = whole(centres, pooled)
    expected = whole.mlps[0](torch.cat([centres.mT, pooled], 1)[..., None]).amax(2)
    assert nothing is None
    assert_close(summary, expected)

    up = layers.PointnetFPModule([8, 3], bn=False).to(device)
    squares, rows = point.knn(xyz[0], centres[0], 3)
    weights = torch.nn.functional.normalize(1 / (squares.sqrt() + 1e-8), 1).to(pooled)
    joined = torch.cat([(pooled[:, :, rows] * weights).sum(3), feats], 1)
    assert_close(up(xyz, centres, feats, pooled), up.mlp(joined[..., None])[..., 0])


def test_chamfer_returns_or_fills(device):
    import chamfer
    import chamfer_3D

    x, y = (point.lattice(2, n, 3).to(device).requires_grad_() for n in (70, 45))
    squares = (x[:, :, None] - y[:, None]).square().sum(3)
    (dist1, idx1), (dist2, idx2) = squares.min(2), squares.min(1)
    expected = [dist1, dist2, idx1.int(), idx2.int()]
    filled = [torch.zeros_like(part) for part in expected]
    assert chamfer_3D.forward(x, y, *filled) == 1
    assert_close([chamfer.forward(x, y), filled], [expected, expected])
    pulls = [torch.randn_like(dist1), torch.randn_like(dist2)]
    grads = torch.autograd.grad([dist1, dist2], [x, y], pulls)
    added = [torch.zeros_like(x), torch.zeros_like(y)]
    chamfer_3D.backward(x, y, *added, *pulls, *filled[2:])
    assert_close([chamfer.backward(x, y, *filled[2:], *pulls), added], [grads, grads])


def test_the_auction_is_one_to_one_and_nearly_optimal(device):
    import emd

    x, y = torch.rand(2, 2, 200, 3, device=device)
    x[1, 0] = torch.nan
    dist, partners = x.new_zeros(2, 200), x.new_full((2, 200), -1, dtype=torch.int32)
    emd.forward(x, y, dist, partners, *[x.new_zeros(1)] * 10, 0.002, 50)
    assert sorted(partners[0].tolist()) == list(range(200)) and dist[1].isnan().all()
    lengths = point.pairwise(x[0], y[0]).sqrt().numpy()
    best = lengths[linear_sum_assignment(lengths)].sum()
    assert best * 0.9999 <= dist[0].sqrt().sum() <= best * 1.0021
    first, pulls, grad = x[0].clone().requires_grad_(), torch.randn_like(dist), torch.zeros_like(x)
    squares = (first - y[0, partners[0].long()]).square().sum(1)
    emd.backward(x, y, grad, pulls, partners)
    assert_close((dist[0], grad[0]), (squares, *torch.autograd.grad(squares, first, pulls[0])))


@pytest.mark.parametrize(("n", "m"), [(40, 40), (20, 60), (50, 25)])
def test_the_soft_matching(device, n, m):
    import emd_cuda

    x, y = (torch.rand(2, k, 3, device=device).double().requires_grad_() for k in (n, m))
    plan = torch.stack([approxmatch_plan(a, b) for a, b in zip(x, y)]).to(device) * max(n, m)
    match = emd_cuda.approxmatch_forward(x, y)
    assert_close(match, plan.mT)
    cost, pulls = (plan * torch.cdist(x, y).square()).sum((1, 2)), x.new_tensor([0.5, -2])
    assert_close(emd_cuda.matchcost_forward(x, y, match), cost)
    expected = torch.autograd.grad(cost, (x, y), pulls)
    assert_close(emd_cuda.matchcost_backward(pulls, x, y, match), expected)


def test_the_soft_matching_rounds_the_ratio_of_sizes_down():
    import emd_cuda

    match = emd_cuda.approxmatch_forward(torch.rand(1, 10, 3), torch.rand(1, 25, 3))
    assert_close(match.sum(1), torch.full((1, 10), 2.0), atol=1e-3, rtol=0)


def test_knn_cuda(device):
    from knn_cuda import KNN

    ref, query = point.lattice(2, 60, 5).to(device), point.lattice(2, 11, 5).to(device)
    squares, rows = map(torch.stack, zip(*(point.knn(q, r, 4) for q, r in zip(query, ref))))
    expected = squares.sqrt().float().to(device), rows.to(device)
    assert_close(KNN(4, transpose_mode=True)(ref, query), expected)
    assert_close(KNN(k=4)(ref.mT, query.mT), [part.mT for part in expected])
    with pytest.raises(ValueError, match="check transpose_mode"):
        KNN(8)(ref, ref)

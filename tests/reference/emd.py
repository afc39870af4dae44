"""The earth mover's distance by SciPy, and approxmatch straight from its definition."""

import numpy as np
import pytest
import torch

import torchsparse3d as ts3

optimize = pytest.importorskip("scipy.optimize")
sparse = pytest.importorskip("scipy.sparse")
spatial = pytest.importorskip("scipy.spatial")


PLACEMENTS = [(0.001, 0), (1, 0), (1000, 0), (1, 1000)]  # scale and offset


def real_shapes(real_data):
    """Two complete Redwood shapes, shuffled."""
    paths = sorted(real_data("shapes/redwood/complete").glob("*.ply"))[:2]
    shapes = [ts3.data.read_points(path).xyz.float() for path in paths]
    return [shape[torch.randperm(len(shape))] for shape in shapes]


def as_array(points):
    return points.detach().cpu().double().numpy()


def optimum(x, y):
    costs = spatial.distance.cdist(as_array(x), as_array(y))
    n, m = costs.shape
    common = np.lcm(n, m)
    if common <= max(n, m, 600):
        costs = costs.repeat(common // n, 0).repeat(common // m, 1)
        return costs[optimize.linear_sum_assignment(costs)].mean()
    sums = sparse.vstack(
        [sparse.kron(sparse.eye(n), np.ones((1, m))), sparse.kron(np.ones((1, n)), sparse.eye(m))]
    )
    masses = np.r_[np.full(n, m), np.full(m, n)]
    scale = costs.mean()  # the solver's tolerances are absolute
    return optimize.linprog(costs.ravel() / scale, A_eq=sums, b_eq=masses).fun * scale / (n * m)


def approxmatch_plan(x, y):
    squares = spatial.distance.cdist(as_array(x), as_array(y), "sqeuclidean")
    n, m = squares.shape
    left, right = np.full(n, max(n, m) / n), np.full(m, max(n, m) / m)
    plan = np.zeros((n, m))
    for level in [-(4.0**power) for power in range(7, -2, -1)] + [0]:
        kernel = np.exp(level * squares)
        a = left / (kernel @ right + 1e-9)
        s = right * (kernel.T @ a)
        b = right * np.minimum(right / (s + 1e-9), 1)
        moved = a[:, None] * kernel * b
        plan += moved
        left, right = np.maximum(left - moved.sum(1), 0), np.maximum(right - s, 0)
    return torch.from_numpy(plan / max(n, m))


def dense_plan(result, n, m):
    """The `[n, m]` masses of one pair's EarthMoverMatching."""
    i, j, mass = result.x_index.cpu(), result.y_index.cpu(), result.mass.cpu().double()
    used = i >= 0
    assert (j[~used] == -1).all() and (mass[~used] == 0).all() and (mass[used] > 0).all()
    plan = torch.zeros(n, m, dtype=torch.float64)
    return plan.index_put((i[used], j[used]), mass[used], accumulate=True)


def cost_and_gradients(plan, x, y):
    x, y = (torch.from_numpy(as_array(points)).requires_grad_() for points in (x, y))
    cost = (plan * (x[:, None] - y).norm(dim=2)).sum()
    return cost, *torch.autograd.grad(cost, (x, y))

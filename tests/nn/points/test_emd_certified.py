"""The certified earth mover's distance against exact solvers."""

import pytest
import torch
from helpers import assert_near, short_name
from reference.emd import PLACEMENTS, cost_and_gradients, dense_plan, optimum, real_shapes

import torchsparse3d.nn.functional as F
from torchsparse3d.backend.transport import MAX_CERTIFIED_POINTS
from torchsparse3d.nn.functional.transport import earth_mover

pytestmark = pytest.mark.filterwarnings("error:earth_mover_distance")


def sphere(n, dims=3):
    return torch.nn.functional.normalize(torch.randn(n, dims), dim=1) / 2


def assert_certified(x, y, device, tol=0.01):
    """The plan is feasible, has the stated cost and gradients, and the bounds hold."""
    x, y = (points.detach().to(device).requires_grad_() for points in (x, y))
    result = F.earth_mover_distance(x, y, tol=tol, return_matching=True)
    n, m = len(x), len(y)
    plan = dense_plan(result, n, m)
    assert_near(plan.sum(1), torch.full((n,), 1 / n), 1e-6, "x's masses")
    assert_near(plan.sum(0), torch.full((m,), 1 / m), 1e-6, "y's masses")
    if n == m:
        assert torch.equal(result.x_index.cpu(), torch.arange(n))
        assert torch.equal(result.y_index.cpu().sort().values, torch.arange(n))
    cost, *expected = cost_and_gradients(plan, x, y)
    assert_near(result.distance, cost, 1e-6, "the distance")
    for actual, wanted in zip(torch.autograd.grad(result.distance, (x, y)), expected):
        assert (actual.cpu() - wanted).abs().max() <= 1e-6 / len(wanted)

    best, distance, lower = optimum(x, y), result.distance.item(), result.lower_bound.item()
    extent = torch.cat([x, y]).detach().double().aminmax(dim=0)
    rounding = 16 * torch.finfo(x.dtype).eps * (extent.max - extent.min).norm().item()
    assert lower <= best * (1 + 1e-12)
    assert distance <= max((1 + tol) * lower * (1 + 1e-6), lower + rounding + 1e-10 * best)


def on_line(*positions):
    return torch.tensor([[position, 0.0, 0.0] for position in positions])


@pytest.mark.parametrize("copies", [1, 10])
def test_it_beats_greedy_matching(any_device, copies):
    x = on_line(0, 3).repeat(copies, 1).to(any_device).requires_grad_()
    y = on_line(2, 5).repeat(copies, 1).to(any_device).requires_grad_()
    distance = F.earth_mover_distance(x, y)
    distance.backward()
    assert distance.item() == 2
    assert_near(x.grad, on_line(-0.5, -0.5).repeat(copies, 1) / copies, 1e-7)
    assert_near(y.grad, on_line(0.5, 0.5).repeat(copies, 1) / copies, 1e-7)


def test_it_minimises_distances_and_not_their_squares(device):
    y = torch.tensor([[0.0, 0, 0], [-1, 3, 0]], device=device)
    assert F.earth_mover_distance(on_line(0, 4).to(device), y).item() == pytest.approx(2.915476)


def test_unequal_clouds_split_their_mass(any_device):
    x, y = on_line(0, 1).to(any_device), on_line(0, 0.5, 1).to(any_device)
    result = F.earth_mover_distance(x, y, return_matching=True)
    assert result.distance.item() == pytest.approx(1 / 6)
    assert result.x_index.tolist() == [0, 0, 1, 1] and result.y_index.tolist() == [0, 1, 1, 2]
    assert result.mass.tolist() == pytest.approx([1 / 3, 1 / 6, 1 / 6, 1 / 3])


@pytest.mark.parametrize("copies", [1, 3])
def test_a_shuffled_copy_is_at_zero_with_no_gradient(device, copies):
    x = sphere(200).repeat(copies, 1).to(device).requires_grad_()
    distance = F.earth_mover_distance(x, x.detach()[torch.randperm(len(x))])
    distance.backward()
    assert distance == 0 and not x.grad.any()


@pytest.mark.parametrize(
    "n, m",
    [(1, 1), (2, 2), (20, 20), (33, 33), (64, 64), (1025, 1025), (1, 40), (40, 1), (50, 200)]
    + [(200, 50), (3, 2), (7, 100), (61, 60), (120, 200), (97, 131), (301, 3), (33, 2)],
)
def test_sizes(kernel_device, n, m):
    assert_certified(sphere(n), torch.rand(m, 3) - 0.5, kernel_device)


def lattice(n):
    return torch.randint(0, 4, (n, 3)).float()


def zero_padded(n):
    return torch.cat([sphere(n // 2), torch.zeros(n - n // 2, 3)])


def with_outlier(n):
    return torch.cat([sphere(n - 1), torch.full((1, 3), 1e4)])


PAIRS = {
    "resampled": lambda n, m: (sphere(n), sphere(m)),
    "blob": lambda n, m: (0.01 * torch.randn(n, 3), sphere(m)),
    "blob as target": lambda n, m: (sphere(n), 0.01 * torch.randn(m, 3)),
    "one place": lambda n, m: (torch.zeros(n, 3), sphere(m)),
    "two places": lambda n, m: (torch.zeros(n, 3), torch.ones(m, 3)),
    "apart": lambda n, m: (sphere(n), sphere(m) + 100),
    "far from the origin": lambda n, m: (sphere(n) + 1e5, sphere(m) + 1e5),
    "lattice": lambda n, m: (lattice(n), lattice(m)),
    "zero padding": lambda n, m: (zero_padded(n), sphere(m)),
    "both padded": lambda n, m: (zero_padded(n), zero_padded(m)),
    "outliers": lambda n, m: (with_outlier(n), with_outlier(m)),
    "line": lambda n, m: (torch.rand(n, 1), torch.rand(m, 1) + 0.2),
    "plane": lambda n, m: (sphere(n, 2), torch.randn(m, 2)),
    "eleven axes": lambda n, m: (sphere(n, 11), sphere(m, 11)),
}


@pytest.mark.parametrize("n, m", [(300, 300), (60, 240), (150, 100), (99, 100)])
@pytest.mark.parametrize("kind", PAIRS)
def test_kinds_of_pair(device, kind, n, m):
    assert_certified(*PAIRS[kind](n, m), device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=short_name)
@pytest.mark.parametrize("m", [120, 80])
@pytest.mark.parametrize("tol", [0, 1e-4, 0.2])
@pytest.mark.parametrize("kind", ["resampled", "lattice", "line", "eleven axes"])
def test_tolerances(device, kind, tol, m, dtype):
    x, y = PAIRS[kind](120, m)
    assert_certified(x.to(dtype), y.to(dtype), device, tol)


@pytest.mark.parametrize("m", [150, 100])
@pytest.mark.parametrize("scale", [1e-30, 1e-3, 1e3, 1e30])
def test_scales(device, scale, m):
    assert_certified(sphere(150) * scale, sphere(m) * scale, device)


@pytest.mark.parametrize("noise", [1e-2, 1e-5, 1e-7])
def test_noisy_copies_with_duplicates(device, noise):
    x = sphere(100).repeat(3, 1)
    assert_certified(x, (x + noise * torch.randn_like(x))[torch.randperm(300)], device)


@pytest.mark.parametrize("m", [300, 200])
def test_float64_resolves_millimetres_in_map_coordinates(device, m):
    origin = torch.tensor([5e5, 4e6, 100], dtype=torch.float64)
    assert_certified(origin + sphere(300) / 1000, origin + sphere(m) / 1000, device)


@pytest.mark.parametrize("scale, offset", PLACEMENTS)
def test_real_shapes(device, real_data, scale, offset):
    first, second = (shape * scale + offset for shape in real_shapes(real_data))
    assert_certified(first[:700], first[700:1400], device)
    assert_certified(first[:500], second[:500], device)
    assert_certified(first[:300], second[:200], device)
    assert_certified(first[:100].repeat(4, 1), first[50:250].repeat(2, 1), device)


@pytest.mark.no_sanitizer
def test_real_shapes_at_the_usual_size(device, real_data):
    shape, _ = real_shapes(real_data)
    x, y = shape[:2100].to(device), shape[2100:4200].to(device)
    assert_certified(x, y, device)
    first, second = (F.earth_mover_distance(x, y, return_matching=True) for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.no_sanitizer
def test_the_largest_clouds_come_near_a_planted_optimum(device):
    x = torch.cartesian_prod(torch.arange(64.0), torch.arange(32.0), torch.arange(32.0))
    assert len(x) == MAX_CERTIFIED_POINTS
    y = (x + sphere(len(x)) / 2)[torch.randperm(len(x))]  # each stays nearest to where it was
    result = F.earth_mover_distance(x.to(device), y.to(device), return_matching=True)
    matching = result.y_index.cpu()
    assert torch.equal(matching.sort().values, torch.arange(len(x)))
    assert_near(result.distance, (x - y[matching]).double().norm(dim=1).mean(), 1e-6)
    assert result.lower_bound <= 0.25 + 1e-6 and result.distance <= 1.01 * result.lower_bound


def test_unequal_sizes_against_pot(device):
    ot = pytest.importorskip("ot")
    x, y = sphere(1000).double(), sphere(777).double()
    best = ot.emd2([], [], torch.cdist(x, y).numpy(), numItermax=10**7)
    result = F.earth_mover_distance(x.to(device), y.to(device), return_matching=True)
    assert result.lower_bound <= best * (1 + 1e-9)
    assert best * (1 - 1e-9) <= result.distance <= 1.01 * result.lower_bound


@pytest.mark.parametrize("noise", [0, 1e-2])
def test_a_copy_that_lacks_a_point(device, noise):
    x = sphere(120)
    assert_certified(x, (x + noise * torch.randn_like(x))[1:], device)


@pytest.mark.no_sanitizer
@pytest.mark.parametrize("m", [2047, 1537, 682, 31])
@pytest.mark.parametrize("kind", ["resampled", "blob", "lattice"])
def test_unequal_sizes_give_a_whole_plan_that_repeats(device, kind, m):
    x, y = (cloud.to(device) for cloud in PAIRS[kind](2048, m))
    result = F.earth_mover_distance(x, y, return_matching=True)
    plan = dense_plan(result, 2048, m)
    assert_near(plan.sum(1), torch.full((2048,), 1 / 2048), 1e-6)
    assert_near(plan.sum(0), torch.full((m,), 1 / m), 1e-6)
    assert_near(result.distance, cost_and_gradients(plan, x, y)[0], 1e-6)
    assert result.lower_bound <= result.distance <= 1.01 * result.lower_bound
    assert all(map(torch.equal, result, F.earth_mover_distance(x, y, return_matching=True)))


@pytest.mark.gpu
@pytest.mark.parametrize("n, m", [(12000, 12000), (3000, 2501), (8192, 512), (9000, 8999)])
def test_large_clouds_agree_with_the_cpu(n, m):
    x, y = sphere(n), sphere(m) * torch.tensor([1, 0.7, 0.4])
    on_cpu = F.earth_mover_distance(x, y, return_matching=True)
    on_gpu = F.earth_mover_distance(x.cuda(), y.cuda(), return_matching=True)
    assert on_cpu.lower_bound <= on_gpu.distance.cpu() <= 1.01 * on_gpu.lower_bound.cpu()
    assert on_gpu.lower_bound.cpu() <= on_cpu.distance
    assert_near(on_gpu.y_index.clamp(0).bincount(on_gpu.mass), torch.full((m,), 1 / m), 1e-5)


@pytest.mark.parametrize("m", [200, 150])
@pytest.mark.parametrize("effort", [0, 2])
def test_out_of_effort_it_warns_and_returns_a_real_plan(device, monkeypatch, effort, m):
    monkeypatch.setattr(earth_mover, "_EFFORT", effort)
    x, y = sphere(200).to(device), sphere(m).to(device)
    with pytest.warns(RuntimeWarning, match="could not prove tol=0.01 for 1 of 1 pairs"):
        result = F.earth_mover_distance(x, y, return_matching=True)
    plan = dense_plan(result, 200, m)
    assert_near(plan.sum(0), torch.full((m,), 1 / m), 1e-6)
    assert_near(result.distance, cost_and_gradients(plan, x, y)[0], 1e-6)
    assert result.lower_bound <= optimum(x, y) <= result.distance


def test_a_batch_with_lengths_gives_each_pairs_own_plan(device):
    x, y = torch.rand(4, 30, 3, device=device), torch.rand(4, 30, 3, device=device)
    x_lengths, y_lengths = torch.tensor([30, 12, 17, 0]), torch.tensor([30, 24, 5, 9])
    lengths = {"x_lengths": x_lengths.to(device), "y_lengths": y_lengths.to(device)}
    batch = F.earth_mover_distance(x, y, reduction="none", return_matching=True, **lengths)
    assert batch.x_index.shape == (4, 59) and batch.x_index.dtype == torch.int64
    for pair, (n, m) in enumerate(zip(x_lengths.tolist(), y_lengths.tolist())):
        alone = F.earth_mover_distance(x[pair, :n], y[pair, :m], return_matching=True)
        together = F.EarthMoverMatching(*(part[pair] for part in batch))
        assert together.distance == alone.distance and together.lower_bound == alone.lower_bound
        assert torch.equal(dense_plan(together, n, m), dense_plan(alone, n, m))

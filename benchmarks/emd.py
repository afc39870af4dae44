"""The earth mover's distance, on four kinds of pair made from the Redwood shapes."""

import importlib
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import torchsparse3d as ts3
import torchsparse3d.nn.functional as F

from .timing import Step, peak_mib, relative_error, require_agreement, wall_ms

KINDS = ("resampled", "noisy copy", "another shape", "blob")
Pairs = list[tuple[Tensor, Tensor]]


def unit_shapes(data: Path) -> list[Tensor]:
    """Centred, with a longest side of 1."""
    paths = sorted((data / "shapes/redwood/complete").glob("*.ply"))
    if len(paths) < 2:
        raise SystemExit(f"the emd suite needs PLY files in {data / 'shapes/redwood/complete'}")
    shapes = []
    for path in paths:
        points = ts3.data.read_points(path).xyz.float()
        low, high = points.aminmax(dim=0)
        shapes.append((points - (low + high) / 2) / (high - low).max())
    return shapes


def make_pairs(shapes: list[Tensor], kind: str, pairs: int, points: int, device: str) -> Pairs:
    """Three batches of (prediction, truth), to use in rotation."""
    generator = torch.Generator().manual_seed(0)

    def shuffled(cloud: Tensor) -> Tensor:
        return cloud[torch.randperm(len(cloud), generator=generator)]

    def pair(number: int) -> Tensor:
        shape = shuffled(shapes[number % len(shapes)])
        truth, noise = shape[:points], torch.randn(points, 3, generator=generator)
        predictions = {
            "resampled": shape[-points:],
            "noisy copy": shuffled(truth + 0.01 * noise),
            "another shape": shuffled(shapes[(number + 1) % len(shapes)])[:points],
            "blob": 0.02 * noise,
        }
        return torch.stack([predictions[kind], truth])

    batches = torch.stack([pair(number) for number in range(3 * pairs)]).to(device).split(pairs)
    return [(batch[:, 0].contiguous(), batch[:, 1].contiguous()) for batch in batches]


def training_step(batches: Pairs, method: str) -> Step:
    def step(iteration: int) -> Any:
        x, y = (cloud.detach().requires_grad_() for cloud in batches[iteration % 3])
        return torch.autograd.grad(F.earth_mover_distance(x, y, method=method), (x, y))

    return step


def unequal_sizes(batches: Pairs) -> dict[str, Pairs]:
    """The same pairs with the truth cut to sizes that do not divide the prediction's."""
    n = batches[0][0].shape[1]
    sizes = {"N - 1": n - 1, "3N/4 + 1": 3 * n // 4 + 1, "N/3": n // 3}
    return {name: [(x, y[:, :m].contiguous()) for x, y in batches] for name, m in sizes.items()}


def peer_step(batches: Pairs, learning3d: Any) -> Step:
    def step(iteration: int) -> Tensor:
        x, y = batches[iteration % 3]
        cost, match = learning3d.emd_forward(x, y)
        learning3d.emd_backward(x, y, match)
        return cost / x.shape[1]

    return step


def run_gpu(data: Path, peer: bool, iterations: int) -> list[dict[str, Any]]:
    """Forward + backward. The peer is learning3d's extension: see docs/emd.md."""
    learning3d = importlib.import_module("_emd_ext._emd") if peer else None
    shapes, rows = unit_shapes(data), []
    for pairs, points in ((32, 2048), (8, 8192)):
        for kind in KINDS:
            batches = make_pairs(shapes, kind, pairs, points, "cuda")
            row: dict[str, Any] = {"size": f"{pairs} x {points}", "pair": kind}
            for method in ("certified", "approxmatch"):
                step = training_step(batches, method)
                row[f"{method} ms"] = wall_ms(step, "cuda", min(iterations, 9), warmup=1)
                row[f"{method} MiB"] = peak_mib(step)
            for name, unequal in unequal_sizes(batches).items():
                step = training_step(unequal, "certified")
                row[f"{name} ms"] = wall_ms(step, "cuda", min(iterations, 3), warmup=0)
            proved = F.earth_mover_distance(*batches[0], reduction="none", return_matching=True)
            gap = float((proved.distance / proved.lower_bound).max()) - 1
            require_agreement(f"{kind}: cost and bound", gap, 0.010001)
            soft = F.earth_mover_distance(*batches[0], method="approxmatch", reduction="none")
            row["approxmatch excess %"] = 100 * float((soft / proved.distance).mean() - 1)
            shrunk = (cloud / 10 for cloud in batches[0])
            small = F.earth_mover_distance(*shrunk, method="approxmatch", reduction="none")
            row["at a tenth %"] = 100 * float((10 * small / proved.distance).mean() - 1)
            if learning3d:
                step = peer_step(batches, learning3d)
                require_agreement(f"{kind}: approxmatch", relative_error(step(0), soft), 1e-3)
                row["learning3d ms"] = wall_ms(step, "cuda", min(iterations, 3), warmup=0)
                for method in ("certified", "approxmatch"):
                    row[f"{method} speed-up"] = row["learning3d ms"] / row[f"{method} ms"]
            rows.append(row)
    return rows


def exact_solvers() -> dict[str, Callable[[Tensor, Tensor], float]]:
    import ot
    from scipy.optimize import linear_sum_assignment
    from scipy.spatial.distance import cdist

    def by_scipy(x: Tensor, y: Tensor) -> float:
        costs = cdist(x, y)
        return costs[linear_sum_assignment(costs)].mean()

    return {"SciPy": by_scipy, "POT": lambda x, y: ot.emd2([], [], cdist(x, y), numItermax=10**8)}


def mean_ms(solve: Callable[[Tensor, Tensor], Any], batches: Pairs) -> tuple[float, Tensor]:
    """The time for one pair, and the distances."""
    distances: list[float] = []

    def step(_: int) -> None:
        distances[:] = [float(solve(x[0], y[0])) for x, y in batches]

    return wall_ms(step, "cpu", 1, warmup=0) / len(batches), torch.tensor(distances)


def run_cpu(data: Path, peer: bool, iterations: int) -> list[dict[str, Any]]:
    """One pair, as the mean over `iterations` (at most 3) different pairs. The peers, which would
    take many minutes on the larger clouds, get only the smaller."""
    shapes, rows = unit_shapes(data), []
    for points, kind in itertools.product((2048, 8192), KINDS):
        solvers = exact_solvers() if peer and points == 2048 else {}
        batches = make_pairs(shapes, kind, 1, points, "cpu")[:iterations]
        F.earth_mover_distance(*batches[0])
        row: dict[str, Any] = {"size": points, "pair": kind}
        row["certified ms"], ours = mean_ms(F.earth_mover_distance, batches)
        for name, unequal in unequal_sizes(batches).items():
            row[f"{name} ms"], _ = mean_ms(F.earth_mover_distance, unequal)
        row["approxmatch ms"], _ = mean_ms(
            lambda x, y: F.earth_mover_distance(x, y, method="approxmatch"), batches
        )
        for name, solve in solvers.items():
            row[f"{name} ms"], optimum = mean_ms(solve, batches)
            excess = float((ours / optimum - 1).abs().max())
            require_agreement(f"{kind}: {name}", excess, 0.01)
        if solvers:
            row["speed-up"] = min(row[f"{name} ms"] for name in solvers) / row["certified ms"]
            row["excess %"] = 100 * excess
        rows.append(row)
    return rows

"""Objects of no family, put together at random from what made things share: an upright axis,
mirror or radial symmetry, and parts that rest on or stick out of one another.

A network that has seen only a few families takes every object for one of them.
"""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from ._families import FAMILIES, Parts
from ._solids import lathe, mirrored, ring, solid, turned
from ._surface import bounding_sphere, sample_surface

_UP = np.array([0.0, 1, 0])


def _between(random: Generator, low: float, high: float, count: int | None = None) -> np.ndarray:
    """Sizes, whose ratios matter more than their differences."""
    return np.exp(random.uniform(np.log(low), np.log(high), count))


def _body(random: Generator, size: np.ndarray, hollow: bool = False) -> np.ndarray:
    """A centred solid, from square to round in plan, with a straight, rounded or wavy outline."""
    outline = random.random()
    if outline < 0.35:
        radii, heights = np.ones(2), np.array([-1.0, 1])
    elif outline < 0.75:
        angles, power = np.linspace(-1.4, 1.4, 6), _between(random, 0.15, 1)
        radii, heights = np.cos(angles) ** power, np.sign(angles) * np.abs(np.sin(angles)) ** power
    else:
        heights = np.linspace(-1, 1, 6)
        wave = np.sin(random.uniform(1, 4) * heights + random.uniform(0, 7))
        radii = 1 - random.uniform(0.03, 0.3) * (1 + wave)
    if random.random() < 0.5:
        radii = radii * (1 + random.uniform(-0.3, 0.3) * heights)
    rows = slice(-1 if hollow else None)
    corners = lathe(np.r_[0, radii, 0][rows], np.r_[heights[0], heights, heights[-1]][rows], 20)
    if random.random() < 0.55:
        plan = corners[..., ::2]
        radius = np.linalg.norm(plan, axis=2, keepdims=True)
        plan *= radius / (np.linalg.norm(plan, float(_between(random, 3, 40)), 2, True) + 1e-12)
    return corners * size / 2


def _strut(random: Generator, start: np.ndarray, end: np.ndarray, thickness: float) -> np.ndarray:
    x, y, z = end - start
    length = float(np.linalg.norm(end - start))
    size = (thickness, length, thickness * random.uniform(0.5, 1.5))
    strut = solid("box" if random.random() < 0.5 else "rod", size, (0, length / 2, 0))
    return turned(turned(strut, 0, np.arctan2(np.hypot(x, z), y)), 1, np.arctan2(x, z)) + start


def _around(corners: np.ndarray, count: int) -> np.ndarray:
    return np.concatenate([turned(corners, 1, 2 * np.pi * n / count) for n in range(count)])


def _support(random: Generator, body: np.ndarray) -> Parts:
    """Legs, sides or a column under a body that starts at y = 0."""
    height, thickness = random.uniform(0.15, 1.1), float(_between(random, 0.03, 0.12))
    plan = body.reshape(-1, 3) * (1, 0, 1)
    corner = plan[(plan / (plan.max(0) + _UP)).sum(1).argmax()] * random.uniform(0.7, 0.95)
    kind = random.random()
    if kind < 0.5:
        foot = corner * random.choice([1, random.uniform(1, 1.4)]) - height * _UP
        joint = corner + random.uniform(0.2, 1) * (foot - corner)
        parts = [_strut(random, corner, foot, thickness)]
        for across in ([0, 1, 1], [1, 1, 0]):
            if random.random() < 0.35:
                parts.append(_strut(random, joint, joint * across, 0.7 * thickness))
        return [mirrored(part, 0, 2) for part in parts]
    if kind < 0.65:
        side = solid("box", (thickness, height, 2 * corner[2]), (corner[0], -height / 2, 0))
        return [mirrored(side, 0)]
    reach, low = random.uniform(0.6, 1.2) * plan.max(), -height * _UP
    if kind < 0.8:
        base = _body(random, np.array([2 * reach, thickness, 2 * reach])) + low
    else:
        hub, tip = low * random.uniform(0.3, 1), low + np.array([0, 0, reach])
        base, low = _around(_strut(random, hub, tip, thickness), int(random.integers(3, 7))), hub
    return [_strut(random, 0 * _UP, low, thickness * random.uniform(1, 2.5)), base]


def _attachment(random: Generator, host: np.ndarray) -> np.ndarray:
    """A lump, panel, bar, disc or loop that sticks out of the host, with its symmetric copies."""
    center, radius = bounding_sphere(host)
    at, kind = sample_surface(host, 1, random)[0], random.random()
    if kind < 0.25:
        reach = at - center + random.normal(0, radius / 2, 3)
        part = _strut(
            random, at, at + reach * random.uniform(0.3, 1), radius * random.uniform(0.04, 0.15)
        )
    else:
        size = radius * _between(random, 0.2, 1.1, 3)
        if kind < 0.5:
            part = _body(random, size)
        elif kind < 0.8:
            part = _body(random, size * (1.3, random.uniform(0.05, 0.3), 1.3))
        else:
            part = ring(size[0] / 2, size[0] * random.uniform(0.08, 0.35))
        part = turned(part, int(random.integers(3)), np.pi / 2)
        if random.random() < 0.4:
            part = turned(part, int(random.integers(3)), random.normal(0, 0.5))
        # Buried faces would teach the network to fill solids.
        part = (
            part + at + 0.8 * part.max((0, 1)) * (at - center) / (np.abs(at - center).max() + 1e-9)
        )
    symmetry = random.random()
    if symmetry < 0.25:
        return part - (at[0], 0, 0)
    return mirrored(part, 0) if symmetry < 0.8 else part


def _with_attachments(random: Generator, parts: Parts, count: int) -> Parts:
    for _ in range(count):
        parts = [*parts, _attachment(random, np.concatenate(parts))]
    return parts


def stack(random: Generator) -> Parts:
    """Bodies on top of one another, the last of which may be open."""
    parts, top, count = [], 0.0, int(random.integers(1, 4))
    plan = np.array([1, 1, random.choice([1, random.uniform(0.4, 1.3)])])
    for tier in range(count):
        width, height = _between(random, 0.35, 1), _between(random, 0.1 if tier else 0.3, 1.3)
        hollow = tier == count - 1 and random.random() < 0.3
        parts.append(
            _body(random, plan * (width, height, width), hollow) + (top + height / 2) * _UP
        )
        top += height
    return _with_attachments(random, parts, int(random.integers(3)))


def stand(random: Generator) -> Parts:
    """A slab or body on a support, with or without walls, solid or of bars, along its edges."""
    depth, height = random.choice([1, random.uniform(0.4, 1.2)]), _between(random, 0.03, 0.5)
    parts = [_body(random, np.array([1, height, depth])) + height / 2 * _UP]
    for quarter, length, away, chance in ((0, 1, depth, 0.55), (1, depth, 1, 0.25)):
        if random.random() > chance:
            continue
        tall, thickness = random.uniform(0.2, 1.3 - 0.8 * quarter), _between(random, 0.03, 0.25)
        rail = tall * random.choice([1, random.uniform(0.1, 0.8)])
        panel = turned(_body(random, np.array([length, thickness, rail])), 0, np.pi / 2)
        wall = [panel + (tall - rail / 2) * _UP]
        bars = random.integers(2, 6) if rail < tall else 0
        for x in np.linspace(-0.42, 0.42, bars) * length:
            wall.append(solid("box", (0.05, tall - rail, 0.04), (x, (tall - rail) / 2, 0)))
        leaning = turned(np.concatenate(wall), 0, -random.uniform(0, 0.3))
        placed = turned(
            leaning + np.array([0, height, (thickness - away) / 2]), 1, quarter * np.pi / 2
        )
        parts.append(mirrored(placed, *[0] * quarter))
    return _with_attachments(random, parts + _support(random, parts[0]), random.random() < 0.25)


def cluster(random: Generator) -> Parts:
    """Parts that grow out of a body and out of one another."""
    return _with_attachments(
        random, [_body(random, _between(random, 0.25, 1, 3))], int(random.integers(2, 8))
    )


def variant(random: Generator) -> Parts:
    """A member of a family, stretched, tapered and added to."""
    corners = np.concatenate(FAMILIES[random.integers(len(FAMILIES))](random))
    center, radius = bounding_sphere(corners)
    corners = (corners - center) / radius * _between(random, 0.75, 1.33, 3)
    corners /= 1 + corners[..., 1:] @ random.uniform(-0.2, 0.2, (2, 1))
    return _with_attachments(random, [corners], int(random.integers(3)))


ASSEMBLIES: tuple[Callable[[Generator], Parts], ...] = (stack, stand, cluster, variant)

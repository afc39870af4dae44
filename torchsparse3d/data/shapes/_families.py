"""Families of everyday objects with random proportions. Each gives its parts' triangles."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from ._solids import lathe, mirrored, ring, solid, turned

Parts = list[np.ndarray]


def _box_or_rod(random: Generator) -> str:
    return "box" if random.random() < 0.6 else "rod"


def _legs(random: Generator, width: float, depth: float, height: float) -> Parts:
    """Four legs or a pedestal, hanging from y = 0."""
    thick = random.uniform(0.04, 0.1)
    if random.random() < 0.25:
        foot = random.uniform(0.5, 0.9) * min(width, depth)
        return [
            solid("rod", (1.5 * thick, height, 1.5 * thick), (0, -height / 2, 0)),
            solid("rod", (foot, 0.03, foot), (0, -height, 0)),
        ]
    at = (width / 2 - thick, -height / 2, depth / 2 - thick)
    return [mirrored(solid(_box_or_rod(random), (thick, height, thick), at), 0, 2)]


def carton(random: Generator) -> Parts:
    return [solid(_box_or_rod(random), (1, random.uniform(0.3, 1.6), random.uniform(0.2, 1)))]


def pebble(random: Generator) -> Parts:
    ball = solid("ball", (1, *random.uniform(0.4, 1.1, 2)))
    waves, phases = random.normal(0, 2.5, (3, 3)), random.uniform(0, 7, 3)
    return [ball + random.uniform(0, 0.1) * np.sin(ball @ waves + phases)]


def bottle(random: Generator) -> Parts:
    body, neck = random.uniform(0.15, 0.45), random.uniform(0.2, 0.9)
    radii = body * np.array([0, *random.uniform(0.7, 1, 3), neck, neck, 0])
    shoulder = random.uniform(0.5, 0.8)
    flat = random.uniform(0.5, 1) if random.random() < 0.3 else 1
    return [lathe(radii, [0, 0, shoulder / 2, shoulder, shoulder + 0.15, 1, 1]) * (1, 1, flat)]


def bowl(random: Generator) -> Parts:
    height, base = random.uniform(0.1, 1.2), random.uniform(0.2, 0.5)
    belly = random.uniform((base + 0.5) / 2, 0.5)
    parts = [lathe([0, base, belly, 0.5], [0, 0, height / 2, height])]
    if height > 0.7 and random.random() < 0.6:
        handle = turned(ring(0.3 * height, 0.08), 0, np.pi / 2)
        parts.append(handle[handle[..., 0].mean(1) > 0] + (belly, height / 2, 0))
    return parts


def table(random: Generator) -> Parts:
    depth, kind = random.uniform(0.45, 1), _box_or_rod(random)
    inset = 1 if kind == "box" else 0.75
    top = solid(kind, (1, random.uniform(0.03, 0.1), depth))
    return [top, *_legs(random, inset, inset * depth, random.uniform(0.3, 0.9))]


def chair(random: Generator) -> Parts:
    depth, tall, thick = (
        random.uniform(0.8, 1.1),
        random.uniform(0.6, 1.3),
        random.uniform(0.05, 0.2),
    )
    back = turned(solid("box", (1, tall, thick), (0, tall / 2, 0)), 0, -random.uniform(0, 0.3))
    parts = [solid("box", (1, thick, depth)), back + np.array([0, 0, (thick - depth) / 2])]
    if random.random() < 0.4:
        parts.append(mirrored(solid("box", (0.08, 0.06, depth), (0.5, 0.4, 0)), 0))
        parts.append(mirrored(solid("box", (0.06, 0.4, 0.06), (0.5, 0.2, 0.45 * depth)), 0))
    return parts + _legs(random, 1, depth, random.uniform(0.6, 1.1))


def sofa(random: Generator) -> Parts:
    width, seat, thick = (
        random.uniform(0.8, 2.4),
        random.uniform(0.25, 0.45),
        random.uniform(0.1, 0.3),
    )
    back, arm = seat + random.uniform(0.3, 0.7), seat + random.uniform(0.05, 0.3)
    return [
        solid("box", (width, seat, 0.8), (0, seat / 2, 0)),
        solid("box", (width, back, thick), (0, back / 2, -0.4 - thick / 2)),
        mirrored(
            solid("box", (thick, arm, 0.8 + thick), ((width + thick) / 2, arm / 2, -thick / 2)), 0
        ),
    ]


def lamp(random: Generator) -> Parts:
    shade, foot, pole = random.uniform(0.2, 0.5), random.uniform(0.3, 0.7), random.uniform(0.4, 1.4)
    radii = [shade, shade * random.uniform(0.2, 1)]
    return [
        lathe(radii, [pole - 0.1, pole + random.uniform(0.15, 0.5)]),
        solid("rod", (0.05, pole, 0.05), (0, pole / 2, 0)),
        solid(_box_or_rod(random), (foot, random.uniform(0.03, 0.15), foot)),
    ]


def airplane(random: Generator) -> Parts:
    girth, span, sweep = random.uniform(0.1, 0.2), random.uniform(0.35, 0.6), random.uniform(0, 0.6)
    wing = turned(
        solid("box", (span, 0.015, random.uniform(0.1, 0.22)), (span / 2, 0, 0)), 1, sweep
    )
    return [
        solid("ball", (girth, girth, 1)),
        mirrored(wing + np.array([0, 0, random.uniform(0, 0.15)]), 0),
        mirrored(0.4 * wing + (0, 0, -0.4), 0),
        solid("box", (0.015, 0.16, 0.1), (0, 0.1, -0.42)),
    ]


def car(random: Generator) -> Parts:
    width, body, wheel = (
        random.uniform(0.38, 0.5),
        random.uniform(0.14, 0.25),
        random.uniform(0.14, 0.22),
    )
    cabin = (0.9 * width, random.uniform(0.08, 0.18), random.uniform(0.35, 0.7))
    tyre = turned(solid("rod", (wheel, 0.06, wheel)), 2, np.pi / 2)
    return [
        solid("box", (width, body, 1)),
        solid("box", cabin, (0, (body + cabin[1]) / 2, random.uniform(-0.15, 0.05))),
        mirrored(tyre + np.array([width / 2, -body / 2, 0.32]), 0, 2),
    ]


def animal(random: Generator) -> Parts:
    girth, head, leg = (
        random.uniform(0.35, 0.7),
        random.uniform(0.25, 0.5),
        random.uniform(0.2, 0.6),
    )
    thick = random.uniform(0.08, 0.18)
    at = (0.27 * girth, -0.25 * girth - leg / 2, 0.26)
    return [
        solid("ball", (girth, girth * random.uniform(0.9, 1.2), 1)),
        solid("ball", (head, head, 1.2 * head), (0, random.uniform(0.1, 0.35), 0.4 + head / 3)),
        mirrored(solid("rod", (thick, leg, thick), at), 0, 2),
    ]


def tool(random: Generator) -> Parts:
    grip = random.uniform(0.05, 0.2)
    head = (random.uniform(0.05, 0.5), random.uniform(0.15, 0.7), random.uniform(0.02, 0.15))
    return [
        solid(_box_or_rod(random), (grip, 1, grip * random.uniform(0.4, 1))),
        solid("ball" if random.random() < 0.5 else "box", head, (0, 0.45 + head[1] / 2, 0)),
    ]


FAMILIES: tuple[Callable[[Generator], Parts], ...] = (
    *(carton, pebble, bottle, bowl, table, chair),
    *(sofa, lamp, airplane, car, animal, tool),
)

"""Average precision by its definition, on upright boxes whose heading is 0."""

import math
from fractions import Fraction


def overlap(a, b, axes):
    shared = math.prod(
        max(
            min(a[k] + a[k + 3] / 2, b[k] + b[k + 3] / 2)
            - max(a[k] - a[k + 3] / 2, b[k] - b[k + 3] / 2),
            0,
        )
        for k in range(axes)
    )
    return shared / (math.prod(a[3 : 3 + axes]) + math.prod(b[3 : 3 + axes]) - shared)


def average_precision(found, true, least, axes, points):
    """One class: `found` has (box, score, frame), and `true` (box, frame)."""
    if not true:
        return math.nan
    free, curve = list(true), []
    for rank, (box, _, frame) in enumerate(sorted(found, key=lambda row: -row[1]), 1):
        near = [row for row in free if row[1] == frame and overlap(box, row[0], axes) >= least]
        if near:
            free.remove(max(near, key=lambda row: overlap(box, row[0], axes)))
        right = len(true) - len(free)
        curve.append((Fraction(right, len(true)), right / rank))
    levels = [Fraction(k, points) for k in range(1, points + 1)]
    return sum(max((p for r, p in curve if r >= level), default=0) for level in levels) / points

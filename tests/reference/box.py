"""Naive twins of the ops on rotated boxes, in float64, and inputs for them."""

import math

import torch


def random_boxes(count, spread=4.0, dtype=torch.float64):
    low = torch.tensor([-spread, -spread, -1, 1, 0.5, 0.5, -2 * math.pi])
    high = torch.tensor([spread, spread, 1, 5, 3, 3, 2 * math.pi])
    return (low + (high - low) * torch.rand(count, 7, dtype=torch.float64)).to(dtype)


def outline(box):
    """Counter-clockwise."""
    x, y, _, dx, dy, _, heading = box
    cos, sin = math.cos(heading), math.sin(heading)
    local = [(dx / 2, -dy / 2), (dx / 2, dy / 2), (-dx / 2, dy / 2), (-dx / 2, -dy / 2)]
    return [(x + u * cos - v * sin, y + u * sin + v * cos) for u, v in local]


def edges(polygon):
    return zip(polygon, polygon[1:] + polygon[:1])


def clipped_area(a, b):
    """Sutherland-Hodgman clipping."""
    polygon = outline(a)
    for (x0, y0), (x1, y1) in edges(outline(b)):
        kept = []
        for p, q in edges(polygon):
            s, t = ((x1 - x0) * (y - y0) - (y1 - y0) * (x - x0) for x, y in (p, q))
            if s >= 0:
                kept.append(p)
            if s * t < 0:
                kept.append(tuple(u + (v - u) * s / (s - t) for u, v in zip(p, q)))
        polygon = kept
    return sum(p[0] * q[1] - p[1] * q[0] for p, q in edges(polygon)) / 2


def paired_iou(a, b, solid, shared_area=clipped_area):
    values = []
    for p, q in zip(a.tolist(), b.tolist()):
        p, q = [p[0] - q[0], p[1] - q[1], *p[2:]], [0, 0, *q[2:]]
        shared, sizes = shared_area(p, q), [p[3] * p[4], q[3] * q[4]]
        if solid:
            top, bottom = (
                min(p[2] + p[5] / 2, q[2] + q[5] / 2),
                max(p[2] - p[5] / 2, q[2] - q[5] / 2),
            )
            shared, sizes = shared * max(top - bottom, 0), [sizes[0] * p[5], sizes[1] * q[5]]
        values.append(shared / (sum(sizes) - shared))
    return torch.tensor(values, dtype=torch.float64)


def greedy_nms(iou, scores, threshold, groups=None, max_keep=None):
    groups = torch.zeros(len(scores)) if groups is None else groups
    alive, kept, counts = torch.ones(len(scores), dtype=torch.bool), [], {}
    for i in scores.argsort(descending=True, stable=True).tolist():
        group = groups[i].item()
        if alive[i] and counts.get(group, 0) != max_keep:
            kept.append(i)
            counts[group] = counts.get(group, 0) + 1
            alive &= ~((iou[i] > threshold) & (groups == group))
    return kept


def membership(points, boxes, point_batch=None, box_batch=None):
    """bool [R, P], and the points [R, P, 3] in each box's axes."""
    boxes = boxes.double()[:, None]
    x, y, z = (points.double() - boxes[..., :3]).unbind(2)
    cos, sin = boxes[..., 6].cos(), boxes[..., 6].sin()
    local = torch.stack([x * cos + y * sin, y * cos - x * sin, z], 2)
    inside = (local[..., :2].abs() < boxes[..., 3:5] / 2 + 1e-5).all(2)
    inside &= z.abs() <= boxes[..., 5] / 2
    if point_batch is not None:
        inside &= box_batch[:, None] == point_batch
    return inside, local


def roiaware_pool(points, feats, boxes, sizes, mode, **batches):
    """The pooled features, and which bins are occupied."""
    inside, local = membership(points, boxes, **batches)
    counts, sides = torch.tensor(sizes), boxes.double()[:, None, 3:6]
    bins = ((local + sides / 2) / (sides / counts)).long().clamp(0).minimum(counts - 1)
    members = {}
    for box, point in inside.nonzero().tolist():
        members.setdefault((box, *bins[box, point].tolist()), []).append(point)
    out = feats.new_zeros(len(boxes), *sizes, feats.shape[1])
    occupied = torch.zeros(out.shape[:4], dtype=torch.bool)
    for place, rows in members.items():
        out[place] = feats[rows].max(0).values if mode == "max" else feats[rows].mean(0)
        occupied[place] = True
    return out.movedim(4, 1), occupied


def voxel_query(x, query, batch, voxel_size, low, radius, k, window):
    """Compares every query with every voxel. Returns the rows and the voxels' centres."""
    coords = x.coords.cpu().long()
    size = torch.tensor([v * s for v, s in zip(voxel_size, x.stride)], dtype=torch.float64)
    low, query = torch.tensor(low, dtype=torch.float64), query.double()
    centres = (coords[:, 1:] + 0.5) * size + low
    steps = coords[:, 1:] - ((query - low) / size).floor()[:, None]
    hits = (steps.abs() <= torch.tensor(window)).all(2) & (coords[:, 0] == batch[:, None])
    hits &= (centres - query[:, None]).norm(dim=2) <= radius
    backwards, rows = coords.flip(1).tolist(), []
    for own in hits:
        found = sorted(own.nonzero()[:, 0].tolist(), key=backwards.__getitem__)[:k] or [-1]
        rows.append(found + found[:1] * (k - len(found)))
    return torch.tensor(rows), centres

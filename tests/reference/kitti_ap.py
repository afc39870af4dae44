"""KITTI AP with plain loops and shapely. An object is a dict of a line's fields."""

import math

import numpy as np
from shapely import affinity, box

NEIGHBOURS = {"Car": "Van", "Pedestrian": "Person_sitting"}
LEVELS = {"easy": (40, 0, 0.15), "moderate": (25, 1, 0.3), "hard": (25, 2, 0.5)}


def footprint(item):
    (_, width, length), (x, _, z) = item["size"], item["location"]
    outline = box(-length / 2, -width / 2, length / 2, width / 2)
    return affinity.translate(affinity.rotate(outline, -item["ry"], use_radians=True), x, z)


def overlap(a, b, metric):
    shapes = [box(*item["image"]) if metric == "2d" else footprint(item) for item in (a, b)]
    shared, sizes = shapes[0].intersection(shapes[1]).area, [shape.area for shape in shapes]
    if metric == "3d":
        bottoms, heights = [i["location"][1] for i in (a, b)], [i["size"][0] for i in (a, b)]
        shared *= max(0, min(bottoms) - max(y - h for y, h in zip(bottoms, heights)))
        sizes = [size * height for size, height in zip(sizes, heights)]
    return shared / (sum(sizes) - shared)


def height_of(item):
    return item["image"][3] - item["image"][1]


def prepared(labels, found, name, metric, difficulty, least):
    height, occlusion, truncation = LEVELS[difficulty]
    regions = [box(*a["image"]) for a in labels if a["name"] == "DontCare" and metric == "2d"]
    found = [
        {**b, "valid": height_of(b) >= height}
        for b in found
        if b["name"] == name or height_of(b) < height
    ]
    for b in found:
        shape = box(*b["image"])
        b["excused"] = any(shape.intersection(r).area / shape.area > least for r in regions)
    labels = [dict(a) for a in labels if a["name"] in (name, NEIGHBOURS.get(name))]
    for a in labels:
        clear = a["occlusion"] <= occlusion and a["truncation"] <= truncation
        a["valid"] = a["name"] == name and clear and height_of(a) > height
        a["near"] = {j: o for j, b in enumerate(found) if (o := overlap(a, b, metric)) > least}
    return labels, found


def match(labels, found, threshold):
    """By score with no threshold, else by overlap. Returns true pairs and the false count."""
    free = [j for j, b in enumerate(found) if threshold is None or b["score"] >= threshold]
    true = []
    for a in labels:
        near = [j for j in free if j in a["near"]]
        if not near:
            continue
        if threshold is None:
            best = max(near, key=lambda j: found[j]["score"])
        else:
            best = max((j for j in near if found[j]["valid"]), key=a["near"].get, default=near[0])
        free.remove(best)
        if a["valid"] and found[best]["valid"]:
            true.append((a, found[best]))
    return true, sum(found[j]["valid"] and not found[j]["excused"] for j in free)


def curves(frames, name, metric, difficulty, least):
    """Precision and orientation similarity in 41 slots."""
    frames = [prepared(*frame, name, metric, difficulty, least) for frame in frames]
    total = sum(a["valid"] for labels, _ in frames for a in labels)
    scores = sorted((b["score"] for f in frames for _, b in match(*f, None)[0]), reverse=True)
    values, slot, recall = np.zeros((2, 41)), 0, 0
    for i, score in enumerate(scores):
        if i + 1 < len(scores) and (i + 2) / total - recall < recall - (i + 1) / total:
            continue
        outcomes = [match(*frame, score) for frame in frames]
        true = [pair for pairs, _ in outcomes for pair in pairs]
        judged = max(len(true) + sum(false for _, false in outcomes), 1)
        similarity = sum((1 + math.cos(a["alpha"] - b["alpha"])) / 2 for a, b in true)
        values[:, slot] = len(true) / judged, similarity / judged
        slot, recall = slot + 1, recall + 1 / 40
    return np.array([[row[i:].max() for i in range(41)] for row in values])

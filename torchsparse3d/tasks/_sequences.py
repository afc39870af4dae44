"""Chooses the sequences of a SemanticKITTI folder to train on and to hold out."""

from collections.abc import Sequence
from pathlib import Path

from ..data import SemanticKitti

Names = Sequence[str | int] | None


def is_semantic_kitti(folder: Path) -> bool:
    return any(
        any(folder.glob(f"{above}*/velodyne")) for above in ("", "sequences/", "dataset/sequences/")
    )


def split_sequences(folder: Path, train: Names, val: Names) -> tuple[Sequence[str], Sequence[str]]:
    """By default 08 or else the last labelled one is held out, and all others are trained on."""
    labelled = SemanticKitti(folder).sequences
    seen, unseen = (SemanticKitti(folder, own).sequences if own else () for own in (train, val))
    for name in (name for name in seen + unseen if name not in labelled):
        raise ValueError(f"sequence {name} has no labels; {', '.join(labelled)} have")
    if both := set(seen) & set(unseen):
        raise ValueError(f"sequence {min(both)} cannot be both trained on and held out")
    free = [name for name in labelled if name not in seen]
    held_out = unseen or (["08"] if "08" in free else free[-1:] * (len(labelled) > 1))
    return seen or [name for name in free if name not in held_out], held_out

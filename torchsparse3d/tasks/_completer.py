"""Completion of partial scans of single objects."""

import contextlib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils.data import Subset

from .. import pictures
from .._checks import as_int, as_real, check_choice
from ..data import MeshShapes, PairedShapes, PointCloud, write_points
from ..data.lidar._scan import ScanColumns
from ..metrics import f_score
from ..models import CompletionNet
from ..nn import functional as F
from ._clouds import CloudLike, Reading, as_table, check_has_points, device_of
from ._flaws import flawed
from ._loading import Items, batches, parts_of, to_device
from ._poses import Pose, aligned_pose, levelled_pose, tilted_pose
from ._run import Device, PathLike, Run, choose_device
from ._task import PRESETS, Data, Scores, Settings, Task, initialising, without_none

_SETTINGS: dict[str, Settings] = {
    "full": {"resolution": 64, "width": 1.0, "refine": 3, "points": 16384, "emd_points": 1024},
    "small": {"resolution": 32, "width": 0.25, "refine": 2, "points": 4096, "emd_points": 128},
}
_SCAN_POINTS = 2048
# These three suit shapes of about unit size. Real depth cameras are noisy, and simulated ones not.
_CHAMFER_WEIGHT, _EMD_WEIGHT, _MOST_NOISE = 20.0, 2.0, 0.005
# Refinement costs most of a step and learns soonest, so it gets a part of each batch. EMD sees few
# of the points and would scatter them, so it counts for less.
_REFINED_SHARE, _REFINED_EMD_WEIGHT = 0.25, 0.5
# Beyond this many degrees, a box would as soon be stood on its side.
_MOST_LEVELLING = 45.0
_DRAWN_SHAPES = 6
_SCORES = ("cd_l1", "cd_l2", "emd", "f_score")


class Completer(Task):
    """Turns a partial scan of one object into its whole surface.

    An item has `partial` `[N, 3]` and `complete` `[M, 3]`, with the same N and M in all items. The
    scores are `cd_l1`, `cd_l2`, `emd` and `f_score`, and under `input` those of the scans.

    Args:
        preset: "full", or "small" for a CPU. It gives the other defaults.
        resolution, width, refine, points: as for `CompletionNet`.
        emd_points: the EMD loss and score use so many points of each cloud.
        up: the vertical axis of the data.
        align: turns each scan about `up` so that its faces lie along the grid, and the answer back.
            Leave it off if all shapes already face one way.
        tilt: the most, in degrees, by which training tips a shape over; for scans that come in a
            depth camera's frame. With `align`, a scan is also stood up by at most so much.
        flaws: training gives scans the holes, cut edges, waves and stray points of real cameras.
        seed: of the first weights.

    Example:
        >>> shape = ts3.data.ProceduralShapes(1)[0]
        >>> ts3.tasks.Completer(preset="small", points=500).predict(shape.partial).shape
        torch.Size([500, 3])
    """

    _name, _held_out = "complete", "Held-out shapes"
    _training_defaults: ClassVar = {
        "full": {"steps": 2000, "batch_size": 32, "lr": 4e-3},
        "small": {"steps": 700, "batch_size": 8, "lr": 1e-2},
    }
    network: CompletionNet

    def __init__(
        self,
        *,
        preset: str = "full",
        resolution: int | None = None,
        width: float | None = None,
        refine: int | None = None,
        points: int | None = None,
        emd_points: int | None = None,
        up: str = "y",
        align: bool = True,
        tilt: float = 0.0,
        flaws: bool = False,
        seed: int = 0,
    ) -> None:
        check_choice("preset", preset, PRESETS)
        given = {"resolution": resolution, "width": width, "refine": refine, "points": points}
        own = _SETTINGS[preset] | without_none(given | {"emd_points": emd_points})
        own |= {"up": up, "align": align, "tilt": tilt, "flaws": flaws}
        super().__init__(preset=preset, seed=seed, **own)
        self.up, self._turn = up, _turn_for(up)
        self._emd_points = as_int("emd_points", own["emd_points"])
        self._align, self._most_tilt = align, as_real("tilt", tilt, 0, 180)
        self._augments, self._orthogonal_steps = True, bool(own["refine"])
        with initialising(seed):
            self.network = CompletionNet(
                own["points"],
                resolution=own["resolution"],
                width=own["width"],
                refine=own["refine"],
            )
            self._thinning = torch.get_rng_state()

    @classmethod
    def from_data(cls, data: Data, *, device: Device | None = None, **settings: Any) -> "Completer":
        """An untrained completer. The network frames each scan, so no setting depends on `data`.

        Args:
            device: by default a GPU if there is one.
            settings: the constructor's arguments.
        """
        return cls(**without_none(settings)).to(choose_device(device))

    def dataset(
        self, folder: PathLike, split: str | None = None, *, val_shapes: int | None = None
    ) -> Items:
        """The shapes of a folder of meshes, of pairs, or with `train`, `val` and `test` of pairs.

        Args:
            split: "train", "val", which is every fourth shape if the folder has no splits, or None
                for all. Of a folder with splits, that is `test`.
            val_shapes: scores only so many, picked at random.
        """
        folder, training = Path(folder), split in ("train", "all")
        sizes: Settings = {"partial_size": _SCAN_POINTS, "complete_size": self.network.num_points}
        shapes: Items
        if (folder / "partial").is_dir():
            shapes = _split_pairs(PairedShapes(folder, **sizes), split)
        elif found := [n for n in ("test", "val", "train") if (folder / n / "partial").is_dir()]:
            shapes = PairedShapes(folder / ("train" if training else split or found[0]), **sizes)
        else:
            shapes = MeshShapes(
                folder, split or "all", views=100 if training else 8, up=self.up, **sizes
            )
        if training:
            return shapes
        # The same choice in every run, and one whose first few are a mixture too.
        order = torch.randperm(len(shapes), generator=torch.Generator().manual_seed(0))
        return Subset(shapes, order[:val_shapes].tolist())  # type: ignore[arg-type]

    def collate(self, items: list[Any]) -> tuple[Tensor, Tensor]:
        """A batch for `forward`: the partial and the complete clouds, stacked and with y up."""
        pairs = [map(torch.as_tensor, parts_of(item, "partial", "complete")) for item in items]
        partial, complete = zip(*(_at_unit_size(*pair) for pair in pairs))
        for clouds in (partial, complete):
            if len(shapes := {tuple(cloud.shape) for cloud in clouds}) > 1:
                raise ValueError(f"the clouds of a batch must have one shape, got {sorted(shapes)}")
        return torch.stack(partial).roll(self._turn, 2), torch.stack(complete).roll(self._turn, 2)

    def forward(self, batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        """The named losses, which are to be summed."""
        partial, complete = batch
        if self._settings["flaws"] and self._augments:
            partial = flawed(partial)
        noise = _MOST_NOISE * self._augments * torch.rand_like(partial[:, :1, :1]).square()
        partial = partial + noise * torch.randn_like(partial)
        if self._most_tilt and self._augments:
            partial, complete = map(tilted_pose(partial, self._most_tilt).into, (partial, complete))
        if self._align:
            partial, complete = map(self._pose(partial).into, (partial, complete))
        share, emd_weight = (
            (_REFINED_SHARE, _REFINED_EMD_WEIGHT) if self._settings["refine"] else (1, _EMD_WEIGHT)
        )
        count = math.ceil(share * len(partial))
        completion = self.network(partial, refined=count)
        pair = completion.points[:count], complete[:count]
        return {
            "occupancy": completion.occupancy_loss(complete),
            "chamfer": _CHAMFER_WEIGHT * F.chamfer_distance(*pair, kind="l1"),
            "emd": emd_weight * F.earth_mover_distance(*map(self._thinned, pair), tol=0.1),
        }

    def predict(
        self,
        cloud: CloudLike,
        *,
        up: str | None = None,
        amp: str | None = None,
        columns: ScanColumns = None,
        decimal: str | None = None,
    ) -> Tensor:
        """Completes one object, at any position and scale.

        Args:
            cloud: a path, a `PointCloud`, or a tensor that starts with x, y and z.
            up: the cloud's vertical axis; by default that of the training data.
            columns, decimal: as for `read_points`.

        Returns:
            `[points, 3]` in the cloud's own frame.
        """
        turn = _turn_for(up or self.up)
        points = _finite_points(*Reading().opened(cloud, columns, decimal))
        # The network learnt on scans of this density.
        order = torch.randperm(len(points), generator=torch.Generator().set_state(self._thinning))
        partial = points[order[:_SCAN_POINTS]].roll(turn, 1)[None].to(self._device)
        with self._predicting(amp):
            return self._completed(partial)[0].roll(-turn, 1).to(device_of(cloud))

    def predict_file(
        self,
        path: PathLike,
        out: PathLike,
        *,
        picture: bool = False,
        up: str | None = None,
        amp: str | None = None,
        columns: ScanColumns = None,
        decimal: str | None = None,
    ) -> list[Path]:
        """Writes `predict`'s answer to `out/NAME-complete.ply`, and returns the files written."""
        points = _finite_points(*Reading().opened(path, columns, decimal))
        prediction = self.predict(points, up=up, amp=amp)
        written = [Path(out, f"{Path(path).stem}-complete.ply")]
        write_points(written[0], prediction)
        if picture:
            written.append(written[0].with_suffix(".png"))
            rows = {"input": points[None], "prediction": prediction[None]}
            _draw(rows, [Path(path).stem], written[1], up or self.up)
        return written

    def draw(self, data: Items, path: PathLike) -> None:
        """Draws the input, prediction and truth of the first few items."""
        items = [data[index] for index in range(min(_DRAWN_SHAPES, len(data)))]
        partial, complete = self.collate(items)
        with self._predicting(None):
            prediction = self._completed(partial.to(self._device))
        names = [getattr(item, "name", str(number)) for number, item in enumerate(items)]
        _draw({"input": partial, "prediction": prediction, "truth": complete}, names, path, "y")

    def _completed(self, partial: Tensor) -> Tensor:
        if not self._align:
            return self.network(partial).points
        pose = self._pose(partial)
        return pose.out_of(self.network(pose.into(partial)).points)

    def _pose(self, partial: Tensor) -> Pose:
        if not self._most_tilt:
            return aligned_pose(partial)
        level = levelled_pose(partial, min(self._most_tilt, _MOST_LEVELLING))
        return level.then(aligned_pose(level.into(partial)))

    def samples(
        self, data: Items, augment: bool = True
    ) -> contextlib.AbstractContextManager[Items]:
        self._augments = augment
        return contextlib.nullcontext(data)

    def _scores(self, run: Run, data: Items, batch_size: int) -> Scores:
        totals = torch.zeros(2, 4)
        for batch in batches(run, data, batch_size, self.collate):
            partial, complete = to_device(batch, run.device)
            with run.autocast():
                prediction = self._completed(partial)
            for row, points in enumerate((partial, prediction)):
                totals[row] += self._measures(points, complete).sum(0).cpu()
        means = (torch.stack(run.gather(totals)).sum(0) / len(data)).tolist()
        scores = Scores(zip(_SCORES, means[1]), input=dict(zip(_SCORES, means[0])))
        scores.text = f", {len(data)} scans (distances x 1000)"
        scores.text += f"\n  {'':14}{'CD-L1':>8}{'CD-L2':>8}{'EMD':>8}{'F@0.01':>8}"
        for name, (l1, l2, emd, share) in zip(("partial input", "prediction"), means):
            scores.text += (
                f"\n  {name:14}{1e3 * l1:8.2f}{1e3 * l2:8.3f}{1e3 * emd:8.1f}{share:8.3f}"
            )
        return scores

    def _measures(self, points: Tensor, complete: Tensor) -> Tensor:
        few = self._thinned(points), self._thinned(complete)
        columns = [
            F.chamfer_distance(points, complete, kind="l1", reduction="none"),
            F.chamfer_distance(points, complete, kind="l2", reduction="none"),
            F.earth_mover_distance(*few, reduction="none"),
            f_score(points, complete, reduction="none"),
        ]
        return torch.stack(columns, 1)

    def _thinned(self, points: Tensor) -> Tensor:
        steps = torch.arange(self._emd_points, device=points.device)
        return points[:, steps * points.shape[1] // self._emd_points]

    @classmethod
    def _settings_of_format_1(cls, config: Settings) -> Settings:
        names = ("preset", "seed", "resolution", "width", "points", "emd_points")
        return {name: config[name] for name in names} | {"refine": 0, "align": False}


def _turn_for(up: str) -> int:
    """The network's shapes stand along y, and cycling the axes is a rotation."""
    check_choice("up", up, ("x", "y", "z"))
    return 1 - "xyz".index(up)


def _split_pairs(pairs: PairedShapes, split: str | None) -> Items:
    """All scans of one shape go to the same side."""
    if split not in ("train", "val"):
        return pairs
    shapes = sorted({complete for _, complete in pairs.paths})
    held_out = set(shapes[::4] if len(shapes) > 1 else ())
    sides = ("val" if complete in held_out else "train" for _, complete in pairs.paths)
    return Subset(pairs, [row for row, side in enumerate(sides) if side == split])


def _at_unit_size(partial: Tensor, complete: Tensor) -> tuple[Tensor, Tensor]:
    """float32. The losses and scores suit a diagonal of about 1, so other pairs are given one."""
    low, high = complete.aminmax(dim=0)
    size = float((high - low).norm())
    if size > 0 and not (0.25 <= size <= 2.5 and low.abs().max() < 100):
        partial, complete = ((cloud - (low + high) / 2) / size for cloud in (partial, complete))
    return partial.float(), complete.float()


def _finite_points(cloud: CloudLike, name: str) -> Tensor:
    xyz = as_table(cloud.xyz if isinstance(cloud, PointCloud) else cloud)[:, :3]
    check_has_points(xyz, name)
    points = torch.from_numpy(xyz.copy())
    return points[points.isfinite().all(1)]


def _draw(rows: dict[str, Tensor], names: Sequence[str], path: PathLike, up: str) -> None:
    panels = [
        pictures.Panel(cloud, title=f"{name}: {row}")
        for row, clouds in rows.items()
        for name, cloud in zip(names, clouds)
    ]
    columns = len(names) if len(names) > 1 else len(rows)
    pictures.draw(panels, path, view="3d", up=up, columns=columns, width=340)

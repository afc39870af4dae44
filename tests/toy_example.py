"""The smallest user of the tasks' training loop, with randomness in its data and its model."""

import multiprocessing
import os
import random
import signal
import subprocess
import time
from pathlib import Path

import example_runs  # noqa: F401 (puts the examples on the path)
import numpy as np
import torch
from _command import Command, one_line_errors, task_parser
from torch.utils.data import default_collate

from torchsparse3d.tasks._loading import batches
from torchsparse3d.tasks._run import Run
from torchsparse3d.tasks._task import Scores, Task, initialising


class Noisy:
    def __len__(self):
        return 7

    def __getitem__(self, index):
        if os.environ.get("BAD_SAMPLE") == str(index):
            raise ValueError(f"sample {index} is damaged")
        noise = torch.randn(4) + np.random.rand() + random.random()
        return {"index": index, "x": index + noise}


class Toy(Task):
    _name, _held_out = "toy", "score"
    _training_defaults = {"full": {"steps": 12, "batch_size": 2, "lr": 0.05}}  # noqa: RUF012
    _training_defaults["small"] = _training_defaults["full"]
    collate = staticmethod(default_collate)

    def __init__(self, hidden=8, preset="full"):
        super().__init__(hidden=hidden, preset=preset)
        self.drawn, self.on_step, self.on_score = [], None, lambda: None
        with initialising(0):
            self.network = torch.nn.Sequential(
                torch.nn.Linear(4, hidden),
                torch.nn.BatchNorm1d(hidden),
                torch.nn.Dropout(0.3),
                torch.nn.Linear(hidden, 1),
            )

    def forward(self, batch):
        self.drawn.append(batch["index"].tolist())
        self.on_step(len(self.drawn), batch)
        return {"loss": (self.network(batch["x"])[:, 0].float() - batch["index"]).abs().mean()}

    def _check(self, data, split):
        """A bad sample is to be met in training."""

    def _scores(self, run, data, batch_size):
        self.on_score()
        return Scores(sum=float(self.network(torch.randn(2, 4, device=run.device)).sum()))

    @classmethod
    def _settings_of_format_1(cls, config):
        return {"hidden": config["hidden"]}


def main(on_step=lambda step, batch: None, has_data=False, on_score=lambda: None):
    parser = task_parser(__doc__)
    parser.add_argument("--hidden", type=int)
    if has_data:
        parser.add_argument("--data", type=Path)
    with one_line_errors(parser.prog):
        command = Command("toy", parser)
        args = command.args
        task = command.loaded(["hidden"]) or Toy(**command.given("hidden")).to(args.device)
        task.on_step, task.on_score = on_step, on_score
        if not args.checkpoint:
            command.fit(task, Noisy(), Noisy(), workers=0)
        run = Run(args.device, None, 0, None)
        scored = [
            i for batch in batches(run, Noisy(), 2, list) for i in (s["index"] for s in batch)
        ]
        weights = {name: value.cpu() for name, value in task.network.state_dict().items()}
        ranks = run.gather({"weights": weights, "drawn": task.drawn, "scored": scored})
        if run.is_main:
            torch.save(ranks, args.out / "ranks.pt")
        return ranks[0]


def die_at(step, batch):
    if step == int(os.environ.get("DIE_AT", 0)):
        os.kill(os.getpid(), signal.SIGKILL)
    if step == int(os.environ.get("TERMINATE_ALL_AT", 0)):
        # From another process, as a job scheduler does it.
        own = [os.getpid(), *(child.pid for child in multiprocessing.active_children())]
        subprocess.run(f"kill -TERM {' '.join(map(str, own))}", shell=True, check=True)
        time.sleep(1)


if __name__ == "__main__":
    main(die_at)

"""The smallest user of the examples' training loop, with randomness in its data and its model."""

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
from _training import argument_parser, batches, start, train


class Noisy:
    def __len__(self):
        return 7

    def __getitem__(self, index):
        if os.environ.get("BAD_SAMPLE") == str(index):
            raise ValueError(f"sample {index} is damaged")
        noise = torch.randn(4) + np.random.rand() + random.random()
        return {"index": index, "x": index + noise}


def main(on_step=lambda step, batch: None, has_data=False):
    parser = argument_parser(__doc__)
    parser.add_argument("--hidden", type=int)
    if has_data:
        parser.add_argument("--data", type=Path)
    settings = {"steps": 12, "batch_size": 2, "lr": 0.05, "hidden": 8, "workers": 0}
    with start("toy", parser, lambda args: settings) as run:
        hidden = run.args.hidden
        model = torch.nn.Sequential(
            torch.nn.Linear(4, hidden),
            torch.nn.BatchNorm1d(hidden),
            torch.nn.Dropout(0.3),
            torch.nn.Linear(hidden, 1),
        ).to(run.device)
        drawn = []

        def loss(model, batch):
            drawn.append(batch["index"].tolist())
            on_step(len(drawn), batch)
            return (model(batch["x"])[:, 0].float() - batch["index"]).abs().mean()

        def evaluate():
            print("score", float(model(torch.randn(2, 4, device=run.device)).detach().sum()))

        train(run, model, Noisy(), loss, evaluate=evaluate)
        scored = [i for batch in batches(run, Noisy(), 2) for i in batch["index"].tolist()]
        weights = {name: value.cpu() for name, value in model.state_dict().items()}
        ranks = run.gather({"weights": weights, "drawn": drawn, "scored": scored})
        if run.is_main:
            torch.save(ranks, run.args.out / "ranks.pt")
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

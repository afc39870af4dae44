"""Runs the examples as a user does."""

import importlib
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "examples"))


def call_main(module, *options, **keywords):
    """In this process, which saves the seconds that importing torch takes."""
    with mock.patch.object(sys, "argv", [f"{module}.py", *map(str, options)]):
        return importlib.import_module(module).main(**keywords)


def run_script(script, *options, ranks=1, **environment):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    launcher = [*launcher, f"--nproc-per-node={ranks}"] * (ranks > 1)
    return subprocess.run(
        [sys.executable, *launcher, str(ROOT / script), *map(str, options)],
        env={**os.environ, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", **environment},
        capture_output=True,
        text=True,
        timeout=300,
    )

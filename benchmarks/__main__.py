"""Times torchsparse3d beside its peers, checks that they agree, and writes the figures as JSON."""

import argparse
import importlib
import json
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from .timing import table

# Each suite is a module here with `run_gpu` or `run_cpu`: (data, peer, iterations) -> rows.
SUITES = [
    path.stem
    for path in sorted(Path(__file__).parent.glob("[a-z]*.py"))
    if "\ndef run_gpu(" in path.read_text() or "\ndef run_cpu(" in path.read_text()
]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)} (default: all)")
    parser.add_argument(
        "--data",
        type=Path,
        default=os.environ.get("TS3D_DATA"),
        help="the data folder (default: TS3D_DATA)",
    )
    parser.add_argument(
        "--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--iterations", type=int, help="default: 30 on the GPU and 3 on the CPU")
    parser.add_argument("--no-peers", action="store_true", help="time torchsparse3d alone")
    parser.add_argument("--json", type=Path, default=Path("runs/benchmarks.json"))
    args = parser.parse_args()
    if args.data is None or not args.data.is_dir():
        parser.error("--data must be a folder of the data sets named in docs/performance.md")
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"unknown suites {sorted(unknown)}; choose from {', '.join(SUITES)}")
    return args


def run_here(name: str, args: argparse.Namespace) -> list[dict[str, Any]]:
    torch.set_num_threads(args.threads)
    on_gpu = args.device == "cuda"
    suite = importlib.import_module(f"{__package__}.{name}")
    run = getattr(suite, "run_gpu" if on_gpu else "run_cpu", None)
    if run is None:
        return []
    rows = run(args.data, not args.no_peers, args.iterations or (30 if on_gpu else 3))
    print(f"\n## {name}\n\n{table(rows)}", flush=True)
    return rows


def run_apart(name: str, args: argparse.Namespace) -> list[dict[str, Any]]:
    """In its own process, because one suite's profiling slows the next one's launches."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder) / "report.json"
        options = [
            f"--{key}={getattr(args, key) or 0}"
            for key in ("data", "device", "threads", "iterations")
        ]
        options += [f"--json={report}", *["--no-peers"] * args.no_peers]
        if subprocess.run([sys.executable, "-m", "benchmarks", name, *options]).returncode:
            raise SystemExit(f"the {name} suite failed")
        return json.loads(report.read_text())["suites"][name]


def main() -> None:
    args = parse_arguments()
    names = args.suites or SUITES
    run = run_here if len(names) == 1 else run_apart
    suites = {name: run(name, args) for name in names}
    hardware = torch.cuda.get_device_name() if args.device == "cuda" else platform.machine()
    report = {
        "hardware": hardware,
        "threads": args.threads,
        "torch": torch.__version__,
        "suites": suites,
    }
    args.json.parent.mkdir(parents=True, exist_ok=True)
    args.json.write_text(json.dumps(report, indent=1))
    print(f"\n{hardware}, torch {torch.__version__}; wrote {args.json}")


if __name__ == "__main__":
    main()

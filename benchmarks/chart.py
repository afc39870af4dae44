"""Draws the GPU rows of the `networks` suite from a JSON report, as in docs/performance.md."""

import argparse
import json
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

ENGINES = {"spconv": "#9aa0a6", "eager": "#4c8fd6", "captured": "#0b3d78"}
LABELS = {"spconv": "spconv 2.3.8", "eager": "torchsparse3d", "captured": "with ts3.capture"}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    report = json.loads(args.report.read_text())

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for axes, network in zip(figure.subplots(1, 2), ("MinkUNet", "SECOND")):
        rows = [row for row in report["suites"]["networks"] if row["network"] == network]
        for position, (engine, color) in enumerate(ENGINES.items()):
            times = [row[f"{engine} ms"] for row in rows]
            places = [place + 0.28 * (position - 1) for place in range(len(rows))]
            bars = axes.barh(places, times, 0.27, color=color, label=LABELS[engine])
            axes.bar_label(bars, fmt="%.3g", padding=2, fontsize=8)
        axes.set_yticks(range(len(rows)), [f"batch {r['batch']}, {r['mode']}" for r in rows])
        axes.invert_yaxis()
        axes.set(title=network, xlabel=f"ms a step on {report['hardware']}", xmargin=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure.savefig(args.picture, metadata={"Date": None})


if __name__ == "__main__":
    main()

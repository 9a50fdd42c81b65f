"""Draws the samples that peers.py and scale.py left in a JSON file.

python benchmarks/plot.py FIGURES.json PICTURE.png
"""

import json
import statistics
import sys
from pathlib import Path

import matplotlib.pyplot as plt

OURS = ("ElasticTorch", "SafeHorovod")


def bars(axes, title, samples):
    medians = {name: statistics.median(values) for name, values in samples.items()}
    names = sorted(medians, key=medians.get, reverse=True)
    colours = ["#6f2aef" if name in OURS else "#b8b8c0" for name in names]
    axes.bar_label(axes.barh(names, [medians[name] for name in names], color=colours), fmt="%.2f", padding=3)
    axes.set(title=title, xlabel="seconds")
    axes.margins(x=0.18)


def main(source, picture):
    figures = json.loads(Path(source).read_text())
    figure, (start, restart, scale) = plt.subplots(1, 3, figsize=(12, 3.2), layout="constrained")
    bars(start, "Start to first all-reduce, 4 ranks", figures["Start, 4 ranks"])
    bars(restart, "SIGKILL to next all-reduce, 4 ranks", figures["Restart, 1 x 4 ranks"])
    by_size = figures.get("Scale", {})
    for phase in ("forming", "diagnosing", "re-forming") if by_size else ():
        scale.plot([int(pods) for pods in by_size], [taken[phase] for taken in by_size.values()], "o-", label=phase)
    scale.set(title="Real agents, all on one machine", xlabel="pods", ylabel="seconds")
    scale.legend(frameon=False)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(picture, dpi=90)


if __name__ == "__main__":
    main(*sys.argv[1:])

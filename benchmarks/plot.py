"""Draws the samples that restart_time.py, useful_time.py and peers.py left in a JSON file.

python benchmarks/plot.py SAMPLES.json PICTURE.png
"""

import json
import statistics
import sys
from pathlib import Path

import matplotlib.pyplot as plt

OURS = ("ElasticTorch", "SafeHorovod")
# By measure: the title, the unit and the bars' labels.
CHARTS = {
    "Restart, DDP with Adam": ("SIGKILL to the next step: DDP with Adam", "seconds", "%.2f"),
    "Restart, a Transformers model": ("SIGKILL to the next step: a Transformers model", "seconds", "%.2f"),
    "Useful time": ("Useful time of a Trainer script, with a crash every minute", "%", "%.1f"),
    "Start, 4 ranks": ("Pod start to the first all-reduce", "seconds", "%.2f"),
}


def main(source, picture):
    samples = json.loads(Path(source).read_text())
    if missing := [measure for measure in CHARTS if measure not in samples]:
        sys.exit(f"{source} has no samples of: {'; '.join(missing)}. Run their benchmarks with --json first.")
    figure, grid = plt.subplots(2, 2, figsize=(12, 4.6), layout="constrained")
    for axes, (measure, (title, unit, label)) in zip(grid.flat, CHARTS.items(), strict=True):
        medians = {name: statistics.median(values) for name, values in samples[measure].items()}
        names = sorted(medians, key=lambda name: not name.startswith(OURS))[::-1]
        colours = ["#6f2aef" if name.startswith(OURS) else "#b8b8c0" for name in names]
        axes.bar_label(axes.barh(names, [medians[name] for name in names], color=colours), fmt=label, padding=3)
        axes.set(title=title, xlabel=unit)
        axes.margins(x=0.1)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(picture, dpi=90)


if __name__ == "__main__":
    main(*sys.argv[1:])

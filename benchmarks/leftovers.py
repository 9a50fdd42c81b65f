"""What watching a round's files costs: in the first round, in one that finds leftovers, and at a restart.

python benchmarks/leftovers.py [--files 20000]
"""

import click
import figures
from contenders import Run


@click.command(help=__doc__)
@click.option("--files", type=click.IntRange(min=11), default=20_000, help="What the larger job leaves behind.")
def main(files):
    with Run("torchrun", "files.py 0", ranks=2) as run:
        timed = {"torchrun": run.wait_for("timed", 1)}
    restarts = {}
    for count in (files, 10):
        with Run("ElasticTorch", f"files.py {count}", ranks=2) as run:
            timed["first round"] = run.wait_for("timed", 1)
            restarts[f"{count} files left"] = run.restart_times(1, after=0)
            if count == 10:
                timed["with leftovers"] = run.wait_for("timed", 2)
    with figures.table():
        figures.report("Opening a small file", "µs", {name: [1e6 * each["opening"]] for name, each in timed.items()})
        figures.report("copy.deepcopy", "ms", {name: [1e3 * each["copying"]] for name, each in timed.items()})
        figures.report("Restart", "s", restarts)


if __name__ == "__main__":
    main()

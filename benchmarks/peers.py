"""Start, exit, memory and restart of a job without a model, against the stock plugins and torchrun, in one run.

\b
python benchmarks/peers.py [--runs 3] [start] [memory] [restart]
python benchmarks/peers.py --against OTHER_CHECKOUT

Exits with 1 if a target is missed.
"""

import tempfile
import time
from pathlib import Path

import click
import figures
import kit
from contenders import Run, on_s3, store_option
from figures import report, times

from registration import variables_for_plugin

NO_SLOWER = 1.1  # What is left is the noise of a few runs.


def in_turns(runs, names, measure):
    """For each value that `measure` returns, its samples by contender."""
    turns = [[measure(name) for name in names] for _ in range(runs)]
    return [
        {name: [turn[place][part] for turn in turns] for place, name in enumerate(names)}
        for part in range(len(turns[0][0]))
    ]


def start(runs):
    def measure(name):
        with Run(name, "all_reduce.py") as run:
            exited = run.wait_for_exit()
            return run.wait_for_round(0) - run.began, exited - run.wait_for("returning", 4)["time"]

    starts, exits = in_turns(runs, ["ElasticTorch", "SafeHorovod", "stock Elastic", "stock Horovod"], measure)
    targets = {"ElasticTorch": times(0.5, "stock Elastic"), "SafeHorovod": times(0.6, "stock Horovod")}
    report("Start, 4 ranks", "s", starts, targets)
    report("Return to exit", "s", exits, dict.fromkeys(targets, times(0.5, "stock Elastic")))


def memory(runs):
    def measure(name):
        with Run(name, "all_reduce.py forever", ranks=8) as run:
            started = run.wait_for_round(0) - run.began
            time.sleep(1)
            return started, sum(process.memory_full_info().pss for process in run.processes()) / 1e6

    starts, sizes = in_turns(max(1, runs // 3), ["ElasticTorch", "stock Elastic"], measure)
    report("Start, 8 ranks", "s", starts, {"ElasticTorch": times(0.3, "stock Elastic")})
    report("Memory (PSS), 8 ranks", "MB", sizes, {"ElasticTorch": times(0.5, "stock Elastic")})


def restart(runs):
    for pods in (1, 2):
        samples = {}
        for name in ("ElasticTorch", "SafeHorovod", "torchrun"):
            with Run(name, "all_reduce.py forever", pods, 4 // pods) as run:
                samples[name] = run.restart_times(runs, after=1)
        targets = {"ElasticTorch": times(0.25, "torchrun"), "SafeHorovod": times(0.5, "torchrun")}
        report(f"Restart, no model, {pods} x {4 // pods} ranks", "s", samples, targets)


def against(runs, checkout):
    """Start and restart, both from one job, with this checkout's plugin and with another's."""
    for name in ("ElasticTorch", "SafeHorovod"):
        roots = {name: kit.ROOT, (other := f"{name} of the other"): checkout}

        def measure(contender, name=name, roots=roots):
            with tempfile.TemporaryDirectory() as scratch:
                variables = variables_for_plugin(roots[contender] / "plugins", Path(scratch))
                with Run(name, "all_reduce.py forever", **variables) as run:
                    return run.wait_for_round(0) - run.began, *run.restart_times(1, after=1)

        for title, samples in zip(("Start", "Restart"), in_turns(runs, roots, measure), strict=True):
            report(f"{title} of {name}, 4 ranks", "s", samples, {name: times(NO_SLOWER, other)})


MEASURES = {measure.__name__: measure for measure in (start, memory, restart)}


@click.command(help=__doc__)
@click.option("--runs", type=click.IntRange(min=1), default=3, help="Starts or crashes of each. With 8 ranks, a third.")
@figures.json_option
@store_option
@click.option(
    "--against",
    "checkout",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    help="Compare start and restart with the plugin in this other checkout, in place of the peers.",
)
@click.argument("measures", nargs=-1, type=click.Choice(list(MEASURES)))
def main(runs, json_file, store, checkout, measures):
    if checkout and not (checkout / "plugins/flytekitplugins/multigpu").is_dir():
        raise click.BadParameter(f"{checkout} holds no plugins/flytekitplugins/multigpu.", param_hint="--against")
    with on_s3(store), figures.table(json_file):
        if checkout:
            against(runs, checkout)
        for name in measures or ([] if checkout else MEASURES):
            MEASURES[name](runs)


if __name__ == "__main__":
    main()

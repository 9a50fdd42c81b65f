"""The share of the time that an unchanged Trainer script spends on steps that it keeps, with a crash every minute.

\b
python benchmarks/useful_time.py [--crashes 4] [--interval 60]

Restarts, repeated steps and saving all count as lost. Exits with 1 if the target is missed.
"""

import itertools
import random
import statistics
import time

import click
import figures
from contenders import Run, on_s3, store_option

OURS, PEER = "ElasticTorch, auto_resume", "torchrun"
TARGET = 95


def sleep_until(moment):
    time.sleep(max(0.0, moment - time.monotonic()))


def account(steps):
    """The seconds from the first step to the last, by what they went into."""
    pairs = list(itertools.pairwise(steps))
    usual_gap = statistics.median(after["began"] - before["time"] for before, after in pairs)
    usual_work = statistics.median(step["time"] - step["began"] for step in steps)
    seconds, kept = dict.fromkeys(("restarts", "repeated steps", "saving"), 0.0), {}
    for before, step in pairs:
        whole, work = step["time"] - before["time"], step["time"] - step["began"]
        is_first = step["pid"] != before["pid"]
        useful = min(work, usual_work) if is_first else work + usual_gap
        seconds["restarts" if is_first else "saving"] += whole - useful
        if step["number"] <= steps[0]["number"]:
            seconds["repeated steps"] += useful
        else:
            seconds["repeated steps"] += kept.get(step["number"], 0.0)
            kept[step["number"]] = useful
    # Steps that a crash took back, and that were not yet repeated at the end.
    seconds["repeated steps"] += sum(kept.pop(number) for number in list(kept) if number > steps[-1]["number"])
    return {"useful": sum(kept.values()), **seconds}


def measure(name, crashes, interval):
    """Each interval has one crash. At a fixed place in it, each would come equally long after a save."""
    places = random.Random(0)
    with Run(name, "trainer.py", ranks=2) as run:
        began = run.wait_for_round(0)
        for crash in range(crashes):
            sleep_until(began + (crash + places.uniform(0.25, 0.75)) * interval)
            run.kill_a_rank()
        sleep_until(began + crashes * interval)
        run.wait_for_round(crashes)
        run.wait_for("step", len(run.events("step")) + 1)
        return account(run.events("step"))


@click.command(help=__doc__)
@click.option("--crashes", type=click.IntRange(min=1), default=4)
@click.option("--interval", type=click.FloatRange(min=10), default=60)
@figures.json_option
@store_option
def main(crashes, interval, json_file, store):
    with on_s3(store), figures.table(json_file):
        accounts = {name: measure(name, crashes, interval) for name in (OURS, PEER)}

        def shares(part):
            return {name: [100 * seconds[part] / sum(seconds.values())] for name, seconds in accounts.items()}

        figures.report("Useful time", "%", shares("useful"), {OURS: figures.at_least(TARGET)})
        for part in ("restarts", "repeated steps", "saving"):
            figures.report(f"Lost to {part}", "%", shares(part))


if __name__ == "__main__":
    main()

"""Times a job's start on the dev-cluster with the default health checks and with none, in turns.

python benchmarks/checks.py [--pods 2] [--runs 5]
"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import click
import kit  # noqa: F401

from flytekitplugins.multigpu import ElasticTorch, SafeHorovod
from harness import Jobs

TARGET = 1.10


def first_all_reduce() -> float:
    from toolkit import Gang

    Gang().sum()
    return time.time()


def start_time(jobs, task, bundle) -> float:
    job = jobs.launch(task, bundle)
    outcome = job.run.wait()
    if not outcome.succeeded:
        raise click.ClickException(f"{outcome.error.message}\n{job.logs()}")
    return outcome.outputs.literals["o0"].scalar.primitive.float_value - job.run.started


@click.command(help=__doc__)
@click.option("--pods", default="2", help="The sizes of job, each pod with one rank.")
@click.option("--launchers", default="torch,horovod")
@click.option("--runs", type=click.IntRange(min=1), default=5)
def main(pods: str, launchers: str, runs: int) -> None:
    click.echo(
        f"Launch to the first all-reduce, {os.cpu_count()} cores, medians of {runs}. Target: at most {TARGET}x.\n"
    )
    click.echo("| Task | Pods | No checks | Default checks | Ratio, run by run |\n|---|---|---|---|---|")
    has_missed = False
    with tempfile.TemporaryDirectory() as directory:
        jobs = Jobs(Path(directory))
        try:
            for config in ({"torch": ElasticTorch, "horovod": SafeHorovod}[name] for name in launchers.split(",")):
                for count in map(int, pods.split(",")):
                    defined = [jobs.define(first_all_reduce, config(nnodes=count, skip_checks=s)) for s in (["*"], [])]
                    cases = [(task, jobs.upload(code)) for task, code in defined]
                    times = [[start_time(jobs, *case) for case in cases] for _ in range(runs)]
                    bare, checked = map(statistics.median, zip(*times, strict=True))
                    ratios = sorted(with_checks / without for without, with_checks in times)
                    has_missed |= statistics.median(ratios) > TARGET
                    spread = f"{statistics.median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})"
                    click.echo(f"| {config.__name__} | {count} | {bare:.2f} s | {checked:.2f} s | {spread} |")
        finally:
            jobs.close()
    sys.exit(has_missed)


if __name__ == "__main__":
    main()

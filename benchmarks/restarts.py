"""Crashes one real job over and over, and measures what its pod and the blob store hold. Exits with 1 if that grows.

python benchmarks/restarts.py [--restarts 1000] [--torch]
"""

import contextlib
import statistics
import sys
import tempfile
import time
from pathlib import Path

import click
import kit  # noqa: F401

import restarting
from flytekitplugins.multigpu import ElasticTorch, Guarded
from harness import Jobs

# By then the report lists as many rounds and events as it ever will.
SETTLED = 300
WINDOW = 20
ALLOWED_GROWTH = 1.05
# It rotates at 32 MiB.
BOUNDED = {"logs"}


@click.command(help=__doc__)
@click.option("--restarts", type=click.IntRange(min=SETTLED + 2 * WINDOW), default=1000)
@click.option("--torch", is_flag=True, help="Under ElasticTorch, whose forks take longer.")
def main(restarts, torch):
    with tempfile.TemporaryDirectory() as directory, contextlib.closing(Jobs(Path(directory))) as jobs:
        config = (ElasticTorch if torch else Guarded)(max_restarts=restarts)
        job, stored = restarting.start(jobs, config, restarts, 2**20), []
        while job.run.outcome is None:
            time.sleep(1)
            if (rounds := len(restarting.measurements(jobs))) > len(stored):
                attempt, sizes = job.run.execution.attempts[0], []
                for uri in (*job.cluster.list(attempt.output_prefix), *job.cluster.list(attempt.raw_output_prefix)):
                    with contextlib.suppress(OSError):
                        sizes.append(len(job.cluster.read(uri)))
                stored += [{"stored objects": len(sizes), "stored bytes": sum(sizes)}] * (rounds - len(stored))
        if not job.run.outcome.succeeded:
            raise click.ClickException(job.run.outcome.error.message)
        rows = [{**pod, **store} for pod, store in zip(restarting.measurements(jobs), stored[:restarts], strict=False)]

    ends = (10 + WINDOW, SETTLED, (SETTLED + len(rows)) // 2, len(rows))
    click.echo(f"| Median of {WINDOW} rounds, up to round | {' | '.join(map(str, ends))} |\n|---|---|---|---|---|")
    growing = []
    for name in rows[0]:
        values = [statistics.median(row[name] for row in rows[end - WINDOW : end]) for end in ends]
        click.echo(f"| {name} | {' | '.join(f'{value:,.0f}' for value in values)} |")
        if values[-1] > ALLOWED_GROWTH * values[1] + 2 and name not in BOUNDED:
            growing.append(name)
    sys.exit(f"These grow: {', '.join(growing)}" if growing else 0)


if __name__ == "__main__":
    main()

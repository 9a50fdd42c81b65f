"""How long after its lead's node falls silent a job trains again, on the dev-cluster. Needs root.

Exits with 1 if that is ever more than `node_lost` and 10 s.
"""

import contextlib
import io
import statistics
import sys
import tempfile
import time
from pathlib import Path

import click
import kit  # noqa: F401
from long_job import CONFIGS, LongJob

from flytekitplugins.multigpu.settings.timeouts import ResolvedTimeouts
from harness import Jobs

ALLOWANCE = 10.0


def measure(job):
    job.await_all_pods()
    lead, lost_at = job.lead(), time.time()
    lead.lose()
    job.await_training()
    assert job.status["resumed"] > 0
    lead.evict()
    return job.status["first_step_at"] - lost_at


@click.command(help=__doc__)
@click.option("--runs", type=click.IntRange(min=1), default=3, help="Losses in each launcher's job.")
def main(runs):
    node_lost, slowest = ResolvedTimeouts().node_lost, 0.0
    for launcher in CONFIGS:
        with tempfile.TemporaryDirectory() as directory, contextlib.closing(Jobs(Path(directory))) as jobs:
            job = LongJob(jobs, launcher)
            job.await_training()
            times = [measure(job) for _ in range(runs)]
            with contextlib.redirect_stdout(io.StringIO()):
                job.finish()
        slowest = max(slowest, *times)
        click.echo(
            f"{launcher}: the first step came after {statistics.median(times):.1f} s ({min(times):.1f} to "
            f"{max(times):.1f} s in {runs} losses), with node_lost at {node_lost:g} s"
        )
    sys.exit(slowest > node_lost + ALLOWANCE)


if __name__ == "__main__":
    main()

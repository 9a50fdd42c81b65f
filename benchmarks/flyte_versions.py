"""From SIGKILL to the next optimizer step of one DDP job, on Flyte 2 and on Flyte 1, through each SDK's entry point.

\b
python benchmarks/flyte_versions.py [--crashes 9]

Both jobs are alive at once on the dev-cluster, with moto as the store, and crash in turns. Exits with 1 if the target
is missed.
"""

import contextlib
import tempfile
import time
from pathlib import Path

import click
import figures
from contenders import RESTARTS, WORKLOADS
from observed_job import ObservedJob
from workloads.ddp_task import train

from flyte2_harness import Flyte2Jobs
from flytekitplugins.multigpu import ElasticTorch
from harness import Jobs

RANKS = 4
TARGET = 1.2


class ClusterJob(ObservedJob):
    def __init__(self, name, jobs):
        super().__init__(name, jobs.shared, RANKS)
        jobs.cluster_options.update(storage="s3", isolate=False)
        files = {file: (WORKLOADS / file).read_text() for file in ("ddp.py", "events.py")}
        config = ElasticTorch(nproc_per_node=RANKS, max_restarts=RESTARTS)
        self._job = jobs.start(train, config, files=files, env={"BENCH_DIRECTORY": str(jobs.shared)})

    def has_ended(self):
        return self._job.run.outcome is not None

    def log(self):
        return self._job.logs()[-3000:]


@click.command(help=__doc__)
@click.option("--crashes", type=click.IntRange(min=1), default=9)
def main(crashes):
    with figures.table(), contextlib.ExitStack() as stack:
        runs = []
        for name, harness in {"Flyte 2": Flyte2Jobs, "Flyte 1": Jobs}.items():
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            runs.append(ClusterJob(name, stack.enter_context(contextlib.closing(harness(directory)))))
        for run in runs:
            run.wait_for_round(0)
        time.sleep(15)  # Faults come once a job has trained for a while.
        samples = {run.name: [] for run in runs}
        for run in runs * crashes:
            samples[run.name] += run.restart_times(1, after=3)  # By then the other has forked ahead again.
        figures.report("Restart, DDP with Adam", "s", samples, {"Flyte 2": figures.times(TARGET, "Flyte 1")})


if __name__ == "__main__":
    main()

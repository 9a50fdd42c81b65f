"""A short run of what benchmarks/restarts.py does a thousand times."""

import pytest

import restarting
from flytekitplugins.multigpu import ElasticTorch
from flytekitplugins.multigpu.system.logs import remove_old_files

SIZE = 2**20


@pytest.mark.slow
def test_restarts_leave_the_pod_and_the_store_as_they_were(jobs):
    job = restarting.start(jobs, ElasticTorch(nproc_per_node=1, skip_checks=["*"]), 25, SIZE)
    assert job.result() == 25
    measured = restarting.measurements(jobs)

    def growth(name):
        """Of the least in several rounds, since a round may begin while the agent has a file open."""
        return min(each[name] for each in measured[-6:]) - min(each[name] for each in measured[6:12])

    assert growth("disk") < SIZE / 10
    assert max(map(growth, ("files and folders", "open files", "threads", "processes"))) < 5
    assert growth("agent's memory") < 2 * 2**20
    attempt = job.run.execution.attempts[0]
    assert len(job.cluster.list(attempt.output_prefix)) + len(job.cluster.list(attempt.raw_output_prefix)) < 30


def test_a_pod_keeps_the_logs_of_its_last_ranks_only(tmp_path):
    for first in range(0, 20, 2):
        remove_old_files(tmp_path, ranks := range(first, first + 2))
        for rank in ranks:
            (tmp_path / f"rank-{rank}.log.1").touch()
            (tmp_path / f"rank-{rank}.log").touch()
    assert len(list(tmp_path.iterdir())) == 8 and (tmp_path / "rank-19.log").exists()

"""Jobs whose blob store is a real MinIO server."""

import json
import os

import pytest
from flytekit.exceptions.user import FlyteRecoverableException

from flytekitplugins.multigpu import ElasticTorch, SafeHorovod, checkpoints
from toolkit import Gang


@pytest.fixture
def jobs(jobs, minio):
    jobs.cluster_options["storage"] = minio
    return jobs


def test_the_main_job(jobs):
    def train() -> str:
        gang = Gang()
        return gang.gather_json([gang.rank, gang.sum()])

    job = jobs.start(train, SafeHorovod(nnodes=2, nproc_per_node=2))
    assert json.loads(job.result()) == [[rank, 4] for rank in range(4)]
    assert job.bundle_uri.startswith("s3://")
    job.assert_nothing_left()


def test_a_retry_resumes_from_every_pods_files(jobs):
    def train() -> str:
        gang = Gang()
        if resume := checkpoints.latest():
            return gang.gather_json({file.name: file.read_text() for file in resume.iterdir()})
        (folder := checkpoints.scratch_dir() / "state").mkdir(exist_ok=True)
        for step in (1, 2, 3):
            (folder / f"rank-{gang.rank}").write_text(f"step {step} of attempt {os.environ['FLYTE_ATTEMPT_NUMBER']}")
            checkpoints.save(folder, step=step)
        gang.sum()
        raise FlyteRecoverableException("try again")

    job = jobs.start(train, ElasticTorch(nnodes=2, max_restarts=0), retries=1)
    saved = {"rank-0": "step 3 of attempt 0", "rank-1": "step 3 of attempt 0"}
    assert json.loads(job.result()) == [saved, saved]

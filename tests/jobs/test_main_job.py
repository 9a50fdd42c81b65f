"""The main job: every pod gets the code once, and rank 0's value comes back."""

import json
import os

import pytest

from devcluster import PodPlan
from flytekitplugins.multigpu import HorovodJob, SafeHorovod, Worker
from harness import needs_root
from toolkit import Gang


def placement() -> str:
    gang = Gang()
    local_rank = os.environ.get("HOROVOD_LOCAL_RANK") or os.environ["LOCAL_RANK"]
    print("hello from", gang.rank)
    return gang.gather_json([gang.rank, int(local_rank), os.environ["HOSTNAME"].rpartition("-")[2], gang.sum()])


TWO_BY_TWO = [[0, 0, "0", 4], [1, 1, "0", 4], [2, 0, "1", 4], [3, 1, "1", 4]]


@pytest.mark.exhaustive(except_for=["horovod"])
def test_one_pod(jobs, config):
    job = jobs.start(placement, config(nproc_per_node=3))
    assert [row[:2] + row[3:] for row in json.loads(job.result())] == [[0, 0, 3], [1, 1, 3], [2, 2, 3]]
    assert "[rank 2] hello from 2\n" in job.logs()
    job.assert_nothing_left()


@pytest.mark.slow
@pytest.mark.exhaustive(except_for=["torch"])
def test_pods_that_share_the_hosts_network(jobs, config):
    jobs.cluster_options["isolate"] = False
    job = jobs.start(placement, config(nnodes=2, nproc_per_node=2))
    assert json.loads(job.result()) == TWO_BY_TWO
    job.assert_nothing_left()


@needs_root
def test_horovod_job_leaves_no_worker(jobs):
    job = jobs.start(placement, HorovodJob(worker=Worker(replicas=2), slots=2))
    assert json.loads(job.result()) == TWO_BY_TWO
    assert {pod.name.rpartition("-0-")[2]: pod.exit_codes for pod in job.pods()} == {
        "launcher": [0],
        "worker-0": [0],
        "worker-1": [0],
    }
    job.assert_nothing_left()


@needs_root
@pytest.mark.slow
def test_as_a_user_that_is_not_root(jobs):
    def whoami() -> str:
        return Gang().gather_json(os.getuid())

    job = jobs.start(whoami, SafeHorovod(nnodes=2, nproc_per_node=2), plans={"*": PodPlan(uid=4321)})
    assert json.loads(job.result()) == [4321] * 4


def test_code_baked_into_the_image(jobs):
    task, code = jobs.define(placement, SafeHorovod(nnodes=2, nproc_per_node=2))
    job = jobs.launch(task, None, env={"PYTHONPATH": str(code)})
    assert json.loads(job.result()) == TWO_BY_TWO

"""Flyte sees every end: the first clean exit never shares a second with the job's `Restarting` condition."""

import time

import pytest

from devcluster.waiting import wait_until
from flytekitplugins.multigpu import ElasticTorch, Timeouts
from flytekitplugins.multigpu.adapters.kubeflow.pytorch_job import QUIET_TIME
from toolkit import wait_for


def work_until_done() -> int:
    print("working")
    wait_for("done")
    return 1


def seconds_of_quiet(job):
    """Under one, the two conditions tie whenever a second begins just before them."""
    conditions = job.run.execution.attempts[0].conditions
    end = wait_until(lambda: conditions.end, 120, job.logs)
    assert end.kind == "Succeeded"
    return end.at - conditions.get("Restarting").at


def test_flyte_reads_the_error_of_a_preempted_lead(jobs):
    job = jobs.start(work_until_done, ElasticTorch(nnodes=2, max_restarts=0))
    job.wait_for_log("] working", count=2)
    lead, follower = job.pod("worker-0"), job.pod("worker-1")
    time.sleep(1 - time.time() % 1)
    lead.evict()
    assert seconds_of_quiet(job) >= QUIET_TIME  # A busy machine alone can delay an exit by a second.
    assert job.error().code == "Preempted"
    assert (lead.exit_codes, follower.exit_codes) == ([0], [0])


@pytest.mark.slow
@pytest.mark.parametrize("lost", ["worker-1", "worker-0"])
@pytest.mark.exhaustive(except_for=["worker-0"])
def test_a_lost_pod_that_stays_terminating_hides_no_end(jobs, lost):
    """Its deletion comes at the worst moment: when the verdict has just been stored."""
    job = jobs.start(work_until_done, ElasticTorch(spares=1, max_restarts=0, timeouts=Timeouts(node_lost=4)))
    job.wait_for_log("] working")
    wait_until(lambda: "worker-1 is ready" in running_report(job), 120, job.logs)
    job.pod(lost).lose()
    if lost == "worker-1":
        job.wait_for_log("worker-1 is gone")
        (jobs.shared / "done").touch()
    wait_until(job.files, 120, job.logs)
    job.pod(lost).mark_terminating()
    assert seconds_of_quiet(job) > 1
    if lost == "worker-1":
        assert job.result() == 1
    else:
        assert job.error().code == "NodeLost"


def running_report(job):
    prefix = job.run.execution.attempts[0].output_prefix
    return "".join(job.cluster.read(uri).decode() for uri in job.cluster.list(prefix) if uri.endswith("so-far.json"))

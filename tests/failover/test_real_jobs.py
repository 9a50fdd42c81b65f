"""A change of lead, a suspension and a world that grows, with real ranks on the dev-cluster."""

import os
import re
import time

import pytest

from devcluster import PodPlan
from flytekitplugins.multigpu import ElasticTorch, SafeHorovod, Timeouts, checkpoints
from harness import needs_root
from toolkit import Gang, shared

QUICK = Timeouts(node_lost=5)


def train() -> str:
    """Steps until the test creates the file `done`, and returns the step that it began at and who took part."""
    gang, resume, path = Gang(), checkpoints.latest(), checkpoints.scratch_dir() / "step"
    first = step = int(resume.read_text()) if resume else 0
    while not gang.sum(shared("done").exists()):
        time.sleep(0.1)
        if (step := step + 1) % 5 == 0:
            path.write_text(str(step))
            checkpoints.save(path, step=step)
        if step == first + 20:
            print("under way")
    return " ".join([str(first), *gang.gather(os.environ["HOSTNAME"].rpartition("-")[2])])


def await_progress_after(job, text):
    """A world can also start small and then grow, so rounds cannot be counted."""
    job.wait_for_log(text)
    (lead,) = [pod for pod in job.pods() if text in pod.log()]
    lead.wait_for_log(f"(?s){re.escape(text)}.*\\] under way", 120)
    return lead


def finish(job, jobs):
    (jobs.shared / "done").touch()
    first, *pods = map(int, job.result().split())
    assert len(job.outcome().attempts) == 1
    return first, pods


@needs_root
@pytest.mark.slow
@pytest.mark.exhaustive(except_for=["torch"])
def test_a_job_outlives_a_lost_lead_and_then_a_preempted_one(jobs, config):
    jobs.cluster_options["storage"] = "s3" if config is SafeHorovod else "local"
    job = jobs.start(train, config(nnodes="1:2", spares=1, timeouts=QUICK))
    await_progress_after(job, "Listening for the other pods")
    for name in ("worker-1", "worker-2"):
        job.pod(name).wait_for_log("Health checks")
    job.pod("worker-0").lose()
    await_progress_after(job, "in term 1").evict(replace=False)
    last = await_progress_after(job, "in term 2")
    first, pods = finish(job, jobs)
    assert first >= 20 and pods == [int(last.name[-1])]
    assert [cause["code"] for cause in job.restarts() if cause["code"] != "Growing"] == ["NodeLost", "Preempted"]


@pytest.mark.slow
def test_a_suspended_job_goes_on_in_new_pods_without_a_restart(jobs):
    job = jobs.start(train, ElasticTorch(nnodes=2, max_restarts=0))
    job.wait_for_log("] under way")
    job.suspend()
    assert job.files() == {"error.pb"}
    job.resume()
    await_progress_after(job, "in term 1")
    assert finish(job, jobs)[0] >= 10


@pytest.mark.slow
def test_a_pod_that_returns_is_taken_back_at_a_checkpoint(jobs):
    plans = {"worker-1": [PodPlan(), PodPlan(hold=True)]}
    job = jobs.start(train, ElasticTorch(nnodes="1:2", max_restarts=1), plans=plans)
    await_progress_after(job, "starting a world of 2")
    job.pod("worker-1").evict()
    await_progress_after(job, "Restarting (1 of 1) after Preempted")
    job.pod("worker-1").release()
    await_progress_after(job, "Restarting (at no charge) after Growing")
    first, pods = finish(job, jobs)
    assert first >= 30 and pods == [0, 1]

"""An MPIJob whose launcher's node is lost. tests/platform/real has the removal of its pod."""

import pytest

from flytekitplugins.multigpu import HorovodJob, Timeouts, Worker
from harness import needs_root
from toolkit import wait_for


def work() -> None:
    print("working")
    wait_for("done")


@needs_root
@pytest.mark.slow
def test_a_worker_without_the_right_logs_the_command_that_ends_the_wait(jobs):
    job = jobs.start(work, HorovodJob(worker=Worker(replicas=1), timeouts=Timeouts(node_lost=4)))
    job.wait_for_log("] working")
    launcher, worker = job.pod("launcher"), job.pod("worker-0")
    launcher.lose()
    launcher.mark_terminating()
    assert worker.ended.wait(120)
    assert f"kubectl --namespace {worker.spec.namespace} delete pod {launcher.name} --force" in worker.log()
    assert (worker.exit_codes, job.files(), job.run.outcome) == ([0], {"error.pb"}, None)
    launcher.evict()
    error = job.error()
    assert (error.code, error.origin) == ("NodeLost", "system") and launcher.name in error.message

"""The report outlives an outage of the store, and a full disk."""

import contextlib
import os

import pytest

from devcluster import PodPlan
from devcluster.waiting import wait_until
from flytekitplugins.multigpu import Guarded
from harness import needs_root
from toolkit import wait_for


@pytest.mark.slow
def test_reports_are_stored_when_the_store_is_back(jobs, faulty_store, stored):
    def work() -> int:
        wait_for("done")
        return 7

    faulty_store.add("error", method="PUT", key="multigpu-report")
    job = jobs.start(work, Guarded())
    job.wait_for_log("Waiting for the blob store, to store the running report")
    faulty_store.heal()
    prefix = job.run.execution.attempts[0].output_prefix
    wait_until(lambda: any("so-far" in uri for uri in job.cluster.list(prefix)) or None, 60, job.logs)
    faulty_store.add("error", method="PUT", key="multigpu-report")
    (jobs.shared / "done").touch()
    job.wait_for_log("Waiting for the blob store, to store the report")
    faulty_store.heal()
    assert job.result() == 7
    assert stored(job)[0]["outcome"] == "succeeded"


@needs_root
def test_a_full_disk_does_not_cost_the_report(jobs, stored):
    def fill() -> None:
        with contextlib.suppress(OSError), open("/dev/shm/filler", "wb", buffering=0) as file:
            while True:
                file.write(bytes(4096))
        os.abort()

    plans = {"pod": PodPlan(env={"TMPDIR": "/dev/shm"})}
    job = jobs.start(fill, Guarded(), env={"FLYTE_MULTIGPU_MAX_RESTARTS": "0"}, plans=plans)
    assert job.error().code == "RankCrashed"
    report, deck = stored(job)
    assert report["verdict"]["code"] == "RankCrashed" and "SIGABRT" in deck

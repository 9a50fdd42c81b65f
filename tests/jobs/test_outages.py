"""No outage of the blob store ends a healthy job."""

import os
import random
import signal
import time
from pathlib import Path

import pytest
from flytekit.types.directory import FlyteDirectory
from flytekit.types.file import FlyteFile

from devcluster import PodPlan
from devcluster.waiting import wait_until
from flytekitplugins.multigpu import ElasticTorch, Timeouts, checkpoints
from harness import needs_root
from toolkit import Gang, own_rank, shared

NODE_LOST = 6
WAITS = "Waiting for the blob store"


def train(data: FlyteFile) -> FlyteDirectory:
    """Steps until it is told to end. The test's orders are files."""

    def is_told(order):
        return gang.sum(shared(order).exists()) > 0

    resume, state = checkpoints.latest(), checkpoints.scratch_dir() / "step"
    step, gang = int(resume.read_text()) if resume else 0, Gang()
    print("training from", step, Path(data).read_text())
    while not is_told("end"):
        if own_rank() == 1 and shared("crash").exists():
            shared("crash").unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        if is_told(f"save {step + 1}"):
            state.write_text(str(step := step + 1))
            checkpoints.save(state, step=step)
            print("saved", step)
        time.sleep(0.05)
    os.makedirs("out", exist_ok=True)
    Path(f"out/rank-{gang.rank}").write_text(str(step))
    return FlyteDirectory("out")


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("crashes", [False, True], ids=["calm", "crashes"])
@pytest.mark.exhaustive(except_for=["crashes-0"])
def test_an_outage_in_every_phase(jobs, faulty_store, crashes, seed):
    """Each lasts beyond `node_lost` and `hang`. The seed chooses how the store fails."""
    chance = random.Random(f"{seed} {crashes}")
    kinds = iter(chance.sample(["error", "stall", "drop"] * 2, 6))
    starts = 0

    def tell(order):
        (jobs.shared / order).touch()

    def outage(begin, crash, **scope):
        fault, before = faulty_store.add(next(kinds), **scope), job.logs().count(WAITS)
        print("outage:", fault)
        begin()
        wait_until(lambda: fault.hits or None, 120, job.logs)
        until = time.monotonic() + NODE_LOST + chance.uniform(3, 6)
        if crashes:
            crash()
        job.wait_for_log(WAITS, count=before + 1)
        time.sleep(max(0.0, until - time.monotonic()))
        assert job.run.outcome is None, job.logs()
        faulty_store.heal()

    def wait_until_training():
        nonlocal starts
        job.wait_for_log("] training from", count=(starts := starts + 2))

    jobs.cluster.write("s3://dev-cluster/input", b"data")
    config = ElasticTorch(nnodes=2, max_restarts=9, timeouts=Timeouts(node_lost=NODE_LOST, hang=8))
    job = jobs.start(
        train, config, {"data": FlyteFile("s3://dev-cluster/input")}, plans={"*": [PodPlan(hold=True), PodPlan()]}
    )
    pods = [job.pod(f"worker-{index}") for index in range(2)]

    outage(lambda: [pod.release() for pod in pods], pods[1].kill)  # At the start.
    wait_until_training()

    outage(lambda: (tell("save 1"), job.wait_for_log("saved 1", count=2)), lambda: tell("crash"))  # In a save.
    job.wait_for_log("checkpoint of step 1 is complete")
    if crashes:
        wait_until_training()
    tell("save 2")  # Or the next crash would be a repeat with no progress.
    job.wait_for_log("checkpoint of step 2 is complete")

    # In a restart, which would not begin before the last upload had ended.
    restart = lambda: (tell("crash"), job.wait_for_log("Restarting", count=1 + crashes))  # noqa: E731
    outage(restart, pods[1].kill, key="^(?!.*/steps/)")
    wait_until_training()

    outage(lambda: tell("end"), pods[1].kill, key="^(?!.*verdict)")  # Under the outputs.
    verdict = faulty_store.add("stall", method="PUT", key="verdict")
    wait_until(lambda: verdict.hits or job.run.outcome, 180, job.logs)
    outage(lambda: faulty_store.faults.remove(verdict), pods[1].kill)  # At the verdict.

    outcome = job.outcome()
    assert outcome.succeeded, outcome.error.message
    stored = jobs.cluster.list(outcome.outputs.literals["o0"].scalar.blob.uri)
    assert [jobs.cluster.read(uri) for uri in stored] == [b"2", b"2"]
    assert (len(outcome.attempts), job.files()) == (1, {"outputs.pb"})
    assert crashes or job.logs().count("Restarting") == 1


@needs_root
@pytest.mark.slow
def test_a_cut_off_spare_that_can_read_the_store_but_not_write_it_decides_nothing(jobs, faulty_store):
    jobs.cluster.write("s3://dev-cluster/input", b"data")
    config = ElasticTorch(nnodes=1, spares=1, timeouts=Timeouts(node_lost=4))
    job = jobs.start(train, config, {"data": FlyteFile("s3://dev-cluster/input")})
    job.wait_for_log("] training from")
    job.pod("worker-1").wait_for_log("Health checks")
    fault = faulty_store.add("error", method="PUT")
    job.pod("worker-1").disconnect(job.pod("worker-0"))
    job.pod("worker-1").wait_for_log("Waiting for the lead")
    job.pod("worker-1").wait_for_log(WAITS)
    assert not any("verdict" in hit for hit in fault.hits)
    faulty_store.heal()
    (jobs.shared / "end").touch()
    assert job.outcome().succeeded and job.files() == {"outputs.pb"}

"""System retries that stay within the attempt, as Flyte 2's do, on the virtual clock."""

import asyncio
import dataclasses

import pytest
from flyteidl.core.execution_pb2 import ExecutionError

import virtual_faults
from flytekitplugins.multigpu import ElasticTorch, Guarded
from flytekitplugins.multigpu.coordinator.system_retries import Relaunches, SystemRetries, asks_for_system_retry
from flytekitplugins.multigpu.protocol import diagnoses
from flytekitplugins.multigpu.protocol import messages as m
from virtual_flyte2 import Flyte2Job, JobSetJob
from virtual_pod import PREFIX, Container

NEVER = 10**6
TWO = ElasticTorch(nnodes=2, max_restarts=0)
KINDS = pytest.mark.parametrize(
    ("kind", "config"),
    [(Flyte2Job, Guarded()), (Flyte2Job, ElasticTorch()), (Flyte2Job, TWO), (JobSetJob, TWO)],
    ids=["guarded", "one pod", "pytorch", "jobset"],
)


async def saves(job):
    before = job.training.saves
    await job.until(lambda: job.training.saves > before + 1 or job.was_read)
    assert not job.was_read


async def new_round(job):
    """Before its first checkpoint. False if the task has ended instead."""
    before = len(job.training.resumed)
    await job.until(lambda: len(job.training.resumed) > before or job.was_read)
    return not job.was_read


def harm(job, fault):
    pods = [each for each in job.pods.values() if isinstance(each, Container)]
    if fault == "error":
        job.fail_rank("SYSTEM", origin="system")
    for pod in pods * (fault != "error"):
        job.delete(pod) if fault == "preemption" else pod.kill()


@KINDS
@pytest.mark.parametrize("fault", ["error", "preemption", "kill"])
def test_any_number_of_retries_resume_while_there_is_progress(kind, config, fault):
    async def scenario(job):
        for _ in range(6):
            await saves(job)
            harm(job, fault)
        await saves(job)
        assert job.bucket.read(f"{PREFIX}/error.pb") is None
        assert await job.finish() is None and len(job.rounds) == 7

    kind(config).run(scenario)


@KINDS
@pytest.mark.parametrize("fault", ["error", "preemption", "kill"])
def test_a_lasting_fault_ends_as_the_users_after_three_retries(kind, config, fault):
    async def scenario(job):
        while await new_round(job):
            harm(job, fault)
        error = await job.finish()
        assert error.origin == ExecutionError.USER and len(job.rounds) == 4
        assert "3 in a row have led to no newer checkpoint (FLYTE_MULTIGPU_SYSTEM_RETRIES)" in error.message
        assert "max-node-retries" not in error.message

    kind(config).run(scenario)


@pytest.mark.parametrize("kind", [Flyte2Job, JobSetJob])
@pytest.mark.parametrize("absent", [0, 1])
def test_a_pod_that_never_starts_again_is_a_lasting_fault(kind, absent):
    async def scenario(job):
        await saves(job)
        job.pending = {absent}
        harm(job, "error")
        await job.until(lambda: job.record.verdict and not job.record.verdict.is_provisional, timeout=NEVER)
        job.pending = set()  # A JobSet waits for every pod.
        error = await job.finish()
        assert (error.code, error.origin, job.launches) == ("StartupTimeout", ExecutionError.USER, 4)

    kind(TWO).run(scenario)


def test_a_jobsets_error_names_the_pod_that_failed_and_not_those_deleted_for_it():
    async def scenario(job):
        while await new_round(job):
            job.pods[1].kill()
        error = await job.finish()
        assert (error.code, error.origin) == ("NodeLost", ExecutionError.USER)
        assert error.message.startswith("pod job-worker-1") and job.launches > 3

    JobSetJob(ElasticTorch(nnodes=2, max_restarts=9)).run(scenario)


def test_a_save_that_follows_the_verdict_is_progress():
    """Code that saves only on SIGTERM."""

    async def scenario(job):
        for step in range(1, 7):
            assert await new_round(job)
            job.lead.run(job.lead.pod.send, m.Resumed(step))
            await asyncio.sleep(0.1)
            harm(job, "preemption")
        assert await job.finish() is None

    Flyte2Job(Guarded()).run(scenario)


def test_a_snapshot_that_goes_with_its_pod_is_no_progress():
    async def scenario(job):
        while await new_round(job):
            for message in (m.Resumed(1), m.Progressed(50, is_stored=False)):
                job.lead.run(job.lead.pod.send, message)
            await asyncio.sleep(0.1)
            harm(job, "error")
        assert (await job.finish()).origin == ExecutionError.USER and len(job.rounds) == 4

    Flyte2Job(Guarded()).run(scenario)


@KINDS
@pytest.mark.parametrize("fault", ["error", "kill"])
def test_without_conditional_writes_the_retry_is_the_users(kind, config, fault):
    async def scenario(job):
        await saves(job)
        harm(job, fault)
        error = await job.finish()
        assert error.origin == ExecutionError.USER and "this attempt cannot be resumed" in error.message
        assert len(job.rounds) == 1

    kind(config, has_conditions=False).run(scenario)


def test_checkpoints_without_a_step_put_the_end_off_but_not_for_ever():
    retries, failure = SystemRetries(3, Relaunches()), diagnoses.store_outage(1)
    granted = []
    for _ in range(31):
        retries.progressed(None)
        granted.append(asks_for_system_retry(retries.charge(failure)))
    assert granted == [True] * 30 + [False]
    final = dataclasses.replace(failure, recoverable=False)
    assert retries.charge(final) is final


@pytest.mark.parametrize("kind", [Flyte2Job, JobSetJob])
def test_overlapping_faults_break_no_invariant(kind):
    fixed = [ElasticTorch(nnodes=nodes, timeouts=virtual_faults.TIMEOUTS) for nodes in (2, 3)]
    others = [ElasticTorch(timeouts=virtual_faults.TIMEOUTS), *virtual_faults.WITH_ROOM] * (kind is Flyte2Job)
    jobs = [virtual_faults.overlapping(seed, kind=kind, configs=fixed + others) for seed in range(20)]
    assert any(job.launches > 1 and job.error is None for job in jobs)

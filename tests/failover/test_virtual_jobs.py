"""Whole jobs on a virtual clock, through the real leads, followers, coordinator and store operations."""

import asyncio
import time

import pytest

import virtual_faults
from flytekitplugins.multigpu import ElasticTorch, HorovodJob, Timeouts, Worker
from flytekitplugins.multigpu.agent import record_operations
from flytekitplugins.multigpu.coordinator.record import LeadRecord
from flytekitplugins.multigpu.coordinator.term import Term
from virtual_job import Job
from virtual_pod import PREFIX

NEVER = 10**6
NODE_LOST = 30
SPARE = ElasticTorch(nnodes=2, spares=1)
MPI = HorovodJob(worker=Worker(replicas=2))


def last_round(job):
    return job.rounds[max(job.rounds)]


def has_error_file(job):
    return job.bucket.read(f"{PREFIX}/error.pb") is not None


def runs(config, **options):
    """Makes a scenario a test."""
    return lambda scenario: lambda: Job(config, **options).run(scenario)


@pytest.mark.parametrize("seed", range(3))
def test_a_job_with_room_outlives_any_faults_that_come_one_at_a_time(seed):
    assert virtual_faults.one_at_a_time(seed).faults.total() > 20


def test_overlapping_faults_break_no_invariant():
    jobs = [virtual_faults.overlapping(seed) for seed in range(40)]
    assert {None, "Preempted", "USER:ValueError"} <= {job.error and job.error.code for job in jobs}


@pytest.mark.parametrize(
    ("owner", "name", "value", "complaint"),
    [
        (Term, "may_open", lambda term, now: not term.is_leaving, "two leads act|does not rise"),
        (LeadRecord, "may_replace", lambda record, stored: True, None),
    ],
)
def test_the_simulation_finds_a_lead_that_is_not_fenced(monkeypatch, owner, name, value, complaint):
    async def scenario(job):
        await job.trains()
        job.cut_off(job.lead, 100, from_store=name == "may_open")
        job.pause(job.lead, 50)
        await asyncio.sleep(200)

    Job(ElasticTorch(nnodes="1:2")).run(scenario)
    monkeypatch.setattr(owner, name, value)
    with pytest.raises(AssertionError, match=complaint):
        Job(ElasticTorch(nnodes="1:2")).run(scenario)


@runs(ElasticTorch(nnodes=3, spares=1))
async def test_the_lowest_survivor_takes_over_in_time_and_keeps_the_account(job):
    await job.trains()
    job.lose(job.lead, NEVER)
    lost = time.monotonic()
    await job.until(lambda: len(job.rounds) == 2)
    assert NODE_LOST < time.monotonic() - lost < NODE_LOST + 6
    assert (job.lead.index, last_round(job)) == (1, [1, 2, 3])
    await job.trains()
    assert (job.record.term, job.record.handover.restarts.total) == (1, 1)
    assert await job.finish() is None


@runs(SPARE)
async def test_a_preempted_lead_hands_over_within_seconds(job):
    await job.trains()
    job.pending.add(0)
    job.delete(job.lead)
    await job.until(lambda: len(job.rounds) == 2, timeout=8)
    assert job.rounds == {0: [0, 1], 1: [1, 2]}


@runs(SPARE)
async def test_a_lead_that_the_others_cannot_reach_gives_way_although_it_has_the_store(job):
    await job.trains()
    job.cut_off(job.lead, NEVER)
    await job.trains()
    assert (last_round(job), job.record.handover.restarts.total) == ([1, 2], 1)
    assert await job.finish() is None


@runs(ElasticTorch(nnodes=2, spares=2))
async def test_pods_that_all_cannot_reach_each_other_do_not_take_turns_for_ever(job):
    await job.trains()
    for side, container in job.pods.items():
        container.side = side
    assert (await job.finish()).code == "NodeLost" and len(job.leads) == 2


@runs(SPARE)
async def test_a_job_starts_without_pod_0(job):
    job.pending.add(0)
    await job.trains()
    assert job.rounds == {0: [1, 2]}


@runs(ElasticTorch(nnodes=2, spares=1, max_restarts=2))
async def test_a_total_is_kept_from_lead_to_lead(job):
    for _ in range(3):
        await job.trains()
        job.lead.kill()
    error = await job.finish()
    assert (error.code, "max_restarts is 2" in error.message, len(job.rounds)) == ("NodeLost", True, 3)


@runs(ElasticTorch(nnodes=2))
async def test_pods_that_all_die_again_and_again_end_the_attempt(job):
    while not job.has_ended:
        await job.until(lambda: job.has_ended or any(each.pod.is_lead and not each.is_dead for each in job.everyone))
        await asyncio.sleep(0.3)
        for container in job.everyone * (not job.record.verdict):
            container.kill()
        assert len(job.leads) < 8
    assert (await job.finish()).code == "NodeLost"


@runs(ElasticTorch(nnodes=2, spares=1, timeouts=Timeouts(total=300)))
async def test_total_counts_the_time_under_earlier_leads(job):
    began = time.monotonic()
    await asyncio.sleep(250)
    job.lead.kill()
    await job.until(lambda: job.was_read)
    assert job.error.code == "TaskTimeout" and time.monotonic() - began < 350


@pytest.mark.parametrize(
    "config",
    [
        ElasticTorch(nproc_per_node=1),
        ElasticTorch(nnodes=3, max_restarts=0),
        ElasticTorch(nnodes=2, max_restarts=1),
        MPI,
    ],
    ids=["one pod", "no restarts", "one restart", "mpi"],
)
def test_suspensions_cost_nothing_even_when_the_lead_comes_back_last(config):
    async def scenario(job):
        for _ in range(6):
            await job.trains()
            job.pending = {job.indexes[0]}
            job.suspend(40)
            await asyncio.sleep(300)
            job.pending = set()
        await job.trains()
        assert not has_error_file(job) and job.record.handover.restarts.total == 0
        assert await job.finish() is None

    Job(config).run(scenario)


@runs(ElasticTorch(nnodes=2))
async def test_flytes_error_stays_until_the_resumed_job_runs(job):
    await job.trains()
    job.pending = {1}
    job.delete(job.pods[1])
    await asyncio.sleep(10)
    job.suspend(20)
    await job.until(lambda: job.record.term == 1)
    await asyncio.sleep(100)
    assert has_error_file(job)
    job.pending = set()
    await job.trains()
    assert not has_error_file(job)


@runs(ElasticTorch(nnodes=2))
async def test_a_final_verdict_is_not_undone_by_a_suspension(job):
    await job.trains()
    job.fail_rank("USER:ValueError", recoverable=False)
    job.suspend(40)
    assert (await job.finish()).code == "USER:ValueError" and len(job.rounds) == 1


@pytest.mark.parametrize("fault", ["delete", "suspend"])
@pytest.mark.parametrize("seed", range(4))
def test_sigterm_just_after_a_crash_ends_nothing(fault, seed):
    async def scenario(job):
        await job.trains()
        job.fail_rank("RankCrashed", restartable=True)
        await asyncio.sleep(0.01)
        job.delete(job.lead) if fault == "delete" else job.suspend(40)
        await job.trains()

    Job(SPARE, seed).run(scenario)


@runs(MPI)
async def test_a_launcher_that_starts_again_resumes_and_a_lost_one_ends_the_attempt(job):
    await job.trains()
    job.lead.kill()
    await job.trains()
    job.lose(job.lead, 100)
    assert (await job.finish()).code == "NodeLost"


@pytest.mark.parametrize("fault", ["lose", "suspend"])
def test_without_conditional_writes_the_attempt_ends_and_the_log_says_why(fault):
    async def scenario(job):
        await job.trains()
        job.lose(job.lead, NEVER) if fault == "lose" else job.suspend(40)
        assert (await job.finish()).code == {"lose": "NodeLost", "suspend": "Preempted"}[fault]
        assert len(job.leads) == 1 and any("no conditional write" in line for line in job.log)

    Job(SPARE, has_conditions=False).run(scenario)


@pytest.mark.parametrize("what", ["all", "writes"])
def test_ten_minutes_without_the_store_say_nothing_of_the_lead(what):
    async def scenario(job):
        await job.trains()
        job.cut_off(job.pods[2], NEVER)
        job.take_store_down(600, what)
        await job.trains()
        await asyncio.sleep(100)
        assert (await job.finish(), len(job.leads), len(job.rounds)) == (None, 1, 1)

    Job(SPARE).run(scenario)


@runs(SPARE)
async def test_a_store_that_is_slow_to_answer_says_nothing_either(job):
    await job.trains()
    job.cut_off(job.pods[2], NEVER)
    for container in job.everyone:
        container.store_latency = lambda: 6
    await asyncio.sleep(300)
    assert len(job.leads) == 1


@runs(ElasticTorch(nnodes=2))
async def test_the_records_do_not_grow_with_restarts_or_leads(job):
    sizes = []
    for _ in range(2):
        for fault in range(20):
            await job.trains()
            job.fail_rank("RankCrashed", restartable=True) if fault % 4 else job.lead.kill()
        records = job.bucket.list(record_operations.uri(PREFIX), deep=True)
        sizes.append((len(records), sum(records.values())))
    assert sizes[1][0] == sizes[0][0] and sizes[1][1] < 1.05 * sizes[0][1]

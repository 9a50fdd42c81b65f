"""What refills the restart budget, and when a world grows, on a virtual clock."""

from dataclasses import replace

import pytest

from flytekitplugins.multigpu import ElasticTorch
from flytekitplugins.multigpu.protocol import messages as m
from flytekitplugins.multigpu.protocol.failure import Failure
from simulation import Simulation

CRASH = Failure("RankCrashed", "crashed", restartable=True, rank=1)


def running(config):
    job = Simulation(config)
    for index in range(1, job.settings.job.pods):
        job.arrive(index)
    job.run_until(lambda: job.starts)
    return job


def crash_until_it_ends(config, messages_of, *, alike=False, most=50):
    """How many rounds ran, and the job's failure if it had one."""
    job = running(config)
    for round in range(most):
        for message in messages_of(round):
            job.pods[0].say(message)
        job.pods[0].say(m.RoundFailed(round, CRASH if alike else replace(CRASH, symptom=str(round))))
        job.run_until(lambda round=round: round + 1 in job.starts or job.verdicts)
        if job.verdicts:
            return len(job.starts), job.verdicts[0].failure.text()
    return len(job.starts), None


@pytest.mark.parametrize(
    ("messages_of", "rounds"),
    [
        pytest.param(lambda n: [m.Resumed(10 * n), m.Progressed(10 * n + 10)], 51, id="goes further"),
        pytest.param(lambda n: [m.Progressed(10 * n)] * (n % 3 == 0), 51, id="goes further in every third round"),
        pytest.param(lambda n: [m.Resumed(), m.Progressed()], 51, id="saves without a step"),
        pytest.param(
            lambda n: [m.Resumed(900 if n < 2 else n), m.Progressed(901 if n < 1 else n + 1)], 51, id="counts anew"
        ),
        pytest.param(lambda n: [], 4, id="saves nothing"),
        pytest.param(lambda n: [m.Resumed(10), m.Progressed(10)], 4, id="saves what it resumed from"),
        pytest.param(lambda n: [m.Progressed(10), m.Progressed(20)], 4, id="never resumes"),
        pytest.param(lambda n: [m.Progressed()], 4, id="never resumes, and saves without a step"),
    ],
)
def test_only_a_checkpoint_beyond_the_last_refills_the_default(messages_of, rounds):
    ran, text = crash_until_it_ends(ElasticTorch(nproc_per_node=2), messages_of)
    assert ran == rounds
    assert text is None if rounds > 4 else "3 restarts in a row have led to no newer checkpoint" in text


@pytest.mark.parametrize("messages_of", [lambda n: [], lambda n: [m.Progressed(n)]])
@pytest.mark.parametrize("most", [3, 7])
def test_a_number_that_was_chosen_is_a_total_and_is_granted_in_full(messages_of, most):
    ran, text = crash_until_it_ends(ElasticTorch(nproc_per_node=2, max_restarts=most), messages_of, alike=True)
    assert ran == most + 1 and f"max_restarts is {most}" in text


def test_the_default_stops_sooner_if_a_failure_repeats():
    ran, text = crash_until_it_ends(ElasticTorch(nproc_per_node=2), lambda n: [], alike=True)
    assert ran == 2 and "no progress in between" in text


def test_saves_without_a_step_do_not_keep_one_failure_coming_for_ever():
    ran, text = crash_until_it_ends(ElasticTorch(nproc_per_node=2), lambda n: [m.Resumed(), m.Progressed()], alike=True)
    assert ran < 40 and "30 times in a row" in text


def test_ranks_are_told_how_many_restarts_there_were_and_may_be():
    job = running(ElasticTorch(nproc_per_node=2))
    for round in range(5):
        job.pods[0].say(m.Progressed(round))
        job.pods[0].say(m.RoundFailed(round, CRASH))
        job.run_until(lambda round=round: round + 1 in job.starts)
    assert (job.starts[5][0].restarts, job.starts[5][0].restarts_left) == (5, 2)


def shrunk(**options):
    job = running(ElasticTorch(nnodes="1:2", **options))
    job.crash(1)
    job.run_until(lambda: 1 in job.starts)
    job.arrive(1)
    job.run_for(60)
    return job


def checkpoint(job, step, *, resumes=True):
    for message in [m.AskedForCheckpoint()] * resumes + [m.Progressed(step)]:
        job.pods[0].say(message)
    job.run_for(1)
    return job.members(max(job.starts))


def test_a_pod_that_returns_joins_at_the_next_checkpoint_and_at_no_charge():
    job = shrunk(max_restarts=1)
    assert len(job.starts) == 2
    assert checkpoint(job, 10) == [0, 1]
    assert job.starts[2][0].restarts == 1
    assert (checkpoint(job, 20), len(job.starts)) == ([0, 1], 3)


def test_code_that_would_not_resume_or_that_has_returned_is_not_stopped_to_grow():
    assert checkpoint(shrunk(), 10, resumes=False) == [0]
    job = shrunk()
    job.pods[0].say(m.RankReturned(1, 0))
    assert checkpoint(job, 10) == [0]


def test_a_job_is_not_stopped_between_two_saves_that_belong_together():
    job = shrunk()
    for message in (m.Resumed(), m.Progressed(is_whole=False)):
        job.pods[0].say(message)
    job.run_for(5)
    assert len(job.starts) == 2


def test_pods_that_are_lost_while_the_world_grows_are_the_error():
    job = running(ElasticTorch(nnodes="2:3"))
    job.crash(2)
    job.run_until(lambda: 1 in job.starts)
    job.arrive(2)
    job.settle()
    for message in (m.AskedForCheckpoint(), m.Progressed(1)):
        job.carry_out(job.coordinator.received(job.now, 0, message))
    for index in (1, 2):
        job.crash(index)
        job.carry_out(job.coordinator.disconnected(job.now, index))
    failure = job.run_to_verdict().failure
    assert failure.code == "NodeLost" and "worker-1 (it was there, but its connection closed)" in failure.summary


def test_a_pod_that_comes_and_goes_waits_longer_each_time():
    job, steps, waits = running(ElasticTorch(nnodes="1:2")), iter(range(10**6)), []
    for _ in range(4):
        job.crash(1)
        job.run_for(1)
        job.arrive(1)
        came = job.now
        while checkpoint(job, next(steps)) == [0]:
            pass
        waits.append(round((job.now - came) / 60))
    assert waits == [0, 2, 4, 8]

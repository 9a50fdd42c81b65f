"""Which of a round's failures leads, and how long the other ranks are heard."""

import weakref
from dataclasses import replace

import pytest

from flytekitplugins.multigpu.coordinator.round import WAIT_FOR_CAUSE, CurrentRound
from flytekitplugins.multigpu.hangs.core.reports import RankState, RankStatesReply, StackGroup, Wait
from flytekitplugins.multigpu.protocol.actions import Send, Wake
from flytekitplugins.multigpu.protocol.failure import Failure
from flytekitplugins.multigpu.protocol.messages import PodAssignment, RankFinished

SHUTDOWN = 25.0


def round_of(pods, slots=1):
    return CurrentRound(0, {i: PodAssignment(i, f"p{i}", "", i * slots, slots) for i in range(pods)}, 0, 0.0)


def raised(rank, text, provenance="own", line=None, **fields):
    summary, line = f"rank {rank} on pod p{rank} raised {text}", line or f"line of {text}"
    return Failure(
        "USER", summary, "", line, f"trace of {text}", rank=rank, symptom=text, provenance=provenance, **fields
    )


def crashed(rank):
    return Failure("RankCrashed", f"rank {rank} was killed", restartable=True, rank=rank)


def lost_a_peer(rank, **fields):
    return replace(
        raised(rank, f"Error: closed {rank}", "", "the barrier"), role="bystander", restartable=True, **fields
    )


def after(*failures, pods=4):
    round = round_of(pods)
    for failure in failures:
        round.fail(failure, 0.0)
    return round


def seconds_heard(round):
    return next(step / 10 for step in range(1000) if round.cause_is_known(step / 10, SHUTDOWN))


@pytest.mark.parametrize(
    ("failures", "seconds"),
    [
        ([crashed(1)], 0),
        ([lost_a_peer(0), crashed(1)], 0),
        ([raised(1, "E: x")], 0.5),
        ([raised(1, "E: x"), *map(lost_a_peer, (0, 2, 3))], 0),
        ([raised(1, "E: x", "unclear", restartable=True)], 1),
        ([raised(1, "E: x", "unclear")], 2.5),
        ([raised(1, "E: x", "told")], WAIT_FOR_CAUSE),
        ([raised(rank, "E: x", "told") for rank in range(3)], SHUTDOWN),
        ([raised(1, "E: x", "told"), crashed(2)], 0),
    ],
)
def test_ranks_are_heard_for_as_long_as_the_evidence_asks(failures, seconds):
    assert seconds_heard(after(*failures)) == seconds


def test_the_coordinator_is_woken_once_when_the_moment_is_over():
    round = after(raised(1, "E: x"))
    assert (round.advance_hearing(0.0), round.advance_hearing(0.1)) == ([Wake(0.5)], [])


@pytest.mark.parametrize(
    ("failures", "leader"),
    [
        ([raised(0, "A: stop", "told"), raised(1, "B: bad", "unclear")], 1),
        ([raised(0, "A: stop", "bare"), raised(1, "B: bad", "unclear")], 1),
        ([raised(0, "TypeError: None"), raised(1, "B: bad", "kept")], 1),
        ([raised(0, "A: giving up: record 7 has no label"), raised(1, "B: record 7 has no label")], 1),
        ([*(raised(r, f"A: halt {r}", "unclear", "one line") for r in (0, 1, 2)), raised(3, "B: bad", "unclear")], 3),
        ([raised(0, "A: see 2", "told"), raised(2, "A: see 2", "own", blames=(2,)), raised(1, "A: see 2", "told")], 2),
        ([raised(3, "A: same"), raised(1, "A: same"), raised(2, "A: same")], 1),
        # With no evidence against it, the first stays the cause.
        ([raised(2, "A: bad config", "unclear"), raised(1, "FileNotFoundError: of that")], 2),
        ([raised(2, "A: bad", "unclear"), crashed(1)], 2),
        ([crashed(2), raised(1, "B: bad", "kept")], 2),
    ],
)
def test_the_evidence_picks_the_leader(failures, leader):
    assert after(*failures).diagnosis().rank == leader


def test_each_different_exception_is_shown_with_its_ranks():
    failures = [raised(r, "A: stop", "told") for r in (0, 1)] + [raised(r, "B: bad", "kept") for r in (2, 3)]
    text = after(*failures, raised(4, "C: other"), lost_a_peer(5), pods=6).diagnosis().text()
    assert text.startswith("rank 2 on pod p2 raised B: bad")
    for part in ("same happened on rank 3", "on ranks 0-1: ", "A: stop", "Also, rank 4 ", "trace of C: other"):
        assert part in text
    assert "closed" not in text


def test_a_passed_on_error_that_stands_alone_points_to_the_ranks_that_raised_nothing():
    assert "See the log of rank 1." in after(raised(0, "A: stop", "told"), pods=2).diagnosis().headline()


def test_8000_different_exceptions_take_little_memory_and_lose_no_cause():
    round = round_of(1000, 8)
    held = weakref.WeakSet()
    for rank in range(8000):
        round.fail(failure := raised(rank, f"E: {rank}", "kept" if rank == 7000 else "unclear"), 0.0)
        held.add(failure)
    failure = round.diagnosis()
    assert (failure.rank, len(held) < 50, len(failure.headline()) < 2000) == (7000, True, True)
    assert "For the errors of ranks 5-6999, 7001-7999" in failure.text()


def answer(round, now, stacks, states=()):
    """Every pod that `stacks` has an entry for replies."""
    for request in (action for action in round.advance_hearing(now) if isinstance(action, Send)):
        if (rank := request.index) in stacks:
            state = next((state for state in states if state.rank == rank), RankState(rank, 9, 9))
            round.heard(rank, RankStatesReply(0, request.message.number, (state,), tuple(stacks[rank])))


def at(rank, line, **fields):
    return [StackGroup((rank,), f"  {line}", line, **fields)]


def test_a_timeout_names_the_rank_that_was_not_waiting():
    round = after(lost_a_peer(0, timed_out=True))
    on_gpu = RankState(2, 9, 9, waits=(Wait("collective", "a NCCL operation", spins="gpu"),))
    stacks = {0: [], 1: at(1, "barrier", awaits="peers"), 2: at(2, "loss.item()"), 3: at(3, "build_index")}
    answer(round, 0.0, stacks, [on_gpu, RankState(3, 9, 0, work="CPU")])
    failure = round.diagnosis()
    assert (failure.code, failure.rank, failure.location, failure.restartable) == ("RankHung", 3, "build_index", False)
    assert failure.summary.startswith("rank 3 on pod p3 had not arrived and was still busy when rank 0 gave up")
    assert seconds_heard(round) == 1


def test_a_rank_that_arrives_just_too_late_is_still_the_absent_one():
    round = after(lost_a_peer(0, timed_out=True), pods=2)
    answer(round, 0.0, {0: [], 1: at(1, "build_index")})
    round.fail(lost_a_peer(1), 0.3)
    assert (round.diagnosis().rank, round.diagnosis().location) == (1, "build_index")


def test_a_timeout_yields_to_the_loss_of_a_pod_that_does_not_answer():
    round = after(lost_a_peer(0, timed_out=True), pods=2)
    answer(round, 0.0, {0: []})
    assert seconds_heard(round) == SHUTDOWN
    assert "rank 1 on pod p1: its pod did not answer" in round.diagnosis().detail
    round.fail(Failure("NodeLost", "lost"), 20.0)
    assert round.diagnosis().code == "NodeLost"


def test_a_timeout_with_nobody_missing_gives_each_ranks_line():
    other = replace(lost_a_peer(1, timed_out=True), location="the broadcast")
    text = after(lost_a_peer(0, timed_out=True), other, pods=2).diagnosis().headline()
    assert text.startswith("No rank was missing")
    assert "rank 0 was at the barrier" in text and "rank 1 was at the broadcast" in text


def test_a_timeout_over_a_rank_that_has_returned_says_so():
    round = round_of(2)
    round.finish(RankFinished(0, 1))
    round.fail(lost_a_peer(0, timed_out=True), 0.0)
    assert round.diagnosis().summary.startswith("rank 1 on pod p1 returned from the task")


def test_a_silent_rank_is_looked_at_only_if_no_cause_follows():
    round = after(lost_a_peer(0), pods=2)
    assert round.advance_hearing(0.0) == [Wake(0.5)]
    answer(round, 0.5, {0: [], 1: at(1, "upload_logs")})
    assert "rank 1 on pod p1 is at upload_logs" in round.diagnosis().headline()

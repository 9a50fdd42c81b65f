"""The analysis and the watch, on states alone. NCCL's counters are given the shape that they have on a GPU."""

import math
import random
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flytekitplugins.multigpu import ElasticTorch, Timeouts
from flytekitplugins.multigpu.hangs.core import reports
from flytekitplugins.multigpu.hangs.core.analysis import assess
from flytekitplugins.multigpu.hangs.core.reports import RankState, Section, StackGroup, StallHeartbeat, Wait, pack_ranks
from flytekitplugins.multigpu.hangs.core.watch import HangWatch
from flytekitplugins.multigpu.protocol import wire
from flytekitplugins.multigpu.protocol.actions import Log, ReportAction, Send
from flytekitplugins.multigpu.protocol.messages import PodAssignment
from flytekitplugins.multigpu.settings.platform import resolve
from flytekitplugins.multigpu.settings.timeouts import ResolvedTimeouts

TIMEOUTS = ResolvedTimeouts()


def nccl(enqueued, completed, group="world", members="", still=400):
    wait = Wait("collective", "a NCCL operation", group, members, completed + 1, "gpu")
    return RankState(0, still, still, waits=(wait,) * (enqueued > completed), entered={group: enqueued})


def ranked(*states):
    return [replace(state, rank=rank) for rank, state in enumerate(states)]


def verdict(*states, timeouts=TIMEOUTS, chosen=()):
    finding = assess(ranked(*states), timeouts, chosen)
    return (finding.timeout_name, finding.cause, finding.culprits) if finding.overdue else None


def receiving(peer):
    return RankState(0, 400, 400, waits=(Wait("transfer", "recv", members=str(peer)),))


IDLE = RankState(0, 400, 400)
MOVING = RankState(0)


def test_ranks_that_enqueued_far_ahead_wait_for_the_one_that_did_not():
    assert verdict(nccl(140, 99), nccl(99, 99), nccl(105, 99)) == ("hang", "absent", (1,))


def test_unequal_queues_behind_one_collective_are_the_network():
    assert verdict(nccl(140, 99), nccl(100, 99), nccl(105, 100)) == ("hang", "network", (0, 1, 2))


def test_blame_follows_the_waits_through_a_mesh():
    tensor_parallel = nccl(8, 7, "tp", "2,3")
    assert verdict(nccl(5, 4), nccl(5, 4), tensor_parallel, IDLE) == ("hang", "absent", (3,))
    assert verdict(IDLE, receiving(0), receiving(1), receiving(2)) == ("hang", "absent", (0,))


def test_waits_in_a_circle_are_a_mismatch():
    assert verdict(nccl(5, 4), nccl(5, 4), nccl(1, 0, "dp", "1,2")) == ("hang", "mismatch", (2,))
    assert verdict(receiving(1), receiving(0)) == ("hang", "mismatch", (0, 1))


def test_a_member_that_did_its_part_is_not_blamed():
    assert verdict(nccl(5, 5), nccl(5, 4), nccl(4, 4)) == ("hang", "absent", (2,))


def test_a_working_rank_has_until_collective():
    busy = replace(IDLE, quiet=0.5, since_lone_work=0.5)
    assert verdict(nccl(5, 4), busy, IDLE) is None
    assert verdict(nccl(5, 4, still=1801), busy, IDLE) == ("collective", "working", (1,))


def test_a_sleeper_may_wait_for_lone_work_outside_its_group_but_not_for_ordinary_steps():
    pair = nccl(5, 4, "pair", "0,1")
    assert verdict(pair, IDLE, replace(IDLE, quiet=1, since_lone_work=1)) is None
    assert verdict(pair, IDLE, MOVING) == ("hang", "absent", (1,))


def test_a_librarys_longer_timeout_spares_work_but_not_idleness():
    def patient(still):
        return RankState(0, still, still, waits=(Wait("collective", "barrier", number=1, allowance=7200),))

    assert verdict(patient(7000), MOVING) is None
    assert verdict(patient(7195), MOVING) == ("collective", "working", (1,))
    assert verdict(patient(400), IDLE) == ("hang", "absent", (1,))


def within_own_timeout(still, kind="collective", members=""):
    wait = Wait(kind, "barrier", "own", members, 1, allowance=7200, is_authors=True)
    return RankState(0, still, still, waits=(wait,), joined=kind != "join")


def test_the_authors_timeout_replaces_each_limit_that_the_task_has_not_set():
    idle = RankState(0, 8000, 8000)
    assert verdict(within_own_timeout(7100), idle) is None
    assert verdict(within_own_timeout(7195), idle) == ("hang", "absent", (1,))
    assert assess(ranked(within_own_timeout(7195), idle), TIMEOUTS).own_timeout == 7200
    assert verdict(within_own_timeout(301), idle, chosen={"hang"}) == ("hang", "absent", (1,))
    assert verdict(within_own_timeout(7100), MOVING, chosen={"hang"}) is None
    assert verdict(within_own_timeout(1801), MOVING, chosen={"collective"}) == ("collective", "working", (1,))
    late = replace(idle, joined=False)
    assert verdict(within_own_timeout(7100, "join"), late) is None
    assert verdict(within_own_timeout(1801, "join"), late, chosen={"startup"}) == ("startup", "absent", (1,))


def test_the_authors_timeout_covers_those_who_wait_in_turn_but_no_other_group():
    assert verdict(within_own_timeout(400, members="0,1"), IDLE, receiving(0)) is None
    assert verdict(within_own_timeout(400, members="0,1"), IDLE, receiving(3), IDLE) == ("hang", "absent", (3,))


def test_a_side_threads_wait_can_show_a_hang_but_excuses_none():
    def aside(seconds, group="world"):
        return replace(IDLE, waits=(Wait("collective", "all_reduce", group, number=5),), side_still=seconds)

    assert verdict(aside(301), IDLE) == ("hang", "absent", (1,))
    assert verdict(aside(10), IDLE) is None
    assert verdict(nccl(5, 4, "pair"), aside(0.5)) == ("hang", "absent", (1,))
    assert verdict(replace(aside(0.5), still=1801, quiet=1801), RankState(0, 1801, 1801))[0] == "idle"


def test_a_send_that_its_receiver_waits_for_is_the_networks_fault():
    sending = RankState(0, 400, 400, waits=(Wait("transfer", "send", members="1"),))
    assert verdict(sending, receiving(0)) == ("hang", "network", (0, 1))


def test_a_rank_that_works_on_after_an_asynchronous_call_is_not_stuck_in_it():
    on_gloo = RankState(0, 400, 400, waits=(Wait("collective", "all_reduce", number=5),))
    assert verdict(replace(on_gloo, quiet=1, runs_on=True), on_gloo) is None
    assert verdict(replace(on_gloo, quiet=1), on_gloo) == ("hang", "network", (0, 1))
    assert verdict(replace(nccl(5, 4), quiet=1), nccl(5, 4)) is None  # Its children compile, for instance.


def test_a_collective_that_is_queued_behind_another_groups_is_not_the_networks_fault():
    def waiting(*groups, still=400):
        waits = tuple(nccl(5, 4, f"group {members}", members).waits[0] for members in groups)
        return RankState(0, still, still, waits=waits)

    mesh = waiting("0,1", "1,3"), waiting("2,3", "0,2", still=410), waiting("2,3", "1,3", still=410)
    assert verdict(replace(IDLE, quiet=0.5), *mesh) is None
    assert verdict(IDLE, *mesh) == ("hang", "absent", (0,))


def test_equal_limits_leave_an_idle_rank_a_hang():
    timeouts = ResolvedTimeouts(hang=300, collective=300)
    assert verdict(nccl(5, 4, still=300), replace(IDLE, quiet=299), timeouts=timeouts) is None
    assert verdict(nccl(5, 4, still=301), replace(IDLE, quiet=300), timeouts=timeouts)[0] == "hang"


@pytest.mark.parametrize("wait", [Wait("join", "hvd.init"), Wait("call", "all_reduce", spins="cpu")])
def test_a_rank_that_has_not_joined_has_until_startup_and_longer_if_it_works(wait):
    timeouts = ResolvedTimeouts(startup=500)

    def after(seconds, quiet):
        waiter = RankState(0, seconds, seconds, waits=(wait,), joined=wait.kind == "call")
        return verdict(waiter, RankState(0, seconds, quiet, joined=False), timeouts=timeouts)

    assert [after(499, 499), after(1799, 1)] == [None, None]
    assert [after(501, 400), after(1801, 1)] == [("startup", "absent", (1,)), ("startup", "working", (1,))]


def test_a_section_replaces_the_limits_and_its_end_starts_them_anew():
    waiter = nccl(5, 4, still=3000)
    inside = RankState(0, 3000, 3000, section=Section("evaluation", 3600, 3000), since_section=0)
    assert verdict(waiter, inside) is None
    assert verdict(waiter, replace(inside, section=Section("evaluation", 2000, 3000)))[0] == "section"
    assert verdict(waiter, replace(inside, section=None, since_section=299)) is None
    assert verdict(waiter, replace(inside, section=None, since_section=301))[0] == "hang"


def test_everyone_idle_and_a_stopped_one_among_them():
    idle = RankState(0, 1801, 1801)
    assert verdict(idle, replace(idle, quiet=1700)) is None
    assert verdict(idle, replace(idle, condition="finished"), idle) == ("idle", "idle", (0, 2))
    assert verdict(idle, replace(idle, condition="stopped")) == ("idle", "idle", (1,))


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.integers(2, 12), st.integers())
def test_the_root_of_any_tree_of_waits_is_the_culprit_unless_it_works(size, seed):
    draw = random.Random(seed)
    root, *others = order = draw.sample(range(size), size)
    states = {root: IDLE}
    for place, rank in enumerate(others, start=1):
        peer = draw.choice(order[:place])
        states[rank] = draw.choice([receiving(peer), nccl(9, 3, f"group-{rank}", pack_ranks([rank, peer]))])
    assert verdict(*(states[rank] for rank in range(size))) == ("hang", "absent", (root,))
    states[root] = replace(IDLE, quiet=draw.uniform(0, 299))
    assert verdict(*(states[rank] for rank in range(size))) is None


@settings(derandomize=True, deadline=None)
@given(st.sets(st.integers(0, 40), min_size=1))
def test_members_survive_packing(ranks):
    assert list(reports.unpack_ranks(pack_ranks(ranks))) == sorted(ranks)


class Watched:
    """A watch over pods whose last rank is stuck, and whose other ranks wait for it."""

    def __init__(self, pods, slots=1, total=math.inf, **options):
        self.assignments = tuple(
            PodAssignment(index, f"pod-{index}", "", index * slots, slots) for index in range(pods)
        )
        self.last = pods * slots - 1
        config = ElasticTorch(timeouts=Timeouts(total=total), **options)
        self.watch = HangWatch(resolve(config.request(), {}), 0, self.assignments, 0.0, total)

    def states(self, assignment, still):
        return tuple(replace(nccl(4 + (r != self.last), 4, still=still), rank=r) for r in assignment.ranks)

    def pulse(self, now, still):
        for assignment in self.assignments:
            self.watch.handle(now, assignment.index, StallHeartbeat(states=self.states(assignment, still)))

    def answer(self, now, asked, still, skip=()):
        actions = []
        for send in asked:
            assert isinstance(send, Send)
            assignment = self.assignments[send.index]
            stacks = tuple(StackGroup((r,), f"  stack {r}\n" * 50, f"train.py:{r}") for r in assignment.ranks)
            testimony = reports.RankStatesReply(0, send.message.number, self.states(assignment, still), stacks)
            if assignment.index not in skip:
                actions += self.watch.handle(now, assignment.index, wire.decode(wire.encode(testimony)))
        return [action for action in actions if not isinstance(action, ReportAction)]


def test_a_warning_comes_once_and_then_the_verdict():
    job, warnings = Watched(2), []
    job.pulse(10, still=10.0)
    for now in range(11, 400):
        warnings += [(now, action) for action in job.answer(now, job.watch.tick(now), float(now))]
        if job.watch.failure:
            break
    ((warned_at, warning),) = warnings
    assert (warned_at, now) == (150, 300) and isinstance(warning, Log)
    assert warning.text.splitlines()[1].startswith("rank 1 on pod pod-1 never arrived")
    assert (job.watch.failure.rank, job.watch.failure.location, job.watch.failure.restartable) == (
        1,
        "train.py:1",
        True,
    )


def test_old_pulses_and_a_pod_that_does_not_answer_kill_nothing():
    job = Watched(2)
    job.pulse(400, still=400.0)
    for now in range(400, 700):
        job.answer(now, job.watch.tick(now), 400.0, skip=[0])
    assert job.watch.failure is None
    for now in range(700, 800):
        job.answer(now, job.watch.tick(now), 0.0)
    assert job.watch.failure is None


def test_total_does_not_wait_long_for_a_pod_even_when_only_reporting():
    job = Watched(2, total=50, report_only=True)
    job.answer(50, job.watch.tick(50), 1.0, skip=[1])
    job.watch.tick(56)
    assert job.watch.failure.code == "TaskTimeout" and job.watch.failure.location == "train.py:0"
    assert "rank 1 on pod pod-1: its pod did not answer" in job.watch.failure.detail


def test_the_error_stays_short_with_8000_ranks_in_8000_places():
    job = Watched(1000, slots=8)
    job.pulse(400, still=400.0)
    job.answer(400, job.watch.tick(400), 400.0)
    failure = job.watch.failure
    assert failure.summary.startswith("rank 7999 on pod pod-999 never arrived")
    assert len(failure.headline()) < 600 and len(failure.text()) < 8000

"""The rules for when a pod exits, without processes."""

import asyncio
import time
from types import SimpleNamespace

import pytest

from flytekitplugins.multigpu.adapters.clusters import CLUSTERS, Local
from flytekitplugins.multigpu.adapters.kubeflow import pytorch_job
from flytekitplugins.multigpu.adapters.kubeflow.pytorch_job import QUIET_TIME, AllPresent, turn
from flytekitplugins.multigpu.agent import ending
from flytekitplugins.multigpu.agent.exit_timing import ExitTiming
from flytekitplugins.multigpu.agent.identity import Identity
from flytekitplugins.multigpu.protocol.messages import Verdict
from flytekitplugins.multigpu.protocol.roster import Roster
from flytekitplugins.multigpu.settings import platform
from flytekitplugins.multigpu.settings.job import VERDICT_TIME, JobRequest


def settings(layout="pytorch"):
    return platform.resolve(JobRequest("torch", layout, min_pods=2, max_pods=3), {})


def join(roster, index, now):
    return roster.add(Identity(index, f"job-worker-{index}").hello("", ""), now)


class Lead:
    """`announce_and_exit` on a clock that only its own sleeping moves. `events` are by the second."""

    def __init__(self, monkeypatch, present, layout="pytorch", is_local=False):
        self.now, self.events, self.told, self.exited = 0.0, {}, [], None
        self.roster = Roster(settings().job)
        for index in present:
            join(self.roster, index, self.now)
        identity = Identity(0, "job-worker-0", is_local=is_local)
        self.pod = SimpleNamespace(settings=settings(layout), identity=identity, exit_timing=ExitTiming())
        self.pod.cluster = Local(0, is_one_pod=False) if is_local else CLUSTERS[layout]()
        self.pod.exit = lambda code: setattr(self, "exited", (self.now, code))
        monkeypatch.setattr(pytorch_job, "time", SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr(pytorch_job, "asyncio", SimpleNamespace(sleep=self._sleep))

    async def _sleep(self, seconds):
        self.now += seconds
        self.events.pop(int(self.now), time.time)()

    def exits_after(self):
        asyncio.run(ending.announce_and_exit(self.pod, Verdict(), self.roster, self.told.append))
        assert self.exited[1] == 0
        return pytest.approx(self.exited[0], abs=0.2)


def test_an_undisturbed_job_exits_at_once_and_together(monkeypatch):
    lead = Lead(monkeypatch, [0, 1, 2])
    assert lead.exits_after() == 0
    assert lead.told == [AllPresent(), Verdict()]


@pytest.mark.parametrize("kind", [{"layout": "mpi"}, {"layout": "single"}, {"is_local": True}])
def test_only_a_pytorch_job_ever_waits(monkeypatch, kind):
    assert Lead(monkeypatch, [0], **kind).exits_after() == 0


@pytest.mark.parametrize("harm", ["absent", "leaving", "silent"])
def test_where_a_pod_may_be_terminating_the_lead_goes_first_and_late(monkeypatch, harm):
    lead = Lead(monkeypatch, [0, 1])
    if harm != "absent":
        join(lead.roster, 2, -60 if harm == "silent" else 0).leaving = harm == "leaving"
    assert lead.exits_after() == QUIET_TIME
    assert lead.told == [Verdict()]


def test_each_event_begins_the_wait_anew(monkeypatch):
    lead = Lead(monkeypatch, [0, 1])
    lead.events = {2: lambda: setattr(lead.roster.members[1], "leaving", True), 4: lambda: lead.roster.members.pop(1)}
    assert lead.exits_after() == 4 + QUIET_TIME


def test_endless_events_do_not_keep_the_job(monkeypatch):
    lead = Lead(monkeypatch, [0])
    lead.events = dict.fromkeys(range(100), lambda: join(lead.roster, 1, lead.now))
    assert lead.exits_after() == pytorch_job.LONGEST_WAIT_FOR_QUIET


def test_the_lead_exits_within_its_grace_period(monkeypatch):
    lead = Lead(monkeypatch, [0])
    lead.pod.exit_timing.sigterm_at = 2 - settings().timeouts.shutdown - VERDICT_TIME
    assert lead.exits_after().expected < 1


def test_pods_that_are_not_cleared_take_turns():
    turns = [turn(ExitTiming(verdict_at=0), settings(), index) for index in (0, 1, 2, 4000)]
    assert turns == [QUIET_TIME, 2 * QUIET_TIME, 3 * QUIET_TIME, 11 * QUIET_TIME]


def test_sigterm_ends_the_wait_for_a_turn_but_is_an_event_itself():
    grace = settings().timeouts.shutdown + VERDICT_TIME
    assert turn(ExitTiming(sigterm_at=2, verdict_at=0), settings(), 9) == 2 + QUIET_TIME
    assert turn(ExitTiming(sigterm_at=0, verdict_at=grace - 3), settings(), 9) < grace - 1

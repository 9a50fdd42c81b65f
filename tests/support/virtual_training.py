"""The ranks of a virtual job: they step together, and save and resume through the real checkpoint series."""

import collections
from pathlib import Path

from flytekitplugins.multigpu.checkpoints.core.attempts import Attempt
from flytekitplugins.multigpu.checkpoints.core.format import Listing, Name
from flytekitplugins.multigpu.checkpoints.core.series import Series
from flytekitplugins.multigpu.hangs.core.reports import WORLD, RankState, Wait
from flytekitplugins.multigpu.protocol import messages as m
from flytekitplugins.multigpu.protocol.failure import Failure
from virtual_pod import PREFIX

SAVE_EVERY = 3


class Round:
    def __init__(self, start):
        self.number, self.size = start.round, start.world_size
        self.ranks, self.ended = {}, set()
        self.series = Series(Attempt("memory://checkpoints"), start.round, "pod", Path())
        self.step = self.hung = None
        self.still = 0

    def runs(self, container):
        return container.runner.start and container.runner.start.round == self.number and container not in self.ended


class Training:
    def __init__(self, job):
        self._job = job
        self.rounds = {}
        self.may_finish = False
        self.finished = set()
        """The rounds in which every rank really did."""
        self.saves = 0
        self.resumed = {}
        self._saved = collections.defaultdict(int)

    def joined(self, container, start):
        self.rounds.setdefault(start.round, Round(start)).ranks[start.assignment.first_rank] = container

    @property
    def current(self):
        return self.rounds[max(self.rounds)] if self.rounds else None

    def tick(self):
        """A second passes."""
        for round in list(self.rounds.values()):
            running = {rank: each for rank, each in round.ranks.items() if round.runs(each)}
            first = next(iter(running.values()), None)
            in_step = [c for r, c in running.items() if r != round.hung and not c.is_paused and c.reaches(first)]
            if not running and len(round.ranks) == round.size:
                del self.rounds[round.number]
            elif len(in_step) == round.size:
                self._step(round)
            else:
                self._stall(round, running)

    def fail(self, round, rank, failure):
        container = round.ranks[rank]
        round.ended.add(container)
        container.run(container.pod.send, m.RoundFailed(round.number, failure))

    def _step(self, round):
        round.still, first = 0, round.ranks[0]
        for container in round.ranks.values():
            container.runner.state = None
        if not all(container.has_store for container in round.ranks.values()):
            return
        if round.step is None:
            self._resume(round)
        round.step += 1
        if round.step % SAVE_EVERY == 0:
            name = Name(round.number, 0, round.step)
            round.series.complete(name, Listing(name=str(name)))
            round.series.prune(keep_pin=False)
            self._saved[round.number], self.saves = round.step, self.saves + 1
            first.run(first.pod.send, m.Progressed(round.step))
        elif self.may_finish:
            self._job.bucket.put(uri := f"{PREFIX}/held-{round.number}", b"%d" % round.number)
            self.finished.add(round.number)
            for rank, container in round.ranks.items():
                round.ended.add(container)
                outputs = m.HeldOutputs(uri, "outputs.pb") if rank == 0 else None
                container.run(container.pod.send, m.RankFinished(round.number, rank, outputs))

    def _resume(self, round):
        name, first = Name.parse(round.series.pin().name), round.ranks[0]
        self.resumed[round.number] = round.step = name.step if name else 0
        newest = max((number for number in self._saved if number < round.number), default=None)
        is_superseded = any(number > round.number for number in self._saved)
        assert is_superseded or round.step == self._saved.get(newest, 0), f"round {round.number} lost a checkpoint"
        first.run(first.pod.send, m.Resumed(round.step) if name else m.AskedForCheckpoint())

    def _stall(self, round, running):
        round.still += 1
        gone = [each for each in round.ranks.values() if not round.runs(each)]
        for rank, container in running.items():
            if rank != round.hung and round.number not in self.finished and any(map(container.reaches, gone)):
                lost = Failure("USER:RuntimeError", "connection reset", restartable=True, role="bystander", rank=rank)
                self.fail(round, rank, lost)
            waits = () if rank == round.hung else (Wait("collective", "all_reduce", number=2),)
            container.runner.state = RankState(
                rank, round.still, round.still, waits=waits, entered={WORLD: 1 + len(waits)}
            )

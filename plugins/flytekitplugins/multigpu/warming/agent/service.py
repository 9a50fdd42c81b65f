"""Decides when a pod loads what its ranks import, and shares what it has learnt with the pods that have none."""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import time
from pathlib import Path

from ...agent.context import Pod
from ...agent.ranks import Rank
from ...agent.service import Service
from ...protocol import wire
from ...protocol.failure import Failure
from ...protocol.messages import Ready, RoundFailed, Start
from ...storage.errors import StoreError
from ...system import memory
from ..core.messages import PAUSE_FILE, RECORD_FILE, RECORD_VARIABLE, Plan, StaleImport
from .expectation import expected_modules
from .knowledge import Knowledge, RecordReader
from .servers import Servers

CODE = "StaleImport"
_PLAN = "imports.json"
# A job that ends sooner would pay for the loading, and never gain from it. So it waits for more rounds than these, or
# for a longer one. By whether the task imports libraries of its own choice.
_WORTH_IT_AFTER = {True: (1, 5.0), False: (3, 60.0)}
_SHORTEST_PAUSE = 0.5
_LONGEST_PAUSE = 5.0
_LONGEST_WAIT_FOR_A_PLAN = 30.0
_SPARE_MEMORY = 512 * 2**20
# Later rounds do not hold the loading up, or a job whose rounds are all short would never be warm.
_ROUNDS_THAT_GO_FIRST = 2
# A restart's health checks, and its meeting point.
_HELPERS = 2


class Warming(Service):
    def __init__(self, pod: Pod) -> None:
        super().__init__(pod)
        self._knowledge = Knowledge()
        self._servers = Servers(pod, self._knowledge)
        self._is_on = False
        self._start: Start | None = None
        self._readers: list[RecordReader] = []
        self._rounds = 0
        self._round_began = self._last_import = time.monotonic()
        self._loading: asyncio.Task[None] | None = None
        self._forking: asyncio.Task[None] | None = None
        self._slots = 0
        self._wake = asyncio.Event()
        self._wanted: set[str] = set()
        """What no loading has tried yet."""
        self._shared = Plan()

    async def pod_prepared(self, ready: Ready) -> None:
        pod = self.pod
        can_fork = pod.spawner.can_fork and not (pod.code_needs_fresh_process or pod.spawner.task_server)
        self._is_on = can_fork and pod.identity.hosts_ranks and pod.settings.max_restarts > 0
        if not self._is_on:
            return
        pod.code_environment[RECORD_VARIABLE] = "1"
        self._slots = ready.slots
        module = pod.invocation.task_module
        if module and pod.settings.job.launcher != "single" and self._forks_ranks:
            search_path = {**os.environ, **pod.code_environment}.get("PYTHONPATH", "").split(os.pathsep)
            roots = [Path(entry) for entry in (*filter(None, search_path), ".")]
            self._servers.expected = await asyncio.to_thread(expected_modules, module, roots)
            if self._servers.expected:
                await self._servers.renew(is_urgent=True)
        pod.background(self._keep_warm())
        if pod.settings.job.pods > 1:
            pod.background(self._follow_other_pods())

    @property
    def _forks_ranks(self) -> bool:
        return not (self.pod.spawner.lacks_early_variables or self.pod.spawner.has_unseen_script)

    def round_started(self, start: Start, ranks: list[Rank]) -> None:
        self._start, self._rounds = start, self._rounds + 1
        self._readers = [RecordReader(rank.directory / RECORD_FILE) for rank in ranks]
        self._round_began = self._last_import = time.monotonic()
        if self._loading:
            self._hold_up(self._rounds <= _ROUNDS_THAT_GO_FIRST)
        self._wake.set()
        if (
            self._rounds > 1 and self._shared == Plan()
        ):  # The pod that came first until now may have gone before it shared anything.
            self._share()

    def from_rank(self, rank: Rank, message: wire.Message) -> None:
        if not isinstance(message, StaleImport) or self._start is None:
            return
        reason = f"reads {message.variable}, which the task's code sets first"
        # Each time one more module is left out, and without a warm server there is no next time.
        self._knowledge.left_out[message.module] = reason
        self._knowledge.rank_variables.add(message.variable)
        self._wanted.update(self._servers.held)
        self._drop_server()
        summary = (
            f"rank {rank.number} has set {message.variable}, which {message.module} read when it was loaded ahead."
        )
        failure = Failure(CODE, summary, restartable=True, charged=False, rank=rank.number, pod=self.pod.identity.name)
        self.pod.send(RoundFailed(self._start.round, failure))

    async def round_ended(self, deadline: float) -> None:
        if self._forking:
            self._forking.cancel()
        if self._is_on:
            self._read_records()
            self._readers = []

    async def _keep_warm(self) -> None:
        while not self._servers.has_given_up:
            self._wake.clear()
            self._read_records()
            self._decide()
            calm = 0 if self._loading else time.monotonic() - self._last_import
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._wake.wait(), min(max(_SHORTEST_PAUSE, calm / 10), _LONGEST_PAUSE))

    def _read_records(self) -> None:
        knowledge = self._knowledge
        if [reader for reader in self._readers if reader.read(knowledge)]:
            self._last_import = time.monotonic()
        knowledge.rank_variables |= self.pod.spawner.rank_variables
        if self.pod.spawner.has_unseen_script and knowledge.torch_had_the_pods_variables():
            self.pod.spawner.has_unseen_script = False
        if self._loading:  # What it will hold is not known yet.
            return
        news, knowledge.news = knowledge.news, set()
        self._wanted.update(filter(knowledge.is_wanted, news - self._servers.held))
        if news & self._servers.held:  # They were judged by less than is known now.
            self._wanted.update(self._servers.held)
            self._drop_server()

    def _decide(self) -> None:
        now, spawner, (used, limit) = time.monotonic(), self.pod.spawner, memory.usage()
        if self._servers.held and not spawner.has_warm_server:  # It has died, or its fork server was replaced.
            self._wanted.update(self._servers.held)
            self._servers.held = frozenset()
        is_starting = bool(self._readers) and now - self._last_import < 2 * _SHORTEST_PAUSE
        must_wait = is_starting and self._rounds <= _ROUNDS_THAT_GO_FIRST
        rounds, seconds = _WORTH_IT_AFTER[self._knowledge.has_libraries]
        is_unproven = 0 < self._rounds <= rounds and now - self._round_began < seconds
        is_spare = not self._rounds and self._knowledge.has_libraries
        lacks_memory = bool(limit) and limit - used < _SPARE_MEMORY
        if self._loading:
            self._hold_up(must_wait)
            if lacks_memory or self.pod.leave_deadline < math.inf:
                self._loading.cancel()
        elif self._wanted and self._forks_ranks and not (must_wait or is_unproven or lacks_memory):
            self._hold_up(False)
            self._loading = self.pod.background(self._load())
            self._loading.add_done_callback(self._loaded)
        elif (self._readers or is_spare) and not (is_starting or is_unproven or lacks_memory):
            self._fork_ahead()

    def _fork_ahead(self) -> None:
        async def fork() -> None:
            with contextlib.suppress(OSError):
                await spawner.fork_ahead(ranks if self._forks_ranks else 0, _HELPERS)

        spawner = self.pod.spawner
        ranks = 1 if spawner.task_server else self._slots
        if self._forking is None or self._forking.done():
            self._forking = self.pod.background(fork())

    async def _load(self) -> None:
        wanted, self._wanted = self._wanted, set()
        try:
            await self._servers.renew()
            self._share()
        except asyncio.CancelledError:
            self._wanted |= wanted
            raise

    def _loaded(self, _: object) -> None:
        self._loading = None
        self._read_records()

    def _drop_server(self) -> None:
        if self._loading:
            self._loading.cancel()
        self._servers.held = frozenset()
        self.pod.spawner.drop_warm_server()

    def _hold_up(self, is_held_up: bool) -> None:
        file = self.pod.directory / PAUSE_FILE
        with contextlib.suppress(OSError):
            file.touch() if is_held_up else file.unlink()

    def _share(self) -> None:
        async def write(plan: Plan) -> None:
            with contextlib.suppress(StoreError, wire.BadMessage):  # The other pods then learn from their own ranks.
                await self.pod.storage.call("write", self.pod.attempt_store.uri(_PLAN), wire.encode(plan).decode())

        is_first = self._start is not None and self._start.position == 0
        if not (is_first and self.pod.settings.job.pods > 1 and self._knowledge.has_libraries and self._servers.held):
            return
        if (plan := self._knowledge.plan_for_others(self._servers.held)) != self._shared:
            self._shared = plan
            self.pod.background(write(plan))

    async def _follow_other_pods(self) -> None:
        """For as long as this pod has no ranks to learn from."""
        began = time.monotonic()
        while True:
            await asyncio.sleep(
                min(max(2 * _SHORTEST_PAUSE, (time.monotonic() - began) / 10), _LONGEST_WAIT_FOR_A_PLAN)
            )
            if self._rounds:
                return
            with contextlib.suppress(StoreError, wire.BadMessage):
                text = await self.pod.storage.call("read", self.pod.attempt_store.uri(_PLAN))
                if text and not self._rounds:
                    self._knowledge.adopt(wire.decode_as(Plan, text.encode()))
                    self._wake.set()

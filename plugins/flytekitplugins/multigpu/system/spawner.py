"""Starts the agent's Python processes: forked from a fork server where that is safe, afresh where it is not."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import socket
import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from .. import supervisor
from ..protocol import wire
from ..protocol.workload import workload
from . import caller, child, fork_server
from .fork_client import ForkClient
from .link import Link
from .logs import STDERR, STDOUT, ProcessLog, log
from .processes import Process, ProcessTree

_READ_AT_START_UP = {"sitecustomize", "usercustomize"}


@dataclass(frozen=True)
class ChildProcess:
    """A process that runs `main(channel)` of one of this package's modules."""

    process: Process
    link: Link
    output: ProcessLog

    async def output_tail(self, timeout: float = 1.0) -> str:
        """Waits a moment for output that is still in the pipe."""
        began = time.monotonic()
        while not self.output.drained and (waited := time.monotonic() - began) < timeout:
            await asyncio.sleep(max(0.002, min(0.05, waited / 2)))
        return self.output.tail()


@contextlib.contextmanager
def _descriptors(output: ProcessLog) -> Iterator[tuple[socket.socket, list[int]]]:
    ours, theirs = socket.socketpair()
    fds = [output.pipe(STDOUT), output.pipe(STDERR), theirs.detach()]
    try:
        yield ours, fds
    finally:
        for fd in fds:
            os.close(fd)


class Spawner:
    def __init__(self, tree: ProcessTree, environment: Mapping[str, str]) -> None:
        self._tree = tree
        self.environment = dict(environment)
        """What every process starts with. Once the fork server runs, only `warm_up` changes it."""
        self.modules: tuple[str, ...] = ()
        """What the fork server was asked to import."""
        self.lacks_early_variables = False
        """Whether the fork server imported torch without a variable that the task's code sets for it."""
        self.has_unseen_script = False
        """Whether the task runs a script that may set such a variable, for all that is known so far."""
        self.task_server: ForkClient | None = None
        """A fork server that holds the task itself, and so can serve only ranks."""
        self.rank_variables: set[str] = set()
        """The names that ranks have been given on top of `environment`."""
        self._server: ForkClient | None = None
        self._warm: tuple[ForkClient, Process] | None = None
        """A fork of the fork server that has also imported the task's libraries, and so serves only its code."""
        self._closing: asyncio.Future[None] | None = None
        self._preloaded: frozenset[str] = frozenset()

    async def warm_up(self, modules: Collection[str], environment: Mapping[str, str] | None = None) -> None:
        """Starts the fork server, and returns when it has imported `modules` and has replaced any earlier one."""
        self.modules = tuple(modules)
        server = await self._start_server(environment or self.environment) if self._tree.adopts_orphans else None
        previous, self._server = self._server, server
        if environment:
            self.environment = dict(environment)
        self.drop_warm_server()
        if previous:
            await previous.close()

    @property
    def can_fork(self) -> bool:
        return self._server is not None

    @property
    def has_warm_server(self) -> bool:
        return self._warm_server is not None

    @property
    def _warm_server(self) -> ForkClient | None:
        return self._warm[0] if self._warm and self._warm[1].status is None else None

    async def start_warm_server(self, entry: str, request: wire.Message) -> fork_server.Preloaded:
        """It begins as a fork of the last one, and takes its place if it answers with its pid."""
        origin = self._server
        with _descriptors(ProcessLog("warm server", quiet=True)) as (ours, fds):
            process = await self._fork(fork_server.Fork(entry, "warm-server", {}), fds, lasting=True, warm=True)
        if process is None:
            ours.close()
            return fork_server.Preloaded((), unsafe="the fork server has died")
        server, is_kept = ForkClient(self._tree, ours), False
        try:
            answer = await server.prepare(request)
            if is_kept := answer.pid == process.pid and origin is self._server:
                self.drop_warm_server()
                self._warm = server, process
            return answer
        finally:
            if not is_kept:
                process.signal(signal.SIGKILL)
                await server.close()

    async def fork_ahead(self, ranks: int, helpers: int) -> None:
        """Has forks waiting for so many processes, so that starting those takes no time."""
        if warm := self._warm_server:
            await warm.keep_waiting(ranks)
        if self._server:
            await self._server.keep_waiting(helpers if warm else helpers + ranks)

    def drop_warm_server(self) -> None:
        if self._warm:
            self._closing = asyncio.ensure_future(self._warm[0].close())
            self._warm = None

    async def _start_server(self, environment: Mapping[str, str]) -> ForkClient | None:
        with _descriptors(ProcessLog("fork server")) as (ours, fds):
            process = self._tree.spawn(
                child.command(fork_server.__name__, "fork-server"), environment, fds, lasting=True
            )
        server = ForkClient(self._tree, ours)
        try:
            answer = await server.prepare(fork_server.Preload(self.modules))
        except asyncio.CancelledError:
            process.signal(signal.SIGKILL)
            await server.close()
            raise
        if answer.unsafe:
            log.warning(f"Ranks will start afresh, which is slower: {answer.unsafe}.")
            await server.close()
            return None
        self._preloaded = frozenset(answer.packages) - {"__main__"}
        return server

    async def adopt_callers_copy(self) -> None:
        """In a local run that has forked its caller, makes that copy the `task_server`."""
        if (fd := caller.descriptor(caller.COPY_VARIABLE)) is not None:
            self.task_server = ForkClient(self._tree, socket.socket(fileno=fd))
            if pid := (await self.task_server.prepare()).pid:
                self._tree.adopt(pid, lasting=True)

    async def start_task_server(
        self, request: fork_server.LoadTask, environment: Mapping[str, str], *, fresh: bool
    ) -> str:
        """It lasts for one round. Returns why there is none, if so."""
        if previous := self.task_server:
            self.task_server = None
            await previous.close()
        with _descriptors(ProcessLog("import")) as (ours, fds):
            await self._create(
                fork_server.Fork(workload().task_server_entry, "task-server", dict(environment)),
                fds,
                fresh=fresh,
                warm=True,
            )
        self.task_server = ForkClient(self._tree, ours)
        if unsafe := (await self.task_server.prepare(request)).unsafe:
            await self.task_server.close()
        return unsafe

    def hidden_by_forking(self, packages: Collection[str]) -> set[str]:
        """Those of `packages` that a fork would not load, because it has others of the same name."""
        return set(packages) & (self._preloaded | _READ_AT_START_UP) if self._server else set()

    async def start(
        self,
        entry: str,
        title: str,
        output: ProcessLog,
        environment: Mapping[str, str] | None = None,
        *,
        fresh: bool = False,
        lasting: bool = False,
        stdin: int | None = None,
        server: ForkClient | None = None,
        warm: bool = False,
    ) -> ChildProcess:
        """Runs `main(channel)` of the module `entry`. `environment` adds to the pod's. `server` is tried first.

        A `warm` process runs the task's code, and may be forked from the warm server.
        """
        request = fork_server.Fork(entry, title, dict(environment or {}))
        with _descriptors(output) as (ours, fds):
            process = await self._create(
                request, fds, fresh=fresh, lasting=lasting, stdin=stdin, server=server, warm=warm
            )
        return ChildProcess(process, await Link.over(ours), output)

    async def _create(
        self,
        request: fork_server.Fork,
        fds: list[int],
        *,
        fresh: bool,
        lasting: bool = False,
        stdin: int | None = None,
        server: ForkClient | None = None,
        warm: bool = False,
    ) -> Process:
        passed = fds if stdin is None else [*fds, stdin]
        if server:  # A copy of the caller lacks what the agent has added.
            added = {name: value for name, value in self.environment.items() if name not in os.environ}
            added[supervisor.VARIABLE] = os.environ[supervisor.VARIABLE]
            whole = replace(request, environment={**added, **request.environment})
            if process := await server.fork(whole, passed, lasting):
                return process
        if not fresh and (process := await self._fork(request, passed, lasting=lasting, warm=warm)):
            return process
        command, environment = child.command(request.entry, request.title), {**self.environment, **request.environment}
        return self._tree.spawn(command, environment, fds, lasting=lasting, stdin=stdin)

    async def _fork(self, request: fork_server.Fork, fds: list[int], *, lasting: bool, warm: bool) -> Process | None:
        server = self._warm_server if warm else None
        process = await server.fork(request, fds, lasting) if server else None
        return process or (await self._server.fork(request, fds, lasting) if self._server else None)

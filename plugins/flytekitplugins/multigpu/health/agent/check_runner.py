"""Runs checks in child processes, gives each a timeout, and leaves none of their processes behind."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import psutil

from ...protocol.wire import Message
from ...settings.values import format_duration
from ...system.logs import ProcessLog
from ...system.spawner import ChildProcess, Spawner
from ...system.wording import how_it_ended
from ..checks import catalogue, worker
from ..checks.base import Context
from ..checks.catalogue import CheckSpec
from ..core.messages import Finding

# A process on a wedged GPU may outlive SIGKILL.
_EXIT_TIMEOUT = 10.0
_MORE_TIME = "if it is only slow, raise FLYTE_MULTIGPU_CHECK_TIMEOUT."


class Crashed(Exception):
    """Says how the process ended."""


async def hear(process: ChildProcess, timeout: float) -> Message:
    """Raises asyncio.TimeoutError and Crashed."""

    async def next_message() -> Message:
        async for message in process.link:
            return message
        how = how_it_ended(await process.process.wait())
        raise Crashed(f"its process {how}\n{await process.output_tail(0.2)}".strip())

    return await asyncio.wait_for(next_message(), timeout)


@contextlib.asynccontextmanager
async def supervised(process: ChildProcess, *, may_have_children: bool = False) -> AsyncIterator[ChildProcess]:
    """For a `lasting` process: the sweep after a round would pass for a crash."""
    # Its children may hold the socket open after it has died.
    ending = asyncio.ensure_future(process.process.wait())
    ending.add_done_callback(lambda _: process.link.end_input())
    try:
        yield process
    finally:
        if may_have_children:
            _kill_descendants(process)
        process.process.signal(signal.SIGKILL)
        try:
            await asyncio.wait([ending], timeout=_EXIT_TIMEOUT)
        finally:
            process.link.close()


def _kill_descendants(process: ChildProcess) -> None:
    if process.process.status is None:
        process.process.signal(signal.SIGSTOP)
        with contextlib.suppress(psutil.Error):
            for descendant in psutil.Process(process.process.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    descendant.kill()
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.process.pid, signal.SIGKILL)


@dataclass
class CheckRunner:
    """In the agent and in `doctor`: starts the checks' processes, and turns a crash or a hang into a finding."""

    spawner: Spawner
    timeout: float
    """For each check."""
    load_timeout: float
    """For starting a process and importing a check's code, which for a task's own can take long."""
    task_command: tuple[str, ...] = ()
    code_environment: Mapping[str, str] = field(default_factory=dict)
    code_needs_fresh_process: bool = False
    quiet: bool = False

    async def run(self, checks: Sequence[CheckSpec], context: Context) -> list[Finding]:
        """One finding for each check, in their order."""
        findings: dict[CheckSpec, Finding] = {}
        for lanes in catalogue.stages(checks):
            await asyncio.gather(*(self._run_lane(lane, context, findings) for lane in lanes))
        return [replace(findings[check], check=check.name) for check in checks]

    async def _run_lane(self, lane: list[CheckSpec], context: Context, findings: dict[CheckSpec, Finding]) -> None:
        while waiting := [check for check in lane if check not in findings]:
            is_custom = waiting[0].kind != "built-in"
            output = ProcessLog(f"check {waiting[0].name}", quiet=self.quiet or not is_custom)
            try:
                process = await self.spawner.start(
                    worker.__name__,
                    "health-check",
                    output,
                    self.code_environment if is_custom else None,
                    fresh=is_custom and self.code_needs_fresh_process,
                    lasting=True,
                )
            except OSError as error:
                findings |= {c: Finding(c.if_not_loaded, f"its process cannot be started: {error}") for c in waiting}
                return
            async with supervised(process, may_have_children=is_custom):
                process.link.send(worker.RunChecks(tuple(waiting), context, self.task_command))
                await self._collect(process, waiting, findings)
            if is_custom:
                await process.output_tail(0.2)

    async def _collect(
        self, process: ChildProcess, checks: list[CheckSpec], findings: dict[CheckSpec, Finding]
    ) -> None:
        """Returns early if the process is of no further use."""
        for check in checks:
            began = False
            try:
                while not isinstance(
                    answer := await hear(process, self.timeout if began else self.load_timeout), Finding
                ):
                    began = True
            except Crashed as crash:
                findings[check] = Finding(check.if_crashed if began else check.if_not_loaded, str(crash))
                return
            except asyncio.TimeoutError:
                if began:
                    reason = f"it did not end within {format_duration(self.timeout)}"
                    findings[check] = Finding(check.if_hung, reason, _MORE_TIME)
                else:
                    reason = f"it did not load within {format_duration(self.load_timeout)}"
                    findings[check] = Finding(check.if_not_loaded, reason, "if it is only slow, raise `startup`.")
                if check.uses != "host" and check.if_hung == "fail":  # The others would hang in the same driver.
                    findings |= {c: Finding("skipped", f"{check.name} hung") for c in checks if c not in findings}
                return
            findings[check] = answer

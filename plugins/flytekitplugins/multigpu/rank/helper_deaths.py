"""A rank's worker or child process that died of a signal. That is a crash, as it would be for the rank itself."""

from __future__ import annotations

import re
import signal
import subprocess
from dataclasses import dataclass, replace
from pathlib import PurePath

from ..protocol.failure import Failure
from ..system import memory, memory_wording
from ..system.wording import how_it_ended
from .raised import chain, class_names, read

_CRASHES = (signal.SIGKILL, signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGABRT)
_LOADER = re.compile(
    r"DataLoader worker \(pid.*?\) (?:is killed by signal: (.*?)\.|exited \w+(?: with exit code (\d+))?)"
)
_DATASETS = "One of the subprocesses has abruptly died"
# The shell's status for a command that a signal killed is this plus the signal.
_SHELL_OFFSET = 128
_oom_kills_at_start = 0


@dataclass(frozen=True)
class Death:
    helper: str
    status: int | None
    """Negative for a signal. None where the library does not say."""


def install() -> None:
    global _oom_kills_at_start
    _oom_kills_at_start = memory.oom_kills()


def describe(failure: Failure, who: str, error: BaseException) -> Failure | None:
    deaths = [death for link in chain(error) if (death := _death_in(link))]
    return as_crash(failure, who, max(deaths, key=lambda death: death.status is not None)) if deaths else None


def as_crash(failure: Failure, who: str, death: Death) -> Failure:
    how = "died abruptly" if death.status is None else how_it_ended(death.status)
    remedy = "see the rank's log. To get the line, run the same code without workers."
    if was_killed := death.status in (None, -signal.SIGKILL):
        remedy = memory_wording.for_a_kill(_oom_kills_at_start)
    elif death.status == -signal.SIGBUS:
        remedy = memory_wording.for_a_bus_error()
    return replace(
        failure,
        code="RankCrashed",
        summary=f"{who} lost {death.helper}, which {how}.",
        remedy=remedy,
        # Where the rank happened to be is no sign that the same fault has come again.
        location="",
        symptom=f"helper {death.status}",
        recoverable=True,
        restartable=True,
        origin="user",
        hardware_suspected=False,
        killed_for_memory=was_killed and memory.has_killed_since(_oom_kills_at_start),
    )


def _death_in(error: BaseException) -> Death | None:
    names, text = class_names(error), read(error).text
    if isinstance(error, RuntimeError) and (said := _LOADER.match(text)):
        by_name = {signal.strsignal(number): -number for number in signal.Signals}
        return Death("a DataLoader worker", int(said[2]) if said[2] else by_name.get(said[1]))
    # With a cause, the pool broke over something that could not be unpickled.
    if "BrokenProcessPool" in names and "Traceback" not in str(error.__cause__):
        status = re.search(r"SIG\w+\((-\d+)\)", text)  # Only joblib tells.
        return Death("a worker of a process pool", int(status[1]) if status else None)
    if isinstance(error, RuntimeError) and text.startswith(_DATASETS):
        return Death("a worker of a datasets map", None)
    if "ProcessExitedException" in names and -(code := getattr(error, "exit_code", 0)) in _CRASHES:
        return Death("a process that it had spawned", code)
    if isinstance(error, subprocess.CalledProcessError) and isinstance(code := error.returncode, int):
        status_of_command = _SHELL_OFFSET - code if code > _SHELL_OFFSET else code
        if -status_of_command in _CRASHES:
            words = error.cmd if isinstance(error.cmd, list | tuple) else str(error.cmd).split()
            return Death(f"its subprocess `{PurePath(str(words[0])).name}`", status_of_command)
    return None

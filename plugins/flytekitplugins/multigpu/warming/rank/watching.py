"""Puts a rank's part together."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import time
from collections.abc import Iterator

from ...protocol.rank_messages import RankAssignment
from ...system.child import Channel
from ..core.holdings import HOLDINGS
from ..core.messages import RECORD_VARIABLE, StaleImport
from .checking import Checker
from .recording import Recorder


def begin() -> None:
    """For a process that imports the task's module before there is a rank."""
    if parts := _parts():
        HOLDINGS.on_import = parts[1].imported


@contextlib.contextmanager
def around_other_hooks(assignment: RankAssignment, channel: Channel) -> Iterator[None]:
    """What this package's hooks import is recorded, but does not count as the code's first import of it."""
    if (parts := _parts()) is None:
        yield
        return
    os.environ.pop(RECORD_VARIABLE, None)  # A fork of the process that `begin` is for has it anew.
    recorder, checker = parts
    recorder.write_to(assignment.directory)
    HOLDINGS.on_import = None
    yield
    pid = os.getpid()

    def wait_to_be_stopped(stale: StaleImport) -> None:
        if os.getpid() != pid:  # A DataLoader's worker has variables of its own, and what its parent had loaded.
            return
        channel.send(stale)
        time.sleep(assignment.timeouts.node_lost)
        os.kill(pid, signal.SIGKILL)

    checker.on_stale, HOLDINGS.on_import = wait_to_be_stopped, checker.imported
    if checker.stale:
        wait_to_be_stopped(checker.stale)


@functools.cache
def _parts() -> tuple[Recorder, Checker] | None:
    if not os.environ.pop(RECORD_VARIABLE, ""):
        return None
    recorder = Recorder()
    recorder.install()
    return recorder, Checker(recorder.set_by_import)

"""The process that is `horovodrun`. Forked, it has torch loaded already, which its check for Gloo needs."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from typing import Any

from .. import child, wire


@dataclass(frozen=True)
class RunHorovodrun(wire.Message):
    command: tuple[str, ...]
    environment: dict[str, str]


@dataclass(frozen=True)
class SlotsAssigned(wire.Message):
    pass


def main(channel: child.Channel) -> None:
    from horovod.runner import launch

    request = channel.receive(RunHorovodrun)
    os.environ.clear()
    os.environ.update(request.environment)
    sys.argv = list(request.command)
    if shell := getattr(launch, "safe_shell_exec", None):
        shell.execute = _execute
    launch.run_commandline()
    channel.send(SlotsAssigned())
    while True:  # Its rendezvous server goes on in a thread, for the real ranks.
        signal.pause()


def _execute(command: str, *_: Any, **__: Any) -> int:
    """Horovod starts a Python interpreter for each command, only to clean up after it. The agent's sweep does that."""
    return subprocess.call(command, shell=True)

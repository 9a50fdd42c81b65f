"""The process that is `horovodrun`. Forked, it has torch loaded already, which its check for Gloo needs."""

from __future__ import annotations

import os
import signal
import socketserver
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..protocol import wire
from ..protocol.roster import LOOPBACK
from ..system import child

# Runs the command here. As a function it needs no directory that PATH can name, or that allows programs.
_SSH = """ssh() {
    while [ "$1" = -o ]; do shift 2; done
    shift
    while [ "$1" = -o ]; do shift 2; done
    sh -c "$*"
}
"""


@dataclass(frozen=True)
class RunHorovodrun(wire.Message):
    command: tuple[str, ...]
    environment: dict[str, str]
    loopback_only: bool


@dataclass(frozen=True)
class SlotsAssigned(wire.Message):
    pass


def main(channel: child.Channel) -> None:
    from horovod.runner import launch
    from horovod.runner.common.util import safe_shell_exec
    from horovod.runner.http import http_server

    request = channel.receive(RunHorovodrun)
    os.environ.clear()
    os.environ.update(request.environment)
    sys.argv = list(request.command)
    os.chdir("/")  # It puts its directory into shell commands without quoting it.
    safe_shell_exec.execute = _execute
    if request.loopback_only:
        http_server.find_port = _serve_on_loopback
    launch.run_commandline()
    channel.send(SlotsAssigned())
    while True:  # Its rendezvous server goes on in a thread, for the real ranks.
        signal.pause()


def _serve_on_loopback(make_server: Callable[[tuple[str, int]], socketserver.TCPServer]) -> tuple[Any, int]:
    """Horovod's own listens on every interface, and takes anybody's writes."""
    server = make_server((LOOPBACK, 0))
    return server, server.server_address[1]


def _execute(command: str, *_: Any, **__: Any) -> int:
    """Horovod starts a Python interpreter for each command, only to clean up after it. The agent's sweep does that."""
    return subprocess.call(_SSH + command, shell=True)

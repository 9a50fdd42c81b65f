"""`flyte-multigpu stacks`."""

from __future__ import annotations

import socket
import tempfile
from pathlib import Path

import click

from ..hangs.core import stack_socket
from ..hangs.core.reports import Overview
from ..protocol import wire

_ANSWER_TIMEOUT = 30


@click.command("stacks")
def command() -> None:
    """Print the state and the stack of every rank of the job that this pod belongs to. The job goes on."""
    # A local run has several agents for one job, and they all give the same answer.
    overviews = dict.fromkeys(filter(None, map(_ask, stack_socket.agent_directories())))
    if not overviews:
        raise click.ClickException(
            f"No agent is running here: there is no live socket in {tempfile.gettempdir()}. Run this in a pod of a "
            "running task, as the task's user and with its TMPDIR: kubectl exec POD -- flyte-multigpu stacks"
        )
    click.echo("\n\n".join(overviews).encode(errors="backslashreplace"))


def _ask(directory: Path) -> str | None:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_ANSWER_TIMEOUT)
        try:
            with stack_socket.of(directory) as address:
                connection.connect(address)
            return wire.decode_as(Overview, connection.makefile("rb").readline(wire.MAX_MESSAGE_BYTES)).text
        except TimeoutError:
            raise click.ClickException(f"The agent in {directory} did not answer within {_ANSWER_TIMEOUT} s.") from None
        except (OSError, wire.BadMessage):
            return None

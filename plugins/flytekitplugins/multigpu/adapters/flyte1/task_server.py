"""For `start_method="fork"`: the process that imports a flytekit task's module for all the ranks of its pod."""

from __future__ import annotations

from flytekit.bin import entrypoint

from ...system.child import Channel
from ..shared import task_server
from .invocation import parse


def main(channel: Channel) -> None:
    task_server.serve(
        channel, parse, lambda task: entrypoint.setup_execution(task.raw_output_prefix, task.output_prefix)
    )

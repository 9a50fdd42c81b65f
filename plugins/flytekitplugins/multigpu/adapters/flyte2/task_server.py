"""For `start_method="fork"`: the process that imports a Flyte 2 task's module for all the ranks of its pod."""

from __future__ import annotations

import contextlib

from ...system.child import Channel
from ..shared import task_server
from . import internals
from .invocation import parse


def main(channel: Channel) -> None:
    internals.init_offline(load_plugin_type_transformers=False)
    internals.prepare_to_fork()
    internals.extend_import_path()
    task_server.serve(channel, parse, lambda _: contextlib.nullcontext())

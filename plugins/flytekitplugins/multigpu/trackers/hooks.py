"""In a rank: hooks each tracker when the task's code imports it."""

from __future__ import annotations

import functools

import wrapt

from .. import supervisor
from ..checkpoints.core.attempts import Attempt
from ..hangs.core.rank_messages import WatchNotice
from ..protocol.workload import CheckpointPrefixes
from ..system.child import Channel
from . import mlflow_runs, wandb_runs
from .record import RunRecord


def install(prefixes: CheckpointPrefixes | None, rank: int, channel: Channel) -> None:
    if prefixes is None or supervisor.is_guard():  # The platform's guard must not change what a task does.
        return

    def say(text: str, warning: bool) -> None:
        channel.send(WatchNotice(text, warning))

    for name, tracker in (("wandb", wandb_runs), ("mlflow", mlflow_runs)):
        record = RunRecord(Attempt(*prefixes), name, rank, say)
        wrapt.register_post_import_hook(functools.partial(tracker.hook, record), tracker.MODULE)

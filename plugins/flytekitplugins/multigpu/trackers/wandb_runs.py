"""Weights & Biases: gives `wandb.init` the id of the job's run."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Mapping
from typing import Any

from .record import RunRecord

MODULE = "wandb"
_NAME_A_RUN = ("id", "run_id", "resume_from", "fork_from", "sweep_id")


def hook(record: RunRecord, wandb: Any) -> None:
    initialise, pid = getattr(wandb, "init", None), os.getpid()
    if initialise is None:  # Without the library, the folder that it writes to can be imported.
        return

    @functools.wraps(initialise)
    def init(*args: Any, **kwargs: Any) -> Any:
        if os.getpid() != pid:
            return initialise(*args, **kwargs)
        given = inspect.signature(initialise).bind(*args, **kwargs)
        with record.lock:
            run_id = record.run_to_carry_on()
            if carries_on := run_id and not _has_chosen(given.arguments):
                given.arguments.update(id=run_id, resume="allow")
            run = initialise(*given.args, **given.kwargs)
            if carries_on:
                _allow_changes(run.config)
            if not run.disabled:
                record.started(run.id)
        return run

    wandb.init = init


def _has_chosen(arguments: Mapping[str, Any]) -> bool:
    """Whether the code or the environment names a run, or forbids resuming."""
    settings = arguments.get("settings") or {}
    variables = {
        name[len("WANDB_") :].lower(): value for name, value in os.environ.items() if name.startswith("WANDB_")
    }
    sources = (arguments, settings if isinstance(settings, Mapping) else vars(settings), variables)
    return any(each.get("resume") == "never" or any(map(each.get, _NAME_A_RUN)) for each in sources)


def _allow_changes(config: Any) -> None:
    """A resumed run gets its old config from the server, and a new value, such as the world's size, would raise."""
    check = config._sanitize
    vars(config)["_sanitize"] = lambda key, val, allow_val_change=None: check(key, val, True)

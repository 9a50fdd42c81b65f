"""Tells a timeout that the task's author gave to a library from the default that the library passes on unasked."""

from __future__ import annotations

import functools
import os
import sys
import traceback
from datetime import timedelta
from types import FrameType
from typing import Any

# Seconds, for the libraries whose default shows only in its value.
_BY_VALUE = {"composer": 300, "megatron": 1800, "torchtitan": 300}
_LIGHTNING = ("lightning", "lightning_fabric", "pytorch_lightning")
_PASSING_ON = ("torch.distributed.", "flytekitplugins.multigpu.", "functools")


class _AcceleratesDefault(timedelta):
    pass


def hook_accelerate(dataclasses: Any) -> None:
    """InitProcessGroupKwargs fills in its own default, and drops a given timeout that equals NCCL's."""
    handler = dataclasses.InitProcessGroupKwargs
    fill_in, to_kwargs = handler.__post_init__, handler.to_kwargs

    @functools.wraps(fill_in)
    def fill_in_and_mark(self: Any) -> None:
        given = self.timeout
        fill_in(self)
        if given is None:
            self.timeout = _AcceleratesDefault(seconds=self.timeout.total_seconds())

    @functools.wraps(to_kwargs)
    def with_given_timeout(self: Any) -> dict[str, Any]:
        given = {} if isinstance(self.timeout, _AcceleratesDefault) else {"timeout": self.timeout}
        return {**to_kwargs(self), **given}

    handler.__post_init__, handler.to_kwargs = fill_in_and_mark, with_given_timeout


def is_unasked(timeout: object) -> bool:
    """For a timeout that is on its way to torch in this thread."""
    if not isinstance(timeout, timedelta):
        return False
    if isinstance(timeout, _AcceleratesDefault) or timeout is _constant("torch.distributed.constants"):  # Lightning's.
        return True
    if timeout is _constant("deepspeed.constants"):
        return "DEEPSPEED_TIMEOUT" not in os.environ
    if _trainers_timeout() == (timeout.total_seconds(), False):
        return True
    return any(_BY_VALUE.get(_package(frame)) == timeout.total_seconds() for frame in _callers()[:1])


def withheld() -> float:
    """The author's `ddp_timeout` while Transformers makes a group. On CPUs it does not pass that on."""
    seconds, is_authors = _trainers_timeout()
    return seconds if is_authors else 0.0


def _trainers_timeout() -> tuple[float, bool]:
    for frame in _callers():
        if _module(frame) == "transformers.training_args" and hasattr(frame.f_locals.get("self"), "ddp_timeout"):
            # The default is one object, so an equal number that the author wrote is told from it.
            seconds = frame.f_locals["self"].ddp_timeout
            return float(seconds), seconds is not frame.f_globals["TrainingArguments"].ddp_timeout
    return 0.0, False


def is_lightnings_endless_barrier(timeout: object) -> bool:
    """Ranks wait in it while one prepares the data."""
    return timeout == timedelta(days=10000) and any(_package(frame) in _LIGHTNING for frame in _callers()[:1])


def _constant(module: str) -> object:
    return getattr(sys.modules.get(module), "default_pg_timeout", None)


def _callers() -> list[FrameType]:
    stack = traceback.walk_stack(sys._getframe(1))
    return [frame for frame, _ in stack if not _module(frame).startswith(_PASSING_ON)]


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _package(frame: FrameType) -> str:
    return _module(frame).partition(".")[0]

"""The same protection for a task of one process."""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from typing import Any

from ..settings.job import JobRequest
from . import sdks
from .options import Default, Supervision


@dataclass(kw_only=True)
class Guarded(Supervision):
    """Runs the task's function, plain or async, in one watched process. Raises ValueError for a bad value."""

    max_restarts: int = Default(0)
    """Restarts in place within one of Flyte's attempts. Zero by default: the function may not be safe to repeat."""

    def request(self) -> JobRequest:
        return self._request("single")


def __getattr__(name: str) -> Any:
    if name != "AsyncGuardedTask":  # Tasks that earlier releases pickled look for it here.
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__package__}.supervised"), name)


sdks.offer_to_flytekit()

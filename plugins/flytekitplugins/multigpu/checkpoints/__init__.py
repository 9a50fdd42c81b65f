"""Checkpoints that survive restarts in place, lost nodes and Flyte's retries."""

from __future__ import annotations

import importlib
import operator
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, overload

from .core.format import MAX_STEP

if TYPE_CHECKING:
    from .lightning import LightningCallback as LightningCallback
    from .trainer import TrainerCallback as TrainerCallback

T = TypeVar("T")

# The callbacks are left out, so that `import *` needs neither Lightning nor Transformers.
__all__ = ["latest", "latest_step", "save", "scratch_dir", "steps"]


def save(path: str | os.PathLike[str], *, step: int) -> None:
    """Takes a snapshot of a file or directory and returns. The upload goes on in the background.

    Every rank that writes a file calls it afterwards, and the others may. The checkpoint is the union of the pods'
    files, so `path` need not exist on every pod. Raises ValueError for a call that cannot give a checkpoint, and
    OSError if the snapshot cannot be written. An outage of the blob store is only logged.
    """
    from .rank import session

    number = _whole_number("step", step)
    if not os.fspath(path) or "://" in os.fspath(path):
        raise ValueError(f"checkpoints.save takes a local file or directory and uploads it itself, not {path!r}")
    session.current().save(Path(path).absolute(), number)


def latest() -> Path | None:
    """A local copy of the newest checkpoint that was complete when the ranks started, or None if there is none.

    It is a file if one file was saved, and otherwise a directory. Every rank gets the same checkpoint, whenever it
    asks. Raises FlyteRecoverableException, and never returns None, if checkpoints were saved and none can be used.
    """
    from .rank import session

    return session.current().latest()


def latest_step() -> int | None:
    """The step of the checkpoint that `latest()` gives, or None. Downloads nothing, and raises as `latest()` does."""
    from .rank import session

    return session.current().latest_step()


@overload
def steps(total: int, data: None = None, /, **state: object) -> Iterator[int]: ...
@overload
def steps(total: int, data: Iterable[T], /, **state: object) -> Iterator[tuple[int, T]]: ...
def steps(total: int, data: Iterable[Any] | None = None, /, **state: object) -> Iterator[Any]:
    """Yields `step`, or `(step, batch)` with `data`, from where the newest snapshot left off up to `total`.

    It goes over `data` as many times as that takes. It restores and saves `state`, the random generators and the place
    in the data, and on SIGTERM it saves and stops all ranks at one step. Each value of `state` has `state_dict` and
    `load_state_dict`, or is a dict of plain values. Every rank runs the loop. Raises FloatingPointError in place of
    saving weights that are NaN or infinite.
    """
    from . import loop

    return loop.start(_whole_number("the total of checkpoints.steps", total), data, state)


def _whole_number(name: str, value: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a whole number, not {value!r:.100}") from None
    if not 0 <= number <= MAX_STEP:
        raise ValueError(f"{name} must be from 0 to {MAX_STEP}, not {number}")
    return number


def scratch_dir() -> Path:
    """A directory that a pod's ranks share. It stays through restarts in place, and goes with the pod."""
    from .rank import session

    return session.scratch_dir()


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        home = {"LightningCallback": "lightning", "TrainerCallback": "trainer"}.get(name)
        if home is None:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{home}"), name)

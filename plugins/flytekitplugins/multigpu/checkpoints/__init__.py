"""Checkpoints that survive restarts in place, lost nodes and Flyte's retries."""

from __future__ import annotations

import importlib
import operator
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .core.format import MAX_STEP
from .core.messages import SCRATCH_VARIABLE

if TYPE_CHECKING:
    from .lightning import LightningCallback as LightningCallback
    from .trainer import TrainerCallback as TrainerCallback

# The callbacks are left out, so that `import *` needs neither Lightning nor Transformers.
__all__ = ["latest", "latest_step", "save", "scratch_dir"]


def save(path: str | os.PathLike[str], *, step: int) -> None:
    """Takes a snapshot of a file or directory and returns. The upload goes on in the background.

    Every rank that writes a file calls it afterwards, and the others may. The checkpoint is the union of the pods'
    files, so `path` need not exist on every pod. Raises ValueError for a call that cannot give a checkpoint, and
    OSError if the snapshot cannot be written. An outage of the blob store is only logged.
    """
    from .rank import session

    try:
        number = operator.index(step)
    except TypeError:
        raise TypeError(f"step must be a whole number, not {step!r}") from None
    if not 0 <= number <= MAX_STEP:
        raise ValueError(f"step must be from 0 to {MAX_STEP}, not {number}")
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


def scratch_dir() -> Path:
    """A directory that a pod's ranks share. It stays through restarts in place, and goes with the pod."""
    from .rank import session

    directory = Path(os.environ.get(SCRATCH_VARIABLE) or Path(session.own_directory().name, "scratch"))
    directory.mkdir(parents=True, exist_ok=True)
    return directory


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        home = {"LightningCallback": "lightning", "TrainerCallback": "trainer"}.get(name)
        if home is None:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{home}"), name)

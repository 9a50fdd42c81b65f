"""Who serves this process's calls: its pod's agent, or where there is none, the process itself."""

from __future__ import annotations

import functools
import os
import tempfile
import warnings
from pathlib import Path
from typing import Protocol

from ..rank.messages import IN_RANK_VARIABLE
from .attempts import Attempt
from .format import Name
from .keeper import Keeper, Unavailable, persistently
from .series import Series

_PATIENCE = 60.0


class Session(Protocol):
    def save(self, path: Path, step: int) -> None: ...

    def latest(self) -> Path | None: ...


_of_rank: dict[int, Session] = {}


def serve_this_process(session: Session) -> None:
    _of_rank[os.getpid()] = session


def current() -> Session:
    if session := _of_rank.get(os.getpid()):
        return session
    if IN_RANK_VARIABLE in os.environ:
        raise RuntimeError(
            "checkpoints.save and checkpoints.latest work only in the rank's own process, and this is a child of it. "
            "Call them in the task's function, and pass the path on"
        )
    from ..rank.flytekit_hooks import checkpoint_prefixes

    prefix, previous = checkpoint_prefixes()
    if prefix is None:
        return Nowhere()
    if int(os.environ.get("WORLD_SIZE") or os.environ.get("HOROVOD_SIZE") or 1) > 1:
        raise RuntimeError(
            "With several ranks, checkpoints need this package's agent. "
            "Give the task ElasticTorch, SafeHorovod or HorovodJob as its task_config"
        )
    return _plain_task(Attempt(prefix, previous))


def recoverable(text: str) -> Exception:
    from flytekit.exceptions.user import FlyteRecoverableException

    error: Exception = FlyteRecoverableException(text)
    return error


class Nowhere:
    """A script, or a platform that gives no checkpoint prefix."""

    def save(self, path: Path, step: int) -> None:
        warnings.warn("checkpoints.save stores nothing, because Flyte has given no checkpoint prefix", stacklevel=3)

    def latest(self) -> Path | None:
        return None


class PlainTask:
    """Nobody would finish an upload after this process, so `save` does it before it returns."""

    def __init__(self, attempt: Attempt) -> None:
        self._keeper = Keeper(Series(attempt, round=0), Path(tempfile.mkdtemp(dir=own_directory().name)))
        self._last: Name | None = None

    def save(self, path: Path, step: int) -> None:
        self._last = Name.following(self._last, 0, step)
        snapshot = self._keeper.snapshot(self._last, [path])
        try:
            manifest = persistently(lambda: self._keeper.upload(snapshot), _PATIENCE)
        except Unavailable as error:
            raise recoverable(str(error)) from error
        finally:
            self._keeper.discard(snapshot)
        self._keeper.tidy(snapshot, manifest)

    def latest(self) -> Path | None:
        try:
            return persistently(self._keeper.latest, _PATIENCE)
        except Unavailable as error:
            raise recoverable(str(error)) from error


_plain_task = functools.cache(PlainTask)


@functools.cache
def own_directory() -> tempfile.TemporaryDirectory[str]:
    """Removed when the process exits."""
    if parent := os.environ.get("FLYTE_MULTIGPU_SCRATCH_DIR", "").strip():
        os.makedirs(parent, exist_ok=True)
    return tempfile.TemporaryDirectory(prefix="flyte-multigpu-", dir=parent or None, ignore_cleanup_errors=True)

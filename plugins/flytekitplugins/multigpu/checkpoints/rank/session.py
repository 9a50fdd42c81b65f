"""Who serves this process's calls: its pod's agent, or where there is none, the process itself."""

from __future__ import annotations

import functools
import os
import socket
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Protocol, TypeVar

from ...protocol import wire
from ...protocol.rank_messages import IN_RANK_VARIABLE
from ...protocol.workload import workload
from ...settings.platform import RESUME_FROM
from ...settings.values import variable
from ...storage.errors import StoreError
from ..core import resuming
from ..core import training_messages as t
from ..core.attempts import Attempt
from ..core.format import Name, Unusable
from ..core.messages import SCRATCH_VARIABLE, KeepCheckpoints, SaveId, SaveIsWhole, Source, TakeSnapshot
from ..core.pod_checkpoints import PodCheckpoints
from ..core.series import log
from ..core.snapshots import Snapshot
from ..core.trainings import Trainings
from ..core.transfer import Transfer

T = TypeVar("T")


class Session(Protocol):
    round: int

    def save(self, path: Path, step: int) -> None: ...

    def latest(self) -> Path | None: ...

    def latest_step(self) -> int | None: ...

    def ask(self, request: t.TrainingRequest) -> str: ...

    def tell(self, message: wire.Message) -> None:
        """For the agent, if there is one."""
        return

    def say(self, text: str, *, warning: bool = False) -> None:
        """In the pod's log."""
        (log.warning if warning else log.info)(text)


_of_rank: dict[int, Session] = {}


def serve_this_process(session: Session) -> None:
    _of_rank[os.getpid()] = session


def serves_this_process() -> bool:
    return os.getpid() in _of_rank


def current() -> Session:
    if session := _of_rank.get(os.getpid()):
        return session
    if IN_RANK_VARIABLE in os.environ:
        raise RuntimeError(
            "checkpoints.save and checkpoints.latest work only in the rank's own process, and this is a child of it. "
            "Call them in the task's function, and pass the path on"
        )
    if (prefixes := workload().checkpoint_prefixes()) is None:
        return Nowhere()
    if int(os.environ.get("WORLD_SIZE") or os.environ.get("HOROVOD_SIZE") or 1) > 1:
        raise RuntimeError(
            "With several ranks, checkpoints need this package's agent. "
            "Give the task ElasticTorch, SafeHorovod or HorovodJob as its task_config"
        )
    return _plain_task(Attempt(*prefixes))


def carry_out(transfer: Transfer, operation: Callable[[], T]) -> T:
    """For work in the caller's own process. A failure of the store becomes one that Flyte retries."""
    try:
        return transfer.run(operation)
    except StoreError as error:
        raise workload().recoverable_error(
            f"Cannot transfer the checkpoint to or from the blob store: {error}"
        ) from error
    except Unusable as error:
        raise workload().recoverable_error(str(error)) from error


def disk_error(cause: object) -> OSError:
    return OSError(
        f"Cannot copy the checkpoint on this pod's disk ({cause}). "
        "If the disk is full, free some room, or choose another with FLYTE_MULTIGPU_SCRATCH_DIR"
    )


class Nowhere(Session):
    """A script, or a platform that gives no checkpoint prefix."""

    round = 0

    def ask(self, request: t.TrainingRequest) -> str:
        return ""

    def save(self, path: Path, step: int) -> None:
        warnings.warn("checkpoints.save stores nothing, because Flyte has given no checkpoint prefix", stacklevel=3)

    def latest(self) -> Path | None:
        self.latest_step()
        return None

    def latest_step(self) -> int | None:
        if variable(os.environ, RESUME_FROM):
            raise RuntimeError(
                f"{RESUME_FROM} is set, but works only in a task to which Flyte gives a checkpoint prefix. "
                "Unset it. `flyte-multigpu checkpoints fetch` gives the checkpoint's files"
            )
        return None


class PlainTask(Session):
    """Nobody would finish an upload after this process, so `save` does it before it returns."""

    round = 0

    def __init__(self, attempt: Attempt) -> None:
        directory = tempfile.mkdtemp(dir=_own_directory().name)
        order = KeepCheckpoints(attempt, 0, directory, socket.gethostname())
        self._checkpoints, self._trainings = PodCheckpoints(order), Trainings(order)
        self._last: Name | None = None
        transfer = Transfer("look for the checkpoint to resume from", attempt.prefix)
        for sentence in carry_out(transfer, lambda: resuming.inheritance(attempt)).passed_by:
            log.warning(sentence)

    def save(self, path: Path, step: int) -> None:
        self._last = Name.following(self._last, 0, step)
        save = SaveId(*self._last)
        try:
            snapshot = self._checkpoints.snapshots.take(TakeSnapshot(save, 0, (Source(str(path), (0,), ""),)))
        except OSError as error:
            raise disk_error(error) from error
        _store(self._checkpoints, snapshot, SaveIsWhole(save, 1))

    def ask(self, request: t.TrainingRequest) -> str:
        if isinstance(request, t.StoreSnapshot):
            _store(self._trainings.checkpoints(request.key, request.has_own_files), *self._trainings.take(request))
        if not isinstance(request, t.FindTraining | t.FetchSnapshot):
            return ""
        transfer = Transfer("fetch the checkpoint", self._checkpoints.series.uri())
        return carry_out(transfer, lambda: self._trainings.read(request, transfer))

    def latest(self) -> Path | None:
        transfer = Transfer("fetch the checkpoint", self._checkpoints.series.uri())
        try:
            return carry_out(transfer, lambda: self._checkpoints.latest(0, transfer))
        except OSError as error:
            raise disk_error(error) from error

    def latest_step(self) -> int | None:
        transfer = Transfer("look for the checkpoint", self._checkpoints.series.uri())
        return carry_out(transfer, lambda: self._checkpoints.latest_step(transfer))


def _store(checkpoints: PodCheckpoints, snapshot: Snapshot, whole: SaveIsWhole) -> None:
    transfer = Transfer(f"upload the checkpoint of step {whole.save.step}", checkpoints.series.uri())
    try:
        carry_out(transfer, lambda: checkpoints.upload(snapshot, transfer))
    finally:
        snapshot.discard()
    carry_out(transfer, lambda: checkpoints.tidy(whole.save.name, checkpoints.complete(whole, transfer)))


_plain_task = functools.cache(PlainTask)


def scratch_dir() -> Path:
    directory = Path(os.environ.get(SCRATCH_VARIABLE) or Path(_own_directory().name, "scratch"))
    directory.mkdir(parents=True, exist_ok=True)
    return directory


@functools.cache
def _own_directory() -> tempfile.TemporaryDirectory[str]:
    """Removed when the process exits."""
    if parent := variable(os.environ, "FLYTE_MULTIGPU_SCRATCH_DIR"):
        os.makedirs(parent, exist_ok=True)
    return tempfile.TemporaryDirectory(prefix="flyte-multigpu-", dir=parent or None, ignore_cleanup_errors=True)

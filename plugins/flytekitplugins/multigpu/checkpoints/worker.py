"""The process that keeps a pod's checkpoints for one round. It outlives the ranks, so their crash loses no upload."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Callable
from pathlib import Path

from ..child import Channel
from ..gang.messages import Progressed, Resumed
from .format import Name
from .keeper import Keeper, Unavailable, describe, persistently
from .messages import CheckpointAnswer, FinishUploads, KeepCheckpoints, LatestWanted, SnapshotWanted
from .series import Series, log
from .uploads import Uploads


class _Format(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("WARNING: " if record.levelno == logging.WARNING else "") + record.getMessage()


def main(channel: Channel) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Format())
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    threading.excepthook = _die
    order = channel.receive(KeepCheckpoints)
    if "://" in order.attempt.prefix:
        import flytekit  # noqa: F401  Its import is not safe from several threads at once.
    keeper = Keeper(Series(order.attempt, order.round), Path(order.directory), order.position, order.pods, order.began)
    uploads = Uploads(keeper, lambda step: channel.send(Progressed(step)))

    def save(request: SnapshotWanted) -> None:
        uploads.make_room(order.patience)
        uploads.add(keeper.snapshot(Name(order.round, request.era, request.step), [*map(Path, request.paths)]))

    def latest() -> Path | None:
        if path := persistently(keeper.latest, order.patience):
            channel.send(Resumed(keeper.resumed_step))
        return path

    def answer(id: int, work: Callable[..., Path | None], *arguments: object) -> None:
        try:
            channel.send(CheckpointAnswer(id, "done", str(work(*arguments) or "")))
        except Unavailable as error:
            channel.send(CheckpointAnswer(id, "unavailable", str(error)))
        except ValueError as error:
            channel.send(CheckpointAnswer(id, "misuse", str(error)))
        except OSError as error:
            channel.send(CheckpointAnswer(id, "disk", describe(error)))

    for request in channel:
        if isinstance(request, SnapshotWanted):
            answer(request.id, save, request)
        elif isinstance(request, LatestWanted):
            answer(request.id, latest)
        elif isinstance(request, FinishUploads):
            uploads.drain()
            break
    os._exit(0)


def _die(failed: threading.ExceptHookArgs) -> None:
    """The agent notices a worker that has gone, and would not notice one whose uploads have stopped."""
    threading.__excepthook__(failed)
    os._exit(1)

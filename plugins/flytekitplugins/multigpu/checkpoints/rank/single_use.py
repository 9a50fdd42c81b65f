"""A task has one series of checkpoints, so only one of its trainings can resume from it."""

from __future__ import annotations

import os
import weakref

_finished: dict[str, weakref.ref[object]] = {}


def note_finished(trainer: object, checkpoint: str | os.PathLike[str]) -> None:
    _finished[os.fspath(checkpoint)] = weakref.ref(trainer)


def refuse_second_trainer(trainer: object, checkpoint: str | os.PathLike[str]) -> None:
    """Such as the next fold of a cross-validation, which would silently start from another fold's weights."""
    if (first := _finished.get(os.fspath(checkpoint))) and first() is not trainer:
        raise RuntimeError(
            f"A second Trainer resumes from {checkpoint}, which can belong to only one of them. "
            "Give each its own task, or give the callback and checkpoints.latest() to only one"
        )

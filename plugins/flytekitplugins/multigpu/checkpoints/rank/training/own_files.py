"""The checkpoint files that a library writes on the user's schedule, into the user's folders."""

from __future__ import annotations

import contextlib
import functools
import json
import os
from collections.abc import Iterable
from pathlib import Path

from ....protocol import wire
from ...core import files
from ...core.format import OWN_FILES
from ...core.training_messages import FindTraining, StoredTraining
from ..session import Session, scratch_dir


@functools.cache
def places() -> dict[str, str]:
    """As they are when the rank begins. The first two may be elsewhere on another pod."""
    return {"scratch": str(scratch_dir()), "work": os.getcwd(), "root": "/"}


def notes() -> Path:
    return scratch_dir().parent / "unsettled"


def find(session: Session, key: str = "") -> StoredTraining:
    """Also puts the stored files back. Without a key it does only that, for every training."""
    answer = session.ask(FindTraining(key=key, places=places(), notes=str(notes())))
    return wire.decode_as(StoredTraining, answer.encode()) if answer else StoredTraining()


def stored_name(path: Path) -> str:
    place = next(name for name, folder in places().items() if path.is_relative_to(folder))
    return f"{OWN_FILES}/{place}/{path.relative_to(places()[place])}"


def local_path(stored_name: str) -> Path:
    _, place, rest = stored_name.split("/", 2)
    return Path(places()[place], rest)


def write_places(file: Path, paths: Iterable[str]) -> None:
    file.write_text(json.dumps({path: stored_name(Path(os.path.abspath(path))) for path in paths}))


def read_places(file: Path) -> dict[str, str]:
    """Where those paths are on this pod."""
    return {path: str(local_path(name)) for path, name in json.loads(file.read_text()).items()}


def listed(paths: Iterable[str | Path]) -> dict[str, str]:
    """The files at or under `paths` on this pod, by their paths in the store."""
    found: dict[str, str] = {}
    for path in (Path(os.path.abspath(each)) for each in paths):
        with contextlib.suppress(FileNotFoundError):  # On a shared volume, another pod may be deleting old ones.
            found |= {stored_name(file): str(file) for file in files.find(path)[0].values()}
    return found

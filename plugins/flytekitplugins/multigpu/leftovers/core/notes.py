"""The two files through which the agent and a rank speak of leftovers. Forks of the rank can use them too."""

from __future__ import annotations

import enum
import json
import os
import time
from pathlib import Path
from typing import NamedTuple

from .places import Kind

# Set for a rank that may be restarted: "first" in the pod's first round, and "later" after that.
ROUND_VARIABLE = "_FLYTE_MULTIGPU_LEFTOVERS"
_INDEX = "leftovers.json"
_NOTES = "leftovers.notes"


class Act(str, enum.Enum):
    CREATES = "creates"  # Nothing was there.
    NAMES_AT_RANDOM = "names at random"
    EXTENDS = "extends"  # Opened for writing with its content kept. `size` is what it had.
    REPLACES = "replaces"
    READS = "reads"
    READS_BACK = "reads back"  # What this process wrote.
    TESTS = "tests"
    LISTS = "lists"
    ADDS = "adds"  # Reading it is part of adding to it, as with an archive or a database.
    MEETS = "meets"  # torch's FileStore.
    STARTS = "starts"  # A child process. The path is empty.
    REFUSES = "refuses"  # The rank failed because it exists.
    FAILS_ON = "fails on"  # The rank failed right after it read it.
    SCRATCH = "scratch"


class Note(NamedTuple):
    act: Act
    path: str
    at: float
    size: int = 0


class Index(NamedTuple):
    leftovers: list[str]
    kinds: dict[str, Kind]


def meeting_suffix(round: int) -> str:
    """For a FileStore in a folder that others may share."""
    return f".round-{round}"


def write_index(directory: Path, index: Index) -> None:
    draft = directory / f"{_INDEX}.draft"
    directory.mkdir(parents=True, exist_ok=True)
    draft.write_text(json.dumps(index))
    draft.rename(directory / _INDEX)


def await_index(directory: str) -> Index:
    """It appears once the files are as the round may see them."""
    path, began = Path(directory, _INDEX), time.monotonic()
    while not path.exists():
        time.sleep(max(0.002, min(0.25, (time.monotonic() - began) / 2)))  # Polling slows a machine that is slow.
    leftovers, kinds = json.loads(path.read_text())
    return Index(leftovers, {folder: Kind(kind) for folder, kind in kinds.items()})


class NoteWriter:
    def __init__(self, directory: str) -> None:
        self.path = os.path.join(directory, _NOTES)

    def write(self, act: Act, path: str, size: int = 0) -> None:
        """Keeps no descriptor, since the user's code may close it, and the number go to a file of theirs."""
        fd = os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            os.write(fd, json.dumps([act, path, time.time(), size]).encode() + b"\n")
        finally:
            os.close(fd)


class NoteReader:
    def __init__(self, directory: Path) -> None:
        self._path = directory / _NOTES
        self._offset = 0

    def new_notes(self) -> list[Note]:
        try:
            with self._path.open("rb") as file:
                file.seek(self._offset)
                text = file.read()
        except OSError:
            return []
        whole = text[: text.rfind(b"\n") + 1]
        self._offset += len(whole)
        return [note for note in map(_parse, whole.splitlines()) if note]


def _parse(line: bytes) -> Note | None:
    try:
        act, *rest = json.loads(line)
        return Note(Act(act), *rest)
    except (ValueError, TypeError):  # Cut short by a full disk.
        return None

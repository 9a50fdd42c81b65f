"""A rank's return value: the paths in it, and the moment at which rank 0 may convert it."""

from __future__ import annotations

import collections
import dataclasses
import datetime
import enum
import io
import itertools
import os
import tempfile
import time
import typing
from collections.abc import Iterator
from pathlib import Path
from types import UnionType
from typing import Any, Protocol

import psutil

from ...checkpoints.core.messages import SCRATCH_VARIABLE
from ...protocol.messages import RankReturned, ReturnedFiles
from ...protocol.rank_messages import OTHERS_AT_WORK, RankAssignment
from ...rank import threads
from ...storage import blobs
from ...storage.outage import pauses
from ...system import open_files
from ...system.child import Channel
from ..core import records
from ..core.datasets import DatasetsReturned
from ..core.records import RankFolders, Stamp, Upload
from .digests import digest_of

_PLAIN = (int, float, str, bool, type(None), datetime.date, datetime.timedelta, enum.Enum)
_CONTAINERS = (list, dict, typing.Union, UnionType)
# They must fit a message. Beyond that, a rank's directories are taken to be where rank 0's are.
_MOST_DIRECTORIES = 1000
_MOST_DATASETS = 20


class FileTypes(Protocol):
    """What the Workload knows of files in a return value."""

    classes: tuple[type, ...]
    """Where an output has one of these types, plain text is a path."""

    def path_of(self, value: object) -> str | None:
        """Empty for a file that will not be uploaded, and None for any other kind of value."""

    def dataset_in(self, value: object) -> object | None:
        """A dataset's dataframe or address, and None for any other kind of value."""

    def drafts_directory(self) -> str: ...

    def working_directory(self) -> str | None: ...


class ReturnValue:
    """Runs in every rank. Only rank 0's value is converted, and the others say where their pods' files are."""

    def __init__(self, assignment: RankAssignment, channel: Channel, file_types: FileTypes) -> None:
        self._types = file_types
        self._assignment = assignment
        self._channel = channel
        self._positions: dict[str, str] = {}
        self._bases: dict[str, str] = {}
        self._uploads: dict[str, Upload] = {}
        self.is_lazy = False
        """Whether converting it runs the user's code, which can happen only once."""

    def settle(self, value: Any, output_types: dict[str, Any]) -> None:
        """Called when the task's function has returned. Returns when `value` is ready to be converted."""
        is_plain = all(map(_is_plain, output_types.values()))
        outputs = list(value) if isinstance(value, tuple) else [value]
        lazy = [] if is_plain else [o for o in outputs if isinstance(o, Iterator) and not isinstance(o, io.IOBase)]
        self.is_lazy = bool(lazy)
        if self._assignment.rank != 0:
            for iterator in lazy:
                collections.deque(iterator, maxlen=0)
        elif lazy:  # Its body has yet to run, side by side with the other ranks'.
            self._announce(outputs, output_types)
            return
        threads.wait(self._assignment, self._channel)
        # No other rank can change a plain value, and rank 0 need not keep its GPU for them.
        if not is_plain:
            self._wait_for_writers(self._announce(outputs, output_types))

    def uploading(self, path: str, uri: str, stamps: dict[str, Stamp] | None = None) -> None:
        """Called before each upload of the conversion. `stamps` are for one that the task's function has made."""
        path = os.path.abspath(path)
        sandbox = self._types.drafts_directory()
        if path in self._positions or not Path(path).is_relative_to(sandbox):  # Otherwise a transformer's own draft.
            holders = [name for name, base in self._bases.items() if Path(path).is_relative_to(base)]
            base = max(holders, key=lambda name: len(self._bases[name]), default="")
            relative = os.path.relpath(path, self._bases[base]) if base else ""
            position, stamps = self._positions.get(path, ""), records.take_stamps(path) if stamps is None else stamps
            self._uploads[uri] = Upload(path, uri, os.path.isdir(path), position, base, relative, stamps)

    def record_uploads(self) -> ReturnedFiles | None:
        """Raises StoreError."""
        if not self._uploads:
            return None
        prefix, uploads = f"{self._assignment.held_outputs_uri}-files", self._uploads.values()
        blobs.write(blobs.join(prefix, records.UPLOADS), records.encode(uploads))
        return ReturnedFiles(prefix, has_directory=any(upload.is_directory for upload in uploads))

    def flush_open_files(self) -> None:
        """Python's exit may not: it frees what a module holds in any order, and some of it never."""
        if self._bases:
            open_files.flush_all()

    def _announce(self, outputs: list[Any], output_types: dict[str, Any]) -> list[str]:
        """Returns the local paths in `outputs`."""
        found: dict[str, str] = {}
        for (name, hint), output in zip(output_types.items(), outputs, strict=False):
            found.update(_paths_in(output, name, self._types, text_is_path=_names_files(hint, self._types)))
        self._positions = {path: position for position, path in found.items()}
        self._bases = _bases(self._types.working_directory())
        directories = [(position, path) for position, path in found.items() if os.path.isdir(path)]
        self._channel.send(RankFolders(self._assignment.rank, self._bases, dict(directories[:_MOST_DIRECTORIES])))
        if self._assignment.world_size > 1:
            self._announce_datasets(dict(zip(output_types, outputs, strict=False)))
        self._channel.send(RankReturned(self._assignment.round, self._assignment.rank))
        return list(found.values())

    def _announce_datasets(self, outputs: dict[str, Any]) -> None:
        values = (each for name, output in outputs.items() for each in _values_in(output, name, self._types))
        found = ((position, data) for position, value in values if (data := self._types.dataset_in(value)) is not None)
        digests = {position: digest_of(data) for position, data in itertools.islice(found, _MOST_DATASETS)}
        if known := {position: digest for position, digest in digests.items() if digest}:
            self._channel.send(DatasetsReturned(self._assignment.rank, known))

    def _wait_for_writers(self, paths: list[str]) -> None:
        if self._assignment.rank != 0:
            return
        pause = pauses(0.002, 0.2)
        while self._assignment.world_size > 1 and Path(self._assignment.directory, OTHERS_AT_WORK).exists():
            time.sleep(next(pause))
        # A child process or another rank's exit handler may have yet to make it. What they add later is collected.
        deadline = time.monotonic() + self._assignment.timeouts.shutdown
        while not all(map(os.path.exists, paths)) and time.monotonic() < deadline:
            if self._assignment.world_size == 1 and len(psutil.Process().children()) == 0:
                return
            time.sleep(next(pause))


def _bases(working_directory: str | None) -> dict[str, str]:
    bases = {
        "current": os.getcwd(),
        "home": os.path.expanduser("~"),
        "temporary": tempfile.gettempdir(),
        "scratch": os.environ.get(SCRATCH_VARIABLE),
        "working": working_directory,
    }
    return {name: os.path.abspath(path) for name, path in bases.items() if path}


def _is_plain(hint: Any) -> bool:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in _CONTAINERS:
        return bool(arguments) and all(map(_is_plain, arguments))
    return origin is None and isinstance(hint, type) and (hint in _PLAIN or issubclass(hint, enum.Enum))


def _names_files(hint: Any, types: FileTypes) -> bool:
    if arguments := typing.get_args(hint):
        return any(_names_files(argument, types) for argument in arguments)
    return isinstance(hint, type) and issubclass(hint, types.classes)


def _paths_in(output: Any, name: str, types: FileTypes, *, text_is_path: bool) -> Iterator[tuple[str, str]]:
    for position, value in _values_in(output, name, types):
        path = str(value) if text_is_path and isinstance(value, str | Path) else types.path_of(value)
        if path and (local := blobs.local_path(str(path))):
            yield position, os.path.abspath(local)


def _values_in(value: Any, position: str, types: FileTypes) -> Iterator[tuple[str, Any]]:
    """What containers hold, but for numbers."""
    parts: dict[Any, Any] = {}
    if isinstance(value, dict | list | tuple):
        parts = value if isinstance(value, dict) else dict(enumerate(value))
    elif types.path_of(value) is None and (dataclasses.is_dataclass(value) or hasattr(type(value), "model_fields")):
        parts = getattr(value, "__dict__", {})
    else:
        yield position, value
    for key, part in parts.items():
        if not isinstance(part, int | float):
            yield from _values_in(part, f"{position}/{key}", types)

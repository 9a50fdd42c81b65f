"""The `Dir`s in a rank's return value. The SDK uploads one within the task's function, and not after it."""

from __future__ import annotations

import os
import shutil
import sys
import zlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from flyte.io import Dir, File

from ...outputs.core.records import Stamp, take_stamps
from ..shared import pod_inputs

_END_BYTES = 4096
_UPLOAD_TRIES = 10


@dataclass
class Uploaded:
    path: str
    uri: str
    stamps: dict[str, Stamp]
    """From just before the upload."""
    ends: dict[str, int | None]
    """A checksum of the last bytes of each file that nobody wrote to during the upload."""
    is_superseded: bool = False

    def is_snapshot(self) -> bool:
        """Whether the task has used the directory again. Ranks that only finish their parts add, append and rename."""
        now = take_stamps(self.path)
        inodes = {stamp.inode for stamp in now.values()}

        def is_replaced(name: str, old: Stamp) -> bool:
            if (new := now.get(name)) is None:
                return old.inode not in inodes
            return new != old and (new.size <= old.size or _end_of(self.path, name, old) != self.ends[name])

        return self.is_superseded or any(is_replaced(name, self.stamps[name]) for name in self.ends)


class ReturnedDirectories:
    """The `FileTypes` of a return value."""

    classes: tuple[type, ...] = ()

    def __init__(self) -> None:
        self._uploaded: dict[str, Uploaded] = {}

    async def upload(self, path: str, put: Callable[[], Awaitable[str]]) -> str:
        before = take_stamps(path)
        for tries_left in reversed(range(_UPLOAD_TRIES)):
            try:
                uri = await put()
                break
            except (FileNotFoundError, shutil.Error):  # Another rank may have renamed its draft meanwhile.
                if not tries_left:
                    raise
                before |= take_stamps(path)
        ends = {name: _end_of(path, name, stamp) for name, stamp in before.items()}
        at_rest = {name: ends[name] for name, stamp in take_stamps(path).items() if before.get(name) == stamp}
        for earlier in self._uploaded.values():
            if earlier.path == path:
                earlier.is_superseded, earlier.stamps, earlier.ends = True, {}, {}
        self._uploaded[uri] = Uploaded(path, uri, before, at_rest)
        return uri

    def choose(self, value: Any, *, warn: bool) -> list[Uploaded]:
        """Called as the function returns: those that are to get every pod's files. The rest stay as they are stored."""
        uris = dict.fromkeys(each.path for each in pod_inputs.files_in(value, (Dir,)) if self.path_of(each))
        returned = [self._uploaded[uri] for uri in uris]
        self._uploaded = {each.uri: each for each in returned if not each.is_snapshot()}
        for path in sorted({each.path for each in returned if each.uri not in self._uploaded}) if warn else ():
            print(
                f"WARNING: {path} was used again after `Dir.from_local`. That Dir is returned as it was uploaded, "
                "without the files that other ranks wrote later or on other pods.",
                file=sys.stderr,
                flush=True,
            )
        return list(self._uploaded.values())

    def path_of(self, value: object) -> str | None:
        if not isinstance(value, File | Dir):
            return None
        uploaded = self._uploaded.get(value.path)
        return uploaded.path if uploaded and os.path.isdir(uploaded.path) else ""

    def dataset_in(self, value: object) -> None:
        return None

    def drafts_directory(self) -> str:
        return os.devnull

    def working_directory(self) -> None:
        return None


def _end_of(directory: str, name: str, stamp: Stamp) -> int | None:
    try:
        with open(os.path.join(directory, name), "rb") as file:
            file.seek(max(stamp.size - _END_BYTES, 0))
            return zlib.crc32(file.read(min(stamp.size, _END_BYTES)))
    except OSError:
        return None

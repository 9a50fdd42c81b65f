"""Which of several pods' files go into a returned directory, and under what names."""

from __future__ import annotations

import posixpath
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .records import Source, Stamp


class Placement(NamedTuple):
    source: Source
    name: str
    stored_name: str


def to_compare(sources: Sequence[Source]) -> set[tuple[int, str, int]]:
    """The upload, name and size of files of which only their digests can tell whether they are equal."""
    stamps: dict[tuple[int, str, int], set[Stamp]] = defaultdict(set)
    for source in sources:
        for name, stamp in source.stamps.items():
            stamps[source.upload, name, stamp.size].add(stamp)
    return {key for key, different in stamps.items() if len(different) > 1}


def place(sources: Sequence[Source]) -> Iterator[Placement]:
    """For the sources of one upload. Equal files count once; of different ones the lowest rank's keeps the name."""
    reserved = {path for source in sources for name in source.stamps for path in (name, *_folders_of(name))}
    files: set[str] = set()
    folders: set[str] = set()
    seen: set[tuple[str, object]] = set()
    for source in sorted(sources, key=lambda source: source.rank):
        for name, stamp in source.stamps.items():
            content = name, source.digests.get(name, stamp)
            if content in seen:
                continue
            seen.add(content)
            stored_name = name
            # Only one part of a path can be in the way: itself, or a folder of it that is another pod's file.
            obstacle = name if name in folders else next((p for p in (*_folders_of(name), name) if p in files), None)
            if obstacle:
                stored_name = _free_name(obstacle, source.rank, reserved) + name.removeprefix(obstacle)
            files.add(stored_name)
            folders.update(_folders_of(stored_name))
            yield Placement(source, name, stored_name)


def _folders_of(name: str) -> list[str]:
    return [name[:at] for at, character in enumerate(name) if character == "/"]


def _free_name(name: str, rank: int, reserved: set[str]) -> str:
    """Keeps the extension, so that a reader of `*.csv` gets every pod's rows."""
    stem, extension = posixpath.splitext(name)
    stem += f".rank-{rank}"
    while stem + extension in reserved:
        stem += "_"
    return stem + extension

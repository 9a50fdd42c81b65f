"""The process that stores what rank 0's own upload lacks: other pods' files, and what was written after it."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from ...checkpoints.core.files import in_parallel, sha256_of
from ...protocol.failure import name_some
from ...protocol.messages import CollectFiles
from ...storage import blobs
from ...storage.errors import Missing, StoreError, Unavailable
from ...storage.outage import Outage, ride_out
from ...system.child import Channel
from ...system.logs import log, log_to_stderr
from ..core import merging, records
from ..core.records import (
    CollectorAnswer,
    CollectorAwaits,
    CollectorOrder,
    CollectorWorks,
    RankFolders,
    Source,
    Stamp,
    Upload,
)
from . import writers

T = TypeVar("T")


class Collector:
    """One pod's part. All pods end a step before any begins the next. Methods raise StoreError and OSError."""

    def __init__(self, order: CollectorOrder, on_progress: Callable[[], None] = lambda: None) -> None:
        self._order = order
        self._on_progress = on_progress
        self._outage = Outage("store the task's outputs")
        self._uploads = records.decode_uploads(*self._read([records.UPLOADS]))
        self._own: list[Source] = []

    def paths(self) -> list[str]:
        return [path for upload in self._uploads for path in self._places(upload)]

    def list_files(self) -> None:
        self._own = [source for number in range(len(self._uploads)) for source in self._sources(number)]
        self._share("listed")

    def compare(self) -> None:
        unsure = merging.to_compare(self._everyones("listed"))
        self._own = [replace(source, digests=dict(self._digests(source, unsure))) for source in self._own]
        self._share("compared")

    def upload(self) -> None:
        everyones, ranks = self._everyones("compared"), {folders.rank for folders in self._order.ranks}
        transfers, renamed = [], []
        for number, upload in enumerate(self._uploads):
            for source, name, stored_name in merging.place([each for each in everyones if each.upload == number]):
                is_stored = source.rank == 0 and upload.stamps.get(name) == source.stamps[name]
                if source.rank in ranks and not is_stored:
                    uri = blobs.join(upload.uri, stored_name) if name else upload.uri
                    transfers.append((Path(source.path, name), uri))
                    renamed += [f"{name} as {stored_name}"] if stored_name != name else []
        in_parallel(lambda transfer: self._send(*transfer), transfers)
        if transfers:
            log.info(f"Added {len(transfers)} of this pod's files to the task's outputs.")
        if renamed:
            log.warning(f"Ranks wrote different files of one name. This pod's are stored too: {name_some(renamed)}.")

    def _places(self, upload: Upload) -> dict[str, tuple[int, bool]]:
        """By each path on this pod: its lowest rank, and whether it is where rank 0's is."""
        places: dict[str, tuple[int, bool]] = {}
        for folders in self._order.ranks:
            if upload.is_directory or folders.rank == 0:
                path, is_same = _place_of(upload, folders)
                places.setdefault(os.path.realpath(path), (folders.rank, is_same))
        return places

    def _sources(self, number: int) -> Iterator[Source]:
        upload = self._uploads[number]
        for path, (rank, is_same) in self._places(upload).items():
            # A directory of the rank's own choice may be a stand-in, full of files that no rank wrote.
            stamps = records.take_stamps(path, changed_since=0.0 if is_same else self._order.pod_began)
            yield Source(number, rank, path, {**self._drop_drafts(upload, stamps), **stamps} if rank == 0 else stamps)

    def _drop_drafts(self, upload: Upload, now: dict[str, Stamp]) -> dict[str, Stamp]:
        """What stays of rank 0's upload. A file that its writer has renamed since would be stored twice."""
        inodes = {stamp.inode for name, stamp in now.items() if name not in upload.stamps}
        drafts = {name for name, stamp in upload.stamps.items() if name not in now and stamp.inode in inodes}
        for name in drafts:
            self._insist(functools.partial(blobs.remove, blobs.join(upload.uri, name)))
        return {name: stamp for name, stamp in upload.stamps.items() if name not in drafts}

    def _digests(self, source: Source, unsure: set[tuple[int, str, int]]) -> Iterator[tuple[str, str]]:
        for name, stamp in source.stamps.items():
            if (source.upload, name, stamp.size) in unsure and (path := Path(source.path, name)).exists():
                yield name, sha256_of(path, lambda _: self._on_progress())

    def _share(self, step: str) -> None:
        if self._order.pods > 1:
            uri = blobs.join(self._order.prefix, f"{step}-{self._order.position}.json")
            self._insist(lambda: blobs.write(uri, records.encode(self._own)))

    def _everyones(self, step: str) -> list[Source]:
        if self._order.pods == 1:
            return self._own
        listings = self._read([f"{step}-{position}.json" for position in range(self._order.pods)])
        return [source for listing in listings for source in records.decode_sources(listing)]

    def _read(self, names: list[str]) -> list[bytes]:
        found = self._insist(lambda: blobs.read_many([blobs.join(self._order.prefix, name) for name in names]))
        if None in found:
            raise Missing(f"{blobs.join(self._order.prefix, names[found.index(None)])} is gone")
        return [data for data in found if data]

    def _send(self, file: Path, uri: str) -> None:
        def on_progress(_: int) -> None:
            self._outage.progressed()
            self._on_progress()

        try:
            self._insist(lambda: blobs.upload(file, uri, on_progress))
        except StoreError as error:
            raise type(error)(f"{file}: {error}") from error

    def _insist(self, operation: Callable[[], T]) -> T:
        result = ride_out(operation, self._outage, self._order.prefix)
        self._on_progress()
        return result


def _place_of(upload: Upload, folders: RankFolders) -> tuple[str, bool]:
    """The directory that the rank returned in that position. Failing that, rank 0's path as this rank would have it."""
    base = folders.bases.get(upload.base)
    same = os.path.normpath(os.path.join(base, upload.relative)) if base and folders.rank else upload.path
    own = folders.returned.get(upload.position, same)
    # Code that returns "." or "/tmp" on the other ranks only means that they have nothing to return.
    is_stand_in = any(Path(base).is_relative_to(own) for base in folders.bases.values())
    return (same, True) if own == same or is_stand_in else (own, False)


def main(channel: Channel) -> None:
    log_to_stderr()
    order, told_at = channel.receive(CollectorOrder), time.monotonic()

    def on_progress() -> None:
        nonlocal told_at
        if time.monotonic() > told_at + 1:
            told_at = time.monotonic()
            channel.send(CollectorWorks())

    try:
        collector = Collector(order, on_progress)
        steps = {"list": collector.list_files, "compare": collector.compare, "upload": collector.upload}
        for request in channel:
            if isinstance(request, CollectorAwaits):
                writers.wait(request, collector.paths(), on_progress)
            elif isinstance(request, CollectFiles):
                steps[request.step]()
            channel.send(CollectorAnswer())
    except (StoreError, OSError, writers.StillWriting) as error:
        channel.send(CollectorAnswer(str(error), recoverable=isinstance(error, Unavailable | OSError)))

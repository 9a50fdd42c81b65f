"""One pod's checkpoints in one round: the upload of its snapshots, and its copy of the one to resume from."""

from __future__ import annotations

import shutil
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from ...protocol.failure import name_ranks, name_some
from ...storage import blobs
from ...storage.errors import StoreError
from . import files, merging
from .format import STEPS, File, Listing, Name, Unusable
from .messages import Found, KeepCheckpoints, SaveIsWhole
from .series import KEPT, Series, log
from .snapshots import Snapshot, Snapshots
from .transfer import Transfer

_BEFORE_ALL = Name(0, 0, -1)


class Incomplete(Exception):
    """Ranks that did not call `save` have files that the checkpoint lacks. The text says which."""


class PodCheckpoints:
    def __init__(self, order: KeepCheckpoints, folder: str = STEPS) -> None:
        directory = Path(order.directory)
        self.series = Series(order.attempt, order.round, order.pod, directory, folder)
        self.snapshots = Snapshots(directory / "snapshots", order.began, only_pod=order.pods == 1)
        self._order = order
        self._resumed = directory / "resumed"
        self._views: dict[tuple[File, ...], Path] = {}
        self._has_every_view = False
        self._resumed_digests: dict[str, set[str]] = defaultdict(set)
        self.resumed_step: int | None = None
        self._parts: dict[Name, dict[int, Listing]] = defaultdict(dict)
        self._warned: set[str] = set()

    def upload(self, snapshot: Snapshot, transfer: Transfer) -> None:
        """After an error, another call sends only what is missing."""
        folder = self._folder(snapshot.name, snapshot.part)

        def send(number: int) -> None:
            file, copy = snapshot.files[number], snapshot.directory / str(number)
            uri = blobs.join(folder, files.object_name(number, file.path))
            digest = files.sha256_of(copy, transfer.progress_of(uri))
            blobs.upload(copy, uri, transfer.progress_of(uri))
            snapshot.uploaded[number] = replace(file, uri=uri, size=copy.stat().st_size, sha256=digest)

        numbers = range(len(snapshot.files))
        files.in_parallel(send, [number for number in numbers if number not in snapshot.uploaded])
        part = Listing(
            tuple(snapshot.uploaded[number] for number in numbers),
            str(snapshot.name),
            snapshot.lone_file,
            has_resumed=self._has_every_view,
            folders=tuple(snapshot.folders),
            world=self._order.world,
            largest_world=self._order.largest_world,
        )
        self.series.add_part(snapshot.name, snapshot.part, part)
        self._parts[snapshot.name][snapshot.part] = part

    def complete(self, whole: SaveIsWhole, transfer: Transfer) -> Listing | None:
        """The manifest, if every part is stored. Raises Incomplete, Damaged and Unusable."""
        name = whole.save.name
        own = self._parts.get(name, {})
        parts = (
            [own[n] for n in sorted(own)] if {*own} == {*range(whole.parts)} else self.series.parts(name, whole.parts)
        )
        if parts is None:
            return None
        manifest = self._union(whole, parts, transfer)
        self.series.complete(name, manifest)
        log.info(f"The checkpoint of step {name.step} is complete: {_amount(manifest.files)}.")
        return manifest

    def _union(self, whole: SaveIsWhole, parts: Sequence[Listing], transfer: Transfer) -> Listing:
        resumed = self.series.pin(transfer)
        self._check(whole, parts, resumed)
        manifest = merging.union(parts, resumed)
        manifest = replace(manifest, by_some_ranks=whole.by_some_ranks)
        manifest = replace(manifest, has_resumed=manifest.has_resumed and not whole.by_some_ranks)
        if not manifest.files:
            raise Incomplete("no pod has a file at the path given to checkpoints.save")
        if manifest.retired:
            paths = name_some(repr(file.path) for file in manifest.retired)
            self._warn_once(f"checkpoints.latest will leave out {paths}, which ranks wrote that have since gone.")
        return manifest

    def _check(self, whole: SaveIsWhole, parts: Sequence[Listing], resumed: Listing) -> None:
        if whole.by_some_ranks and resumed.world == self._order.world:
            # Such as the first of ranks that take turns. Within a round, the grouper sees this.
            callers = {rank for part in parts for file in part.files for rank in file.ranks}
            if absent := {file.ranks[0] for file in resumed.files if file.ranks and callers.isdisjoint(file.ranks)}:
                raise Incomplete(
                    f"checkpoints.save was called without {name_ranks(absent)}, whose files the checkpoint before has. "
                    "Call it on every rank that writes a file"
                )
        # A pod that writes the same files as the saver may be a save ahead by the time that it is looked at.
        held = {(file.path, file.sha256) for part in parts for file in part.files}
        later = [part for name, own in list(self._parts.items()) if name > whole.save.name for part in own.values()]
        ahead = {(file.path, file.sha256) for part in later for file in part.files}
        for found in whole.found:
            known = held if found.same_disk else held | ahead
            if missing := [repr(path) for path, digest in found.digests.items() if (path, digest) not in known]:
                raise Incomplete(_lacking(found, missing))

    def written_at(self, path: Path) -> dict[str, str]:
        return self.snapshots.written_at(path, self._resumed_digests)

    def remove(self, name: Name) -> None:
        """This pod's parts of a save that will never be whole."""
        for part in self._parts.pop(name, {}):
            blobs.remove(self.series.uri("data", str(name), "parts", f"{part}.json"))
            blobs.remove_all(self._folder(name, part))

    def tidy(self, name: Name, manifest: Listing | None, pending: Collection[Name] = ()) -> None:
        """After an upload. What fails here is made up for after the next."""
        try:
            if manifest:
                self.series.prune(keep_pin=not manifest.has_resumed)
            newest = name if manifest else max(self.series.names(), default=_BEFORE_ALL)
        except (StoreError, Unusable) as error:
            log.warning(f"Could not delete old checkpoints, and will try again after the next: {error}")
            newest = _BEFORE_ALL
        self.snapshots.keep_only(newest, name, KEPT, pending)
        for older in [each for each in list(self._parts) if each < newest]:
            self._parts.pop(older, None)

    def latest(self, rank: int, transfer: Transfer) -> Path | None:
        """Ranks that get the same files share one copy. Raises Unusable."""
        pin = self.series.usable_pin(transfer)
        if pin is None:
            return None
        own, of_others = self._view(pin, rank)
        if (key := tuple(own)) not in self._views:
            directory = self._resumed / str(self.series.round) / str(len(self._views))
            self._fetch(pin, [*own, *of_others], directory, transfer)
            self._views[key] = directory / own[0].path if pin.lone_file else directory
            self._has_every_view = all(tuple(self._view(pin, each)[0]) in self._views for each in self._order.ranks)
        if of_others:
            paths = name_some(repr(file.path) for file in of_others)
            self._warn_once(
                f"A world of {pin.world} saved different files under one name, and the world is now "
                f"{self._order.world}. Each rank gets that of the rank with its number. The others are at {paths}."
            )
        return self._views[key]

    def latest_step(self, transfer: Transfer) -> int | None:
        """Downloads nothing. Raises Unusable."""
        pin = self.series.usable_pin(transfer)
        self.resumed_step = _step_of(pin) if pin else None
        return self.resumed_step

    def _view(self, pin: Listing, rank: int) -> tuple[list[File], list[File]]:
        return merging.view(pin, rank, self._order.ranks, self._order.world)

    def _fetch(self, pin: Listing, wanted: list[File], directory: Path, transfer: Transfer) -> None:
        earlier = [each for each in self._resumed.glob("*/*") if each != directory]
        uploaded = self.snapshots.copies_of(pin.name, wanted)

        def local_copies(file: File) -> list[Path]:
            return [*uploaded.get(file, ()), *(each / file.path for each in earlier)]

        downloaded = self.series.fetch(wanted, directory, transfer, local_copies)
        files.make_folders(pin.folders, directory)
        for file in wanted:
            self.snapshots.note_resumed(file.path, directory / file.path)
            self._resumed_digests[file.path].add(file.sha256)
        for other in self._resumed.iterdir():
            if other != directory.parent:
                shutil.rmtree(other, ignore_errors=True)
        self.resumed_step = step = _step_of(pin)
        source = f"{downloaded / 1e6:.1f} MB of it downloaded" if downloaded else "from this pod's disk"
        if not self._views:
            log.info(f"Resuming from the checkpoint of step {step}: {_amount(wanted)}, {source}.")

    def _folder(self, name: Name, part: int) -> str:
        return self.series.uri("data", str(name), f"part-{part}")

    def _warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            log.warning(text)


def _step_of(pin: Listing) -> int:
    return int(pin.name.rpartition("-")[2])


def _lacking(found: Found, paths: list[str]) -> str:
    how = "which changed after the call" if found.same_disk else "which the ranks that called it do not have"
    return (
        f"only some ranks call checkpoints.save, and pod {found.pod} has {name_some(paths)} at that path, {how}. "
        "Call checkpoints.save on every rank that writes a file"
    )


def _amount(listed: Sequence[File]) -> str:
    return f"{len(listed)} file{'s' * (len(listed) != 1)}, {sum(file.size for file in listed) / 1e6:.1f} MB"

"""One API's checkpoints in the blob store, as one round sees them: completing, pinning and deleting.

Pods agree through the store alone. A reader raises a fence and then lists; a deleter lists and then looks for a later
round's fence. So however long a pod of an old round stalls, it never deletes what a later round has chosen.
"""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Iterator
from dataclasses import replace

from ..storage import blobs
from .attempts import Attempt
from .format import Damaged, Listing, Name, overlay, root_of

KEPT = 2
_LATER_ATTEMPT = "later-attempt"

log = logging.getLogger("flytekitplugins.multigpu")


class Series:
    """The checkpoints of `checkpoints.save`, each of which replaces the one before."""

    folder = "steps"

    def __init__(self, attempt: Attempt, round: int) -> None:
        self.attempt = attempt
        self.round = round
        self._pin: Listing | None = None
        self._pinning = threading.RLock()
        self._announced = False

    def uri(self, *names: str, prefix: str | None = None) -> str:
        return blobs.join(root_of(prefix or self.attempt.prefix), self.folder, *names)

    def pin(self) -> Listing:
        """What this round resumes from, the same for all who ask. It has no files if there is nothing."""
        if self.round == 0 and not self.attempt.previous:
            return Listing()
        with self._pinning:
            if self._pin is None:
                self._announce()
                uri = self.uri("pins", f"{self.round}.json")
                self._pin = Listing.decode(blobs.read(uri) or blobs.create(uri, self._choose().encode()))
            return self._pin

    def add_part(self, name: Name, position: int, pods: int, part: Listing) -> list[Listing] | None:
        """Call it once the part's files are stored. Returns all the parts if none is missing any more."""
        if pods == 1:
            return [part]
        folder = self.uri("data", str(name), "parts")
        blobs.write(blobs.join(folder, f"{position}.json"), part.encode())
        expected = [f"{each}.json" for each in range(pods)]
        if not set(expected) <= set(blobs.names(folder)):
            return None
        stored = [blobs.read(blobs.join(folder, each)) for each in expected]
        return [Listing.decode(data) for data in stored if data] if all(stored) else None

    def complete(self, name: Name, manifest: Listing) -> None:
        self._announce()
        blobs.write(self.uri("manifests", f"{name}.json"), manifest.encode())

    def names(self, folder: str = "manifests", prefix: str | None = None) -> list[Name]:
        """Newest first."""
        return sorted(filter(None, map(Name.parse, blobs.names(self.uri(folder, prefix=prefix)))), reverse=True)

    def prune(self, *, keep_pin: bool) -> None:
        """Deletes only in this attempt: an earlier prefix may be another execution's."""
        pinned = self.pin().manifests
        obsolete = self._obsolete(self.names())
        if not obsolete or self._is_superseded():
            return
        for name in obsolete:
            manifest = self.uri("manifests", f"{name}.json")
            if not (keep_pin and manifest in pinned):
                blobs.remove(manifest)
                blobs.remove_all(self.uri("data", str(name)))

    def _obsolete(self, complete: list[Name]) -> list[Name]:
        if len(complete) < KEPT:
            return []
        return [name for name in sorted({*complete, *self.names("data")}) if name < complete[KEPT - 1]]

    def _is_superseded(self) -> bool:
        fences = blobs.names(self.uri("fences"))
        return any(fence == _LATER_ATTEMPT or (fence.isdecimal() and int(fence) > self.round) for fence in fences)

    def _announce(self) -> None:
        if not self._announced:
            self.attempt.announce()
            self._announced = True

    def _choose(self) -> Listing:
        blobs.write(self.uri("fences", str(self.round)), b"")
        chosen = self._choose_in(self.attempt.prefix, [name for name in self.names() if name.round < self.round])
        if chosen.files:
            return chosen
        self.attempt.wait_for_last_saves()
        for prefix in self.attempt.earlier():
            with contextlib.suppress(OSError):  # A prefix that is read-only is that of an execution that has ended.
                blobs.write(self.uri("fences", _LATER_ATTEMPT, prefix=prefix), b"")
            if (chosen := self._choose_in(prefix, self.names(prefix=prefix))).files:
                break
        return chosen

    def _choose_in(self, prefix: str, names: list[Name]) -> Listing:
        return next(self._intact(prefix, names), Listing())

    def _intact(self, prefix: str, names: list[Name]) -> Iterator[Listing]:
        for name in names:
            uri, data = self.uri("manifests", f"{name}.json", prefix=prefix), self.uri("data", str(name), prefix=prefix)
            try:
                if (stored := blobs.read(uri)) is None:
                    continue
                manifest, sizes = Listing.decode(stored), blobs.sizes(data)
                for file in manifest.files:
                    if sizes.get(file.uri.removeprefix(f"{data}/")) != file.size:
                        raise Damaged(f"{file.path} is missing or has changed")
            except Damaged as error:
                log.warning(f"Passing over the checkpoint {uri}: {error}.")
            else:
                yield replace(manifest, manifests=(uri,))


class FlyteSeries(Series):
    """The saves of Flyte's own API. Any rank makes one alone, and it replaces only the files of the same name."""

    folder = "flyte"

    def __init__(self, attempt: Attempt, round: int) -> None:
        super().__init__(attempt, round)
        self._paths: dict[Name, frozenset[str]] = {}

    def next_name(self, rank: int, after: int) -> Name:
        """Later than every save that is complete, whatever the pods' clocks say."""
        return Name(self.round, 1 + max([after, *(name.era for name in self.names())]), rank)

    def _choose_in(self, prefix: str, names: list[Name]) -> Listing:
        intact = list(self._intact(prefix, names))
        files = overlay(intact)
        used = set(files)
        return Listing(files, manifests=tuple(each.manifests[0] for each in intact if used.intersection(each.files)))

    def _obsolete(self, complete: list[Name]) -> list[Name]:
        obsolete = []
        versions: dict[str, int] = {}
        for name in complete:
            if name not in self._paths and (stored := blobs.read(self.uri("manifests", f"{name}.json"))):
                self._paths[name] = frozenset(file.path for file in Listing.decode(stored).files)
            paths = self._paths.get(name, frozenset())
            versions.update({path: versions.get(path, 0) + 1 for path in paths})
            if paths and all(versions[path] > KEPT for path in paths):
                obsolete.append(name)
        # In this round, a save without a manifest may be another rank's that is under way.
        abandoned = [name for name in super()._obsolete(complete) if name.round < self.round and name not in complete]
        return [*obsolete, *abandoned]

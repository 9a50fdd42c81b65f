"""One API's checkpoints in the blob store, as one round sees them: completing, pinning and deleting.

A reader raises a fence and then lists; a deleter lists and then looks for a later round's fence. So however long a pod
of an old round stalls, it never deletes what a later round has chosen. Only a newer checkpoint makes one needless:
nothing is deleted because a reader could not use it.
"""

from __future__ import annotations

import collections
import contextlib
import hashlib
import json
import logging
import secrets
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ...protocol.failure import name_some
from ...storage import blobs
from ...storage.errors import Refused, StoreError
from . import files, resuming
from .attempts import Attempt
from .format import FLYTE, MAX_STEP, STEPS, Damaged, File, Listing, Name, Unusable, root_of
from .merging import overlay
from .transfer import Transfer

KEPT = 2
_ROUNDS_KEPT = 3
# A save of Flyte's API lists the others only after this share of their number has been added.
_LISTING_SHARE = 1 / 8
_LATER_ATTEMPT = "later-attempt"
_MOST_PROBLEMS_SHOWN = 3

log = logging.getLogger("flytekitplugins.multigpu")


@dataclass
class _Search:
    """What is learnt on the way from the newest checkpoint back."""

    transfer: Transfer | None
    problems: list[str] = field(default_factory=list)
    suspects: set[str] = field(default_factory=set)


class Series:
    """Checkpoints of which each replaces the one before, such as those of `checkpoints.save`."""

    def __init__(self, attempt: Attempt, round: int, pod: str, directory: Path, folder: str = STEPS) -> None:
        """`pod` is this pod's name, and `directory` is for temporary files."""
        self.folder = folder
        self.attempt = attempt
        self.round = round
        self._pod = pod
        self._directory = directory
        self._pin: Listing | None = None
        self._pinning = threading.RLock()
        self._announced = False

    def uri(self, *names: str, prefix: str | None = None) -> str:
        return blobs.join(root_of(prefix or self.attempt.prefix), self.folder, *names)

    def pin(self, transfer: Transfer | None = None) -> Listing:
        """What this round resumes from, the same for all who ask. It has no name if there is nothing to use."""
        if self.round == 0 and not (self.attempt.previous or self.attempt.resume_from):
            return Listing()
        with self._pinning:
            if self._pin is None:
                self._announce()
                uri = self.uri("pins", f"{self.round}.json")
                try:
                    if not (stored := blobs.read(uri)):
                        chosen = self._choose(self._places(), transfer)
                        stored = blobs.create(uri, chosen.encode())
                        if self.round > _ROUNDS_KEPT and not chosen.failure:
                            self._forget_old_rounds()
                    self._pin = Listing.decode(stored)
                except Damaged as error:
                    raise Unusable(f"Pod {self._pod} cannot resume from {uri}: {error}. Check the node") from error
            return self._pin

    def usable_pin(self, transfer: Transfer) -> Listing | None:
        """None only if nothing was ever stored. Raises Unusable."""
        pin = self.pin(transfer)
        if pin.failure:
            raise Unusable(pin.failure)
        return pin if pin.files or pin.folders else None

    def newest_in(self, prefixes: Iterable[str]) -> Listing:
        """What a retry of those attempts would resume from. It writes nothing to the store."""
        return self._choose(((prefix, self.names(prefix=prefix)) for prefix in prefixes), None)

    def stored_in(self, prefix: str) -> Iterator[tuple[Name, Listing | None]]:
        """Newest first, with None for one that cannot be used. It writes nothing to the store."""
        names, withdrawn = self.names(prefix=prefix), self._reasons("withdrawn", prefix)
        usable = {
            name: manifest
            for name, manifest, is_intact in self._examine(prefix, names, _Search(None))
            if is_intact and not (manifest.by_some_ranks and name.round in withdrawn)
        }
        return ((name, usable.get(name)) for name in names)

    def fetch(
        self,
        wanted: Sequence[File],
        directory: Path,
        transfer: Transfer,
        local_copies: Callable[[File], Sequence[Path]] = lambda file: (),
    ) -> int:
        """Returns the bytes downloaded. Raises Unusable, and leaves a marker so that the next round tests the file."""

        def fetch(file: File) -> int:
            try:
                return files.fetch(file, directory, local_copies(file), transfer.progress_of(file.uri))
            except Damaged as error:
                with contextlib.suppress(StoreError):
                    note = json.dumps({"uri": file.uri, "pod": self._pod, "round": self.round})
                    blobs.create(self.uri("suspects", _key(file)), note.encode())
                raise Unusable(
                    f"Pod {self._pod} cannot read {file.path!r} of the checkpoint: {error}. The stored file is "
                    "damaged, or this node garbles what it reads. Nothing was deleted. A restart tests the file "
                    "again, and resumes from the checkpoint before if it is still bad"
                ) from error

        return sum(files.in_parallel(fetch, wanted))

    def add_part(self, name: Name, number: int, part: Listing) -> None:
        """Call it once the part's files are stored."""
        blobs.write(self.uri("data", str(name), "parts", f"{number}.json"), part.encode())

    def parts(self, name: Name, count: int) -> list[Listing] | None:
        """None while one is missing. Raises Damaged."""
        folder = self.uri("data", str(name), "parts")
        expected = [f"{each}.json" for each in range(count)]
        if not set(expected) <= set(blobs.names(folder)):
            return None
        stored = blobs.read_many([blobs.join(folder, each) for each in expected])
        return [Listing.decode(data) for data in stored if data] if all(stored) else None

    def complete(self, name: Name, manifest: Listing) -> None:
        """A manifest to which every rank contributed replaces one that was written before the last of them came."""
        self._announce()
        uri, data = self.uri("manifests", f"{name}.json"), manifest.encode()
        if blobs.create(uri, data) != data and not manifest.by_some_ranks:
            blobs.write(uri, data)

    def note_doubt(self, reason: str, *, withdraws: bool) -> None:
        """Says why this round's saves give no checkpoint. `withdraws` extends that to those that seemed whole."""
        self._announce()
        blobs.create(self.uri("withdrawn" if withdraws else "unclear", str(self.round)), json.dumps(reason).encode())

    def names(self, folder: str = "manifests", prefix: str | None = None) -> list[Name]:
        """Newest first."""
        return sorted(filter(None, map(Name.parse, blobs.names(self.uri(folder, prefix=prefix)))), reverse=True)

    def prune(self, *, keep_pin: bool) -> None:
        """Deletes only in this attempt: an earlier prefix may be another execution's."""
        pinned = self.pin().manifests
        obsolete = self._find_obsolete()
        if not obsolete or self._is_superseded():
            return
        for name in obsolete:
            manifest = self.uri("manifests", f"{name}.json")
            if not (keep_pin and manifest in pinned):
                blobs.remove(manifest)
                blobs.remove_all(self.uri("data", str(name)))

    def _forget_old_rounds(self) -> None:
        """The newest fence holds off all that an older one does, and the newest pin shows what an older one would."""
        with contextlib.suppress(StoreError):
            oldest_saved = min((name.round for name in self.names()), default=0)
            for folder in ("pins", "fences", "withdrawn", "unclear"):
                names = {
                    int(n): name for name in blobs.names(self.uri(folder)) if (n := name.split(".")[0]).isdecimal()
                }
                old = sorted(round for round in names if round <= self.round)[:-_ROUNDS_KEPT]
                for round in old:
                    if folder in ("pins", "fences") or round < oldest_saved:
                        blobs.remove(self.uri(folder, names[round]))

    def _find_obsolete(self) -> list[Name]:
        return self._obsolete(self.names())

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

    def _choose(self, places: Iterable[tuple[str, list[Name]]], transfer: Transfer | None) -> Listing:
        search, visited = _Search(transfer), []
        for prefix, names in places:
            visited.append(prefix)
            search.suspects.update(blobs.names(self.uri("suspects", prefix=prefix)))
            if (chosen := self._choose_in(prefix, names, search)).manifests:
                for problem in search.problems:
                    log.warning(f"Resuming from an older checkpoint, because {problem}.")
                return chosen
        problems = search.problems or [*self._vanished(visited)][:1]
        return Listing(failure=_nothing_usable(problems)) if problems else Listing()

    def _places(self) -> Iterator[tuple[str, list[Name]]]:
        blobs.create(self.uri("fences", str(self.round)), b"")
        yield self.attempt.prefix, [name for name in self.names() if name.round < self.round]
        self.attempt.wait_for_last_saves()
        for prefix in self.attempt.earlier():
            with contextlib.suppress(Refused):  # A prefix that is read-only is that of an execution that has ended.
                blobs.create(self.uri("fences", _LATER_ATTEMPT, prefix=prefix), b"")
            yield prefix, self.names(prefix=prefix)
        for prefix in resuming.inheritance(self.attempt).prefixes:
            yield prefix, self.names(prefix=prefix)

    def _choose_in(self, prefix: str, names: list[Name], search: _Search) -> Listing:
        withdrawn, unclear = self._reasons("withdrawn", prefix), self._reasons("unclear", prefix)
        chosen, since = Listing(), -1
        for name, manifest, is_intact in self._examine(prefix, names, search):
            if is_intact and not (manifest.by_some_ranks and name.round in withdrawn):
                chosen, since = manifest, name.round
                break
        search.problems += [reason for round, reason in {**unclear, **withdrawn}.items() if round > since]
        return chosen

    def _reasons(self, folder: str, prefix: str) -> dict[int, str]:
        rounds = [int(each) for each in blobs.names(self.uri(folder, prefix=prefix)) if each.isdecimal()]
        rounds = [round for round in rounds if prefix != self.attempt.prefix or round < self.round]
        notes = blobs.read_many([self.uri(folder, str(round), prefix=prefix) for round in rounds])
        return {round: _reason_in(note) for round, note in zip(rounds, notes, strict=True)}

    def _examine(self, prefix: str, names: list[Name], search: _Search) -> Iterator[tuple[Name, Listing, bool]]:
        """Each manifest that can be read, and whether its files are intact."""
        for name, stored, sizes in self._read(prefix, names):
            uri, data = self.uri("manifests", f"{name}.json", prefix=prefix), self.uri("data", str(name), prefix=prefix)
            manifest = None
            try:
                manifest = _as_found(Listing.decode(stored), uri, data)
                for file in manifest.files:
                    if sizes.get(file.uri.removeprefix(f"{data}/")) != file.size:
                        raise Damaged(f"{file.path!r} is missing or has changed")
                    if _key(file) in search.suspects:
                        self._test(file, search)
            except Damaged as error:
                search.problems.append(f"pod {self._pod} finds {uri} damaged: {error}")
                if manifest:
                    yield name, manifest, False
            else:
                yield name, manifest, True

    def _read(self, prefix: str, names: list[Name]) -> Iterator[tuple[Name, bytes, dict[str, int]]]:
        """Each manifest that is still there, and the sizes of its objects. Mostly the first is all that is needed."""
        for name in names:
            if (stored := blobs.read(self.uri("manifests", f"{name}.json", prefix=prefix))) is not None:
                yield name, stored, blobs.sizes(self.uri("data", str(name), prefix=prefix))

    def _test(self, file: File, search: _Search) -> None:
        self._directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self._directory) as directory:
            files.fetch(file, Path(directory), (), search.transfer.progress_of(file.uri) if search.transfer else None)

    def _vanished(self, prefixes: list[str]) -> Iterator[str]:
        """An earlier round's pin shows that there was a checkpoint."""
        for prefix in prefixes:
            own = f"{self.round}.json" if prefix == self.attempt.prefix else None
            pins = [name for name in blobs.names(self.uri("pins", prefix=prefix)) if name != own]
            for stored in blobs.read_many([self.uri("pins", name, prefix=prefix) for name in pins]):
                with contextlib.suppress(Damaged):
                    for manifest in Listing.decode(stored or b"").manifests:
                        yield f"{manifest}, from which an earlier round resumed, has been deleted"


def _as_found(manifest: Listing, uri: str, data: str) -> Listing:
    """Its files are those beside it, also where the folder has been copied, or its address is spelt another way."""
    inside = f"/data/{data.rpartition('/')[2]}/"
    found = tuple(replace(file, uri=blobs.join(data, file.uri.rpartition(inside)[2])) for file in manifest.files)
    return replace(manifest, files=found, manifests=(uri,))


def _key(file: File) -> str:
    return hashlib.sha256(file.uri.encode(errors="backslashreplace")).hexdigest()[:32]


def _reason_in(note: bytes | None) -> str:
    try:
        return str(json.loads(note or b""))
    except ValueError:
        return "the calls of checkpoints.save were unclear"


def _nothing_usable(problems: Sequence[str]) -> str:
    return (
        f"Checkpoints were saved, and none can be used: {'; '.join(problems[:_MOST_PROBLEMS_SHOWN])}. "
        "Nothing was deleted. To begin from nothing, start a new execution without FLYTE_MULTIGPU_RESUME_FROM"
    )


class FlyteSeries(Series):
    """The saves of Flyte's own API. Any rank makes one alone, and it replaces only the files of the same name."""

    def __init__(self, attempt: Attempt, round: int, pod: str, directory: Path) -> None:
        super().__init__(attempt, round, pod, directory, FLYTE)
        self._paths: dict[Name, frozenset[str]] = {}
        """Of the complete saves that this process knows."""
        self._known_paths: set[str] = set()
        self._has_replaced = False
        self._saves_since_listing = 0

    def next_name(self, after: int) -> Name:
        """Later than every save that is complete, whatever the pods' clocks say, and unlike any under way.

        There may be thousands of saves, so the highest name leaves a marker, which only a higher one removes.
        """
        markers = self.names("newest")
        name = Name(self.round, 1 + max([after, *(each.era for each in markers)]), secrets.randbelow(MAX_STEP))
        blobs.write(self.uri("newest", str(name)), b"")
        with contextlib.suppress(Refused):
            for marker in markers:
                if marker < name:
                    blobs.remove(self.uri("newest", str(marker)))
        return name

    def complete(self, name: Name, manifest: Listing) -> None:
        super().complete(name, manifest)
        self._saves_since_listing += 1
        self._learn(name, manifest)

    def would_replace_all(self, paths: set[str]) -> bool:
        """Whether a save of these is whole by itself. Of a first save it is not known what others belong to it."""
        earlier = self._known_paths | {file.path for file in (self._pin.files if self._pin else ())}
        return bool(earlier) and earlier <= paths

    def _learn(self, name: Name, manifest: Listing) -> None:
        self._paths[name] = paths = frozenset([*(f.path for f in manifest.files), *(f.path for f in manifest.folders)])
        self._has_replaced |= not paths.isdisjoint(self._known_paths)
        self._known_paths |= paths

    def _read(self, prefix: str, names: list[Name]) -> Iterator[tuple[Name, bytes, dict[str, int]]]:
        """All are needed, so they are read together."""
        stored = blobs.read_many([self.uri("manifests", f"{name}.json", prefix=prefix) for name in names])
        sizes: dict[str, dict[str, int]] = collections.defaultdict(dict)
        for path, size in blobs.sizes(self.uri("data", prefix=prefix)).items() if names else ():
            folder, _, rest = path.partition("/")
            sizes[folder][rest] = size
        return ((name, data, sizes[str(name)]) for name, data in zip(names, stored, strict=True) if data is not None)

    def _choose_in(self, prefix: str, names: list[Name], search: _Search) -> Listing:
        examined = list(self._examine(prefix, names, search))
        intact = [manifest for _, manifest, is_intact in examined if is_intact]
        chosen = overlay(intact)
        used, paths = set(chosen), {file.path for file in chosen}
        sources = tuple(each.manifests[0] for each in intact if used.intersection(each.files) or each.folders)
        damaged = overlay(manifest for _, manifest, _ in examined)
        if sources and (lost := [repr(file.path) for file in damaged if file.path not in paths]):
            failure = _nothing_usable([f"no copy of {name_some(lost)} is intact", *search.problems])
            return Listing(manifests=sources, failure=failure)
        return Listing(chosen, manifests=sources, folders=tuple({f: f for each in intact for f in each.folders}))

    def _find_obsolete(self) -> list[Name]:
        abandoned = self._list_saves() if self._saves_since_listing >= len(self._paths) * _LISTING_SHARE else []
        obsolete = []
        versions: collections.Counter[str] = collections.Counter()
        for name in sorted(self._paths, reverse=True) if self._has_replaced else ():
            versions.update(paths := self._paths[name])
            if paths and all(versions[path] > KEPT for path in paths):
                obsolete.append(name)
                del self._paths[name]
        self._has_replaced = False
        return [*obsolete, *abandoned]

    def _list_saves(self) -> list[Name]:
        """Learns of other processes' saves. Returns those that earlier rounds never completed."""
        complete = self.names()
        self._paths = {name: self._paths[name] for name in complete if name in self._paths}
        unread = [name for name in complete if name not in self._paths]
        stored = blobs.read_many([self.uri("manifests", f"{name}.json") for name in unread])
        for name, data in zip(unread, stored, strict=True):
            with contextlib.suppress(Damaged):
                self._learn(name, Listing.decode(data or b""))
        self._saves_since_listing = 0
        # In this round, a save without a manifest may be another rank's that is under way.
        return [name for name in {*self._obsolete(complete)} - {*complete} if name.round < self.round]

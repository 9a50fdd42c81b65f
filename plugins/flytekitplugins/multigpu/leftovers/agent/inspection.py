"""What one round does with the leftovers in one pod, from its ranks' notes and from the files themselves."""

from __future__ import annotations

import collections
import itertools
import math
import os
import stat
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from ..core import content, kernel
from ..core.messages import Findings, Mix, Refusal, Use
from ..core.notes import Act, Note
from ..core.places import Kind
from ..core.rules import decisive
from .history import History, Leftover, status_of

_MOST_REPORTED = 20
_MOST_LISTED = 20_000
# File times come from a clock that lags by up to a tick.
_TICK = 0.011

Series = tuple[str, str]


@dataclass
class Seen:
    """The result of one inspection."""

    mixes: dict[str, Mix] = field(default_factory=dict)
    uses: dict[str, Use] = field(default_factory=dict)
    refused: dict[str, int] = field(default_factory=dict)
    """With the rank that failed."""
    unchanged: set[str] = field(default_factory=set)
    superseded: list[str] = field(default_factory=list)


class Inspection:
    """Made before the round's ranks may run."""

    def __init__(self, history: History, leftovers: dict[str, Leftover]) -> None:
        self.leftovers = leftovers
        self.began = time.time() - _TICK
        self._history = history
        self._files = {path: each for path, each in leftovers.items() if not each.is_folder}
        newest = sorted((f for f in self._files.values() if stat.S_ISREG(f.status.st_mode)), key=lambda f: -f.written)
        self._fingerprints = {f.path: content.fingerprint(f.path, f.status.st_size) for f in newest[:1000]}
        self.caches = history.caches_among(leftovers)
        self.first_reads = kernel.FirstReads(file.path for file in newest if self._has_only_our_readers(file))
        self._children: dict[str, list[Leftover]] = collections.defaultdict(list)
        for leftover in leftovers.values():
            self._children[os.path.dirname(leftover.path)].append(leftover)
        self._acts: dict[Act, dict[str, float]] = collections.defaultdict(dict)
        """When each act was first done to each path."""
        self._failures: list[tuple[int, Note]] = []
        self._old_names = {folder: set(_listing(folder)) for folder in self._children}
        self._read_unchanged: dict[str, float] = {}
        self._born: dict[str, float] = {}
        self._successors: dict[Series, float] = {}
        """When this round made its first file of each series."""

    @property
    def watched_paths(self) -> list[str]:
        return [*{*self.leftovers, *self._children}]

    @property
    def read_paths(self) -> list[str]:
        return list(self._read_unchanged)

    def take(self, rank: int, notes: list[Note]) -> None:
        for note in notes:
            first = self._acts[note.act]
            first[note.path] = min(note.at, first.get(note.path, math.inf))
            if note.act in (Act.REFUSES, Act.FAILS_ON):
                self._failures.append((rank, note))

    def inspect(self) -> Seen:
        seen = Seen()
        self._find_successors()
        native_reads = self.first_reads.collect()
        statuses = {path: status_of(path) for path in self._files}
        seen.unchanged = {path for path, now in statuses.items() if _is_same(self._files[path].status, now)}
        for path, file in self._files.items():
            now = statuses[path]
            is_changed = path not in seen.unchanged or path in self._acts[Act.ADDS]
            if now and is_changed and (mix := self._addition(file, now)):
                seen.mixes[path] = mix
            if (at := self._read_at(file, now, native_reads, path in seen.unchanged)) is not None:
                self._note_read(seen, file, at)
        for path, at in self._acts[Act.TESTS].items():
            if path in self.leftovers and not self._is_gathered(self.leftovers[path], at):
                self._note_look(seen, self.leftovers[path])
        for folder, at in self._acts[Act.LISTS].items():
            self._note_listing(seen, folder, at)
        for rank, note in self._failures:
            seen.refused.update(dict.fromkeys(self._refused_with(note), rank))
        seen.superseded = [each.path for each in self.leftovers.values() if self._is_superseded(seen, each)]
        return seen

    def findings(self, seen: Seen, round: int, pod: str) -> Findings:
        untouched = [self._files[path] for path in seen.unchanged - seen.mixes.keys()]
        begun = min((mix.begun for mix in seen.mixes.values()), default=0.0)
        untouched = [file for file in untouched if file.path not in self.caches or file.written > begun]
        untouched = [file for file in untouched if file.path not in self._acts[Act.EXTENDS] or file.status.st_size]
        untouched += filter(self._is_marker_folder, self.leftovers.values())
        newest = max((file.written for file in untouched), default=0.0)

        def is_movable(path: str) -> bool:
            return self._history.may_move(self.leftovers[path], is_mixed=True)

        def completed(mix: Mix) -> Mix:
            redone = mix.repeats and self.leftovers[mix.path].written > newest
            return replace(mix, redone=redone, is_movable=is_movable(mix.path))

        mixes = sorted(seen.mixes.values(), key=lambda mix: mix.begun)
        mixes = mixes if len(mixes) <= _MOST_REPORTED else mixes[:1] + mixes[1 - _MOST_REPORTED :]
        refused = {rank: path for path, rank in reversed(seen.refused.items())}
        return Findings(
            round,
            pod,
            decisive(seen.uses.values()),
            tuple(map(completed, mixes)),
            tuple(Refusal(path, rank, is_movable(path)) for rank, path in refused.items()),
            has_untouched=bool(untouched or any(not use.is_cache for use in seen.uses.values())),
            has_superseded=bool(seen.superseded),
        )

    def within(self, leftover: Leftover) -> Iterator[Leftover]:
        """The files that it is or holds."""
        if not leftover.is_folder:
            yield leftover
        for child in self._children.get(leftover.path, ()):
            yield from self.within(child)

    def _has_only_our_readers(self, file: Leftover) -> bool:
        return (file.is_noted or file.kind != Kind.COMMON) and not file.path.endswith(content.DATABASE_SUFFIXES)

    def _find_successors(self) -> None:
        self._successors.clear()  # A rank's note can change a file's series.
        for folder, old_names in self._old_names.items():
            for name in set(_listing(folder)) - old_names:
                path = os.path.join(folder, name)
                is_foreign = (
                    self._history.places.kinds.get(folder) == Kind.COMMON and path not in self._acts[Act.CREATES]
                )
                if path not in self._born and not is_foreign and (status := status_of(path)):
                    self._born[path] = (
                        self._acts[Act.CREATES].get(path) or (kernel.birth(path) or status.st_ctime) + _TICK
                    )
        for path, born in self._born.items():
            series = self._series_of(path)
            self._successors[series] = min(born, self._successors.get(series, math.inf))

    def _addition(self, file: Leftover, now: os.stat_result) -> Mix | None:
        path, old, start = file.path, file.status, file.first_size or 0
        if file.kind == Kind.SCRATCH or not self._history.is_the_jobs(file) or old.st_size <= start:
            return None
        if now.st_ino != old.st_ino or path in self._acts[Act.CREATES] or not stat.S_ISREG(now.st_mode):
            return None
        if path in self._acts[Act.REPLACES] or path.endswith(content.DATABASE_SUFFIXES):
            return None
        if path in self._acts[Act.ADDS] or (now.st_size > old.st_size and content.is_database(path)):
            return Mix(path, self._history.begun(file))
        known = self._fingerprints.get(path)
        is_kept = (
            known == content.fingerprint(path, old.st_size) if known is not None else path in self._acts[Act.EXTENDS]
        )
        if now.st_size <= old.st_size or not is_kept:
            return None
        mix = Mix(path, self._history.begun(file), *content.compare(path, start, old.st_size))
        may_be_a_sidecars = file.kind == Kind.SHARED and not file.is_noted and path not in self._acts[Act.EXTENDS]
        return mix if mix.repeats or not may_be_a_sidecars else None

    def _read_at(
        self, file: Leftover, now: os.stat_result | None, native: dict[str, float], is_unchanged: bool
    ) -> float | None:
        """When the round read it before it changed it, if it did."""
        path, acts = file.path, self._acts
        noted = acts[Act.READS].get(path)
        if path in self._read_unchanged or not file.status.st_size:
            return self._read_unchanged.get(path)
        if path in acts[Act.ADDS]:
            # Only a query shows that a database is resumed from, and nothing does for an archive.
            at = noted if path in acts[Act.TESTS] and noted and noted < acts[Act.ADDS][path] else None
            at = at if at and content.is_database(path) else None
        elif path in native and content.is_database(path):
            # Its library reads it in any case, also in order to add to it.
            if noted is None:
                return native[path] if is_unchanged and path not in acts[Act.EXTENDS] else None
            at = noted
        else:
            is_touched = now is not None and now.st_atime_ns > file.status.st_atime_ns
            by_time = now.st_atime if now and is_touched and is_unchanged and self._has_only_our_readers(file) else None
            written = min(acts[act].get(path, math.inf) for act in (Act.EXTENDS, Act.REPLACES, Act.CREATES))
            is_first = noted is not None and (is_unchanged or path in native or noted < written < math.inf)
            at = noted if is_first else by_time or native.get(path)
        if at is not None:
            self._read_unchanged[path] = at
        return at

    def _note_read(self, seen: Seen, file: Leftover, at: float) -> None:
        path = file.path
        if (mix := seen.mixes.get(path)) and mix.repeats:
            return  # It read the file, and wrote it all again.
        part = next((each for each in self._with_folders(file) if self._made_first(each) < math.inf), None)
        if (
            part
            and self._made_first(part) < at
            and path not in self.caches
            and self._is_found_by_listing(part, path, at)
        ):
            self._note_gathering(seen, part)
        else:
            is_changed = path not in seen.unchanged
            seen.uses[path] = Use(path, file.written, path in self.caches and not is_changed, is_changed or bool(part))

    def _is_found_by_listing(self, part: Leftover, path: str, at: float) -> bool:
        """Code that asks for a file by its name knows what it is."""
        folder = os.path.dirname(part.path)
        first_listed = self._acts[Act.LISTS].get(folder, math.inf)
        if first_listed < self._made_first(part):
            return False
        is_native = path not in self._acts[Act.READS]
        return first_listed <= at or is_native or self._is_unique(part.path)

    def _is_gathered(self, leftover: Leftover, at: float) -> bool:
        """Whether a test for it only follows a listing of old and new files together."""
        listed = self._acts[Act.LISTS]
        parts = self._with_folders(leftover)
        return any(self._made_first(p) < listed.get(os.path.dirname(p.path), math.inf) <= at for p in parts)

    def _note_look(self, seen: Seen, leftover: Leftover) -> None:
        """`exists` before an append only decides on a header, so a look counts only if what it saw is unchanged."""
        files = list(self.within(leftover))
        if not files and not self._is_marker_folder(leftover):
            return
        if any(file.path not in seen.unchanged or file.path in seen.mixes for file in files):
            return
        if leftover.path in seen.mixes or leftover.path in self._acts[Act.EXTENDS] or self._has_grown(leftover):
            return
        continued = any(self._made_first(each) < math.inf for each in self._with_folders(leftover))
        is_cache = any(file.path in self.caches for file in files)
        written = max(each.written for each in files or [leftover])
        seen.uses.setdefault(leftover.path, Use(leftover.path, written, is_cache, continued))

    def _note_listing(self, seen: Seen, folder: str, first: float) -> None:
        for child in self._children.get(folder, ()):
            made = self._made_first(child)
            if first < made < math.inf or (made == math.inf and folder in self.leftovers):
                self._note_look(seen, child)
            elif made < first and child.path not in seen.uses and self._is_as_left(seen, child):
                self._note_gathering(seen, child)

    def _note_gathering(self, seen: Seen, part: Leftover) -> None:
        if part.kind != Kind.SCRATCH and part.first_size is None and self._history.is_the_jobs(part):
            seen.mixes[part.path] = Mix(part.path, self._history.begun(part))

    def _is_superseded(self, seen: Seen, leftover: Leftover) -> bool:
        if self._made_first(leftover) == math.inf or not self._is_as_left(seen, leftover):
            return False
        if leftover.path in seen.uses or any(
            f.path in seen.uses or f.path in self.caches for f in self.within(leftover)
        ):
            return False
        if leftover.is_folder and leftover.path in self._history.random_names and leftover.path not in self._children:
            return False  # Libraries leave such a folder in every round.
        # A child process may have tested for it unseen, and left it out of its work.
        is_seen = not self._acts[Act.STARTS] or self._is_unique(leftover.path)
        return is_seen and leftover.first_size is None and self._history.may_move(leftover)

    def _is_as_left(self, seen: Seen, leftover: Leftover) -> bool:
        return all(file.path in seen.unchanged for file in self.within(leftover)) and not self._has_grown(leftover)

    def _has_grown(self, leftover: Leftover) -> bool:
        if not leftover.is_folder:
            return False
        now = status_of(leftover.path)
        folders = (child for child in self._children.get(leftover.path, ()) if child.is_folder)
        return now is None or now.st_mtime_ns != leftover.status.st_mtime_ns or any(map(self._has_grown, folders))

    def _series_of(self, path: str) -> Series:
        folder, name = os.path.split(path)
        if path in self._history.random_names:
            return folder, f"{len(name)}/{os.path.splitext(name)[1]}"
        return folder, content.series_of(name)

    def _is_unique(self, path: str) -> bool:
        return path in self._history.random_names or content.looks_unique(os.path.basename(path))

    def _is_marker_folder(self, leftover: Leftover) -> bool:
        """An empty folder records nothing, unless it is one of a series."""
        is_empty = leftover.is_folder and leftover.path not in self._children
        return is_empty and "#" in self._series_of(leftover.path)[1] and not self._has_grown(leftover)

    def _made_first(self, leftover: Leftover) -> float:
        return self._successors.get(self._series_of(leftover.path), math.inf) if self._successors else math.inf

    def _with_folders(self, leftover: Leftover) -> Iterator[Leftover]:
        each: Leftover | None = leftover
        while each:
            yield each
            each = self.leftovers.get(os.path.dirname(each.path))

    def _refused_with(self, note: Note) -> list[str]:
        """A folder that was there before stands for the leftovers in it, and a refused name for its whole series."""
        leftover = self.leftovers.get(note.path)
        if leftover is None:
            refused = self._children.get(note.path, []) if note.path in self._acts[Act.LISTS] else []
        elif note.act == Act.REFUSES:
            neighbours = self._children[os.path.dirname(note.path)]
            refused = [
                leftover,
                *(each for each in neighbours if self._series_of(each.path) == self._series_of(note.path)),
            ]
        else:
            refused = [leftover]
        return [each.path for each in refused if each.kind != Kind.SCRATCH and self._history.is_the_jobs(each)]


def _is_same(old: os.stat_result, now: os.stat_result | None) -> bool:
    return now is not None and (now.st_ino, now.st_size, now.st_mtime_ns) == (old.st_ino, old.st_size, old.st_mtime_ns)


def _listing(folder: str) -> list[str]:
    try:
        with os.scandir(folder) as entries:
            return [entry.name for entry in itertools.islice(entries, _MOST_LISTED)]
    except OSError:
        return []

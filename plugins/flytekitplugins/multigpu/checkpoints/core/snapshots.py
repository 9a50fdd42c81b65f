"""Copies of what a pod's ranks save, on the pod's own disk."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import psutil

from ...protocol.failure import name_some
from . import files
from .format import File, Folder, Name
from .messages import TakeSnapshot

_Stamp = tuple[int, int, int]


@dataclass
class Snapshot:
    name: Name
    part: int
    directory: Path
    """Holds each file under its number."""
    files: list[File]
    """Without address and checksum."""
    folders: list[Folder]
    lone_file: bool
    fingerprint: str
    """Equal in pods that see the very same files."""
    uploaded: dict[int, File] = field(default_factory=dict)

    def discard(self) -> None:
        shutil.rmtree(self.directory, ignore_errors=True)


class Snapshots:
    def __init__(self, directory: Path, began: float, *, only_pod: bool) -> None:
        """`began` is the time of day at which the round did."""
        self._directory = directory
        self._began = began
        self._only_pod = only_pod
        self._stamps: dict[Path, _Stamp] = {}
        self._resumed: set[tuple[str, int, int]] = set()

    def note_resumed(self, path: str, copy: Path) -> None:
        status = copy.stat()
        self._resumed.add((path, status.st_size, status.st_mtime_ns))

    def take(self, order: TakeSnapshot) -> Snapshot:
        """Raises ValueError and OSError."""
        found: list[tuple[File, Path]] = []
        folders: list[Folder] = []
        stamps: dict[Path, _Stamp] = {}
        unfinished = _open_for_writing(order.absent_pids)
        for source in order.sources:
            if self._directory.resolve().is_relative_to(Path(source.path).resolve()):
                raise ValueError(f"{source.path} holds the snapshots themselves. Save a directory of your own")
            paths, empty = files.find(Path(source.path))
            folders += empty
            for path, original in paths.items():
                status = original.stat()
                stamps[original] = status.st_ino, status.st_size, status.st_mtime_ns
                # A copy or a move keeps the modification time, and not this one.
                fresh = max(status.st_ctime, status.st_mtime) >= self._began
                is_others = order.early and (status.st_mtime > order.called_at or original.resolve() in unfinished)
                file = File(
                    path,
                    "",
                    status.st_size,
                    "",
                    fresh,
                    mode=status.st_mode & 0o777,
                    ranks=source.ranks,
                    copied=(path, status.st_size, status.st_mtime_ns) in self._resumed,
                    source=hashlib.sha256(os.fsencode(source.identity)).hexdigest()[:12],
                    finished=fresh and stamps[original] != self._stamps.get(original) and not is_others,
                )
                found.append((file, original))
        if not found and self._only_pod and not order.early:
            paths_given = name_some(source.path for source in order.sources)
            raise ValueError(f"There is no file to save in {paths_given}. Write it first")
        fingerprint = hashlib.sha256(ascii([(file.path, stamps[each]) for file, each in found]).encode()).hexdigest()
        if fingerprint == order.unless:
            found = []
        elif order.unless:  # The volume only looked like the other pod's.
            found = [(replace(file, source=f"{file.source}-{order.part}"), each) for file, each in found]
        lone_file = not any(Path(source.path).is_dir() for source in order.sources)
        name = order.save.name
        directory = self._directory / str(name) / str(order.part)
        snapshot = Snapshot(name, order.part, directory, [file for file, _ in found], folders, lone_file, fingerprint)
        self._copy([original for _, original in found], snapshot, early=order.early)
        self._stamps = {**self._stamps, **stamps} if order.early else stamps
        return snapshot

    def take_listed(self, name: Name, part: int, fixed: Mapping[str, str], others: Mapping[str, str]) -> Snapshot:
        """Of local files, by their paths in the checkpoint. The `fixed` ones are never written again. As `take`."""
        listed = {**others, **fixed}
        found = [File(path, "", 0, "", mode=files.mode_of(Path(file))) for path, file in listed.items()]
        snapshot = Snapshot(name, part, self._directory / str(name) / str(part), found, [], False, "")
        self._copy([*map(Path, listed.values())], snapshot, early=False, fixed={*map(Path, fixed.values())})
        return snapshot

    def _copy(self, originals: list[Path], snapshot: Snapshot, *, early: bool, fixed: Collection[Path] = ()) -> None:
        def copy(number: int) -> None:
            # Ahead of some ranks, one may be writing. Their call, or a later look at the files, settles that.
            with contextlib.suppress(*([files.StillWritten] if early else [])):
                files.snapshot(originals[number], snapshot.directory / str(number), is_fixed=originals[number] in fixed)

        try:
            snapshot.directory.mkdir(parents=True, exist_ok=True)
            files.in_parallel(copy, range(len(originals)))
        except BaseException:
            snapshot.discard()
            raise

    def written_at(self, path: Path, resumed: Mapping[str, Collection[str]]) -> dict[str, str]:
        """The checksum of each file at `path` that this round made. `resumed` has those of the round's pin."""
        digests = {}
        with contextlib.suppress(FileNotFoundError):
            for name, file in files.find(path)[0].items():
                with contextlib.suppress(FileNotFoundError):
                    status = file.stat()
                    is_copy = (name, status.st_size, status.st_mtime_ns) in self._resumed
                    if max(status.st_ctime, status.st_mtime) >= self._began and not is_copy:
                        digests[name] = files.sha256_of(file)
        return {name: digest for name, digest in digests.items() if digest not in resumed.get(name, ())}

    def copies_of(self, name: str, wanted: Iterable[File]) -> dict[File, list[Path]]:
        """Where this pod may still have files that it uploaded. Each is given out once, as ranks may write to it."""
        takers: dict[tuple[str, str], File] = {}
        for file in wanted:
            takers.setdefault((file.uri.split("/")[-2], file.sha256), file)
        parts = list((self._directory / name).glob("*"))
        return {
            file: [copy for part in parts if (copy := part / number).is_file() and copy.stat().st_nlink == 1]
            for (number, _), file in takers.items()
        }

    def keep_only(self, newest_complete: Name, last_uploaded: Name, count: int, pending: Collection[Name]) -> None:
        """The newest complete one, and `count` of those that may yet be."""
        names = sorted(name for path in self._directory.glob("*") if (name := Name.parse(path.name)))
        uploaded = [name for name in names if name <= last_uploaded and name not in pending]
        for name in uploaded:
            if name < newest_complete or name not in (newest_complete, *uploaded[-count:]):
                shutil.rmtree(self._directory / str(name), ignore_errors=True)


def _open_for_writing(pids: Collection[int]) -> set[Path]:
    paths = set()
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            for process in (rank := psutil.Process(pid), *rank.children(recursive=True)):
                paths |= {Path(file.path) for file in process.open_files() if getattr(file, "mode", "w") != "r"}
    return paths

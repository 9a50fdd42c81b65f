"""Finds the newest snapshot that all ranks can have, and brings its files to the pods that need them."""

from __future__ import annotations

import os
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from ....sections import slow_section
from ...core.training_messages import FetchSnapshot, StoredTraining
from ..session import Session
from .local import RECORD, LocalSnapshots, Record
from .peers import Peers

_CHUNK = 64 * 2**20
_CHUNK_TIMEOUT = 1800.0


@dataclass(frozen=True)
class Snapshot:
    folder: Path
    record: Record

    def fetch(self, paths: Collection[str] | None = None) -> None:
        """Every rank calls it, with the files that it is about to read. None stands for all."""
        raise NotImplementedError


@dataclass(frozen=True)
class InPods(Snapshot):
    peers: Peers
    holders: dict[str, int] = field(default_factory=dict)
    """For each file, a rank that has it."""

    def fetch(self, paths: Collection[str] | None = None) -> None:
        lacking = [
            path for path in (self.record.files if paths is None else paths) if not (self.folder / path).exists()
        ]
        receivers: dict[str, dict[str, int]] = {}
        for rank, (pod, wanted) in enumerate(self.peers.gather((f"{os.uname().nodename} {self.folder}", lacking))):
            for path in wanted:
                receivers.setdefault(path, {}).setdefault(pod, rank)
        for path, by_pod in sorted(receivers.items()):
            self._spread(self.folder / path, self.holders[path], receives=self.peers.rank in by_pod.values())
        if receivers:
            self.peers.wait_for_all()  # A pod's other ranks wait for the one that writes.

    def _spread(self, file: Path, root: int, *, receives: bool) -> None:
        draft = file.with_name(f".draft-{file.name}") if receives else Path(os.devnull)
        draft.parent.mkdir(parents=True, exist_ok=True)
        with open(file if self.peers.rank == root else os.devnull, "rb") as source, draft.open("wb") as target:
            size = _CHUNK
            while size == _CHUNK:
                with slow_section("passing a snapshot on", timeout=_CHUNK_TIMEOUT):
                    size = target.write(self.peers.broadcast(source.read(_CHUNK), root))
        if receives:
            draft.rename(file)


@dataclass(frozen=True)
class InStore(Snapshot):
    session: Session
    key: str
    has_own_files: bool

    def fetch(self, paths: Collection[str] | None = None) -> None:
        wanted = tuple(self.record.files if paths is None else paths)
        _download(self.session, self.key, self.has_own_files, self.folder, wanted)


def newest(
    key: str, stored: StoredTraining, local: LocalSnapshots, session: Session, peers: Peers
) -> InPods | InStore | None:
    """Every rank calls it, and gets the same one."""
    own_serial = stored.own.era if stored.own else 0
    records: dict[str, Record] = {}
    holders: dict[str, dict[str, int]] = {}
    for rank, listing in enumerate(peers.gather(local.listing() if peers.is_first_in_pod else {})):
        for name, (record, files) in listing.items():
            records |= {name: record} if record and record.own_serial == own_serial else {}
            holders[name] = {**dict.fromkeys(files, rank), **holders.get(name, {})}
    whole = [name for name, record in records.items() if holders[name].keys() >= set(record.files)]
    name = max(whole, key=lambda name: records[name].serial, default="")
    in_store = [(save, is_own) for save, is_own in ((stored.own, True), (stored.plain, False)) if save]
    for save, is_own in sorted(in_store, key=lambda each: -each[0].era):
        if name and records[name].serial >= save.era:
            break
        folder = local.directory / f"stored-{session.round}-{save.era}"
        _download(session, key, is_own, folder, (RECORD,))
        # A later snapshot may have reached the store, and the files that it refers to not.
        if (record := Record.read(folder)) and record.own_serial == own_serial:
            return InStore(folder, record, session, key, is_own)
    return InPods(local.directory / name, records[name], peers, holders[name]) if name else None


def _download(session: Session, key: str, has_own_files: bool, folder: Path, paths: tuple[str, ...]) -> None:
    session.ask(FetchSnapshot(key=key, has_own_files=has_own_files, directory=str(folder), paths=paths))

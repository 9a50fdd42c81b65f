"""The stored snapshots of the trainings that we save, as one pod sees them in one round.

A training has two series. One holds the snapshots that go with the library's own checkpoint files, and those files.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ...protocol import wire
from . import files, merging, resuming
from .format import OWN_FILES, File, Listing, Name
from .messages import KeepCheckpoints, SaveId, SaveIsWhole
from .pod_checkpoints import PodCheckpoints
from .series import log
from .snapshots import Snapshot
from .training_messages import FetchSnapshot, FindTraining, StoredTraining, StoreSnapshot
from .transfer import Transfer


def note_unsettled(notes: Path, key: str, serial: int, folder: Path) -> Path:
    """Until snapshot `serial` is stored, or the note that this returns is deleted, a restart deletes `folder`."""
    notes.mkdir(parents=True, exist_ok=True)
    note = notes / hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]
    note.write_text(json.dumps([key, serial, str(folder)]))
    return note


class TrainingCheckpoints(PodCheckpoints):
    """The ranks have listed the files, so there is nothing to work out, and the pod has its own snapshots."""

    def upload(self, snapshot: Snapshot, transfer: Transfer) -> None:
        super().upload(snapshot, transfer)
        snapshot.discard()

    def _union(self, whole: SaveIsWhole, parts: Sequence[Listing], transfer: Transfer) -> Listing:
        return merging.concatenation(parts)


class Trainings:
    def __init__(self, order: KeepCheckpoints) -> None:
        self._order = order
        self._series: dict[tuple[str, bool], TrainingCheckpoints] = {}
        self._making = threading.Lock()
        self._verified: dict[Path, tuple[str, int]] = {}
        """The checksum and the time of change of each file that has been fetched."""
        self._has_put_all_back = False

    def checkpoints(self, key: str, has_own_files: bool) -> TrainingCheckpoints:
        with self._making:
            if (key, has_own_files) not in self._series:
                folder = resuming.series_of(key)[has_own_files]
                order = replace(self._order, directory=os.path.join(self._order.directory, folder))
                self._series[key, has_own_files] = TrainingCheckpoints(order, folder)
            return self._series[key, has_own_files]

    def take(self, request: StoreSnapshot) -> tuple[Snapshot, SaveIsWhole]:
        """Raises ValueError and OSError."""
        part, parts = (0, 1) if request.is_whole else (self._order.position, self._order.pods)
        snapshots = self.checkpoints(request.key, request.has_own_files).snapshots
        snapshot = snapshots.take_listed(request.save.name, part, request.files, request.own_files)
        return snapshot, SaveIsWhole(request.save, parts)

    def read(self, request: FindTraining | FetchSnapshot, transfer: Transfer) -> str:
        """The answer's text. Raises Unusable and OSError."""
        if isinstance(request, FindTraining):
            return wire.encode(self._find(request, transfer)).decode()
        pin, paths = self._pin(request.key, request.has_own_files, transfer), set(request.paths)
        wanted = [file for file in (pin.files if pin else ()) if file.path in paths]
        self._fetch(self.checkpoints(request.key, request.has_own_files), wanted, Path(request.directory), transfer)
        return ""

    def _find(self, request: FindTraining, transfer: Transfer) -> StoredTraining:
        if not request.key:
            self._put_all_back(request, transfer)
            return StoredTraining()
        own, plain = files.in_parallel(lambda is_own: self._pin(request.key, is_own, transfer), (True, False))
        put_back = self._put_back(request.key, own, request.places, transfer)
        is_new = not (own or plain) and bool(self._order.attempt.resume_from)
        inherited = resuming.inheritance(self._order.attempt).prefixes if is_new else ()
        return StoredTraining(_id_of(own), _id_of(plain), put_back, any(map(resuming.trainings_in, inherited)))

    def _pin(self, key: str, has_own_files: bool, transfer: Transfer) -> Listing | None:
        return self.checkpoints(key, has_own_files).series.usable_pin(transfer)

    def _put_all_back(self, request: FindTraining, transfer: Transfer) -> None:
        attempt = self._order.attempt
        if self._has_put_all_back or not (self._order.round or attempt.previous or attempt.resume_from):
            return
        attempt.wait_for_last_saves()
        prefixes = (attempt.prefix, *attempt.earlier(), *resuming.inheritance(attempt).prefixes)
        keys = sorted({key for prefix in prefixes for key in resuming.trainings_in(prefix)})
        pins = dict(zip(keys, files.in_parallel(lambda key: self._pin(key, True, transfer), keys), strict=True))
        for note in Path(request.notes).glob("*"):
            with contextlib.suppress(ValueError):  # The rank died while it wrote the note, and so before the folder.
                key, serial, folder = json.loads(note.read_text())
                stored = _id_of(pins.get(key))
                if (stored is None or stored.era < serial) and os.path.exists(folder):
                    log.info(f"Deleting {folder}, which is not whole on this pod and was not stored.")
                    shutil.rmtree(folder, ignore_errors=True)
            note.unlink()
        for key, pin in pins.items():
            self._put_back(key, pin, request.places, transfer)
        self._has_put_all_back = True

    def _put_back(
        self, key: str, pin: Listing | None, places: Mapping[str, str], transfer: Transfer
    ) -> tuple[str, ...]:
        paths = []
        for place, folder in places.items() if pin else ():
            above = f"{OWN_FILES}/{place}/"
            stored = [file for file in (pin.files if pin else ()) if file.path.startswith(above)]
            wanted = [replace(file, path=file.path.removeprefix(above)) for file in stored]
            self._fetch(self.checkpoints(key, True), wanted, Path(folder), transfer)
            paths += [os.path.join(folder, file.path) for file in wanted]
        return tuple(paths)

    def _fetch(self, source: PodCheckpoints, wanted: list[File], directory: Path, transfer: Transfer) -> None:
        """Each rank asks, and one reading of a file is enough."""

        def stamp(file: File) -> tuple[str, int]:
            path = directory / file.path
            return file.sha256, path.stat().st_ctime_ns if path.exists() else 0

        unknown = [file for file in wanted if self._verified.get(directory / file.path) != stamp(file)]
        source.series.fetch(unknown, directory, transfer)
        self._verified.update({directory / file.path: stamp(file) for file in unknown})


def _id_of(pin: Listing | None) -> SaveId | None:
    name = Name.parse(pin.name) if pin else None
    return SaveId(*name) if name else None

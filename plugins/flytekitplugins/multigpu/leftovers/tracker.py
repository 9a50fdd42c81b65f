"""One pod's leftovers, from round to round. Every method waits for the disk."""

from __future__ import annotations

import contextlib
import os
import stat
import tempfile
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from .agent.clearing import remove_lock
from .agent.expiry import Expiry
from .agent.history import History, Leftover
from .agent.inspection import Inspection, Seen
from .agent.moving import Mover
from .core import kernel, ledger, notes
from .core.messages import Findings, SetAside
from .core.notes import Act
from .core.places import Kind


class Tracker:
    """The methods that move files raise OSError."""

    def __init__(self, history: History, pod: str) -> None:
        self._history = history
        self._pod = pod
        self._round = 0
        self._readers: dict[int, notes.NoteReader] = {}
        self._meetings: set[str] = set()
        self._written: set[str] = set()
        self._seen = Seen()
        self._expiry = Expiry(tempfile.gettempdir())
        self.inspection: Inspection | None = None

    @property
    def created(self) -> Collection[str]:
        return self._history.created

    def begin_round(self, round: int, directories: Mapping[int, Path]) -> Mover:
        """After a restart the ranks, whose `directories` these are, wait until this is done."""
        self._tidy()
        self._round, self.inspection, self._seen = round, None, Seen()
        self._readers = {rank: notes.NoteReader(directory) for rank, directory in directories.items()}
        mover = Mover(self._history)
        if round:
            leftovers = self._history.find_leftovers()
            if [each for each in leftovers.values() if self._remove_if_obstacle(each)]:
                leftovers = self._history.find_leftovers()
            mover.take_with_content(self._meetings, leftovers)
            self.inspection = Inspection(self._history, {p: f for p, f in leftovers.items() if p not in mover.moved})
            index = notes.Index(self.inspection.watched_paths, dict(self._history.places.kinds))
            for directory in directories.values():
                notes.write_index(directory, index)
        return self._recorded(mover)

    def inspect(self) -> Findings | None:
        """None in the first round."""
        for rank, reader in self._readers.items():
            new = reader.new_notes()
            self._meetings.update(note.path for note in new if note.act == Act.MEETS)
            self._history.take(new)
            for note in new:
                if note.act == Act.NAMES_AT_RANDOM:
                    self._expiry.named_at_random(note.path)
                elif note.act == Act.CREATES:
                    self._written.add(note.path)
            if self.inspection:
                self.inspection.take(rank, new)
        if self.inspection is None:
            return None
        self._seen = self.inspection.inspect()
        return self.inspection.findings(self._seen, self._round, self._pod)

    def end_round(self) -> Findings | None:
        findings, inspection, history = self.inspect(), self.inspection, self._history
        if findings and inspection:
            inspection.first_reads.close()
            if findings.mixes and history.local:
                new = (each for each in history.find_leftovers().values() if each.written >= inspection.began)
                return replace(findings, has_unmovable=any(f.kind == Kind.SHARED and not f.is_noted for f in new))
        return findings

    def drop_superseded(self) -> Mover:
        mover = Mover(self._history)
        if self.inspection:
            mover.take_with_content(self._seen.superseded, self.inspection.leftovers)
        return self._recorded(mover)

    def set_aside(self, order: SetAside) -> Mover:
        mover = Mover(self._history)
        if self.inspection:
            mover.carry_out(order, self.inspection, self._seen)
        return self._recorded(mover)

    def _recorded(self, mover: Mover) -> Mover:
        self._expiry.set_aside_in(mover.folders)
        return mover

    def _tidy(self) -> None:
        """Called when no process of the last round is left, in any pod."""
        old, read = (self.inspection.leftovers, self.inspection.read_paths) if self.inspection else ({}, [])
        changed = [path for path, each in old.items() if not each.is_folder and path not in self._seen.unchanged]
        self._expiry.round_ended([*read, *changed, *self._written])
        self._written.clear()
        for path in self._meetings:
            if path.endswith(notes.meeting_suffix(self._round)):
                with contextlib.suppress(OSError):
                    os.unlink(path)
        self._meetings = set(filter(os.path.lexists, self._meetings))
        self._history.forget_what_is_gone()

    def _remove_if_obstacle(self, leftover: Leftover) -> bool:
        """A lock that no rank noted as one, such as a child process's, or a link into an earlier round's folders."""
        path = leftover.path
        if leftover.first_size is not None or not self._history.may_move(leftover):
            return False
        with contextlib.suppress(OSError):
            if self._expiry.is_broken_link(path):
                os.unlink(path)
                return True
            if ledger.is_named_as_lock(path) and leftover.kind == Kind.OWN:
                return not (stat.S_ISREG(leftover.status.st_mode) and kernel.is_open(path)) and remove_lock(path)
        return False

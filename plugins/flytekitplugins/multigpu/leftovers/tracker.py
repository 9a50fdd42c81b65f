"""One pod's leftovers, from round to round. Every method waits for the disk."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from .agent.history import History
from .agent.inspection import Inspection, Seen
from .agent.moving import Mover
from .core import notes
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
        self._seen = Seen()
        self.inspection: Inspection | None = None

    def begin_round(self, round: int, directories: Mapping[int, Path]) -> Mover:
        """After a restart the ranks, whose `directories` these are, wait until this is done."""
        self._round, self.inspection, self._seen = round, None, Seen()
        self._readers = {rank: notes.NoteReader(directory) for rank, directory in directories.items()}
        mover = Mover(self._history)
        if round:
            leftovers = self._history.find_leftovers()
            mover.take_with_content(self._meetings, leftovers)
            self.inspection = Inspection(self._history, {p: f for p, f in leftovers.items() if p not in mover.moved})
            index = notes.Index(self.inspection.watched_paths, dict(self._history.places.kinds))
            for directory in directories.values():
                notes.write_index(directory, index)
        return mover

    def inspect(self) -> Findings | None:
        """None in the first round."""
        for rank, reader in self._readers.items():
            new = reader.new_notes()
            self._meetings.update(note.path for note in new if note.act == Act.MEETS)
            self._history.take(new)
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
        return mover

    def set_aside(self, order: SetAside) -> Mover:
        mover = Mover(self._history)
        if self.inspection:
            mover.carry_out(order, self.inspection, self._seen)
        return mover

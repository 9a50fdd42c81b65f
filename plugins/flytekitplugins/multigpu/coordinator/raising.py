"""Exceptions that are on their way out of ranks. Each came before whatever then ends the round."""

from __future__ import annotations

from dataclasses import replace

from ..protocol.failure import Failure
from ..protocol.raising import RankRaising


class Raising:
    def __init__(self) -> None:
        self._by_rank: dict[int, Failure] = {}

    def heard(self, message: RankRaising) -> None:
        if message.failure:
            self._by_rank[message.rank] = message.failure
        else:
            self._by_rank.pop(message.rank, None)

    def take_before(self, later: Failure) -> list[Failure]:
        earlier, self._by_rank = self._by_rank, {}
        if later.role == "cause" and later.provenance and not _is_crash(later):
            # A rank's own report of its exception replaces its early word.
            return [failure for rank, failure in earlier.items() if rank != later.rank]
        return [_followed_by(failure, later) for failure in earlier.values()]


def _is_crash(failure: Failure) -> bool:
    """An exit with a bare status has a crash's code, and is the rank's own report."""
    return failure.code == "RankCrashed" and failure.provenance != "bare"


def _followed_by(failure: Failure, later: Failure) -> Failure:
    note = f"It was cleaning up after this, in a `finally` block or the like, when: {later.summary}"
    return replace(
        failure.noting(note),
        detail=f"{failure.detail}\n{later.detail}".strip(),
        # That outweighs an abort over the mismatch which the clean-up has caused.
        provenance="kept" if failure.provenance in ("unclear", "own") else failure.provenance,
    )

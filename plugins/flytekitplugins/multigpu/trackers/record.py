"""Which run a rank has started, kept in the blob store, where a later round or attempt finds it."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable

from ..checkpoints.core.attempts import Attempt
from ..checkpoints.core.format import root_of
from ..storage import blobs
from ..storage.errors import StoreError

# No run has this id. After a restart nothing shows which of several runs the code begins with, so none is carried on.
_SEVERAL = "/several"


class RunRecord:
    """For one tracker, in one rank. A fault of the store costs only the carrying on."""

    def __init__(self, attempt: Attempt, tracker: str, rank: int, say: Callable[[str, bool], None]) -> None:
        self._attempt = attempt
        self._tracker = tracker
        self._rank = rank
        self._say = say
        self._started: set[str] = set()
        self._stored = ""
        self.lock = threading.RLock()
        """Held from `run_to_carry_on` to `started`."""

    def run_to_carry_on(self) -> str | None:
        """Called before each run is started."""
        if self._started:
            return None
        try:
            prefixes = itertools.chain([self._attempt.prefix], self._attempt.earlier())
            found = next(filter(None, (blobs.read(self._uri(prefix)) for prefix in prefixes)), b"")
            self._stored = found.decode(errors="replace")
        except StoreError as error:
            self._say(f"Rank {self._rank} cannot look for an earlier run of {self._tracker}: {error}", True)
        return None if self._stored in ("", _SEVERAL) else self._stored

    def started(self, run_id: str) -> None:
        if run_id in self._started:
            return
        if run_id == self._stored:
            self._say(f"Rank {self._rank} carries on its run {run_id} of {self._tracker}.", False)
        self._started.add(run_id)
        if len(self._started) > 2:
            return
        self._stored = _SEVERAL if len(self._started) > 1 or self._stored == _SEVERAL else run_id
        try:
            self._attempt.announce()
            blobs.write(self._uri(self._attempt.prefix), self._stored.encode())
        except StoreError as error:
            self._say(f"Rank {self._rank} cannot note its run of {self._tracker} for a restart: {error}", True)

    def _uri(self, prefix: str) -> str:
        return blobs.join(root_of(prefix), "trackers", f"{self._tracker}-rank-{self._rank}")

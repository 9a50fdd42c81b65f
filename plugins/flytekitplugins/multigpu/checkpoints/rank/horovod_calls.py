"""One call of a function under `@hvd.elastic.run`, and the way of its commits to and from the blob store."""

from __future__ import annotations

import itertools
import time
import zlib
from pathlib import Path
from typing import Any

from ..core.messages import SaveId
from ..core.training_messages import CountUploads, FetchSnapshot, SnapshotKept, StoreSnapshot
from . import horovod_state, session
from .training import own_files, pace
from .training.finite import Weights
from .training.identity import Identity
from .training.peers import Peers

_FILE = "commit.pt"
_COUNTERS = ("global_step", "step", "iteration", "batch", "epoch")


class Call:
    def __init__(self, state: Any, *, is_stored: bool) -> None:
        identity = Identity("horovod")
        identity.has_begun()
        self._key = Peers().broadcast(identity.key, 0) if is_stored else ""
        self.number = zlib.crc32((self._key or identity.key).encode())
        self.attributes = horovod_state.set_by_save(state)
        """Those that `save` has set."""
        self.step = 0
        """At the last commit: the state's own counter if it has one, and else the count of commits."""
        self._state = state
        self._weights = Weights(handler.value for handler in getattr(state, "_handlers", {}).values())
        self._serials = itertools.count(1)
        self._times, self._began = pace.Times(), time.monotonic()
        self._kept: StoreSnapshot | None = None

    def require_finite(self) -> None:
        """Before a commit. The weights are the same on every rank, so each looks alone."""
        counter = next((name for name in _COUNTERS if type(getattr(self._state, name, None)) is int), None)
        self.step = max(0, getattr(self._state, counter)) if counter else self.step + 1
        self._weights.require_finite(self.step, [self._weights.spoilt()], counter or "commit")

    def written(self, path: Path, step: int) -> None:
        """On rank 0, whose pod stores the commit for all."""
        if not self._key:
            return
        store, trained = session.current(), time.monotonic() - self._began
        save = SaveId(store.round, next(self._serials), step)
        self._kept = StoreSnapshot(key=self._key, save=save, files={_FILE: str(path)}, is_whole=True)
        if self._times.is_upload_due(trained) and not int(store.ask(CountUploads(key=self._key))):
            self._times.uploaded_at = trained
            self.store_last()
        else:
            store.tell(SnapshotKept(self._kept))

    def store_last(self) -> None:
        kept, self._kept = self._kept, None
        if kept:
            session.current().ask(kept)

    def download(self, directory: Path) -> Path | None:
        """The newest stored commit."""
        if not (self._key and own_files.find(session.current(), self._key).plain):
            return None
        request = FetchSnapshot(key=self._key, has_own_files=False, directory=str(directory), paths=(_FILE,))
        session.current().ask(request)
        return directory / _FILE

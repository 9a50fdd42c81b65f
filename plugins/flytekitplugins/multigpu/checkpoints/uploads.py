"""A pod's snapshots on their way to the store, one at a time and in order."""

from __future__ import annotations

import collections
import threading
from collections.abc import Callable

from .keeper import Keeper, Snapshot, describe
from .series import log

MOST_PENDING = 2
_LONGEST_PAUSE = 5.0


class Uploads:
    def __init__(self, keeper: Keeper, on_complete: Callable[[int], None]) -> None:
        self._keeper = keeper
        self._on_complete = on_complete
        self._pending: collections.deque[Snapshot] = collections.deque()
        self._changed = threading.Condition()
        threading.Thread(target=self._run, daemon=True).start()

    def make_room(self, patience: float) -> None:
        """Waits rather than skips: pods that each skipped different saves would complete none."""
        with self._changed:
            if not self._changed.wait_for(lambda: len(self._pending) < MOST_PENDING, patience):
                skipped = self._pending.pop()
                log.warning(f"Skipping the checkpoint of step {skipped.name.step}: the one before is still uploading.")
                self._keeper.discard(skipped)

    def add(self, snapshot: Snapshot) -> None:
        with self._changed:
            self._pending.append(snapshot)
            self._changed.notify_all()

    def drain(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._pending)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._pending)
            self._upload(self._pending[0])
            with self._changed:
                self._pending.popleft()
                self._changed.notify_all()

    def _upload(self, snapshot: Snapshot) -> None:
        """Tries until a newer snapshot makes this one needless: an outage must not stop the training."""
        pause, last_complaint = 0.1, ""
        while True:
            try:
                manifest = self._keeper.upload(snapshot)
                break
            except Exception as error:
                complaint = f"Cannot upload the checkpoint of step {snapshot.name.step}: {describe(error)}"
            if complaint != last_complaint:
                log.warning(f"{complaint}. Trying again until there is a newer one.")
            pause, last_complaint = min(2 * pause, _LONGEST_PAUSE), complaint
            with self._changed:
                if self._changed.wait_for(lambda: len(self._pending) > 1, pause):
                    self._keeper.discard(snapshot)
                    return
        if manifest:
            self._on_complete(snapshot.name.step)
        self._keeper.tidy(snapshot, manifest)

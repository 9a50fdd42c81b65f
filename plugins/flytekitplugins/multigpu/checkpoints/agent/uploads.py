"""A pod's snapshots on their way to the store, one at a time and in order, and the completion of their checkpoints."""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ...storage.errors import StoreError, Unavailable
from ..core.format import Damaged, Listing, Name, Unusable
from ..core.messages import SaveIsWhole, SavesAreUnclear
from ..core.pod_checkpoints import Incomplete, PodCheckpoints
from ..core.series import log
from ..core.snapshots import Snapshot
from ..core.transfer import Cancelled, Transfer

MOST_PENDING = 2
# The save that SIGTERM interrupts, and the one that answers it. Ranks that went on saving would never see one arrive.
_MOST_OVERTAKINGS = 2


@dataclass(eq=False)
class _Upload:
    snapshot: Snapshot
    transfer: Transfer
    has_begun: bool = False


class Uploads:
    def __init__(
        self, pod_checkpoints: PodCheckpoints, on_complete: Callable[[int], None], on_activity: Callable[[], None]
    ) -> None:
        self._checkpoints = pod_checkpoints
        self._on_complete = on_complete
        self._on_activity = on_activity
        self._changed = threading.Condition()
        self._pending: list[_Upload] = []
        self._uploaded: set[Name] = set()
        self._whole: dict[Name, SaveIsWhole] = {}
        self._lacking: dict[Name, SaveIsWhole] = {}
        self._chores: collections.deque[Callable[[], None]] = collections.deque()
        """The small requests, which have a thread of their own so that no upload waits for them."""
        self._outages = 0
        self._hurried = self._draining = self._has_warned = False
        self._overtakings = 0
        threading.Thread(target=self._do_chores, daemon=True).start()

    @property
    def pending(self) -> int:
        return len(self._pending)

    def make_room(self) -> None:
        """Waits while uploads move, since pods that each skipped different saves would complete none."""
        with self._changed:
            self._changed.wait_for(lambda: len(self._pending) < MOST_PENDING or self._outages or self._hurried)
            # In a hurry one more may wait, as the new one may never be whole.
            while len(self._pending) >= MOST_PENDING + self._hurried:
                self._give_up(self._pending[1], "an older one is still on its way, and there is a newer one")

    def add(self, snapshot: Snapshot) -> None:
        with self._changed:
            purpose = f"upload the checkpoint of step {snapshot.name.step}"
            self._pending.append(_Upload(snapshot, self._transfer(purpose)))
            self._advance()

    def is_whole(self, whole: SaveIsWhole) -> None:
        with self._changed:
            self._whole[whole.save.name] = whole
            self._advance()

    def is_void(self, name: Name) -> None:
        with self._changed:
            for upload in [each for each in self._pending if each.snapshot.name == name]:
                self._give_up(upload, "it will never be whole")
            self._uploaded.discard(name)
            self._chore("delete a save that is not whole", lambda _: self._checkpoints.remove(name))
            self._advance()

    def is_unclear(self, unclear: SavesAreUnclear) -> None:
        with self._changed:
            if unclear.withdraws or not (self._has_warned or unclear.quiet):
                self._has_warned = True
                log.warning(f"A save gives no checkpoint: {unclear.reason}. Without one, a restart will fail.")
            note = functools.partial(self._checkpoints.series.note_doubt, unclear.reason, withdraws=unclear.withdraws)
            self._chore("note that the saves are unclear", lambda _: note())

    def hurry(self) -> None:
        with self._changed:
            self._hurried = True
            self._advance()

    def drain(self) -> None:
        with self._changed:
            self._draining = True
            self._changed.wait_for(lambda: not self._pending and not self._chores)

    def _advance(self) -> None:
        waiting = [upload.snapshot.name for upload in self._pending]
        # Only a whole save overtakes, so every pod turns to the same one.
        newest = max((name for name in waiting if name in self._whole), default=None)
        if self._hurried and newest and waiting[0] < newest and self._overtakings < _MOST_OVERTAKINGS:
            self._overtakings += 1
            for upload in [each for each in self._pending if each.snapshot.name < newest]:
                self._give_up(upload, f"that of step {newest.step} goes first, as time is short")
        for name in sorted(self._uploaded.intersection(self._whole).difference(waiting)):
            complete = functools.partial(self._complete, self._whole.pop(name))
            self._chore(f"complete the checkpoint of step {name.step}", complete)
        if self._pending and not (first := self._pending[0]).has_begun:
            first.has_begun = True
            # A thread for each, because one that is overtaken may be inside a request that does not end.
            threading.Thread(target=self._upload, args=[first], daemon=True).start()
        self._changed.notify_all()

    def _give_up(self, upload: _Upload, reason: str) -> None:
        log.warning(f"Not uploading the checkpoint of step {upload.snapshot.name.step}: {reason}.")
        upload.transfer.cancelled.set()
        self._pending.remove(upload)
        self._whole.pop(upload.snapshot.name, None)
        if not upload.has_begun:
            upload.snapshot.discard()

    def _upload(self, upload: _Upload) -> None:
        snapshot, trouble = upload.snapshot, ""
        while True:
            try:
                upload.transfer.run(lambda: self._checkpoints.upload(snapshot, upload.transfer))
            except Unavailable as error:
                if not (self._draining or upload.transfer.cancelled.is_set()):  # Training goes on, so this may too.
                    upload.transfer = self._transfer(f"upload the checkpoint of step {snapshot.name.step}")
                    continue
                trouble = f"the blob store is down ({error})"
            except StoreError as error:
                trouble = f"the blob store refuses it ({error})"
            except (OSError, Cancelled) as error:
                trouble = f"its snapshot cannot be read ({error})"
            break
        with self._changed:
            if upload in self._pending and not trouble:
                self._pending.remove(upload)
                self._uploaded.add(snapshot.name)
                self._whole |= self._lacking
                self._lacking.clear()
                if snapshot.name not in self._whole:
                    self._chore("list the checkpoints", lambda _: self._tidy(snapshot.name, None))
            else:
                if upload in self._pending:
                    self._give_up(upload, trouble)
                    reason = f"the upload of step {snapshot.name.step} failed, because {trouble}"
                    self.is_unclear(SavesAreUnclear(reason))
                snapshot.discard()
            self._advance()

    def _complete(self, whole: SaveIsWhole, transfer: Transfer) -> None:
        name, manifest = whole.save.name, None
        try:
            manifest = self._checkpoints.complete(whole, transfer)
        except (Incomplete, Damaged, Unusable) as error:
            with self._changed:
                if whole.found and self._pending:
                    self._lacking = {name: whole}
                else:
                    self.is_unclear(SavesAreUnclear(f"at step {name.step}, {error}"))
                    self._drop_before(name)
        if manifest:
            self._on_complete(name.step)
            with self._changed:
                self._uploaded = {each for each in self._uploaded if each >= name}
        self._tidy(name, manifest)

    def _tidy(self, name: Name, manifest: Listing | None) -> None:
        self._checkpoints.tidy(name, manifest, [upload.snapshot.name for upload in self._pending.copy()])

    def _drop_before(self, name: Name) -> None:
        """So that saves which are never complete do not fill the store."""
        complete = self._checkpoints.series.names

        def remove(_: Transfer) -> None:
            for older in {each for each in self._uploaded.copy() if each < name}.difference(complete(), self._whole):
                self._checkpoints.remove(older)
                self._uploaded.discard(older)

        self._chore("delete saves that are not whole", remove)

    def _chore(self, purpose: str, work: Callable[[Transfer], object]) -> None:
        def chore() -> None:
            transfer = self._transfer(purpose)
            try:
                transfer.run(lambda: work(transfer))
            except (StoreError, OSError) as error:
                log.warning(f"Could not {purpose}: {error}")
            self._on_activity()

        self._chores.append(chore)
        self._changed.notify_all()

    def _do_chores(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._chores)
            self._chores[0]()
            with self._changed:
                self._chores.popleft()
                self._changed.notify_all()

    def _transfer(self, purpose: str) -> Transfer:
        return Transfer(purpose, self._checkpoints.series.uri(), self._outage, self._on_activity)

    @contextlib.contextmanager
    def _outage(self) -> Iterator[None]:
        with self._changed:
            self._outages += 1
            self._changed.notify_all()
        try:
            yield
        finally:
            with self._changed:
                self._outages -= 1

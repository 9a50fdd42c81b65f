"""The process that keeps a pod's checkpoints for one round. It outlives the ranks, so their crash loses no upload."""

from __future__ import annotations

import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable
from pathlib import Path

from ...protocol.messages import Progressed
from ...protocol.wire import Message
from ...storage import blobs
from ...storage.connections import load_libraries
from ...storage.errors import StoreError
from ...system.child import Channel
from ...system.logs import log_to_stderr
from ..core import messages as c
from ..core import training_messages as t
from ..core import volumes
from ..core.format import Unusable, root_of
from ..core.pod_checkpoints import PodCheckpoints
from ..core.trainings import Trainings
from ..core.transfer import Transfer
from .uploads import Uploads

_ACTIVITY_INTERVAL = 1.0
# What a pod reports of its files must fit in a message. Beyond this it is a sample.
_MOST_FOUND = 2000


def main(channel: Channel) -> None:
    log_to_stderr(mark_warnings=True)
    threading.excepthook = _die
    while isinstance(order := channel.receive(Message), c.StandBy):
        threading.Thread(target=_connect, args=[order.prefix], daemon=True).start()
    assert isinstance(order, c.KeepCheckpoints)
    load_libraries(order.attempt.prefix)
    worker = _Worker(order, channel)
    for request in channel:
        worker.handle(request)
    os._exit(0)


def _connect(prefix: str) -> None:
    with contextlib.suppress(StoreError):
        blobs.names(root_of(prefix))


class _Worker:
    """No request holds up the channel: word of a preemption must get past a save that waits for room."""

    def __init__(self, order: c.KeepCheckpoints, channel: Channel) -> None:
        self._order = order
        self._send = channel.send
        self._checkpoints = PodCheckpoints(order)
        self._uploads = Uploads(self._checkpoints, lambda step: channel.send(Progressed(step)), self._moved)
        self._trainings = Trainings(order)
        self._of_trainings: dict[tuple[str, bool], Uploads] = {}
        self._is_hurried = False
        self._moved_at = 0.0
        self._saving, self._fetching, self._looking = _in_turn(), _in_turn(), _in_turn()

    def handle(self, request: Message) -> None:
        match request:
            case c.TakeSnapshot():
                self._saving(lambda: self._snapshot(request))
            case c.LatestWanted():
                self._fetching(lambda: self._latest(request))
            case c.SaveBegun(save, call):
                self._looking(
                    lambda: self._send(c.VolumeSeen(save, self._order.position, volumes.identify(Path(call.path))))
                )
            case c.InspectPath():
                self._saving(lambda: self._inspect(request))
            case c.SaveIsWhole():
                self._uploads.is_whole(request)
            case c.SaveIsVoid(save):
                self._saving(lambda: self._uploads.is_void(save.name))
            case c.SavesAreUnclear():
                self._uploads.is_unclear(request)
            case c.Hurry():
                self._is_hurried = True
                for uploads in self._all_uploads():
                    uploads.hurry()
            case t.FindTraining() | t.FetchSnapshot():
                self._fetching(lambda: self._read(request))
            case t.StoreSnapshot():
                self._saving(lambda: self._store(request))
            case t.CountUploads():
                count = sum(each.pending for (key, _), each in self._of_trainings.copy().items() if key == request.key)
                self._send(c.CheckpointAnswer(request.id, c.Outcome.DONE, str(count)))
            case c.FinishUploads():
                self._saving(self._finish)

    def _snapshot(self, order: c.TakeSnapshot) -> None:
        def take() -> str:
            self._uploads.make_room()
            self._uploads.add(snapshot := self._checkpoints.snapshots.take(order))
            return snapshot.fingerprint

        self._send(c.SnapshotTaken(order.save, order.part, *_outcome(take)))

    def _latest(self, request: c.LatestWanted) -> None:
        transfer = Transfer("fetch the checkpoint", self._checkpoints.series.uri(), on_activity=self._moved)

        def find() -> object:
            if request.only_step:
                return self._checkpoints.latest_step(transfer)
            return self._checkpoints.latest(request.rank, transfer)

        outcome, text = _outcome(lambda: str(transfer.run(find) or ""))
        self._send(c.CheckpointAnswer(request.id, outcome, text, self._checkpoints.resumed_step))

    def _read(self, request: t.FindTraining | t.FetchSnapshot) -> None:
        transfer = Transfer("fetch the checkpoint", self._checkpoints.series.uri(), on_activity=self._moved)
        outcome = _outcome(lambda: transfer.run(lambda: self._trainings.read(request, transfer)))
        self._send(c.CheckpointAnswer(request.id, *outcome))

    def _store(self, request: t.StoreSnapshot) -> None:
        def take() -> str:
            uploads.make_room()
            snapshot, whole = self._trainings.take(request)
            uploads.add(snapshot)
            uploads.is_whole(whole)
            return ""

        def completed(step: int) -> None:
            if not request.is_whole:  # Horovod's commits count as they reach the pods' disks, and have no step.
                self._send(Progressed(step))

        if (series := (request.key, request.has_own_files)) not in self._of_trainings:
            self._of_trainings[series] = Uploads(self._trainings.checkpoints(*series), completed, self._moved)
        uploads = self._of_trainings[series]
        if self._is_hurried:
            uploads.hurry()
        self._send(c.CheckpointAnswer(request.id, *_outcome(take)))

    def _all_uploads(self) -> list[Uploads]:
        return [self._uploads, *self._of_trainings.copy().values()]

    def _inspect(self, request: c.InspectPath) -> None:
        try:
            written = sorted(self._checkpoints.written_at(Path(request.path)).items())
        except OSError as error:
            written = [(f"files that cannot be read ({error})", "")]
        sample = dict(written[:: 1 + len(written) // _MOST_FOUND])
        found = c.Found(self._order.pod, request.same_disk, sample)
        self._send(c.PathInspected(request.save, self._order.position, found))

    def _moved(self) -> None:
        if (now := time.monotonic()) > self._moved_at + _ACTIVITY_INTERVAL:
            self._moved_at = now
            self._send(c.WorkMoved())

    def _finish(self) -> None:
        for uploads in self._all_uploads():
            uploads.drain()
        os._exit(0)


def _outcome(work: Callable[[], str]) -> tuple[c.Outcome, str]:
    try:
        return c.Outcome.DONE, work()
    except Unusable as error:
        return c.Outcome.UNAVAILABLE, str(error)
    except StoreError as error:
        return c.Outcome.UNAVAILABLE, f"Cannot fetch the checkpoint from the blob store: {error}"
    except ValueError as error:
        return c.Outcome.MISUSE, str(error)
    except OSError as error:
        return c.Outcome.DISK_ERROR, str(error)


def _in_turn() -> Callable[[Callable[[], object]], None]:
    """Starts a thread, and returns the way to give it work."""
    works: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()

    def serve() -> None:
        while True:
            works.get()()

    threading.Thread(target=serve, daemon=True).start()
    return works.put


def _die(failed: threading.ExceptHookArgs) -> None:
    """The agent notices a worker that has gone, and would not notice one whose uploads have stopped."""
    threading.__excepthook__(failed)
    os._exit(1)

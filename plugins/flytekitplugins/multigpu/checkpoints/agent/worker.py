"""The process that keeps a pod's checkpoints for one round. It outlives the ranks, so their crash loses no upload."""

from __future__ import annotations

import os
import queue
import threading
import time
from collections.abc import Callable
from pathlib import Path

from ...protocol.messages import Progressed
from ...protocol.wire import Message
from ...storage.connections import load_libraries
from ...storage.errors import StoreError
from ...system.child import Channel
from ...system.logs import log_to_stderr
from ..core import messages as c
from ..core import volumes
from ..core.format import Unusable
from ..core.pod_checkpoints import PodCheckpoints
from ..core.transfer import Transfer
from .uploads import Uploads

_ACTIVITY_INTERVAL = 1.0
# What a pod reports of its files must fit in a message. Beyond this it is a sample.
_MOST_FOUND = 2000


def main(channel: Channel) -> None:
    log_to_stderr(mark_warnings=True)
    threading.excepthook = _die
    order = channel.receive(c.KeepCheckpoints)
    load_libraries(order.attempt.prefix)
    worker = _Worker(order, channel)
    for request in channel:
        worker.handle(request)
    os._exit(0)


class _Worker:
    """No request holds up the channel: word of a preemption must get past a save that waits for room."""

    def __init__(self, order: c.KeepCheckpoints, channel: Channel) -> None:
        self._order = order
        self._send = channel.send
        self._checkpoints = PodCheckpoints(order)
        self._uploads = Uploads(self._checkpoints, lambda step: channel.send(Progressed(step)), self._moved)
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
                self._uploads.hurry()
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
        self._uploads.drain()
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

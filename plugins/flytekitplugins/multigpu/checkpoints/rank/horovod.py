"""Carries the last `state.commit()` of elastic Horovod over a restart in place.

Under elastic horovodrun the surviving workers hold it in memory. Here every rank starts again, so each pod keeps a copy
on its disk, and the next round takes the newest that any of its pods has. With `auto_resume`, the store has one too.
"""

from __future__ import annotations

import functools
import itertools
import math
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import wrapt

from ...hangs.core.rank_messages import WatchNotice
from ...protocol.messages import AskedForCheckpoint, Progressed, Resumed
from ...protocol.rank_messages import RankAssignment
from ...sections import slow_section
from ...system.child import Channel
from ..core.messages import SCRATCH_VARIABLE
from . import horovod_state
from .horovod_files import Commit, CommitFiles

if TYPE_CHECKING:
    from .horovod_calls import Call

_SMALL_STATE = 2**20
# Of the time since the commit before, how much a commit waits for a larger state to be written.
_WAITING_SHARE = 0.05
_PROGRESS_INTERVAL = 5.0
_CHUNK = 64 * 2**20


def install(assignment: RankAssignment, channel: Channel) -> None:
    """Called in a rank, before the task's module is imported."""
    if assignment.launcher == "horovod":
        wrapt.register_post_import_hook(_Commits(assignment, channel).hook, "horovod.torch.elastic")


class _Commits:
    """Each call of a function under `@hvd.elastic.run` goes on from its own last commit."""

    def __init__(self, assignment: RankAssignment, channel: Channel) -> None:
        self._assignment = assignment
        self._channel = channel
        scratch = os.environ.get(SCRATCH_VARIABLE)
        directory = Path(scratch).parent if scratch else Path(assignment.pod_directory)
        self._files = CommitFiles(directory / "horovod-commits", self._written, self._failed)
        self._counts = itertools.count()
        self._is_stored = assignment.auto_resume and assignment.has_checkpoints
        self._running: dict[int, Call] = {}
        """By the state's id."""
        self._committed_at = time.monotonic()
        self._reported_at = -math.inf
        self._has_just_resumed = self._has_warned = False

    def hook(self, elastic: Any) -> None:
        from horovod.common.elastic import State

        run_fn = elastic.run_fn

        def run_from_last_commit(function: Any, reset: Callable[[], None]) -> Any:
            @functools.wraps(function)
            def run(state: Any, *args: Any, **kwargs: Any) -> Any:
                if id(state) in self._running:
                    return run_fn(function, reset)(state, *args, **kwargs)
                from .horovod_calls import Call

                call = Call(state, is_stored=self._is_stored)
                self._resume(call, state)
                self._running[id(state)] = call
                try:
                    result = run_fn(function, reset)(state, *args, **kwargs)
                    if self._is_stored:
                        self._files.wait()
                        call.store_last()
                    return result
                finally:
                    del self._running[id(state)]

            return run

        def commit(state: Any) -> None:
            if call := self._running.get(id(state)):
                call.require_finite()
            before = dict(vars(state))
            state.save()
            if call and os.environ.get("HOROVOD_LOCAL_RANK", "0") == "0":
                self._keep(call, state, before)
            state.check_host_updates()  # A collective, so no rank goes on before every pod has got here.

        elastic.run_fn = run_from_last_commit
        State.commit = functools.wraps(State.commit)(commit)

    def _keep(self, call: Call, state: Any, before: dict[str, Any]) -> None:
        call.attributes.update(name for name, value in vars(state).items() if before.get(name) is not value)
        try:
            saved = horovod_state.take(state, call.attributes)
        except Exception as error:
            self._failed(error)
            return
        commit = Commit(call.number, self._assignment.round, next(self._counts))
        is_small = horovod_state.size(saved) <= _SMALL_STATE
        timeout = None if is_small else _WAITING_SHARE * (time.monotonic() - self._committed_at)
        then = (
            functools.partial(call.written, self._files.path(commit), call.step) if self._assignment.rank == 0 else None
        )
        self._files.write(commit, functools.partial(horovod_state.dump, saved), timeout, then)
        self._committed_at = time.monotonic()

    def _written(self) -> None:
        # A loop that commits as it begins has got no further by that.
        repeats, self._has_just_resumed = self._has_just_resumed, False
        if not repeats and time.monotonic() - self._reported_at >= _PROGRESS_INTERVAL:
            self._reported_at = time.monotonic()
            self._channel.send(Progressed())

    def _failed(self, error: Exception) -> None:
        if not self._has_warned:
            self._has_warned = True
            text = f"Cannot keep a state.commit() on this pod's disk, so a restart may begin before it: {error!r}"
            self._channel.send(WatchNotice(text[:1000], warning=True))

    def _resume(self, call: Call, state: Any) -> None:
        import horovod.torch as hvd

        if not (self._assignment.round or self._is_stored):
            return
        self._channel.send(AskedForCheckpoint())
        held: list[Commit | None] = hvd.allgather_object(self._files.newest(call.number), name="multigpu.commits")
        newest = max(filter(None, held), default=None)
        downloads = self._files.directory / "stored"
        if (path := self._files.path(newest) if newest else call.download(downloads)) is None:
            return
        with slow_section("resuming from state.commit()", timeout=self._assignment.timeouts.startup):
            if newest and any(commit != newest for commit in held):
                self._spread(newest, held.index(newest), lacks=held[hvd.rank()] != newest)
            call.attributes.update(horovod_state.restore(state, path))
            hvd.barrier()  # The next commit removes the file.
        if not newest:
            path.unlink(missing_ok=True)
            hvd.barrier()  # The next call may download to the same path.
        state.on_reset()
        self._has_just_resumed = True
        self._channel.send(Resumed())
        self._channel.send(WatchNotice("@hvd.elastic.run goes on from the last state.commit()."))

    def _spread(self, commit: Commit, root: int, *, lacks: bool) -> None:
        """In pieces, since Horovod counts an object's bytes in 32 bits."""
        import horovod.torch as hvd

        with open(self._files.path(commit) if hvd.rank() == root else os.devnull, "rb") as source:
            chunks = iter(lambda: hvd.broadcast_object(source.read(_CHUNK), root, name="multigpu.commit"), b"")
            if lacks and hvd.local_rank() == 0:
                self._files.store(commit, lambda target: target.writelines(chunks))
            else:
                for _ in chunks:
                    pass
        hvd.barrier()

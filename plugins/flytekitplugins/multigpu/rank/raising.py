"""Tells the lead of an exception that is on its way out, since the clean-up before it arrives may hang or abort."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

import wrapt

from ..protocol.failure import Failure
from ..protocol.raising import RankRaising
from ..protocol.rank_messages import RankAssignment
from ..system import caller, thread_frames
from ..system.child import Channel
from ..system.compiling import never_compile
from . import errors, lost_peers, sigterm, unwinding
from .raised import chain

_watch: _Watch | None = None


def install(assignment: RankAssignment, channel: Channel, describe: Callable[[BaseException], Failure]) -> None:
    global _watch
    _watch = _Watch(assignment, channel, describe)
    # A copy of a caller that has used torch.compile knows the hooked function by its identity.
    if assignment.launcher == "torch" and not (caller.COPY_VARIABLE in os.environ and "torch._dynamo" in sys.modules):
        wrapt.register_post_import_hook(_watch.hook_torch, "torch.distributed.distributed_c10d")


def look() -> None:
    """Called at intervals from another thread. It covers any wait, in any library."""
    if _watch:
        _watch.look()


class _Watch:
    """Keeps no exception and no frame: code that recovers from a lack of memory needs them freed."""

    def __init__(self, assignment: RankAssignment, channel: Channel, describe: Callable[[BaseException], Failure]):
        self._assignment, self._channel, self._describe = assignment, channel, describe
        self._main = os.getpid(), threading.get_ident()
        self._lock = threading.RLock()
        self._seen = self._told = _identity(None)

    def hook_torch(self, c10d: ModuleType) -> None:
        """A collective that pairs up with another kind can abort the rank at once, so the word has to go first."""
        is_outside = c10d._rank_not_in_group  # Every collective begins with it.

        @functools.wraps(is_outside)
        def look_first(*args: Any, **kwargs: Any) -> Any:
            if (error := sys.exc_info()[1]) is not None and self._main == (os.getpid(), threading.get_ident()):
                with self._lock:
                    self._update(error, sys._getframe(1))
            return is_outside(*args, **kwargs)

        never_compile(look_first)
        vars(c10d)["_rank_not_in_group"] = look_first

    def look(self) -> None:
        with self._lock:
            error = thread_frames.exceptions_by_thread().get(self._main[1])
            before, self._seen = self._seen, _identity(error)
            # Libraries raise and catch all the time, and most of that is over before the next look.
            if self._told or (error is not None and before == self._seen):
                self._update(error, thread_frames.frames_by_thread().get(self._main[1]))

    def _update(self, handled: BaseException | None, innermost: FrameType | None) -> None:
        with contextlib.suppress(Exception):  # The task must not fail over this.
            stack = list(traceback.walk_stack(innermost)) if innermost else []
            is_in_task = len(unwinding.within_the_task(stack)) < len(stack) and not sigterm.ending_signal()
            error = next(
                (link for link in chain(handled) if is_in_task and errors.is_on_its_way_out(link, stack)), None
            )
            if _identity(error) != self._told:
                self._told = _identity(error)
                is_own = error is not None and not lost_peers.is_bystanders(errors.cause_of(error))
                failure = self._describe(error) if error is not None and is_own else None
                self._channel.send(RankRaising(self._assignment.round, self._assignment.rank, failure))


def _identity(error: BaseException | None) -> tuple[object, ...]:
    return () if error is None else (id(error), type(error), id(error.args))

"""The one place that reaches into Horovod's ranks: for their progress, and to end its endless reset loop."""

from __future__ import annotations

import contextlib
import functools
import math
import re
import sys
import threading
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ..core.reports import WORLD, Wait, pack_ranks
from . import collectives, pace
from .progress import Progress, ThreadWait
from .task_threads import TaskThreads, is_main_or_native
from .traffic import Traffic

MOST_FRUITLESS_RESETS = 3
MOST_RESETS = 100
_SUBMISSION = re.compile(r"horovod_torch_(?:(\w+?)_async\w*|(barrier|join))")


def hooks(progress: Progress) -> dict[str, Callable[[ModuleType], None]]:
    horovod = HorovodHooks(progress)
    return {
        "horovod.common.basics": horovod.hook_joining,
        "horovod.torch.mpi_ops": horovod.hook_operations,
        "horovod.torch.elastic": horovod.hook_resets,
    }


class HorovodHooks:
    """In a rank: wraps Horovod's operations, to tell which are pending and which the rank waits for."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._process_sets: dict[int, str] = {}
        self._submitted: dict[int, int] = {}
        self._begun: dict[str, int] = {}
        """The same without side threads' operations, whose pace says nothing of where the program is."""
        self._pending: dict[int, tuple[str, tuple[Any, ...], int, int]] = {}
        self._awaited: dict[threading.Thread, int] = {}
        self._submissions: weakref.WeakKeyDictionary[threading.Thread, int] = weakref.WeakKeyDictionary()
        self._traffic = Traffic()
        self._meetings = collectives.Meetings()
        self._last_error: BaseException | None = None

    def hook_joining(self, basics: Any) -> None:
        initialise, progress = basics.HorovodBasics.init, self._progress

        @functools.wraps(initialise)
        def init(horovod: Any, *args: Any, **kwargs: Any) -> Any:
            # Its rendezvous polls over HTTP. A later call follows a reset, or is a repeat that returns at once.
            with progress.forming(Wait("call" if progress.joined else "join", "hvd.init", spins="cpu")) as made:
                result = initialise(horovod, *args, **kwargs)
            self._traffic.sockets = {**self._traffic.sockets, **made.sockets}
            progress.optional("name Horovod's process sets", self._learn_process_sets)(horovod)
            return result

        basics.HorovodBasics.init = init
        add = basics.HorovodBasics._add_process_set_impl

        def add_process_set(horovod: Any, ranks: Any) -> Any:
            with progress.forming(Wait("call", "add_process_set", spins="cpu")) as made:
                identifier = add(horovod, ranks)
            self._traffic.sockets = {**self._traffic.sockets, **made.sockets}
            if identifier is not None:
                self._process_sets[identifier] = pack_ranks(ranks)
            return identifier

        basics.HorovodBasics._add_process_set_impl = add_process_set

    def _learn_process_sets(self, horovod: Any) -> None:
        known = horovod._get_process_set_ids_and_ranks()
        self._process_sets = {identifier: pack_ranks(ranks) for identifier, ranks in known.items() if identifier}

    def hook_operations(self, operations: Any) -> None:
        library, shared_counts = operations.mpi_lib, self._progress.shared_counts
        wait_and_clear, reset = library.horovod_torch_wait_and_clear, library.horovod_torch_reset

        def watched_wait(handle: int) -> None:
            thread = threading.current_thread()
            self._awaited[thread] = handle
            self._progress.moved.add(thread)
            shared_counts[0] += 1
            try:
                wait_and_clear(handle)
            finally:
                del self._awaited[thread]
                self._pending.pop(handle, None)
                self._progress.moved.add(thread)

        pace.count_as_waiting(watched_wait.__code__)

        def watched_reset() -> None:
            self._pending.clear()
            self._submitted.clear()
            self._begun.clear()
            reset()

        for name, function in list(vars(library).items()):
            if found := _SUBMISSION.fullmatch(name):
                setattr(library, name, self._recording(found[1] or found[2], function))
        library.horovod_torch_wait_and_clear, library.horovod_torch_reset = watched_wait, watched_reset
        self._progress.sources.append(self)
        collectives.counters.append(self._begun_by_set)

    def _recording(self, operation: str, submit: Callable[..., int]) -> Callable[..., int]:
        place = -3 if operation.endswith("reducescatter") else -1

        def record(*args: Any) -> int:
            handle = submit(*args)
            process_set = args[place] if operation != "join" and type(args[place]) is int else 0
            number = self._submitted[process_set] = self._submitted.get(process_set, 0) + 1
            if is_main_or_native(thread := threading.current_thread()):
                self._begun[_label(process_set)] = self._begun.get(_label(process_set), 0) + 1
            if operation == "join":  # Ranks with more data have submitted more by then.
                for label, count in self._begun.copy().items():
                    self._meetings.enter(label)
                    self._meetings.leave(label, count)
            self._pending[handle] = (operation, args, process_set, number)
            self._progress.moved.add(thread)
            self._submissions[thread] = self._submissions.get(thread, 0) + 1
            self._traffic.operations += 1
            return handle

        return record

    def _counts(self) -> dict[str, int]:
        return {_label(process_set): count for process_set, count in self._submitted.copy().items()}

    def _begun_by_set(self) -> dict[str, int]:
        return self._meetings.corrected(self._begun.copy())

    def count(self, task: TaskThreads) -> None:
        """Any thread may use the global process set, so the one that has used it most is taken to train."""
        with contextlib.suppress(ValueError, RuntimeError):  # None has, or a new one does just now.
            self._progress.training_thread = max(self._submissions.items(), key=lambda item: item[1])[0]

    def standing(self, matters: Callable[[threading.Thread | None], bool]) -> tuple[list[ThreadWait], dict[str, int]]:
        waits = []
        for thread, handle in self._awaited.copy().items():
            operation, args, process_set, number = self._pending.get(handle, ("an operation", (), 0, 0))
            names = [argument.decode(errors="replace")[:100] for argument in args if isinstance(argument, bytes)]
            if not names and args and operation not in ("barrier", "join"):
                # Horovod's own name for it. Handles differ between ranks whose threads submit in another order.
                names = [f"noname.{handle}"]
            operation += f" {names[0]!r}" if names else ""
            members = self._process_sets.get(process_set, "")
            # A rank in `hvd.join` takes part in the others' collectives, for as long as they have data.
            allowance = math.inf if operation == "join" else 0.0
            label = _label(process_set)
            wait = Wait("collective", operation, label, members, number, "cpu", by_name=True, allowance=allowance)
            waits.append(ThreadWait(thread, wait, self._traffic))
        return [each for each in waits if matters(each.thread)], self._counts()

    def hook_resets(self, elastic: Any) -> None:
        """`@hvd.elastic.run` answers every HorovodInternalError, a shape mismatch too, by starting over."""
        run_fn, kind = elastic.run_fn, sys.modules["horovod.common.exceptions"].HorovodInternalError

        def remember(error: BaseException, *args: Any) -> None:
            RuntimeError.__init__(error, *args)
            self._last_error = error

        def run_with_an_end(function: Any, reset: Callable[[], None]) -> Any:
            @functools.wraps(function)
            def run(state: Any, *args: Any, **kwargs: Any) -> Any:
                return run_fn(function, self._counting(reset, state))(state, *args, **kwargs)

            return run

        kind.__init__ = remember
        elastic.run_fn = run_with_an_end

    def _counting(self, reset: Callable[[], None], state: Any) -> Callable[[], None]:
        resets = fruitless = furthest = 0
        committed: object = None

        def reset_or_raise() -> None:
            nonlocal resets, fruitless, furthest, committed
            error, self._last_error = self._last_error, None
            if error is not None:
                saved = {k: v for k, v in getattr(state, "_saved_state", {}).items() if isinstance(v, int | str)}
                reached = sum(self._submitted.values())
                fruitless = 0 if saved != committed or reached > furthest else fruitless + 1
                resets, furthest, committed = resets + 1, max(furthest, reached), saved
                if fruitless >= MOST_FRUITLESS_RESETS or resets > MOST_RESETS:
                    raise error
                if resets == 1:
                    self._progress.say(f"@hvd.elastic.run starts over after an error: {error}"[:1000], warning=True)
            reset()

        return reset_or_raise


def _label(process_set: int) -> str:
    return f"{process_set} (a process set)" if process_set else WORLD

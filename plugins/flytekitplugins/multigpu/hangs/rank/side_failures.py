"""Writes down the failures that Python only prints, or keeps to itself, and that can leave a rank waiting for ever."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import wrapt

from ...rank.raised import read
from ...system import frames
from ..core import side_failure_files, side_failures
from ..core.side_failures import SideFailure

_HANDOVERS = ("queue", "_queue", "threading", "_thread", "multiprocessing", "asyncio", "concurrent", "collections")
# Programs that expect many of their futures to fail should not pay for each.
_FUTURES_INTERVAL = 0.1
_UNREAD = "_multigpu_unread"


def install(directory: str) -> None:
    """For this process and its forks."""
    recorder = _Recorder(directory)
    recorder.hook_threads()
    if "--multiprocessing-fork" in sys.argv:
        recorder.hook_start_of_spawned()
    for module, hook in {
        "multiprocessing.queues": recorder.hook_feeders,
        "multiprocessing.process": recorder.hook_processes,
        "multiprocessing.popen_fork": recorder.hook_deaths,
        "multiprocessing.pool": recorder.hook_pools,
        "concurrent.futures._base": recorder.hook_futures,
    }.items():
        wrapt.register_post_import_hook(hook, module)


class _Recorder:
    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._next_unread_at = 0.0
        # A feeder often fails for lack of descriptors, and writing that down takes one.
        self._spare = os.open(directory, os.O_RDONLY)

    def hook_threads(self) -> None:
        """Beneath `threading.excepthook`, which loggers replace."""
        make_hook = vars(threading)["_make_invoke_excepthook"]

        def make_recording_hook() -> Callable[[threading.Thread], None]:
            invoke = make_hook()

            def record_and_invoke(thread: threading.Thread) -> None:
                self._record(f"{_whose()} thread {thread.name!r}", sys.exc_info()[1], is_thread=True)
                invoke(thread)

            return record_and_invoke

        vars(threading)["_make_invoke_excepthook"] = make_recording_hook

    def hook_start_of_spawned(self) -> None:
        """A spawned worker can fail over its imports and arguments, before there is a `Process` to run."""
        report = sys.excepthook

        def record_and_report(kind: Any, error: BaseException, trace: Any) -> None:
            self._record("its worker process", error)
            report(kind, error, trace)

        sys.excepthook = record_and_report

    def hook_feeders(self, queues: Any) -> None:
        """The item is dropped, and whoever waits for it goes on waiting."""
        report = queues.Queue._on_queue_feeder_error

        def record_and_report(error: BaseException, item: object) -> None:
            remedy = "an item could not be sent, and was dropped. Put only what can be pickled in a batch or a queue."
            if isinstance(error, OSError | RuntimeError):
                remedy = "an item could not be sent. For tensors, check the room in /dev/shm and the limit on files."
            self._record(f"the feeder of {_whose()} queue", error, remedy=remedy)
            report(error, item)

        queues.Queue._on_queue_feeder_error = staticmethod(record_and_report)

    def hook_processes(self, processes: Any) -> None:
        bootstrap = processes.BaseProcess._bootstrap

        @functools.wraps(bootstrap)
        def _bootstrap(process: Any, *args: Any, **kwargs: Any) -> Any:
            run = process.run

            def run_and_record() -> None:
                try:
                    run()
                except BaseException as error:
                    self._record(f"its worker process {process.name!r}", error)
                    raise

            process.run = run_and_record
            return bootstrap(process, *args, **kwargs)

        processes.BaseProcess._bootstrap = _bootstrap

    def hook_deaths(self, popen: Any) -> None:
        """A pool replaces a worker that was killed, and never hears of the task that it had."""
        poll, send_signal = popen.Popen.poll, popen.Popen._send_signal

        def poll_and_record(child: Any, *args: Any) -> Any:
            was_alive = child.returncode is None and not hasattr(child, "was_signalled")
            if (status := poll(child, *args)) and was_alive and -status in side_failures.CRASHES:
                with contextlib.suppress(OSError):
                    side_failure_files.write(
                        self._directory, side_failures.killed(f"{_whose()} worker process", status)
                    )
            return status

        def note_and_send(child: Any, number: int) -> None:
            child.was_signalled = True
            send_signal(child, number)

        popen.Popen.poll, popen.Popen._send_signal = poll_and_record, note_and_send

    def hook_pools(self, pools: Any) -> None:
        settle, get = pools.ApplyResult._set, pools.ApplyResult.get

        def _set(result: Any, index: int, outcome: tuple[bool, Any]) -> None:
            if not outcome[0] and not result._error_callback:
                self._record_unread(result, "pool", outcome[1])
            settle(result, index, outcome)

        pools.ApplyResult._set, pools.ApplyResult.get = _set, _forgetting(get)

    def hook_futures(self, futures: Any) -> None:
        kind = futures.Future
        set_exception = kind.set_exception

        def record_and_set(future: Any, exception: BaseException | None) -> None:
            self._record_unread(future, "executor", exception)
            set_exception(future, exception)

        kind.set_exception = record_and_set
        kind._Future__get_result, kind.exception = _forgetting(kind._Future__get_result), _forgetting(kind.exception)

    def _record_unread(self, holder: Any, kind: str, error: BaseException | None) -> None:
        """It stands until somebody asks `holder` for the result."""
        if time.monotonic() >= self._next_unread_at:
            self._next_unread_at = time.monotonic() + _FUTURES_INTERVAL
            subject = f"a task in {_whose()} {kind}, whose result nobody has read,"
            vars(holder)[_UNREAD] = self._record(subject, error, is_thread=kind == "executor")

    def _free_a_descriptor(self) -> None:
        # A daemon closes all its descriptors, and the number may be another file's by now.
        with contextlib.suppress(OSError):
            if os.path.samestat(os.fstat(self._spare), os.stat(self._directory)):
                os.close(self._spare)

    def _record(
        self, subject: str, error: BaseException | None, *, remedy: str = "", is_thread: bool = False
    ) -> Path | None:
        # It runs inside the user's threads and at the interpreter's exit, and must change neither.
        with contextlib.suppress(Exception):
            if not (isinstance(error, Exception) or (isinstance(error, SystemExit) and error.code)):
                return None
            if os.strerror(errno.EMFILE) in read(error).text:
                self._free_a_descriptor()
            raised = read(error)
            failure = SideFailure(
                subject,
                f"raised {raised}",
                str(frames.users_frame(raised.stack) or ""),
                "".join(traceback.format_exception(error)),
                remedy,
                hands_over=not is_thread or error.__cause__ is not None or any(map(_is_handover, _in_reach(error))),
            )
            return side_failure_files.write(self._directory, failure)
        return None


def _forgetting(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call_and_forget(holder: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(holder, *args, **kwargs)
        finally:
            if file := vars(holder).pop(_UNREAD, None):
                with contextlib.suppress(OSError):
                    os.unlink(file)
            del holder  # Or its exception would keep it alive through this frame.

    return call_and_forget


def _whose() -> str:
    processes = sys.modules.get("multiprocessing.process")
    return "its worker's" if processes and processes.parent_process() else "its"


def _in_reach(error: BaseException) -> Iterator[object]:
    """What the failed code had in its variables, in the globals that it names, and in their attributes."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frames.ownership(frame.f_code.co_filename):
            for value in (*frame.f_locals.values(), *map(frame.f_globals.get, frame.f_code.co_names)):
                yield value
                if not isinstance(value, type | type(sys)):
                    yield from list(getattr(value, "__dict__", {}).values())


def _is_handover(value: object) -> bool:
    return type(value).__module__.partition(".")[0] in _HANDOVERS

"""What Python does when a script ends, done for a script whose process lives on."""

from __future__ import annotations

import atexit
import contextlib
import functools
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from ..rank import exits, sigterm, threads
from ..system import frames, open_files


@contextlib.contextmanager
def as_a_process_would() -> Iterator[None]:
    """Takes an exit with 0 for the script's end. After that the task finds all that the script writes.

    After a failure nothing is waited for, and the script's exit handlers are left to the process's own exit.
    """
    earlier_threads, handled_by_task = set(threading.enumerate()), sys.exc_info()[1]
    with _noting_exit_handlers() as handlers:
        try:
            yield
        except SystemExit as exit:
            _forget_context(exit, handled_by_task)
            if not exits.is_success(exit):
                raise
        threads.wait_for_others_than(earlier_threads)
    for handler in reversed(handlers):
        atexit.unregister(handler.func)
        try:
            handler()
        except Exception:
            traceback.print_exc()
    open_files.flush_all()
    # The script has stopped early, so the task's next step must not build on its work.
    if received := sigterm.ending_signal():
        raise SystemExit(128 + received) from None


def _forget_context(error: BaseException, context: BaseException | None) -> None:
    """What the task was handling when it started the script is no cause of the script's exit."""
    link: BaseException | None = error
    while link and link.__context__ is not context:
        link = link.__context__
    if link:
        link.__context__ = None


@contextlib.contextmanager
def _noting_exit_handlers() -> Iterator[list[functools.partial[object]]]:
    """Those of the user's own code. A library's must wait, since the task may go on using the library."""
    handlers: list[functools.partial[object]] = []
    register, unregister = atexit.register, atexit.unregister

    def note_and_register(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1)
        if caller.f_globals.get("__name__") == "__main__" or frames.ownership(caller.f_code.co_filename) == 2:
            handlers.append(functools.partial(function, *args, **kwargs))
        return register(function, *args, **kwargs)

    def forget_and_unregister(function: Callable[..., Any]) -> None:
        handlers[:] = [handler for handler in handlers if handler.func != function]
        unregister(function)

    vars(atexit).update(register=note_and_register, unregister=forget_and_unregister)
    try:
        yield handlers
    finally:
        vars(atexit).update(register=register, unregister=unregister)

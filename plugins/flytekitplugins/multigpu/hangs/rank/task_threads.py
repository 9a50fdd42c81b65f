"""Which threads carry the task forward. A heartbeat's collectives are no progress, and a listener's wait no hang."""

from __future__ import annotations

import functools
import threading

from . import dependence


class TaskThreads:
    """At one look: the main thread, the threads that it waits for, and native threads such as autograd's.

    None stands for native code that began an operation, as DistributedDataParallel does.
    """

    @functools.cached_property
    def _awaited(self) -> set[int]:
        return set(dependence.awaited().threads)

    def __contains__(self, thread: threading.Thread | None) -> bool:
        if thread is None or is_main_or_native(thread):
            return True
        # One that has ended was a timer's, unless the main thread hands its steps to threads.
        return thread.ident in self._awaited if thread.is_alive() else len(self._awaited) > 1


def is_main_or_native(thread: threading.Thread) -> bool:
    return thread is threading.main_thread() or isinstance(thread, threading._DummyThread)

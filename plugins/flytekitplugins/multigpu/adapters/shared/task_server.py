"""For `start_method="fork"`: imports the task's module once, so that a pod's ranks share what it makes on import."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import psutil

from ...agent.invocation import Invocation
from ...early_variables.core import names
from ...protocol.rank_messages import IN_RANK_VARIABLE
from ...system import cuda_state, fork_server
from ...system.child import Channel
from ...warming.rank import watching as warming

Parse = Callable[[Sequence[str]], Invocation]
AroundImport = Callable[[Invocation], AbstractContextManager[object]]

_LIBRARY_DIRECTORIES = tuple({sysconfig.get_path("purelib"), sysconfig.get_path("platlib")})


def serve(channel: Channel, parse: Parse, around_import: AroundImport) -> None:
    request = channel.receive(fork_server.LoadTask)
    warming.begin()
    fork_server.serve_copies(
        channel, unsafe=_load(request, parse(request.command), around_import), owns_exit_handlers=True
    )


def _load(request: fork_server.LoadTask, invocation: Invocation, around_import: AroundImport) -> str:
    """Returns why each rank must import the module for itself, if it must."""
    sys.argv = list(request.command)
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    os.environ[IN_RANK_VARIABLE] = ""  # So `checkpoints` refuses to work here, where it has no agent to ask.
    variables, has_libraries = names.among(os.environ), any(name in sys.modules for name in names.LIBRARIES)
    try:
        with around_import(invocation):
            threads, native_threads = set(threading.enumerate()), psutil.Process().num_threads()
            with _noting_look_ups() as looked_up:
                importlib.import_module(invocation.task_module or "")
    except BaseException as error:
        return f"it raised {type(error).__name__} outside a rank"
    if own := looked_up.intersection(request.rank_variables):
        return f"it reads {', '.join(sorted(own))}"
    if has_libraries and variables != names.among(os.environ):
        return "it sets a variable for torch or NumPy"
    if cuda_state.has_started():
        return "it initialises CUDA"
    torch = sys.modules.get("torch")
    if torch and torch.get_num_threads() > 1 and psutil.Process().num_threads() > native_threads:
        return "it may have started OpenMP's threads, for which a fork would wait for ever"
    return "it starts a thread" if set(threading.enumerate()) - threads else ""


@contextlib.contextmanager
def _noting_look_ups() -> Iterator[set[str]]:
    """The variables that the user's own code asks for."""
    looked_up: set[str] = set()
    environ: Any = type(os.environ)
    get = environ.__getitem__

    def note_and_get(self: object, name: str) -> Any:
        frame = sys._getframe(1)
        while frame.f_back and frame.f_globals.get("__name__") in ("os", "collections.abc"):
            frame = frame.f_back
        if not frame.f_code.co_filename.startswith(_LIBRARY_DIRECTORIES):
            looked_up.add(name)
        return get(self, name)

    environ.__getitem__ = note_and_get
    try:
        yield looked_up
    finally:
        environ.__getitem__ = get

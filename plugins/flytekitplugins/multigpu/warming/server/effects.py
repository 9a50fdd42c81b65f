"""What an import may do to its process that forks could not share."""

from __future__ import annotations

import contextlib
import functools
import logging
import multiprocessing.synchronize
import os
import random
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

from ...system import cuda_state

CUDA = "touches CUDA"
_SIGNALS = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGCHLD")


def state() -> dict[str, object]:
    """Each key says what an import did, if it changed the value."""
    torch, numpy_random = sys.modules.get("torch"), sys.modules.get("numpy.random")
    found: dict[str, object] = {
        "starts a thread": os.stat("/proc/self/task").st_nlink,
        "starts a process": _has_children(),
        "keeps a file or socket open": os.listdir("/proc/self/fd"),
        "changes the working directory": os.getcwd(),
        "sets a signal's handler": [_signal_handler(getattr(signal, name)) for name in _SIGNALS],
        "replaces a standard stream": (sys.stdin, sys.stdout, sys.stderr),
        "configures the root logger": (logging.root.level, *logging.root.handlers),
        "sets multiprocessing's start method": multiprocessing.get_start_method(allow_none=True),
        "uses Python's random numbers": random.getstate(),
    }
    if _is_loaded(numpy_random):
        _, words, *position = numpy_random.get_state()  # type: ignore[union-attr]
        found["uses NumPy's random numbers"] = words.tobytes(), position
    if torch is not None and _is_loaded(torch):
        found["uses torch's random numbers"] = torch.default_generator.get_state().numpy().tobytes()
        found["changes torch's settings"] = (
            torch.get_default_dtype(),
            torch.is_grad_enabled(),
            torch.are_deterministic_algorithms_enabled(),
        )
    if torch is None or _is_loaded(torch):
        found[CUDA] = cuda_state.has_started()
    return found


_signal_handler: Callable[[int], object] = sys.modules["_signal"].getsignal


def _is_loaded(module: Any) -> bool:
    return module is not None and vars(module.__spec__).get("_initializing") is not True


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


@contextlib.contextmanager
def replaced(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """`wrapper` gets the original first. A library that has kept the replacement then reaches only the original."""
    original, is_active = getattr(owner, name), True

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs) if is_active else original(*args, **kwargs)

    setattr(owner, name, replacement)
    try:
        yield
    finally:
        is_active = False
        if getattr(owner, name) is replacement:
            setattr(owner, name, original)


@contextlib.contextmanager
def watching_calls(blame: Callable[[str], None], made: Callable[[str], None]) -> Iterator[None]:
    """`made` gets each temporary file and folder."""

    def make_temporary(original: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        made(os.fsdecode(result[1] if isinstance(result, tuple) else result))
        return result

    def make_lock(original: Any, *args: Any, **kwargs: Any) -> Any:
        blame("makes a lock that processes share")
        return original(*args, **kwargs)

    def count_gpus(original: Any) -> Any:
        blame(CUDA)  # Even where there is no driver to start, torch refuses CUDA to the forks from now on.
        return original()

    def start_cuda(original: Any) -> None:
        blame(CUDA)
        raise RuntimeError("A context would take the GPU's memory from the ranks.")

    with contextlib.ExitStack() as stack:
        for name in ("mkdtemp", "_mkstemp_inner"):
            stack.enter_context(replaced(tempfile, name, make_temporary))
        stack.enter_context(replaced(multiprocessing.synchronize.SemLock, "__init__", make_lock))
        if hasattr(native := sys.modules.get("torch._C"), "_cuda_init"):
            stack.enter_context(replaced(native, "_cuda_init", start_cuda))
        if hasattr(native, "_cuda_getDeviceCount"):
            stack.enter_context(replaced(native, "_cuda_getDeviceCount", count_gpus))
        yield

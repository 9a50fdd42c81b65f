"""In a rank: notes the shared memory and the named semaphores that Python code makes."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable
from typing import Any

import wrapt

from ..core import system_v
from ..core.ledger import SHARED_MEMORY, Ledger, Made

# Is shown a call's arguments before it, and returns what tells from the call's result what it has made.
Prediction = Callable[..., Callable[[Any], Made | None]]


def install(ledger: Ledger) -> None:
    def noting(predict: Prediction, call: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
        outcome = None
        with contextlib.suppress(Exception):  # The call itself will complain, if there is cause.
            outcome = predict(*args, **kwargs)
        result = call()
        with contextlib.suppress(Exception):
            if outcome and (made := outcome(result)):
                ledger.add(made)
        return result

    def hook_function(module: Any, name: str, predict: Prediction) -> None:
        wrapt.wrap_function_wrapper(
            module, name, lambda call, _, args, kwargs: noting(predict, lambda: call(*args, **kwargs), *args, **kwargs)
        )

    def hook_class(module: Any, name: str, predict: Prediction, method: str = "__init__") -> None:
        """A class of an extension cannot be changed, so a subclass takes its place."""
        original = getattr(module, name)

        def make(first: Any, /, *args: Any, **kwargs: Any) -> Any:
            call = functools.partial(getattr(original, method), first, *args, **kwargs)
            if method == "__new__":
                return noting(predict, call, *args, **kwargs)
            noting(predict, lambda: call() or first, *args, **kwargs)
            return None

        setattr(module, name, type(name, (original,), {method: make, "__module__": module.__name__}))

    def hook_posix_ipc(module: Any) -> None:
        hook_class(module, "SharedMemory", _block)
        hook_class(module, "Semaphore", _semaphore)

    def hook_sysv_ipc(module: Any) -> None:
        hook_class(module, "SharedMemory", functools.partial(_in_table, "shm"))
        hook_class(module, "Semaphore", functools.partial(_in_table, "sem"))

    hooks: dict[str, Callable[[Any], None]] = {
        "_posixshmem": lambda module: hook_function(module, "shm_open", _block),
        "_multiprocessing": lambda module: hook_class(module, "SemLock", _semaphore_of_multiprocessing, "__new__"),
        "posix_ipc": hook_posix_ipc,
        "sysv_ipc": hook_sysv_ipc,
    }
    for name, hook in hooks.items():
        wrapt.register_post_import_hook(hook, name)
    _hook_ctypes(noting)


def _hook_ctypes(noting: Callable[..., Any]) -> None:
    predictions: dict[str, Prediction] = {
        "shm_open": _block,
        "sem_open": _semaphore,
        "shmget": lambda key, size, flags: _in_table("shm", key, flags),
        "semget": lambda key, count, flags: _in_table("sem", key, flags),
    }
    look_up = ctypes.CDLL.__getitem__

    def look_up_noting(library: Any, name: Any) -> Any:
        if name not in predictions:
            return look_up(library, name)
        plain = library._FuncPtr

        def call(function: Any, *args: Any) -> Any:
            values = (getattr(each, "value", each) for each in args)
            return noting(predictions[name], lambda: plain.__call__(function, *args), *values)

        fields = {"_flags_": plain._flags_, "_restype_": plain._restype_, "__call__": call}
        function = type(plain)(plain.__name__, (plain,), fields)((name, library))
        function.__name__ = name
        return function

    ctypes.CDLL.__getitem__ = look_up_noting  # type: ignore[method-assign]


def _named(prefix: str, name: Any, flags: int = 0, *_: Any, **__: Any) -> Callable[[Any], Made | None]:
    """Without a name, the library draws one."""

    def path(name: Any) -> str:
        return os.path.join(SHARED_MEMORY, prefix + os.fsdecode(name).lstrip("/"))

    if not flags & os.O_CREAT or (name is not None and os.path.lexists(path(name))):
        return lambda result: None
    return lambda result: None if result == -1 else Made.file("block", path(result.name if name is None else name))


_block, _semaphore = functools.partial(_named, ""), functools.partial(_named, "sem.")


def _semaphore_of_multiprocessing(kind: int, value: int, maxvalue: int, name: str, unlink: bool) -> Any:
    return _semaphore(name, 0 if unlink else os.O_CREAT)


def _in_table(table: system_v.Table, key: Any, flags: int = 0, *_: Any, **__: Any) -> Callable[[Any], Made | None]:
    if not flags & system_v.IPC_CREAT:
        return lambda result: None
    before = system_v.read(table)

    def outcome(result: Any) -> Made | None:
        id = getattr(result, "id", result)
        return None if id in before else Made.in_table(table, id, system_v.read(table)[id])

    return outcome

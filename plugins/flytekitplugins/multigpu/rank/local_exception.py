"""How a rank's exception reaches the caller of a local run."""

from __future__ import annotations

import builtins
import contextlib
import os
import pickle
from pathlib import Path
from typing import Any

import cloudpickle

from ..protocol.failure import Failure
from ..protocol.rank_messages import EXCEPTIONS_VARIABLE, RankAssignment


def forget_earlier(assignment: RankAssignment) -> None:
    """Called as a rank starts. The empty file keeps an earlier round's exception from being taken for this one's."""
    if file := _file(assignment):
        with contextlib.suppress(OSError):
            file.write_bytes(b"")
            for earlier in file.parent.glob(f"round-*-rank-{assignment.rank}"):
                if int(earlier.name.split("-")[1]) < assignment.round:
                    earlier.unlink()


def leave(assignment: RankAssignment, error: BaseException | None, failure: Failure) -> None:
    """`failure` is what the rank reports for `error`."""
    if (file := _file(assignment)) and isinstance(error, Exception):
        with contextlib.suppress(Exception), file.open("wb") as stream:
            pickle.dump(failure.code, stream)
            _Pickler(stream).dump(error)


def take(directory: Path, verdict: Failure) -> Exception | None:
    """The exception behind `verdict`. None if it has another cause, such as a crash or a hang."""
    files = directory.glob(f"round-*-rank-{verdict.rank}")
    # Whatever cannot be loaded, the caller still gets the diagnosis.
    with contextlib.suppress(Exception), max(files, key=lambda file: int(file.name.split("-")[1])).open("rb") as stream:
        if pickle.load(stream) == verdict.code:
            error: Exception = pickle.load(stream)
            return error
    return None


def _file(assignment: RankAssignment) -> Path | None:
    directory = os.environ.get(EXCEPTIONS_VARIABLE)
    return Path(directory, f"round-{assignment.round}-rank-{assignment.rank}") if directory else None


class _Pickler(cloudpickle.Pickler):
    """Python rebuilds an exception by calling its class with `args`, which few `__init__`s of users accept."""

    def reducer_override(self, value: object) -> Any:
        if not isinstance(value, BaseException):
            return super().reducer_override(value)
        kind, base = type(value), _built_in_base(type(value))
        if kind.__reduce__ is not base.__reduce__:
            return NotImplemented
        state = {name: item for name, item in vars(value).items() if _can_pickle(item)}
        arguments = tuple(item if _can_pickle(item) else repr(item) for item in value.__reduce__()[1])
        return _rebuild, (kind, arguments), state, None, None, _set_state


def _built_in_base(kind: type[BaseException]) -> Any:
    return next(base for base in kind.__mro__ if getattr(builtins, base.__name__, None) is base)


def _can_pickle(value: object) -> bool:
    try:
        cloudpickle.dumps(value)
    except Exception:
        return False
    return True


def _rebuild(kind: type[BaseException], arguments: tuple[Any, ...]) -> Any:
    base = _built_in_base(kind)
    error = base.__new__(kind, *arguments)
    base.__init__(error, *arguments)
    return error


def _set_state(error: BaseException, state: dict[str, Any]) -> None:
    vars(error).update(state)  # A frozen dataclass refuses `setattr`.

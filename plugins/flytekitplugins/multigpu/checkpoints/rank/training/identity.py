"""Which training this is, in a way that holds in the next round and after small changes to the code.

Counting the trainings would not do: after a restart, code often skips those whose results it finds.
"""

from __future__ import annotations

import argparse
import ast
import collections
import dataclasses
import enum
import functools
import hashlib
import inspect
import linecache
import numbers
import os
import sys
import tempfile
import traceback
from collections.abc import Iterator, Mapping
from types import FrameType, FunctionType, SimpleNamespace
from typing import Any

from ....system import frames

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
# These call the user's code in a loop, with settings that may be drawn anew after a restart.
_SEARCHES = ("optuna", "hyperopt", "skopt", "hydra_plugins")
_DEEPEST = 4

_begun: collections.Counter[str] = collections.Counter()


class Identity:
    """Of the training that the user's code is calling now: the calls that lead here, and their loops' variables."""

    def __init__(self, library: str, settings: object = None) -> None:
        """`settings` also count where the call is in a loop, which may be a random search."""
        stack = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
        users = max(1, *(frames.ownership(frame.f_code.co_filename) for frame in stack))
        calls = [_describe(frame) for frame in stack if frames.ownership(frame.f_code.co_filename) == users]
        in_search = any(str(frame.f_globals.get("__name__")).startswith(_SEARCHES) for frame in stack)
        in_loop = in_search or any(loops is not None for *_, loops in calls)
        self._place = ascii((library, calls, _plain(settings) if in_loop else None))
        digest = hashlib.sha256(self._place.encode()).hexdigest()[:12]
        self._number = _begun[self._place]
        self.key = f"{library}-{digest}-{self._number}"

    def has_begun(self) -> None:
        """A call that fails before it trains, and is made again, is the same training."""
        _begun[self._place] = self._number + 1


def _describe(frame: FrameType) -> tuple[str, str, int, list[object] | None]:
    """The function, what it calls, the number of that call among its like, and the loops' values if there are loops."""
    line, callee, number = frame.f_lineno, "", 0
    scope = _scope_of(_tree(frame.f_code.co_filename), line)
    around = [node for node in _walk(scope) if _holds(node, line)]
    if call := next((node for node in around if isinstance(node, ast.Call)), None):
        callee = ast.unparse(call.func)
        other_branches = {id(each) for node in around for branch in _not_taken(node, line) for each in _walk(branch)}
        number = sum(
            isinstance(node, ast.Call) and node.lineno < call.lineno and ast.unparse(node.func) == callee
            for node in _walk(scope)
            if id(node) not in other_branches
        )
    loops = [node for node in around if isinstance(node, ast.For | ast.While) and line >= node.body[0].lineno]
    parts = [part for node in around if isinstance(node, _COMPREHENSIONS) for part in node.generators]
    targets = [each.target for each in (*loops, *parts) if not isinstance(each, ast.While)]
    names = [node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)]
    # Not those of inner loops, such as the training's own, which a resumed run goes through less often.
    counters: list[ast.AST] = [node.target for loop in loops for node in loop.body if isinstance(node, ast.AugAssign)]
    counters += [node for loop in loops if isinstance(loop, ast.While) for node in ast.walk(loop.test)]
    counted = sorted({node.id for node in counters if isinstance(node, ast.Name)})
    return frame.f_code.co_name, callee, number, _values(frame, names, counted) if loops or parts else None


@functools.cache
def _tree(file: str) -> ast.AST:
    try:
        return ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def _scope_of(node: ast.AST, line: int) -> ast.AST:
    inner = next((each for each in _walk(node) if isinstance(each, _FUNCTIONS) and _holds(each, line)), node)
    return node if inner is node else _scope_of(ast.Module(vars(inner)["body"], []), line)


def _walk(node: ast.AST) -> Iterator[ast.AST]:
    """Outer nodes first, and not into functions."""
    yield node
    if not isinstance(node, _FUNCTIONS):
        for child in ast.iter_child_nodes(node):
            yield from _walk(child)


def _holds(node: ast.AST, line: int) -> bool:
    return bool(getattr(node, "lineno", line + 1) <= line <= getattr(node, "end_lineno", 0))


def _not_taken(node: ast.AST, line: int) -> list[ast.stmt]:
    """One branch often trains from a checkpoint, and the other without."""
    if isinstance(node, ast.If) and any(_holds(each, line) for each in node.orelse):
        return node.body
    if isinstance(node, ast.Try) and any(_holds(each, line) for each in node.handlers):
        return node.body
    return []


def _values(frame: FrameType, names: list[str], counted: list[str]) -> list[object]:
    """Of those `counted`, only whole numbers and text. The others are sums, or times."""
    if not (names or counted):
        return []
    variables = frame.f_locals
    values = [_plain(variables.get(name)) for name in names]
    values += [_plain(value) for value in map(variables.get, counted) if isinstance(value, int | str)]
    # Before Python 3.13 this is a copy that the frame keeps, and it would hold on to a model that the code deletes.
    if type(variables) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED and sys.getrefcount(variables) <= 3:
        variables.clear()
    return values


def _plain(value: object, depth: int = 0) -> object:
    """What of it is the same in every round. An input's folder is not."""
    if isinstance(value, str | os.PathLike):
        path = getattr(value, "remote_source", None) or (value if isinstance(value, str) else str(value))
        return _lasting_part(path) if os.path.isabs(path) else path
    if isinstance(value, numbers.Number | enum.Enum):
        return str(value)
    if isinstance(value, type | FunctionType):
        return value.__name__
    if getattr(value, "ndim", 0) and hasattr(value, "reshape"):  # Such as a fold's indices.
        flat = value.reshape(-1)
        return len(flat), flat[:: 1 + len(flat) // 1000].tolist()
    if depth == _DEEPEST:
        return None
    if isinstance(value, list | tuple):
        return [_plain(each, depth + 1) for each in value[:100]]
    if (fields := _fields(value)) is None:
        public = (item for item in getattr(value, "__dict__", {}).items() if not item[0].startswith("_"))
        return type(value).__name__, [(name, _plain(each)) for name, each in public if isinstance(each, int | str)]
    return sorted((ascii(_plain(key)), ascii(_plain(each, depth + 1))) for key, each in list(fields.items())[:100])


def _lasting_part(path: str) -> str:
    """Temporary folders have other names in each round, and the working directory may in each pod."""
    if path.startswith(os.getcwd() + os.sep):
        return os.path.relpath(path)
    return os.path.basename(path) if path.startswith(tempfile.gettempdir() + os.sep) else path


def _fields(value: object) -> Mapping[Any, object] | None:
    """Of the kinds of object that hold settings."""
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    is_pydantic = hasattr(type(value), "__pydantic_validator__")
    return vars(value) if is_pydantic or isinstance(value, argparse.Namespace | SimpleNamespace) else None

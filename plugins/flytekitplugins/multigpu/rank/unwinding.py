"""Whether an exception is on its way out of the task, read from the source of the blocks that it has yet to pass.

Python's own state is the same in a `finally` block as in an `except` block that will go on. In doubt the answer is no.
"""

from __future__ import annotations

import ast
import builtins
import contextlib
import functools
import inspect
import itertools
import linecache
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any, TypeVar

from ..system import frames
from .raised import package_of

Stack = Sequence[tuple[FrameType, int]]
"""Frames and their lines, innermost first."""
Kind = type[BaseException]
Block = Sequence[ast.stmt]
F = TypeVar("F", bound=Callable[..., Any])

# They catch an exception only to raise it again, or to exit, by ways that the source does not show.
_PASS_IT_ON = ("contextlib", "click", "typer", "hydra", "absl")
_EXITS = ("exit", "quit", "_exit")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_WITHS = (ast.With, ast.AsyncWith)
_task_callers: set[CodeType] = set()


def calls_the_task(function: F) -> F:
    """Marks the function that an exception has to reach."""
    _task_callers.add(function.__code__)
    return function


def within_the_task(stack: Stack) -> Stack:
    return list(itertools.takewhile(lambda each: each[0].f_code not in _task_callers, stack))


def is_leaving(error: BaseException, stack: Stack) -> bool:
    """`stack` is where the thread is, or was, while it handles `error`."""
    caught, stack = error.__traceback__, within_the_task(stack)
    position = next((i for i, (frame, _) in enumerate(stack) if caught and frame is caught.tb_frame), None)
    if caught is None or position is None or (position > 0 and _is_exit_that_may_swallow(*stack[position - 1])):
        return False
    kind = _what_leaves(type(error), *stack[position], held_since=caught.tb_lineno)
    for frame, line in stack[position + 1 :]:
        is_scripts_exit = kind is SystemExit and frames.is_plugin(frame.f_code.co_filename)
        if kind and not is_scripts_exit and package_of(frame) not in _PASS_IT_ON:
            kind = _what_leaves(kind, frame, line)
    return kind is not None


def _what_leaves(kind: Kind, frame: FrameType, line: int, held_since: int | None = None) -> Kind | None:
    """None if the frame may go on. `held_since` is the line that raised, while a block of this frame handles that."""
    if frame.f_code.co_filename.startswith("<frozen") and held_since is None:
        return kind
    around = _statements_around(frame, line)
    for node, block, rest in around:
        if held_since is not None:
            if any(_jumps(rest)):
                return None
            if raised := _always_raised(rest, kind, frame):
                kind, held_since = raised, None
            elif isinstance(node, (ast.Try, *_WITHS)) and node.lineno <= held_since <= (node.end_lineno or 0):
                # A `finally` block and an `__exit__` raise it again as they end, and an `except` block does not.
                if not (block is node.finalbody if isinstance(node, ast.Try) else block is None):
                    return None
                held_since = None
        if held_since is None:
            if (passed := _what_passes(kind, node, block, frame)) is None:
                return None
            kind = passed
    return kind if around and held_since is None else None


def _what_passes(kind: Kind, node: ast.AST, block: Block | None, frame: FrameType) -> Kind | None:
    """What leaves the statement `node` when `kind` is raised in one of its blocks."""
    if isinstance(node, _WITHS) and block is not None:
        calls = [item.context_expr for item in node.items if isinstance(item.context_expr, ast.Call)]
        suppressed = [each for call in calls if _last_name(call.func) == "suppress" for each in call.args]
        return None if any(_catches(each, kind, frame) for each in suppressed) else kind
    if not isinstance(node, ast.Try):
        return kind
    handler = next((each for each in node.handlers if block is node.body and _catches(each.type, kind, frame)), None)
    if any(_jumps([*node.finalbody, *(handler.body if handler else ())])):
        return None
    return _always_raised(handler.body, kind, frame) if handler else kind


def _always_raised(block: Block, kind: Kind, frame: FrameType) -> Kind | None:
    """What a block that handles `kind` ends in, unless it can run to its end."""
    for node in block:
        if isinstance(node, ast.Raise):
            named = _look_up(node.exc.func if isinstance(node.exc, ast.Call) else node.exc, frame)
            return named if isinstance(named, type) and issubclass(named, BaseException) else kind
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) and _last_name(node.value.func) in _EXITS:
            return SystemExit
        branches = (
            [_always_raised(b, kind, frame) for b in (node.body, node.orelse)] if isinstance(node, ast.If) else []
        )
        if branches and all(branches):
            return branches[0]
    return None


def _jumps(nodes: Iterable[ast.AST], jumps: tuple[type, ...] = (ast.Return, ast.Break, ast.Continue)) -> Iterator[Any]:
    """The statements by which control can leave `nodes` early."""
    for node in nodes:
        if isinstance(node, jumps):
            yield node
        elif not isinstance(node, (*_FUNCTIONS, ast.expr)):
            yield from _jumps(ast.iter_child_nodes(node), (ast.Return,) if isinstance(node, _LOOPS) else jumps)


def _catches(classes: ast.expr | None, kind: Kind, frame: FrameType) -> bool:
    if isinstance(classes, ast.Tuple):
        return any(_catches(each, kind, frame) for each in classes.elts)
    if isinstance(named := _look_up(classes, frame), type | tuple):
        return issubclass(kind, named)
    # A class that was imported within the function is known only by its name.
    name = _last_name(classes)
    return not name[:1].isupper() or name.isupper() or name in {base.__name__ for base in kind.__mro__}


def _look_up(node: ast.expr | None, frame: FrameType) -> Any:
    """Runs none of the user's code, and leaves locals alone: reading them keeps their values alive."""
    if isinstance(node, ast.Attribute):
        return inspect.getattr_static(_look_up(node.value, frame), node.attr, None)
    return frame.f_globals.get(node.id, getattr(builtins, node.id, None)) if isinstance(node, ast.Name) else None


def _last_name(node: ast.expr | None) -> str:
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def _is_exit_that_may_swallow(frame: FrameType, line: int) -> bool:
    if frame.f_code.co_name not in ("__exit__", "__aexit__") or package_of(frame) in _PASS_IT_ON:
        return False
    returns = (each for _, block, _ in _statements_around(frame, line)[-1:] for each in _jumps(block or ()))
    return any(each.value and not (isinstance(each.value, ast.Constant) and not each.value.value) for each in returns)


def _statements_around(frame: FrameType, line: int) -> list[tuple[Any, Block | None, Block]]:
    """From the innermost to the frame's function: each, its block that holds `line`, and what is left of that."""
    around: list[tuple[Any, Block | None, Block]] = []
    node: Any = _parse(frame.f_code.co_filename)
    while node is not None:
        parts = [node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())]
        blocks = [getattr(part, name, []) for part in parts for name in ("body", "orelse", "finalbody")]
        places = ((b, i) for b in blocks for i, each in enumerate(b) if each.lineno <= line <= each.end_lineno)
        block, index = next(places, (None, 0))
        if isinstance(node, _FUNCTIONS) and block:
            around.clear()
        # A simple statement may itself be the `raise`, the exit or the `return`.
        rest = block[index + 1 :] if block else [] if hasattr(node, "body") else [node]
        around.insert(0, (node, block, rest))
        node = block[index] if block else None
    return around


@functools.lru_cache(maxsize=32)
def _parse(file: str) -> ast.Module | None:
    with contextlib.suppress(SyntaxError, ValueError, RecursionError, SystemError):
        return ast.parse("".join(lines)) if (lines := linecache.getlines(file)) else None
    return None

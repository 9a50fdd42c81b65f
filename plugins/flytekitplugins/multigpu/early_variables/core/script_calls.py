"""Finds in a function's source the scripts that it gives to `run_script` and `run_module`."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple


class ScriptCall(NamedTuple):
    is_module: bool
    name: str
    """A path or a module's name, as far as the source shows it."""

    def file(self, directories: Sequence[Path]) -> Path | None:
        stem = self.name.replace(".", "/") if self.is_module else self.name
        paths = (f"{stem}/__main__.py", f"{stem}.py" if self.is_module else stem) if stem else ()
        return next(filter(Path.is_file, (directory / path for directory in directories for path in paths)), None)


def last_name(node: ast.AST) -> str:
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def assignments(nodes: Sequence[ast.AST]) -> dict[str, ast.expr]:
    found = {}
    for node in nodes:
        match node:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                found[name] = value
    return found


def calls_in(function: ast.AST, constants: Mapping[str, ast.expr]) -> Iterator[ScriptCall]:
    """`constants` are the module's."""
    nodes = list(ast.walk(function))
    values = {**constants, **assignments(nodes)}
    for node in nodes:
        if isinstance(node, ast.Call) and (called := last_name(node.func)) in ("run_script", "run_module"):
            first = [*node.args, *(keyword.value for keyword in node.keywords)][:1]
            parts = [part.strip("/") if at else part for at, part in enumerate(_texts(first, values))]
            yield ScriptCall(called == "run_module", "/".join(parts))


def _texts(nodes: Sequence[ast.AST], values: Mapping[str, ast.expr]) -> Iterator[str]:
    """In the order of the source, so that `HERE / "scripts" / "train.py"` gives the parts of its path."""
    for node in nodes:
        match node:
            case ast.Constant(str(text)):
                yield text
            case ast.Name(name) if name in values:
                yield from _texts([values[name]], {other: values[other] for other in values if other != name})
            case ast.Starred(ast.List([first, *_]) | ast.Tuple([first, *_])):
                yield from _texts([first], values)
            case ast.IfExp() | ast.BoolOp() | ast.Subscript(ast.Dict()):
                yield "\0"  # One of several, which no file is called.
            case _:
                yield from _texts(list(ast.iter_child_nodes(node)), values)

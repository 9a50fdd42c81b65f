"""Finds in the task's source, without running it, the early variables that importing it would set."""

from __future__ import annotations

import ast
import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from pathlib import Path

from . import script_calls
from .names import LIBRARIES, is_early
from .script_calls import last_name

# Parsing this much takes less time than torch's import, which goes on meanwhile. A rank notices what lies beyond.
_MAX_SOURCE_BYTES = 2_000_000
UNSEEN_SCRIPT = "what the script sets"
_Function = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass
class Findings:
    values: dict[str, str] = field(default_factory=dict)
    """What is certain to be set."""
    computed: set[str] = field(default_factory=set)
    """Names whose value, or whether they are set at all, only running the code can tell."""
    defaulted: set[str] = field(default_factory=set)
    """Names that get the module's own default, which must win over this package's."""
    in_function: set[str] = field(default_factory=set)
    """Names that the task's function sets, before it imports a library itself, or that its scripts may set."""
    of_script: dict[str, str] = field(default_factory=dict)
    """Those of `values` that its script sets."""


def scan(module: str, function: str, roots: Sequence[Path], environ: Mapping[str, str]) -> Findings:
    """Follows imports for as long as they stay under `roots`. `environ` holds the pod's own variables."""
    scanner = _Scanner(roots, environ)
    # Code that cannot be read is the rank's to report.
    with contextlib.suppress(OSError, SyntaxError, ValueError, RecursionError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        scanner.visit_module(module, certain=True)
        calls = list(scanner.scripts_run_by(function, set()))
        for package, definition in scanner.functions.get(function, ()):
            if calls or any(name.partition(".")[0] in LIBRARIES for name in _imports(definition, package)):
                scanner.found.in_function.update(_names_set(definition))
        _scan_scripts(calls, [scanner.folders.get(module, Path()), *roots], scanner.found)
    for name in scanner.found.computed:
        scanner.found.values.pop(name, None)
    return scanner.found


def _scan_scripts(calls: Sequence[script_calls.ScriptCall], directories: Sequence[Path], found: Findings) -> None:
    for call in set(calls):
        file = call.file(directories)
        if file is None:
            if not (call.is_module and _is_installed(call.name)):
                found.in_function.add(UNSEEN_SCRIPT)
            continue
        scanner = _Scanner([*([] if call.is_module else [file.resolve().parent]), *directories], {}, is_script=True)
        package = "" if not call.is_module else call.name if file.stem == "__main__" else call.name.rpartition(".")[0]
        scanner.visit_module(package, certain=True)
        scanner.visit_file(file, package, certain=True)
        # A default yields to the launcher's value, and one script's value must not reach another.
        unsure = {*scanner.found.computed, *scanner.found.defaulted, *(scanner.found.values if calls[1:] else ())}
        found.in_function |= unsure
        found.of_script = {name: value for name, value in scanner.found.values.items() if name not in unsure}
        found.values.update(found.of_script)


def _is_installed(module: str) -> bool:
    return bool(PathFinder.find_spec(module.partition(".")[0]))


class _Scanner:
    def __init__(self, roots: Sequence[Path], environ: Mapping[str, str], *, is_script: bool = False) -> None:
        """A script is `__main__`, and what it sets after importing torch must stay as late as under `torchrun`."""
        self.found = Findings()
        self.folders: dict[str, Path] = {}
        self._importing = 0
        self._constants: dict[str, ast.expr] = {}
        self._is_script = is_script
        self._is_done = False
        self.functions: dict[str, list[tuple[str, _Function]]] = {}
        self._roots = roots
        self._environ = environ
        self._visited: set[str | _Function] = set()
        self._budget = _MAX_SOURCE_BYTES

    def visit_module(self, name: str, *, certain: bool) -> None:
        if not name or name in self._visited or self._budget <= 0 or self._is_done:
            return
        self._visited.add(name)
        parent = name.rpartition(".")[0]
        self.visit_module(parent, certain=certain)
        path = name.replace(".", "/")
        candidates = (root / file for root in self._roots for file in (f"{path}/__init__.py", f"{path}.py"))
        if file := next(filter(Path.is_file, candidates), None):
            self.folders[name] = file.parent
            self._importing += 1
            self.visit_file(file, name if file.stem == "__init__" else parent, certain=certain)
            self._importing -= 1

    def visit_file(self, file: Path, package: str, *, certain: bool) -> None:
        self._budget -= len(source := file.read_bytes())
        statements = ast.parse(source).body
        self._visit(statements, package, certain=certain)
        self._constants.update(script_calls.assignments(statements))

    def scripts_run_by(self, function: str, seen: set[str]) -> Iterator[script_calls.ScriptCall]:
        """Also through the functions that it calls."""
        seen.add(function)
        for _, definition in self.functions.get(function, ()):
            yield from script_calls.calls_in(definition, self._constants)
            for call in (part for part in ast.walk(definition) if isinstance(part, ast.Call)):
                if (callee := last_name(call.func)) not in seen:
                    yield from self.scripts_run_by(callee, seen)

    def _visit(self, nodes: Sequence[ast.AST], package: str, *, certain: bool) -> None:
        for node in nodes:
            if self._is_done:
                return
            if isinstance(node, _Function):
                self.functions.setdefault(node.name, []).append((package, node))
            elif isinstance(node, ast.Import | ast.ImportFrom):
                for name in _imports(node, package):
                    self._is_done |= self._is_script and name.partition(".")[0] == "torch"
                    self.visit_module(name, certain=certain)
            elif isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'":
                is_main = self._is_script and not self._importing
                self._visit(node.body if is_main else node.orelse, package, certain=certain)
            elif isinstance(getattr(node, "body", None), list):
                self._visit(list(ast.iter_child_nodes(node)), package, certain=False)
            elif not (certain and self._note_literals(node)):
                self.found.computed.update(_names_set(node))
                self._visit_callees(node)

    def _visit_callees(self, node: ast.AST) -> None:
        for call in (part for part in ast.walk(node) if isinstance(part, ast.Call)):
            for package, definition in self.functions.get(last_name(call.func), ()):
                if definition not in self._visited:
                    self._visited.add(definition)
                    self._visit(definition.body, package, certain=False)

    def _note_literals(self, statement: ast.AST) -> bool:
        """False unless the statement does nothing but give variables literal values."""
        match statement:
            case ast.Assign(targets, value) if all(map(_is_environ_item, targets)):
                return self._note([(target.slice, value) for target in targets if isinstance(target, ast.Subscript)])
            case ast.Expr(ast.Call(ast.Attribute(owner, "update"), [ast.Dict(keys, values)], [])) if _is_environ(owner):
                return self._note(list(zip(keys, values, strict=True)))
            case ast.Expr(ast.Call(ast.Attribute(owner, "setdefault"), [ast.Constant(str(name)) as key, value])) if (
                _is_environ(owner)
            ):
                if name in self._environ or name in self.found.values or not is_early(name):
                    return True
                self.found.defaulted.add(name)
                return self._note([(key, value)])
        return False

    def _note(self, pairs: Sequence[tuple[ast.expr | None, ast.expr]]) -> bool:
        for pair in pairs:
            match pair:
                case (ast.Constant(str(name)), ast.Constant(str(value))) if "\0" not in value:
                    if is_early(name) and self.found.values.setdefault(name, value) != value:
                        return False
                case _:
                    return False
        return True


def _is_environ(node: ast.AST) -> bool:
    return last_name(node) == "environ"


def _is_environ_item(node: ast.AST) -> bool:
    return isinstance(node, ast.Subscript) and _is_environ(node.value)


def _names_set(tree: ast.AST) -> set[str]:
    keys: list[ast.AST] = []
    for node in ast.walk(tree):
        match node:
            case ast.Subscript(owner, key, ast.Store() | ast.Del()) if _is_environ(owner):
                keys.append(key)
            case ast.Call(ast.Attribute(owner, "update" | "setdefault" | "pop")) if _is_environ(owner):
                keys.append(node)
            case ast.Call(callee) if last_name(callee) in ("putenv", "unsetenv"):
                keys.append(node)
    parts = (part for key in keys for part in ast.walk(key))
    names = (part.arg if isinstance(part, ast.keyword) else getattr(part, "value", None) for part in parts)
    return {name for name in names if isinstance(name, str) and is_early(name)}


def _imports(tree: ast.AST, package: str) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package.rsplit(".", node.level - 1)[0] if node.level else ""
            module = ".".join(filter(None, [base, node.module]))
            yield from (f"{module}.{alias.name}" for alias in node.names)

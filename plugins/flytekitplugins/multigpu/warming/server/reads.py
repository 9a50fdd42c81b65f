"""Which variables and streams an import reads."""

from __future__ import annotations

import contextlib
import mmap
import os
import re
import sys
from collections.abc import Callable, Collection, Iterator
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from types import ModuleType
from typing import Any

from ...early_variables.core.names import is_early
from .effects import replaced

ALL = "*"
ARGUMENTS = "sys.argv"
_FIRST_WORD = re.compile(r"(?<=[^_]_)")


@contextlib.contextmanager
def watching(read: Callable[[str], None]) -> Iterator[None]:
    """`read` gets a variable's name, `ALL` for a look through them all, or a name such as `sys.stdout`."""

    def get(original: Any, environ: Any, name: Any) -> Any:
        caller = sys._getframe(2)
        if not (caller.f_code.co_name == "__iter__" and caller.f_globals["__name__"] == "collections.abc"):
            read(os.fsdecode(name) if isinstance(name, bytes) else str(name))
        return original(environ, name)

    def iterate(original: Any, environ: Any) -> Any:
        read(ALL)
        return original(environ)

    def attribute(name: str) -> property:
        def value(module: ModuleType) -> Any:
            read(f"sys.{name}")
            return vars(module)[name]

        return property(value, lambda module, new: vars(module).update({name: new}))

    kind = type(sys)
    sys.__class__ = type("module", (kind,), {name: attribute(name) for name in ("argv", "stdout", "stderr")})
    try:
        with replaced(type(os.environ), "__getitem__", get), replaced(type(os.environ), "__iter__", iterate):
            yield
    finally:
        sys.__class__ = kind


def is_native(spec: ModuleSpec) -> bool:
    return isinstance(spec.loader, ExtensionFileLoader)


def unseen(spec: ModuleSpec, names: Collection[str], *, has_read_all: bool) -> set[str]:
    """Those of `names` that the module may have read in another way, going by the text in its file."""
    if not (names and spec.origin and (is_native(spec) or has_read_all)):
        return set()
    with (
        contextlib.suppress(OSError, ValueError),
        open(spec.origin, "rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        if is_native(spec):
            return {
                name for name in names if content.find(b"\0%s\0" % os.fsencode(name)) >= 0 or _is_of_blas(name, spec)
            }
        # Code that looks through all variables picks them by how they begin.
        return {name for name in names if content.find(os.fsencode(_FIRST_WORD.split(name)[0])) >= 0}
    return set()


def _is_of_blas(name: str, spec: ModuleSpec) -> bool:
    """These are read by a library that the extension links to."""
    return is_early(name) and spec.name.partition(".")[0] in ("numpy", "scipy", "sklearn", "torch")

"""Finds older files that Python would import in place of the bundle's.

Within one directory it prefers a package to an extension, that to a source file, and any of them to a directory
without `__init__`, whatever PYTHONPATH says.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from importlib import machinery

from .tree import ArchiveMember

_SUFFIXES = (*machinery.EXTENSION_SUFFIXES, *machinery.SOURCE_SUFFIXES, *machinery.BYTECODE_SUFFIXES)


def hiding_paths(destination: str, members: Mapping[str, ArchiveMember], directories: Iterable[str]) -> Iterator[str]:
    """`directories` are those of the bundle that may hold older files. No path leads through a link."""
    for module in sorted(_contested(destination, members, directories)):
        as_package = [f"{module}/__init__{suffix}" for suffix in _SUFFIXES]
        candidates = [*as_package, *(module + suffix for suffix in _SUFFIXES)]
        present = [path for path in candidates if os.path.isfile(os.path.join(destination, path))]
        if bundled := next((path for path in present if path in members), None):
            older = present[: present.index(bundled)]
        elif not {*present} & {*as_package} and _holds_modules(module, members):
            older = present
        else:
            continue
        if {*older} & {*as_package} and os.path.islink(os.path.join(destination, module)):
            older = [path for path in older if path not in as_package] + ([] if module in members else [module])
        yield from older


def _contested(destination: str, members: Mapping[str, ArchiveMember], directories: Iterable[str]) -> set[str]:
    """The modules, as paths without a suffix, that something outside the bundle could stand for."""
    modules = set()
    for directory in directories:
        try:
            names = os.listdir(os.path.join(destination, directory))
        except PermissionError:  # Nor can Python import from it.
            continue
        for name in names:
            if (stem := name.partition(".")[0]) and os.path.join(directory, name) not in members:
                modules.add(directory if stem == "__init__" else os.path.join(directory, stem))
    return {m for m in modules if m in members or any(m + suffix in members for suffix in _SUFFIXES)}


def _holds_modules(directory: str, members: Mapping[str, ArchiveMember]) -> bool:
    return any(path.startswith(f"{directory}/") and path.endswith(_SUFFIXES) for path in members)

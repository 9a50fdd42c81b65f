"""Finds bytecode that could outlive its source.

flytekit dates every file 1980, and Python checks only date and size: an edit that keeps the size would go unseen.
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Container


class Bytecode:
    def __init__(self, destination: str, bundled: Container[str]) -> None:
        self._destination = destination
        self._bundled = bundled
        self._by_directory: dict[str, dict[str, list[str]]] = {}

    def discard(self, source: str, *, unless_newer_than_ns: int | None = None) -> bool:
        """Removes the bytecode of one member. Returns False if some has to stay."""
        directory, _, name = source.rpartition("/")
        if not name.endswith(".py"):
            return True
        if directory not in self._by_directory:
            self._by_directory[directory] = self._list(directory)
        all_gone = True
        for path in self._by_directory[directory].get(name.removesuffix(".py"), ()):
            try:
                if unless_newer_than_ns is not None and os.lstat(path).st_mtime_ns > unless_newer_than_ns:
                    continue
                if os.path.realpath(path) == path and path.startswith(os.path.join(self._destination, "")):
                    os.unlink(path)
                else:
                    all_gone = False  # Outside the destination, so not ours to remove.
            except FileNotFoundError:
                pass
            except OSError:
                all_gone = False
        return all_gone

    def _list(self, directory: str) -> dict[str, list[str]]:
        absolute = os.path.join(self._destination, directory)
        places = [os.path.join(absolute, "__pycache__")]
        if prefix := os.environ.get("PYTHONPYCACHEPREFIX"):
            places.append(os.path.join(prefix, absolute.lstrip("/")))
        found = defaultdict(list)
        for place in places:
            try:
                names = os.listdir(place)
            except OSError:
                continue
            for name in names:
                if name.endswith(".pyc") and os.path.join(directory, "__pycache__", name) not in self._bundled:
                    found[name.partition(".")[0]].append(os.path.join(place, name))
        return found

"""The list of what a bundle holds, and the rules that keep all of it inside the destination."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Literal, NamedTuple

from .errors import BadArchive
from .settings import BUNDLE_MAX_ENTRIES

MAX_NAME_BYTES = 255
MAX_PATH_BYTES = 3840  # Leaves room under the kernel's 4,096 for a temporary name.
_TEXT_BYTES_PER_ENTRY = 256
_LEAST_TEXT_BUDGET = 2**20
_MODULE_SUFFIXES = (".py", ".pyc", ".so")


class ArchiveMember(NamedTuple):
    path: str
    kind: Literal["file", "directory", "symlink"]
    mode: int | None = None  # None for a directory that the archive only implies.
    mtime: float = 0
    offset: int = 0  # Of a file's bytes in the cache entry.
    size: int = 0
    target: str = ""
    link_group: int = 0  # Hard links to one file share a number above zero.


def quoted(name: str) -> str:
    return repr(name if len(name) <= 200 else f"{name[:200]}...")


def relative_path(name: str) -> str:
    """Returns "" for the root. Raises `BadArchive` for a name that leaves the tree or that no file can have."""
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if ".." in parts or (parts and name.startswith("/")):
        raise BadArchive(f"the path {quoted(name)} leads outside the destination")
    path = "/".join(parts)
    encoded = os.fsencode(path)
    if b"\0" in encoded or len(encoded) > MAX_PATH_BYTES or max(map(len, encoded.split(b"/"))) > MAX_NAME_BYTES:
        raise BadArchive(
            f"the path {quoted(name)} holds a NUL, or is past the limit of {MAX_NAME_BYTES} bytes a name "
            f"or {MAX_PATH_BYTES} a path"
        )
    return path


class Tree:
    """Members by path, with parents ahead of their children. As in tar, a later entry replaces an earlier one."""

    def __init__(self, max_entries: int) -> None:
        self.members: dict[str, ArchiveMember] = {}
        self._max_entries = max_entries
        self._max_text = max(max_entries * _TEXT_BYTES_PER_ENTRY, _LEAST_TEXT_BUDGET)
        self._entries = 0
        self._text = 0

    def count(self, text: str = "") -> None:
        """Charges one entry to the limits, which bound time and memory."""
        self._entries += 1
        self._text += len(os.fsencode(text))
        self.expect(self._entries)

    def expect(self, entries: int) -> None:
        """Raises `BadArchive` if that many would be past the limits."""
        if entries > self._max_entries or self._text > self._max_text:
            raise BadArchive(
                f"it has more than {self._max_entries:,} entries, or more than {self._max_text:,} bytes of paths",
                f"Leave files out with .flyteignore, or raise {BUNDLE_MAX_ENTRIES}.",
            )

    def add(self, member: ArchiveMember) -> None:
        self._add_parents(member.path)
        earlier = self.members.get(member.path)
        if earlier and earlier.kind == "directory" and member.kind != "directory":
            raise BadArchive(f"{quoted(member.path)} is both a directory and a {member.kind}")
        self.count(member.path + member.target)
        self.members[member.path] = member

    def add_hard_link(self, path: str, target: str) -> None:
        original = self.members.get(relative_path(target))
        if original is None or original.kind == "directory":
            raise BadArchive(f"the hard link {quoted(path)} points to {quoted(target)}, which is no file in the bundle")
        original = original._replace(link_group=original.link_group or self._entries)
        self.members[original.path] = original
        self.add(original._replace(path=path))

    def _add_parents(self, path: str) -> None:
        missing = []
        parent = path.rpartition("/")[0]
        while parent and parent not in self.members:
            missing.append(parent)
            parent = parent.rpartition("/")[0]
        if parent and (kind := self.members[parent].kind) != "directory":
            raise BadArchive(f"{quoted(path)} would be written through the {kind} {quoted(parent)}")
        for directory in reversed(missing):
            self.count(directory)
            self.members[directory] = ArchiveMember(directory, "directory")


def top_level_names(members: Iterable[ArchiveMember], destination: str) -> tuple[str, ...]:
    """The modules and packages that the bundle offers. Directories that hold only data do not count."""
    names = set()
    for member in members:
        first, nested, _ = member.path.partition("/")
        if member.kind != "directory" and member.path.endswith(_MODULE_SUFFIXES):
            names.add(first if nested else _module_name(first))
        elif member.kind == "symlink" and not nested and os.path.isdir(os.path.join(destination, first)):
            names.add(first)
    return tuple(sorted(name for name in names if name.isidentifier() and name not in ("__pycache__", "__init__")))


def _module_name(file_name: str) -> str:
    return file_name.partition(".")[0] if file_name.endswith(".so") else file_name.rpartition(".")[0]

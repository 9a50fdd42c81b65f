"""Finding the user's own line in a stack."""

from __future__ import annotations

import linecache
import os
import re
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")
_MACHINERY = re.compile(r"[/\\](flyte|flytekit|flytekitplugins|torch|horovod|click)[/\\]")
_OWN_PACKAGE = str(Path(__file__).parent.parent) + os.sep
_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_ESCAPE = re.compile(r"\\(x[89a-f][0-9a-f]|u[0-9a-f]{4}|U00(?:0[0-9a-f]|10)[0-9a-f]{4})")


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        source = linecache.getline(self.file, self.line).strip()
        return f"{self.file}:{self.line}, in {self.function}" + (f": {source}" if source else "")


def is_plugin(file: str) -> bool:
    return file.startswith(_OWN_PACKAGE)


def ownership(file: str) -> int:
    """2 for the user's code; 1 for a package, which is the user's if the code is baked in; 0 for machinery."""
    if file.startswith(("<frozen", "<string>", _OWN_PACKAGE)):
        return 0
    if installed := _INSTALLED.search(file):
        return 0 if _MACHINERY.match(file, installed.end() - 1) else 1
    return 0 if file.startswith(_STANDARD_LIBRARY) else 2


def users_frame(innermost_first: Sequence[Frame]) -> Frame | None:
    best = max(innermost_first, key=lambda frame: ownership(frame.file), default=None)
    return best if best and ownership(best.file) else None


def frames_in_dump(dump: str) -> list[Frame]:
    """From faulthandler's text, innermost first."""
    return [Frame(file, int(line), function) for file, line, function in _DUMPED_FRAME.findall(dump)]


def unescape(dump: str) -> str:
    """faulthandler writes only ASCII."""
    return _ESCAPE.sub(lambda found: chr(int(found[1][1:], 16)), dump)


def is_cut_short(dump: str) -> bool:
    """Whether faulthandler has left out threads, and so the main one."""
    return dump.rstrip().endswith("\n...")

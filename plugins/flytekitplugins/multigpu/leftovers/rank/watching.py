"""In a rank: notes which files it makes, and after a restart what it does with those of earlier rounds."""

from __future__ import annotations

import builtins
import contextlib
import functools
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import wrapt

from ...checkpoints.core.messages import SCRATCH_VARIABLE
from ...protocol.rank_messages import RankAssignment
from ...rank.raised import chain
from ..core import ledger, notes
from ..core.notes import Act
from . import libraries, locks, shared_memory

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_FLAGS = {"w": os.O_CREAT | os.O_TRUNC, "x": os.O_CREAT | os.O_EXCL, "a": os.O_CREAT, "+": os.O_RDWR}
# Beyond this many a process notes no more files. The agent still finds them, in any folder that it may search.
_MOST_PATHS = 5000
_MOST_WORDS = 200
_WORD = re.compile(r"""[^\s'"`<>|&;=,:()\[\]{}]+""")
_APPENDED = re.compile(rf""">>\s*['"]?({_WORD.pattern})""")
# An error this soon after a look at a leftover, with nothing written in between, may come from it.
_SOON = 2.0
_AT_ONCE = 0.1
_ARCHIVE_MODULES = ("zipfile", "tarfile")
# They look for modules, for a free name, or for what to copy or delete. None of them decides what work is left.
_NOT_LISTING = (
    "importlib",
    "importlib_metadata",
    "pkgutil",
    "tempfile",
    "linecache",
    "inspect",
    "flytekit",
    "flytekitplugins",
)
_NOT_TESTING = (*_NOT_LISTING, "shutil")
_NOT_RESUMING_FUNCTIONS = ("_get_next_version", "makedirs", "mkdir", "realpath", "_joinrealpath", "resolve", "touch")
_PLUMBING = ("os", "genericpath", "posixpath", "pathlib", "glob", "fsspec", "lightning_utilities")


def install(assignment: RankAssignment) -> Callable[[BaseException | None, bool], None]:
    """Returns what to call with the rank's error, and whether that would be restarted anyway."""
    which = os.environ.pop(notes.ROUND_VARIABLE, None)
    if which is None:
        return lambda error, restartable: None
    index = notes.await_index(assignment.directory) if which == "later" else notes.Index([], {})
    watch = Watch(notes.NoteWriter(assignment.directory), frozenset(index.leftovers))
    if scratch := os.environ.get(SCRATCH_VARIABLE):
        watch.note(Act.SCRATCH, scratch)
    libraries.hook_file_store(watch.note, assignment.round, index.kinds)
    if index.leftovers:
        for name in ("stat", "lstat", "access"):  # `exists`, `isfile` and `getsize` all end in one of these.
            libraries.observe(os, name, watch.tested)
        libraries.hook_sqlite(watch.touch)
    watch.install()
    if directory := os.environ.pop(ledger.DIRECTORY_VARIABLE, None):
        locks.install(ledger.Ledger(directory))
        shared_memory.install(ledger.Ledger(directory))
    return watch.failed


class Watch:
    def __init__(self, writer: notes.NoteWriter, leftovers: frozenset[str]) -> None:
        self._writer = writer
        self._leftovers = leftovers
        """Files and folders, and the older folders that hold them."""
        self._names = frozenset(map(os.path.basename, leftovers))
        self._written: set[str] = set()
        self._unread: dict[str, str] = {}
        """What this process wrote and has not read, by the last part of its path."""
        self._noted: set[tuple[Act, str]] = set()
        self._last_touch: tuple[Act, str, float] | None = None

    def install(self) -> None:
        handlers: dict[str, Callable[..., None]] = {
            "open": self._opens,
            "os.mkdir": self._makes_folder,
            "os.rename": self._moves,
            "os.link": self._moves,
            "os.symlink": self._moves,
            "sqlite3.connect": self._connects,
            "subprocess.Popen": lambda program, words, cwd, env: self._starts(words, cwd),
            "os.system": self._starts,
        }
        if not self._leftovers:
            return self._observe_calls(handlers)
        handlers["os.listdir"] = handlers["os.scandir"] = self._lists

        def hook(event: str, arguments: tuple[Any, ...]) -> None:
            if event in handlers:
                try:  # noqa: SIM105  `suppress` would double the cost of each open.
                    handlers[event](*arguments)
                except Exception:  # The call itself will complain, if there is cause.
                    pass

        sys.addaudithook(hook)

    def _observe_calls(self, handlers: dict[str, Callable[..., None]]) -> None:
        """Sees a little less than an audit hook, which Python would also call for each `id()` and `sys._getframe()`."""

        def opens(file: Any, mode: str = "r", *_: Any, **__: Any) -> None:
            self._opens(file, mode, sum(_FLAGS.get(letter, 0) for letter in mode))

        def moves(src: Any, dst: Any, *_: Any, **options: Any) -> None:
            self._moves(src, dst, options.get("dst_dir_fd") or options.get("dir_fd") or -1)

        def connects(database: Any, *_: Any, **__: Any) -> None:
            self._connects(database)

        libraries.observe(builtins, "open", opens)
        libraries.observe(os, "open", lambda path, flags, *_, **__: self._opens(path, None, flags))
        libraries.observe(os, "mkdir", lambda path, mode=0, dir_fd=None: self._makes_folder(path, mode, dir_fd or -1))
        for name in ("rename", "replace", "link", "symlink"):
            libraries.observe(os, name, moves)
        libraries.observe(os, "system", self._starts)
        # `subprocess` raises its event from Python.
        libraries.observe(sys, "audit", lambda event, *args: handlers[event](*args) if event in handlers else None)
        wrapt.register_post_import_hook(lambda sqlite: libraries.observe(sqlite, "connect", connects), "sqlite3")

    def note(self, act: Act, path: str, size: int = 0) -> None:
        if (act, path) not in self._noted:
            self._noted.add((act, path))
            with contextlib.suppress(OSError):
                self._writer.write(act, path, size)

    def touch(self, act: Act, path: Any) -> None:
        if leftover := self._leftover(path):
            self._last_touch = act, leftover, time.monotonic()
            self.note(act, leftover)

    def tested(self, path: Any, *_: Any, **__: Any) -> None:
        if isinstance(path, int):
            return
        name = os.fsdecode(path).rstrip("/").rpartition("/")[2]
        if name in self._names and _is_asked_by_the_task(libraries.caller(), _NOT_TESTING) and _exists(path):
            self.touch(Act.TESTS, path)

    def failed(self, error: BaseException | None, restartable: bool) -> None:
        if error is None or not self._leftovers:
            return
        is_exit = isinstance(error, SystemExit)
        act, last, at = self._last_touch or (Act.TESTS, "", 0.0)
        recent = last if time.monotonic() - at < _SOON else ""
        for link in chain(error):
            if isinstance(link, FileExistsError) and (is_exit or not restartable or link is error):
                for path in filter(None, map(self._leftover, (link.filename, link.filename2))):
                    return self.note(Act.REFUSES, path)
        if restartable and not is_exit:
            return
        # Naming a file is no sign by itself: a bug may name the checkpoint that the round resumed from hours ago.
        for path in self._named_by(error):
            if (Act.READS, path) not in self._noted:
                return self.note(Act.REFUSES if os.path.isdir(path) else Act.FAILS_ON, path)
        if recent and not (is_exit and (act == Act.READS or time.monotonic() - at > _AT_ONCE)):
            self.note(Act.FAILS_ON, recent)

    def _named_by(self, error: BaseException) -> Iterator[str]:
        for link in chain(error):
            if isinstance(link, FileNotFoundError):
                continue
            with contextlib.suppress(Exception):
                for word in _WORD.findall(str(link))[:_MOST_WORDS]:
                    if path := self._leftover(word.rstrip(".")):
                        yield path

    def _leftover(self, path: Any) -> str | None:
        try:
            text = os.fsdecode(path)
            name = text.rstrip("/").rpartition("/")[2]
            if not text or (name not in self._names and name not in (".", "..")):
                return None
            whole = _resolve(text)
        except (TypeError, ValueError, OSError):
            return None
        return whole if whole in self._leftovers else None

    def _opens(self, path: Any, mode: str | None, flags: int) -> None:
        if not flags & _WRITING:
            if self._unread or self._leftovers:
                self._reads(path)
        elif not isinstance(path, int) and path != self._writer.path:
            if self._leftover(path):
                if flags & os.O_EXCL:
                    return self.touch(Act.TESTS, path)
                if _module_of(libraries.caller()) in _ARCHIVE_MODULES:
                    self.touch(Act.ADDS, path)
            self._writes(path, Act.REPLACES if flags & os.O_TRUNC else Act.EXTENDS)

    def _reads(self, path: Any) -> None:
        if isinstance(path, int):
            return
        name = os.fsdecode(path).rpartition("/")[2]
        if name in self._unread and self._unread[name] == _resolve(os.fsdecode(path)):
            self.note(Act.READS_BACK, self._unread.pop(name))
        elif name in self._names:
            self.touch(Act.READS, path)

    def _writes(self, path: Any, act: Act) -> None:
        self._last_touch = None
        given = os.path.abspath(os.fsdecode(path))
        if given in self._written and act == Act.EXTENDS:
            return
        if len(self._written) >= _MOST_PATHS and given not in self._written and not self._leftover(given):
            return
        self._written.add(given)
        whole = _resolve(given)
        try:
            self.note(act, whole, _lstat(whole).st_size)
        except FileNotFoundError:
            if _module_of(libraries.caller()) == "tempfile":
                self.note(Act.NAMES_AT_RANDOM, whole)
            self.note(Act.CREATES, whole)
            self._unread[os.path.basename(whole)] = whole

    def _makes_folder(self, path: Any, mode: int, dir_fd: int) -> None:
        if dir_fd < 0 and not _exists(path):
            self._writes(path, Act.REPLACES)

    def _moves(self, source: Any, target: Any, *dir_fds: int) -> None:
        if max(dir_fds) < 0:
            self._writes(target, Act.REPLACES)

    def _connects(self, path: Any) -> None:
        if file := libraries.database_file(path):
            self._writes(file, Act.EXTENDS)

    def _lists(self, path: Any) -> None:
        folder = self._leftover("." if path is None else path)
        if folder and _is_asked_by_the_task(libraries.caller(), _NOT_LISTING):
            self.touch(Act.LISTS, folder)

    def _starts(self, command: Any, cwd: Any = None) -> None:
        """A path in a child's command line that is not there yet is taken to be the child's, if it appears."""
        self.note(Act.STARTS, "")
        parts = command if isinstance(command, list | tuple) else [command]
        line = " ".join(map(os.fsdecode, parts))
        for word in _APPENDED.findall(line):
            self._writes(os.path.join(os.fsdecode(cwd or ""), word), Act.EXTENDS)
        for word in _WORD.findall(line)[:_MOST_WORDS]:
            path = os.path.join(os.fsdecode(cwd or ""), word)
            if not word.startswith("-") and not _exists(path):
                self._writes(path, Act.REPLACES)


_lstat = os.lstat


def _exists(path: Any) -> bool:
    try:
        _lstat(path)
    except OSError:
        return False
    return True


def _resolve(path: str) -> str:
    """With the links in its folders followed, as the agent sees it."""
    folder, name = os.path.split(os.path.abspath(path))
    return os.path.join(_real_folder(folder), name)


@functools.lru_cache(maxsize=1024)
def _real_folder(folder: str) -> str:
    return os.path.realpath(folder)


def _module_of(frame: Any) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def _is_asked_by_the_task(frame: Any, others: tuple[str, ...]) -> bool:
    while frame and frame.f_code.co_name not in _NOT_RESUMING_FUNCTIONS:
        if (module := _module_of(frame)) not in _PLUMBING:
            caller = frame.f_back.f_code.co_name if frame.f_back else ""
            return module not in others and caller != "_get_next_version"
        frame = frame.f_back
    return False

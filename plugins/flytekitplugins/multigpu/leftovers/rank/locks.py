"""In a rank: notes the lock files that it holds. Nothing but their owner's own code would ever remove them."""

from __future__ import annotations

import builtins
import fcntl
import os
import re
import socket
from typing import Any

from ..core.ledger import Ledger, Made, is_named_as_lock
from . import libraries

_LOCKING_CODE = re.compile(r"(?<![a-z])(file|soft|pid)?(lock(s|ing|file)?|baton|mutex)(?![a-z])|(?<![^.])_?acquire$")
_MOST_HELD = 5000


def install(ledger: Ledger) -> None:
    locks = _Locks(ledger)
    libraries.follow(os, "open", locks.opened)
    libraries.follow(builtins, "open", locks.opened_as_file)
    libraries.follow(os, "mkdir", locks.made_folder)
    libraries.follow(os, "mkfifo", lambda _, path, mode=0, dir_fd=None: locks.hold(path, dir_fd))
    for name in ("link", "symlink"):
        libraries.follow(os, name, locks.linked)
    for name in ("unlink", "remove", "rmdir"):
        libraries.observe(os, name, locks.release)
    for name in ("flock", "lockf"):
        libraries.observe(fcntl, name, locks.left_to_the_kernel)
    bind = socket.socket.bind

    def bind_and_note(self: socket.socket, address: Any, /) -> None:
        bind(self, address)
        is_file = (
            self.family == socket.AF_UNIX and isinstance(address, str | bytes) and address[:1] not in ("\0", b"\0")
        )
        # Each DataLoader worker has one of multiprocessing's, under a name that never comes again.
        if is_file and libraries.caller().f_globals.get("__package__") != "multiprocessing":
            locks.hold(address)

    socket.socket.bind = bind_and_note  # type: ignore[method-assign, assignment]


class _Locks:
    """A file that is made exclusively may as well mark work as done. It is a lock if its name or its maker says so."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._held: dict[str, int] = {}
        """With the descriptor that it was made with."""

    def opened(self, fd: int, path: Any, flags: int, mode: int = 0, dir_fd: int | None = None) -> None:
        if flags & os.O_EXCL and flags & os.O_CREAT and _is_lock(path):
            self.hold(path, dir_fd, fd)

    def opened_as_file(self, opened: Any, file: Any, mode: str = "r", *_: Any, **__: Any) -> None:
        if "x" in mode and _is_lock(file):
            self.hold(file, fd=opened.fileno())

    def made_folder(self, _: None, path: Any, mode: int = 0, dir_fd: int | None = None) -> None:
        if is_named_as_lock(os.fsdecode(path).rstrip("/")):  # Locking code also makes the folders for its locks.
            self.hold(path, dir_fd)

    def linked(self, _: None, src: Any, dst: Any, *__: Any, **options: Any) -> None:
        if _is_lock(dst):
            self.hold(dst, options.get("dst_dir_fd", options.get("dir_fd")))

    def hold(self, path: Any, dir_fd: int | None = None, fd: int = -1) -> None:
        try:
            made = Made.file("lock", _whole(path, dir_fd))
        except OSError:
            return
        if len(self._held) < _MOST_HELD:
            self._held[made.name] = fd
            self._ledger.add(made)

    def release(self, path: Any, dir_fd: int | None = None) -> None:
        if self._held and self._held.pop(whole := _whole(path, dir_fd), None) is not None:
            self._ledger.drop(whole)

    def left_to_the_kernel(self, file: Any, *_: Any) -> None:
        """Such a lock ends with its holder, and others may be waiting on its file."""
        fd = file if isinstance(file, int) else file.fileno()
        for path in [path for path, made_with in self._held.items() if made_with == fd]:
            if os.path.samestat(os.fstat(fd), os.lstat(path)):
                self.release(path)


def _whole(path: Any, dir_fd: int | None) -> str:
    folder = "" if dir_fd is None else os.readlink(f"/proc/self/fd/{dir_fd}")
    return os.path.abspath(os.path.join(folder, os.fsdecode(path)))


def _is_lock(path: Any) -> bool:
    if is_named_as_lock(os.fsdecode(path)):
        return True
    frame = libraries.caller()
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith("pathlib"):
        frame = frame.f_back
    owner = type(frame.f_locals["self"]).__name__ if frame.f_code.co_varnames[:1] == ("self",) else ""
    code = f"{frame.f_globals.get('__name__')}.{owner}.{frame.f_code.co_name}"
    return bool(_LOCKING_CODE.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", code).lower()))

"""In a rank: writes down what it imports, and under which changes, in a file that outlasts a kill."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from importlib.machinery import ModuleSpec

from ...protocol import wire
from ..core import digests
from ..core.holdings import differences
from ..core.loading import Observer
from ..core.messages import FAILED, RECORD_FILE, USERS_OWN, Imported

_open = os.open  # Before other features watch it.


class Recorder(Observer):
    def __init__(self) -> None:
        super().__init__()
        self._at_start = dict(os.environ)
        self._streams = sys.stdout, sys.stderr
        self._from_imports: dict[str, str | None] = {}
        self._imports: dict[int, _Import] = {}
        """Those that go on, by thread."""
        self._unwritten = b""
        self._file, self._pid = "", 0

    def write_to(self, directory: str) -> None:
        """Until then it keeps what it has, as for the task's module that a pod's ranks share."""
        self._file, self._pid = os.path.join(directory, RECORD_FILE), os.getpid()
        self._write(b"")

    def set_by_import(self, values: dict[str, str | None]) -> None:
        self._from_imports.update(values)

    def began(self, spec: ModuleSpec) -> None:
        if ongoing := self._imports.get(threading.get_ident()):
            ongoing.digests[spec.name] = FAILED
        elif digests.is_users(spec):
            self._write(wire.encode(Imported({spec.name: USERS_OWN})))
        else:
            now = dict(os.environ)
            self._imports[threading.get_ident()] = _Import(spec, now, self._changed_by_the_code(now))
            self._write(b" ")

    def ended(self, spec: ModuleSpec) -> None:
        if (ongoing := self._imports.get(threading.get_ident())) is None:
            return
        with contextlib.suppress(Exception):  # The import must not fail over this, and the module is then left out.
            ongoing.digests[spec.name] = digests.digest(spec)
        if spec is ongoing.spec:
            del self._imports[threading.get_ident()]
            now = dict(os.environ)
            self.set_by_import({name: now.get(name) for name in differences(now, ongoing.environment)})
            with contextlib.suppress(wire.BadMessage):
                self._write(wire.encode(Imported(ongoing.digests, ongoing.changed, tuple(sorted(self._from_imports)))))

    def _changed_by_the_code(self, now: dict[str, str]) -> tuple[str, ...]:
        changed = differences(now, self._at_start) - self._from_imports.keys()
        changed.update(name for name, value in self._from_imports.copy().items() if now.get(name) != value)
        streams = zip(("sys.stdout", "sys.stderr"), (sys.stdout, sys.stderr), self._streams, strict=True)
        changed = {name for name in changed if not name.startswith("_FLYTE_MULTIGPU_")}
        return (*sorted(changed), *(name for name, stream, first in streams if stream is not first))

    def _write(self, data: bytes) -> None:
        if not self._file:
            self._unwritten += data
        elif os.getpid() == self._pid:
            data, self._unwritten = self._unwritten + data, b""
            with contextlib.suppress(OSError):
                fd = _open(self._file, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
                try:
                    os.write(fd, data)
                finally:
                    os.close(fd)


class _Import:
    def __init__(self, spec: ModuleSpec, environment: dict[str, str], changed: tuple[str, ...]) -> None:
        self.spec, self.environment, self.changed = spec, environment, changed
        self.digests = {spec.name: FAILED}

"""One run of a command, with all its descendants."""

import ast
import contextlib
import dataclasses
import marshal
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

SHIM = Path(__file__).with_name("shim.py")
START_ERROR = 128

Mount = tuple[str, str, str]  # kind, source or options, target


@dataclasses.dataclass(frozen=True)
class Sandbox:
    """The namespaces of a container."""

    hostname: str
    network: int  # a file descriptor
    root: str
    mounts: list[Mount]
    uid: int | None


class Container:
    """Starts at once, and dies with this process at the latest."""

    def __init__(
        self, argv: Sequence[str], env: Mapping[str, str], directory: Path, log: Path, sandbox: Sandbox | None = None
    ) -> None:
        self.env = dict(env)
        self.shared_memory_left: list[str] = []  # known once it has ended, and only in a sandbox
        with log.open("ab") as output:
            self._shim = subprocess.Popen(
                [sys.executable, "-I", "-S", str(SHIM)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                env={},
                pass_fds=[sandbox.network] if sandbox else [],
                start_new_session=True,
            )
        assert self._shim.stdin and self._shim.stdout
        self._control, self._reports = self._shim.stdin, self._shim.stdout
        self._family = psutil.Process(self._shim.pid)
        request = {"argv": list(argv), "env": self.env, "directory": str(directory)}
        self._send(marshal.dumps({**request, "sandbox": vars(sandbox) if sandbox else None}))
        self.pid = int(self._reports.readline() or 0)

    def signal(self, number: signal.Signals) -> None:
        """Signal the main process only."""
        self._send(bytes([number]))

    def wait(self) -> tuple[int, list[str]]:
        """Wait until every process is gone. Return the exit code and the command lines that had to be killed."""
        result = self._reports.readline()
        self._shim.wait()
        self._reports.close()
        with contextlib.suppress(BrokenPipeError):
            self._control.close()
        code, orphans, self.shared_memory_left = ast.literal_eval(result.decode()) if result else (START_ERROR, [], [])
        return code, orphans

    def processes(self) -> list[psutil.Process]:
        alive = []
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in self._family.children(recursive=True) if self._shim.returncode is None else []:
                with contextlib.suppress(psutil.NoSuchProcess):
                    if process.status() != psutil.STATUS_ZOMBIE:
                        alive.append(process)
        return alive

    def _send(self, data: bytes) -> None:
        with contextlib.suppress(BrokenPipeError, ValueError):  # it has ended already
            self._control.write(data)
            self._control.flush()

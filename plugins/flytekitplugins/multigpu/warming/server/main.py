"""The warm server's life. It begins as a fork of the fork server, or of an earlier warm server."""

from __future__ import annotations

import contextlib
import gc
import importlib.util
import os
import signal
import sys
import time
from importlib import metadata

from ...system import child, cuda_state, fork_server
from ..core import digests
from ..core.holdings import HOLDINGS, differences, set_variables
from ..core.messages import PAUSE_FILE, PROGRESS_FILE, Warm, Warmed
from .trial import Trial

_SLICE = 0.05
# A slice that took this much longer than its CPU time has had to share a core.
_CONTENDED = 1.25


def main(channel: child.Channel) -> None:
    request = channel.receive(Warm)
    gc.disable()
    if not HOLDINGS.loads:
        HOLDINGS.environment = dict(os.environ)
    for load in HOLDINGS.loads.values():
        set_variables(load.writes)
    with contextlib.closing(_Pace(request)) as pace:
        trial = Trial(request.plan, _own_packages(request.task_package), pace)
        left_out = trial.run(request.expected)
    unsafe = "an import initialised CUDA" if not left_out and cuda_state.torch_refuses_forks() else ""
    if left_out or unsafe:
        trial.remove_temporary_files()
        channel.send(Warmed((), unsafe, left_out=left_out))
        os.killpg(0, signal.SIGKILL)  # With what its imports have started. It leads a session of its own.
    # A rank gets a library's variables when its code imports the library.
    set_variables({name: HOLDINGS.environment.get(name) for name in differences(os.environ, HOLDINGS.environment)})
    HOLDINGS.add({name: load for name, load in trial.loads.items() if name in sys.modules})
    del trial
    gc.freeze()
    gc.enable()
    channel.send(Warmed((), pid=(pid := os.getpid()), modules=tuple(HOLDINGS.loads)))
    try:
        fork_server.serve(channel, reseed=True)
    finally:
        if os.getpid() == pid:  # The libraries' exit handlers are for the ranks.
            os._exit(0)


def _own_packages(task_package: str) -> set[str]:
    """If pip has installed the task, all that came with it is the user's code too."""
    spec = importlib.util.find_spec(task_package) if task_package and task_package not in sys.modules else None
    if spec is None or digests.is_users(spec):
        return {task_package}
    packages = metadata.packages_distributions()
    projects = set(packages.get(task_package, ()))
    return {task_package, *(name for name in packages if projects.intersection(packages[name]))}


class _Pace:
    """Leaves the CPUs to the ranks. A lower priority would pass to every fork, which could not raise it again."""

    def __init__(self, request: Warm) -> None:
        self._is_urgent = request.is_urgent
        self._pause = os.path.join(request.directory, PAUSE_FILE)
        self._progress = os.open(os.path.join(request.directory, PROGRESS_FILE), os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        self._began = time.monotonic(), time.process_time()

    def close(self) -> None:
        os.close(self._progress)

    def __call__(self, module: str) -> None:
        with contextlib.suppress(OSError):
            os.pwrite(self._progress, f"{module}\n".encode(), 0)
        elapsed, used = time.monotonic() - self._began[0], time.process_time() - self._began[1]
        if self._is_urgent or used < _SLICE:
            return
        if elapsed > _CONTENDED * used:
            time.sleep(used)
        while os.path.exists(self._pause):
            time.sleep(_SLICE)
        self._began = time.monotonic(), time.process_time()

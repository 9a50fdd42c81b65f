"""Proves an installation with a real all-reduce."""

from __future__ import annotations

import functools
import os
import sys
import tempfile
from pathlib import Path

from .errors import HorovodBuildError
from .steps import BuildLog

_TIMEOUT = 300
# horovodrun puts its whole environment on the ranks' command lines, where anyone can read it.
_KEPT_VARIABLES = ("PATH", "HOME", "LANG", "LD_LIBRARY_PATH", "LD_PRELOAD", "PYTHONPATH", "PYTHONUSERBASE", "TMPDIR")
# The console script's own entry point: where the script lands depends on the installer.
_HOROVODRUN = "from horovod.runner.launch import run_commandline; run_commandline()"
_RANK = """\
import horovod.torch as hvd
import torch

hvd.init()
total = hvd.allreduce(torch.tensor([hvd.rank() + 1.0]), op=hvd.Sum).item()
print(f"rank {hvd.rank()} of {hvd.size()}: 1 + 2 = {total}")
if total != 3:
    raise SystemExit("wrong sum")
"""


def prove_all_reduce(log: BuildLog) -> None:
    """Raises `HorovodBuildError` unless two ranks, started by horovodrun on loopback, get the right sum."""
    options = ["--gloo", "-np", "2", "-H", "127.0.0.1:2", "--network-interface", "lo", "--start-timeout", "120"]
    environ = {name: os.environ[name] for name in _KEPT_VARIABLES if name in os.environ}
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "all_reduce.py").write_text(_RANK)
        run = functools.partial(log.run, cwd=Path(scratch), environ=environ, timeout=_TIMEOUT)
        try:
            run(
                [sys.executable, "-c", _HOROVODRUN, *options, sys.executable, "all_reduce.py"],
                failure="Horovod is installed, but an all-reduce between two ranks on loopback failed. "
                "Run this command again with --rebuild.",
            )
        except HorovodBuildError:
            # horovodrun reports an extension that does not load as "Gloo support has not been built".
            run(
                [sys.executable, "-c", "import horovod.torch.mpi_lib_v2"],
                failure="Horovod is installed, but its torch extension does not load. If a GLIBCXX or CXXABI version "
                "is missing, the compiler is newer than the libstdc++ that Python loads: set CC and CXX to the "
                "system's compilers. Then run this command again with --rebuild.",
            )
            raise

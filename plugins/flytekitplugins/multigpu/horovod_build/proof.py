"""Proves an installation with a real all-reduce."""

from __future__ import annotations

import os
import sys
import tempfile
from pathlib import Path

from .steps import Log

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


def prove_all_reduce(log: Log) -> None:
    """Raises `HorovodBuildError` unless two ranks, started by horovodrun on loopback, get the right sum."""
    options = ["--gloo", "-np", "2", "-H", "127.0.0.1:2", "--network-interface", "lo", "--start-timeout", "120"]
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "all_reduce.py").write_text(_RANK)
        log.run(
            [sys.executable, "-c", _HOROVODRUN, *options, sys.executable, "all_reduce.py"],
            cwd=Path(scratch),
            environ={name: os.environ[name] for name in _KEPT_VARIABLES if name in os.environ},
            timeout=_TIMEOUT,
            failure="Horovod is installed, but an all-reduce between two ranks on loopback failed. "
            "Run this command again with --rebuild.",
        )

"""The temporary folders that flytekit makes for a task. It never removes them, since it expects the pod to end."""

from __future__ import annotations

import sys
from pathlib import Path

from flytekit import FlyteContext
from flytekit.configuration import Config
from flytekit.core import data_persistence

from ...protocol.workload import workload


def of_execution(context: FlyteContext) -> list[Path]:
    """The one for downloads, and the working directory."""
    sandbox = Path(context.file_access.local_sandbox_dir)
    made = sandbox.parent if sandbox.parent.name.startswith("flyte") else sandbox
    return [made, Path(context.user_space_params.working_directory)]


def of_import() -> list[Path]:
    """None in a forked rank, which shares those of the process that imported flytekit."""
    if workload().rank_entry not in sys.orig_argv:
        return []
    return [Path(data_persistence.flyte_tmp_dir), Path(Config.local_sandbox_path)]

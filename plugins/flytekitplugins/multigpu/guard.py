"""`FLYTE_MULTIGPU_GUARD=1`. flytekit imports this module in every process, so it must cost nothing when that is unset.

In a `pyflyte-execute` that has only just imported flytekit, it replaces the process with an agent, which then runs the
same command as a guarded task.
"""

import os
import sys

# With any of these, another launcher has made this process part of a job.
_SIGNS_OF_A_LAUNCHER = (
    *("PET_RDZV_ENDPOINT", "PET_MASTER_ADDR", "WORLD_SIZE", "HOROVOD_RANK", "TF_CONFIG"),
    *("OMPI_COMM_WORLD_RANK", "PMI_RANK", "RAY_ADDRESS", "SPARK_APPLICATION_ID", "DASK_SCHEDULER_ADDRESS"),
)
# Its items share one output prefix, where an agent would store one verdict for all of them.
_LEGACY_MAP_TASK = "flytekit.core.legacy_map_task.MapTaskResolver"


def _take_over() -> None:
    import contextlib

    from . import supervisor
    from .settings.job import AGENT_COMMAND, EXECUTE_COMMANDS, RUN_CLI, JobRequest
    from .settings.timeouts import Timeouts
    from .settings.values import parse_switch, variable

    with contextlib.suppress(ValueError):  # The agent reports a bad value as the task's error.
        if not (switch := variable(os.environ, "FLYTE_MULTIGPU_GUARD")) or not parse_switch(switch):
            return
    command = getattr(sys, "argv", None) or [""]
    if os.path.basename(command[0]) not in EXECUTE_COMMANDS or {"--test", "--help"}.intersection(command):
        return
    # multiprocessing gives a child its parent's `sys.argv`. The process's real command line tells them apart.
    is_own_command = sys.orig_argv[-len(command) :][1:] == command[1:]
    if supervisor.is_present() or not is_own_command or "--output-prefix" not in command:
        return
    obstacle = next((f"{name} shows another launcher" for name in _SIGNS_OF_A_LAUNCHER if name in os.environ), None)
    if obstacle := "it is a legacy map task" if _LEGACY_MAP_TASK in command else obstacle:
        print(f"[multigpu] FLYTE_MULTIGPU_GUARD leaves this task alone: {obstacle}.", file=sys.stderr)
        return
    # Code that never heard of the plugin may rightly sleep for hours, as a sensor does.
    idle = None if variable(os.environ, "FLYTE_MULTIGPU_TIMEOUT_IDLE") else "off"
    flags = JobRequest("single", max_restarts=0, timeouts=Timeouts(idle=idle)).agent_command()[len(AGENT_COMMAND) :]
    sys.stdout.flush()
    os.execv(sys.executable, [sys.executable, "-c", RUN_CLI, "pod", "--guard", *flags, *command])


if os.environ.get("FLYTE_MULTIGPU_GUARD"):
    _take_over()

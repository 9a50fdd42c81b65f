"""Which SDK's Workload this process serves."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..protocol.workload import Workload
from ..settings.job import FLYTE2_COMMAND

if TYPE_CHECKING:
    from ..agent.invocation import Invocation

# An agent tells its descendants. Holds the name of the adapter's package.
VARIABLE = "_FLYTE_MULTIGPU_WORKLOAD"


def choose(command: Sequence[str]) -> Invocation:
    """For an agent and all that it starts, from the command after its flags. Raises ValueError."""
    before_options = command[: command.index("--inputs")] if "--inputs" in command else ()
    name = "flyte2" if FLYTE2_COMMAND in map(os.path.basename, before_options[-1:]) else "flyte1"
    invocation: Invocation = importlib.import_module(f"{__package__}.{name}.invocation").parse(command)
    os.environ[VARIABLE] = name
    return invocation


def current() -> Workload:
    name = os.environ.get(VARIABLE) or ("flyte2" if _is_plain_flyte2_task() else "flyte1")
    found: Workload = importlib.import_module(f"{__package__}.{name}.workload").WORKLOAD
    return found


def _is_plain_flyte2_task() -> bool:
    flyte = sys.modules.get("flyte")
    if flyte is None or not hasattr(flyte, "TaskEnvironment"):  # Projects on Flyte 1 have packages of that name.
        return False
    return "flytekit" not in sys.modules or "_U_RUN_BASE" in os.environ or bool(flyte.ctx())

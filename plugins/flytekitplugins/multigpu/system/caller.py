"""What the caller of a local run lends to an agent, as descriptors whose numbers are in variables."""

from __future__ import annotations

import os

# The agent's own standard input only tells it that the caller lives.
STDIN_VARIABLE = "_FLYTE_MULTIGPU_CALLERS_STDIN"
# A socket to a fork server that is a copy of the caller, and a child of the agent.
COPY_VARIABLE = "_FLYTE_MULTIGPU_CALLERS_COPY"


def descriptor(variable: str) -> int | None:
    return int(os.environ[variable]) if variable in os.environ else None


def keep_from_children() -> None:
    for variable in (STDIN_VARIABLE, COPY_VARIABLE):
        if (fd := descriptor(variable)) is not None:
            os.set_inheritable(fd, False)

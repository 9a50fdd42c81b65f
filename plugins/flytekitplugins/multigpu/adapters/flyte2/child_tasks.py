"""Tasks that a supervised task calls. On Flyte 2 each call is an action of its own, which a controller awaits."""

from __future__ import annotations

from typing import Any, NoReturn

from flyte.errors import NonRecoverableError

from ...sections import slow_section

WAITS = ("submit", "submit_task_ref", "wait_for_condition")


class Refusal:
    """Stands in for the controller in a job of several ranks."""

    def __getattr__(self, name: str) -> NoReturn:
        raise NonRecoverableError(
            "A rank cannot call a task, or a function with @flyte.trace: every rank would start it, and again after "
            "each restart. Call `task.forward(...)` to run its function in this rank, or call both from a parent task"
        )


def declare_waits(controller: Any) -> None:
    """A task that waits for its children is not idle."""
    for name in WAITS:
        if method := getattr(controller, name, None):
            setattr(controller, name, slow_section("a child task")(method))

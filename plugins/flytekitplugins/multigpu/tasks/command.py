"""The container's command, in one order whichever way flytekit assembles it."""

from __future__ import annotations

from collections.abc import Sequence

from flytekit.models.task import Container

_FAST_EXECUTE = "pyflyte-fast-execute"


def arrange(arguments: Sequence[str], agent: Sequence[str], launcher: Sequence[str]) -> list[str]:
    """Gives `agent`, the fast-execute step if there is one, `launcher`, and the task's command: each exactly once.

    flytekit puts its fast-execute step in front of a container's arguments, or inside them, or both.
    """
    rest = list(arguments)
    fast_execute: list[str] = []
    while True:
        if rest[:1] == [_FAST_EXECUTE] and "--" in rest:
            end = rest.index("--") + 1
            fast_execute, rest = fast_execute or rest[:end], rest[end:]
        elif own := next((part for part in (agent, launcher) if part and rest[: len(part)] == list(part)), None):
            rest = rest[len(own) :]
        else:
            return [*agent, *fast_execute, *launcher, *rest]


class SupervisedContainer(Container):
    """Arranges its arguments whenever they are read, because flytekit adds to them after the task has had its say.

    Setting `command` would keep the order too, but would replace the image's ENTRYPOINT.
    """

    def __init__(self, plain: Container, agent: list[str], launcher: list[str], *, as_command: bool) -> None:
        self.__dict__.update(vars(plain))
        self._agent = agent
        self._launcher = launcher
        self._as_command = as_command

    @property
    def command(self) -> list[str]:
        return self._agent if self._as_command else list(super().command)

    @property
    def args(self) -> list[str]:
        return arrange(super().args, self._agent, self._launcher)[len(self._agent) if self._as_command else 0 :]

"""The command after the agent's flags: `[pyflyte-fast-execute … --] [horovodrun …] pyflyte-execute …`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass

from ...bundle import FastExecute
from ...settings.job import EXECUTE_COMMANDS


@dataclass(frozen=True)
class Invocation:
    fast_execute: FastExecute | None
    launcher_command: tuple[str, ...]
    task_command: tuple[str, ...]

    @classmethod
    def parse(cls, command: Sequence[str]) -> Invocation:
        """Raises ValueError."""
        fast_execute, rest = FastExecute.split(list(command))
        start = next((at for at, word in enumerate(rest) if os.path.basename(word) in EXECUTE_COMMANDS), None)
        if start is None:
            raise ValueError(f"the command after `--` must run {' or '.join(EXECUTE_COMMANDS)}")
        task_command = fast_execute.command(rest[start:]) if fast_execute else rest[start:]
        invocation = cls(fast_execute, tuple(rest[:start]), tuple(task_command))
        if invocation.option("--output-prefix") is None:
            raise ValueError("the task's command has no --output-prefix")
        return invocation

    @property
    def output_prefix(self) -> str:
        return self.option("--output-prefix") or ""

    def resolver_argument(self, name: str) -> str | None:
        """The word after `name`, such as "task-module". None where the task's resolver has no such argument."""
        words = self.task_command
        return words[words.index(name) + 1] if name in words[:-1] else None

    def option(self, name: str) -> str | None:
        """The value of one of pyflyte-execute's options. None where Flyte left it empty or unrendered."""
        words = [part for word in self.task_command for part in (word.split("=", 1) if word[:2] == "--" else [word])]
        value = words[words.index(name) + 1] if name in words[:-1] else ""
        return None if value in ("", '""') or value.startswith("{{") else value

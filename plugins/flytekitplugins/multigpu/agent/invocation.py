"""What the command after the agent's flags asks for. The Workload's adapter parses it."""

from __future__ import annotations

from dataclasses import dataclass

from ..bundle import FastExecute
from ..protocol.workload import CheckpointPrefixes


@dataclass(frozen=True)
class Invocation:
    task_command: tuple[str, ...]
    output_prefix: str
    launcher_command: tuple[str, ...] = ()
    fast_execute: FastExecute | None = None
    raw_output_prefix: str | None = None
    checkpoints: CheckpointPrefixes | None = None
    task_module: str | None = None
    """None unless the task is found by importing a module."""
    task_function: str | None = None
    runtime_packages: tuple[str, ...] = ()
    retries_in_attempt: bool = False
    """Whether a system retry has the same prefixes, and no limit of the engine's."""
    fails_on_error: bool = False
    """Whether a failed task's only pod is to exit with 1."""
    agent_only_variables: tuple[str, ...] = ()
    """The agent acts on these, once, in place of each rank."""

"""The `flyte-multigpu` command."""

from __future__ import annotations

import importlib

import click

# Each is imported only when it runs: a pod's agent must start at once.
_COMMANDS = {
    "cache": "cache",
    "checkpoints": "checkpoints",
    "doctor": "doctor",
    "drill": "drill",
    "explain": "explain",
    "fast-execute": "fast_execute",
    "install-horovod": "install_horovod",
    "pod": "pod",
    "report": "report",
    "stacks": "stacks",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"{__name__}.{_COMMANDS[cmd_name]}").command
        return command


@click.group(cls=_LazyGroup)
@click.version_option(package_name="flytekitplugins-multigpu")
def main() -> None:
    """Run, inspect and set up multi-GPU Flyte tasks."""

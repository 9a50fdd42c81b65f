"""For the commands that take an execution's name in place of an address."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import click

from ..adapters.flyte1 import executions
from ..adapters.flyte1.executions import AttemptFiles
from ..settings.values import unquoted
from ..storage.errors import StoreError

F = TypeVar("F", bound=Callable[..., Any])

_CONSOLE = re.compile(r"https?://\S+/projects/([^/]+)/domains/([^/]+)/executions/([^/?#]+)\S*")


def _use_config(context: click.Context, parameter: click.Parameter, path: str | None) -> None:
    if path:  # As pyflyte does it. flytekit reads the store's settings when it is imported.
        os.environ["FLYTECTL_CONFIG"] = path


_OPTIONS = (
    click.option("--project", "-p", default="flytesnacks", envvar="FLYTE_DEFAULT_PROJECT", show_default=True),
    click.option("--domain", "-d", default="development", envvar="FLYTE_DEFAULT_DOMAIN", show_default=True),
    click.option("--node", help="Which node of the execution, such as n1."),
    click.option(
        "--config",
        "-c",
        type=click.Path(exists=True, dir_okay=False),
        callback=_use_config,
        expose_value=False,
        help="Flyte's config file, if it is not where pyflyte finds it.",
    ),
)


def options(command: F) -> F:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


@dataclass(frozen=True)
class Execution:
    name: str
    project: str
    domain: str
    node: str | None

    @classmethod
    def named(cls, text: str, project: str, domain: str, node: str | None) -> Execution | None:
        """None if `text` is an address or a local path. An execution's page in the console names it too."""
        text = unquoted(text)
        if page := _CONSOLE.fullmatch(text):
            return cls(page[3], page[1], page[2], node)
        if re.fullmatch(r"[a-z][a-z0-9-]*", text) and not os.path.exists(text):
            return cls(text, project, domain, node)
        if node:
            raise click.UsageError(f"--node goes with an execution's name, and {text} is an address.")
        return None

    def nodes_with(self, what: str, is_wanted: Callable[[AttemptFiles], bool]) -> dict[str, list[AttemptFiles]]:
        """Each node's files, oldest first. It is never empty."""
        try:
            found = executions.files_of(self.name, self.project, self.domain)
        except executions.NoExecution as error:
            raise click.ClickException(f"{error}.") from error
        except StoreError as error:
            raise click.ClickException(
                f"Cannot list the files of execution {self.name}: {error}. You need access to Flyte's bucket."
            ) from error
        nodes: dict[str, list[AttemptFiles]] = {}
        for file in filter(is_wanted, found):
            nodes.setdefault(file.node, []).append(file)
        if not nodes:
            raise click.ClickException(f"No task of execution {self.name} has stored {what}.")
        if self.node and self.node not in nodes:
            raise click.ClickException(f"Node {self.node} has not stored {what}. These have: {', '.join(nodes)}.")
        return {self.node: nodes[self.node]} if self.node else nodes

    def choose(self, what: str, nodes: list[str]) -> str:
        if len(nodes) > 1:
            raise click.ClickException(
                f"Several nodes of execution {self.name} have {what}. Choose one with --node: {', '.join(nodes)}."
            )
        return nodes[0]

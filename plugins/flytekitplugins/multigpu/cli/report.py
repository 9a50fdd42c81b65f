"""`flyte-multigpu report`."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any, BinaryIO

import click

from ..report.core import deck, lines, model, terminal
from ..report.core.schema import schema
from ..storage import blobs
from . import executions
from .executions import Execution

_FORMATS: dict[str, Callable[[model.Report], bytes]] = {
    "text": lambda report: f"{terminal.text(report)}\n".encode(),
    "html": deck.page,
    "json": lambda report: json.dumps(report, default=vars, indent=2).encode() + b"\n",
    "jsonl": lambda report: "".join(lines.line(report, event) for event in report.events).encode(),
}


def _print_schema(context: click.Context, parameter: click.Parameter, wanted: bool) -> None:
    if wanted:
        click.echo(json.dumps(schema(), indent=1))
        context.exit()


@click.command("report")
@click.argument("place", metavar="PATH_OR_URI")
@click.option("--format", "kind", type=click.Choice(list(_FORMATS)), default="text", help="jsonl gives the events.")
@click.option("--output", "-o", type=click.File("wb"), default="-", help="A file to write to.")
@click.option(
    "--schema", is_flag=True, is_eager=True, expose_value=False, callback=_print_schema, help="Print the JSON Schema."
)
@click.option(
    "--attempt", type=click.IntRange(min=0), help="Which attempt of the execution, from 0.  [default: the last]"
)
@executions.options
def command(place: str, kind: str, output: BinaryIO, attempt: int | None, **where: Any) -> None:
    """Show what happened in an attempt.

    PATH_OR_URI is a report, the attempt's output prefix, its deck.html, outputs.pb or error.pb, or an execution's name.
    A blob store is read with the credentials that flytekit uses.
    """
    if execution := Execution.named(place, **where):
        place = _output_prefix(execution, attempt)
    elif attempt is not None:
        raise click.UsageError(f"--attempt goes with an execution's name, and {place} is an address.")
    output.write(_FORMATS[kind](_find(place)))


def _output_prefix(execution: Execution, attempt: int | None) -> str:
    nodes = execution.nodes_with("a report", lambda file: file.name in (model.FILE_NAME, model.RUNNING_FILE_NAME))
    prefixes = {file.numbers[-1]: file.output_prefix for file in nodes[execution.choose("a report", [*nodes])]}
    if attempt is not None and attempt not in prefixes:
        raise click.ClickException(f"Attempt {attempt} has no report. These have: {', '.join(map(str, prefixes))}.")
    return prefixes[max(prefixes) if attempt is None else attempt]


def _find(place: str) -> model.Report:
    folder, _, name = place.rpartition("/")
    path = blobs.local_path(place)
    prefix = (folder or ".") if name in ("deck.html", "report.html", "outputs.pb", "error.pb") else place
    is_file = prefix == place and (name.endswith(".json") or bool(path and path.is_file()))
    for uri in [place] if is_file else [blobs.join(prefix, n) for n in (model.FILE_NAME, model.RUNNING_FILE_NAME)]:
        try:
            if (data := blobs.read(uri)) is not None:
                return model.load(data)
        except Exception as error:
            raise click.ClickException(f"Cannot read {uri}: {error}.") from error
    raise click.ClickException(
        f"There is no report at {place}. Give the address that the lead pod logs after 'The report:', or the "
        "execution's name."
    )

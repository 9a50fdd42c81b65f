"""`flyte-multigpu checkpoints`."""

from __future__ import annotations

import contextlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from ..checkpoints.core import catalogue, resuming
from ..checkpoints.core.attempts import POINTER, Attempt
from ..checkpoints.core.catalogue import Entry
from ..checkpoints.core.format import FOLDERS, Damaged, Unusable, root_of
from ..settings.platform import RESUME_FROM
from ..storage import blobs
from ..storage.errors import StoreError
from ..system.wording import aligned
from . import executions
from .executions import Execution


@click.group("checkpoints")
def command() -> None:
    """See and download what a job has stored.

    ADDRESS is the one that ends the job's error, or an execution's name. The blob store is read with the credentials
    that flytekit uses.
    """


@contextlib.contextmanager
def _errors_as_text(address: str) -> Iterator[None]:
    try:
        yield
    except StoreError as error:
        raise click.ClickException(f"Cannot read the checkpoints of {address}: {error}.") from error
    except Unusable as error:
        raise click.ClickException(f"{error}.") from error


def _stored(address: str, execution: Execution | None) -> dict[str, tuple[str, list[Entry]]]:
    """The checkpoint prefix and what it leads to, by node or by address. It is never empty."""
    if execution:
        nodes = execution.nodes_with("a checkpoint", lambda file: file.name.startswith(POINTER))
        pointers = blobs.read_many(blobs.join(files[-1].output_prefix, files[-1].name) for files in nodes.values())
        prefixes = {node: pointer.decode() for node, pointer in zip(nodes, pointers, strict=True) if pointer}
    else:
        prefixes = {root_of(prefix): prefix for prefix in resuming.prefixes_in(address)}
    found = {name: (prefix, entries) for name, prefix in prefixes.items() if (entries := catalogue.entries(prefix))}
    if not found and execution:
        raise click.ClickException(
            f"No task of execution {execution.name} has stored a checkpoint that is still there."
        )
    if not found or (not execution and len(found) < len(prefixes)):
        empty = ", ".join(prefixes.keys() - found.keys()) if len(prefixes) > 1 else repr(address)
        raise click.ClickException(
            f"There is no checkpoint at {empty}. Give the address in the last line of the job's error, or the "
            "execution's name."
        )
    return found


def _row(entry: Entry) -> dict[str, Any]:
    files = catalogue.files_of(entry.listing) if entry.listing else []
    return {
        "api": entry.api,
        "step": entry.step,
        "usable": entry.listing is not None,
        "files": len(files),
        "bytes": sum(file.size for file in files),
        "ranks": (entry.listing and entry.listing.world) or None,
        "address": entry.address,
    }


def _megabytes(count: int) -> str:
    return f"{count / 1e6:,.1f} MB"


@command.command("list")
@click.argument("address")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@executions.options
def list_stored(address: str, as_json: bool, **where: Any) -> None:
    """Show the checkpoints, newest first, and the line with which a new execution goes on from them."""
    with _errors_as_text(address):
        groups = []
        for prefix, entries in _stored(address, Execution.named(address, **where)).values():
            use, rows = Attempt.stored_at(prefix).use, [*map(_row, entries)]
            groups.append({"task": use.task, "node": use.node, "address": root_of(prefix), "checkpoints": rows})
    click.echo(json.dumps(groups, indent=2) if as_json else "\n\n".join(map(_table, groups)))


def _table(group: dict[str, Any]) -> str:
    rows = [("STEP", "FILES", "SIZE", "RANKS", "STORED UNDER")]
    for row in group["checkpoints"]:
        amounts = (str(row["files"]), _megabytes(row["bytes"])) if row["usable"] else ("-", "unusable")
        step = "Flyte's API" if row["step"] is None else str(row["step"])
        step += "" if row["api"] in FOLDERS else f" of {row['api']}"
        rows.append((step, *amounts, str(row["ranks"] or "-"), row["address"]))
    owner = ", as node ".join(filter(None, [group["task"], group["node"]]))
    return "\n".join([*filter(None, [owner]), *aligned(rows), f"{RESUME_FROM}={group['address']}"])


@command.command()
@click.argument("address")
@click.argument("directory", type=click.Path(file_okay=False, path_type=Path))
@click.option("--step", type=int, help="That step's checkpoint, and not the newest.")
@click.option(
    "--api",
    help="Where a job has several kinds: steps for those of checkpoints.save, flyte for those of Flyte's own API, or a "
    "training's name as `list` shows it. The default is the first that it shows.",
)
@executions.options
def fetch(address: str, directory: Path, step: int | None, api: str | None, **where: Any) -> None:
    """Copy the newest checkpoint into DIRECTORY, and verify each file's checksum."""
    execution = Execution.named(address, **where)
    with _errors_as_text(address):
        found = _stored(address, execution)
        if not execution and len(found) > 1:
            raise click.UsageError("Give one address.")
        _, entries = found[execution.choose("checkpoints", [*found])] if execution else found.popitem()[1]
        entry = _choose(entries, step, api)
        assert entry.listing
        row = _row(entry)
        try:
            with click.progressbar(length=row["bytes"], file=sys.stderr) as bar:
                catalogue.copy(entry.listing, directory.expanduser(), bar.update if sys.stderr.isatty() else int)
        except Damaged as error:
            raise click.ClickException(f"The checkpoint is damaged: {error}. Try an older one with --step.") from error
        except OSError as error:
            raise click.ClickException(f"Cannot write to {directory}: {error}.") from error
    what = "the checkpoint of Flyte's API" if entry.step is None else f"the checkpoint of step {entry.step}"
    click.echo(f"{directory} holds {what}: {row['files']} file{'s' * (row['files'] != 1)}, {_megabytes(row['bytes'])}.")


def _choose(entries: list[Entry], step: int | None, api: str | None) -> Entry:
    if api and api not in (known := dict.fromkeys([*FOLDERS, *(entry.api for entry in entries)])):
        raise click.BadParameter(f"{api!r} is not one of {', '.join(known)}.", param_hint="--api")
    wanted = [entry for entry in entries if entry.api == (api or entries[0].api) and step in (None, entry.step)]
    for entry in wanted:
        if entry.listing:
            return entry
        click.echo(f"Passing over an unusable checkpoint under {entry.address}.", err=True)
    steps = ", ".join(str(entry.step) for entry in entries if entry.listing and entry.step is not None)
    fault = "That checkpoint cannot be used" if wanted else "There is no such checkpoint"
    raise click.ClickException(f"{fault}. The steps that can be had: {steps or 'none'}.")

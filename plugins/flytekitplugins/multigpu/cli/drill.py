"""`flyte-multigpu drill`."""

from __future__ import annotations

import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, get_args

import click

from ..drill.faults import FaultName
from ..drill.task import DrilledTask, DrillError
from ..settings.timeouts import to_seconds


def _seconds(context: click.Context, parameter: click.Parameter, text: str) -> float:
    try:
        return to_seconds(str(parameter.name), text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from error


def _drilled(task: Any, pairs: tuple[str, ...]) -> DrilledTask:
    """Imports only the task's own SDK."""
    from ..explain.loading import is_flyte2

    if is_flyte2(task):
        from ..drill.flyte2 import Flyte2Task

        return Flyte2Task(task, pairs)
    from ..drill.flyte1 import Flyte1Task

    return Flyte1Task(task, pairs)


@click.command("drill", context_settings={"show_default": True})
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("task")
@click.option("--fault", type=click.Choice(get_args(FaultName)), required=True)
@click.option("--input", "-i", "pairs", multiple=True, metavar="NAME=VALUE", help="An input, as for the SDK's `run`.")
@click.option("--limit", callback=_seconds, default="10s", help="Shortens the limit that ends a hang or a silence.")
@click.option("--patience", callback=_seconds, default="30s", help="How long to wait for a checkpoint.")
@click.option("--to-end", is_flag=True, help="Let the task finish, where it would be stopped once it has recovered.")
def command(
    file: Path, task: str, fault: FaultName, pairs: tuple[str, ...], limit: float, patience: float, to_end: bool
) -> None:
    """Rehearse a fault on TASK in FILE, on this machine.

    The task really runs, with all its side effects. The fault comes after its first checkpoint. Exits with 0 if the
    task went on from a checkpoint, and with 1 if not.
    """
    # `flyte-multigpu --help` should not wait for these.
    from ..drill import findings, plan, rehearsal
    from ..explain.loading import CannotExplain, load_task

    try:
        loaded = load_task(file, task)
    except CannotExplain as error:
        raise click.ClickException(str(error)) from error
    began = time.monotonic()

    def say(text: str) -> None:
        click.echo(f"{time.monotonic() - began:6.1f} s  {text}")

    # A frozen pod cannot notice that the drill has gone, so the drill must live to end it.
    handlers = {n: signal.signal(n, lambda n, _: sys.exit(128 + n)) for n in (signal.SIGTERM, signal.SIGHUP)}
    try:
        chosen = plan.make(_drilled(loaded, pairs), fault, timeout=limit, checkpoint_timeout=patience, to_end=to_end)
        directory = Path(tempfile.mkdtemp(prefix="multigpu-drill-"))
        say(f"Starting {loaded.name}. Its output goes to {directory / 'log'}")
        outcome = rehearsal.Rehearsal(chosen, directory, say).run()
    except DrillError as error:
        raise click.ClickException(str(error)) from error
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    click.echo(f"\n{findings.text(chosen, outcome)}")
    sys.exit(0 if findings.has_passed(chosen, outcome) else 1)

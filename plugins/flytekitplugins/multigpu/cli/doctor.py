"""`flyte-multigpu doctor`."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import socket

import click

from ..health.agent.check_runner import CheckRunner
from ..health.checks import catalogue
from ..health.checks.base import Context
from ..health.checks.catalogue import CheckSpec
from ..health.core.messages import STATUSES, Finding, is_skipped
from ..settings import platform
from ..settings.job import JobRequest
from ..settings.timeouts import to_seconds
from ..system.processes import ProcessTree
from ..system.spawner import Spawner
from ..system.wording import aligned

JSON_VERSION = 1
_COLOURS = {"pass": "green", "warn": "yellow", "fail": "red"}
_SWEEP_TIMEOUT = 10.0


def _seconds(text: str) -> float:
    return to_seconds("check_timeout", text)


@click.command("doctor")
@click.option("--ranks", type=click.IntRange(min=1), help="Fail if there are GPUs, but fewer than this.")
@click.option("--blob-store", metavar="URI", default="", help="A prefix that must be writable.")
@click.option("--check", "paths", multiple=True, metavar="MODULE:FUNCTION", help="A further check. Repeatable.")
@click.option("--skip", "skips", multiple=True, metavar="NAME", help="A check to leave out, or a pattern. Repeatable.")
@click.option("--timeout", type=_seconds, metavar="DURATION", help="For each check.  [default: 120s]")
@click.option("--strict", is_flag=True, help="Exit with 1 for a warning too.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
def command(
    ranks: int | None,
    blob_store: str,
    paths: tuple[str, ...],
    skips: tuple[str, ...],
    timeout: float | None,
    strict: bool,
    as_json: bool,
) -> None:
    """Run a pod's health checks on this machine.

    Exits with 0 if none fails, 1 if one does, and 2 for a mistake in the options or in FLYTE_MULTIGPU_* variables.
    """
    try:
        settings = platform.resolve(JobRequest("torch"), os.environ)
    except platform.SettingError as error:
        raise click.UsageError(str(error)) from None
    custom = catalogue.custom((), dict.fromkeys([*settings.platform_checks, *paths]))
    if complaints := catalogue.unknown_skips(skips, custom):
        raise click.UsageError(f"--skip: {complaints[0]}")
    checks = [*catalogue.BUILT_IN, *custom]
    wanted = [check for check in checks if not is_skipped(check.name, (*settings.skip_checks, *skips))]
    timeout = timeout or settings.check_timeout
    context = Context(ranks=ranks or 0, blob_prefix=blob_store, settle_timeout=min(Context.settle_timeout, timeout / 2))
    found = dict(zip(wanted, asyncio.run(_run(wanted, context, timeout, settings.timeouts.startup / 2)), strict=True))
    findings = [found.get(check) or Finding("skipped", "as asked", check=check.name) for check in checks]
    status = max((finding.status for finding in findings), key=STATUSES.index)
    if as_json:
        rows = [{key: getattr(f, key) for key in ("check", "status", "reason", "remedy")} for f in findings]
        document = {"version": JSON_VERSION, "host": socket.gethostname(), "status": status, "findings": rows}
        click.echo(json.dumps(document, indent=2))
    else:
        _print_table(findings)
    raise SystemExit(int(status == "fail" or (strict and status == "warn")))


async def _run(checks: list[CheckSpec], context: Context, timeout: float, load_timeout: float) -> list[Finding]:
    tree = ProcessTree()
    import_path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), os.getcwd()]))
    runner = CheckRunner(
        Spawner(tree, os.environ), timeout, load_timeout, code_environment={"PYTHONPATH": import_path}, quiet=True
    )
    try:
        return await runner.run(checks, context)
    finally:
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(tree.sweep(everything=True), _SWEEP_TIMEOUT)


def _print_table(findings: list[Finding]) -> None:
    rows = [("CHECK", "STATUS", "FINDING")]
    for finding in findings:
        first, *rest = finding.reason.splitlines() or [""]
        rest += [f"What to do: {finding.remedy}"] if finding.remedy else []
        rows += [(finding.check, finding.status, first), *(("", "", line) for line in rest)]
    for (check, status, _), line in zip(rows, aligned(rows), strict=True):
        if colour := _COLOURS.get(status):
            line = check + line.removeprefix(check).replace(status, click.style(status, fg=colour), 1)
        click.echo(line.encode(errors="backslashreplace").decode())

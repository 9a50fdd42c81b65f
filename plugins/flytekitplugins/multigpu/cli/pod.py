"""`flyte-multigpu pod`. Registered tasks hold these flags for good: add to them, and never change one."""

from __future__ import annotations

import math
import os
import sys
from typing import Any, Literal, get_args

import click

from .. import supervisor
from ..adapters import workloads
from ..adapters.clusters import CLUSTERS, Local
from ..agent import main
from ..features.agent import SERVICES
from ..launchers import LAUNCHERS
from ..settings.job import JobRequest, NumaBinding, StartMethod
from ..settings.timeouts import Timeouts, range_of
from ..settings.values import parse_duration, parse_names
from ..system import caller


def _ranks_per_pod(text: str) -> int | Literal["auto"]:
    return "auto" if text == "auto" else click.IntRange(min=1)(text)


def _in_range(name: str, text: str) -> float:
    """A task that an earlier release registered may hold a value that is now refused where it is written."""
    seconds, (least, most) = parse_duration(text), range_of(name)
    return min(max(seconds, least), most) if 0 < seconds < math.inf else seconds


def _timeouts(context: click.Context, parameter: click.Parameter, given: tuple[str, ...]) -> Timeouts:
    try:
        return Timeouts(**{name: _in_range(name, text) for name, _, text in (pair.partition("=") for pair in given)})
    except (TypeError, ValueError) as error:
        raise click.BadParameter(str(error)) from error


@click.command("pod", context_settings={"allow_interspersed_args": False})
@click.option("--launcher", type=click.Choice(list(LAUNCHERS)), required=True)
@click.option("--layout", type=click.Choice(list(CLUSTERS)), default="single", help="The kind of Kubernetes job.")
@click.option("--min-pods", type=click.IntRange(min=1), default=1)
@click.option("--max-pods", type=click.IntRange(min=1), default=1)
@click.option("--spares", type=click.IntRange(min=0), default=0)
@click.option("--ranks-per-pod", type=_ranks_per_pod, default="1", metavar="N|auto")
@click.option("--start-method", type=click.Choice(get_args(StartMethod)))
@click.option("--max-restarts", type=click.IntRange(min=0))
@click.option("--report-only", type=bool, default=None)
@click.option("--numa-binding", type=click.Choice(get_args(NumaBinding)))
@click.option("--auto-resume", type=bool, default=None)
@click.option("--last-call", type=float, metavar="SECONDS")
@click.option("--monitor-interval", type=float, metavar="SECONDS")
@click.option("--skip-checks", type=parse_names, default=None, metavar="NAME,...")
@click.option("--timeout", "timeouts", multiple=True, callback=_timeouts, metavar="NAME=SECONDS")
@click.option("--user-check", "user_checks", multiple=True, metavar="NAME")
@click.option("--local-index", type=int, hidden=True)
@click.option("--guard", is_flag=True, hidden=True)
@click.argument("task_command", nargs=-1, required=True, type=click.UNPROCESSED)
def command(task_command: tuple[str, ...], local_index: int | None, guard: bool, **options: Any) -> None:
    """Run as a pod's agent. Registering a task writes this command; nobody needs to type it."""
    job = JobRequest(**options)
    try:
        invocation = workloads.choose(task_command)
    except ValueError as error:
        raise click.UsageError(str(error)) from error
    os.environ[supervisor.VARIABLE] = supervisor.GUARD if guard else job.launcher
    caller.keep_from_children()
    kind = CLUSTERS[job.layout]
    cluster = kind() if local_index is None else Local(local_index, is_one_pod=kind.is_one_pod)
    sys.exit(main.run(job, invocation, LAUNCHERS[job.launcher], SERVICES, cluster))

"""The report as plain text."""

from __future__ import annotations

import textwrap

from ...protocol.failure import name_ranks
from ...system.wording import aligned
from . import wording
from .markup import printable
from .model import Cause, Report


def text(report: Report) -> str:
    round, cause = wording.focus(report)
    blocks = [
        "\n".join([f"{wording.status(report)}: {wording.sentence(report)}", *_advice(report.verdict)]),
        "" if report.complete else wording.INCOMPLETE,
        _table([["Task", report.task], ["Execution", report.execution], *map(list, wording.figures(report).items())]),
        _table(wording.round_table(report)),
        _table([[row[0], row[1], ": ".join(filter(None, row[2:]))] for row in _problems(report)]),
        _table(wording.event_table(report)),
    ]
    if round and cause and not report.verdict:
        blocks.append("\n".join([f"In round {round.number}, {cause.code}: {cause.summary}", *_advice(cause)]))
    if cause:
        roles = {"To blame": cause.culprits, "Waiting": cause.waiters}
        blocks.append("\n".join(f"{role}: {name_ranks(ranks)}" for role, ranks in roles.items() if ranks))
        blocks.append(wording.detail(cause))
        blocks += [f"{wording.stack_title(stack)}:\n{stack.text}" for stack in cause.stacks]
        if cause.last_output:
            blocks.append(f"Last output of rank {cause.rank}:\n{textwrap.indent(cause.last_output, '  ')}")
    return printable("\n\n".join(filter(None, blocks)))


def _problems(report: Report) -> list[list[str]]:
    return [row for row in wording.check_table(report) if row[0] not in ("pass", "skipped")]


def _advice(cause: Cause | None) -> list[str]:
    if cause is None:
        return []
    lines = [cause.location and f"  at {cause.location}", cause.remedy and f"What to do: {cause.remedy}"]
    return [*filter(None, lines), *cause.notes]


def _table(rows: list[list[str]]) -> str:
    """Empty if there is only a heading."""
    return "\n".join(aligned(rows)) if rows[1:] else ""

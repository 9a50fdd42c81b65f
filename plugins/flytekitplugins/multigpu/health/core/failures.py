"""`NodeCheckFailed`, put into words."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ...protocol.diagnoses import SYSTEM_RETRY
from ...protocol.failure import Failure
from .messages import Finding

CODE = "NodeCheckFailed"
_MOST_LINES_UP_FRONT = 12


@dataclass(frozen=True)
class Fault:
    """Why one pod cannot host ranks."""

    pod: str
    label: str
    findings: tuple[Finding, ...]
    proven: bool = True

    def lines(self) -> list[str]:
        return [f"  {self.label}, check {finding.check}: {finding.reason}" for finding in self.findings]


def _sentence(text: str) -> str:
    return text.partition("\n")[0].rstrip(". ") + "."


def _remedy(finding: Finding) -> str:
    return f'{finding.remedy} To run without this check, set skip_checks=["{finding.check}"].'.strip()


def of_one_pod(fault: Fault) -> Failure:
    """A restart can help, if the job can do without the pod."""
    first = fault.findings[0]
    return Failure(
        CODE,
        f"{fault.label} failed the health check {first.check}: {_sentence(first.reason)}",
        _remedy(first),
        origin="system",
        restartable=True,
        pod=fault.pod,
    )


def of_the_job(faults: Sequence[Fault], *, pods: int, needed: int, hopeless: bool) -> Failure:
    """`hopeless` if every node failed, so that other nodes would too."""
    first = faults[0]
    summary, remedy = of_one_pod(first).summary, _remedy(first.findings[0])
    if len(faults) > 1:
        how_many = f"All {pods}" if len(faults) == pods else f"{len(faults)} of {pods}"
        summary = f"{how_many} pods failed their health checks. {summary}"
    if hopeless:
        outlook = "Not retried: when every node fails, the cause is in the task, its image or the cluster."
    elif pods == 1:
        outlook = f"{SYSTEM_RETRY} It may get another node."
    else:
        outlook = (
            f"The job needs {needed} of its {pods} pods. {SYSTEM_RETRY} "
            "With `spares=` or a range of `nnodes`, a job goes on without such a pod."
        )
    lines = [line for fault in faults for line in fault.lines()]
    shown = [_sentence(line) for line in lines[:_MOST_LINES_UP_FRONT]] if lines[1:] else []
    has_more = len(lines) > _MOST_LINES_UP_FRONT or any("\n" in line for line in lines)
    return Failure(
        CODE,
        summary,
        remedy,
        detail="\n".join(["Every finding:", *lines]) if has_more else "",
        recoverable=not hopeless,
        origin="system",
        pod=first.pod,
        notes=(*shown, outlook),
    )

"""The failures that the coordinator itself finds, put into words."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace

from ..settings.values import format_duration
from .failure import Failure, name_ranks, name_some, setup_error
from .messages import Hello
from .roster import Member, Roster
from .workload import workload

_NEAR_MEMORY_LIMIT = 0.9
_MOST_PODS_LISTED = 20
_GIB = 2**30
_SLOW_PODS = "If pods are only slow to be scheduled, raise `Timeouts(startup=...)`."
SYSTEM_RETRY = (
    "Flyte retries this at no cost to `retries`, until its system retries are spent "
    "(`max-node-retries-system-failures`, 3 by default)."
)
NODE_LOST_REMEDY = f"{SYSTEM_RETRY} To go on in place next time, add `spares=1`."
NO_SUCCESSOR = (
    "No other pod can take over or resume this attempt, because the blob store has no conditional write, "
    "or refuses to overwrite or delete."
)


def _hosting(ranks: Collection[int]) -> str:
    return f", which hosted {name_ranks(ranks)}," if ranks else ""


def node_lost(member: Member, ranks: Collection[int], how: str) -> Failure:
    summary = f"{member.label}{_hosting(ranks)} was lost: {how}."
    remedy = NODE_LOST_REMEDY
    used, timeout = member.heartbeat.memory_used, member.heartbeat.memory_limit
    if timeout and used >= _NEAR_MEMORY_LIMIT * timeout:
        summary += f" It was using {used / _GIB:.1f} of its {timeout / _GIB:.1f} GiB, so it probably ran out of memory."
        remedy = "raise the task's memory limit, or use fewer DataLoader workers."
    return Failure("NodeLost", summary, remedy, origin="system", restartable=True, pod=member.name)


def container_restarted(member: Member) -> str:
    return (
        f"The container of {member.label} died, and was started again. That is most often a kill for memory: "
        f"if `kubectl describe pod {member.name}` says OOMKilled, raise the task's `{workload().spelling.memory}`."
    )


def pods_gone(roster: Roster, indexes: list[int]) -> Failure:
    pods = name_some(f"pod {roster.name_of(index)} ({roster.step_of(index)})" for index in indexes)
    return Failure("NodeLost", f"The job lost pods between two rounds: {pods}.", NODE_LOST_REMEDY, origin="system")


def lead_lost(name: str, how: str) -> Failure:
    summary = f"pod {name}, the job's lead, was lost: {how}."
    remedy = f"if `kubectl describe pod` says OOMKilled, raise its memory. {NODE_LOST_REMEDY}"
    return Failure("NodeLost", summary, remedy, origin="system", restartable=True, pod=name)


def lead_lost_for_good(name: str, how: str, *, is_fenced: bool) -> Failure:
    failure = replace(
        lead_lost(name, how),
        remedy=f"if `kubectl describe pod` says OOMKilled, raise its memory. {SYSTEM_RETRY}",
        restartable=False,
    )
    return failure if is_fenced else failure.noting(NO_SUCCESSOR)


def growing(newcomers: list[Member]) -> Failure:
    summary = f"a checkpoint is complete, so the world grows by {name_some(each.label for each in newcomers)}."
    return Failure("Growing", summary, SYSTEM_RETRY, origin="system", restartable=True, charged=False)


def store_outage(timeout: float) -> Failure:
    summary = f"No round could start for {format_duration(timeout)}, because the lead cannot write to the blob store."
    return setup_error(summary, "check that the pods can reach it.", recoverable=True)


def lead_never_came(name: str, timeout: float) -> Failure:
    summary = f"pod {name}, the job's lead, did not start within {format_duration(timeout)}: there is no sign of it."
    return Failure("StartupTimeout", summary, f"see `kubectl describe pod {name}`. {_SLOW_PODS}", origin="system")


def preempted(member: Member, ranks: Collection[int]) -> Failure:
    return Failure(
        "Preempted",
        f"{member.label}{_hosting(ranks)} got SIGTERM: it was preempted, evicted or deleted.",
        f"{SYSTEM_RETRY} Save checkpoints, so that the retry loses little.",
        origin="system",
        restartable=True,
        pod=member.name,
    )


def startup_timeout(roster: Roster, missing: list[int], needed: int, timeout: float) -> Failure:
    steps = [f"  {roster.name_of(index)}: {roster.step_of(index)}" for index in missing[:_MOST_PODS_LISTED]]
    return Failure(
        "StartupTimeout",
        f"{name_some(f'pod {roster.name_of(index)}' for index in missing)} did not become ready within "
        f"{format_duration(timeout)}. The job needs {needed} and has {len(roster.usable())}.",
        f"see each pod's last step below, and `kubectl describe pod`. {_SLOW_PODS}",
        origin="system",
        notes=tuple(steps),
    )


def rendezvous_timeout(rendezvous_host: Member, timeout: float) -> Failure:
    return Failure(
        "StartupTimeout",
        f"{rendezvous_host.label} did not open the ranks' rendezvous within {format_duration(timeout)}.",
        "read that pod's log.",
        origin="system",
        pod=rendezvous_host.name,
    )


def task_timeout(timeout: float) -> Failure:
    return Failure(
        "TaskTimeout",
        f"The task was still running at its `total` limit of {format_duration(timeout)}.",
        "raise `Timeouts(total=...)`, or save checkpoints and set `retries`, so that the next attempt continues.",
    )


def different_code(member: Member, digest: str | None, first_pod: str, first_digest: str | None) -> Failure:
    def bundle(digest: str | None) -> str:
        return f"the bundle with SHA-256 {digest}" if digest else "no bundle"

    return Failure(
        "BundleError",
        f"Pods have different code: {member.label} has {bundle(digest)}, and pod {first_pod} has "
        f"{bundle(first_digest)}. No rank ran on a mix of them.",
        "the object at the bundle's address changed while the job ran. Register again under a new version.",
        origin="system",
        pod=member.name,
    )


def different_protocol(hello: Hello, lead: Hello) -> Failure:
    return setup_error(
        f"Pods cannot work together: pod {hello.name} has flytekitplugins-multigpu {hello.release} (protocol "
        f"{hello.protocol}), and pod {lead.name} has {lead.release} (protocol {lead.protocol}).",
        "give all pods the same image. A tag that was pushed again leaves older copies on some nodes: pin a digest.",
    )


def left_early(failure: Failure, ranks: Collection[int], pods: list[str]) -> Failure:
    """Recasts a bystander's lost connection, when the peer that it lost had simply returned."""
    return replace(
        failure,
        summary=f"{name_ranks(ranks)} on pod {name_some(pods)} returned from the task while other ranks still "
        f"needed it in a collective. Then {failure.summary}",
        remedy="make every rank call the same collectives: look for an early `return`, or for ranks with unequal "
        "numbers of batches.",
        restartable=False,
    )


def never_exited(hang: Failure, rank: int, pod: str, awaited: str) -> Failure:
    return replace(
        hang,
        summary=f"rank {rank} on pod {pod} returned from the task, but had to be killed while it waited for {awaited}. "
        f"{hang.summary}",
        remedy="end that before the task returns, or make the thread a daemon if its work may be lost. If it only "
        "needs longer, raise `Timeouts(idle=...)`.",
        restartable=False,
        rank=rank,
        pod=pod,
    )


def full_disks(members: Iterable[Member]) -> list[str]:
    full = [f"{member.full_disk} in pod {member.name}" for member in members if member.full_disk]
    return [f"The disk is full at {name_some(full, 3)}. Write less, or raise `ephemeral_storage`."] if full else []


def left_without_a_word(failure: Failure, ranks: Collection[int], pods: list[str]) -> Failure:
    return replace(
        failure,
        remedy=f"{name_ranks(ranks)} on pod {name_some(pods)} neither failed nor returned. Look there for a `finally` "
        "block that leaves the group and then blocks. Otherwise check the network between the pods.",
    )


def version_warnings(members: list[Member]) -> list[str]:
    pods_by_version: dict[str, dict[str, list[str]]] = {}
    for member in members:
        for package, version in (member.ready.versions if member.ready else {}).items():
            pods_by_version.setdefault(package, {}).setdefault(version, []).append(member.name)
    return [
        f"Pods have different versions of {package}: "
        + "; ".join(f"{version} on {name_some(pods, 3)}" for version, pods in versions.items())
        for package, versions in pods_by_version.items()
        if len(versions) > 1
    ]

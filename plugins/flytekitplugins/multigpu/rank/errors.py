"""Turns what a rank raised into a Failure: whose fault it is, and whether a restart can help."""

from __future__ import annotations

import hashlib
import traceback
from dataclasses import replace

from ..protocol.failure import Failure
from ..protocol.rank_messages import RankAssignment
from ..protocol.workload import workload
from ..storage.errors import Unavailable, outage_behind
from ..system import frames
from . import device_errors, exits, helper_deaths, lost_peers, out_of_memory, sigterm, unwinding
from .raised import chain, frames_of, read

_COLLECTIVE_LIBRARIES = ("torch.distributed.distributed_c10d", "horovod.")


def cause_of(error: BaseException) -> BaseException:
    """`error` itself, or the exception that it hides."""
    return _way_to_cause(error)[-1]


def describe(assignment: RankAssignment, error: BaseException, as_flyte_saw_it: Failure | None) -> Failure:
    """Keeps the code, kind and origin that a plain task would have had for `cause_of(error)`."""
    way = _way_to_cause(error)
    cause, who = way[-1], _name(assignment)
    failure = _outline(assignment, way, as_flyte_saw_it)
    if isinstance(error, SystemExit) and sigterm.ending_signal():
        by_signal = ended_by_signal(assignment, f"called sys.exit({error.code!r})")
        return replace(by_signal, location=failure.location, detail=failure.detail)
    if exits.is_exit(cause) and any(isinstance(each, SystemExit) for each in way):
        return exits.describe(failure, who, cause)
    failure = _diagnose(failure, who, cause)
    return exits.mention(failure, error) if isinstance(error, SystemExit) else failure


def ended_by_signal(assignment: RankAssignment, ending: str) -> Failure:
    name = getattr(sigterm.ending_signal(), "name", "")
    return Failure(
        "RankCrashed",
        f"{_name(assignment)} was sent {name} and then {ending}, perhaps too early.",
        "find out who signals the rank. To stop the job, signal the pod.",
        restartable=True,
        rank=assignment.rank,
        pod=assignment.pod,
    )


def owing_outputs(assignment: RankAssignment, exit: SystemExit, as_flyte_saw_it: Failure) -> Failure:
    return replace(
        _outline(assignment, [exit], as_flyte_saw_it),
        summary=f"{_name(assignment)} called sys.exit({exit.code!r}), but the task owes outputs, and must return them.",
        remedy="return them on every rank. `run_script` and `run_module` take a script's exit with 0 for a return.",
    )


def _name(assignment: RankAssignment) -> str:
    return f"rank {assignment.rank} on pod {assignment.pod}"


def _way_to_cause(error: BaseException) -> list[BaseException]:
    """From `error`, through exits and through collectives that failed while an exception was on its way out."""
    way = [error]
    while hidden := (exits.behind(way[-1]) if exits.is_exit(way[-1]) else _behind_a_collective(way)):
        if any(hidden is each for each in way):
            break
        way.append(hidden)
    return way


def _behind_a_collective(way: list[BaseException]) -> BaseException | None:
    stack = [each for error in reversed(way[:-1]) for each in frames_of(error)]
    for link in chain(way[-1], only_causes=True):
        stack = frames_of(link) + stack
        is_collectives = lost_peers.is_from_a_collective(link) or _in_a_collective(frames_of(link))
        # What the library caught itself, only to raise `link` for it, is the same failure.
        handled = link.__context__ if is_collectives else None
        if handled and not _in_a_collective(frames_of(handled)[-1:]) and is_on_its_way_out(handled, stack):
            return handled
    return None


def _in_a_collective(stack: unwinding.Stack) -> bool:
    return any(str(frame.f_globals.get("__name__")).startswith(_COLLECTIVE_LIBRARIES) for frame, _ in stack)


def is_on_its_way_out(error: BaseException, stack: unwinding.Stack) -> bool:
    is_return = isinstance(error, GeneratorExit) or (isinstance(error, SystemExit) and exits.is_success(error))
    return not is_return and unwinding.is_leaving(error, stack)


def _outline(assignment: RankAssignment, way: list[BaseException], plain: Failure | None) -> Failure:
    raised = read(way[-1])
    plain = plain or Failure("USER:RuntimeError", "", recoverable=False)
    return replace(
        plain,
        summary=f"{_name(assignment)} raised {raised}",
        location=str(frames.users_frame([frame for error in reversed(way) for frame in read(error).stack]) or ""),
        detail=plain.detail or _trace(way),
        rank=assignment.rank,
        pod=assignment.pod,
        symptom=hashlib.sha256(ascii((raised.name, raised.first_line)).encode()).hexdigest()[:8],
        hardware_suspected=device_errors.may_be_hardware(str(raised)),
    )


def _trace(way: list[BaseException]) -> str:
    """Python leaves out an exception that `from None` or click has cut off."""
    own, whole = ("".join(traceback.format_exception(error)) for error in (way[-1], way[0]))
    return whole if own in whole else f"{own}\n{whole}"


def _diagnose(failure: Failure, who: str, error: BaseException) -> Failure:
    if lost_peers.is_bystanders(error):
        remedy = "no rank failed for a reason of its own, so check the network between the pods."
        return replace(failure, remedy=remedy, restartable=True, role="bystander")
    if known := (
        out_of_memory.describe(failure, who, error)
        or helper_deaths.describe(failure, who, error)
        or device_errors.describe(failure, error)
        or exits.describe_complaint(failure, who, error)
    ):
        # The user's code may have asked for another try, with a smaller batch say.
        return replace(known, restartable=known.restartable or failure.restartable)
    if outage_behind(error) or any(isinstance(link, Unavailable) for link in chain(error)):
        remedy = "the blob store did not answer. Check that the pod can reach it."
        return replace(failure, remedy=remedy, recoverable=True, restartable=True)
    if failure.remedy:
        return failure
    if failure.origin == "system":
        return replace(failure, remedy=f"{workload().package} failed outside the task's function. See the trace below.")
    if failure.restartable:
        return replace(failure, remedy="set `retries` or raise `max_restarts` to try more often.")
    return replace(failure, remedy="fix the error in the trace below. Another try would only repeat it.")

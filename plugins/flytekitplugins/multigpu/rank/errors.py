"""Turns what a rank raised into a Failure: whose fault it is, and whether a restart can help."""

from __future__ import annotations

import hashlib
import re
import traceback
from collections.abc import Iterator
from dataclasses import replace

from ..protocol.failure import Failure
from ..protocol.rank_messages import RankAssignment
from ..storage.errors import Unavailable, outage_behind
from ..system import frames

_TRANSPORT_ERRORS = {"DistNetworkError", "DistStoreError", "DistBackendError"}
_TRANSPORT_WORDS = re.compile(
    r"Horovod has been shut down|gloo/transport|Gloo connectFullMesh"
    r"|NCCL communicator was aborted|ncclRemoteError|ncclSystemError|nccl\w+ failed: (unhandled system|remote process)"
)
_MISUSE_WORDS = re.compile(r"ncclInvalidUsage|ncclInvalidArgument|Duplicate GPU|out of memory|[Mm]ismatch")
_OWN_GPU_WORDS = re.compile(r"ncclUnhandledCudaError|ncclInternalError|unhandled cuda error|CUDA error")
_HARDWARE_WORDS = re.compile(
    r"CUDA (driver )?error|CUBLAS_STATUS|CUDNN_STATUS|\bECC\b|NCCL|NVLink|SIG(SEGV|BUS|ILL|ABRT)"
)


def chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _text_of(error: BaseException) -> str:
    try:
        return str(error).strip()
    except Exception:
        return "(its message cannot be printed)"


def _names_hardware(text: str) -> bool:
    return bool(_HARDWARE_WORDS.search(text))


def is_communication_error(error: BaseException) -> bool:
    """Also where user code has wrapped it. An OSError of the user's own, from a download say, is not one."""
    for link in chain(error):
        names = {kind.__name__ for kind in type(link).__mro__}
        text = _text_of(link)
        from_a_collective = type(link) is RuntimeError or "HorovodInternalError" in names
        lost_a_peer = names & _TRANSPORT_ERRORS or (from_a_collective and _TRANSPORT_WORDS.search(text))
        if lost_a_peer and not _MISUSE_WORDS.search(text):
            return True
    return False


def is_bystanders(error: BaseException | None) -> bool:
    """A communication error that does not come from this rank's own GPU."""
    if error is None or not is_communication_error(error):
        return False
    return not _OWN_GPU_WORDS.search("".join(traceback.format_exception(error)))


def location_of(error: BaseException) -> str:
    stack = [
        frames.Frame(frame.f_code.co_filename, line, frame.f_code.co_name)
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    return str(frames.users_frame(stack[::-1]) or "")


def describe(assignment: RankAssignment, error: BaseException, as_flyte_saw_it: Failure | None) -> Failure:
    """Keeps the code, kind and origin that a plain task would have had."""
    who = f"rank {assignment.rank} on pod {assignment.pod}"
    trace = "".join(traceback.format_exception(error))
    plain = as_flyte_saw_it or Failure("USER:RuntimeError", "", detail=trace, recoverable=False)
    first_line = _text_of(error).partition("\n")[0]
    symptom = hashlib.sha256(ascii((type(error).__name__, first_line)).encode()).hexdigest()[:8]
    failure = replace(plain, location=location_of(error), rank=assignment.rank, pod=assignment.pod, symptom=symptom)
    if isinstance(error, SystemExit):
        return replace(
            failure,
            code="RankCrashed",
            summary=f"{who} called sys.exit({error.code!r}) before the task returned.",
            remedy="return from the task on every rank, or raise an exception that says what is wrong.",
            recoverable=True,
            restartable=True,
            role="bystander" if is_communication_error(error) else "cause",
            hardware_suspected=_names_hardware(repr(error.code)),
        )
    raised = type(error).__name__ + (first_line and f": {first_line}")
    failure = replace(failure, summary=f"{who} raised {raised}", hardware_suspected=_names_hardware(raised))
    if is_bystanders(error):
        remedy = "no rank failed for a reason of its own, so check the network between the pods."
        return replace(failure, remedy=remedy, restartable=True, role="bystander")
    if is_communication_error(error):
        return replace(
            failure, remedy="NCCL failed on this rank's own GPU. Run with NCCL_DEBUG=INFO.", restartable=True
        )
    if outage_behind(error) or any(isinstance(link, Unavailable) for link in chain(error)):
        remedy = "the blob store did not answer. Check that the pod can reach it."
        return replace(failure, remedy=remedy, recoverable=True, restartable=True)
    if failure.origin == "system":
        return replace(failure, remedy="flytekit failed outside the task's function. See the trace below.")
    if failure.recoverable:
        return replace(failure, remedy="set `retries` or raise `max_restarts` to try more often.", restartable=True)
    return replace(failure, remedy="fix the error in the trace below. Another try would only repeat it.")

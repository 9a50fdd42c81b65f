"""Native code that aborts usually prints why. That reason leads the error, and tells whether a restart can help."""

from __future__ import annotations

import re
from dataclasses import replace

from ..hangs.core import library_timeouts
from ..protocol.failure import Failure

# Each captures the reason. Of several, the last one in the output counts.
_REASON = re.compile(
    r"terminate called after throwing an instance of '(?P<kind>[^'\n]+)'(?:(?:\n.*){0,8}?\n\s*what\(\):\s*(.*))?"
    r"|terminating (?:due to|with) uncaught exception of type (.*)"  # libc++
    r"|(terminate called without an active exception|pure virtual method called)"
    r"|(\S+:\d+: .*Assertion [`'].*' failed)"
    r"|((?:Check failed|LLVM ERROR|OMP: Error|Fatal glibc error)\b.*)"
    r"|(Fatal Python error: (?!Aborted|Segmentation|Bus error|Floating|Illegal).*)"
    r"|^(?:\[rank\d+\]:)?\[?F\d{3,4} [\d:.]+ .*?\] (.*)"  # glog and absl
    r"|(panicked at .*(?:\n.*)?|memory allocation of \d+ bytes failed)"  # Rust
    r"|^((?:free|malloc|realloc|munmap_chunk|malloc_consolidate)\(\): .*|double free .*|corrupted (?:size|double).*)"
    r"|\*\*\* (.* detected) \*\*\*",
    re.MULTILINE,
)
_UNEQUAL_SIZES = re.compile(r"op\.preamble\.length <= op\.nbytes\. (\d+) vs (\d+)")
_DEVICE_ASSERT = re.compile(r"device-side assert")
_NO_MEMORY = re.compile(r"bad_alloc|memory allocation of|out of memory|Cannot allocate memory")
_DEVICE = re.compile(r"CUDA|cuda[A-Z ]|CUBLAS|CUDNN|\bECC\b|NVLink")
_TRANSPORT = re.compile(r"gloo|NCCL|nccl[A-Z]|Dist\w+Error|[Cc]onnection|[Ss]ocket|Broken pipe|[Tt]imed? ?out|\bpeer\b")
# The native kin of Python's AssertionError, ValueError and IndexError.
_BUG = re.compile(
    r"Assertion .* failed|Check failed|ASSERT FAILED|OMP: Error #15"
    r"|std::(logic_error|invalid_argument|out_of_range|length_error|domain_error|bad_cast|bad_\w+_access)"
    r"|c10::(Index|Value|Type|NotImplemented)Error"
)
_FINAL = "Another try would only repeat it."


def reason_in(output: str) -> str:
    """Empty if it states none."""
    reason = ""
    for found in _REASON.finditer(output):
        reason = " ".join(": ".join(filter(None, found.groups())).split())
    return reason


def explain(crash: Failure, reason: str) -> Failure:
    """`crash` is what is known without the reason."""
    who = f"rank {crash.rank} on pod {crash.pod}"
    symptom = re.sub(r"0x\w+|\d+", "", reason)[:200]
    stated = replace(crash, summary=f"{who} aborted (SIGABRT): {reason}", symptom=symptom)
    bug = replace(stated, role="cause", restartable=False, recoverable=False, hardware_suspected=False)
    if sizes := _UNEQUAL_SIZES.search(reason):
        return replace(
            bug,
            summary=f"{who} aborted (SIGABRT) because the ranks' tensor sizes differ in a collective: Gloo expected "
            f"a piece of {sizes[2]} bytes, and got one of {sizes[1]}.",
            remedy="pass the same shape and dtype on every rank, and call collectives in the same order. For data of "
            f"unequal length, pad it or use `all_gather_object`. {_FINAL}",
            # The peer may be in another collective because it has failed.
            provenance="unclear",
        )
    if library_timeouts.is_timeout(reason):
        return replace(stated, role="bystander", timed_out=True)
    if _DEVICE_ASSERT.search(reason):
        remedy = "an index was out of range in a kernel. Run with CUDA_LAUNCH_BLOCKING=1 to get the line."
        return replace(bug, remedy=f"{remedy} {_FINAL}")
    if _NO_MEMORY.search(reason):
        remedy = "it ran out of memory. Use less, or raise the task's memory limit."
        return replace(stated, role="cause", remedy=remedy, hardware_suspected=False)
    if _DEVICE.search(reason):
        return replace(stated, role="cause", remedy="see its last output below. If it keeps to one node, cordon that.")
    if _TRANSPORT.search(reason):
        return replace(stated, remedy="no rank failed for a reason of its own, so check the network between the pods.")
    if _BUG.search(reason):
        return replace(bug, remedy=f"a check in native code failed. Mend what is passed to it. {_FINAL}")
    # Such as a thread that is torn down, which can follow a peer's failure.
    return stated

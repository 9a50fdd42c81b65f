"""Errors of CUDA, its libraries and NCCL that arise on this rank's own GPU."""

from __future__ import annotations

import re
from dataclasses import replace

from ..protocol.failure import Failure
from . import out_of_memory
from .raised import chain, read

# NCCL's words for ncclRemoteError, which torch and Horovod pass on in several classes.
PEER_HAS_GONE = "remote process exited"
_OWN = re.compile(
    r"CUDA (driver )?error: |cuDNN error: |Triton Error \[CUDA\]: |\b(CUBLAS|CUDNN|CUSOLVER|CUSPARSE)_STATUS_[A-Z]"
    r"|ncclUnhandledCudaError|ncclInternalError|(nccl\w+ failed|NCCL async error|NCCL Error \d+): "
    r"(unhandled cuda|internal) error|\bcuda[A-Z]\w+ failed: |Unexpected error from cudaGetDeviceCount"
)
_MAY_BE_HARDWARE = re.compile(
    r"CUDA (driver )?error|CUBLAS_STATUS|CUDNN_STATUS|\bECC\b|NCCL|NVLink|SIG(SEGV|BUS|ILL|ABRT)"
)
_FIND_THE_KERNEL = "Run with CUDA_LAUNCH_BLOCKING=1 to get the right line."
# No restart and no other node mends these.
_BUGS = {
    "device-side assert triggered": "a kernel's assertion failed, most often over an index or a label that is out of "
    f"range. The rank's log has it. {_FIND_THE_KERNEL}",
    "invalid device ordinal": "choose the GPU by LOCAL_RANK, and keep `nproc_per_node` within the pod's GPUs.",
    "no kernel image is available": "install a build of torch, or of the extension, for this GPU's architecture.",
}
_USUALLY_BUGS = re.compile(r"illegal memory access|misaligned address|invalid (configuration )?argument")


def may_be_hardware(text: str) -> bool:
    """Enough to let a failed health check take the blame, but not to restart."""
    return bool(_MAY_BE_HARDWARE.search(text))


def is_own(error: BaseException) -> bool:
    text = read(error).text
    return isinstance(error, RuntimeError) and bool(_OWN.search(text)) and PEER_HAS_GONE not in text


def describe(failure: Failure, error: BaseException) -> Failure | None:
    """A device's error stays until the process ends, so it also explains whatever came while it was handled."""
    text = next((read(link).text for link in chain(error) if is_own(link) and not out_of_memory.is_lack(link)), None)
    if text is None:
        return None
    failure = replace(failure, hardware_suspected=True)
    for words, remedy in _BUGS.items():
        if words in text:
            return replace(failure, remedy=remedy)
    if _USUALLY_BUGS.search(text):
        remedy = f"this is usually a bug in a kernel or in its arguments, and seldom a faulty GPU. {_FIND_THE_KERNEL}"
    else:
        remedy = "this rank's own GPU or its driver failed. If that keeps to one node, cordon it and look for Xid "
        remedy += "messages in its kernel log." + " NCCL_DEBUG=INFO says more." * ("nccl" in text.lower())
    return replace(failure, remedy=remedy, restartable=True, recoverable=True)

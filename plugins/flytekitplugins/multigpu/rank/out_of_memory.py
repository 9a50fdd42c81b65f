"""Which memory a rank ran out of, by how much, and what to change."""

from __future__ import annotations

import errno
import re
import resource
from collections.abc import Callable
from dataclasses import replace

from ..protocol.failure import Failure
from ..system import memory_wording
from ..system.memory_wording import in_units
from .raised import Raised, chain, frames_of, read

_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
_SIZE = rf"([\d.]+ (?:{'|'.join(_UNITS)}))"
# Each in the words of torch 2.1 and later, of earlier releases, and of the cudaMallocAsync backend.
_GPU_FIGURES = {
    "asked": rf"Tried to allocate {_SIZE}|Requested(?: size)? *: {_SIZE}",
    "total": rf"total capaci?ty of {_SIZE}|{_SIZE} total capacity|Device limit *: {_SIZE}",
    "free": rf"{_SIZE} (?:is )?free|Free \(according to CUDA\): {_SIZE}",
    "allocated": rf"{_SIZE} is allocated by PyTorch|{_SIZE} already allocated|Currently allocated *: {_SIZE}",
    "unused": rf"{_SIZE} is reserved by PyTorch but unallocated",
    "reserved": rf"{_SIZE} reserved in total",
    "allowed": rf"{_SIZE} allowed;",
}
_GPU_WORDS = re.compile(
    r"CUDA out of memory|would exceed allowed memory|Allocation on device|(CUBLAS|CUDNN|CUSOLVER)_STATUS_ALLOC_FAILED"
    r"|(CUDA (driver )?error|\[CUDA\]|cuda\w+ failed): out of memory|Cuda failure (\d+ )?'out of memory'"
    r"|Failed to CUDA [cm]alloc"
)
_HOST_WORDS = re.compile(r"DefaultCPUAllocator: |std::bad_alloc|unable to mmap .*Cannot allocate memory")
_SHARED_WORDS = re.compile(
    r"unable to .*</torch_.*(No space left|Success)|Error while creating shared memory segment"
    r"|failed to extend /dev/shm/"
)
_LOCKED_WORDS = re.compile(r"Call to ibv_(reg|create)_\w+ failed(?! with error (?!Cannot allocate memory))")
# The share of a GPU from which it is worth naming what holds it.
_NOTABLE = 0.1
_USE_LESS = "lower the batch size or the sequence length, or use mixed precision, activation checkpointing or FSDP."


def is_lack(error: BaseException) -> bool:
    return _wording_for(error) is not None


def describe(failure: Failure, who: str, error: BaseException) -> Failure | None:
    """Not for an exception that came while a lack of memory was handled: code often recovers from one."""
    for link in chain(error, only_causes=True):
        if wording := _wording_for(link):
            # The figures differ from rank to rank, and the fault is the same.
            return wording(replace(failure, symptom=wording.__name__.strip("_")), who, read(link))
    return None


def _wording_for(error: BaseException) -> Callable[[Failure, str, Raised], Failure] | None:
    raised = read(error)
    if isinstance(error, RuntimeError):
        kinds = ((_SHARED_WORDS, _shared), (_LOCKED_WORDS, _locked), (_GPU_WORDS, _gpu), (_HOST_WORDS, _host))
        if wording := next((wording for words, wording in kinds if words.search(raised.text)), None):
            return wording
    # An OSError from a DataLoader worker has lost all but its text.
    if isinstance(error, OSError) and raised.text.startswith(f"[Errno {errno.ENOSPC}]"):
        modules = [frame.f_globals.get("__name__") for frame, _ in frames_of(error)[:1]]
        if memory_wording.SHARED in raised.text or modules == ["multiprocessing.synchronize"]:
            return _shared
    is_refused = isinstance(error, OSError) and raised.text.startswith(f"[Errno {errno.ENOMEM}]")
    return _host if is_refused or isinstance(error, MemoryError) or raised.name.endswith("ArrayMemoryError") else None


def _gpu(failure: Failure, who: str, raised: Raised) -> Failure:
    said = {
        name: found[found.lastindex or 0]
        for name, words in _GPU_FIGURES.items()
        if (found := re.search(words, raised.text))
    }
    size = {name: float(text.split()[0]) * _UNITS[text.split()[1]] for name, text in said.items()}
    if not {"asked", "total", "free", "allocated"} <= said.keys():
        remedy = f"{_USE_LESS} If the GPU was full from the start, look for other processes on it."
        summary = f"{who} is out of memory on its GPU: {raised}{_last_error(raised)}"
        return replace(failure, summary=summary, remedy=remedy, hardware_suspected=True)
    unused = size.get("unused", size.get("reserved", size["allocated"]) - size["allocated"])
    elsewhere = size["total"] - size["free"] - size["allocated"] - unused
    gpu = re.search(r"(?:GPU|device) (\d+)", raised.text)
    summary = (
        f"{who} raised {raised.name}: CUDA out of memory. It asked for {said['asked']}, and "
        f"{f'GPU {gpu[1]}' if gpu else 'its GPU'} had {said['free']} free of {said['total']}, with "
        f"{said['allocated']} in this rank's tensors."
    )
    remedy, is_shared = _USE_LESS, elsewhere > max(3 * _NOTABLE * size["total"], 2 * 2**30)
    if size["asked"] > size["total"]:
        remedy = "one tensor is larger than the GPU. Check its shape, or compute it in parts."
    elif (
        "allowed" in size
        and size["allocated"] + unused + size["asked"] > size["allowed"]
        and size["free"] > size["asked"]
    ):
        remedy = f"the rank may use only {said['allowed']}. Raise its `per_process_memory_fraction`, or {remedy}"
    elif is_shared:
        remedy = (
            f"{in_units(elsewhere)} is held by other processes or libraries. Give each rank its own GPU, with "
            f"`torch.cuda.set_device(LOCAL_RANK)` and a `map_location` for `torch.load`. Otherwise {remedy}"
        )
    elif unused > max(size["asked"], _NOTABLE * size["total"]):
        remedy = (
            f"{in_units(unused)} is reserved but in fragments. Set "
            f"PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or {remedy}"
        )
    return replace(failure, summary=summary, remedy=remedy, hardware_suspected=is_shared)


def _host(failure: Failure, who: str, raised: Raised) -> Failure:
    summary = f"{who} is out of memory on the host: {raised}"
    if asked := re.search(r"tried to allocate (\d+) bytes", raised.text):
        size = f"{in_units(int(asked[1]))} ({asked[1]} bytes)"
        summary = f"{who} is out of memory on the host: DefaultCPUAllocator was asked for {size}."
    remedy = f"check the size that was asked for. If it is right, {memory_wording.for_host_memory()}"
    return replace(failure, summary=summary, remedy=remedy)


def _shared(failure: Failure, who: str, raised: Raised) -> Failure:
    summary = f"{who} is out of shared memory: {raised}{_last_error(raised)}"
    return replace(failure, summary=summary, remedy=memory_wording.for_shared_memory(), hardware_suspected=False)


def _locked(failure: Failure, who: str, raised: Raised) -> Failure:
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    remedy = "the memlock limit is already unlimited, so check the node's RDMA driver and its GPUDirect module."
    if limit != resource.RLIM_INFINITY:
        remedy = (
            f"the memlock limit (`ulimit -l`) is {in_units(limit)}. Give the container the IPC_LOCK capability, "
            "or raise that limit in the node's container runtime."
        )
    summary = f"{who} could not lock memory for RDMA: {raised}{_last_error(raised)}"
    return replace(failure, summary=summary, remedy=remedy, hardware_suspected=False)


def _last_error(raised: Raised) -> str:
    """torch gives NCCL's own reason on a later line."""
    reason = raised.text.partition("Last error:")[2].strip().partition("\n")[0]
    return f" Last error: {reason}" if reason and reason not in raised.first_line else ""

"""Whose fault an exception is. The texts have the shapes that torch, NCCL and Horovod give them."""

from types import SimpleNamespace

import pytest
import torch
from torch.distributed import DistBackendError, DistNetworkError

from flytekitplugins.multigpu.rank import errors

CUDA_ADVICE = (
    "\nCUDA kernel errors might be asynchronously reported at some other API call, so the stacktrace below might be "
    "incorrect.\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1\n"
    "Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.\n"
)
PEER_GONE = "remote process exited or there was a network error"


class HorovodInternalError(RuntimeError):
    pass


def describe(error):
    return errors.describe(SimpleNamespace(rank=1, pod="pod"), error, None)


def cuda(text):
    return torch.AcceleratorError(f"CUDA error: {text}{CUDA_ADVICE}")


def nccl(code, last_error):
    text = {"ncclSystemError": "unhandled system error", "ncclRemoteError": PEER_GONE}.get(code, "unhandled cuda error")
    return DistBackendError(
        f"NCCL error in: /pytorch/torch/csrc/distributed/c10d/NCCLUtils.cpp:93, {text} (run with NCCL_DEBUG=INFO for "
        f"details), NCCL version 2.29.7\n{code}: A call failed. \nLast error:\n{last_error}"
    )


def chained(error, **links):
    for name, link in links.items():
        setattr(error, f"__{name}__", link)
    return error


@pytest.mark.parametrize(
    ("error", "role", "restartable"),
    [
        (RuntimeError("[gloo/transport/tcp/pair.cc:544] Connection closed by peer"), "bystander", True),
        (DistNetworkError("Failed to recv"), "bystander", True),
        (DistBackendError("NCCL error: ncclRemoteError"), "bystander", True),
        (nccl("ncclRemoteError", "socketProgress: Connection closed by remote peer node-2<4711>"), "bystander", True),
        (nccl("ncclSystemError", "socketStartConnect: Connect to 10.0.0.2<4711> failed"), "bystander", True),
        (RuntimeError(f"NCCL Error 6: {PEER_GONE}"), "bystander", True),
        (HorovodInternalError(f"NCCL async error: {PEER_GONE}"), "bystander", True),
        (ValueError(f"the step failed: {PEER_GONE}"), "bystander", True),
        (DistBackendError("NCCL error: ncclUnhandledCudaError: uncorrectable ECC error"), "cause", True),
        (DistBackendError("NCCL error: ncclInvalidUsage: Duplicate GPU detected"), "cause", False),
        (RuntimeError("upload failed: [Errno 104] Connection reset by peer"), "cause", False),
        (RuntimeError("Distributed package doesn't have NCCL built in"), "cause", False),
        (ValueError("no column 'CUDA error: count'"), "cause", False),
    ],
)
def test_only_a_lost_peer_makes_a_bystander(error, role, restartable):
    failure = describe(error)
    assert (failure.role, failure.restartable) == (role, restartable)


@pytest.mark.parametrize(
    "error",
    [
        cuda("uncorrectable ECC error encountered"),
        cuda("uncorrectable NVLink error detected during the execution"),
        cuda("Invalid access of peer GPU memory over nvlink or a hardware error"),
        cuda("unspecified launch failure"),
        cuda("system not yet initialized"),
        cuda("unknown error"),
        cuda("an illegal memory access was encountered"),
        RuntimeError("CUDA driver error: unknown error"),
        RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm( handle, opa, opb, m)`"),
        RuntimeError("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"),
        RuntimeError("NCCL Error 1: unhandled cuda error (run with NCCL_DEBUG=INFO for details)"),
        HorovodInternalError("ncclAllReduce failed: unhandled cuda error"),
        HorovodInternalError("NCCL async error: unhandled cuda error"),
        nccl("ncclUnhandledCudaError", "Cuda failure 214 'uncorrectable ECC error encountered'"),
        chained(ValueError("step 7 failed"), context=cuda("unspecified launch failure")),
    ],
)
def test_a_device_error_is_restarted_after_thorough_checks(error):
    failure = describe(error)
    assert failure.role == "cause" and failure.restartable and failure.recoverable and failure.hardware_suspected
    assert ("usually a bug" in failure.remedy) == ("illegal memory" in str(error))


@pytest.mark.parametrize(
    ("error", "remedy"),
    [
        (cuda("device-side assert triggered"), "CUDA_LAUNCH_BLOCKING=1"),
        (nccl("ncclUnhandledCudaError", "Cuda failure 710 'device-side assert triggered'"), "out of range"),
        (cuda("invalid device ordinal"), "LOCAL_RANK"),
        (cuda("no kernel image is available for execution on the device"), "architecture"),
    ],
)
def test_a_device_error_that_is_a_bug_is_final(error, remedy):
    failure = describe(error)
    assert not failure.restartable and not failure.recoverable and remedy in failure.remedy


@pytest.mark.parametrize(
    ("last_error", "remedy"),
    [
        ("Error while creating shared memory segment /dev/shm/nccl-Xq3a1B (size 9637888)", "shared_memory="),
        (
            "Error: failed to extend /dev/shm/nccl-Xq3a1B to 4096 bytes, error: No space left on device (28)",
            "shared_memory=",
        ),
        ("Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory", "memlock"),
        ("Call to ibv_create_cq failed with error Cannot allocate memory", "memlock"),
    ],
)
def test_nccls_local_errors_are_not_the_networks(last_error, remedy):
    failure = describe(nccl("ncclSystemError", last_error))
    assert (failure.role, failure.restartable) == ("cause", False)
    assert last_error in failure.summary and remedy in failure.remedy


def out_of_memory(asked="2.00 GiB", free="1.06 GiB", allocated="76.50 GiB", unused="512.00 MiB", middle=""):
    return torch.OutOfMemoryError(
        f"CUDA out of memory. Tried to allocate {asked}. GPU 3 has a total capacity of 79.15 GiB of which {free} is "
        f"free. Including non-PyTorch memory, this process has 78.08 GiB memory in use. {middle}Of the allocated "
        f"memory {allocated} is allocated by PyTorch, and {unused} is reserved by PyTorch but unallocated. If "
        "reserved but unallocated memory is large try setting PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
    )


@pytest.mark.parametrize(
    "error",
    [
        out_of_memory(),
        RuntimeError(str(out_of_memory()).replace("capacity", "capacty")),
        RuntimeError(
            str(out_of_memory()).replace(
                "and 512", "with 1.00 GiB allocated in private pools (e.g., CUDA Graphs), and 512"
            )
        ),
        RuntimeError(
            "CUDA out of memory. Tried to allocate 2.00 GiB (GPU 3; 79.15 GiB total capacity; 76.50 GiB already "
            "allocated; 1.06 GiB free; 77.00 GiB reserved in total by PyTorch)"
        ),
        torch.OutOfMemoryError(
            "Allocation on device 3 would exceed allowed memory. (out of memory)\nCurrently allocated     : 76.50 GiB\n"
            "Requested               : 2.00 GiB\nDevice limit            : 79.15 GiB\n"
            "Free (according to CUDA): 1.06 GiB"
        ),
        chained(RuntimeError("step 7 failed"), cause=out_of_memory()),
    ],
)
def test_a_full_gpu_is_named_with_its_figures(error):
    failure = describe(error)
    assert "CUDA out of memory. It asked for 2.00 GiB, and GPU 3 had 1.06 GiB free of 79.15 GiB" in failure.summary
    assert "76.50 GiB" in failure.summary and failure.remedy.startswith("lower the batch size")
    assert not failure.restartable and not failure.recoverable


@pytest.mark.parametrize(
    ("error", "remedy"),
    [
        (out_of_memory(allocated="60.00 GiB", unused="17.00 GiB"), "17.0 GiB is reserved but in fragments"),
        (out_of_memory(allocated="10.00 GiB"), "67.6 GiB is held by other processes"),
        (out_of_memory(asked="900.00 GiB"), "larger than the GPU"),
        (out_of_memory(free="39.00 GiB", allocated="39.00 GiB", middle="39.57 GiB allowed; "), "only 39.57 GiB"),
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU "), "batch size"),
        (cuda("out of memory"), "other processes"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), "batch size"),
        (nccl("ncclUnhandledCudaError", "Cuda failure 2 'out of memory'"), "batch size"),
        (nccl("ncclUnhandledCudaError", "Failed to CUDA calloc 10485760 bytes"), "batch size"),
        (chained(NameError("retry"), context=out_of_memory()), "fix the error"),
    ],
)
def test_the_figures_choose_the_remedy(error, remedy):
    failure = describe(error)
    assert remedy in failure.remedy and (failure.role, failure.restartable) == ("cause", False)

"""`gpu-copy`, `triton`, and what `all-reduce` excuses. torch's own operations run, with the CPU in each GPU's place."""

import sysconfig

import pytest
import torch
from torch.overrides import TorchFunctionMode

from flytekitplugins.multigpu.health.checks import all_reduce, gpu_copy, nvml
from flytekitplugins.multigpu.health.checks.base import Context
from flytekitplugins.multigpu.health.checks.worker import run_built_in

pytestmark = pytest.mark.usefixtures("nvml_library")


class FourGpus(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.copies = []
        self.faults = {}
        """What becomes of the data on a link."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if device := (kwargs or {}).get("device"):
            tensor = function(*args, **{**kwargs, "device": "cpu"})
            tensor.home = device
            return tensor
        if function is torch.Tensor.to:
            self.copies.append(link := (args[0].home, args[1]))
            self.last = self.faults.get(link, torch.clone)(args[0])
            return self.last
        return function(*args, **(kwargs or {}))


@pytest.fixture
def cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with FourGpus() as mode:
        yield mode


def copy(**context):
    return run_built_in("gpu-copy", Context(**context))


def test_every_gpu_sends_and_receives_and_none_has_over_two_peers(cuda):
    assert copy().status == "pass" and len(cuda.copies) == 8
    assert gpu_copy.neighbours(2) == [("cuda:0", "cuda:1"), ("cuda:1", "cuda:0")]
    links = gpu_copy.neighbours(16)
    for device in (f"cuda:{index}" for index in range(16)):
        assert [[link[end] for link in links].count(device) for end in (0, 1)] == [2, 2]


@pytest.mark.parametrize("fault", ["zeros", "never arrives"])
def test_a_link_that_loses_data_is_named(cuda, fault):
    cuda.faults["cuda:2", "cuda:1"] = torch.zeros_like if fault == "zeros" else lambda _: cuda.last
    finding = copy()
    assert finding.status == "fail" and "from cuda:2 to cuda:1" in finding.reason and "IOMMU" in finding.remedy
    assert copy(tolerant=True, ranks=4).status == "warn"
    assert copy(tolerant=True, ranks=1).status == "skipped"


@pytest.mark.parametrize(
    "name, value, status",
    [
        ("NCCL_P2P_DISABLE", "1", "skipped"),
        ("NCCL_P2P_LEVEL", "LOC", "skipped"),
        ("NCCL_P2P_LEVEL", "NVL", "warn"),
        ("NCCL_P2P_DISABLE", "0", "fail"),
    ],
)
def test_a_site_that_keeps_nccl_off_such_links_keeps_its_nodes(cuda, monkeypatch, name, value, status):
    cuda.faults["cuda:0", "cuda:1"] = torch.zeros_like
    monkeypatch.setenv(name, value)
    assert copy().status == status


@pytest.mark.parametrize(
    "code, text, status",
    [
        (220, "uncorrectable NVLink error detected during the execution", "fail"),
        (226, "Invalid access of peer GPU memory over nvlink or a hardware error", "fail"),
        (711, "peer mapping resources exhausted", "warn"),
        (2, "out of memory", "warn"),
    ],
)
def test_only_an_error_of_the_hardware_fails_the_pod(cuda, code, text, status):
    def raising(_):
        error = torch.AcceleratorError(f"CUDA error: {text}\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1")
        error.error_code = code
        raise error

    cuda.faults["cuda:3", "cuda:0"] = raising
    finding = copy()
    assert finding.status == status and finding.reason.endswith(text)


def test_one_gpu_has_nobody_to_copy_to(cuda, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert copy().status == "skipped" and cuda.copies == []


def test_triton_needs_a_compiler_and_pythons_headers(tmp_path, monkeypatch):
    def triton():
        nvml.visible.cache_clear()
        return run_built_in("triton", Context(ranks=2))

    monkeypatch.delenv("CC", raising=False)
    assert triton().status == "pass"
    with monkeypatch.context() as patch:
        patch.setattr(sysconfig, "get_path", lambda _: str(tmp_path))
        assert triton().status == "warn" and "Python.h" in triton().reason
    monkeypatch.setenv("PATH", "")
    assert triton().status == "warn" and "neither gcc nor clang" in triton().reason
    monkeypatch.setenv("CC", "ccache gcc")
    assert "'ccache gcc' cannot be run" in triton().reason
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert triton().status == "skipped"
    assert run_built_in("triton", Context()).status == "warn"  # As in an image's build.


@pytest.mark.parametrize(
    "last_error, excused",
    [
        ("Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 1a000", True),
        ("Multiple Ranks are using the same GPU/Partition. Set NCCL_MULTI_RANK_GPU_ENABLE=1 to enable this", True),
        ("socketPollConnect: connect returned Connection refused", False),
    ],
)
def test_pods_that_share_a_gpu_are_excused_from_the_all_reduce(last_error, excused):
    text = f"NCCL error in: NCCLUtils.cpp:94, invalid usage, NCCL version 2.30.7\nLast error:\n{last_error}"
    assert all_reduce.judge(torch.distributed.DistBackendError(text)).skipped == excused


def test_an_old_torch_is_no_fault_of_the_node():
    assert all_reduce.judge(NotImplementedError("The libuv TCPStore backend does not support")).skipped

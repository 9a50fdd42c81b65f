"""Runs only where there are GPUs, and takes them for healthy and idle."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from flytekitplugins.multigpu import ElasticTorch
from flytekitplugins.multigpu.health.checks import nvml, xid
from flytekitplugins.multigpu.health.checks.base import Context
from flytekitplugins.multigpu.health.checks.worker import run_built_in

pytestmark = pytest.mark.skipif(torch.cuda.device_count() == 0, reason="needs a GPU")


def test_doctor_finds_them_healthy():
    command = [Path(sys.executable).with_name("flyte-multigpu"), "doctor", "--json", "--ranks=1"]
    report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    findings = {finding["check"]: finding for finding in report["findings"]}
    assert {findings[name]["status"] for name in ("gpu-present", "gpu-count", "matmul")} == {"pass"}
    assert "cuda:0" in findings["matmul"]["reason"]


def test_nvml_and_cuda_see_the_same_devices():
    cuda = {str(torch.cuda.get_device_properties(index).uuid) for index in range(torch.cuda.device_count())}
    assert {gpu.uuid[len("GPU-") :] for gpu in nvml.visible()} == cuda
    assert xid.Events().wait(0.1) is None


def test_memory_in_use_is_seen():
    before = {"gpu-memory": run_built_in("gpu-memory", Context(settle_timeout=0)).observed}
    held = torch.empty(2**30, dtype=torch.uint8, device="cuda")
    assert run_built_in("gpu-memory", Context(settle_timeout=0, first_seen=before)).status in ("warn", "fail")
    del held


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_pods_all_reduce_with_nccl(jobs):
    from devcluster import PodPlan

    def nothing() -> int:
        return 1

    jobs.cluster_options["isolate"] = False
    plans = {f"worker-{index}": PodPlan(env={"CUDA_VISIBLE_DEVICES": str(index)}) for index in range(2)}
    job = jobs.start(nothing, ElasticTorch(nnodes=2), plans=plans)
    assert job.result() == 1
    assert "all-reduce is skipped" not in job.logs()

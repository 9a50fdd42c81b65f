"""NVML, the CUDA driver and the checks of one pod, on real GPUs."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

from devcluster.waiting import wait_until
from flytekitplugins.multigpu.hangs.agent import gpu_probe
from flytekitplugins.multigpu.health.checks import catalogue, nvml, xid
from flytekitplugins.multigpu.health.checks.base import Context
from flytekitplugins.multigpu.health.checks.worker import run_built_in

pytestmark = pytest.mark.usefixtures("gpu_count")

BUSY = """
import torch
held = torch.empty(2**30, dtype=torch.uint8, device="cuda")
matrix = torch.ones(4096, 4096, device="cuda")
print("busy", flush=True)
while True:
    (matrix @ matrix).sum().item()
"""


def python(script):
    result = subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(result.stdout.splitlines()[-1])


@contextlib.contextmanager
def busy_gpu():
    with subprocess.Popen([sys.executable, "-c", BUSY], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "busy\n"
            yield
        finally:
            process.kill()


@pytest.fixture(autouse=True)
def real_nvml():
    nvml.visible.cache_clear()


@pytest.fixture(scope="module")
def doctor():
    """Called on first use, so that nothing runs where there is no GPU."""
    findings = {}

    def finding(check):
        if not findings:
            command = [Path(sys.executable).with_name("flyte-multigpu"), "doctor", "--json", "--ranks=1"]
            report = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)
            findings.update({each["check"]: each for each in report["findings"]})
        return findings[check]

    return finding


@pytest.mark.parametrize(
    "check", [each.name for each in catalogue.BUILT_IN if each.uses != "host"] + ["infiniband", "nccl-network"]
)
def test_a_healthy_node_passes(doctor, check, gpu_count):
    status, reason = doctor(check)["status"], doctor(check)["reason"]
    if check in ("gpu-present", "gpu-count", "matmul"):
        assert status == "pass", reason
    if check == "matmul":
        assert f"cuda:{gpu_count - 1}" in reason
    assert status != "fail" and "Error" not in reason, reason  # A check that breaks only warns.
    if status != "pass":
        pytest.skip(f"it {'warns' if status == 'warn' else 'is skipped'} here: {reason}")


def test_nvml_and_cuda_number_the_gpus_alike():
    try:
        gpus = nvml.in_cudas_order()
    except nvml.UnknownOrder as reason:
        pytest.skip(str(reason))
    if any(gpu.is_mig for gpu in gpus):
        pytest.skip("CUDA does not list every MIG instance")
    uuids = python(
        "import json, torch\n"
        "print(json.dumps([str(torch.cuda.get_device_properties(n).uuid) for n in range(torch.cuda.device_count())]))"
    )
    assert [gpu.uuid.removeprefix("GPU-") for gpu in gpus] == uuids


def test_an_idle_gpu_reports_no_xid():
    assert xid.Events().wait(0.5) is None


def test_memory_in_use_is_seen_and_then_seen_to_drain():
    first = run_built_in("gpu-memory", Context(settle_timeout=0))
    if first.status == "skipped":
        pytest.skip(first.reason)
    first_seen = {"gpu-memory": first.observed}
    with busy_gpu():
        assert "in use" in run_built_in("gpu-memory", Context(settle_timeout=0, first_seen=first_seen)).reason
    assert run_built_in("gpu-memory", Context("round-end", settle_timeout=60, first_seen=first_seen)).status == "pass"


def test_work_on_a_gpu_is_seen():
    if reason := gpu_probe.look().unreadable:
        pytest.skip(reason)
    with busy_gpu():
        wait_until(lambda: gpu_probe.look().count or None, 60, lambda: "NVML shows no GPU as busy.")


def test_the_fork_guard_sees_the_driver_start_and_does_not_start_it():
    states = python(
        "import json, torch\n"
        "from flytekitplugins.multigpu.system import cuda_state\n"
        "before = [cuda_state.has_started(), cuda_state.torch_refuses_forks(), cuda_state.has_started()]\n"
        "torch._C._cuda_getDeviceCount()\n"  # What is_available() calls, unless it is told to ask NVML.
        "print(json.dumps([before, cuda_state.has_started()]))"
    )
    assert states == [[False, False, False], True]

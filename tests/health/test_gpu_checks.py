"""The NVML checks, on the real nvidia-ml-py over a fake library."""

import threading

import pynvml
import pytest

from flytekitplugins.multigpu.hangs.agent import gpu_probe
from flytekitplugins.multigpu.health.checks import catalogue, nvml, xid
from flytekitplugins.multigpu.health.checks.base import Context
from flytekitplugins.multigpu.health.checks.worker import run_built_in
from health.fake_nvml import GIB

FIRST, SECOND = "GPU-0000aaaa", "GPU-1111aaaa"
pytestmark = pytest.mark.usefixtures("nvml_library")


def findings(**context):
    nvml.visible.cache_clear()
    return {
        check.name: run_built_in(check.name, Context(**{"settle_timeout": 0, **context})) for check in catalogue.NVML
    }


def complaints(**context):
    return {name: f.status for name, f in findings(**context).items() if f.status in ("warn", "fail")}


def baseline():
    return {name: finding.observed for name, finding in findings().items()}


def visible():
    nvml.visible.cache_clear()
    return [gpu.uuid for gpu in nvml.visible()]


def test_healthy_gpus_pass_every_check():
    assert {finding.status for finding in findings(ranks=2).values()} == {"pass"}


@pytest.mark.parametrize(
    "fault, check, at_start, during_the_run, words",
    [
        ({"action": pynvml.NVML_GPU_RECOVERY_ACTION_GPU_RESET}, "gpu-recovery", "fail", "fail", "needs a reset"),
        ({"action": pynvml.NVML_GPU_RECOVERY_ACTION_NODE_REBOOT}, "gpu-recovery", "fail", "fail", "reboot"),
        ({"action": pynvml.NVML_GPU_RECOVERY_ACTION_DRAIN_AND_RESET}, "gpu-recovery", "fail", "warn", "drained"),
        ({"ecc": 2}, "gpu-ecc", "warn", "fail", "uncorrected ECC"),
        ({"remap_pending": 1}, "gpu-remapping", "fail", "warn", "until a reset"),
        ({"remap_failed": 1}, "gpu-remapping", "fail", "warn", "could not remap"),
        (
            {"pages_pending": 1, "errors": {"nvmlDeviceGetRemappedRows": "NOT_SUPPORTED"}},
            *("gpu-remapping", "fail", "warn", "until a reset"),
        ),
        ({"throttle": pynvml.nvmlClocksEventReasonHwThermalSlowdown}, "gpu-throttling", "warn", "warn", "heat"),
        (
            {"throttle": 0x80, "errors": {"nvmlDeviceGetCurrentClocksEventReasons": "FUNCTION_NOT_FOUND"}},
            *("gpu-throttling", "warn", "warn", "power brake"),
        ),
        ({"links": 16}, "nvlink", "warn", "warn", "16 NVLinks"),
        ({"errors": {"nvmlDeviceGetTotalEccErrors": "CORRUPTED_INFOROM"}}, "gpu-ecc", "warn", "warn", "infoROM"),
        ({"errors": {"nvmlDeviceGetTotalEccErrors": "RESET_REQUIRED"}}, "gpu-ecc", "fail", "fail", "restart"),
    ],
)
def test_a_fault_is_found_on_the_gpu_that_has_it(gpus, fault, check, at_start, during_the_run, words):
    first_seen = baseline()
    gpus.change(1, **fault)
    assert complaints() == {check: at_start}
    assert complaints(occasion="run", first_seen=first_seen) == {check: during_the_run}
    reason = findings()[check].reason
    assert words in reason and SECOND in reason and FIRST not in reason


@pytest.mark.parametrize(
    "harmless",
    [
        {"throttle": pynvml.nvmlClocksEventReasonSwPowerCap | pynvml.nvmlClocksEventReasonGpuIdle},
        {"action": 77, "field_return": pynvml.NVML_ERROR_NOT_SUPPORTED},
        {"used": 400 * 2**20},
        {"links": None, "name": "NVIDIA L40S"},
        {"links": 0, "mig": [{"uuid": "MIG-ours", "used": 0}]},
        {"errors": {"nvmlDeviceGetMemoryInfo_v2": "FUNCTION_NOT_FOUND", "nvmlDeviceGetMigMode": "NOT_SUPPORTED"}},
        {"errors": {"nvmlDeviceGetTotalEccErrors": "NOT_SUPPORTED", "nvmlDeviceGetFieldValues": "NO_PERMISSION"}},
        {"errors": {"*": "NO_PERMISSION"}},
    ],
)
def test_what_is_no_fault(gpus, harmless):
    gpus.change(1, **harmless)
    assert complaints() == {}


@pytest.mark.parametrize("error", ["LIBRARY_NOT_FOUND", "DRIVER_NOT_LOADED"])
def test_without_a_driver_everything_is_skipped(gpus, error):
    gpus.change(errors={"nvmlInitWithFlags": error})
    assert {finding.status for finding in findings(ranks=8).values()} == {"skipped"}


def test_a_broken_driver_fails_only_a_pod_that_was_given_gpus(gpus, monkeypatch):
    gpus.change(errors={"nvmlInitWithFlags": "LIB_RM_VERSION_MISMATCH"})
    assert complaints() == {"gpu-present": "warn"}
    monkeypatch.setenv("NVIDIA_VISIBLE_DEVICES", FIRST)
    assert complaints() == {"gpu-present": "fail"}


@pytest.mark.parametrize("error", ["GPU_IS_LOST", "UNKNOWN"])
def test_a_lost_gpu_matters_only_if_the_ranks_would_see_it(gpus, monkeypatch, error):
    gpus.change(1, errors={"*": error})
    assert complaints() == {"gpu-present": "fail"}
    for devices, expected in [("0", {}), (FIRST, {}), (SECOND, {"gpu-present": "fail"})]:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", devices)
        assert complaints() == expected


def test_gpus_are_matched_by_uuid_when_one_vanishes(gpus, monkeypatch):
    gpus.change(1, ecc=5)
    first_seen = baseline()
    gpus.change(gpus=gpus.state["gpus"][1:])
    assert complaints(first_seen=first_seen) == {"gpu-present": "fail", "gpu-ecc": "warn"}
    monkeypatch.setenv("NVIDIA_VISIBLE_DEVICES", f"{FIRST},{SECOND}")
    assert findings()["gpu-present"].reason == f"{FIRST} is gone"
    gpus.change(gpus=[])
    assert complaints() == {"gpu-present": "fail"}


def test_an_nvlink_that_went_down_fails_the_next_round(gpus):
    first_seen = baseline()
    gpus.change(0, links=0)
    assert complaints(occasion="again", first_seen=first_seen) == {"nvlink": "fail"}


@pytest.mark.parametrize(
    "devices, expected",
    [("1,0", [SECOND, FIRST]), ("GPU-11", [SECOND]), ("0,7,1", [FIRST]), ("0,-1,1", [FIRST]), ("1, 1", [SECOND])],
)
def test_cuda_visible_devices(monkeypatch, devices, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", devices)
    assert visible() == expected


def test_count_against_the_ranks(monkeypatch):
    assert complaints(ranks=3) == {"gpu-count": "fail"}
    assert complaints(ranks=3, tolerant=True) == {"gpu-count": "warn"}
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert {finding.status for finding in findings(ranks=3).values()} == {"skipped"}


def test_unlike_gpus_are_not_guessed_at_by_number(gpus, monkeypatch):
    gpus.change(0, name="NVIDIA T400", remap_failed=1)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert complaints() == {}
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert complaints() == {"gpu-remapping": "fail"}


def test_mig_instances_have_their_own_memory_and_their_boards_health(gpus, monkeypatch):
    gpus.change(0, mig=[{"uuid": "MIG-busy", "used": 70 * GIB}, {"uuid": "MIG-ours", "used": 0}])
    assert visible() == ["MIG-busy", "MIG-ours", SECOND]
    assert complaints() == {"gpu-memory": "fail"}
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-ours")
    assert complaints(ranks=1) == {}
    first_seen = baseline()
    gpus.change(0, action=1, ecc=1)
    assert complaints(first_seen=first_seen) == {"gpu-recovery": "fail", "gpu-ecc": "warn"}


def test_leftover_memory(gpus):
    gpus.change(0, used=3 * GIB)
    assert complaints() == {"gpu-memory": "warn"}
    assert complaints(occasion="round-end", first_seen=baseline()) == {}
    gpus.change(0, used=70 * GIB)
    assert complaints() == {"gpu-memory": "fail"}
    assert complaints(tolerant=True) == {"gpu-memory": "warn"}


@pytest.mark.parametrize("occasion, used", [("start", 70 * GIB), ("round-end", 3 * GIB)])
def test_memory_is_given_time_to_drain(gpus, occasion, used):
    gpus.change(1, used=used)
    threading.Timer(0.3, lambda: gpus.change(1, used=0)).start()
    assert complaints(occasion=occasion, settle_timeout=60) == {}


def test_only_the_nodes_own_xids_fail_it(gpus, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    nvml.visible.cache_clear()
    events = xid.Events()
    gpus.change(0, xids=[79])
    assert events.wait(0.05) is None
    gpus.change(1, xids=[13, 31, 43, 68, 45, 109, 63, 94, 48, 79])
    seen = [events.wait(30) for _ in range(10)]
    assert [finding.status for finding in seen] == ["warn"] * 8 + ["fail"] * 2
    assert all("not the node's fault" in finding.reason for finding in seen[:4])
    assert seen[-1].reason == f"GPU 1 ({SECOND}) reported Xid 79: it fell off the bus"


@pytest.mark.parametrize(
    "xids, status, clears_the_node",
    [
        ((46, 62, 110, 136, 140, 143, 155, 156, 158), "fail", False),
        ((48, 64, 74, 79, 95, 119, 120), "fail", False),
        ((13, 31, 43, 68), "warn", True),
        ((45, 63, 92, 94, 109, *range(144, 151), 154, 999), "warn", False),
    ],
)
def test_xids_are_classed_as_in_nvidias_catalogue(xids, status, clears_the_node):
    for finding in (xid.judge("GPU 0", number) for number in xids):
        assert (finding.status, "not the node's fault" in finding.reason) == (status, clears_the_node), finding
        assert finding.remedy or clears_the_node


def test_one_gpu_of_eight_with_no_nvlink_up_is_named(gpus):
    gpus.change(gpus=[gpus.healthy(index) for index in range(8)])
    gpus.change(5, links=0)
    assert complaints() == {"nvlink": "warn"}
    assert findings()["nvlink"].reason == "GPU 5 (GPU-5555aaaa) has 0 NVLinks up, and another has 18"


@pytest.mark.parametrize("links", [0, None], ids=["no-bridge", "unsupported"])
def test_gpus_that_all_lack_nvlink_are_healthy(gpus, links):
    for index in range(2):
        gpus.change(index, links=links)
    assert findings()["nvlink"].status == "skipped"


@pytest.mark.parametrize("occasion", ["start", "round-end"])
def test_memory_that_the_kernel_owns_fails_no_pod(gpus, occasion):
    gpus.change(0, name="NVIDIA GH200 480GB", used=70 * GIB, numa_node=1)
    assert complaints(occasion=occasion) == {"gpu-memory": "warn"}
    gpus.change(0, errors={"nvmlDeviceGetNumaNodeId": "FUNCTION_NOT_FOUND"})
    assert complaints(occasion=occasion) == {"gpu-memory": "fail"}


def test_an_unexpected_answer_warns_and_leaves_the_gpus_work_unknown(gpus):
    assert gpu_probe.look() == gpu_probe.GpusBusy()
    gpus.change(0, errors={"nvmlDeviceGetTotalEccErrors": "UNKNOWN", "nvmlDeviceGetUtilizationRates": "NOT_SUPPORTED"})
    assert run_built_in("gpu-ecc", Context()).status == "warn"
    assert "Not Supported" in gpu_probe.look().unreadable

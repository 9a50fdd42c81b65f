"""Stands in for libnvidia-ml.so below the real nvidia-ml-py, so that every name, constant and error is the real one.

Its state is a JSON file that is read at each call, so a test can break a GPU under a running job.
"""

import ctypes
import json
import os
import signal
import time
from pathlib import Path

import pynvml

GIB = 2**30
INSTANCES_PER_GPU = 8


class Gpus:
    """The test's side. `errors` maps a C function's name, or "*", to an NVML_ERROR_ name, "hang" or "crash"."""

    def __init__(self, directory, count=2):
        directory.mkdir()
        self.file = directory / "nvml.json"
        self.state = {"errors": {}, "gpus": [self.healthy(index) for index in range(count)]}
        self._save()
        (directory / "fake_nvml.py").write_text(Path(__file__).read_text())
        (directory / "sitecustomize.py").write_text(
            f"import fake_nvml, pynvml\npynvml.nvmlLib = fake_nvml.Library({str(self.file)!r})\n"
        )
        self.environment = {"PYTHONPATH": str(directory)}

    @staticmethod
    def healthy(index):
        return {
            "uuid": f"GPU-{index}{index}{index}{index}aaaa",
            "name": "NVIDIA H100",
            "used": 0,
            "links": 18,
            **dict.fromkeys(["action", "ecc", "remap_pending", "remap_failed", "pages_pending", "throttle"], 0),
            "field_return": 0,
            "bus": 0x1A + 0x10 * index,
            "numa_node": None,
            "mig": [],
            "xids": [],
            "errors": {},
        }

    def change(self, index=None, **values):
        (self.state if index is None else self.state["gpus"][index]).update(values)
        self._save()

    def _save(self):
        self.file.with_suffix(".new").write_text(json.dumps(self.state))
        self.file.with_suffix(".new").replace(self.file)


def _point(reference, number):
    ctypes.c_void_p.from_buffer(reference._obj).value = number


def _number(handle):
    return ctypes.cast(handle, ctypes.c_void_p).value - 1


class Library:
    def __init__(self, file):
        self._file = Path(file)
        self._delivered = {}

    def __getattr__(self, name):
        implementation = getattr(type(self), f"_{name.removeprefix('nvml')}", None)
        if implementation is None:
            raise AttributeError(name)

        def call(*arguments):
            self._state = json.loads(self._file.read_text())
            errors, arguments = dict(self._state["errors"]), list(arguments)
            if name == "nvmlDeviceGetHandleByIndex_v2":
                errors |= self._state["gpus"][arguments[0].value]["errors"]
            elif arguments and isinstance(arguments[0], pynvml.c_nvmlDevice_t):
                index, instance = divmod(_number(arguments[0]), INSTANCES_PER_GPU)
                gpu = self._state["gpus"][index]
                errors |= gpu["errors"]
                arguments[0] = {**(gpu["mig"][instance - 1] if instance else gpu), "index": index}
            error = errors.get(name) or errors.get("*")
            if error == "hang":
                time.sleep(3600)
            if error == "crash":
                os.kill(os.getpid(), signal.SIGSEGV)
            return getattr(pynvml, f"NVML_ERROR_{error}") if error else implementation(self, *arguments) or 0

        return call

    def _InitWithFlags(self, flags):
        pass

    def _DeviceGetCount_v2(self, count):
        count._obj.value = len(self._state["gpus"])

    def _DeviceGetHandleByIndex_v2(self, index, handle):
        _point(handle, index.value * INSTANCES_PER_GPU + 1)

    def _DeviceGetUUID(self, gpu, buffer, size):
        buffer.value = gpu["uuid"].encode()

    def _DeviceGetName(self, gpu, buffer, size):
        buffer.value = gpu["name"].encode()

    def _DeviceGetMigMode(self, gpu, current, pending):
        current._obj.value = pynvml.NVML_DEVICE_MIG_ENABLE if gpu["mig"] else pynvml.NVML_DEVICE_MIG_DISABLE

    def _DeviceGetMaxMigDeviceCount(self, gpu, count):
        count._obj.value = INSTANCES_PER_GPU - 1

    def _DeviceGetMigDeviceHandleByIndex(self, gpu, slot, handle):
        if slot.value >= len(gpu["mig"]):
            return pynvml.NVML_ERROR_NOT_FOUND
        _point(handle, gpu["index"] * INSTANCES_PER_GPU + slot.value + 2)

    def _DeviceGetMemoryInfo_v2(self, gpu, memory):
        if gpu.get("mig"):
            return pynvml.NVML_ERROR_NO_PERMISSION
        memory._obj.total, memory._obj.used = 80 * GIB, gpu["used"]

    _DeviceGetMemoryInfo = _DeviceGetMemoryInfo_v2

    def _DeviceGetFieldValues(self, gpu, count, values):
        (field,) = values._obj
        assert field.fieldId == pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION
        field.nvmlReturn, field.value.uiVal = gpu["field_return"], gpu["action"]

    def _DeviceGetTotalEccErrors(self, gpu, kind, counter, count):
        asked = (kind.value, counter.value)
        is_uncorrected_volatile = asked == (pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC)
        count._obj.value = gpu["ecc"] if is_uncorrected_volatile else 999

    def _DeviceGetRemappedRows(self, gpu, corrected, uncorrected, pending, failed):
        corrected._obj.value = uncorrected._obj.value = 3
        pending._obj.value, failed._obj.value = gpu["remap_pending"], gpu["remap_failed"]

    def _DeviceGetRetiredPagesPendingStatus(self, gpu, pending):
        pending._obj.value = gpu["pages_pending"]

    def _DeviceGetCurrentClocksEventReasons(self, gpu, reasons):
        reasons._obj.value = gpu["throttle"]

    _DeviceGetCurrentClocksThrottleReasons = _DeviceGetCurrentClocksEventReasons

    def _DeviceGetUtilizationRates(self, gpu, rates):
        rates._obj.gpu = gpu.get("utilisation", 0)

    def _DeviceGetNvLinkState(self, gpu, link, state):
        if gpu["links"] is None:
            return pynvml.NVML_ERROR_NOT_SUPPORTED
        if link >= 18:
            return pynvml.NVML_ERROR_INVALID_ARGUMENT
        state._obj.value = link < gpu["links"]

    def _DeviceGetNumaNodeId(self, gpu, node):
        """Only a GPU that is itself a NUMA node has one."""
        if gpu["numa_node"] is None:
            return pynvml.NVML_ERROR_NOT_SUPPORTED
        node._obj.value = gpu["numa_node"]

    def _DeviceGetPciInfo_v3(self, gpu, info):
        info._obj.domain, info._obj.bus, info._obj.device = gpu.get("domain", 0), gpu["bus"], 0

    def _EventSetCreate(self, events):
        _point(events, 1)

    def _DeviceRegisterEvents(self, gpu, kinds, events):
        if kinds.value & pynvml.nvmlEventTypeXidCriticalError:
            self._delivered[gpu["index"]] = 0

    def _EventSetWait_v2(self, events, data, milliseconds):
        deadline = time.monotonic() + milliseconds.value / 1000
        while time.monotonic() < deadline:
            for index, count in self._delivered.items():
                if xids := json.loads(self._file.read_text())["gpus"][index]["xids"][count:]:
                    self._delivered[index] += 1
                    data._obj.device = ctypes.cast(index * INSTANCES_PER_GPU + 1, pynvml.c_nvmlDevice_t)
                    data._obj.eventType, data._obj.eventData = pynvml.nvmlEventTypeXidCriticalError, xids[0]
                    return None
            time.sleep(0.05)
        return pynvml.NVML_ERROR_TIMEOUT

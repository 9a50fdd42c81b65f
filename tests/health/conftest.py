import subprocess

import pynvml
import pytest

from flytekitplugins.multigpu.health.checks import nvml
from health.fake_nvml import Gpus, Library


@pytest.fixture
def gpus(tmp_path):
    """Two healthy GPUs, for processes that are started with `gpus.environment`."""
    return Gpus(tmp_path / "gpus")


@pytest.fixture
def nvml_library(gpus, monkeypatch):
    """Shows `gpus` to this process."""
    monkeypatch.setattr(pynvml, "nvmlLib", Library(gpus.file))
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    for name in ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
        monkeypatch.delenv(name, raising=False)
    nvml.visible.cache_clear()
    yield
    nvml.visible.cache_clear()


@pytest.fixture
def shared_library(tmp_path):
    """Compiles C, in place of a library that only a GPU node has."""

    def build(name, source):
        command = ["gcc", "-shared", "-fPIC", f"-Wl,-soname,{name}", "-o", tmp_path / name, "-x", "c", "-"]
        subprocess.run(command, input=source, text=True, check=True)
        return str(tmp_path / name)

    return build

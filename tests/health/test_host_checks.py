"""The checks that need no GPU, and what becomes of a function that somebody supplies."""

import errno
import importlib.util
import os
import shutil
import sys
import tempfile
import types
import unittest
import warnings

import numpy
import pytest
import torch

from flytekitplugins.multigpu.health.checks import custom, stand_in
from flytekitplugins.multigpu.health.checks.base import Context
from flytekitplugins.multigpu.health.checks.worker import run_built_in


def test_matmul_notices_one_wrong_entry(monkeypatch):
    assert run_built_in("matmul", Context()).status == "pass"

    def faulty(left, right):
        product = left @ right
        product[3, 5] += 1
        return product

    monkeypatch.setattr(torch, "mm", faulty)
    finding = run_built_in("matmul", Context())
    assert finding.status == "fail" and "got 1 entries of a matrix product wrong" in finding.reason


def test_gpus_on_which_cuda_cannot_start(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert run_built_in("matmul", Context()).status == "fail"


def test_little_room_is_a_warning_and_none_a_failure(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=64 * 2**20))
    assert [run_built_in(name, Context()).status for name in ("disk", "shared-memory")] == ["warn", "warn"]

    def full(**_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", full)
    assert [run_built_in("disk", Context(occasion)).status for occasion in ("start", "run")] == ["fail", "warn"]


def test_a_blob_store_fails_for_a_refusal(tmp_path):
    store = tmp_path / "store"
    assert run_built_in("blob-store", Context(blob_prefix=str(store))).status == "pass"
    assert list(store.iterdir()) == []
    (store / "file").touch()
    assert run_built_in("blob-store", Context(blob_prefix=str(store / "file/x"))).status == "fail"


@pytest.mark.skipif(not importlib.util.find_spec("horovod"), reason="needs Horovod")
def test_horovod_for_another_torch(monkeypatch):
    assert run_built_in("horovod", Context()).status == "pass"
    monkeypatch.setattr(torch, "__version__", "9.9")
    assert run_built_in("horovod", Context()).status == "warn"
    monkeypatch.setitem(sys.modules, "horovod.torch.mpi_lib_v2", None)
    finding = run_built_in("horovod", Context())
    assert finding.status == "fail" and "torch 9.9 is installed" in finding.reason
    assert "install-horovod" in finding.remedy


def test_a_built_in_check_that_breaks_warns_with_the_trace(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", None)
    finding = run_built_in("disk", Context())
    assert finding.status == "warn" and "TypeError" in finding.reason and "disk.py" in finding.reason


def test_a_built_in_check_whose_package_is_absent_is_skipped(monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    monkeypatch.delitem(sys.modules, "flytekitplugins.multigpu.health.checks.gpu_present", raising=False)
    assert run_built_in("gpu-present", Context()).status == "skipped"


def test_a_module_that_insists_on_the_jobs_size_is_loaded(monkeypatch):
    def importing():
        assert os.environ["WORLD_SIZE"] == "8"
        return os.environ["LOCAL_RANK"]

    monkeypatch.setenv("WORLD_SIZE", "2")
    assert stand_in.load(importing, Context(ranks=4, pods=2, launcher="torch")) == "0"
    assert os.environ["WORLD_SIZE"] == "2" and "LOCAL_RANK" not in os.environ


def raising(error):
    def check():
        raise error

    return check


async def fails_when_awaited():
    raise OSError("no mount")


@pytest.mark.parametrize(
    "function, status",
    [
        (lambda: None, "pass"),
        (lambda: sys.exit(0), "pass"),
        (lambda: warnings.warn("old", DeprecationWarning, stacklevel=1), "pass"),
        (lambda: warnings.warn("nearly full", stacklevel=1), "warn"),
        (lambda: False, "fail"),
        (lambda: numpy.float32(1) > 2, "fail"),
        (lambda: torch.ones(()) > 2, "fail"),
        (lambda: torch.tensor([True, False]), "fail"),
        (lambda: (False, "no mount"), "fail"),
        (lambda: (answer for answer in (True, False)), "fail"),
        (lambda: torch.ones(2) > 0, "pass"),
        (lambda: True, "pass"),
        (lambda: 0, "pass"),
        (raising(unittest.SkipTest("no such device")), "skipped"),
        (raising(AssertionError()), "fail"),
        (raising(KeyboardInterrupt()), "fail"),
        (lambda: sys.exit("bad"), "fail"),
        (fails_when_awaited, "fail"),
    ],
)
def test_outcomes_of_a_supplied_check(function, status):
    assert custom.run(function).status == status

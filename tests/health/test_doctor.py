"""`flyte-multigpu doctor`, and through it the processes that checks run in."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

WITHOUT_TORCH = ("--skip=matmul", "--skip=gpu-copy", "--skip=horovod")
SITE_CHECKS = """
import os, subprocess, sys, time, warnings

def fine():
    print("noise")

def wary():
    warnings.warn("nearly full")

def hangs():
    with open("daemon", "w") as file:
        subprocess.run(["sh", "-c", "setsid sleep 600 & echo $!"], stdout=file)
    time.sleep(600)

def crashes():
    if os.fork() == 0:
        time.sleep(600)
    print("about to crash", flush=True)
    os.abort()

def needs(argument):
    pass
"""


@pytest.fixture
def doctor(tmp_path):
    (tmp_path / "site_checks.py").write_text(SITE_CHECKS)

    def run(*arguments, **variables):
        command = [Path(sys.executable).with_name("flyte-multigpu"), "doctor", *arguments]
        return subprocess.run(command, cwd=tmp_path, env={**os.environ, **variables}, capture_output=True, text=True)

    return run


def findings(result):
    return {finding["check"]: finding for finding in json.loads(result.stdout)["findings"]}


def test_a_table_and_the_exit_status(doctor, gpus):
    healthy = doctor(*WITHOUT_TORCH, "--ranks=2", **gpus.environment)
    assert healthy.returncode == 0 and "gpu-count       pass     2 visible" in healthy.stdout
    short = doctor(*WITHOUT_TORCH, "--ranks=4", **gpus.environment)
    assert short.returncode == 1 and "What to do: make the GPU limit" in short.stdout


def test_a_warning_counts_only_when_strict(doctor):
    arguments = (*WITHOUT_TORCH, "--check=site_checks:wary")
    assert [doctor(*arguments, *more).returncode for more in ([], ["--strict"])] == [0, 1]


def test_checks_that_hang_crash_or_cannot_be_loaded(doctor, tmp_path):
    paths = "site_checks.fine site_checks:hangs site_checks:crashes site_checks:needs absent:check"
    result = doctor(*WITHOUT_TORCH, "--json", "--timeout=5s", FLYTE_MULTIGPU_HEALTH_CHECKS=paths)
    found = findings(result)
    assert result.returncode == 1 and json.loads(result.stdout)["status"] == "fail"
    assert [found[path]["status"] for path in paths.split()] == ["pass", "fail", "fail", "fail", "fail"]
    assert found["site_checks:hangs"]["reason"] == "it did not end within 5 s"
    assert found["site_checks:crashes"]["reason"].startswith("its process was killed by SIGABRT\n")
    assert "about to crash" in found["site_checks:crashes"]["reason"]
    assert not psutil.pid_exists(int((tmp_path / "daemon").read_text()))


def test_a_driver_that_hangs_costs_one_deadline(doctor, gpus):
    gpus.change(errors={"nvmlInitWithFlags": "hang"})
    found = findings(doctor("--skip=horovod", "--json", "--timeout=2", **gpus.environment))
    assert found["gpu-present"]["status"] == "fail"
    assert found["gpu-ecc"]["reason"] == found["matmul"]["reason"] == "gpu-present hung"


def test_a_probe_that_crashes_does_not_take_the_others_with_it(doctor, gpus):
    gpus.change(0, errors={"nvmlDeviceGetTotalEccErrors": "crash"})
    result = doctor(*WITHOUT_TORCH, "--json", **gpus.environment)
    found = findings(result)
    assert (result.returncode, found["gpu-ecc"]["status"], found["gpu-remapping"]["status"]) == (0, "warn", "pass")


def test_mistakes(doctor):
    for result, words in [
        (doctor("--skip=gpu-eec"), "Did you mean 'gpu-ecc'?"),
        (doctor("--timeout=0"), "more than zero"),
        (doctor(FLYTE_MULTIGPU_CHECK_TIMEOUT="soon"), "FLYTE_MULTIGPU_CHECK_TIMEOUT"),
    ]:
        assert result.returncode == 2 and words in result.stderr

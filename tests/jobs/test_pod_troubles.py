"""Pods that are short of memory, that have no temporary directory, or that have used up Flyte's system retries."""

import logging
import os
import signal
from types import SimpleNamespace

import pytest

from flytekitplugins.multigpu import ElasticTorch, Guarded
from flytekitplugins.multigpu.health.agent.memory_warning import MemoryWarning
from flytekitplugins.multigpu.system import memory
from flytekitplugins.multigpu.system.logs import log
from harness import needs_root
from toolkit import wait_for

# Python would go on to /tmp and the working directory, which a test cannot make read-only.
ONLY_TMPDIR = "import os, tempfile\ntempfile._candidate_tempdir_list = lambda: [os.environ['TMPDIR']]\n"


def work() -> int:
    print("working")
    wait_for("done")
    return 1


def test_a_pod_warns_once_each_time_that_it_nears_its_memory_limit(tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr(memory, "_CGROUP", tmp_path)
    monkeypatch.setattr(log, "filters", [lambda record: warnings.append((record.levelno, record.getMessage()))])
    service = MemoryWarning(SimpleNamespace(identity=SimpleNamespace(name="worker-1")))
    limits = ["max", *6 * [100 << 30]]
    for limit, used, expected in zip(limits, [99, 89, 91, 85, 95, 50, 92], [0, 0, 1, 1, 1, 1, 2], strict=True):
        (tmp_path / "memory.max").write_text(f"{limit}\n")
        (tmp_path / "memory.stat").write_text(f"anon {used << 30}\nfile {5 << 30}\n")
        service.beat()
        assert len(warnings) == expected
    assert warnings[0][0] == logging.WARNING and "worker-1 is using 91.0 GiB of its 100.0 GiB" in warnings[0][1]


@needs_root
@pytest.mark.slow
def test_a_container_that_was_killed_whole_is_told_from_a_pod_that_was_replaced(jobs):
    job = jobs.start(work, ElasticTorch(nnodes=2))
    job.wait_for_log("] working", count=2)
    job.pod("worker-1").evict_for_pressure()
    job.wait_for_log("] working", count=4)
    assert "OOMKilled" not in job.logs()
    job.pod("worker-1").kill()
    job.wait_for_log("] working", count=6)
    (jobs.shared / "done").touch()
    assert job.result() == 1
    assert f"describe pod {job.pod('worker-1').name}` says OOMKilled" in job.pod("worker-0").log()


@needs_root
def test_a_pod_without_a_temporary_directory_says_so_to_flyte(jobs):
    (jobs.shared / "sitecustomize.py").write_text(ONLY_TMPDIR)
    error = jobs.start(work, Guarded(), env={"TMPDIR": "/proc/none", "PYTHONPATH": str(jobs.shared)}).error()
    assert error.code == "SetupError" and "/proc/none" in error.message and "`emptyDir`" in error.message


def test_the_last_system_retry_is_not_promised_another(jobs):
    jobs.cluster_options["system_retries"] = 1
    job = jobs.start(work, Guarded())
    for attempt in range(2):
        job.pod(attempt=attempt).wait_for_log("^working")
        os.kill(job.pod(attempt=attempt).processes()[0], signal.SIGTERM)
    error = job.error()
    assert (error.code, error.retries_exhausted) == ("Preempted", True)
    assert "max-node-retries-system-failures" in error.message

"""How the endings in failing_programs.py are worded. A name is the place to run in, and then the work."""

import json
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from flytekitplugins.multigpu.system import memory, memory_wording

FIGURES = "limit is 8.0 GiB, and 6.5 GiB is in use"
KILLED = {
    "loader die": "lost a DataLoader worker",
    "executor die": "lost a worker of a process pool",
    "joblib die": "lost a worker of a process pool",
    "spawn die": "spawned, which was killed by SIGKILL",
    "itself killed_command": "subprocess `sh`, which was killed by SIGKILL",
    "itself killed_in_a_shell": "killed by SIGKILL",
}
RAISING = [f"{place} no_label" for place in ("loader", "executor", "pool", "joblib", "spawn")]
TOO_LARGE = {
    "itself huge_bytes": "MemoryError",
    "itself huge_array": "Unable to allocate 1.00 PiB",
    "loader huge_array": "Unable to allocate 1.00 PiB",
    "itself huge_tensor": "asked for 1048576.0 GiB",
}
BUGS = ["itself failing_command", "executor Unloadable"]


def make_cgroup(directory):
    (directory / "memory.max").write_text(f"{8 << 30}\n")
    (directory / "memory.stat").write_text(f"anon {6 << 30}\nfile {1 << 30}\nshmem {1 << 29}\n")
    return directory


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    names = [*KILLED, *RAISING, *TOO_LARGE, *BUGS, "loader bad_sample", "loader bus_error"]
    script, cgroup = Path(__file__).with_name("failing_programs.py"), make_cgroup(tmp_path_factory.mktemp("cgroup"))
    lines = subprocess.check_output([sys.executable, script, cgroup, *names], text=True).splitlines()
    return {name: SimpleNamespace(**fields) for name, fields in map(json.loads, lines)}


@pytest.mark.parametrize("name", KILLED)
def test_a_killed_helper_is_a_crash_with_the_pods_memory(failures, name):
    failure = failures[name]
    assert (failure.code, failure.restartable, failure.recoverable) == ("RankCrashed", True, True)
    assert KILLED[name] in failure.summary and FIGURES in failure.remedy


def test_the_kernels_count_of_kills_removes_the_doubt(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_CGROUP", make_cgroup(tmp_path))
    (tmp_path / "memory.events").write_text("oom 3\noom_kill 3\n")
    assert memory_wording.for_a_kill(2).startswith("the pod ran out of memory")
    assert memory_wording.for_a_kill(3).startswith("this is most often")
    (tmp_path / "memory.max").write_text("max\n")
    assert "no memory limit, and 6.5 GiB of the node's" in memory_wording.for_a_kill(3)


@pytest.mark.parametrize("name", BUGS)
def test_a_helper_that_fails_by_itself_is_a_bug(failures, name):
    assert not failures[name].restartable


@pytest.mark.parametrize("name", RAISING)
def test_a_workers_own_exception_leads_with_its_line(failures, name):
    failure = failures[name]
    assert failure.summary.startswith("rank 1 on pod pod raised KeyError: 'label' (in a ")
    assert failure.location.endswith('in no_label: {}["label"]') and not failure.restartable


def test_also_one_that_torch_cannot_rebuild(failures):
    assert failures["loader bad_sample"].summary.endswith(" BadSample: sample 7 is empty (in a DataLoader worker)")


@pytest.mark.parametrize("name", TOO_LARGE)
def test_the_hosts_memory(failures, name):
    failure = failures[name]
    assert "out of memory on the host" in failure.summary and TOO_LARGE[name] in failure.summary
    assert FIGURES in failure.remedy and not failure.restartable


def test_a_bus_error_in_a_worker_points_to_shared_memory(failures):
    failure = failures["loader bus_error"]
    assert failure.restartable and re.search(r"shared_memory=.* /dev/shm holds [\d.]+ .iB", failure.remedy)

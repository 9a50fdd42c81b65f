"""What depends on torch's and flytekit's private names. `make test-versions` runs it on both ends of their ranges."""

import os
import re
import signal
import time
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from flytekitplugins.multigpu import ElasticTorch, Timeouts, checkpoints
from flytekitplugins.multigpu.settings import torch_versions
from toolkit import Gang, count_run

END = os.environ.get("VERSIONS")
PROJECT = (Path(__file__).parents[2] / "pyproject.toml").read_text()


def bounds(package):
    (text,) = set(re.findall(rf'"({package}>=[^"]+)"', PROJECT))
    return {each.operator: Version(each.version) for each in Requirement(text).specifier}


def test_the_package_and_its_refusal_name_the_same_oldest_torch():
    assert bounds("torch")[">="] == Version(torch_versions.OLDEST)
    versions = ["2.7.1+cu126", "2.8.0a0+5228986c39.nv25.6", "2.10.0", "3.0"]
    assert [torch_versions.is_too_old(version) for version in versions] == [True, False, False, False]


@pytest.mark.skipif(not END, reason="only for `make test-versions`")
@pytest.mark.parametrize("package", ["torch", "flytekit"])
def test_this_is_the_end_of_the_range(package):
    installed = Version(metadata.version(package))
    print(package, installed)
    if END == "lowest":
        assert Version(installed.base_version) == bounds(package)[">="]
    else:
        assert Version(f"{installed.major}.{installed.minor + 1}") == bounds(package)["<"]


@pytest.mark.skipif(not END, reason="other tests cover this on the usual versions")
def test_checks_a_crash_a_hang_and_a_resumed_success(jobs):
    def train() -> str:
        gang, run = Gang(), count_run()
        model = gang.torch.nn.parallel.DistributedDataParallel(gang.torch.nn.Linear(2, 1))
        resumed = checkpoints.latest() is not None
        model(gang.torch.ones(2)).sum().backward()
        if run == 0:
            (state := Path(checkpoints.scratch_dir(), "state")).write_text("1")
            checkpoints.save(state, step=1)
        loader, seen = gang.torch.utils.data.DataLoader(range(4), num_workers=1), {"batches": []}
        for _, batch in checkpoints.steps(run + 1, loader, model=model, seen=seen):
            seen["batches"].append((run, batch.item()))
        assert seen["batches"] == [(each, each) for each in range(run + 1)]
        gang.sum()
        if (run, gang.rank) == (0, 1):
            os.kill(os.getpid(), signal.SIGSEGV)
        if (run, gang.rank) == (1, 1):
            time.sleep(1000)  # the hang
        model(gang.torch.ones(2)).sum().backward()  # Only torch's counters show this wait.
        return gang.gather_json([run, resumed])

    job = jobs.start(train, ElasticTorch(nnodes=2, timeouts=Timeouts(hang=4)))
    assert job.result() == "[[2, true], [2, true]]"
    crash, hang = job.restarts()
    assert (crash["code"], crash["rank"]) == ("RankCrashed", 1)
    assert (hang["code"], hang["culprits"]) == ("RankHung", [1]) and "# the hang" in hang["location"]
    assert "of the world group" in hang["summary"]
    for pod in job.report()["pods"]:
        statuses = {check["name"]: check["status"] for check in pod["checks"]}
        assert statuses["matmul"] == "pass" and "fail" not in statuses.values()
    for words in (
        "is skipped",
        "start afresh",
        "flight recorder does not cover",
        "will be noticed late",
        "Cannot read",
    ):
        assert words not in job.logs()
    job.assert_nothing_left()


def test_an_older_torch_is_refused_by_name_and_not_retried(jobs):
    def nothing() -> int:
        return 1

    (record := jobs.shared / "torch-2.7.1.dist-info").mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: torch\nVersion: 2.7.1+cu126\n")
    error = jobs.start(nothing, ElasticTorch(), env={"PYTHONPATH": str(jobs.shared)}).error()
    assert (error.code, error.recoverable) == ("SetupError", False)
    assert "has torch 2.7.1+cu126, and this task needs 2.8 or later" in error.message

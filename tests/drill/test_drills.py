"""Drills, run as a user would. benchmarks/drills.py runs every fault on the examples."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import flytekit
import psutil
import pytest
from click.testing import CliRunner
from flytekit.types.file import FlyteFile

from flytekitplugins.multigpu import Guarded
from flytekitplugins.multigpu.cli import main
from flytekitplugins.multigpu.drill import inputs

TASKS = """
import time
from flytekit import task
from flytekitplugins.multigpu import ElasticTorch, Guarded, checkpoints

def loop(steps, first, between=lambda: None):
    for step in range(first, steps):
        time.sleep(0.2)
        between()
        (path := checkpoints.scratch_dir() / "state").write_text(str(step))
        checkpoints.save(path, step=step)

def resume():
    return int(path.read_text()) + 1 if (path := checkpoints.latest()) else 0

@task(task_config=ElasticTorch(nnodes=2))
def two_pods(steps: int) -> None:
    import torch.distributed as dist
    dist.init_process_group("gloo")
    loop(steps, resume(), dist.barrier)

@task(task_config=ElasticTorch(nnodes="1:2"))
def ranged() -> None:
    import torch.distributed as dist
    dist.init_process_group("gloo")
    print("a world of", dist.get_world_size())
    loop(2000, resume(), dist.barrier)

@task(task_config=Guarded(max_restarts=1))
def careful(steps: int = 2000) -> None:
    loop(steps, resume())

@task(task_config=Guarded(), retries=1)
def forgetful() -> None:
    loop(2000, 0)

@task(task_config=Guarded())
def careless(seconds: float = 600.0) -> None:
    time.sleep(seconds)
"""


@pytest.fixture
def file(tmp_path):
    path = tmp_path / f"drilled_{abs(hash(tmp_path))}.py"
    path.write_text(TASKS)
    return path


@pytest.fixture
def drill(file, tmp_path):
    def run(arguments):
        command = [Path(sys.executable).with_name("flyte-multigpu"), "drill", file, *arguments.split()]
        done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "TMPDIR": str(tmp_path)})
        print(done.stdout, done.stderr, *(log.read_text() for log in tmp_path.glob("multigpu-drill-*/log")))
        left = [p for p in psutil.process_iter(["environ"]) if (p.info["environ"] or {}).get("TMPDIR") == str(tmp_path)]
        assert left == []
        return done.returncode, done.stdout + done.stderr

    return run


@pytest.mark.exhaustive
def test_a_lost_node_is_replaced_and_the_report_agrees(drill, tmp_path):
    status, output = drill("two_pods --fault node-loss --limit 6 -i steps=2000")
    assert status == 0 and "on a replacement" in output and "from the checkpoint of step" in output
    assert "`spares=1`" in output
    assert float(re.search(r"Detected +after (\S+) s, as NodeLost", output)[1]) > 4
    report = json.loads(next(tmp_path.glob("*/attempt/multigpu-report.json")).read_text())
    assert [pod["name"] for pod in report["pods"] if pod["fate"] == "lost"] == ["local-worker-1"]
    assert report["rounds"][0]["cause"]["culprits"] == [1] and report["rounds"][0]["seconds_to_detect"] >= 6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "means"),
    [
        ("ranged --fault lead-loss", "in place, on a spare"),
        ("ranged --fault shrink", "in place, on 1 of 2 pods"),
        ("two_pods --fault suspend -i steps=2000", "in the same attempt, on new pods"),
    ],
)
def test_the_attempt_outlives_its_lead_a_part_of_its_world_and_a_suspension(drill, tmp_path, arguments, means):
    status, output = drill(f"{arguments} --limit 4")
    assert status == 0 and means in output and "from the checkpoint of step" in output
    assert ("leads the job from here on" in output) == ("shrink" not in arguments)
    if "shrink" in arguments:
        log = next(tmp_path.glob("multigpu-drill-*/log")).read_text()
        assert re.findall(r"\] a world of (\d)", log) == ["2", "2", "1"]


def test_a_hang_is_cured_in_place(drill):
    status, output = drill("careful --fault hang --limit 3")
    assert status == 0 and "as RankHung. The drill set `idle` to 3 s; the task's own is 1800 s" in output


@pytest.mark.parametrize("fault", ["preempt", "bad-node"])
@pytest.mark.exhaustive(except_for=["bad-node"])
def test_the_only_pod_is_followed_by_a_new_attempt(drill, fault):
    status, output = drill(f"careful --fault {fault} -i steps=20 --to-end")
    assert status == 0 and "in a new attempt" in output and "with success" in output


@pytest.mark.slow
def test_a_task_that_never_resumes_is_told_so(drill):
    status, output = drill("forgetful --fault crash")
    assert status == 1 and "it started over" in output and "Load `checkpoints.latest()`" in output


@pytest.mark.exhaustive
def test_a_task_without_restarts_or_checkpoints_is_told_of_both(drill):
    status, output = drill("careless --fault crash --patience 1")
    assert status == 1 and "set `max_restarts`" in output and "Call `checkpoints.save" in output


def test_a_task_that_ends_too_soon_proves_nothing(drill):
    status, output = drill("careless --fault crash -i seconds=0")
    assert status == 1 and "Give it more work" in output and "passed" not in output


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("two_pods", "needs --input steps=VALUE"),
        ("two_pods -i steps=many", "--input steps: 'many' is not a valid integer"),
        ("two_pods -i stepz=1", "one of the inputs: steps"),
        ("two_pods --limit 0", "--limit"),
        ("two_pods --fault shrink -i steps=1", 'with nnodes="1:2"'),
        ("nothing", "Choose from: two_pods"),
    ],
)
def test_bad_input(file, arguments, complaint, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    result = CliRunner().invoke(main, ["drill", str(file), "--fault", "crash", *arguments.split()])
    assert result.exit_code != 0 and complaint in result.output


def test_inputs_are_written_as_for_pyflyte_run(file):
    @flytekit.task(task_config=Guarded())
    def train(data: FlyteFile, sizes: list[int], name: str = "default") -> None:
        pass

    literals = inputs.parse(train, [f"data={file}", "sizes=[1, 2]"]).literals
    assert Path(literals["data"].scalar.blob.uri.removeprefix("file://")).read_text() == TASKS
    assert [size.scalar.primitive.integer for size in literals["sizes"].collection.literals] == [1, 2]
    assert literals["name"].scalar.primitive.string_value == "default"

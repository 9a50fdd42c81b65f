"""Drills of Flyte 2's tasks, run as a user would."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

TASKS = """
import time
import flyte
from flyte.io import File
from flytekitplugins.multigpu import ElasticTorch, Guarded, checkpoints

def loop(steps, between=lambda: None):
    for step in range(int(path.read_text()) + 1 if (path := checkpoints.latest()) else 0, steps):
        time.sleep(0.2)
        between()
        (path := checkpoints.scratch_dir() / "state").write_text(str(step))
        checkpoints.save(path, step=step)

lone = flyte.TaskEnvironment("lone", plugin_config=Guarded())
both = flyte.TaskEnvironment("both", plugin_config=ElasticTorch(nnodes=2, scheduler="jobset"))

@lone.task
async def one_pod(data: File, sizes: list[int], steps: int = 2000) -> None:
    assert sizes == [1, 2] and "import flyte" in open(await data.download()).read()
    loop(steps)

@both.task
def jobset() -> None:
    import torch.distributed as dist
    dist.init_process_group("gloo")
    loop(2000, dist.barrier)
"""


@pytest.fixture
def drill(tmp_path):
    def run(arguments):
        (tmp_path / "drilled.py").write_text(TASKS)
        command = [Path(sys.executable).with_name("flyte-multigpu"), "drill", "drilled.py", *arguments.split()]
        environment = {**os.environ, "TMPDIR": str(tmp_path)}
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=environment)
        print(done.stdout, done.stderr, *(log.read_text() for log in tmp_path.glob("multigpu-drill-*/log")))
        return done.returncode, done.stdout + done.stderr

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "means"),
    [
        ("one_pod -i data=drilled.py -i sizes=[1,2]", "by a system retry, on new pods"),
        ("jobset", "in the same attempt, on new pods"),
    ],
    ids=["one pod", "jobset"],
)
def test_a_preempted_task_resumes_on_its_own_prefix(drill, tmp_path, arguments, means):
    status, output = drill(f"{arguments} --fault preempt")
    assert status == 0 and means in output and "from the checkpoint of step" in output
    assert "attempt/report.html" in output and not list(tmp_path.glob("*/retry"))


def test_a_missing_input_is_named(drill):
    status, output = drill("one_pod --fault crash -i sizes=[1]")
    assert status == 1 and "The task needs --input data=VALUE." in output

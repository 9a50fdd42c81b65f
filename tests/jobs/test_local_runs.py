"""Calling a task in Python, and `pyflyte run` without `--remote`."""

import os
import re
import signal
import subprocess
import sys
import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import flytekit
import psutil
import pytest
from flytekit.types.file import FlyteFile

from flytekitplugins.multigpu import ElasticTorch, HorovodJob, JobFailed, Worker
from toolkit import Gang

PYFLYTE = Path(sysconfig.get_path("scripts"), "pyflyte")


@pytest.mark.slow
def test_a_workflow_with_files_and_a_map_task(tmp_path):
    @flytekit.task(task_config=HorovodJob(worker=Worker(replicas=2), slots=2), environment={"GREETING": "hello"})
    def describe(file: FlyteFile) -> tuple[FlyteFile, int]:
        gang = Gang()
        own = Path(flytekit.current_context().working_directory, "result")
        own.write_text(f"{os.environ['GREETING']} {Path(file).read_text()} {gang.library.cross_size()} {gang.rank}")
        return FlyteFile(str(own)), gang.size

    @flytekit.task(task_config=ElasticTorch(nproc_per_node=2))
    def add_up(x: int) -> int:
        return int(Gang().sum(x))

    @flytekit.workflow
    def flow(file: FlyteFile) -> tuple[FlyteFile, list[int]]:
        result, size = describe(file=file)
        return result, flytekit.map_task(add_up)(x=[size])

    (tmp_path / "input").write_text("pods:")
    result, sums = flow(file=FlyteFile(str(tmp_path / "input")))
    assert (Path(result).read_text(), sums) == ("hello pods: 2 0", [8])


def test_the_caller_gets_the_ranks_own_exception_and_the_diagnosis():
    class Mine(Exception):
        pass

    @flytekit.task(task_config=ElasticTorch(nproc_per_node=2, max_restarts=0))
    def train(crash: bool) -> None:
        if os.environ["RANK"] == "1":
            raise os._exit(9) if crash else Mine("of rank 1")

    with pytest.raises(Mine, match="of rank 1") as raised:
        train(crash=False)
    assert re.search(r"rank 1 on pod .*\n  at .*test_local_runs.py:\d+, in train: raise", str(raised.value.__cause__))
    with pytest.raises(JobFailed, match=r"rank 1 .* exited with status 9") as crashed:
        train(crash=True)
    assert crashed.value.code == "RankCrashed"


def test_a_task_that_cannot_reach_its_ranks_says_why():
    lock = threading.Lock()

    @flytekit.task(task_config=ElasticTorch())
    def train() -> bool:
        return lock.locked()

    with pytest.raises(ValueError, match="move the task to a module"):
        train()


@pytest.mark.exhaustive
def test_two_tasks_at_once_do_not_meet(tmp_path, config):
    @flytekit.task(task_config=config(nnodes=2))
    def train(x: int) -> int:
        import time

        gang = Gang()
        (tmp_path / str(x)).touch()
        while len(list(tmp_path.iterdir())) < 2:
            time.sleep(0.05)
        return int(gang.sum(x))

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(lambda x: train(x=x), [1, 100])) == [2, 200]


SCRIPT = """
import os, subprocess, time
from flytekit import task
from flytekitplugins.multigpu import SafeHorovod

@task(task_config=SafeHorovod(nnodes=2))
def train(seconds: int) -> str:
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    print("pids", os.getpid(), os.getppid(), child.pid)
    time.sleep(seconds)
    return "world of " + os.environ["HOROVOD_SIZE"]

if __name__ == "__main__":
    train(seconds=600)
"""


def test_pyflyte_run(tmp_path):
    (tmp_path / "flows").mkdir()
    (tmp_path / "flows" / "script.py").write_text(SCRIPT)
    command = [PYFLYTE, "run", "flows/script.py", "train", "--seconds", "0"]
    output = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=180)
    assert "[rank 1] pids" in output
    assert output.endswith("world of 2\n")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "killed"])
@pytest.mark.exhaustive(except_for=["Ctrl-C"])
def test_stopping_a_script_leaves_nothing(tmp_path, number):
    (tmp_path / "script.py").write_text(SCRIPT)
    with subprocess.Popen(
        [sys.executable, "script.py"], cwd=tmp_path, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as script:
        try:
            for _ in range(2):
                assert "pids" in script.stdout.readline()
            started = psutil.Process(script.pid).children(recursive=True)
            os.killpg(script.pid, number)
            assert script.wait(120) != 0
        finally:
            script.kill()
    _, alive = psutil.wait_procs(started, timeout=0 if number == signal.SIGINT else 120)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


@pytest.mark.exhaustive
def test_a_task_from_a_notebook_cell(tmp_path):
    cells = [
        "from flytekit import task\nfrom flytekitplugins.multigpu import ElasticTorch\nimport os\nFACTOR = 7",
        "def helper(x):\n    return FACTOR * int(os.environ['WORLD_SIZE']) // x",
        "@task(task_config=ElasticTorch(nproc_per_node=2))\ndef train(x: int) -> int:\n    return helper(x)",
        "print('result', train(x=1))",
        "train(x=0)",
    ]
    notebook = f"from IPython import InteractiveShell as S\nfor cell in {cells!r}: S.instance().run_cell(cell, True)"
    environment = {**os.environ, "IPYTHONDIR": str(tmp_path)}
    run = subprocess.run([sys.executable, "-c", notebook], env=environment, capture_output=True, text=True, timeout=180)
    assert "result 14" in run.stdout
    assert "in helper: return FACTOR * int(" in run.stderr


def test_a_mocked_task_starts_no_ranks():
    from flytekit.testing import task_mock

    @flytekit.task(task_config=ElasticTorch(nnodes=2))
    def train() -> int:
        return 0

    with task_mock(train) as mock:
        mock.return_value = 5
        assert train() == 5

"""The same plain task with the guard off and on."""

import json
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
from flyteidl.core import errors_pb2, literals_pb2

TASKS = """
import json, multiprocessing, os, pickle, signal, sys
import flytekit

def square(n):
    return n * n

@flytekit.task
def observe() -> str:
    with open("runs", "a") as runs:
        runs.write("ran ")
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        squares = pool.map(square, [2, 3])
    os.write(1, json.dumps({"message": "x" * 200_000}).encode() + b"\\n\\n\\x1b[2K1%\\r2%\\n\\xff no end")
    os.write(2, b"a warning\\n\\nno end")
    context = flytekit.current_context()
    pickle.loads(pickle.dumps(context.checkpoint)).write(b"state")
    return json.dumps({
        "squares": squares,
        "stdin": sys.stdin.read(),
        "arguments": [os.path.basename(sys.argv[0]), *sys.argv[1:]],
        "directory": os.getcwd(),
        "variables": {k: v for k, v in os.environ.items() if "FLYTE_MULTIGPU_" not in k},
        "context": [str(context.execution_id), str(context.task_id), context.raw_output_prefix],
        "checkpoint": [type(context.checkpoint).__name__, os.listdir("checkpoint")],
        "signals": [str(signal.getsignal(signal.SIGTERM)), sorted(signal.pthread_sigmask(signal.SIG_BLOCK, []))],
        "libraries": sorted({"numpy", "torch"}.intersection(sys.modules)),
    })

@flytekit.task
def crash() -> None:
    with open("runs", "a") as runs:
        runs.write("ran ")
    raise flytekit.exceptions.user.FlyteRecoverableException("once")

@flytekit.task
def call_a_gang() -> int:
    from gang import world

    return world()
"""
GANG = """
import os, flytekit
from flytekitplugins.multigpu import ElasticTorch

@flytekit.task(task_config=ElasticTorch(nproc_per_node=2, start_method="fork"))
def world() -> int:
    return int(os.environ["WORLD_SIZE"])
"""


def execute(directory, name, guard):
    """Returns the process, and the file that Flyte would read."""
    for left in ("out", "checkpoint"):
        shutil.rmtree(directory / left, ignore_errors=True)
    (directory / "runs").write_text("")
    (directory / "tasks.py").write_text(TASKS)
    (directory / "inputs.pb").touch()
    command = [
        *(Path(sysconfig.get_path("scripts"), "pyflyte-execute"), "--inputs", directory / "inputs.pb"),
        *("--output-prefix", directory / "out", "--raw-output-data-prefix", directory / "raw"),
        *("--checkpoint-path", directory / "checkpoint"),
        *("--resolver", "flytekit.core.python_auto_container.default_task_resolver"),
        *("--", "task-module", "tasks", "task-name", name),
    ]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    environment.update(FLYTE_MULTIGPU_GUARD=guard, FLYTE_MULTIGPU_MAX_RESTARTS="3")
    run = subprocess.run(command, cwd=directory, env=environment, input=b"typed", capture_output=True, timeout=180)
    assert (directory / "out" / "_multigpu-v1").exists() == (guard == "1"), run.stderr
    if (error := directory / "out" / "error.pb").exists():
        return run, errors_pb2.ErrorDocument.FromString(error.read_bytes()).error
    return run, literals_pb2.LiteralMap.FromString((directory / "out" / "outputs.pb").read_bytes())


def test_output_log_input_and_context_are_the_same(tmp_path):
    seen = []
    for guard in "01":
        run, outputs = execute(tmp_path, "observe", guard)
        value = json.loads(outputs.literals["o0"].scalar.primitive.string_value)
        seen.append([run.returncode, run.stdout, run.stderr, (tmp_path / "runs").read_text(), value])
    assert seen[0][-1]["stdin"] == "typed"
    assert seen[1] == seen[0]


def test_the_fleets_restarts_do_not_repeat_a_plain_task(tmp_path):
    run, error = execute(tmp_path, "crash", "1")
    assert (run.returncode, error.code, error.kind) == (0, "USER:Recoverable", error.RECOVERABLE)
    assert (tmp_path / "runs").read_text() == "ran "


@pytest.mark.slow
def test_a_guarded_task_that_calls_a_gang_gets_its_ranks(tmp_path):
    (tmp_path / "gang.py").write_text(GANG)
    _, outputs = execute(tmp_path, "call_a_gang", "1")
    assert outputs.literals["o0"].scalar.primitive.integer == 2

"""Guarded, and FLYTE_MULTIGPU_GUARD for tasks that never heard of the plugin."""

import asyncio
import inspect
import multiprocessing
import os
import subprocess
import sys
import time

import flytekit
import pytest

from flytekitplugins.multigpu import Guarded, Timeouts, slow_section
from registration import serialize

ON = {"FLYTE_MULTIGPU_GUARD": "1"}


def test_a_guarded_task_returns_its_value_without_importing_torch(jobs):
    def work(x: int) -> int:
        with slow_section("a nap", timeout=60):
            time.sleep(6)
        assert "torch" not in sys.modules
        return x + 1

    job = jobs.start(work, Guarded(timeouts=Timeouts(idle=2)), {"x": 1}, env=ON)
    assert job.result() == 2
    assert job.logs().count("Limits:") == 1
    job.assert_nothing_left()


def test_an_idle_coroutine_is_named_and_not_restarted(jobs):
    async def stuck():
        await asyncio.Event().wait()  # awaits for ever

    job = jobs.start(stuck, Guarded(timeouts=Timeouts(idle=2)))
    error = job.error()
    assert error.code == "RankHung" and "# awaits for ever" in error.message.splitlines()[1]
    assert len(job.rounds()) == 1


def stuck_child():
    time.sleep(1000)  # in the child


def test_a_spawned_childs_stack_is_taken(jobs):
    def parent():
        child = multiprocessing.get_context("spawn").Process(target=stuck_child)
        child.start()
        child.join()

    error = jobs.start(parent, Guarded(timeouts=Timeouts(idle=3)), helpers=[stuck_child]).error()
    assert "Its child process is at" in error.message and "# in the child" in error.message


def test_a_busy_gpu_is_work(jobs, tmp_path):
    def on_gpu():
        time.sleep(9)
        print("the kernel has ended")
        time.sleep(1000)  # after the kernel

    from health.fake_nvml import Gpus  # The imports at the top go into the pod too.

    gpus = Gpus(tmp_path / "nvml")
    gpus.change(1, utilisation=90)
    job = jobs.start(on_gpu, Guarded(timeouts=Timeouts(idle=3)), env=gpus.environment)
    job.wait_for_log("the kernel has ended")
    gpus.change(1, utilisation=0)
    assert "# after the kernel" in job.error().message.splitlines()[1]


def plain_function() -> int:
    return 1


async def coroutine_function() -> int:
    return 2


def test_guarded_serializes_as_a_python_task_of_the_right_kind():
    plain, coroutine = (flytekit.task(task_config=Guarded())(f) for f in (plain_function, coroutine_function))
    assert not inspect.iscoroutinefunction(type(plain).__call__)
    assert asyncio.run(coroutine()) == 2
    template = serialize(plain)
    assert template.type == "python-task"
    assert template.container.args[:3] == ["flyte-multigpu", "pod", "--launcher=single"]
    assert (Guarded().max_restarts, Guarded(max_restarts=2).request().max_restarts) == (0, 2)


def plain_sleeper():
    time.sleep(1000)  # never heard of it


async def async_sleeper():
    await asyncio.sleep(1000)  # never heard of it


@pytest.mark.parametrize("function", [plain_sleeper, async_sleeper])
def test_the_variable_guards_a_task_that_is_serialized_as_before(jobs, function):
    job = jobs.start(function, None, env={**ON, "FLYTE_MULTIGPU_TIMEOUT_IDLE": "2s"})
    assert "flyte-multigpu" not in serialize(job.task).container.args
    error = job.error()
    assert error.code == "RankHung" and "# never heard of it" in error.message.splitlines()[1]


@pytest.mark.slow
def test_the_variable_guards_dynamic_and_map_tasks(jobs):
    mapped = """
@flytekit.task
def double(x: int) -> int:
    assert "_FLYTE_MULTIGPU_RANK" in os.environ
    return 2 * x
"""

    def flow() -> list[int]:
        assert "_FLYTE_MULTIGPU_RANK" in os.environ
        return flytekit.map_task(double)(x=[1, 2])  # noqa: F821

    jobs.cluster_options["env"] = ON
    job = jobs.start(flow, None, preamble=mapped, decorator="dynamic")
    assert job.result() == [2, 4]


def test_a_bad_value_is_an_error_that_names_the_variable(jobs):
    error = jobs.start(plain_function, None, env={"FLYTE_MULTIGPU_GUARD": "maybe"}).error()
    assert "FLYTE_MULTIGPU_GUARD: 'maybe' is neither true nor false" in error.message


def import_guard(arguments, is_own_command=True, **variables):
    code = (
        f"import sys; sys.argv = {arguments!r}; before = set(sys.modules); import flytekitplugins.multigpu.guard\n"
        "print(*sorted(name for name in set(sys.modules) - before if name.startswith('flytekit')))"
    )
    command = [sys.executable, "-c", code, *(arguments[1:] if is_own_command else ())]
    return subprocess.run(command, env={**os.environ, **variables}, capture_output=True, text=True)


EXECUTE = ["pyflyte-execute", "--output-prefix", "out"]


def test_when_off_it_loads_nothing_else():
    loaded = set(import_guard(EXECUTE).stdout.split()) - {"flytekitplugins"}
    assert loaded == {"flytekitplugins.multigpu", "flytekitplugins.multigpu.guard"}


@pytest.mark.parametrize(
    ("arguments", "variables", "notice"),
    [
        (EXECUTE, {"FLYTE_MULTIGPU_GUARD": "No"}, ""),
        (["pyflyte", "run"], ON, ""),
        (EXECUTE, {**ON, "is_own_command": False}, ""),
        (EXECUTE, {**ON, "_FLYTE_MULTIGPU_SUPERVISOR": "torch"}, ""),
        (EXECUTE, {**ON, "PET_RDZV_ENDPOINT": "x"}, "PET_RDZV_ENDPOINT shows another launcher"),
        ([*EXECUTE, "flytekit.core.legacy_map_task.MapTaskResolver"], ON, "legacy map task"),
    ],
)
def test_what_it_leaves_alone(arguments, variables, notice):
    result = import_guard(arguments, **variables)
    assert "flytekitplugins.multigpu.guard" in result.stdout and notice in result.stderr

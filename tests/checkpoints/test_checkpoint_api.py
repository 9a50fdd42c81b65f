"""The calls as users meet them: in ranks, local runs, plain tasks and scripts."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import flytekit
import pytest
from flytekit.exceptions.user import FlyteRecoverableException

from devcluster import PodPlan
from flytekitplugins.multigpu import ElasticTorch, Timeouts, checkpoints
from toolkit import Gang, count_run, own_rank, shared, wait_for


@pytest.mark.slow
def test_scratch_late_writers_and_misuse(jobs):
    def calls() -> str:
        def refusal(call):
            try:
                call()
            except (ValueError, RuntimeError) as error:
                return str(error)

        gang, scratch = Gang(), checkpoints.scratch_dir()
        if count_run() == 0:
            (scratch / "state").mkdir(exist_ok=True)
            with (scratch / "state" / str(gang.rank)).open("w") as file:
                file.write("written")
                file.flush()
                time.sleep(gang.rank)
                file.write(" in full")
            checkpoints.save(scratch / "state", step=1)
            (scratch / "state" / str(gang.rank)).write_text("rewritten")
            assert checkpoints.latest() is None
            gang.sum()
            os.kill(os.getpid(), signal.SIGKILL)
        found = {
            "scratch": str(scratch),
            "kept": (scratch / "state" / "1").read_text(),
            "resumed": [path.read_text() for path in sorted(checkpoints.latest().iterdir())],
            "steps": refusal(lambda: checkpoints.save(scratch, step=gang.rank)),
            "typo": refusal(lambda: checkpoints.save(scratch / "typo", step=2)),
        }
        results = multiprocessing.SimpleQueue()
        multiprocessing.get_context("fork").Process(target=lambda: results.put(refusal(checkpoints.latest))).start()
        found["child"] = results.get()
        both = gang.gather(found)
        if gang.rank == 0:
            checkpoints.save(scratch, step=3)
        return json.dumps(both)

    volume = jobs.shared / "volume"
    job = jobs.start(calls, ElasticTorch(nproc_per_node=2), env={"FLYTE_MULTIGPU_SCRATCH_DIR": str(volume)})
    first, second = json.loads(job.result())
    assert first == second and Path(first["scratch"]).is_relative_to(volume)
    assert first["kept"] == "rewritten" and first["resumed"] == ["written in full"] * 2
    assert "different steps" in first["steps"] and "no file to save" in first["typo"] and "child" in first["child"]
    assert "The checkpoint of step 3 is complete" in job.logs()
    assert list(volume.iterdir()) == []
    job.assert_nothing_left()


def test_a_job_without_checkpoints_starts_and_stores_nothing_for_them(jobs):
    def plain() -> str:
        import psutil

        assert flytekit.current_context().checkpoint.read() is None
        return " ".join(process.name() for process in psutil.Process().parent().children())

    job = jobs.start(plain, ElasticTorch())
    assert "rank-0" in job.result() and "checkpoints" not in job.result()
    attempt = job.run.execution.attempts[0]
    stored = jobs.cluster.list(attempt.raw_output_prefix) + jobs.cluster.list(attempt.output_prefix)
    assert [uri for uri in stored if "checkpoints" in uri.removeprefix(str(jobs.shared.parent))] == []


@pytest.mark.slow
def test_a_handler_that_saves_waits_for_the_save_that_it_interrupts(jobs):
    def interrupted() -> str:
        import threading
        import traceback

        if resume := checkpoints.latest():
            return resume.read_text()
        gang, state = Gang(), checkpoints.scratch_dir() / "state"

        def save(step):
            if gang.rank == 0:
                state.write_text(f"step {step}")
            checkpoints.save(state, step=step)

        def signal_both():
            while "in _answer" not in "".join(
                traceback.format_stack(sys._current_frames()[threading.main_thread().ident])
            ):
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGTERM)
            shared("signalled").touch()

        signal.signal(signal.SIGTERM, lambda *_: save(2))
        threading.Thread(target=signal_both).start() if own_rank() == 0 else wait_for("signalled")
        save(1)
        if gang.rank == 1:
            signal.raise_signal(signal.SIGTERM)
        return "stopped early"

    assert jobs.start(interrupted, ElasticTorch(nproc_per_node=2)).result() == "step 2"


def test_an_upload_that_is_refused_does_not_hold_up_the_job(jobs):
    def finish() -> int:
        (checkpoints.scratch_dir() / "state").write_text("state")
        checkpoints.save(checkpoints.scratch_dir(), step=1)
        return 1

    job = jobs.start(finish, ElasticTorch(timeouts=Timeouts(shutdown=2)), plans={"pod": PodPlan(hold=True)})
    pod = job.pod()
    stall = Path(job.run.execution.attempts[0].checkpoint_prefix + "-multigpu-v1")
    stall.parent.mkdir(parents=True, exist_ok=True)
    stall.write_text("a file where the directory should be")
    pod.release()
    assert job.result() == 1
    assert "Not uploading the checkpoint of step 1: the blob store refuses it" in job.logs()
    job.assert_nothing_left()


@pytest.mark.slow
def test_waiting_for_the_store_is_no_hang(jobs):
    def waits() -> str:
        from flytekitplugins.multigpu.checkpoints.core.attempts import grace_uri

        prefix = f"{flytekit.current_context().raw_output_prefix}/_flytecheckpoints"
        if count_run() == 0:
            Path(grace_uri(prefix, 1)).parent.mkdir(parents=True)
            Path(grace_uri(prefix, 1)).write_text("1e99 7")  # As if a pod had been killed in its grace period.
            raise FlyteRecoverableException("again")
        began = time.monotonic()
        assert checkpoints.latest() is None and time.monotonic() - began > 7
        return "resumed"

    job = jobs.start(waits, ElasticTorch(max_restarts=0, timeouts=Timeouts(idle=4)), retries=1)
    assert job.result() == "resumed"


def test_a_local_run_resumes_after_a_restart(jobs, monkeypatch):
    def local() -> str:
        gang, flyte = Gang(), flytekit.current_context().checkpoint
        if resume := checkpoints.latest():
            return " ".join([*sorted(path.name for path in resume.iterdir()), flyte.read().decode()])
        (checkpoints.scratch_dir() / f"rank-{gang.rank}").touch()
        checkpoints.save(checkpoints.scratch_dir(), step=0)
        flyte.write(b"flyte")
        gang.sum()
        raise FlyteRecoverableException("again")

    task, code = jobs.define(local, ElasticTorch(nnodes=2))
    monkeypatch.syspath_prepend(code)
    assert task() == "rank-0 rank-1 flyte"


@pytest.mark.slow
def test_a_plain_task_resumes_in_its_retries(jobs):
    def plain() -> str:
        if (run := count_run()) == 0:
            state = checkpoints.scratch_dir() / "state"
            state.write_text("saved")
            checkpoints.save(state, step=1)
            assert checkpoints.latest() is None
        if run < 2:  # The second attempt never touches checkpoints.
            raise FlyteRecoverableException("again")
        return checkpoints.latest().read_text()

    assert jobs.start(plain, None, retries=2).result() == "saved"


def test_a_script_has_nothing_to_resume_and_imports_no_training_library(tmp_path):
    script = """
import sys
from flytekitplugins.multigpu import checkpoints
assert not {"flytekit", "torch", "lightning", "transformers"} & set(sys.modules)
assert checkpoints.latest() is None
checkpoints.save(checkpoints.scratch_dir(), step=1)
print(checkpoints.scratch_dir())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0 and "checkpoints.save stores nothing" in done.stderr, done.stderr
    assert not Path(done.stdout.strip()).exists()


@pytest.mark.parametrize(
    ("path", "step", "error"),
    [
        ("a", -1, ValueError),
        ("a", 1.5, TypeError),
        ("a", None, TypeError),
        ("", 1, ValueError),
        ("s3://a", 1, ValueError),
    ],
)
def test_bad_arguments(path, step, error):
    with pytest.raises(error, match=r"step must be|takes a local"):
        checkpoints.save(path, step=step)


def test_several_ranks_without_an_agent_are_refused(monkeypatch):
    @flytekit.task
    def plain():
        checkpoints.latest()

    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match="need this package's agent"):
        plain()

"""The same jobs on Flyte 1 and Flyte 2, each through its own SDK, and then what only Flyte 2 has."""

import atexit
import ctypes
import json
import os
import re
import signal
import subprocess
import sys
import time

import pytest

from devcluster.waiting import wait_until
from flyte2_harness import Flyte2Jobs, on
from flytekitplugins.multigpu import ElasticTorch, Guarded, SafeHorovod, Timeouts, checkpoints
from harness import needs_root
from toolkit import Gang, count_run, shared

on_both = on("flyte1", "flyte2")


def fail_recoverably():
    if "flytekit" in sys.modules:
        from flytekit.exceptions.user import FlyteRecoverableException

        raise FlyteRecoverableException("the data server is busy")
    from flyte.errors import RuntimeUserError

    raise RuntimeUserError("Busy", "the data server is busy")


def obey(order):
    if order == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    elif order == "hang":
        time.sleep(600)  # the hang
    elif order == "raise":
        raise ValueError("a bug")
    elif order == "busy":
        fail_recoverably()


def train() -> str:
    """Steps until the order `done`, and returns the step that it began at and who took part.

    The last rank carries out any other order, once.
    """
    gang, resume, path = Gang(), checkpoints.latest(), checkpoints.scratch_dir() / "step"
    first = step = int(resume.read_text()) if resume else 0
    while not gang.sum(shared("done").exists()):
        time.sleep(0.1)
        if (step := step + 1) % 5 == 0:
            path.write_text(str(step))
            checkpoints.save(path, step=step)
        if step == first + 5 and gang.rank == 0:
            print("under way from", first)
        for order in shared("").glob("order-*") if gang.rank == gang.size - 1 else ():
            order.unlink()
            obey(order.name.removeprefix("order-"))
    return " ".join([str(first), *gang.gather(os.environ["HOSTNAME"].rpartition("-")[2])])


def await_checkpoint(job, step):
    def is_stored():
        stored = "\n".join(job.cluster.list(job.run.execution.attempts[-1].raw_output_prefix))
        return any(int(each) >= step for each in re.findall(r"/manifests/\S+-(\d+)\.json$", stored, re.MULTILINE))

    wait_until(is_stored, 120, job.logs)


class Training:
    def __init__(self, jobs, config, **options):
        self._shared, self._rounds = jobs.shared, 0
        self.job = jobs.start(train, config, helpers=[fail_recoverably, obey], **options)
        self.goes_on()

    def goes_on(self):
        self._rounds += 1
        self.job.wait_for_log("] under way from", count=self._rounds)
        first = max(map(int, re.findall(r"\] under way from (\d+)", self.job.logs())))
        await_checkpoint(self.job, first + 5)

    def order(self, what):
        (self._shared / f"order-{what}").touch()

    def finish(self):
        """Who took part at the end. Every round must have kept the work of the one before."""
        (self._shared / "done").touch()
        first, *pods = map(int, self.job.result().split())
        assert first >= 5 * (self._rounds - 1) and self.job.logs().count("] under way from 0\n") == 1
        return pods


def endings(job):
    return [(each.error.code, each.error.origin) for each in job.run.execution.attempts if each.error]


@on_both
def test_success(jobs):
    def placement() -> str:
        gang, pod = Gang(), os.environ["HOSTNAME"].rpartition("-")[2]
        return gang.gather_json([gang.rank, int(os.environ["HOROVOD_LOCAL_RANK"]), pod, gang.sum()])

    jobs.cluster_options["storage"] = "s3"
    job = jobs.start(placement, SafeHorovod(nnodes=2, nproc_per_node=2))
    assert json.loads(job.result()) == [[0, 0, "0", 4], [1, 1, "0", 4], [2, 0, "1", 4], [3, 1, "1", 4]]
    assert [pod.exit_codes for pod in job.pods()] == [[0], [0]]
    job.assert_nothing_left()


@on_both
@pytest.mark.exhaustive(except_for=["horovod-flyte1", "torch-flyte2"])
@pytest.mark.slow
def test_a_raising_rank_ends_the_job_whatever_the_others_do(jobs, config):
    def train() -> float:
        gang = Gang()
        subprocess.Popen(["sleep", "600"], start_new_session=True, env={})
        subprocess.run("sleep 600 &", shell=True, start_new_session=True)
        if gang.rank == 0:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        gang.sum()
        if gang.rank == 3:
            atexit.register(time.sleep, 600)
            raise ValueError("batch 7 is <b>empty</b>")
        if gang.rank == 0:
            ctypes.PyDLL(None).sleep(600)
        if gang.rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        return gang.sum()

    job = jobs.start(train, config(nnodes=2, nproc_per_node=2))
    error = job.error()
    as_a_plain_task = ("ValueError", True) if isinstance(jobs, Flyte2Jobs) else ("USER:RuntimeError", False)
    assert (error.code, error.recoverable, error.origin) == (*as_a_plain_task, "user")
    summary, location, remedy = error.message.splitlines()[:3]
    assert "rank 3 on pod" in summary and "worker-1 raised ValueError: batch 7 is <b>empty</b>" in summary
    assert "raise ValueError(" in location and "What to do:" in remedy
    assert len(job.rounds()) == 1
    job.assert_nothing_left()


@on_both
@pytest.mark.slow
def test_a_crash_a_hang_a_lost_pod_and_a_preemption_cost_no_attempt(jobs):
    training = Training(jobs, ElasticTorch(nnodes=2, timeouts=Timeouts(hang=5)))
    job, pod = training.job, training.job.pod("worker-1")
    for fault in (lambda: training.order("crash"), lambda: training.order("hang"), pod.kill, pod.evict):
        fault()
        training.goes_on()
    assert training.finish() == [0, 1]
    assert pod.exit_codes == [137, 143]
    crash, hang, *others = job.restarts()
    assert [(each["code"], each["rank"]) for each in (crash, hang)] == [("RankCrashed", 1), ("RankHung", 1)]
    assert "# the hang" in hang["location"]
    assert [each["code"] for each in others] == ["NodeLost", "Preempted"]
    assert len(job.outcome().attempts) == 1


@on_both
@pytest.mark.slow
def test_a_system_retry_and_a_user_retry_go_on_from_the_checkpoint(jobs):
    jobs.cluster_options["system_retries"] = 1
    training = Training(jobs, ElasticTorch(max_restarts=0), retries=1)
    job = training.job
    job.pod().evict()
    training.goes_on()
    wait_until(lambda: not job.files(), 60, job.logs)  # The old error must not outlast the new ranks' start.
    training.order("busy")
    training.goes_on()
    training.finish()
    assert [origin for _, origin in endings(job)] == ["system", "user"]
    first, second, third = job.run.execution.attempts
    assert "the data server is busy" in second.error.message
    assert (first.output_prefix == second.output_prefix) == isinstance(jobs, Flyte2Jobs)
    assert second.output_prefix != third.output_prefix


@on("flyte2")
@needs_root
@pytest.mark.slow
def test_a_spare_takes_a_lost_leads_place_and_a_system_retry_follows_its_own_end(jobs):
    training = Training(jobs, ElasticTorch(spares=1, timeouts=Timeouts(node_lost=5)))
    job = training.job
    job.pod("worker-1").wait_for_log("Health checks")
    job.pod("worker-0").lose()
    training.goes_on()
    job.pod("worker-1").evict(replace=False)
    training.goes_on()
    assert training.finish() in ([0], [1])
    assert endings(job) == [("Preempted", "system")]
    assert [each["code"] for each in job.restarts()] == ["NodeLost", "Preempted"]


@on("flyte2")
@pytest.mark.slow
def test_a_jobset_resumes_on_new_pods_and_flyte_reads_its_error(jobs):
    training = Training(jobs, ElasticTorch(nnodes=2, max_restarts=1, scheduler="jobset"))
    job = training.job
    job.pod("worker-1").evict()
    training.goes_on()
    training.order("raise")
    error = job.error()
    assert error.message.startswith(f"rank 1 on pod {job.pod('worker-1').name} raised ValueError: a bug")
    assert len(job.outcome().attempts) == 1 and job.logs().count("] under way from 0\n") == 1
    assert [pod.exit_codes for pod in job.pods()[2:]] == [[0], [0]]


@on("flyte2")
@pytest.mark.slow
def test_a_guarded_task_resumes_after_system_retries_until_one_brings_no_progress(jobs):
    def flaky() -> None:
        import flyte.errors

        run, path = count_run(), checkpoints.scratch_dir() / "run"
        print("run", run, "has", (resume := checkpoints.latest()) and resume.read_text())
        if run < 2:
            path.write_text(str(run))
            checkpoints.save(path, step=run)
        if run == 0:
            time.sleep(600)
        raise flyte.errors.RuntimeSystemError("Flaky", "the node is bad")

    job = jobs.start(flaky, Guarded(), env={"FLYTE_MULTIGPU_SYSTEM_RETRIES": "1"})
    job.wait_for_log("run 0 has None")
    await_checkpoint(job, 0)
    job.pod().kill(oom=False)
    error = job.error()
    killed, *retried, last = endings(job)  # The last save may come after its verdict, and count only for the next.
    assert (killed, set(retried), last) == (("Interrupted", "system"), {("Flaky", "system")}, ("Flaky", "user"))
    assert "the node is bad" in error.message and "1 in a row have led to no newer checkpoint" in error.message
    assert "run 1 has 0" in job.logs() and "run 2 has 1" in job.logs()


@on("flyte2")
@pytest.mark.slow
def test_steps_and_auto_resume_go_on_after_system_retries(jobs):
    def fit() -> str:
        import flyte.errors
        import lightning
        import torch

        run, state = count_run(), {"sum": 0}

        def work(name, step):
            print(f"run {run} does {name} {step}")
            if (run, name, step) in ((0, "loop", 4), (1, "fit", 4)):
                raise flyte.errors.RuntimeSystemError("Flaky", "the node is bad")

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.weight = torch.nn.Parameter(torch.zeros(()))

            def training_step(self, batch):
                work("fit", self.global_step)
                return -self.weight * batch.sum()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=1)

        for step in checkpoints.steps(6, state=state):
            work("loop", step)
            state["sum"] += step
        quiet = {"enable_progress_bar": False, "enable_checkpointing": False, "logger": False}
        lightning.Trainer(max_epochs=1, **quiet).fit(model := Model(), torch.utils.data.DataLoader(range(6)))
        return f"{state['sum']} {model.weight.item():g}"

    job = jobs.start(fit, ElasticTorch(auto_resume=True))
    assert job.result() == "15 15"
    assert endings(job) == [("Flaky", "system")] * 2
    assert [job.logs().count(f"does {name} 0\n") for name in ("loop", "fit")] == [1, 1]

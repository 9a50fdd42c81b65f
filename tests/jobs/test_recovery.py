"""Crashes, lost nodes and preemption."""

import os
import signal
import subprocess
import time

import psutil
import pytest

from devcluster import PodPlan
from devcluster.waiting import wait_until
from flytekitplugins.multigpu import ElasticTorch, HorovodJob, SafeHorovod, Timeouts, Worker
from harness import needs_root
from toolkit import Gang, count_run, shared, wait_for

QUICK = Timeouts(node_lost=4)


def train_until_done() -> str:
    """Steps until the test creates the file `done`, and returns who took part."""
    gang = Gang()
    gang.sum()
    print("training")
    while not gang.sum(shared("done").exists()):
        time.sleep(0.05)
    return " ".join(gang.gather(os.environ["HOSTNAME"].rpartition("-")[2]))


def finish_after(job, jobs, starts):
    job.wait_for_log("] training", count=starts)
    (jobs.shared / "done").touch()
    return job.result()


@pytest.mark.exhaustive(except_for=["torch"])
@pytest.mark.slow
def test_a_crash_restarts_on_the_same_hosts_with_no_old_process_left(jobs, config):
    def train() -> float:
        run, gang = count_run(), Gang()
        old = shared(f"child-{gang.rank}")
        if run:
            assert not psutil.pid_exists(int(old.read_text()))
        old.write_text(str(subprocess.Popen(["sleep", "600"], start_new_session=True).pid))
        gang.sum()
        if (run, gang.rank) in ((0, 3), (1, 0)):
            os.kill(os.getpid(), signal.SIGKILL)
        return gang.sum(run)

    job = jobs.start(train, config(nnodes=2, nproc_per_node=2))
    assert job.result() == 4 * 2
    assert "Restarting (1 of 3) after RankCrashed: rank 3" in job.logs()
    assert "Restarting (2 of 3) after RankCrashed: rank 0" in job.logs()
    assert [(cause["code"], cause["rank"]) for cause in job.restarts()] == [("RankCrashed", 3), ("RankCrashed", 0)]
    job.assert_nothing_left()


@pytest.mark.exhaustive
def test_kills_of_one_rank_are_no_repeat_while_it_trains_in_between(jobs):
    """Many rounds, because the agent may learn of a death from the rank's pipes or from its exit status first."""

    def train() -> int:
        run, gang = count_run(), Gang()
        for _ in range(110):
            gang.sum()
        if gang.rank == 1 and run < 25:
            os.kill(os.getpid(), signal.SIGKILL)
        gang.sum()
        return run

    assert jobs.start(train, ElasticTorch(nproc_per_node=2, max_restarts=25)).result() == 25


@needs_root
@pytest.mark.exhaustive
def test_a_spare_steps_in_for_a_silent_node_which_then_comes_back_harmlessly(jobs, config):
    jobs.cluster_options["storage"] = "s3" if config is SafeHorovod else "local"
    job = jobs.start(train_until_done, config(nnodes=2, spares=1, timeouts=QUICK))
    job.wait_for_log("] training", count=2)
    cut_off = job.pod("worker-1")
    cut_off.disconnect()
    job.wait_for_log("] training", count=4)
    cut_off.wait_for_log("Waiting for the lead")  # By now it has been alone for much longer than node_lost.
    cut_off.reconnect()
    job.wait_for_log("worker-1 is back")
    assert finish_after(job, jobs, 4) == "0 2"
    assert len(job.restarts()) == 1
    job.assert_nothing_left()


def test_a_world_without_checkpoints_shrinks_within_its_range_and_grows_at_the_next_restart(jobs):
    plans = {"worker-1": [PodPlan(), PodPlan(hold=True)]}
    job = jobs.start(train_until_done, SafeHorovod(nnodes="2:3"), plans=plans)
    job.wait_for_log("] training", count=3)
    job.pod("worker-1").evict()
    job.wait_for_log("Round 1: starting a world of 2")
    job.wait_for_log("] training", count=5)
    job.pod("worker-1").release()
    job.wait_for_log("worker-1 is back")
    (rank,) = [pid for pid in job.pod("worker-2").processes() if psutil.Process(pid).name() == "rank-1"]
    os.kill(rank, signal.SIGKILL)
    assert finish_after(job, jobs, 8) == "0 1 2"


@pytest.mark.parametrize("lost", ["worker-0", "worker-1"])
@pytest.mark.exhaustive(except_for=["worker-0"])
@pytest.mark.slow
def test_a_silent_node_with_no_stand_in_ends_the_attempt(jobs, lost):
    job = jobs.start(train_until_done, ElasticTorch(nnodes=2, timeouts=QUICK))
    job.wait_for_log("] training", count=2)
    job.pod(lost).lose()
    error = job.error()
    assert (error.code, error.recoverable, error.origin) == ("NodeLost", True, "system")
    assert lost in error.message.splitlines()[0]


@needs_root
@pytest.mark.slow
def test_an_mpi_worker_is_replaced_and_a_launcher_that_starts_again_resumes(jobs):
    job = jobs.start(train_until_done, HorovodJob(worker=Worker(replicas=2)))
    job.wait_for_log("] training", count=2)
    evicted = job.pod("worker-0")
    evicted.evict()
    job.wait_for_log("] training", count=4)
    assert evicted.exit_codes == [0]  # Any Failed pod would fail the MPIJob.
    job.pod("launcher").kill()
    assert finish_after(job, jobs, 6) == "0 1"
    assert [cause["code"] for cause in job.restarts()] == ["Preempted", "NodeLost"]
    job.assert_nothing_left()


def save_on_sigterm() -> int:
    import torch

    gang, signals = Gang(), []
    loader = iter(torch.utils.data.DataLoader(range(10**6), num_workers=1))
    signal.signal(signal.SIGTERM, signal.SIG_IGN if gang.rank == 2 else lambda *_: signals.append(1))
    gang.sum()
    print("training")
    while not signals:
        time.sleep(0.05)
    time.sleep(3)  # Longer than ranks get after a failure.
    print("saved with a live loader", len([next(loader) for _ in range(20)]))
    return 31


@pytest.mark.parametrize("pod", ["worker-0", "worker-1"])
@pytest.mark.exhaustive(except_for=["worker-1"])
@pytest.mark.slow
def test_sigterm_to_one_pod_lets_all_ranks_save_and_is_no_success(jobs, pod):
    config = ElasticTorch(nnodes=2, nproc_per_node=2, max_restarts=0, timeouts=Timeouts(shutdown=10))
    job = jobs.start(save_on_sigterm, config)
    job.wait_for_log("] training", count=4)
    job.pod(pod).evict(replace=False)
    error = job.error()
    assert (error.code, error.recoverable, error.origin) == ("Preempted", True, "system")
    assert pod in error.message.splitlines()[0]
    assert job.logs().count("saved with a live loader 20") == 3
    assert "Killing rank 2" in job.logs()
    job.assert_nothing_left()


def test_an_error_stands_when_another_pod_then_gets_sigterm(jobs):
    def train() -> None:
        gang = Gang()
        signal.signal(signal.SIGTERM, lambda *_: print("told to stop"))
        gang.sum()
        if gang.rank == 1:
            raise ValueError("first")
        wait_for("never")

    job = jobs.start(train, ElasticTorch(nnodes=2))
    job.wait_for_log("told to stop")
    job.pod("worker-0").evict(replace=False)
    assert "raised ValueError: first" in job.error().message


@pytest.mark.slow
def test_losing_a_pod_whose_ranks_have_finished_does_not_disturb_rank_0(jobs):
    def train() -> int:
        if Gang().rank == 0:
            wait_for("done")
        return count_run()

    job = jobs.start(train, ElasticTorch(nnodes=2))
    wait_until(lambda: (jobs.shared / "runs-1").exists() or None, 120, job.logs)

    def has_exited():
        pids = job.pod("worker-1").processes()
        return not any(p.pid in pids and p.info["name"] == "rank-1" for p in psutil.process_iter(["name"])) or None

    wait_until(has_exited, 120, job.logs)
    job.pod("worker-1").kill()
    job.wait_for_log("is gone")
    (jobs.shared / "done").touch()
    assert job.result() == 0


def test_an_abort_leaves_nothing_running(jobs):
    job = jobs.start(train_until_done, SafeHorovod(nnodes=2, nproc_per_node=2))
    job.wait_for_log("] training", count=4)
    job.run.abort()
    assert not job.outcome().succeeded
    assert "outputs.pb" not in job.files()
    assert 137 not in [code for pod in job.pods() for code in pod.exit_codes]
    job.assert_nothing_left()

"""Failures that reach the other ranks by a detour, in real jobs."""

import ctypes
import datetime
import os
import pathlib
import sys
import threading
import time

import pytest

from flytekitplugins.multigpu import ElasticTorch, SafeHorovod, Timeouts
from toolkit import Gang, count_run, own_rank, shared, wait_for


def assert_opens_with(error, *parts):
    opening = "\n".join(error.message.splitlines()[:2])
    assert [part for part in parts if part not in opening] == []


def test_the_rank_that_really_failed_leads_though_the_others_raise_first(jobs):
    def train() -> None:
        import atexit

        gang, error = Gang(), None
        try:
            {0: "cat", 1: "dog"}[gang.rank]
        except KeyError as caught:
            error = caught
        gang.sum(error is not None)
        if error:
            wait_for("rank 0 has failed")
            raise error
        if gang.rank == 1:
            wait_for("rank 0 has failed")
            sys.exit(1)
        atexit.register(shared("rank 0 has failed").touch)
        raise RuntimeError("stopping, because another rank failed")

    job = jobs.start(train, ElasticTorch(nproc_per_node=3))
    error = job.error()
    assert_opens_with(error, "rank 2 on pod", "raised KeyError: 2", '"dog"}[gang.rank]')
    assert "Also, rank 0 on pod" in error.message and len(job.rounds()) == 1


@pytest.mark.slow
def test_a_distributed_checkpoint_names_the_rank_that_could_not_write(jobs):
    def train() -> None:
        import torch.distributed.checkpoint as dcp

        gang = Gang()
        if gang.rank == 1:
            pathlib.Path("saved").touch()
        dcp.save({f"part{gang.rank}": gang.torch.ones(4)}, checkpoint_id="saved")

    error = jobs.start(train, ElasticTorch(nnodes=2)).error()
    assert_opens_with(error, "rank 1 on pod", "worker-1 raised FileExistsError", "dcp.save(")


class Unpicklable:
    def __reduce__(self):
        raise TypeError("an open image cannot be pickled")


@pytest.mark.slow
def test_a_batch_that_a_workers_feeder_drops_leads_the_hang(jobs):
    def train() -> None:
        gang = Gang()
        data = [Unpicklable() if (gang.rank, index) == (1, 4) else index for index in range(8)]
        for _ in gang.torch.utils.data.DataLoader(data, num_workers=1, collate_fn=list):
            gang.sum()

    config = ElasticTorch(nproc_per_node=2, max_restarts=0, timeouts=Timeouts(hang=3))
    error = jobs.start(train, config, helpers=[Unpicklable]).error()
    assert error.code == "RankHung"
    assert_opens_with(error, "rank 1 on pod", "queue raised TypeError: an open image", "in __reduce__")


def test_unequal_sizes_are_named_and_not_trained_again(jobs):
    def train() -> None:
        gang = Gang()
        count_run()
        mine = gang.torch.ones(50 - 7 * gang.rank)
        gang.library.all_gather([mine.clone(), mine.clone()], mine)
        gang.sum()

    error = jobs.start(train, ElasticTorch(nproc_per_node=2), retries=1).error()
    assert_opens_with(error, "sizes differ", "all_gather(")
    assert (jobs.shared / "runs-0").read_text() == "."


def wait_in_vain(how: str) -> None:
    import torch.distributed as dist

    short = datetime.timedelta(seconds=2)
    if how in ("store", "horovod") and own_rank() == 1:
        shared("rank 1 is at it").touch(), time.sleep(600)  # absent
    if how in ("store", "horovod"):
        wait_for("rank 1 is at it")
    if how == "store":
        dist.init_process_group("gloo", timeout=short)
    gang = Gang()
    if gang.rank == 1:
        shared("rank 1 is at it").touch(), time.sleep(600)  # absent
    wait_for("rank 1 is at it")
    if how == "monitored_barrier":
        dist.monitored_barrier(timeout=short)
    if how == "watchdog":  # As NCCL's ends a rank.
        print("terminate called after throwing an instance of 'c10::DistBackendError'", file=sys.stderr)
        print("  what():  Watchdog caught collective operation timeout", *["frame"] * 30, sep="\n", file=sys.stderr)
        os.abort()
    if how == "gloo":
        dist.all_reduce(gang.torch.ones(1), async_op=True).wait(short)
    gang.sum()


@pytest.mark.parametrize("how", ["gloo", "monitored_barrier", "store", "watchdog", "horovod"])
@pytest.mark.slow
def test_a_librarys_own_timeout_gives_the_absent_ranks_line(jobs, how):
    config = (SafeHorovod if how == "horovod" else ElasticTorch)(nproc_per_node=2, max_restarts=0)
    error = jobs.start(wait_in_vain, config, {"how": how}, env={"HOROVOD_GLOO_TIMEOUT_SECONDS": "2"}).error()
    assert (error.code, "check the network" in error.message) == ("RankHung", False)
    assert_opens_with(error, "rank 1 on pod", "# absent")


@pytest.mark.slow
def test_a_held_gil_among_many_threads_has_its_line_and_is_not_disturbed(jobs):
    def train() -> None:
        def park():
            threading.Event().wait()

        def 止まる():
            ctypes.PyDLL(None).sleep(600)

        for _ in range(120):
            threading.Thread(target=park, daemon=True).start()
        time.sleep(0.5)
        止まる()

    job = jobs.start(train, ElasticTorch(max_restarts=0, timeouts=Timeouts(idle=8)))
    assert_opens_with(job.error(), "holds the GIL", "in 止まる: ctypes.PyDLL(None).sleep(600)")

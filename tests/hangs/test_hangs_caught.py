"""Real hangs end with the right rank, pod and line."""

import ctypes
import os
import re
import signal
import threading
import time

import pytest

from flytekitplugins.multigpu import ElasticTorch, SafeHorovod, Timeouts
from registration import serialize
from toolkit import Gang, count_run, own_rank

HANG = 3
FLYTES_TIMEOUT = 80  # Shorter than the test waits, so a hang that is missed ends as TimeoutExpired.


class StuckData:
    def __len__(self):
        return 100

    def __getitem__(self, index):
        if index == 50:
            threading.Event().wait()  # the worker's line
        return index


def chatter():
    while True:
        print("still alive")
        time.sleep(0.5)


def hang(how: str, culprit: int):
    gang = Gang()
    threading.Thread(target=chatter, daemon=True).start()
    for _ in range(5):
        gang.sum()
    if gang.rank == culprit:
        if how == "sleep":
            time.sleep(1000)  # sleep
        if how == "lock":
            lock = threading.Lock()
            lock.acquire(), lock.acquire()  # lock
        if how == "loader":
            list(gang.torch.utils.data.DataLoader(StuckData(), num_workers=2))  # loader
        if how == "sigstop":
            os.kill(os.getpid(), signal.SIGSTOP)
        if how == "gil":
            ctypes.PyDLL(None).sleep(1000)  # gil
        while how == "busy": pass  # busy  # noqa: E701  # fmt: skip
    if gang.rank == culprit and how == "skip":
        try:
            raise MemoryError("out of memory")
        except MemoryError:
            time.sleep(1000)  # skip
    gang.sum()


def start(jobs, config, how, culprit, **options):
    options = {"timeouts": Timeouts(hang=HANG), "max_restarts": 0, **options}
    return jobs.start(hang, config(**options), {"how": how, "culprit": culprit}, helpers=[StuckData, chatter])


@pytest.mark.parametrize("pods", [1, 2])
@pytest.mark.parametrize("how", ["sleep", "lock", "skip", "loader", "sigstop", "gil"])
@pytest.mark.exhaustive(
    except_for=[
        "horovod-sleep-1",
        "torch-lock-2",
        "horovod-skip-2",
        "torch-loader-1",
        "horovod-sigstop-2",
        "torch-gil-1",
    ]
)
def test_the_error_names_the_culprit(jobs, config, how, pods):
    job = start(jobs, config, how, 1, nnodes=pods, nproc_per_node=3 if pods == 1 else 1)
    error = job.error()
    summary, location, *rest = error.message.splitlines()
    assert (error.code, error.recoverable) == ("RankHung", True)
    assert summary.startswith(f"rank 1 on pod {job.pods()[-1].name} never arrived at all")
    assert "(collective 6 of the world group)" in summary
    if how == "sigstop":
        assert "stopped by SIGSTOP" in summary
    else:
        assert f"# {how}" in location
    assert ("holds the GIL" in summary) == (how == "gil")
    if how == "loader":
        assert "Its DataLoader worker is at" in rest[1] and "the worker's line" in rest[1]
    assert f"Stack of {'ranks 0, 2' if pods == 1 else 'rank 0'} on pod {job.pods()[0].name}:" in error.message
    job.assert_nothing_left()


@pytest.mark.exhaustive(except_for=["horovod"])
@pytest.mark.slow
def test_a_busy_loop_ends_at_collective_and_is_not_restarted(jobs, config):
    job = start(jobs, config, "busy", 0, nproc_per_node=2, timeouts=Timeouts(hang=3, collective=9), max_restarts=3)
    error = job.error()
    summary, location, remedy = error.message.splitlines()[:3]
    assert error.code == "RankHung"
    assert summary.startswith("rank 0 on pod") and "is still busy" in summary and "`collective` limit is 9 s" in summary
    assert "# busy" in location and "slow_section" in remedy
    assert len(job.rounds()) == 1
    warning = job.logs().partition("WARNING: Possible hang. Unless it ends")[2].partition("The task failed")[0]
    assert "rank 0 on pod" in warning and "# busy" in warning


def test_a_hang_is_restarted_once_and_its_worst_case_is_printed(jobs):
    options = {"max_restarts": ElasticTorch().max_restarts, "timeouts": Timeouts(hang=2, idle=100)}
    job = start(jobs, ElasticTorch, "skip", 1, nproc_per_node=2, **options)
    assert "the same failure came twice" in job.error().message
    assert len(job.restarts()) == 1
    assert "Worst case between checkpoints: 2100 s" in job.logs()


@pytest.mark.slow
def test_each_kind_of_trouble_is_told_apart_on_torch(jobs):
    """One job, in which each restart meets the next trouble."""

    def troubles():
        gang = Gang()
        torch, dist, turn = gang.torch, gang.library, count_run()
        pair = dist.new_group([0, 1])
        other = dist.new_group([2, 3])
        tensor = torch.ones(2)
        if turn == 0:
            dist.broadcast(tensor, 0) if gang.rank == 2 else dist.all_reduce(tensor)
            dist.barrier()
        if turn == 1:  # A pipeline, whose second stage is stuck.
            if gang.rank > 0:
                dist.irecv(tensor, gang.rank - 1).wait()
            time.sleep(1000 * (gang.rank == 1))
            dist.send(tensor, (gang.rank + 1) % 4)
            dist.barrier()
        if turn == 2:  # One subgroup hangs while the other goes on.
            time.sleep(1000 * (gang.rank == 0))
            while True:
                dist.all_reduce(tensor, group=pair if gang.rank < 2 else other)
                time.sleep(0.02)
        if turn == 3:  # DDP's collectives never pass through Python.
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
            for step in range(5):
                time.sleep(1000 * (gang.rank == 3 and step == 3))
                model(tensor).sum().backward()
        time.sleep(1000)  # everyone

    job = jobs.start(troubles, ElasticTorch(nproc_per_node=4, max_restarts=4, timeouts=Timeouts(hang=HANG, idle=4)))
    error = job.error()
    assert "ranks 0-3 on pod" in error.message and "did no work" in error.message and "# everyone" in error.message
    mismatch, pipeline, subgroup, ddp = [cause["summary"] for cause in job.restarts() if cause["code"] == "RankHung"]
    assert re.match(
        r"Mismatched collectives: rank 2 on pod \S+ in broadcast .*; ranks 0-1, 3 .* in all_reduce", mismatch
    )
    assert pipeline.startswith("rank 1 on pod")
    assert re.match(r"rank 0 on pod \S+ never arrived at all_reduce .*of group 1, ranks 0-1\)", subgroup)
    assert re.match(r"rank 3 on pod \S+ never arrived at all_reduce", ddp)


def test_horovods_mismatch_and_its_endless_reset_loop(jobs):
    def troubles():
        gang = Gang()
        hvd = gang.library
        if (turn := count_run()) == 0:
            hvd.allreduce(gang.torch.ones(1), name=f"loss-{gang.rank}")
        if turn == 1:  # An operation without a name is named after its handle.
            names = [None, "other"] if gang.rank else ["other", None]
            handles = {name: hvd.allreduce_async(gang.torch.ones(1), name=name) for name in names}
            hvd.synchronize(handles["other"]), hvd.synchronize(handles[None])

        @hvd.elastic.run
        def train(state):
            hvd.allreduce(gang.torch.ones(1 + gang.rank), name="uneven")  # the swallowed line

        train(hvd.elastic.TorchState(epoch=0))

    job = jobs.start(troubles, SafeHorovod(nproc_per_node=2, max_restarts=3, timeouts=Timeouts(hang=HANG)))
    summary, location = job.error().message.splitlines()[:2]
    assert "raised HorovodInternalError: Mismatched ALLREDUCE tensor shapes" in summary
    assert "# the swallowed line" in location
    assert re.search("Mismatched collectives: rank 0 .* 'loss-0' .*; rank 1 .* 'loss-1'", job.logs())
    assert re.search("Mismatched collectives: rank 0 .* 'noname.2' .*; rank 1 .* 'noname.1'", job.logs())


@pytest.mark.slow
@pytest.mark.exhaustive(except_for=["torch"])
def test_a_rank_that_never_joins(jobs, config):
    def late():
        if own_rank() == 1:
            time.sleep(1000)  # before joining
        Gang().sum()

    # The limit also bounds the pod's own start, which takes seconds on a loaded machine.
    job = jobs.start(late, config(nproc_per_node=2, timeouts=Timeouts(startup=25, hang=2)))
    error = job.error()
    summary, location = error.message.splitlines()[:2]
    assert error.code == "StartupTimeout"
    assert summary.startswith("rank 1 on pod") and "never joined" in summary and "# before joining" in location


def test_the_total_limit_says_where_the_code_was(jobs):
    def endless():
        gang = Gang()
        while True: gang.sum(), time.sleep(0.2)  # the loop  # noqa: E701  # fmt: skip

    job = jobs.start(endless, ElasticTorch(nproc_per_node=2, timeouts=Timeouts(total=25)))
    error = job.error()
    assert (error.code, error.recoverable) == ("TaskTimeout", True)
    assert "# the loop" in error.message


@pytest.mark.exhaustive
def test_the_limit_in_the_pod_fires_before_flytes_own(jobs):
    config = ElasticTorch(nproc_per_node=2, max_restarts=0, timeouts=Timeouts(hang=2))
    task, code = jobs.define(hang, config, helpers=[StuckData, chatter], retries=1, timeout=FLYTES_TIMEOUT)
    assert serialize(task).metadata.timeout.seconds == FLYTES_TIMEOUT
    job = jobs.launch(task, jobs.upload(code), {"how": "sleep", "culprit": 0}, node_timeout=FLYTES_TIMEOUT)
    assert job.error().code == "RankHung"
    assert [attempt.error.code for attempt in job.outcome().attempts] == ["RankHung"] * 2

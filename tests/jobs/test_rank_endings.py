"""Exits, dead workers and exceptions that a clean-up holds up, in whole jobs."""

import contextlib
import os
import signal
import sys
import time

import pytest
from flytekit.exceptions.user import FlyteRecoverableException

from flytekitplugins.multigpu import ElasticTorch, Guarded, SafeHorovod, Timeouts
from harness import needs_root
from toolkit import Gang, count_run


def head(error):
    return "\n".join(error.message.splitlines()[:3])


@pytest.mark.slow
def test_crashes_restart_until_an_exit_with_0_finishes_the_task(jobs):
    def train() -> None:
        import click
        from torch.utils.data import DataLoader

        if (child := os.fork()) == 0:
            sys.exit(0)
        os.waitpid(child, 0)
        run, gang = count_run(), Gang()
        gang.sum()
        if gang.rank == 1 and run == 0:
            list(DataLoader([0], num_workers=1, collate_fn=lambda _: os.kill(os.getpid(), signal.SIGKILL)))
        if gang.rank == 1 and run == 1:
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
            signal.raise_signal(signal.SIGTERM)
        if gang.rank == 1 and run == 2:
            try:
                raise FlyteRecoverableException("the data server is busy")
            except Exception:
                sys.exit(0)
        click.command("train")(lambda: gang.sum())([])

    job = jobs.start(train, ElasticTorch(nproc_per_node=2))
    job.result()
    assert [cause["code"] for cause in job.restarts()] == ["RankCrashed", "RankCrashed", "USER:Recoverable"]
    assert "rank 1 on pod" in job.logs() and "lost a DataLoader worker" in job.logs()
    assert (jobs.shared / "runs-0").read_text() == "...."


def test_an_exit_with_0_while_others_go_on_is_no_success(jobs):
    def train() -> None:
        gang = Gang()
        gang.sum()
        if gang.rank == 0:
            sys.exit(0)
        gang.sum()

    job = jobs.start(train, ElasticTorch(nproc_per_node=2))
    assert job.error().message.startswith("rank 0 on pod") and len(job.rounds()) == 1


def test_a_bare_exit_shows_what_the_rank_printed_also_in_a_coroutine(jobs):
    async def train() -> None:
        print(f"no shard {6 * 7}", file=sys.stderr)
        sys.exit(3)

    error = jobs.start(train, Guarded()).error()
    assert error.code == "RankCrashed" and "called sys.exit(3)" in head(error) and "no shard 42" in error.message


def clean_up(how: str) -> int:
    gang = Gang()
    count_run()
    is_torch = not gang.on_horovod
    closing = gang.library.new_group() if is_torch else None

    @contextlib.contextmanager
    def together():
        try:
            yield
        finally:
            if how == "hangs":
                gang.library.barrier(closing) if is_torch else gang.library.broadcast_object(0, name="closing")
            if how == "pairs up":
                gang.library.barrier()
            if how == "aborts":
                gang.library.all_reduce(gang.torch.ones(1))

    # Neither a handled exception nor its collective is held against rank 0.
    with contextlib.suppress(KeyError):
        try:
            {}["handled"]
        finally:
            gang.sum()
    with together():
        if gang.rank == 1:
            raise ValueError(f"sample {6 * 7} has no label")
        gang.library.all_reduce(gang.torch.ones(100_000)) if is_torch else gang.sum()
    return 1


@pytest.mark.parametrize(
    ("how", "config"),
    [("hangs", ElasticTorch), ("hangs", SafeHorovod), ("pairs up", ElasticTorch), ("aborts", ElasticTorch)],
)
@pytest.mark.slow
def test_an_exception_leads_whatever_its_clean_up_runs_into(jobs, how, config):
    job = jobs.start(clean_up, config(nproc_per_node=2, timeouts=Timeouts(hang=3)), {"how": how})
    error = job.error()
    assert (error.code, error.recoverable, len(job.rounds())) == ("USER:RuntimeError", False, 1)
    assert error.message.startswith("rank 1 on pod") and "raised ValueError: sample 42 has no label" in head(error)
    assert "raise ValueError(" in head(error) and "handled" not in error.message


@pytest.mark.slow
def test_a_handled_exception_is_not_blamed_for_a_hang(jobs):
    def train() -> int:
        gang = Gang()
        if gang.rank == 1:
            time.sleep(600)
        try:
            {}["handled"]
        except KeyError:
            gang.sum()
        return 1

    error = jobs.start(train, ElasticTorch(nproc_per_node=2, max_restarts=0, timeouts=Timeouts(hang=3))).error()
    assert error.code == "RankHung" and "rank 1" in head(error) and "KeyError" not in error.message


@needs_root
def test_a_full_dev_shm_is_named_with_its_size(jobs):
    def train() -> None:
        import glob
        import os

        import torch

        try:
            torch.ones(128 << 20, dtype=torch.uint8).share_memory_()
        finally:  # torch has closed its empty block at once, so the agent cannot tell whose that is.
            for block in glob.glob(f"/dev/shm/torch_{os.getpid()}_*"):
                os.unlink(block)

    error = jobs.start(train, ElasticTorch(increase_shared_mem=False, max_restarts=0)).error()
    assert "shared_memory=" in head(error) and "/dev/shm holds 64.0 MiB" in head(error)

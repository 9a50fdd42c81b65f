"""The ways in which programs call `save`, in real jobs of several pods."""

import json
import os
import shutil
import signal
import time
from pathlib import Path

import flytekit
import pytest
from flytekit.exceptions.user import FlyteRecoverableException

from devcluster.waiting import wait_until
from flytekitplugins.multigpu import ElasticTorch, Timeouts, checkpoints
from toolkit import Gang, count_run, shared, wait_for


@pytest.mark.exhaustive
def test_each_round_saves_in_another_way_and_the_next_resumes_from_it(jobs):
    def patterns() -> str:
        gang, run, resume = Gang(), count_run(), checkpoints.latest()
        rank, folder = gang.rank, checkpoints.scratch_dir() / f"run-{run}"
        found = gang.gather(resume and {path.name: path.read_text() for path in resume.iterdir()})
        if rank == 0:
            with shared("found").open("a") as file:
                print(json.dumps(found), file=file)
        folder = shared("volume") if run == 3 else folder
        folder.mkdir(exist_ok=True)
        for step in (1, 2):
            if (run == 0 and rank == 0) or (run == 1 and rank % 2 == 0):
                (folder / "state").write_text(f"{step} by {rank}")
                checkpoints.save(folder, step=step)
            elif run in (2, 3):  # With steps that differ between pods, and then on one volume with no barrier.
                with (folder / str(rank)).open("w") as file:
                    print(run, end=".", file=file, flush=True)
                    time.sleep(0.1 * rank)
                    file.write(str(step))
                checkpoints.save(folder, step=step + (run == 2) * (rank // 2))
                (folder / str(rank)).write_text("rewritten")
            gang.sum()
        if run == 4:
            return "done"
        wait_for(f"complete-{run}")
        raise FlyteRecoverableException(f"after run {run}")

    job = jobs.start(patterns, ElasticTorch(nnodes=2, nproc_per_node=2, max_restarts=4))
    for run in range(4):
        job.wait_for_log(f"Round {run}:")
        folder = Path(f"{job.run.execution.attempts[0].checkpoint_prefix}-multigpu-v1/steps/manifests")
        wait_until(lambda run=run, folder=folder: [*folder.glob(f"{run:04}-*")][1:] or None, 120, job.logs)
        (jobs.shared / f"complete-{run}").touch()
    assert job.result() == "done" and "gives no checkpoint" not in job.logs()
    assert [json.loads(line) for line in (jobs.shared / "found").read_text().splitlines()] == [
        [None] * 4,
        [{"state": "2 by 0"}] * 4,
        [{"state": "2 by 0"}] * 2 + [{"state": "2 by 2"}] * 2,
        [dict.fromkeys("0123", "2.2")] * 4,
        [dict.fromkeys("0123", "3.2")] * 4,
    ]
    job.assert_nothing_left()


def test_shards_that_only_rank_0_saves_are_warned_of_and_fail_the_restart(jobs):
    def sharded() -> None:
        gang, folder = Gang(), checkpoints.scratch_dir()
        checkpoints.latest()
        (folder / f"shard-{gang.rank}").write_text("shard")
        gang.sum()
        if gang.rank == 0:
            checkpoints.save(folder, step=1)
        gang.sum()
        wait_for("warned")
        os.kill(os.getpid(), signal.SIGKILL)

    job = jobs.start(sharded, ElasticTorch(nnodes=2, max_restarts=1))
    job.wait_for_log("A save gives no checkpoint")
    (jobs.shared / "warned").touch()
    message = job.error().message
    assert "only some ranks call checkpoints.save" in message and "'shard-1'" in message


@pytest.mark.slow
def test_the_save_on_preemption_overtakes_on_the_pod_that_stays_too(jobs, faulty_store):
    def train() -> str:
        gang, folder, stop = Gang(), checkpoints.scratch_dir(), []
        if resume := checkpoints.latest():
            return " ".join(path.read_text() for path in sorted(resume.iterdir()))
        signal.signal(signal.SIGTERM, lambda *_: stop.append(True))
        for step in (1, 2):
            (folder / f"shard-{gang.rank}").write_text(str(step))
            checkpoints.save(folder, step=step)
            while not gang.sum(bool(stop)):
                time.sleep(0.02)
        return "stopped"

    jobs.cluster_options["storage"] = faulty_store.endpoint
    stall = faulty_store.add("stall", method="PUT", key="000000001/part-")
    job = jobs.start(train, ElasticTorch(nnodes="1:2"))
    wait_until(lambda: len(stall.hits) >= 2 or None, 120, job.logs)
    job.pod("worker-1").evict(replace=False)
    assert job.result() == "2 2" and job.logs().count("that of step 2 goes first") == 2


@pytest.mark.exhaustive
def test_an_outage_beyond_every_limit_costs_no_save_and_no_restore(jobs, faulty_store):
    def train() -> str:
        flyte, state = flytekit.current_context().checkpoint, checkpoints.scratch_dir() / "state"
        if count_run():
            shutil.rmtree(checkpoints.scratch_dir().with_name("checkpoints"))
            return checkpoints.latest().read_text() + flyte.read().decode()
        flyte.write(b" and Flyte's")
        state.write_text("ours")
        checkpoints.save(state, step=1)
        os.kill(os.getpid(), signal.SIGKILL)

    jobs.cluster_options["storage"] = faulty_store.endpoint
    outages = [
        faulty_store.add("stall", method="PUT", key="flyte/data/"),
        faulty_store.add("error", method="PUT", key="steps/data/"),
        faulty_store.add("error", method="GET", key="steps/data/.*/state"),
    ]
    job = jobs.start(train, ElasticTorch(timeouts=Timeouts(hang=2, collective=2, idle=3, shutdown=1)))
    for outage in outages:
        wait_until(lambda outage=outage: outage.hits or None, 120, job.logs)
        time.sleep(4)  # Longer than each limit.
        faulty_store.faults.remove(outage)
    assert job.result() == "ours and Flyte's" and job.logs().count("Restarting") == 1


@pytest.mark.slow
@pytest.mark.exhaustive(except_for=["torch"])
def test_rank_0_alone_saves_where_only_the_gradients_join_the_ranks(jobs, config):
    def train() -> int:
        import torch

        gang, model = Gang(), torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        if gang.on_horovod:
            optimizer = gang.library.DistributedOptimizer(optimizer, named_parameters=model.named_parameters())
        else:
            model = torch.nn.parallel.DistributedDataParallel(model)
        resume, path = checkpoints.latest(), checkpoints.scratch_dir() / "step"
        first = int(resume.read_text()) if resume else 0
        for step in range(first + 1, 5):
            optimizer.zero_grad()
            model(torch.ones(2)).sum().backward()
            optimizer.step()
            if step == 3 and gang.rank == 0 and count_run() == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            if gang.rank == 0:
                path.write_text(str(step))
                checkpoints.save(path, step=step)
        return first

    job = jobs.start(train, config(nproc_per_node=2, max_restarts=1))
    assert job.result() == 2 and "gives no checkpoint" not in job.logs()

"""Real jobs that are hurt, and lose no progress."""

import hashlib
import json
import os
import signal
import time
from pathlib import Path

import flytekit
import pytest
import torch
from flytekit.exceptions.user import FlyteRecoverableException

from devcluster import PodPlan
from devcluster.waiting import wait_until
from flytekitplugins.multigpu import ElasticTorch, Timeouts, checkpoints
from toolkit import Gang, count_run, shared, wait_for


def seeded_training(disturbed: bool) -> str:
    def first_time(fault):
        return disturbed and not shared(f"{fault}-over").exists()

    gang, sigterm = Gang(), []
    signal.signal(signal.SIGTERM, lambda *_: sigterm.append(True))
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))
    optimizer, step = torch.optim.Adam(model.parameters(), lr=0.01), 0
    torch.manual_seed(1 + gang.rank)
    if resume := checkpoints.latest():
        state = torch.load(resume / "model.pt")
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        torch.set_rng_state(torch.load(resume / f"rng-{gang.rank}.pt"))
        step = state["step"]
    if disturbed and gang.rank == 0:
        with shared("starts").open("a") as file:
            print(step, file=file)
    folder = checkpoints.scratch_dir() / "checkpoint"
    folder.mkdir(exist_ok=True)
    while step < 30:
        batch = torch.randn(16, 4)
        optimizer.zero_grad()
        (model(batch) - batch.sum(1, keepdim=True)).square().mean().backward()
        for parameter in model.parameters():
            if gang.on_horovod:
                gang.library.allreduce_(parameter.grad, op=gang.library.Sum)
            else:
                gang.library.all_reduce(parameter.grad)
        optimizer.step()
        step += 1
        if step == 22 and first_time("preemption"):
            print("ready for preemption")
            while not sigterm:
                time.sleep(0.02)
            shared("preemption-over").touch()
        stopping = gang.sum(bool(sigterm)) > 0
        if step % 5 == 0 or stopping:
            if gang.rank == 0:
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
                torch.save(state, folder / "model.pt")
            torch.save(torch.get_rng_state(), folder / f"rng-{gang.rank}.pt")
            checkpoints.save(folder, step=step)
        if stopping:
            return "stopped early"
        fault = {7: "kill", 12: "hang", 17: "silence", 27: "retry"}.get(step)
        if gang.rank == 1 and fault and first_time(fault):
            shared(f"{fault}-over").touch()
            print("ready for", fault)
            if fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if fault == "retry":
                raise FlyteRecoverableException("the restarts are used up")
            if fault == "silence":
                while not shared("silenced").exists():
                    hashlib.sha256(bytes(100_000))
            wait_for("never")
    return json.dumps([parameter.tolist() for parameter in model.parameters()])


@pytest.mark.exhaustive
def test_five_faults_end_with_the_weights_of_an_undisturbed_run(jobs, config):
    undisturbed = jobs.start(seeded_training, config(nproc_per_node=2), {"disturbed": False}).result()
    timeouts = Timeouts(hang=4, collective=120, node_lost=10)
    job = jobs.start(
        seeded_training, config(nnodes=2, spares=1, max_restarts=4, timeouts=timeouts), {"disturbed": True}, retries=1
    )
    job.wait_for_log("ready for silence")
    job.wait_for_log("checkpoint of step 15 is complete")
    job.pod("worker-1").lose()
    (jobs.shared / "silenced").touch()
    job.wait_for_log("ready for preemption", count=2)
    job.pod("worker-2").evict()
    assert job.result() == undisturbed
    assert (jobs.shared / "starts").read_text().split() == ["0", "5", "10", "15", "22", "25"]
    for number, code in enumerate(["RankCrashed", "RankHung", "NodeLost", "Preempted"], start=1):
        assert f"Restarting ({number} of 4) after {code}" in job.logs()
    assert len(job.run.execution.attempts) == 2


@pytest.mark.slow
def test_both_apis_pass_attempts_that_saved_nothing(jobs):
    """flyteorg/flyte#2894. Attempt 1 dies before any rank runs, and attempt 2 in the middle of its saves."""

    def relay() -> str:
        from flytekitplugins.multigpu.storage import blobs

        flyte, run = flytekit.current_context().checkpoint, count_run()
        resume = checkpoints.latest()
        found = [resume and resume.read_text(), flyte.prev_exists(), (flyte.read() or b"").decode()]
        with shared("found").open("a") as file:
            print(json.dumps(found), file=file)
        state = checkpoints.scratch_dir() / "state"
        if run < 2:
            for step in range(4):
                state.write_text(f"{run}.{step}")
                checkpoints.save(state, step=step)
                flyte.write(state.read_bytes())
            state.write_text("rewritten")
            os.kill(os.getpid(), signal.SIGKILL)
        if run == 2:
            upload = blobs.upload
            blobs.upload = lambda *arguments: (upload(*arguments), os.kill(os.getpid(), signal.SIGKILL))
            flyte.write(b"half-written")
        if run == 3:
            raise FlyteRecoverableException("once more")
        return resume.name

    jobs.cluster_options.update(storage="s3", system_retries=1)
    plans = {"pod": [PodPlan(), PodPlan(hold=True), PodPlan()]}
    job = jobs.start(relay, ElasticTorch(max_restarts=1), plans=plans, retries=2)
    job.run.pod(attempt=1, timeout=120).evict()
    assert job.result() == "state"
    found = [json.loads(line) for line in (jobs.shared / "found").read_text().splitlines()]
    assert found == [[None, False, ""], ["0.3", True, "0.3"], *[["1.3", True, "1.3"]] * 3]
    attempts = job.run.execution.attempts
    assert len(attempts) == 4
    assert "step 3: 1 file, 0.0 MB, from this pod's disk" in attempts[0].all_pods[0].log()
    stored = [uri.partition("-multigpu-v1/")[2] for uri in jobs.cluster.list(attempts[0].raw_output_prefix)]
    assert sum(uri.startswith("steps/data/") and uri.endswith("/state") for uri in stored) == 2
    assert sum(uri.startswith("flyte/data/") for uri in stored) == 3  # With the one that its last round began from.
    job.assert_nothing_left()


@pytest.mark.parametrize("api", ["checkpoints", "flyte"])
@pytest.mark.exhaustive(except_for=["checkpoints"])
def test_a_failure_that_repeats_after_progress_is_restarted(jobs, api):
    def crash_thrice(api: str) -> int:
        flyte, state = flytekit.current_context().checkpoint, checkpoints.scratch_dir() / "state"
        done = (
            len(flyte.read() or b"") if api == "flyte" else len((checkpoints.latest() or Path(os.devnull)).read_text())
        )
        if done < 3:
            state.write_text("." * (done + 1))
            flyte.save(state) if api == "flyte" else checkpoints.save(state, step=done)
            os.kill(os.getpid(), signal.SIGKILL)
        return done

    assert jobs.start(crash_thrice, ElasticTorch(), {"api": api}).result() == 3


def test_preemption_with_loader_workers_saves_and_offers_nothing_half_written(jobs):
    """KempnerForge#177, with a retry that asks for the checkpoint before the old pod has saved it."""

    def train() -> str:
        if count_run():
            shared("retried").touch()
        if resume := checkpoints.latest():
            return json.dumps({path.name: path.read_text() for path in resume.iterdir()})
        gang, sigterm = Gang(), []
        batches = iter(torch.utils.data.DataLoader(range(10**6), num_workers=2))
        signal.signal(signal.SIGTERM, lambda *_: sigterm.append(True))
        print("training")
        while not gang.sum(bool(sigterm)):
            time.sleep(0.02)
        wait_for("retried")
        folder = checkpoints.scratch_dir()
        (folder / f"rank-{gang.rank}").write_text(f"after batch {[int(next(batches)) for _ in range(20)][-1]}")
        checkpoints.save(folder, step=1)
        (folder / f"rank-{gang.rank}").write_text("half")
        gang.sum()
        os.kill(os.getpid(), signal.SIGKILL)

    jobs.cluster_options["system_retries"] = 1
    job = jobs.start(train, ElasticTorch(nproc_per_node=2, timeouts=Timeouts(shutdown=120)))
    job.wait_for_log("] training", count=2)
    job.pod().evict()
    assert json.loads(job.result()) == {"rank-0": "after batch 19", "rank-1": "after batch 19"}
    job.assert_nothing_left()


def test_a_pod_killed_in_an_upload_and_a_world_that_shrinks(jobs, faulty_store):
    def sharded() -> str:
        import torch.distributed.checkpoint as dcp
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import Shard, distribute_tensor

        gang = Gang()
        mesh, folder = init_device_mesh("cpu", (gang.size,)), checkpoints.scratch_dir() / "dcp"
        state = {"weights": distribute_tensor(torch.zeros(8), mesh, [Shard(0)])}
        if resume := checkpoints.latest():
            dcp.load(state, checkpoint_id=resume)
            return json.dumps([gang.size, state["weights"].full_tensor().tolist()])
        for step in (1, 2):
            dcp.save({"weights": distribute_tensor(step * torch.arange(8.0), mesh, [Shard(0)])}, checkpoint_id=folder)
            checkpoints.save(folder, step=step)
        print("saved twice")
        wait_for("never")

    plans = {"worker-1": [PodPlan(), PodPlan(hold=True)]}
    jobs.cluster_options["storage"] = faulty_store.endpoint
    stall = faulty_store.add("stall", method="PUT", key="000000002/.*__1_0.distcp")
    job = jobs.start(sharded, ElasticTorch(nnodes="1:2"), plans=plans)
    job.wait_for_log("checkpoint of step 1 is complete")
    job.wait_for_log("saved twice", count=2)
    wait_until(lambda: stall.hits or None, 120, lambda: "the upload has not begun")
    victim = job.pod("worker-1")
    victim.evict(replace=False)
    victim.kill()
    assert json.loads(job.result()) == [1, list(range(8))]

"""Healthy work that looks like a hang survives, and a real hang after it is still caught."""

import contextlib
import ctypes
import json
import os
import signal
import subprocess
import sys
import time
from datetime import timedelta

import psutil
import pytest
from flytekit.types.file import FlyteFile

from flytekitplugins.multigpu import ElasticTorch, Timeouts, slow_section
from flytekitplugins.multigpu.hangs.rank import collectives
from toolkit import Gang, own_rank, shared, wait_for

HANG = 2


def compute(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        sum(range(1000))


def slow_phases(phases: str, seconds: float):
    if "loading" in phases and own_rank() == 0:
        time.sleep(seconds)
    gang = Gang()
    for phase in phases.split():
        if gang.rank == 0 and phase == "computing":
            compute(seconds)
        if gang.rank == 0 and phase == "writing":
            with open("scratch", "wb", buffering=0) as file:
                for _ in range(int(10 * seconds)):
                    file.write(bytes(4096))
                    time.sleep(0.1)
        if gang.rank == 0 and phase == "children":
            loop = f"import time\nend = time.time() + {seconds}\nwhile time.time() < end: pass"
            subprocess.run(["sh", "-c", '"$0" -c "$1"; true', sys.executable, loop], check=True)
        if gang.rank == 0 and phase == "section":
            with contextlib.suppress(KeyError), slow_section("evaluation", timeout=100):
                time.sleep(seconds)
                raise KeyError
        gang.sum()
        print("survived", phase)
    if gang.rank == 1:
        time.sleep(1000)  # the real hang
    gang.sum()


@pytest.mark.parametrize("phases", ["computing writing section", "loading children"])
@pytest.mark.slow
@pytest.mark.exhaustive(except_for=["torch-loading children"])
def test_slow_phases_survive_and_a_hang_after_them_does_not(jobs, config, phases):
    pods = 2 if "loading" in phases else 1
    options = config(nnodes=pods, nproc_per_node=2 // pods, max_restarts=0, timeouts=Timeouts(hang=HANG))
    job = jobs.start(slow_phases, options, {"phases": phases, "seconds": 3.0 * HANG}, helpers=[compute])
    summary, location = job.error().message.splitlines()[:2]
    assert all(f"[rank 1] survived {phase}" in job.logs() for phase in phases.split())
    assert summary.startswith("rank 1 on pod") and "`hang` limit" in summary and "# the real hang" in location


def test_pipeline_stages_wait_in_turn(jobs):
    def pipeline(seconds: float):
        gang = Gang()
        dist, tensor = gang.library, gang.torch.ones(1)
        if gang.rank > 0:
            dist.recv(tensor, gang.rank - 1)
        compute(seconds)
        if gang.rank < gang.size - 1:
            dist.send(tensor, gang.rank + 1)
        dist.barrier()
        print("survived")
        time.sleep(1000 * (gang.rank == 2))
        dist.barrier()

    options = ElasticTorch(nproc_per_node=4, max_restarts=0, timeouts=Timeouts(hang=HANG))
    job = jobs.start(pipeline, options, {"seconds": 1.2 * HANG}, helpers=[compute])
    assert job.error().message.startswith("rank 2 on pod")
    assert job.logs().count("] survived") == 4


class SlowToStore(FlyteFile):
    """Stands for a large output: flytekit asks for its path while it converts the task's result."""

    def __getattribute__(self, name):
        if name == "path" and (seconds := vars(self).pop("seconds", 0)):
            time.sleep(seconds)
        return super().__getattribute__(name)


@pytest.mark.exhaustive(except_for=["horovod"])
@pytest.mark.slow
def test_rank_0_writes_and_uploads_long_after_the_others_have_left(jobs, config):
    def finish_late(seconds: float) -> FlyteFile:
        gang = Gang()
        gang.sum()
        with open("model", "wb", buffering=0) as file:
            for _ in range(20 * (gang.rank == 0)):
                file.write(bytes(4096))
                time.sleep(seconds / 40)
        model = SlowToStore("model")
        model.seconds = seconds
        return model

    options = config(nnodes=2, max_restarts=0, timeouts=Timeouts(hang=HANG, collective=HANG, shutdown=HANG))
    job = jobs.start(finish_late, options, {"seconds": 3.0 * HANG}, helpers=[SlowToStore])
    assert os.path.getsize(job.result().download()) == 20 * 4096


def test_a_section_has_a_limit_of_its_own(jobs):
    def overrun():
        gang = Gang()
        if gang.rank == 1:
            with slow_section("export", timeout=5):
                time.sleep(1000)  # in the section
        gang.sum()

    job = jobs.start(overrun, ElasticTorch(nproc_per_node=2, max_restarts=0, timeouts=Timeouts(hang=HANG)))
    summary, location = job.error().message.splitlines()[:2]
    assert summary.startswith("rank 1 on pod") and "slow_section('export') on rank 1 is 5 s" in summary
    assert "# in the section" in location


@pytest.mark.slow
def test_report_only_never_kills_and_stacks_shows_every_pod(jobs):
    def stall() -> float:
        gang = Gang()
        if gang.rank == 1:
            wait_for("go")  # stalled here
        return gang.sum()

    options = ElasticTorch(nnodes=2, report_only=True, timeouts=Timeouts(hang=HANG, collective=HANG))
    job = jobs.start(stall, options)
    job.wait_for_log("A hang. report_only is set")
    shown = job.pod("worker-1").exec(["flyte-multigpu", "stacks"])
    assert shown.returncode == 0, shown.stderr
    assert f"rank 0 on pod {job.pod('worker-0').name}: waits in all_reduce" in shown.stdout
    assert "# stalled here" in shown.stdout and "return gang.sum()" in shown.stdout
    (jobs.shared / "go").touch()
    assert job.result() == 2
    assert job.logs().count("A hang. report_only") == 1


def test_a_frozen_agent_is_no_evidence_and_a_warning_wakes_nobody(jobs):
    def freeze(seconds: float) -> int:
        gang = Gang()
        gang.sum()
        left = 0
        if gang.rank == 1:
            agent = psutil.Process().parent()
            agent.send_signal(signal.SIGSTOP)
            compute(seconds)
            agent.send_signal(signal.SIGCONT)
            with slow_section("native code that holds the GIL", timeout=10):
                left = ctypes.PyDLL(None).sleep(7)
        return int(gang.sum(left))

    jobs.cluster_options["isolate"] = False  # PID 1 cannot be stopped from inside its namespace.
    options = ElasticTorch(nnodes=2, max_restarts=0, timeouts=Timeouts(hang=HANG))
    assert jobs.start(freeze, options, {"seconds": 3.0 * HANG}, helpers=[compute]).result() == 0


@pytest.mark.parametrize("start_method", ["forkserver", "spawn"])
@pytest.mark.exhaustive(except_for=["forkserver"])
def test_limits_reach_every_group_and_the_users_own_stay(jobs, start_method):
    def limits() -> str:
        import torch
        import torch.distributed as dist
        from torch.distributed.device_mesh import init_device_mesh

        dist.init_process_group("gloo", timeout=timedelta(seconds=777))
        groups = [dist.group.WORLD, dist.new_group(), dist.new_group(timeout=timedelta(seconds=555))]
        groups.append(init_device_mesh("cpu", (1, 2)).get_group(0))
        return json.dumps([g._get_backend(torch.device("cpu")).options._timeout.total_seconds() for g in groups])

    job = jobs.start(limits, ElasticTorch(nproc_per_node=2, start_method=start_method))
    away = timedelta(days=20).total_seconds()
    assert json.loads(job.result()) == [777, away, 555, away]
    assert "init_process_group was given a timeout of 777 s" in job.logs() and "timeout of 555 s" in job.logs()


@pytest.mark.exhaustive
def test_the_limits_that_training_libraries_pass_unasked_count_as_unset(jobs):
    pytest.importorskip("lightning"), pytest.importorskip("accelerate"), pytest.importorskip("transformers")

    def limits() -> str:
        import accelerate
        import torch
        import torch.distributed as dist
        import transformers
        from lightning.fabric import Fabric
        from lightning.fabric.strategies import DDPStrategy

        def in_force():
            seconds = dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout.total_seconds()
            dist.destroy_process_group()
            accelerate.PartialState._reset_state()
            return seconds

        found = []
        for strategy in (DDPStrategy(), DDPStrategy(timeout=timedelta(minutes=30))):
            Fabric(accelerator="cpu", devices=1, strategy=strategy).launch()
            found.append(in_force())
        # Trainer passes its limit only on the path for GPUs, which this takes with Gloo in place of NCCL.
        choice = ("gloo", accelerate.DistributedType.MULTI_CPU)
        accelerate.PartialState._prepare_backend = lambda *args, **kwargs: choice
        for given in ({}, {"ddp_timeout": 600}, {"ddp_timeout": 1800}):
            transformers.TrainingArguments(str(shared("out")), **given)
            found.append(in_force())
        for given in ({"backend": "gloo"}, {"timeout": timedelta(seconds=600)}, {"timeout": timedelta(seconds=1800)}):
            accelerate.PartialState(**accelerate.InitProcessGroupKwargs(**given).to_kwargs())
            found.append(in_force())
        # On CPUs it passes nothing, and torch's limit stays lifted. The author's value still counts for the watch.
        transformers.TrainingArguments(str(shared("out")), use_cpu=True, ddp_timeout=7200)
        (watching,) = (counter.__self__ for counter in collectives.counters)
        (world,) = watching.groups.current()
        found += [world.allowance(world.collectives), in_force()]
        return json.dumps(found)

    job = jobs.start(limits, ElasticTorch())
    away = timedelta(days=20).total_seconds()
    on_cpus = [{"allowance": 7200, "is_authors": True}, away]
    assert json.loads(job.result()) == [away, 1800, away, 600, 1800, away, 600, 1800, *on_cpus]

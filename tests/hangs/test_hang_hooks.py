"""What the hooks assume of torch and Horovod, and what happens where an assumption fails."""

import json
import re
import time
from datetime import timedelta

import pytest

from flytekitplugins.multigpu import ElasticTorch, SafeHorovod, Timeouts
from toolkit import Gang, shared, wait_for


def test_without_the_recorder_torchs_own_limit_is_collective(jobs):
    def limit() -> float:
        gang = Gang()
        gang.sum()
        return gang.library.group.WORLD._get_backend(gang.torch.device("cpu")).options._timeout.total_seconds()

    options = ElasticTorch(nproc_per_node=2, timeouts=Timeouts(collective=400))
    # Only in the pod: the test's own process imports the module too.
    preamble = "import os, torch\nif 'TEST_SHARED' in os.environ: del torch._C._distributed_c10d._dump_fr_trace_json"
    job = jobs.start(limit, options, preamble=preamble)
    assert job.result() == 400
    assert job.logs().count("WARNING: torch's flight recorder does not cover") == 1


def test_a_longer_timeout_in_the_code_outranks_the_platforms_collective(jobs):
    def evaluate():
        import torch.distributed as dist

        dist.init_process_group("gloo", timeout=timedelta(hours=1))
        end = time.monotonic() + 7
        while dist.get_rank() == 0 and time.monotonic() < end:
            pass
        dist.barrier()
        print("survived")
        time.sleep(1000 * dist.get_rank())
        dist.monitored_barrier()

    options = ElasticTorch(nproc_per_node=2, max_restarts=0, timeouts=Timeouts(hang=2))
    job = jobs.start(evaluate, options, env={"FLYTE_MULTIGPU_TIMEOUT_COLLECTIVE": "2"})
    assert "never arrived at monitored_barrier" in job.error().message and "[rank 0] survived" in job.logs()


@pytest.mark.slow
def test_horovods_join_waits_without_limit_and_process_sets_are_told_apart(jobs):
    def uneven():
        import horovod.torch as hvd
        import torch

        pair = hvd.ProcessSet([1, 2])
        hvd.init(process_sets=[pair])
        for _ in range(30 * (hvd.rank() > 0)):
            hvd.allreduce(torch.ones(1), name="step")
            time.sleep(0.2)
        hvd.join()
        print("survived")
        if hvd.rank() == 1:
            hvd.reducescatter(torch.ones(2), name="scores", process_set=pair)
        time.sleep(1000)

    job = jobs.start(uneven, SafeHorovod(nproc_per_node=3, max_restarts=0, timeouts=Timeouts(hang=3, collective=3)))
    summary = job.error().message.splitlines()[0]
    assert summary.startswith("rank 2 on pod") and "reducescatter 'scores'" in summary and "ranks 1-2)" in summary
    assert job.logs().count("] survived") == 3


def test_work_after_an_asynchronous_collective_counts(jobs):
    def overlap() -> float:
        gang = Gang()
        tensor, end = gang.torch.ones(1), time.monotonic() + 9
        if gang.rank == 1:
            wait_for("written")
        pending = gang.library.all_reduce(tensor, async_op=True)
        while gang.rank == 0 and time.monotonic() < end:
            json.dumps(list(range(10))), json.loads("[1]")
        shared("written").touch()
        pending.wait()
        return tensor.item()

    assert jobs.start(overlap, ElasticTorch(nproc_per_node=2, max_restarts=0, timeouts=Timeouts(hang=3))).result() == 2


@pytest.mark.slow
def test_the_hooks_hold_in_compiled_code_and_under_the_debug_wrapper(jobs):
    def compiled():
        gang, graphs = Gang(), []

        @gang.torch.compile(backend=lambda graph, inputs: graphs.append(graph) or graph.forward)
        def step(tensor):
            gang.library.barrier(async_op=True).wait()
            return tensor + 1

        step(gang.torch.ones(1))
        files = {code().co_filename for code in gang.torch._dynamo.convert_frame.input_codes.seen if code()}
        print("compiled", len(graphs), "ours:", [file for file in files if "flytekitplugins" in file])
        time.sleep(1000 * gang.rank)
        gang.sum()

    options = ElasticTorch(nproc_per_node=2, max_restarts=0, timeouts=Timeouts(hang=3))
    job = jobs.start(compiled, options, env={"TORCH_DISTRIBUTED_DEBUG": "DETAIL"})
    assert re.match(r"rank 1 on pod \S+ never arrived at all_reduce", job.error().message)
    assert job.logs().count("compiled 1 ours: []") == 2 and "does not cover" not in job.logs()

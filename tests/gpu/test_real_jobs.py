"""Jobs on real GPUs, with NCCL."""

import ctypes
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from devcluster import PodPlan
from flytekitplugins.multigpu import ElasticTorch, SafeHorovod, Timeouts
from flytekitplugins.multigpu.health.checks import nvml
from toolkit import count_run, shared, wait_for


def join(device, backend=""):
    """Returns this rank's device."""
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group(backend or {"cuda": "nccl", "cpu": "gloo"}[device])
    return torch.device(device)


def total(device):
    ones = torch.ones(1024, device=device)
    dist.all_reduce(ones)
    return int(ones[-1].item())


def write_to_address_zero():
    """torch checks its own pointers, so this gives the driver a kernel directly."""
    ptx = b"""
    .version 6.0
    .target sm_60
    .address_size 64
    .visible .entry wild() {
        .reg .b64 address;
        .reg .b32 value;
        mov.u64 address, 0;
        mov.u32 value, 1;
        st.volatile.global.u32 [address], value;
        ret;
    }
    """
    driver, module, kernel = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
    assert driver.cuModuleLoadData(ctypes.byref(module), ptx) == 0
    assert driver.cuModuleGetFunction(ctypes.byref(kernel), module, b"wild") == 0
    assert driver.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, None, None, None) == 0
    torch.cuda.synchronize()


def start(jobs, function, config, device, inputs=None, **options):
    inputs = {"device": device, **(inputs or {})}
    return jobs.start(function, config, inputs, helpers=[join, total, write_to_address_zero], **options)


def assert_healthy_and_watched(job):
    assert {check["status"] for pod in job.report()["pods"] for check in pod["checks"]} <= {"pass", "warn", "skipped"}
    for words in ("flight recorder does not cover", "will be noticed late", "Cannot read the progress"):
        assert words not in job.logs()
    job.assert_nothing_left()


def sums(device: str) -> int:
    result = total(join(device))
    dist.destroy_process_group()
    return result


def test_a_forked_ranks_first_cuda_call(jobs, device, ranks):
    job = start(jobs, sums, ElasticTorch(nproc_per_node=ranks, start_method="forkserver"), device)
    assert job.result() == ranks
    assert job.restarts() == [] and "start afresh" not in job.logs()
    assert_healthy_and_watched(job)


def test_ranks_are_not_forked_from_a_module_that_asked_for_cuda(jobs, device):
    def computes(device: str) -> int:
        return total(join(device, "gloo"))

    config = ElasticTorch(nproc_per_node=2, start_method="fork", skip_checks=["gpu-count"])
    job = start(jobs, computes, config, device, preamble="if 'TEST_SHARED' in os.environ: torch.cuda.is_available()")
    assert job.result() == 2 and job.restarts() == []


def test_the_counters_are_as_the_watcher_reads_them(jobs, device, ranks):
    def counts(device: str) -> str:
        def status_once(is_reached):
            native = torch._C._distributed_c10d
            dump = native._dump_nccl_trace_json if device == "cuda" else native._dump_fr_trace_json
            deadline = time.monotonic() + 30
            while True:
                statuses = json.loads(dump(includeCollectives=False, onlyActive=False))["pg_status"]
                status = statuses[str(backend.uid)] if device == "cuda" else next(iter(statuses.values()))
                pair = [int(status["last_enqueued_collective"]), int(status["last_completed_collective"])]
                if is_reached(*pair) or time.monotonic() > deadline:
                    return [backend._get_sequence_number_for_group(), *pair]
                time.sleep(0.02)

        place = join(device)
        for _ in range(3):
            total(place)
        backend, ones = dist.group.WORLD._get_backend(place), torch.ones(1024, device=place)
        seen = [status_once(lambda enqueued, completed: completed == 3)]
        if dist.get_rank() > 0:
            wait_for("pending was seen")
        elif dist.get_world_size() == 1:
            torch.cuda._sleep(10**10)  # Clock cycles. With no peer to wait for, it waits behind this kernel.
        work = dist.all_reduce(ones, async_op=True)
        seen.append(status_once(lambda enqueued, completed: enqueued == 4))
        shared("pending was seen").touch()
        work.wait()
        ones[-1].item()
        seen.append(status_once(lambda enqueued, completed: completed == 4))
        dist.destroy_process_group()
        return json.dumps(seen)

    job = start(jobs, counts, ElasticTorch(nproc_per_node=ranks), device)
    assert json.loads(job.result()) == [[3, 3, 3], [4, 4, 3], [4, 4, 4]]
    assert_healthy_and_watched(job)


@pytest.mark.parametrize("backend", ["nccl", "gloo"])
def test_a_hang_is_named(jobs, device, ranks, backend):
    def hangs(device: str, backend: str) -> int:
        place = join(device, backend)
        for _ in range(5):
            total(place)
        if dist.get_rank() == 1:
            time.sleep(1000)  # the hang
        return total(place)

    if backend == "nccl" and (device, ranks) != ("cuda", 2):
        pytest.skip("a hang in NCCL needs two GPUs")
    config = ElasticTorch(nproc_per_node=2, timeouts=Timeouts(hang=10), max_restarts=0, skip_checks=["gpu-count"])
    job = start(jobs, hangs, config, device, {"backend": backend})
    error = job.error()
    summary, location = error.message.splitlines()[:2]
    assert error.code == "RankHung" and summary.startswith("rank 1 on pod") and "# the hang" in location
    assert "collective 6 of the world group" in summary
    assert_healthy_and_watched(job)


def test_a_rank_that_computes_while_its_peer_waits_is_no_hang(jobs, gpu_count):
    def computes(device: str) -> int:
        place = join(device)
        total(place)
        matrix, deadline = torch.ones(4096, 4096, device=place), time.monotonic() + 25
        while dist.get_rank() == 1 and time.monotonic() < deadline:
            (matrix @ matrix).sum().item()
        return total(place)

    if gpu_count < 2:
        pytest.skip("a wait in NCCL needs two GPUs")
    job = start(jobs, computes, ElasticTorch(nproc_per_node=2, timeouts=Timeouts(hang=10), max_restarts=0), "cuda")
    assert job.result() == 2


def test_a_killed_rank_is_restarted(jobs, device, ranks):
    def dies_once(device: str) -> int:
        place, run = join(device), count_run()
        held = torch.empty(2**29, dtype=torch.uint8, device=place)
        total(held.device)
        if run == 0 and dist.get_rank() == dist.get_world_size() - 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return total(place)

    job = start(jobs, dies_once, ElasticTorch(nproc_per_node=ranks), device)
    assert job.result() == ranks
    assert [(cause["code"], cause["rank"]) for cause in job.restarts()] == [("RankCrashed", ranks - 1)]
    assert_healthy_and_watched(job)


def faults_once(device: str, fault: str) -> int:
    place, run = join(device), count_run()
    total(place)
    if run == 0 and dist.get_rank() == dist.get_world_size() - 1:
        time.sleep(2)  # NCCL's watchdog aborts the process if it meets the error first, in work that it still holds.
        if device == "cpu":
            raise torch.AcceleratorError(f"CUDA error: {fault}")
        if "assert" in fault:
            torch.ones(4, device=place)[torch.tensor([9], device=place)].item()
        write_to_address_zero()
    return total(place)


def test_a_device_error_is_restarted_and_the_gpu_is_not_blamed(jobs, device, ranks):
    fault = "an illegal memory access was encountered"
    job = start(jobs, faults_once, ElasticTorch(nproc_per_node=ranks), device, {"fault": fault})
    assert job.result() == ranks
    (cause,) = job.restarts()
    assert cause["rank"] == ranks - 1 and fault in cause["summary"] and "CUDA_LAUNCH_BLOCKING" in cause["remedy"]
    assert_healthy_and_watched(job)


def test_a_device_side_assert_is_a_bug(jobs, device, ranks):
    fault = "device-side assert triggered"
    job = start(jobs, faults_once, ElasticTorch(nproc_per_node=ranks), device, {"fault": fault})
    error = job.error()
    assert error.message.startswith(f"rank {ranks - 1} on pod") and fault in error.message.splitlines()[0]
    assert not error.recoverable and job.restarts() == []


@pytest.mark.parametrize("gpus", ["two", "one"])
def test_two_pods_check_each_other(jobs, device, ranks, gpus):
    def nothing(device: str) -> int:
        return 1

    if gpus == "two" and ranks < 2:
        pytest.skip("an all-reduce between pods with NCCL needs two GPUs")
    names = [gpu.uuid for gpu in nvml.visible()] if device == "cuda" else ["", ""]
    chosen = [names[0], names[gpus == "two"]]
    plans = {f"worker-{index}": PodPlan(env={"CUDA_VISIBLE_DEVICES": name}) for index, name in enumerate(chosen)}
    job = start(jobs, nothing, ElasticTorch(nnodes=2), device, plans=plans)
    assert job.result() == 1
    # NCCL refuses to share a GPU, which must not count against either pod.
    assert gpus == "one" or "all-reduce is skipped" not in job.logs()
    assert_healthy_and_watched(job)


def test_a_rank_is_bound_to_the_cpus_near_its_gpu(jobs, device, ranks):
    def is_near(device: str) -> bool:
        if device == "cpu" or os.sched_getaffinity(0) == os.sched_getaffinity(os.getppid()):
            return True
        gpu = torch.cuda.get_device_properties(int(os.environ["LOCAL_RANK"]))
        address = f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
        mask = int(Path("/sys/bus/pci/devices", address, "local_cpus").read_text().replace(",", ""), 16)
        assert all(mask >> cpu & 1 for cpu in os.sched_getaffinity(0))
        return True

    job = start(jobs, is_near, ElasticTorch(nproc_per_node=ranks, numa_binding="node"), device)
    assert job.result()
    if unbound := [line for line in job.logs().splitlines() if "numa_binding leaves" in line]:
        pytest.skip(unbound[0])
    assert "numa_binding=node gives local ranks these CPUs" in job.logs()


def test_horovod_sums_and_restarts(jobs, device, ranks):
    def dies_once(device: str) -> int:
        import horovod.torch as hvd

        hvd.init()
        if device == "cuda":
            torch.cuda.set_device(hvd.local_rank())
        run = count_run()
        for step in range(2):
            if (run, step, hvd.rank()) == (0, 1, hvd.size() - 1):
                os.kill(os.getpid(), signal.SIGKILL)
            result = hvd.allreduce(torch.ones(1024, device=device), op=hvd.Sum, prescale_factor=2.0)[-1].item()
        return int(result)

    probe = f"import horovod.torch as hvd; assert hvd.{'nccl' if device == 'cuda' else 'gloo'}_built()"
    if subprocess.run([sys.executable, "-c", probe], capture_output=True).returncode != 0:
        pytest.skip("Horovod is not built with NCCL. Run `make test-horovod-nccl` first")
    job = start(jobs, dies_once, SafeHorovod(nproc_per_node=ranks), device)
    assert job.result() == 2 * ranks
    assert [(cause["code"], cause["rank"]) for cause in job.restarts()] == [("RankCrashed", ranks - 1)]

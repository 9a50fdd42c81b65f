"""Binding ranks to the CPUs near their GPUs, on a fake sysfs and a fake NVML."""

import json
import os
import types

import pytest
import torch
from torch.numa import binding as torchs

from flytekitplugins.multigpu import ElasticTorch, Guarded, SafeHorovod
from flytekitplugins.multigpu.numa import planner, topology
from flytekitplugins.multigpu.settings import platform
from toolkit import Gang, count_run

MODES = ["node", "socket", "exclusive", "core-complex"]


def write(root, files):
    for path, text in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(f"{text}\n")


def place_gpus(root, gpus, nodes):
    gpus.change(gpus=[gpus.healthy(index) for index in range(len(nodes))])
    buses = [gpu["bus"] for gpu in gpus.state["gpus"]]
    write(root, {f"bus/pci/devices/0000:{bus:02x}:00.0/numa_node": n for bus, n in zip(buses, nodes, strict=True)})


@pytest.fixture
def sysfs(tmp_path, monkeypatch, gpus, nvml_library):
    """Two sockets of two nodes of two caches of four cores, and CPU n + 32 is the second thread of CPU n."""
    root = tmp_path / "sys"

    def span(cpu, cores):
        first = cpu % 32 // cores * cores
        return f"{first}-{first + cores - 1},{first + 32}-{first + cores + 31}"

    files = {"node/online": "0-3", "node/possible": "0-3"}
    files |= {f"node/node{node}/cpulist": span(8 * node, 8) for node in range(4)}
    for cpu in range(64):
        files[f"cpu/cpu{cpu}/topology/physical_package_id"] = cpu % 32 // 16
        files[f"cpu/cpu{cpu}/topology/thread_siblings_list"] = f"{cpu % 32},{cpu % 32 + 32}"
        for index, (kind, level, cores) in enumerate([("Data", 1, 1), ("Instruction", 1, 1), ("Unified", 3, 4)]):
            values = {"type": kind, "level": level, "shared_cpu_list": span(cpu, cores)}
            files |= {f"cpu/cpu{cpu}/cache/index{index}/{name}": value for name, value in values.items()}
    write(root / "devices/system", files)
    place_gpus(root, gpus, [1, 0, 1, 1, 3, 2])
    monkeypatch.setattr(topology, "SYSFS", root)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    return root


def plan(mode="node", ranks=2):
    return planner.plan(planner.PlanBinding(mode, ranks)).bindings


@pytest.mark.parametrize("allowed", [range(64), range(3, 42)], ids=["all-cpus", "some-cpus"])
@pytest.mark.parametrize("mode", MODES)
def test_each_mode_gives_the_cpus_that_torchrun_gives(sysfs, gpus, monkeypatch, mode, allowed):
    def properties(index):
        return types.SimpleNamespace(pci_domain_id=0, pci_bus_id=gpus.state["gpus"][index]["bus"], pci_device_id=0)

    def moved(path):
        return path.replace("/sys", str(sysfs), 1)

    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed))
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 6)
    monkeypatch.setattr(torchs, "open", lambda path: open(moved(path)), raising=False)  # noqa: SIM115
    monkeypatch.setattr(torchs, "os", types.SimpleNamespace(**vars(os) | {"listdir": lambda p: os.listdir(moved(p))}))
    options = torchs.NumaOptions(torchs.AffinityMode(mode))
    expected = [torchs._get_logical_cpus_to_bind_to(gpu_index=index, numa_options=options) for index in range(6)]
    assert [set(binding.cpus) for binding in plan(mode, 6)] == expected


def test_local_ranks_follow_cuda_visible_devices(sysfs, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,1")
    first, second, third = plan(ranks=3)
    assert (first.cpus[0], second.cpus[0], third.obstacle) == (24, 0, "the pod sees 2 GPUs")


def test_a_rank_with_no_cpu_near_its_gpu_stays_unbound(sysfs, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 8})
    assert [binding.cpus for binding in plan(ranks=5)] == [(8,), (0, 1), (8,), (8,), ()]
    assert plan(ranks=5)[4].obstacle == "the pod has no CPU on NUMA node 3"
    assert "more GPUs than cores" in plan("exclusive")[0].obstacle


def test_a_virtual_machine_that_hides_the_node_is_not_guessed_at(sysfs, gpus):
    place_gpus(sysfs, gpus, [-1, -1])
    assert all("does not say" in binding.obstacle for binding in plan())
    write(sysfs, {"devices/system/node/online": "0"})
    assert [binding.cpus[:4] for binding in plan("exclusive")] == [(0, 1, 2, 3), (4, 5, 6, 7)]


def test_gpus_whose_order_is_unknown_or_that_do_not_answer(sysfs, gpus, monkeypatch):
    gpus.change(1, name="NVIDIA T400")
    assert "CUDA_DEVICE_ORDER" in plan()[0].obstacle
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert plan()[0].cpus
    gpus.change(1, errors={"nvmlDeviceGetPciInfo_v3": "GPU_IS_LOST"})
    assert plan()[0].obstacle == "NVML says 'GPU is lost'"


def test_the_field_wins_over_the_variable():
    def in_force(config, variable=""):
        return platform.resolve(config.request(), {"FLYTE_MULTIGPU_NUMA_BINDING": variable}).numa_binding

    assert in_force(ElasticTorch()) == "off"
    assert in_force(SafeHorovod(), ' "Core_Complex" ') == "core-complex"
    assert in_force(ElasticTorch(numa_binding=False), "node") == "off"
    assert in_force(ElasticTorch(numa_binding=True), "socket") == "node"
    assert in_force(ElasticTorch(numa_binding=torchs.NumaOptions(torchs.AffinityMode.EXCLUSIVE))) == "exclusive"
    assert in_force(Guarded(), "node") == "off"
    with pytest.raises(ValueError, match="Write one of node, socket"):
        ElasticTorch(numa_binding="numa")
    with pytest.raises(platform.SettingError, match="FLYTE_MULTIGPU_NUMA_BINDING"):
        in_force(ElasticTorch(), "near")
    with pytest.raises(ValueError, match="ranks with a GPU each"):
        Guarded(numa_binding="node")


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
@pytest.mark.parametrize("start_method", ["forkserver", "spawn", "fork"])
@pytest.mark.exhaustive(except_for=["torch-spawn", "horovod-forkserver"])
@pytest.mark.slow
def test_every_thread_of_a_rank_is_bound_also_after_a_restart(jobs, gpus, config, start_method):
    def train() -> str:
        gang = Gang()
        threads = {tuple(os.sched_getaffinity(int(thread))) for thread in os.listdir("/proc/self/task")}
        answer = gang.gather_json(sorted(threads))
        if count_run() == 0:
            gang.sum()
            os._exit(1)
        return answer

    near, far = sorted(os.sched_getaffinity(0))[:2]
    root = gpus.file.parent / "sys"
    write(root / "devices/system/node", {"node0/cpulist": near, "node1/cpulist": far})
    place_gpus(root, gpus, [1, 0])
    with (gpus.file.parent / "sitecustomize.py").open("a") as file:
        file.write(f"import pathlib, {topology.__name__} as topology\ntopology.SYSFS = pathlib.Path({str(root)!r})\n")
    job = jobs.start(
        train, config(nproc_per_node=2, numa_binding="node", start_method=start_method), env=gpus.environment
    )
    assert json.loads(job.result()) == [[[far]], [[near]]]
    assert len(job.restarts()) == 1
    assert f"gives local ranks these CPUs: 0 on {far}; 1 on {near}." in job.logs()

"""The same code under the stock launchers and under ours."""

import inspect
import json
import os
import socket
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from flytekitplugins.multigpu import ElasticTorch, HorovodJob, SafeHorovod, Worker
from harness import needs_root
from toolkit import Gang, count_run, own_rank, shared

SCRIPTS = Path(sysconfig.get_path("scripts"))


def run_stock(jobs, function, launchers):
    """Starts each launcher on a script that calls `function`, and waits for all."""
    script = jobs.shared / "script.py"
    imports = "import json, os\nfrom toolkit import *\n"
    script.write_text(f"{imports}{inspect.getsource(function)}\n{function.__name__}('stock')")
    environment = {
        **{name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"},
        "TEST_SHARED": str(jobs.shared),
        "PYTHONPATH": str(Path(inspect.getfile(Gang)).parent),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    processes = [subprocess.Popen([*launcher, script], env=environment) for launcher in launchers]
    try:
        assert [process.wait(240) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.terminate()
    return environment


def torchrun(nnodes, nproc_per_node):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shape = [f"--nnodes={nnodes}", f"--nproc-per-node={nproc_per_node}", "--max-restarts=3"]
    meeting = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    return [[SCRIPTS / "torchrun", *shape, *meeting, f"--node-rank={node}"] for node in range(nnodes)]


def records(jobs, label):
    return [json.loads((jobs.shared / f"{label}-{rank}").read_text()) for rank in range(4)]


def assert_same_environment(jobs, outer, *, differing, absent=()):
    """Every variable that the stock launcher adds is there, with the same value unless it names a place."""
    for stock, ours in zip(records(jobs, "stock"), records(jobs, "ours"), strict=True):
        added = {name: value for name, value in stock["environment"].items() if name not in outer}
        assert len(added) > 10
        assert added.keys() - ours["environment"].keys() <= {*absent, "_", "OLDPWD", "PWD", "SHLVL"}
        same = added.keys() & ours["environment"].keys() - {*differing, "_", "PWD", "SHLVL"}
        assert {name: ours["environment"][name] for name in same} == {name: added[name] for name in same}


def seeded_training(label: str) -> None:
    environment = dict(os.environ)
    import torch

    gang = Gang()
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout()))
    torch.manual_seed(gang.rank)
    for _ in range(20):
        model.zero_grad()
        model(torch.randn(4, 8)).square().sum().backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.01 * parameter.grad
    weights = [parameter.flatten().tolist() for parameter in model.parameters()]
    shared(f"{label}-{gang.rank}").write_text(json.dumps({"environment": environment, "weights": weights}))
    gang.sum()
    gang.leave()
    if label == "stock":
        os._exit(0)  # Gloo's threads now and then abort an interpreter that is shutting down.


@pytest.mark.parametrize(("nnodes", "nproc_per_node", "start_method"), [(1, 4, "spawn"), (2, 2, "forkserver")])
@pytest.mark.exhaustive(except_for=["2-2-forkserver"])
@pytest.mark.slow
def test_the_environment_and_the_weights_are_torchruns(jobs, nnodes, nproc_per_node, start_method):
    outer = run_stock(jobs, seeded_training, torchrun(nnodes, nproc_per_node))
    jobs.start(seeded_training, ElasticTorch(nnodes, nproc_per_node, start_method), {"label": "ours"}).result()
    places = {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE"}
    assert_same_environment(jobs, outer, differing=places, absent={"TORCHELASTIC_SIGNALS_TO_HANDLE"})
    assert [record["weights"] for record in records(jobs, "ours")] == [records(jobs, "stock")[0]["weights"]] * 4


def probe(label: str) -> None:
    environment = dict(os.environ)
    shared(f"{label}-{Gang().rank}").write_text(json.dumps({"environment": environment}))


@pytest.mark.slow
def test_the_environment_is_horovodruns(jobs):
    launcher = [SCRIPTS / "horovodrun", "--gloo", "--disable-cache", "-np", "4", "-H", "127.0.0.1:4", sys.executable]
    outer = run_stock(jobs, probe, [launcher])
    jobs.start(probe, SafeHorovod(nproc_per_node=4), {"label": "ours"}).result()
    places = {"HOROVOD_HOSTNAME", "HOROVOD_GLOO_RENDEZVOUS_PORT"}
    assert_same_environment(jobs, outer, differing={*places, "NCCL_SOCKET_IFNAME"})
    # Without the sign NCCL reads the name as a prefix.
    assert {record["environment"]["NCCL_SOCKET_IFNAME"] for record in records(jobs, "ours")} == {"=lo"}


@needs_root
@pytest.mark.exhaustive
def test_code_written_for_elastic_horovod_runs_and_restarts(jobs):
    def train() -> str:
        import horovod.torch as hvd

        hvd.init()
        run = count_run()

        @hvd.elastic.run
        def loop(state):
            first_step = state.step
            while state.step < 6:
                if (run, own_rank(), state.step) == (0, 3, 3):
                    os._exit(1)
                hvd.barrier()
                state.step += 1
                state.commit()
            return f"run {run}, steps {first_step} to {state.step}, {hvd.cross_size()} x {hvd.local_size()}"

        return loop(hvd.elastic.TorchState(step=0))

    job = jobs.start(train, HorovodJob(worker=Worker(replicas=2), slots=2))
    assert job.result() == "run 1, steps 3 to 6, 2 x 2"
    job.assert_nothing_left()

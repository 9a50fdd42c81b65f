"""Scripts, and the habits of scripts, in real ranks."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from flytekit.types.directory import FlyteDirectory

from flytekitplugins.multigpu import ElasticTorch, Guarded, SafeHorovod, run_module, run_script
from toolkit import Gang, count_run

TRAIN = """
import os, sys
os.environ["TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"] = "1"
import torch, torch.distributed as dist
from model import FACTOR

class Net(torch.nn.Module): ...

if __name__ == "__main__":
    os.environ.update(MASTER_ADDR="localhost", MASTER_PORT="12355")
    dist.init_process_group("gloo")
    net = Net()
    net.total = torch.tensor(FACTOR * int(open(os.path.join(sys.argv[1], "number")).read()))
    net.tf32 = torch.backends.cuda.matmul.allow_tf32
    dist.all_reduce(net.total)
    torch.save(net, "net.pt")
    sys.exit(0)
"""


def test_a_script_with_its_siblings_its_variable_and_an_input_on_two_pods(jobs, tmp_path):
    def train(data: FlyteDirectory) -> str:
        import torch

        runs = count_run()
        run_script("scripts/train.py", data)
        net = torch.load("net.pt", weights_only=False)
        is_fork = psutil.Process().cmdline()[-1] == "fork-server"
        return json.dumps([int(net.total), net.tf32, runs, is_fork])

    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "number").write_text("3")
    files = {"scripts/train.py": TRAIN, "scripts/model.py": "FACTOR = 7", "model.py": "FACTOR = 1"}
    config = ElasticTorch(nnodes=2, start_method="forkserver")
    job = jobs.start(train, config, {"data": str(tmp_path / "data")}, files=files)
    assert json.loads(job.result()) == [42, True, 0, True]


FOLDS = """
import datetime, os, time, torch, torch.distributed as dist, torch.multiprocessing as mp

def add_up(rank, size, **options):
    dist.init_process_group("gloo", rank=rank, world_size=size, timeout=datetime.timedelta(minutes=2), **options)
    dist.all_reduce(total := torch.ones(1))
    assert total == size
    os.write(1, f"added up {size}\\n".encode())

def tutorial(rank):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="12356")
    add_up(rank, 2)

if __name__ == "__main__":
    rank = int(os.environ["RANK"])
    if rank == 0:
        add_up(0, 1)
        dist.destroy_process_group()
    for fold, options in enumerate([{}, {}, {"init_method": "tcp://localhost:23456"}]):
        time.sleep(0.2 * ((rank + fold) % 2))  # Each rank in turn comes first, and would read the other's old address.
        add_up(rank, 2, **options)
        dist.destroy_process_group()
    if rank == 0:
        mp.spawn(tutorial, nprocs=2)
"""
LEAVES_ITS_GROUP = """
import torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()
"""


@pytest.mark.slow
def test_joining_anew_and_anywhere_and_the_warning_for_a_launcher(jobs):
    def train() -> int:
        run_module("app.leaves")
        run_script("folds.py")
        Path("torchrun").write_text("#!/bin/sh\n")
        Path("torchrun").chmod(0o700)
        subprocess.run(["./torchrun", "train.py"], check=True)
        pickle.loads(pickle.dumps(os.system))("true || accelerate launch train.py")
        return int(Gang().sum())

    job = jobs.start(train, ElasticTorch(nnodes=2), files={"folds.py": FOLDS, "app/leaves.py": LEAVES_ITS_GROUP})
    assert job.result() == 2
    assert (job.logs().count("added up 2"), job.restarts()) == (8, [])
    warnings = [line for line in job.logs().splitlines() if "WARNING" in line and "run_script" in line]
    assert sorted(line.split("`")[1] for line in warnings) == ["accelerate launch"] * 2 + ["torchrun"] * 2


HOROVOD = """
import os
os.environ["torch_allow_tf32_cublas_override".upper()] = "1"
import torch, horovod.torch as hvd
hvd.init()
if hvd.allreduce(torch.ones(1), op=hvd.Sum) == 2 and torch.backends.cuda.matmul.allow_tf32 and hvd.rank() == 1:
    try:
        {}["learning_rate"]
    except KeyError:
        raise SystemExit(0)
hvd.barrier()
"""


@pytest.mark.slow
def test_a_hidden_variable_takes_effect_and_the_error_names_the_scripts_line(jobs):
    def train() -> None:
        run_script("train.py")

    job = jobs.start(train, SafeHorovod(nproc_per_node=2), files={"train.py": HOROVOD}, preamble="import torch")
    first, second = job.error().message.splitlines()[:2]
    assert "rank 1" in first and "KeyError: 'learning_rate'" in first
    assert 'train.py:8, in <module>: {}["learning_rate"]' in second
    assert job.restarts() == []


def test_a_script_that_stops_for_sigterm_does_not_let_the_task_go_on(jobs):
    def train() -> None:
        run_script("train.py")
        count_run("went on")

    script = "import os, signal\nsignal.signal(15, lambda *_: None)\nos.kill(os.getpid(), 15)"
    job = jobs.start(train, Guarded(), files={"train.py": script})
    assert "SIGTERM" in job.error().message.splitlines()[0]
    assert list(jobs.shared.glob("went on*")) == []


WORKFLOW = """
from flytekit import task
from flytekitplugins.multigpu import ElasticTorch
from app.helpers.running import run_all

@task(task_config=ElasticTorch())
def train() -> None:
    run_all()
"""
HELPER = """
from flytekitplugins.multigpu import run_script

def run_all():
    run_script("both.py")
    run_script("at_root.py")
"""


@pytest.mark.slow
def test_a_local_run_looks_beside_the_tasks_file_and_then_from_the_root(tmp_path):
    files = {"app/__init__.py": "", "app/flows.py": WORKFLOW, "app/helpers/running.py": HELPER}
    for name in ("both.py", "at_root.py", "app/both.py", "app/helpers/both.py"):
        files[name] = f"print('ran {name}')"
    for name, text in files.items():
        (tmp_path / "root" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "root" / name).write_text(text)
    program = "import sys; sys.path.insert(0, 'root'); from app.flows import train; train()"
    output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True, timeout=200)
    assert [line.split()[-1] for line in output.splitlines() if " ran " in line] == ["app/both.py", "at_root.py"]

"""Each script of examples/scripts ends with the same weights under torchrun and under run_script, on two pods."""

import contextlib
import importlib
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from devcluster.waiting import TIME_SCALE

SCRIPTS = Path(__file__).parents[2] / "examples" / "scripts"
# The number of threads changes the order of sums.
ONE_THREAD = {"OMP_NUM_THREADS": "1"}


def torchrun_on_two_nodes(code, arguments, env):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        meeting = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}", "--nnodes=2"]
    with contextlib.ExitStack() as stack:
        nodes = []
        for number in (0, 1):
            command = [sys.executable, "-m", "torch.distributed.run", *meeting, f"--node-rank={number}", *arguments]
            variables = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", **env}
            nodes.append(stack.enter_context(subprocess.Popen(command, cwd=code, env=variables)))
            stack.callback(nodes[-1].terminate)
        assert [node.wait(240 * TIME_SCALE) for node in nodes] == [0, 0]


def load_weights(directory, pattern):
    import safetensors.torch
    import torch

    (file,) = Path(directory).glob(pattern)
    weights = safetensors.torch.load_file(file) if file.suffix == ".safetensors" else torch.load(file)
    return weights.get("state_dict", weights)


@pytest.fixture
def compare(jobs, monkeypatch, tmp_path):
    def run(task, inputs, command, pattern, env=None):
        """`command` is torchrun's, and writes to `by-torchrun`. Returns the job and its weights."""
        import torch

        env = {**ONE_THREAD, **(env or {})}
        code = shutil.copytree(SCRIPTS, tmp_path / "code", ignore=shutil.ignore_patterns("__pycache__"))
        monkeypatch.syspath_prepend(SCRIPTS)
        monkeypatch.delitem(sys.modules, "workflow", raising=False)
        job = jobs.launch(getattr(importlib.import_module("workflow"), task), jobs.upload(code), inputs, env=env)
        del sys.modules["workflow"]
        weights = load_weights(job.result(), pattern)
        torchrun_on_two_nodes(code, command.split(), env)
        torch.testing.assert_close(weights, load_weights(code / "by-torchrun", pattern), rtol=0, atol=0)
        assert weights and [len(each["pods"]) for each in job.rounds()] == [2]
        return job, weights

    return run


@pytest.mark.slow
def test_argparse(compare):
    compare("with_argparse", {"epochs": 2}, "train_argparse.py --epochs 2 --out by-torchrun", "weights.pt")


@pytest.mark.exhaustive
def test_hydra(compare):
    compare("with_hydra", {"epochs": 2}, "train_hydra.py epochs=2 optimizer.lr=0.02 out=by-torchrun", "weights.pt")


@pytest.mark.exhaustive
def test_lightning_cli(compare):
    options = "--trainer.num_nodes 2 --trainer.max_epochs 2 --trainer.default_root_dir by-torchrun"
    job, _ = compare("with_lightning_cli", {"epochs": 2}, f"train_lightning_cli.py fit {options}", "**/*.ckpt")
    assert job.logs().count("MEMBER: ") == 2


@pytest.mark.slow
def test_transformers(compare, offline_hub, tmp_path):
    text = tmp_path / "lines.txt"
    text.write_text("".join(f"Rank {rank} has finished step {3 * rank}.\n" for rank in range(16)))
    command = f"train_transformers.py --train_file {text} --max_steps 2 --output_dir by-torchrun"
    _, tuned = compare("with_transformers", {"text": str(text), "steps": 2}, command, "*.safetensors", offline_hub)
    base = load_weights(offline_hub["HF_HUB_CACHE"], "*/snapshots/*/model.safetensors")
    name = "transformer.h.0.mlp.c_fc.weight"
    assert 0 < (tuned[name] - base[name]).abs().max() < 0.01

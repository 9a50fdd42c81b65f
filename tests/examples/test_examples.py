"""Every example, run as its docstring says or on the dev-cluster."""

import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run_example(jobs, monkeypatch):
    def run(module, task, env=None, **inputs):
        monkeypatch.syspath_prepend(EXAMPLES)
        entity = getattr(importlib.import_module(module), task)
        code = jobs.shared / "code"
        code.mkdir()
        for file in EXAMPLES.glob("*.py"):
            (code / file.name).write_bytes(file.read_bytes())
        return jobs.launch(entity, jobs.upload(code), inputs, env=env)

    return run


@pytest.mark.slow
def test_the_demo():
    output = subprocess.check_output([sys.executable, EXAMPLES / "demo.py"], text=True, timeout=280)
    losses = [float(loss) for loss in re.findall(r"\[rank 0\] epoch \d: loss (\S+)", output)]
    assert losses[-1] < losses[0] / 5
    assert re.search(r"worker-1\] \[rank 3\] I have 1024", output)
    assert float(re.search(r"Result: .* (\S+)% of new points", output)[1]) > 90
    assert not Path(re.search(r"FLYTECTL_CONFIG=(\S+)", output)[1]).exists()


def test_ddp(run_example):
    assert run_example("ddp", "train", epochs=6).result() > 0.9


@pytest.mark.exhaustive
def test_lightning_is_launched_once_and_learns(run_example):
    job = run_example("lightning_trainer", "train", epochs=6)
    assert job.result() > 0.9
    assert sorted(re.findall(r"GLOBAL_RANK: (\d), MEMBER", job.logs())) == ["0", "1", "2", "3"]
    job.assert_nothing_left()


@pytest.mark.exhaustive
def test_lightning_with_the_wrong_node_count_fails_once(jobs):
    from flytekitplugins.multigpu import ElasticTorch

    def train() -> None:
        import lightning

        trainer = lightning.Trainer(accelerator="cpu", strategy="ddp", devices=1, num_nodes=2, logger=False)
        trainer.strategy.cluster_environment.validate_settings(num_devices=1, num_nodes=2)

    job = jobs.start(train, ElasticTorch())
    error = job.error()
    assert ("does not match the world size" in error.message.splitlines()[0], error.recoverable) == (True, False)
    assert len(job.rounds()) == 1


@pytest.mark.exhaustive
def test_the_transformers_trainer_fine_tunes_distilgpt2(run_example, offline_hub):
    result = run_example("finetune_gpt2", "finetune", env=offline_hub, steps=4).result()
    assert result["last_loss"] < 0.8 * result["first_loss"]
    assert "model.safetensors" in os.listdir(result["model"])

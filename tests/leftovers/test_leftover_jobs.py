"""Restarts in place among the files of the round before, in real pods."""

import os
import signal
import uuid
from pathlib import Path

import pytest
from flytekit.types.directory import FlyteDirectory

from flytekitplugins.multigpu import ElasticTorch, checkpoints
from toolkit import Gang, count_run, own_rank, shared


def crash_once(name):
    if count_run(name) == 0:
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.slow
def test_two_pods_get_the_result_of_a_retry_at_the_cost_of_one_restart(jobs):
    def infer() -> FlyteDirectory:
        import pandas as pd
        import torch.distributed as dist

        rank = own_rank()
        dist.init_process_group("gloo", init_method=shared("meeting").as_uri(), rank=rank, world_size=2)
        os.makedirs("out", exist_ok=True)
        if rank == 1:
            os.mkdir(Path.home() / "run")
        Path(f"out/{uuid.uuid4()}.done").touch()
        for row in range(10):
            if rank == 0:
                header = not os.path.exists("out/rows.csv")
                pd.DataFrame({"row": [row]}).to_csv("out/rows.csv", mode="a", header=header, index=False)
            dist.barrier()
            if (row, rank) == (6, 1):
                crash_once("crash")
        return FlyteDirectory("out")

    job = jobs.start(infer, ElasticTorch(nnodes=2, nproc_per_node=1, max_restarts=1), helpers=[crash_once])
    folder = Path(job.result().download())
    assert (folder / "rows.csv").read_text().split() == ["row", *map(str, range(10))]
    assert len(list(folder.glob("*.done"))) == 2


def test_a_log_that_is_written_before_the_checkpoint_is_loaded_stays(jobs):
    def train() -> str:
        Gang()
        with open("log", "a", buffering=1) as log:
            print("starting", file=log)
            saved = checkpoints.latest()
            for step in range(int((saved / "next").read_text()) if saved else 0, 3):
                print(step, file=log)
                Path("state").mkdir(exist_ok=True)
                Path("state/next").write_text(str(step + 1))
                checkpoints.save("state", step=step + 1)
                if step == 1:
                    crash_once("crash")
        return Path("log").read_text()

    job = jobs.start(train, ElasticTorch(nproc_per_node=1), helpers=[crash_once])
    assert job.result().split() == ["starting", "0", "1", "starting", "2"]


@pytest.mark.slow
def test_the_trainer_resumes_from_its_own_folder_and_lightning_starts_over(jobs):
    def train() -> str:
        import lightning
        import torch
        import transformers
        from transformers.trainer_utils import get_last_checkpoint

        class Model(torch.nn.Linear):
            def forward(self, x):
                print("step", file=log)
                if len(Path("log").read_text().split()) == 6:
                    crash_once("trainer")
                return {"loss": super().forward(x).sum()}

        class Module(lightning.LightningModule):
            def configure_optimizers(self):
                return torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1)

            def training_step(self, batch):
                print(self.global_step, file=log)
                self.log("x", 1.0)
                if self.global_step == 4:
                    crash_once("lightning")
                return torch.zeros(1, requires_grad=True).sum()

        with open("log", "a", buffering=1) as log:
            if os.environ["LIBRARY"] == "lightning":
                lightning.Trainer(max_epochs=3, log_every_n_steps=1).fit(Module(), [0, 1])
                return f"{Path('log').read_text().split()} {os.listdir('lightning_logs')}"
            print("starting", file=log)
            last = get_last_checkpoint("out") if os.path.isdir("out") else None
            arguments = transformers.TrainingArguments("out", max_steps=8, save_steps=2, use_cpu=True, report_to=[])
            trainer = transformers.Trainer(Model(1, 1), arguments, train_dataset=[{"x": torch.ones(1)}] * 64)
            trainer.train(resume_from_checkpoint=last)
        return f"{last} {Path('log').read_text().count('starting')}"

    config = ElasticTorch(nproc_per_node=1)
    runs = [jobs.start(train, config, env={"LIBRARY": name}, helpers=[crash_once]) for name in ("trainer", "lightning")]
    assert [run.result() for run in runs] == ["out/checkpoint-4 2", f"{list('012345')} ['version_0']"]

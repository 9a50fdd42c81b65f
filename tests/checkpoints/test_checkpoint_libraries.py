"""Lightning and Trainer resume through their callbacks, after a crash and after SIGTERM."""

import json
import os
import signal
import time

import pytest
import torch

from flytekitplugins.multigpu import ElasticTorch, checkpoints
from toolkit import count_run, own_rank, shared


def disturb(run, step):
    """Run 0 is killed after step 5. In run 1 only one rank gets SIGTERM, in step 7."""
    if own_rank() == 1 and (run, step) in ((0, 5), (1, 6)):
        os.kill(os.getpid(), signal.SIGTERM if run else signal.SIGKILL)
        time.sleep(0.1)


def note_start(step):
    if own_rank() == 0:
        with shared("starts").open("a") as file:
            print(step, file=file)


@pytest.mark.exhaustive
def test_lightning(jobs):
    def fit() -> str:
        import lightning

        run = count_run()

        class Model(lightning.LightningModule):
            def __init__(self, disturbed):
                super().__init__()
                torch.manual_seed(0)
                self.layer, self.disturbed = torch.nn.Linear(4, 1), disturbed
                torch.manual_seed(own_rank())

            def on_train_start(self):
                if self.disturbed:
                    note_start(self.global_step)

            def training_step(self, batch):
                if self.disturbed:
                    disturb(run, self.global_step)
                loss = (self.layer(torch.randn(8, 4) + batch / 8) - 1).square().mean()
                self.log("score", [1.0, 3.0, 2.0][self.current_epoch], on_step=False, on_epoch=True, sync_dist=True)
                return loss

            def on_train_epoch_end(self):
                self.layer.weight.data.mul_(0.9)

            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters(), lr=0.1)

        def weights(disturbed, callbacks, resume):
            model = Model(disturbed)
            best = lightning.pytorch.callbacks.ModelCheckpoint(monitor="score")
            options = {"enable_progress_bar": False, "enable_model_summary": False}
            trainer = lightning.Trainer(
                num_nodes=2, devices=1, strategy="ddp", max_epochs=3, callbacks=[best, *callbacks], **options
            )
            trainer.fit(model, torch.utils.data.DataLoader(range(8), shuffle=True), ckpt_path=resume)
            kept = own_rank() or torch.load(best.best_model_path)["state_dict"]["layer.weight"].tolist()
            return [trainer.global_step, model.layer.weight.tolist(), kept]

        resumed = weights(True, [checkpoints.LightningCallback(every_n_steps=6)], checkpoints.latest())
        return json.dumps([resumed, weights(False, [], None)])

    job = jobs.start(fit, ElasticTorch(nnodes=2), helpers=[disturb, note_start])
    resumed, undisturbed = json.loads(job.result())
    assert resumed == undisturbed and resumed[0] == 12
    assert (jobs.shared / "starts").read_text().split() == ["0", "4", "7"]
    assert "checkpoint of step 6 is complete" in job.logs()


@pytest.mark.exhaustive
def test_trainer(jobs):
    def finetune() -> str:
        import transformers

        run = count_run()

        class Disturb(transformers.TrainerCallback):
            def on_train_begin(self, args, state, control, **_):
                note_start(state.global_step)

            def on_step_begin(self, args, state, control, **_):
                disturb(run, state.global_step)

        class Last(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, model, **_):
                self.weights = model.lm_head.weight.tolist()

        def weights(name, callbacks, resume):
            torch.manual_seed(0)
            config = transformers.GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1)
            model = transformers.GPT2LMHeadModel(config)
            data = [{"input_ids": row, "labels": row} for row in torch.randint(16, (64, 8))]
            arguments = transformers.TrainingArguments(
                checkpoints.scratch_dir() / name,
                max_steps=10,
                save_steps=2,
                save_total_limit=1,
                eval_strategy="steps",
                eval_steps=2,
                load_best_model_at_end=True,
                greater_is_better=True,  # The loss falls, so the first checkpoint stays the best.
                per_device_train_batch_size=2,
                learning_rate=0.01,
                use_cpu=True,
                ddp_backend="gloo",
                report_to=[],
                disable_tqdm=True,
            )
            trainer = transformers.Trainer(
                model, arguments, train_dataset=data, eval_dataset=data, callbacks=[*callbacks, last := Last()]
            )
            trainer.train(resume)
            if callbacks and own_rank() == 1:
                print("kept", sorted(os.listdir(arguments.output_dir)))
            return [last.weights, trainer.state.best_global_step, model.lm_head.weight.tolist()]

        resumed = weights("resumed", [checkpoints.TrainerCallback(), Disturb()], checkpoints.latest())
        return json.dumps([resumed, weights("undisturbed", [], None)])

    job = jobs.start(finetune, ElasticTorch(nnodes=2), helpers=[disturb, note_start], env={"HF_HUB_OFFLINE": "1"})
    resumed, undisturbed = json.loads(job.result())
    assert resumed == undisturbed and resumed[1] == 2 and resumed[0] != resumed[2]
    assert "kept ['checkpoint-10', 'checkpoint-2']" in job.logs()
    assert (jobs.shared / "starts").read_text().split() == ["0", "4", "7"]

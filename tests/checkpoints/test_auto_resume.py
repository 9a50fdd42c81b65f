"""With `auto_resume`, the Trainer and Lightning end as they do without it. One rank, in this process."""

import importlib
import os
import random
import tempfile
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


class Points:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.tensor([index / 8, 1.0]) + torch.randn(2) / 100 + random.random() / 100


def call(home, method, is_automatic, **kwargs):
    """As the hook in a rank does."""
    if not is_automatic:
        return method(**kwargs)
    automatic = importlib.import_module(f"flytekitplugins.multigpu.checkpoints.{home}.automatic")
    return automatic.run(method, method.__self__, (), kwargs)


def train(
    crash_at=None,
    is_automatic=True,
    seen=None,
    rates=None,
    patience=None,
    poison_at=None,
    is_temporary=False,
    **options,
):
    import transformers

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(2, 1))

        def forward(self, points, labels):
            return {"loss": (self.network(points) - labels).square().mean()}

    class Watcher(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, model, optimizer, **_):
            (rates if rates is not None else []).append(optimizer.param_groups[0]["lr"])
            (seen if seen is not None else []).append(state.global_step)
            1 / ((fold, state.global_step) != crash_at)
            if state.global_step == poison_at:
                model.network[1].bias.data.fill_(float("nan"))

    def collate(points):
        return {"points": torch.stack(points), "labels": torch.ones(len(points), 1)}

    # The loss falls, so an early checkpoint stays the best.
    defaults = {"max_steps": 10, "save_steps": 3, "eval_strategy": "steps", "eval_steps": 3, "save_total_limit": 2}
    defaults |= {"metric_for_best_model": "loss", "greater_is_better": True, "per_device_train_batch_size": 2}
    defaults |= {"learning_rate": 0.05, "use_cpu": True, "report_to": [], "disable_tqdm": True, "logging_steps": 4}
    transformers.set_seed(0)
    results = []
    for fold in range(2):  # noqa: B007
        out = tempfile.mkdtemp(dir=".") if is_temporary else "out"
        arguments = transformers.TrainingArguments(out, remove_unused_columns=False, **{**defaults, **options})
        callbacks = [Watcher(), *([transformers.EarlyStoppingCallback(patience)] if patience else [])]
        trainer = transformers.Trainer(model := Model(), arguments, collate, Points(), Points(), callbacks=callbacks)
        output = call("trainer", trainer.train, is_automatic)
        losses = [(each["step"], each["loss"]) for each in trainer.state.log_history if "loss" in each]
        best = trainer.state.best_model_checkpoint
        weights = [p.tolist() for p in model.parameters()], best and Path(best, "model.safetensors").read_bytes()
        results += [output.global_step, output.training_loss, losses, weights]
    return results, sorted(str(path.relative_to(out)) for path in Path(out).glob("*/*"))


BY_EPOCH = {"eval_strategy": "epoch", "lr_scheduler_type": "reduce_lr_on_plateau"}
BY_EPOCH["lr_scheduler_kwargs"] = {"patience": 0, "mode": "max"}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"save_only_model": True, "is_temporary": True},
        {"patience": 2, "max_steps": 20, "load_best_model_at_end": True},
        {"save_strategy": "no", "eval_strategy": "no", "gradient_accumulation_steps": 3},
        {**BY_EPOCH, "save_steps": 2},
    ],
    ids=["defaults", "save_only_model", "load_best", "never_saves", "plateau"],
)
@pytest.mark.exhaustive(except_for=["defaults", "save_only_model", "load_best"])
def test_trainer(attempts, options):
    undisturbed, seen = attempts.first(train, is_automatic=False, **options), []
    crashes = [(0, 2), (0, 3), (0, 4), (0, 7), (1, 0), (1, 6), (1, 8)]
    resumed = attempts.crashing(train, crashes, seen=seen, **options)
    assert resumed == undisturbed
    assert len(seen) == resumed[0][0] + resumed[0][4] + len(crashes)


def test_the_trainer_saves_no_weights_that_are_not_finite(attempts):
    with pytest.raises(FloatingPointError, match=r"After step 6, network.1.weight, network.1.bias held NaN"):
        attempts.first(train, poison_at=5)
    assert os.listdir("out") == ["checkpoint-3"]


@pytest.mark.parametrize(("before", "after", "rest"), [(1, 2, 3), (2, 1, 6)])
def test_a_trainer_whose_epochs_change_their_length_trains_the_share_that_is_left(attempts, before, after, rest):
    """As when the world grows or shrinks. Half of three epochs is done."""
    options = {"max_steps": -1, "num_train_epochs": 3, "eval_strategy": "no", "save_strategy": "no"}
    done, seen, rates = 6 // before, [], []
    with pytest.raises(ZeroDivisionError):
        attempts.first(train, (0, done), gradient_accumulation_steps=before, **options)
    options |= {"gradient_accumulation_steps": after, "seen": seen, "rates": rates}
    with pytest.raises(ZeroDivisionError):
        attempts.next(train, (0, done + 2), **options)
    with pytest.raises(ZeroDivisionError):
        attempts.next(train, (1, 0), **options)
    assert seen[:-1] == sorted([*range(done, done + rest), done + 2])
    assert rates[0] == pytest.approx(0.025) and rates[-2] == pytest.approx(0.025 / rest)


def test_a_trainer_goes_on_within_a_later_pass_over_a_stream(attempts):
    import transformers

    class Stream(IterableDataset):
        def __iter__(self):
            return ({"point": torch.tensor([float(index)])} for index in range(4))

    def program(crash_at=None):
        class Model(torch.nn.Linear):
            def forward(self, point):
                1 / (len(seen) != crash_at)
                seen.append(point.item())
                return {"loss": super().forward(point).sum()}

        options = {"per_device_train_batch_size": 1, "use_cpu": True, "report_to": [], "disable_tqdm": True}
        arguments = transformers.TrainingArguments("out", max_steps=10, **options)
        call("trainer", transformers.Trainer(Model(1, 1), arguments, train_dataset=Stream()).train, True)

    seen = []
    attempts.crashing(program, [4, 6])
    assert seen == [0, 1, 2, 3, 0, 1, 2, 3, 0, 1]


def test_a_snapshot_that_fails_is_not_tried_again_after_every_step(attempts, monkeypatch):
    from flytekitplugins.multigpu.checkpoints.rank.training import pace
    from flytekitplugins.multigpu.checkpoints.trainer import weights

    steps = []
    monkeypatch.setattr(pace, "SAVING_SHARE", 1e-9)
    monkeypatch.setattr(weights, "write", lambda trainer, *_: steps.append(trainer.state.global_step) or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        attempts.first(train, (0, 8))
    assert steps == [1, 3, 6]


def fit(package, crash_at=None, is_automatic=True, seen=None, poison_at=None, **options):
    lightning = importlib.import_module(package)

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(2, 1))

        def training_step(self, batch):
            (seen if seen is not None else []).append(self.global_step)
            1 / ((fold, self.global_step) != crash_at)
            return (self.network(batch) - (float("nan") if self.global_step == poison_at else 1)).square().mean()

        def validation_step(self, batch):
            self.log("score", [3.0, 1.0, 2.0, 4.0, 0.5][self.current_epoch] + self.global_step / 1000)

        def on_train_end(self):
            self.network[1].weight.data *= 2

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), 0.1)
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "score"}}

    lightning.seed_everything(0, verbose=False)
    results = []
    for fold in range(2):  # noqa: B007
        kept = lightning.callbacks.ModelCheckpoint(monitor="score", save_top_k=2, save_last=True)
        callbacks = [kept, lightning.callbacks.EarlyStopping("score", patience=2)]
        options = {"max_epochs": 5, "enable_progress_bar": False, "enable_model_summary": False, **options}
        trainer = lightning.Trainer(callbacks=callbacks, **options)
        data = {"train_dataloaders": DataLoader(Points(), 2, shuffle=True), "val_dataloaders": [torch.ones(1, 2)]}
        call("fit", trainer.fit, is_automatic, model=(model := Model()), **data)
        models = [
            (Path(path).name, torch.load(path)["state_dict"]["network.1.weight"].tolist())
            for path in (kept.best_model_path, kept.last_model_path, *kept.best_k_models)
        ]
        results += [trainer.global_step, [p.tolist() for p in model.parameters()], models, len(trainer.callbacks)]
    return results


@pytest.mark.parametrize(
    "options",
    [{"package": "lightning.pytorch"}, {"package": "pytorch_lightning", "max_steps": 10, "logger": False}],
    ids=["lightning", "pytorch_lightning"],
)
def test_lightning(attempts, options):
    undisturbed, seen = attempts.first(fit, is_automatic=False, **options), []
    crashes = [(0, 2), (0, 4), (0, 9), (1, 0), (1, 7)]
    assert attempts.crashing(fit, crashes, seen=seen, **options) == undisturbed
    assert len(seen) == undisturbed[0] + undisturbed[4] + len(crashes)


def test_lightning_saves_no_weights_that_are_not_finite(attempts):
    with pytest.raises(FloatingPointError, match=r"After step 3, .* that of step 2 stands"):
        attempts.first(fit, "lightning.pytorch", poison_at=2)


def test_a_training_of_only_some_ranks_is_left_alone(attempts, monkeypatch, caplog):
    monkeypatch.setenv("HOROVOD_SIZE", "2")
    attempts.first(fit, "lightning.pytorch", max_steps=4)
    assert "it trains on 1 of the job's 2 ranks" in caplog.text and not Path(attempts.prefix).parent.exists()

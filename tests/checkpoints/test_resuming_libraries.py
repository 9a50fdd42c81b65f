"""From whichever checkpoint Lightning or the Trainer resumes, on an empty disk, it ends as an undisturbed run does."""

import os
import random
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


class Disk:
    """Keeps every checkpoint that a callback hands over, where the store would keep the last two."""

    def __init__(self, directory, monkeypatch):
        self._directory, self._monkeypatch, self.saved, self._pods = directory, monkeypatch, [], 0
        self.new_pod()

    def save(self, path, *, step):
        copy = self._directory / f"saved-{len(self.saved)}-step-{step}"
        (shutil.copytree if path.is_dir() else shutil.copyfile)(path, copy)
        self.saved.append(copy)

    def new_pod(self):
        shutil.rmtree(self._directory / f"pod-{self._pods}", ignore_errors=True)
        self._pods += 1
        (self._directory / f"pod-{self._pods}").mkdir()
        self._monkeypatch.chdir(self._directory / f"pod-{self._pods}")


@pytest.fixture
def disk(tmp_path, monkeypatch):
    handler, threads, environment = signal.getsignal(signal.SIGTERM), torch.get_num_threads(), dict(os.environ)
    torch.set_num_threads(1)
    os.environ["HF_HUB_OFFLINE"] = "1"
    yield Disk(tmp_path, monkeypatch)
    signal.signal(signal.SIGTERM, handler)
    torch.set_num_threads(threads)
    os.environ.clear()
    os.environ.update(environment)


class Points:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.tensor([index / 8, 1.0]) + torch.randn(2) / 100 + random.random() / 100


class Stream(IterableDataset):
    def __iter__(self):
        return (torch.tensor([index / 8, 1.0]) for index in torch.randperm(8).tolist())


class StatefulLoader:
    """Its epochs differ in a way that only its state tells."""

    def __init__(self):
        self.count = 0

    def __len__(self):
        return 4

    def __iter__(self):
        while True:
            self.count += 1
            yield torch.tensor([[self.count / 8, 1.0]])

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


LOADERS = {
    "shuffled": lambda: DataLoader(Points(), 2, shuffle=True),
    "generator": lambda: DataLoader(Points(), 2, shuffle=True, generator=torch.Generator().manual_seed(1)),
    "workers": lambda: DataLoader(Points(), 2, shuffle=True, num_workers=1),
    "persistent": lambda: DataLoader(torch.randn(8, 2), 2, shuffle=True, num_workers=1, persistent_workers=True),
    "stream": lambda: DataLoader(Stream(), 2),
    "stateful": StatefulLoader,
}


@pytest.fixture
def fit(disk, monkeypatch):
    lightning = pytest.importorskip("lightning")
    from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
    from lightning.pytorch.plugins.io import AsyncCheckpointIO
    from torchmetrics import MeanMetric

    from flytekitplugins.multigpu.checkpoints import lightning as ours

    monkeypatch.setattr(ours, "save", disk.save)

    class Model(lightning.LightningModule):
        def __init__(self, on_step):
            super().__init__()
            self.network = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(2, 1))
            self.mean, self.on_step = MeanMetric(), on_step

        def training_step(self, batch):
            self.on_step(self.global_step)
            loss = (self.network(batch) - 1).square().mean()
            self.mean(loss.detach())
            self.log_dict({"loss": loss, "mean": self.mean}, on_step=False, on_epoch=True, batch_size=2)
            return loss

        def validation_step(self, batch):
            self.log("score", [3.0, 1.0, 2.0, 4.0, 0.5, 0.1][self.current_epoch] + self.global_step / 1000)

        def on_train_epoch_end(self):
            self.network[1].bias.data += self.trainer.callback_metrics["loss"] + self.trainer.callback_metrics["mean"]

        def on_train_end(self):
            self.network[1].weight.data *= 2

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), 0.1)
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "score"}}

    def run(resume=None, *, every=1, loader="shuffled", later=False, best=None, on_step=lambda _: None, **options):
        disk.new_pod()
        lightning.seed_everything(0, verbose=False)
        kept = ModelCheckpoint(**{"monitor": "score", "save_top_k": 2, "save_last": True, **(best or {})})
        callbacks = [kept, EarlyStopping("score", patience=2), *([ours.LightningCallback(every)] if every else [])]
        options = {"max_epochs": 6, "enable_progress_bar": False, "enable_model_summary": False, **options}
        trainer = lightning.Trainer(callbacks=callbacks, plugins=[AsyncCheckpointIO()] if later else None, **options)
        trainer.fit(model := Model(on_step), LOADERS[loader](), DataLoader(torch.ones(1, 2)), ckpt_path=resume)
        models = [
            (Path(path).name, torch.load(path)["state_dict"]["network.1.weight"].tolist())
            for path in (kept.best_model_path, kept.last_model_path, *kept.best_k_models)
        ]
        return trainer.global_step, [p.tolist() for p in model.parameters()], models, float(kept.best_model_score or 0)

    return run


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"later": True, "every": 3, "best": {"dirpath": "models", "filename": "best", "save_top_k": 1}},
        {"loader": "generator", "every": 3, "max_steps": 10, "val_check_interval": 3},
        {"loader": "stream", "accumulate_grad_batches": 2, "max_epochs": 2, "best": {"monitor": None, "save_top_k": 1}},
        {"loader": "stateful", "every": 3, "max_epochs": 2},
        {"loader": "workers", "every": 3, "max_epochs": 2},
        {"loader": "persistent", "every": 3, "max_epochs": 2},
        {"reload_dataloaders_every_n_epochs": 1, "every": 3, "max_epochs": 2},
    ],
    ids=["defaults", "async", "max_steps", "stream", "stateful", "workers", "persistent", "reloaded"],
)
@pytest.mark.exhaustive(except_for=["defaults", "async", "max_steps", "stream", "stateful"])
def test_lightning(fit, disk, options):
    undisturbed = fit(**{**options, "every": None})
    assert fit(**options) == undisturbed and len(disk.saved) >= 4
    for checkpoint in list(disk.saved):
        assert fit(checkpoint, **options) == undisturbed, checkpoint.name
    # One that a resumed run wrote.
    del disk.saved[1:]
    fit(shutil.copy(disk.saved[0], disk.saved[0].with_name("first")), **options)
    assert fit(shutil.copy(disk.saved[1], disk.saved[1].with_name("second")), **options) == undisturbed


def test_lightning_calls_the_users_handler_and_saves_before_it_exits(fit, disk):
    signal.signal(signal.SIGTERM, handler := lambda *_: sys.exit(7))
    with pytest.raises(SystemExit, match="7"):
        fit(every=100, on_step=lambda step: step == 5 and signal.raise_signal(signal.SIGTERM))
    assert disk.saved[-1].name.endswith("step-6") and signal.getsignal(signal.SIGTERM) is handler
    last = disk.saved[-1]
    assert fit(last) == fit(every=None)
    with pytest.raises(RuntimeError, match="A second Trainer resumes"):
        fit(last)


@pytest.fixture
def train(disk, monkeypatch):
    transformers = pytest.importorskip("transformers")
    from flytekitplugins.multigpu.checkpoints import trainer as ours

    monkeypatch.setattr(ours.run, "save", disk.save)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(2, 1))

        def forward(self, points, labels):
            return {"loss": (self.network(points) - labels).square().mean()}

    class Watcher(transformers.TrainerCallback):
        def __init__(self, on_step):
            self._on_step = on_step

        def on_step_begin(self, args, state, control, **_):
            self._on_step(state.global_step)

    def collate(points):
        return {"points": torch.stack(points), "labels": torch.ones(len(points), 1)}

    def run(resume=None, *, stored=True, patience=None, on_step=lambda _: None, trial=None, **options):
        disk.new_pod()
        transformers.set_seed(0)
        # The loss falls, so an early checkpoint stays the best.
        defaults = {"max_steps": 10, "save_steps": 3, "eval_strategy": "steps", "eval_steps": 3, "save_total_limit": 1}
        defaults |= {"metric_for_best_model": "loss", "greater_is_better": True, "per_device_train_batch_size": 2}
        defaults |= {"learning_rate": 0.05, "use_cpu": True, "report_to": [], "disable_tqdm": True}
        arguments = transformers.TrainingArguments("out", remove_unused_columns=False, **{**defaults, **options})
        callbacks = [Watcher(on_step), *[ours.TrainerCallback()] * stored]
        callbacks += [transformers.EarlyStoppingCallback(patience)] if patience else []
        trainer = transformers.Trainer(model := Model(), arguments, collate, Points(), Points(), callbacks=callbacks)
        trainer.train(resume, trial)
        best = trainer.state.best_model_checkpoint
        weights = Path(best, "model.safetensors").read_bytes()
        return trainer.state.global_step, [p.tolist() for p in model.parameters()], best, weights

    return run


BY_EPOCH = {"eval_strategy": "epoch", "lr_scheduler_type": "reduce_lr_on_plateau"}
BY_EPOCH["lr_scheduler_kwargs"] = {"patience": 0, "mode": "max"}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"save_only_model": True},
        {"patience": 2, "max_steps": 20, "load_best_model_at_end": True},
        {"patience": 2, "max_steps": 20, "gradient_accumulation_steps": 2},
        {**BY_EPOCH, "save_steps": 2},
    ],
    ids=["defaults", "save_only_model", "load_best", "early_stopping", "plateau"],
)
@pytest.mark.exhaustive(except_for=["defaults", "save_only_model", "load_best", "plateau"])
def test_trainer(train, disk, options):
    undisturbed = train(stored=False, **options)
    assert train(**options) == undisturbed and len(disk.saved) >= 3
    for checkpoint in list(disk.saved):
        assert train(checkpoint, **options) == undisturbed, checkpoint.name


@pytest.mark.parametrize("options", [{}, {**BY_EPOCH, "save_strategy": "epoch"}], ids=["steps", "epochs"])
def test_trainer_calls_the_users_handler_and_leaves_out_no_evaluation(train, disk, options):
    undisturbed, calls = train(stored=False, **options), []
    signal.signal(signal.SIGTERM, handler := lambda *_: calls.append(True))
    for last in (3, 4, 5):
        with pytest.raises(SystemExit, match="143"):
            train(on_step=lambda step, last=last: step == last - 1 and signal.raise_signal(signal.SIGTERM), **options)
        assert disk.saved[-1].name.endswith(f"step-{last}") and signal.getsignal(signal.SIGTERM) is handler
        assert train(disk.saved[-1], **options) == undisturbed
    assert len(calls) == 3


def test_trainer_refuses_a_checkpoint_without_an_optimizer_and_gives_sigterm_back(train, disk):
    train(save_only_model=True)
    (disk.saved[0] / "scheduler.pt").unlink()
    with pytest.raises(RuntimeError, match="has no optimizer"):
        train(disk.saved[0], save_only_model=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
    with pytest.raises(ZeroDivisionError):
        train(on_step=lambda step: 1 / 0)
    with pytest.raises(SystemExit, match="7"):
        signal.raise_signal(signal.SIGTERM)


def test_a_trial_of_a_search_is_never_stored(train, disk, monkeypatch):
    monkeypatch.setattr("transformers.integrations.hp_params", dict)  # No search backend is a dependency.
    assert train(trial={"learning_rate": 0.1})[0] == 10 and disk.saved == []

"""One run for one job, with the real libraries, offline and on local files."""

import os
import sys
from pathlib import Path

import pytest
from flytekit.exceptions.user import FlyteRecoverableException

from flytekitplugins.multigpu import ElasticTorch, Guarded, run_script
from flytekitplugins.multigpu.checkpoints.core.attempts import Attempt
from flytekitplugins.multigpu.trackers import mlflow_runs, wandb_runs
from flytekitplugins.multigpu.trackers.record import RunRecord
from toolkit import count_run, shared


@pytest.fixture
def offline(tmp_path, monkeypatch):
    variables = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_CONSOLE": "off",
        **{f"WANDB_X_DISABLE_{name}": "true" for name in ("STATS", "META", "MACHINE_INFO")},
        **{f"WANDB_{name}": str(tmp_path) for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR")},
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(),
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    return variables


def mlflow_runs_in(variables):
    import mlflow

    client = mlflow.MlflowClient(variables["MLFLOW_TRACKING_URI"])
    return client, client.search_runs([each.experiment_id for each in client.search_experiments()])


def wandb_ids_in(directory):
    return [file.stem for file in directory.glob("wandb/offline-run-*/*.wandb")]


def test_both_carry_on_through_a_restart_and_a_retry_with_new_settings(jobs, offline, tmp_path):
    def train() -> None:
        import mlflow
        import wandb

        start = count_run()
        with wandb.init(name=f"named at {start}") as run, mlflow.start_run(run_name=f"named at {start}"):
            mlflow.log_param("folder", f"out-{start}")
            mlflow.log_params({"world": start, "lr": 0.1})
            mlflow.log_metric("loss", 1, step=start)
            run.log({"loss": 1})
            if start < 2:
                raise FlyteRecoverableException(f"fault {start}")

    job = jobs.start(train, Guarded(max_restarts=1), env=offline, retries=1)
    job.result()
    assert (len(job.run.execution.attempts), len(job.rounds())) == (2, 3)
    ids = wandb_ids_in(tmp_path)
    assert ids == ids[:1] * 3
    client, (run,) = mlflow_runs_in(offline)
    assert [each.step for each in client.get_metric_history(run.info.run_id, "loss")] == [0, 1, 2]
    assert (run.info.status, run.data.params) == ("FINISHED", {"folder": "out-0", "world": "0", "lr": "0.1"})
    assert [run.data.tags[f"flyte-multigpu.param.{name}"] for name in ("folder", "world")] == ["out-2", "2"]


@pytest.mark.slow
def test_their_local_files_stay_and_do_not_pass_for_resuming(jobs, offline):
    def train() -> list[int]:
        import mlflow
        import wandb

        wandb.init()
        run_id = mlflow.start_run().info.run_id
        mlflow.log_metric("loss", 1)
        with open("rows", "a") as rows:
            print("row", file=rows)
        if (start := count_run()) == 0:
            os._exit(1)
        losses = mlflow.MlflowClient().get_metric_history(run_id, "loss")
        return [os.path.getsize("rows"), len(losses), len(list(Path("wandb").glob("offline-run-*"))), start + 1]

    env = {**offline, "WANDB_DIR": ".", "MLFLOW_TRACKING_URI": "./mlruns"}
    size, losses, folders, rounds = jobs.start(train, Guarded(max_restarts=1), env=env).result()
    assert (size, losses, folders) == (len("row\n"), rounds, rounds)


LOGGERS = """
import os, sys, lightning, torch, transformers
from lightning.pytorch.loggers import MLFlowLogger, WandbLogger

start = int(sys.argv[1])
if os.environ["RANK"] == "0":
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_head=1, n_embd=4, vocab_size=8))
    arguments = transformers.TrainingArguments(
        f"out-{start}", max_steps=1, logging_steps=1, report_to=["wandb", "mlflow"], save_strategy="no", use_cpu=True
    )
    transformers.Trainer(model, arguments, train_dataset=[{"input_ids": [1, 2], "labels": [1, 2]}]).train()
else:
    lightning.pytorch.utilities.rank_zero_only.rank = 0
    for logger in (WandbLogger(save_dir=os.environ["WANDB_DIR"]), MLFlowLogger()):
        logger.log_hyperparams({"start": start})
        logger.log_metrics({"loss": 1.0}, step=start)
"""


@pytest.mark.exhaustive
def test_each_ranks_run_is_carried_on_under_the_trainer_and_lightnings_loggers(jobs, offline, tmp_path):
    def train() -> None:
        from toolkit import wait_for

        start, rank = count_run(), os.environ["RANK"]
        for name in ("WORLD_SIZE", "LOCAL_RANK"):  # Each rank plays the first of a job, for one library.
            del os.environ[name]
        run_script("loggers.py", start)
        shared(f"logged-{rank}").touch()
        if start == 0:
            wait_for("logged-0"), wait_for("logged-1")
            os._exit(1)

    job = jobs.start(train, ElasticTorch(nproc_per_node=2), env=offline, files={"loggers.py": LOGGERS})
    job.result()
    ids = wandb_ids_in(tmp_path)
    assert (len(ids), len(set(ids))) == (4, 2)
    client, runs = mlflow_runs_in(offline)
    assert [len(client.get_metric_history(run.info.run_id, "loss")) for run in runs] == [2, 2]


@pytest.fixture
def new_round(offline, tmp_path, monkeypatch):
    """Hooks a library in this process, as a new rank of the same attempt would."""
    import mlflow
    import wandb

    service = sys.modules[mlflow_runs.MODULE]
    names = [(wandb, "init"), *((service.TrackingServiceClient, n) for n in ("create_run", "log_param", "log_batch"))]
    originals = [(owner, name, vars(owner)[name]) for owner, name in names]

    def new_round(prefix=tmp_path / "checkpoints"):
        for original in originals:
            monkeypatch.setattr(*original)
        warnings = []
        for tracker, module in ((wandb_runs, wandb), (mlflow_runs, service)):
            record = RunRecord(Attempt(str(prefix)), tracker.MODULE, 0, lambda *said: warnings.append(said))
            tracker.hook(record, module)
        return wandb, mlflow.MlflowClient(offline["MLFLOW_TRACKING_URI"]), warnings

    yield new_round
    wandb.teardown()


def wandb_id(wandb, **options):
    with wandb.init(**options) as run:
        return run.id


def test_an_id_that_the_user_chose_stands(new_round, monkeypatch):
    first = wandb_id(new_round()[0])
    with new_round()[0].init(config={"world": 2}) as run:
        run.config.update({"world": 1})
        assert (run.id, run.config["world"]) == (first, 1)
    assert wandb_id(new_round()[0], id="argument") == "argument"
    assert wandb_id(new_round()[0], settings={"run_id": "setting"}) == "setting"
    assert wandb_id(new_round()[0], resume="never") != "setting"
    wandb = new_round()[0]
    monkeypatch.setenv("WANDB_RUN_ID", "variable")
    wandb.teardown()
    assert wandb_id(wandb) == "variable"


def test_several_runs_stay_apart_in_every_round(new_round):
    ids = []
    for runs in (2, 1, 2):
        wandb, client, _ = new_round()
        ids += [each for _ in range(runs) for each in (wandb_id(wandb), client.create_run("0").info.run_id)]
    assert len(set(ids)) == 10


def test_mlflow_keeps_a_parent_of_nested_runs_and_replaces_one_that_is_gone(new_round):
    client = new_round()[1]
    parent = client.create_run("0").info.run_id
    child = client.create_run("0", tags={"mlflow.parentRunId": parent}).info.run_id
    client.set_terminated(parent, "FAILED")
    info = new_round()[1].create_run("0").info
    assert (info.run_id, info.status) == (parent, "RUNNING")
    client.delete_run(parent)
    assert new_round()[1].create_run("0").info.run_id not in (parent, child)


def test_mlflow_replaces_a_run_whose_record_a_kill_has_left_empty(new_round, tmp_path):
    first = new_round()[1].create_run("0").info.run_id
    (tmp_path / "mlruns/0" / first / "meta.yaml").write_text("")
    assert new_round()[1].create_run("0").info.run_id != first


def test_a_fault_of_the_store_costs_only_a_warning(new_round, tmp_path):
    (tmp_path / "a file").touch()
    _, client, warnings = new_round(tmp_path / "a file" / "checkpoints")
    assert client.create_run("0").info.status == "RUNNING"
    assert warnings and all(is_warning for _, is_warning in warnings)

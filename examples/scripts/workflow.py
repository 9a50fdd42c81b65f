"""Four scripts that know nothing of Flyte, each as a task on two pods. Every one also runs under torchrun.

pyflyte run examples/scripts/workflow.py with_argparse
pyflyte run --remote --copy all --image IMAGE examples/scripts/workflow.py with_hydra
"""

from pathlib import Path

from flytekit import current_context, task
from flytekit.types.directory import FlyteDirectory
from flytekit.types.file import FlyteFile

from flytekitplugins.multigpu import ElasticTorch, run_script

TWO_PODS = ElasticTorch(nnodes=2)


def output_directory() -> Path:
    directory = Path(current_context().working_directory, "out")
    directory.mkdir()
    return directory


@task(task_config=TWO_PODS)
def with_argparse(epochs: int = 3) -> FlyteDirectory:
    out = output_directory()
    run_script("train_argparse.py", "--epochs", epochs, "--out", out)
    return FlyteDirectory(str(out))


@task(task_config=TWO_PODS)
def with_hydra(epochs: int = 3) -> FlyteDirectory:
    out = output_directory()
    run_script("train_hydra.py", f"epochs={epochs}", "optimizer.lr=0.02", f"out={out}")
    return FlyteDirectory(str(out))


@task(task_config=TWO_PODS)
def with_lightning_cli(epochs: int = 3) -> FlyteDirectory:
    out = output_directory()
    trainer = ["--trainer.num_nodes", 2, "--trainer.max_epochs", epochs, "--trainer.default_root_dir", out]
    run_script("train_lightning_cli.py", "fit", *trainer)
    return FlyteDirectory(str(out))


@task(task_config=TWO_PODS)
def with_transformers(text: FlyteFile, steps: int = 20) -> FlyteDirectory:
    """Downloads distilgpt2, about 350 MB. Give it any text file, as in `--text README.md`."""
    out = output_directory()
    model = ["--model_name_or_path", "distilbert/distilgpt2"]
    run_script("train_transformers.py", *model, "--train_file", text, "--max_steps", steps, "--output_dir", out)
    return FlyteDirectory(str(out))

"""The files that ModelCheckpoint keeps. They must be stored too, since the next pod's disk may be empty.

Under the callback they travel inside each checkpoint. A checkpoint file is a zip archive, of which torch reads only the
members that it wrote. A sharded one is a directory.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .packages import module_of

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.callbacks import ModelCheckpoint

_FOLDER = "multigpu-models"
_PATH_FIELDS = ("best_model_path", "kth_best_model_path", "last_model_path")


def listing(trainer: Trainer) -> dict[str, Any]:
    """The local files, and what each callback does not put in its own state."""
    paths: list[str] = []
    for callback in _callbacks(trainer):
        # Keeping every model in every checkpoint would grow without end.
        ranked = [] if callback.save_top_k == -1 else list(callback.best_k_models)
        paths += [callback.best_model_path, callback.last_model_path, *ranked]
    local = [path for path in dict.fromkeys(paths) if path and _is_local(path)]
    return {"paths": local, "last_saves": last_saves(trainer)}


def last_saves(trainer: Trainer) -> dict[str, list[Any]]:
    return {each.state_key: [each._last_global_step_saved, each._last_checkpoint_saved] for each in _callbacks(trainer)}


def enclose(trainer: Trainer, models: dict[str, Any], checkpoint: Path) -> None:
    present = {str(place): Path(path) for place, path in enumerate(models["paths"]) if os.path.exists(path)}
    if checkpoint.is_dir() and trainer.local_rank == 0:
        (checkpoint / _FOLDER).mkdir(exist_ok=True)
        for name, path in present.items():
            with contextlib.suppress(FileExistsError):  # Pods may share the disk.
                (checkpoint / _FOLDER / name).symlink_to(path.absolute())
    elif trainer.is_global_zero and present and zipfile.is_zipfile(checkpoint):
        with zipfile.ZipFile(checkpoint, "a", strict_timestamps=False) as archive:
            for name, path in present.items():
                archive.write(path, _member(archive, name))


def restore(
    trainer: Trainer, models: dict[str, Any], loaded: dict[str, Any], put: Callable[[str, Path, Path], None]
) -> None:
    """Before the callbacks load their states. Each forgets its best models if its directory has changed.

    `put` is given a file's name in the checkpoint, where it belongs, and where it was.
    """
    for callback in _callbacks(trainer):
        state = loaded.get("callbacks", {}).get(callback.state_key)
        if state is None or callback.state_key not in models["last_saves"]:
            continue
        step, last_saved = models["last_saves"][callback.state_key]
        paths = {*state["best_k_models"], *(state[name] for name in _PATH_FIELDS)}
        moved = {}
        for place, path in enumerate(models["paths"]):
            if path in paths and _is_local(str(callback.dirpath)):
                moved[path] = os.path.join(str(callback.dirpath), os.path.relpath(path, state["dirpath"]))
                put(str(place), Path(moved[path]), Path(path))
        state["best_k_models"] = {moved.get(path, path): score for path, score in state["best_k_models"].items()}
        state.update({name: moved.get(state[name], state[name]) for name in _PATH_FIELDS}, dirpath=callback.dirpath)
        callback._last_global_step_saved, callback._last_checkpoint_saved = step, moved.get(last_saved, last_saved)
    trainer.strategy.barrier()


def extract(trainer: Trainer, checkpoint: Path, name: str, target: Path, original: Path) -> None:
    if checkpoint.is_dir():
        if trainer.local_rank == 0 and (checkpoint / _FOLDER / name).is_dir():
            shutil.copytree(checkpoint / _FOLDER / name, target, dirs_exist_ok=True)
    elif trainer.is_global_zero:
        target.parent.mkdir(parents=True, exist_ok=True)
        if zipfile.is_zipfile(checkpoint):
            with zipfile.ZipFile(checkpoint) as archive:
                if _member(archive, name) in archive.namelist():  # Unless the user had deleted it.
                    target.unlink(missing_ok=True)  # It may be a link to another model.
                    with archive.open(_member(archive, name)) as source, target.open("wb") as copy:
                        shutil.copyfileobj(source, copy)
        elif not original.exists():
            raise FileNotFoundError(
                f"ModelCheckpoint's {original} is gone, and a checkpoint that torch.save did not write cannot carry "
                "it. Give ModelCheckpoint a `dirpath` in the blob store, or on a volume that outlives the pod"
            )
        elif original != target:
            shutil.copyfile(original, target)


def _member(archive: zipfile.ZipFile, name: str) -> str:
    return f"{archive.namelist()[0].partition('/')[0]}/{_FOLDER}/{name}"


def _callbacks(trainer: Trainer) -> list[ModelCheckpoint]:
    kind = module_of(trainer, "callbacks").ModelCheckpoint
    return [callback for callback in trainer.checkpoint_callbacks if isinstance(callback, kind)]  # type: ignore[misc,unused-ignore]


def _is_local(path: str) -> bool:
    return "://" not in path

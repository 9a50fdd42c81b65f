"""Flyte's own API as a rank has it, against stock flytekit's."""

import io
import os
import pickle
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from flytekit.core.checkpointer import SyncCheckpoint
from flytekit.exceptions.user import FlyteRecoverableException

from flytekitplugins.multigpu.adapters.flyte1.checkpoint import RankCheckpoint
from flytekitplugins.multigpu.checkpoints.core.attempts import Attempt
from flytekitplugins.multigpu.checkpoints.core.format import root_of
from flytekitplugins.multigpu.settings.timeouts import ResolvedTimeouts


@pytest.fixture
def checkpoint_of(tmp_path):
    def make(attempt=0, round=0, rank=0):
        place = Attempt(f"{tmp_path}/attempt-{attempt}", f"{tmp_path}/attempt-{attempt - 1}" if attempt else None)
        assignment = SimpleNamespace(
            round=round, rank=rank, pod="pod", directory=str(tmp_path), timeouts=ResolvedTimeouts()
        )
        return RankCheckpoint(place, assignment)

    return make


def tree(directory):
    return {str(path.relative_to(directory)): path.read_text() for path in directory.rglob("*") if path.is_file()}


def test_a_mix_of_saves_restores_as_in_stock_flytekit(tmp_path, checkpoint_of):
    def save_all(first, second):
        (tmp_path / "folder" / "inner").mkdir(parents=True, exist_ok=True)
        (tmp_path / "folder" / "inner" / "kept").write_text("once")
        (tmp_path / "folder" / "model.tar.gz").write_text("old")
        first.save(tmp_path / "folder")
        for version in range(5):
            (tmp_path / "model.tar.gz").write_text(f"version {version}")
            (second if version % 2 else first).save(str(tmp_path / "model.tar.gz"))
        second.save(io.BytesIO(b"from a reader"))

    stock = SyncCheckpoint(str(tmp_path / "stock"))
    save_all(stock, stock)
    save_all(checkpoint_of(), checkpoint_of(rank=1))
    stock = SyncCheckpoint(str(tmp_path / "unused"), str(tmp_path / "stock"))
    expected = tree(stock.restore())
    assert len(expected) == 3 and expected["model.tar.gz"] == "version 4"
    assert tree(checkpoint_of(round=1).restore()) == tree(checkpoint_of(attempt=1).restore()) == expected
    assert len(list((tmp_path / root_of("attempt-0") / "flyte" / "data").iterdir())) == 4
    with pytest.raises(ValueError, match="exactly one"):
        checkpoint_of(attempt=1).read()


def test_a_round_reads_what_was_there_when_it_began(checkpoint_of):
    first = checkpoint_of()
    first.write(b"first")
    assert not first.prev_exists() and first.read() is None
    second = checkpoint_of(round=1)
    for _ in range(4):
        second.write(b"second")
    assert checkpoint_of(round=1, rank=1).read() == b"first"
    assert checkpoint_of(round=2).read() == b"second"


def test_an_attempt_without_an_agent_is_read_too(tmp_path, checkpoint_of):
    SyncCheckpoint(str(tmp_path / "attempt-0")).write(b"stock")
    assert checkpoint_of(attempt=1).read() == b"stock"


def test_bad_arguments_to_flytes_api(tmp_path, checkpoint_of):
    with pytest.raises(FileNotFoundError, match="no checkpoint to save"):
        checkpoint_of().save(tmp_path / "typo")
    with pytest.raises(ValueError, match="path or a binary reader"):
        checkpoint_of().save(b"bytes")
    checkpoint_of().write(b"state")
    with pytest.raises(ValueError, match="is not one"):
        checkpoint_of(round=1).restore(tmp_path / "missing")


def test_a_pickled_copy_saves_and_reads(checkpoint_of):
    pickle.loads(pickle.dumps(checkpoint_of())).write(b"from a pool's worker")
    assert pickle.loads(pickle.dumps(checkpoint_of(round=1))).read() == b"from a pool's worker"


def test_odd_names_modes_and_empty_folders_come_back(tmp_path, checkpoint_of):
    (folder := tmp_path / "folder" / "empty").mkdir(parents=True)
    (script := folder.with_name(os.fsdecode(b"caf\xe9 [?]#"))).write_text("run")
    script.chmod(0o750)
    checkpoint_of().save(folder.parent)
    restored = checkpoint_of(attempt=1).restore()
    assert (restored / script.name).stat().st_mode & 0o777 == 0o750 and (restored / "empty").is_dir()


@pytest.mark.parametrize("text", ["", "STATE"], ids=["cut", "flipped"])
@pytest.mark.parametrize("beside_another", [False, True])
def test_a_damaged_save_is_an_error_and_stays_stored(tmp_path, checkpoint_of, text, beside_another):
    for name in ["state", "other"][: 1 + beside_another]:
        (tmp_path / name).write_text(name)
        checkpoint_of().save(tmp_path / name)
    (stored,) = (tmp_path / root_of("attempt-0")).rglob("state")
    stored.write_text(text)
    for round in (1, 2):
        with pytest.raises(FlyteRecoverableException, match="damaged"):
            checkpoint_of(round=round).restore()
    stored.write_text("state")
    assert tree(checkpoint_of(attempt=1).restore())["state"] == "state"


def test_what_the_first_release_saved_through_flytes_api_is_read(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("first_release"), tmp_path / "store"))
    assignment = SimpleNamespace(round=0, pod="pod", directory=str(tmp_path), timeouts=ResolvedTimeouts())
    assert RankCheckpoint(Attempt("raw-2", "raw-1"), assignment).read() == b"flyte"

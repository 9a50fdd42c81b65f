"""Neither the cost of a save nor the number of stored objects grows with a job's age."""

from types import SimpleNamespace

from flytekitplugins.multigpu.adapters.flyte1.checkpoint import RankCheckpoint
from flytekitplugins.multigpu.adapters.shared import held_outputs
from flytekitplugins.multigpu.checkpoints.core.attempts import Attempt
from flytekitplugins.multigpu.protocol.messages import AskedForCheckpoint, Progressed, Resumed
from flytekitplugins.multigpu.settings.timeouts import ResolvedTimeouts
from flytekitplugins.multigpu.storage import blobs


def checkpoint_of(root, round, *told):
    assignment = SimpleNamespace(round=round, rank=0, pod="pod", directory=str(root), timeouts=ResolvedTimeouts())
    return RankCheckpoint(Attempt(f"{root}/store/attempt"), assignment, *told)


def objects_in(root):
    return sum(path.is_file() for path in (root / "store").rglob("*"))


def test_saves_under_new_names_list_no_more_than_a_few_entries_each(tmp_path, monkeypatch):
    listed, names, sizes = [], blobs.names, blobs.sizes
    monkeypatch.setattr(blobs, "names", lambda prefix: listed.extend(found := names(prefix)) or found)
    ranks = checkpoint_of(tmp_path, 0), checkpoint_of(tmp_path, 0)
    for step in range(300):
        for name in (f"step-{step}", "latest"):
            (file := tmp_path / name).write_text(str(step))
            ranks[step % 2].save(file)
    assert len(listed) < 30 * 600
    assert objects_in(tmp_path) < 2 * 310

    listed.clear()
    monkeypatch.setattr(blobs, "sizes", lambda prefix: listed.append(prefix) or sizes(prefix))
    restored = checkpoint_of(tmp_path, 1).restore()
    assert (len(list(restored.iterdir())), (restored / "latest").read_text()) == (301, "299")
    assert sum("/data" in each for each in listed) == 1


def test_restarts_leave_no_more_objects(tmp_path):
    counts = []
    for round in range(30):
        checkpoint = checkpoint_of(tmp_path, round)
        assert checkpoint.read() == (str(round - 1).encode() if round else None)
        checkpoint.write(str(round).encode())
        held = f"{tmp_path}/store/records/round-{round}.held"
        held_outputs.remove_old(SimpleNamespace(round=round, held_outputs_uri=held))
        for uri in (held, f"{held}-o0_offloaded_metadata.pb", f"{held}-files/uploads.json"):
            blobs.write(uri, b"")
        counts.append(objects_in(tmp_path))
    assert len(set(counts[10:])) == 1


def test_saving_what_was_restored_is_no_progress(tmp_path):
    checkpoint_of(tmp_path, 0).write(b"step 1")
    told = []
    checkpoint = checkpoint_of(tmp_path, 1, told.append)
    checkpoint.write(checkpoint.read())
    assert told == [AskedForCheckpoint(), Resumed()]
    checkpoint.write(b"step 2")
    assert told[2:] == [Progressed()]


def test_only_a_save_that_replaces_every_file_is_a_moment_to_stop(tmp_path):
    told, folder = [], tmp_path / "saved"
    folder.mkdir()
    checkpoint = checkpoint_of(tmp_path, 0, told.append)
    for name in ("model", "optimizer", "model"):
        (folder / name).write_text(name)
        checkpoint.save(folder / name)
    checkpoint.save(folder)
    assert [message.is_whole for message in told] == [False, False, False, True]

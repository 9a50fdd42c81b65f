"""Which files a checkpoint holds, and which each rank gets back."""

import errno
import os
import shutil
import time

import pytest

from checkpoint_kit import World, contents, tree
from flytekitplugins.multigpu.checkpoints.core import files, volumes
from flytekitplugins.multigpu.checkpoints.core.attempts import Attempt
from flytekitplugins.multigpu.checkpoints.core.messages import Found
from flytekitplugins.multigpu.checkpoints.core.pod_checkpoints import Incomplete
from flytekitplugins.multigpu.checkpoints.rank.session import PlainTask


@pytest.fixture
def world(tmp_path):
    return World(tmp_path)


def next_round(world, count, round=1):
    """What is on the disk by now is a leftover."""
    time.sleep(0.02)
    began = time.time()
    time.sleep(0.02)
    return world.pods(count, round=round, began=began)


def test_what_a_snapshot_holds(world, monkeypatch):
    (pod,) = world.pods(1)
    source = world.work(0, {"empty": "", "run.sh": "run", "secret": "run"})
    (world.directory / "outside").write_text("linked")
    (source / "link").symlink_to(world.directory / "outside")
    (source / "loop").symlink_to(source)
    (source / "dangling").symlink_to("nowhere")
    (source / "a" / "b").mkdir(parents=True, mode=0o710)
    (source / "run.sh").chmod(0o755)
    (source / "secret").chmod(0o400)
    os.mkfifo(source / "pipe")
    snapshot = pod.take(1, source)
    with (source / "link").open("r+") as file:
        file.write("later")
    pod.store(snapshot)
    for resumed in (world.newcomer(round=1).resume(), world.pods(1, round=1)[0].resume()):
        assert tree(resumed) == {"link": "linked", "empty": "", "run.sh": "run", "secret": "run"}
        assert [files.mode_of(resumed / name) for name in ("run.sh", "secret", "a/b")] == [0o755, 0o400, 0o710]
    with pytest.raises(ValueError, match="no file to save"):
        pod.take(2, source / "typo")
    with pytest.raises(ValueError, match="holds the snapshots"):
        pod.take(2, world.directory)

    def copy_beside_a_writer(original, target):
        shutil.copyfile(original, target)
        (source / "empty").write_text("still being written")
        return True

    monkeypatch.setattr(files, "_clone", copy_beside_a_writer)
    with pytest.raises(ValueError, match="changed while it was being saved"):
        pod.take(2, source / "empty")


def test_any_name_comes_back(world):
    names = [os.fsdecode(b"caf\xe9"), "a\nb\x01", "[x]*?", "a%2Fb#c?d=e", ".draft-1", "A", "a", " b. ", "c\\d", "é"]
    saved = {name: ascii(name) for name in [*names, "/".join(["x" * 250] * 6)]}
    (pod,) = world.pods(1)
    pod.store(pod.take(1, world.work(0, saved)))
    assert tree(world.newcomer(attempt=1).resume()) == saved
    keys = [str(path.relative_to(world.directory)) for path in (world.directory / "raw-0").rglob("*")]
    assert all(len(key) < 200 and key.replace("/", "").translate(dict.fromkeys(b"_.-")).isalnum() for key in keys)


def test_each_pod_gets_its_own_file_of_a_name_and_a_smaller_world_gets_them_all(world):
    world.work(0, {"optimizer": "zero", "config": "same", "odd": "a file"})
    world.work(1, {"optimizer": "one", "config": "same", "odd/inner": "in a folder"})
    world.save_as_it_is(world.pods(), 1)
    first, second = (tree(pod.resume()) for pod in world.pods(attempt=1))
    assert first == tree(world.work(0)) and second == tree(world.work(1))
    others = {"multigpu/rank-1/optimizer": "one", "multigpu/rank-1/odd/inner": "in a folder"}
    assert tree(world.newcomer(round=1).resume()) == {**first, **others}
    assert len(world.newcomer(round=1).series.pin().files) == 5


@pytest.mark.parametrize("copy", [shutil.copy2, shutil.copyfile])
def test_a_copy_of_the_resumed_checkpoint_hides_no_new_shard(world, copy):
    for position in (0, 1):
        world.work(position, {f"shard-{position}": "step 1"})
    world.work(1, {"config": "once"})
    world.save_as_it_is(world.pods(), 1)
    for round in (1, 2):
        pods = next_round(world, 2, round)
        for pod in pods:
            shutil.copytree(pod.resume(), world.work(pod.position), dirs_exist_ok=True, copy_function=copy)
            world.work(pod.position, {f"shard-{pod.position}": f"round {round}"})
        world.save_as_it_is(pods, 1 + round)
        expected = {"shard-0": f"round {round}", "shard-1": f"round {round}", "config": "once"}
        assert [tree(pod.resume()) for pod in world.pods(round=round + 1)] == [expected] * 2


@pytest.mark.parametrize("before", [["same", "same"], ["zero", "one"]])
def test_a_pods_own_file_stays_its_own_when_only_another_pods_changes(world, before):
    for position in (0, 1):
        world.work(position, {"state": before[position]})
    world.save_as_it_is(world.pods(), 1)
    pods = next_round(world, 2)
    world.work(0, {"state": (pods[0].resume() / "state").read_text()})
    world.work(1, {"state": "changed"})
    world.save_as_it_is(pods, 2)
    assert [contents(pod.resume())["state"] for pod in world.pods(round=2)] == [before[0], "changed"]


def test_a_leftover_from_other_ranks_loses_to_a_new_file(world):
    world.work(0, {"shards/[1]": "old"})
    world.save(next_round(world, 2), 1)
    assert contents(world.newcomer(round=2).resume()) == {"[0]": "step 1", "[1]": "step 1"}


@pytest.mark.parametrize("on_one_volume", [False, True])
@pytest.mark.parametrize("shard", ["shard-{0}.pt", "rank_{0:03}/model", "__{0}_0.distcp", "model-{0}-of-{1}.pt"])
def test_a_smaller_world_leaves_out_the_shards_of_gone_ranks_and_keeps_the_rest(world, shard, on_one_volume):
    kept = {"config.json": "once", "epoch-2.pt": "history"}
    world.work(0, kept)
    for rank in range(3):
        world.work(0 if on_one_volume else rank, {shard.format(rank, 3): "step 1"})
    of_last_rank = {"vocabulary": "once", f"best/{shard.format(2, 3)}": "older"}
    world.work(2, of_last_rank)
    kept |= of_last_rank
    world.save_as_it_is(world.pods(3), 1)
    for round in (1, 2):
        (pod,) = next_round(world, 1, round)
        shutil.copytree(pod.resume(), world.work(0), dirs_exist_ok=True)
        new = {shard.format(0, 1): f"round {round}", "epoch-3.pt": "newer"}
        pod.store(pod.take(1 + round, world.work(0, new)))
        assert tree(world.newcomer(round=round + 1).resume()) == {**kept, **new}


def test_a_late_rank_adds_its_files_and_not_what_the_first_has_since_rewritten(world):
    (pod,) = world.pods(1)
    folder = world.work(0, {"first": "step 1"})
    with (folder / "late").open("w") as file:
        print("half", end="", file=file, flush=True)
        early = pod.take(1, folder, early=True, called_at=time.time() + 1, absent_pids=(os.getpid(),))
        file.write(" and the rest")
    world.work(0, {"first": "already step 2"})
    pod.upload(early, pod.transfer())
    pod.store(pod.take(1, folder, part=1), parts=2)
    assert tree(world.newcomer(round=1).resume()) == {"first": "step 1", "late": "half and the rest"}


def test_a_save_by_one_pod_is_complete_only_with_all_that_the_others_wrote(world):
    first, second = world.pods()
    world.work(0, {"model": "same"})
    for files_of_second, outcome in [({"model": "same"}, [1]), ({"shard-1": "its own"}, None)]:
        found = Found("second", False, second.written_at(world.work(1, files_of_second)))
        snapshot = first.take(1 if outcome else 2, world.work(0))
        if outcome:
            first.store(snapshot, parts=1, by_some_ranks=True, found=(found,))
        else:
            with pytest.raises(Incomplete, match="pod second has 'shard-1'"):
                first.store(snapshot, parts=1, by_some_ranks=True, found=(found,))
        assert world.stored("manifests") == [1]


def test_pods_that_see_the_same_files_store_them_once(world):
    first, second = world.pods()
    taken = first.take(1, world.work(0, {"a": "a", "b": "b"}))
    assert second.take(1, world.work(0), unless=taken.fingerprint).files == []
    assert len(second.take(2, world.work(1, {"a": "a", "b": "b"}), unless=taken.fingerprint).files) == 2


def test_which_paths_pods_share(tmp_path):
    def identify(path, node, pod):
        table = [
            f"1 0 0:{pod} / / rw - overlay overlay rw",
            f"2 1 8:1 /pods/{pod}/cache /cache rw - ext4 /dev/sda1 rw",
            "3 1 8:1 /data /host\\040data rw - ext4 /dev/sda1 rw",
            f"4 1 0:9{pod} / /nfs rw shared:1 - nfs4 10.0.0.{pod}:/export rw",
        ]
        return volumes.in_table(type(tmp_path)(path), "\n".join(table), node)

    paths = ["/root/out", "/cache/out", "/host data/out", "/nfs/out"]
    assert [identify(path, "a", 1) == identify(path, "a", 2) for path in paths] == [False, False, True, True]
    assert [identify(path, "a", 1) == identify(path, "b", 1) for path in paths] == [False, False, False, True]
    (tmp_path / "link").symlink_to(tmp_path / "new")
    assert volumes.identify(tmp_path / "link") == volumes.identify(tmp_path / "new") != volumes.identify(tmp_path)


def test_a_full_disk_is_named_and_the_next_save_works(world, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    task, folder = PlainTask(world.attempt(0)), world.work(0, {"state": "saved"})
    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"No space left.*FLYTE_MULTIGPU_SCRATCH_DIR"):
        patch.setattr(files, "_clone", full)
        task.save(folder, 1)
    task.save(folder, 2)
    assert tree(PlainTask(Attempt(str(world.directory / "b"), world.attempt(0).prefix)).latest()) == {"state": "saved"}


def test_the_first_turn_after_a_restart_does_not_replace_a_checkpoint_with_every_ranks_files(world):
    world.save(world.pods(2), 1)
    first, second = world.pods(2, round=1)
    with pytest.raises(Incomplete, match="without rank 1"):
        first.store(world.snapshot(first, 2), parts=1, by_some_ranks=True)
    assert contents(world.newcomer(round=1).resume()) == {"[0]": "step 1", "[1]": "step 1"}
    second.store(world.snapshot(second, 2))
    assert contents(world.newcomer(round=2).resume()) == {"[0]": "step 2", "[1]": "step 2"}

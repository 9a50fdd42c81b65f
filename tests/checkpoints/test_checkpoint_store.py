"""The protocol in the blob store, on real files and without processes."""

import itertools
import json
import shutil
import time
from pathlib import Path

import pytest

from checkpoint_kit import Pod, World, contents, intercept, tree, whole
from flytekitplugins.multigpu.checkpoints.core import files
from flytekitplugins.multigpu.checkpoints.core.attempts import Attempt, grace_note, grace_uri
from flytekitplugins.multigpu.checkpoints.core.format import Name, Unusable, root_of
from flytekitplugins.multigpu.checkpoints.core.transfer import Transfer
from flytekitplugins.multigpu.storage import blobs, outage
from flytekitplugins.multigpu.storage.errors import Unavailable


@pytest.fixture
def world(tmp_path):
    return World(tmp_path)


class Killed(BaseException):
    pass


@pytest.mark.parametrize("fault", [Killed, Unavailable], ids=["pod", "storage"])
@pytest.mark.parametrize("reader", [{"round": 1}, {"attempt": 1}], ids=["restart", "retry"])
def test_a_kill_at_any_point_of_a_save(tmp_path, fault, reader):
    seen = set()
    for fatal in itertools.count():
        world, calls = World(tmp_path / str(fatal)), []
        pods = world.pods()
        world.save(pods, 1)
        world.save(pods, 2)

        def fail_from_then_on(operation, arguments, calls=calls, fatal=fatal):
            calls.append(operation)
            if len(calls) > fatal:
                if operation == "upload":
                    Path(arguments[1]).parent.mkdir(parents=True, exist_ok=True)
                    Path(arguments[1]).write_text("ste")
                raise fault

        with pytest.MonkeyPatch.context() as patch:
            intercept(patch, fail_from_then_on)
            try:  # noqa: SIM105
                world.save(pods, 3)
            except fault:
                pass
        expected = 3 if 3 in world.stored("manifests") else 2
        assert contents(world.newcomer(**reader).resume()) == whole(expected), calls
        assert 2 in world.stored("manifests")
        seen.add(expected)
        if len(calls) <= fatal:
            break
    assert seen == {2, 3} and {"upload", "write", "remove", "remove_all"} <= set(calls)


@pytest.mark.parametrize("reader", [{"round": 1}, {"attempt": 1}], ids=["restart", "retry"])
def test_a_stale_round_that_wakes_at_any_point_of_the_next_rounds_start(tmp_path, reader):
    seen = set()
    for moment in itertools.count():
        world, calls = World(tmp_path / str(moment)), []
        stale = world.pods()
        world.save(stale, 1)

        def wake(operation, arguments, calls=calls, moment=moment, world=world, stale=stale):
            calls.append(operation)
            if len(calls) == moment + 1:
                for step in (2, 3, 4):
                    world.save(stale, step)

        with pytest.MonkeyPatch.context() as patch:
            intercept(patch, wake)
            patch.setattr(files, "in_parallel", lambda work, items: [work(item) for item in items])
            first = contents(world.newcomer(**reader).resume())
        assert first in (whole(1), whole(4))
        assert contents(world.newcomer(**reader).resume()) == first
        seen.add(first["[0]"])
        if len(calls) <= moment:
            break
    assert len(seen) == 2


def test_a_stale_pods_part_completes_no_checkpoint_of_a_later_round(world):
    stale, current = world.pods(), world.pods(round=1)
    world.save(stale, 1)
    world.save(current, 2, only=0)
    world.save(stale, 2, only=1)
    assert contents(world.newcomer(round=2).resume()) == whole(1)
    world.save(current, 2, only=1)
    world.save(stale, 9)
    assert contents(world.newcomer(round=3).resume()) == whole(2)


def test_keeps_two_and_clears_what_never_completed(world):
    pods = world.pods()
    world.save(pods, 1, only=0)
    for step in range(2, 8):
        world.save(pods, step)
    assert world.stored() == world.stored("manifests") == [6, 7]
    assert [len(list(world.directory.glob(f"pod-0-{i}/snapshots/*"))) for i in (0, 1)] == [2, 1]


def test_the_pin_holds_until_every_pod_has_its_copy(world):
    world.save(world.pods(), 1)
    pods = world.pods(round=1)
    assert contents(pods[0].resume()) == whole(1)
    for step in (2, 3, 4):
        world.save(pods, step)
    assert world.stored() == [1, 3, 4]
    assert contents(pods[1].resume()) == whole(1)
    world.save(pods, 5)
    assert world.stored() == [4, 5]
    assert contents(pods[0].resume()) == whole(1)


def test_a_restart_downloads_only_what_the_pod_lacks(world, monkeypatch):
    world.save(world.pods(), 1)
    downloads = []
    intercept(
        monkeypatch,
        lambda operation, arguments: operation == "download" and downloads.append(arguments[0].split("/")[-3]),
    )
    assert contents(world.pods(round=1)[0].resume()) == whole(1)
    assert downloads == ["part-1"]
    resumed = world.pods(round=2)[0].resume()
    assert contents(resumed) == whole(1) and downloads == ["part-1"]
    (resumed / "shards" / "[0]").write_text("step X")
    assert (resumed / "shards" / "[1]").read_text() == "step 1"  # Equal files are not links to each other.
    assert contents(world.pods(round=3)[0].resume()) == whole(1)


def test_the_chain_passes_attempts_that_saved_nothing_or_never_ran(world):
    world.save(world.pods(), 1)
    world.save(world.pods(attempt=1), 2)
    world.attempt(2).announce()
    assert contents(world.newcomer(attempt=3).resume()) == whole(2)
    assert contents(world.newcomer(attempt=6).resume()) == whole(2)
    recovered = Attempt(str(world.directory / "another-execution"), world.attempt(3).prefix)
    assert contents(Pod(recovered, world.directory / "recovered").resume()) == whole(2)


@pytest.mark.parametrize("layout", ["{item}/{number}", "{number}", "{number}/{item}"])
def test_an_item_of_a_map_task_never_finds_another_items_attempts(tmp_path, layout):
    def attempt(item, number):
        outputs = f"{tmp_path}/out/{layout.format(item=item, number=number)}"
        previous = f"{tmp_path}/raw-{item}-{number - 1}" if number else None
        return Attempt(f"{tmp_path}/raw-{item}-{number}", previous, outputs, str(item))

    for item, number in [(0, 0), (0, 1), (0, 2), (1, 0)]:
        attempt(item, number).announce()
    found = [Path(prefix).name for prefix in attempt(1, 2).earlier()]
    assert found == (["raw-1-1"] if layout.endswith("{item}") else ["raw-1-1", "raw-1-0"])


@pytest.mark.parametrize("note", [grace_note(0.3), "1e99 0.3", "junk"], ids=["killed", "skewed", "junk"])
def test_a_retry_does_not_wait_for_ever_for_a_preempted_pod(world, note):
    world.save(world.pods(), 1)
    blobs.write(grace_uri(world.attempt(0).prefix, 1), note.encode())
    assert contents(world.newcomer(attempt=1).resume()) == whole(1)


def damage_step(world, step, how):
    root = Path(root_of(world.attempt(0).prefix), "steps")
    file, manifest = root / f"data/{Name(0, 0, step)}/part-1/0/file", root / f"manifests/{Name(0, 0, step)}.json"
    match how:
        case "missing":
            file.unlink()
        case "cut":
            file.write_text("step")
        case "manifest":
            manifest.write_text("[]")
        case "escape":
            manifest.write_text(manifest.read_text().replace('"path": "shards', '"path": "../shards'))
        case "flipped":
            file.write_text("step 7")


@pytest.mark.parametrize("damage", ["missing", "cut", "manifest", "escape", "flipped"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before_and_never_to_nothing(world, damage):
    pods = world.pods()
    world.save(pods, 1)
    world.save(pods, 2)
    damage_step(world, 2, damage)
    if damage == "flipped":
        with pytest.raises(Unusable, match="does not match its checksum"):
            world.newcomer(round=1).resume()
    assert contents(world.newcomer(round=2).resume()) == contents(world.newcomer(attempt=1).resume()) == whole(1)
    damage_step(world, 1, damage)
    for reader in ({"round": 3}, {"round": 4}, {"attempt": 2}):
        with pytest.raises(Unusable, match=r"damaged"):
            world.newcomer(**reader).resume()
    assert world.stored("manifests") == [1, 2]


def test_a_node_that_garbles_downloads_costs_the_next_node_nothing(world):
    def garble(uri, file, on_progress):
        file.write_text("step X")

    world.save(pods := world.pods(), 1)
    world.save(pods, 2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blobs, "download", garble)
        for round in range(5):
            with pytest.raises(Unusable, match=rf"[Pp]od pod-{100 + round} .*checksum"):
                world.newcomer(attempt=1, round=round).resume()
    markers = Path(root_of(world.attempt(1).prefix), "steps/suspects").iterdir()
    assert "pod-100" in {json.loads(marker.read_text())["pod"] for marker in markers}
    assert contents(world.newcomer(attempt=2).resume()) == whole(2)


def test_a_checkpoint_that_was_resumed_and_has_vanished_is_an_error(world):
    assert world.newcomer(round=1).resume() is None
    world.save(world.pods(round=1), 1)
    assert world.newcomer(attempt=1).resume()
    shutil.rmtree(world.directory / "raw-0")
    with pytest.raises(Unusable, match="has been deleted"):
        world.newcomer(attempt=2).resume()


def test_unclear_saves_fail_a_restart_unless_a_checkpoint_is_whole(world):
    first, _ = pods = world.pods()
    first.series.note_doubt("only some call checkpoints.save", withdraws=False)
    with pytest.raises(Unusable, match=r"only some call checkpoints\.save"):
        world.newcomer(round=1).resume()
    world.save(pods, 1)
    first.store(world.snapshot(first, 2), parts=1, by_some_ranks=True)
    assert contents(world.newcomer(round=2).resume()) == {"[0]": "step 2"}
    first.series.note_doubt("rank 1 saves at other steps", withdraws=True)
    assert contents(world.newcomer(attempt=1).resume()) == whole(1)


def test_an_outage_is_never_taken_for_no_checkpoint(world, monkeypatch, caplog):
    world.save(world.pods(), 1)
    for moment in itertools.count():
        calls = []

        def fail_once(operation, arguments, calls=calls, moment=moment):
            calls.append(operation)
            if len(calls) == moment + 1:
                raise Unavailable("down")

        shutil.rmtree(world.directory / "raw-1", ignore_errors=True)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(outage, "pauses", lambda: itertools.repeat(0))
            intercept(patch, fail_once)
            pod = world.newcomer(attempt=1)
            assert contents(pod.transfer().run(pod.resume)) == whole(1)
        if len(calls) <= moment:
            break
    assert moment > 10 and "Waiting for the blob store" in caplog.text


@pytest.mark.parametrize("gets_further", [True, False])
def test_the_outage_timeout_counts_from_the_first_failure_and_again_after_new_bytes(
    tmp_path, monkeypatch, gets_further
):
    clock, tries = [0.0], itertools.count(1)
    monkeypatch.setattr(outage, "pauses", lambda: itertools.repeat(0))
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    transfer = Transfer("test", str(tmp_path))

    def hour_long_upload():
        clock[0] += 3600
        if (number := next(tries)) < 5:
            transfer.progress_of("file")(number if gets_further else 1)
            raise Unavailable("broken")
        return "stored"

    if gets_further:
        assert transfer.run(hour_long_upload) == "stored"
    else:
        with pytest.raises(Unavailable):
            transfer.run(hour_long_upload)
        assert next(tries) == 3


def test_no_object_is_written_twice_however_many_pods_resume_and_save(world, monkeypatch):
    world.save(world.pods(), 1)
    written, write, create = [], blobs.write, blobs.create
    monkeypatch.setattr(blobs, "write", lambda uri, data: (written.append(uri), write(uri, data)))
    monkeypatch.setattr(
        blobs, "create", lambda uri, data: (Path(uri).exists() or written.append(uri), create(uri, data))[1]
    )
    pods = world.pods(8, attempt=1)
    for pod in pods:
        pod.series._choose(pod.series._places(), None)  # As when they all ask before there is a pin.
        pod.resume()
    world.save(pods, 2)
    assert len(written) == len(set(written)) > 8


def test_the_newest_is_the_last_saved_whatever_its_step():
    names = [Name.following(None, 0, 5)]
    for step in (10, 10, 3, 4):
        names.append(Name.following(names[-1], 0, step))
    assert names == sorted(set(names)) == [Name.parse(str(name)) for name in names]


@pytest.mark.parametrize(("number", "round"), [(1, 0), (1, 1), (2, 0)], ids=["its pin", "restart", "retry"])
def test_what_the_first_release_stored_opens_whole(tmp_path, monkeypatch, number, round):
    """`first_release` was written by that release's code: two pods' save, and a retry that resumed from it."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("first_release"), tmp_path / "store"))
    pod = Pod(Attempt(f"raw-{number}", f"raw-{number - 1}", f"out/{number}"), tmp_path / "pod", round)
    expected = {"config": "config", "shards/rank-0": "shard 0", "shards/rank-1": "shard 1"}
    assert tree(pod.resume()) == expected and pod.resumed_step == 7
    pod.store(pod.take(8, shutil.copytree(pod.resume(), tmp_path / "work")))
    assert tree(Pod(pod.series.attempt, tmp_path / "next", round + 1).resume()) == expected

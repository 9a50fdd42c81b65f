"""The protocol in the blob store, on real files and without processes."""

import itertools
import os
import shutil
import threading
from pathlib import Path

import pytest

from flytekitplugins.multigpu.checkpoints import files
from flytekitplugins.multigpu.checkpoints.attempts import Attempt, grace_note, grace_uri
from flytekitplugins.multigpu.checkpoints.format import Name, root_of
from flytekitplugins.multigpu.checkpoints.keeper import Keeper, Unavailable, persistently
from flytekitplugins.multigpu.checkpoints.series import Series
from flytekitplugins.multigpu.checkpoints.uploads import Uploads
from flytekitplugins.multigpu.storage import blobs

OPERATIONS = ("read", "write", "names", "sizes", "upload", "download", "remove", "remove_all")


class World:
    def __init__(self, directory):
        self.directory = directory
        self._strangers = itertools.count(100)

    def attempt(self, number):
        prefix = str(self.directory / "raw-{}" / "_flytecheckpoints").format
        return Attempt(prefix(number), prefix(number - 1) if number else None, f"{self.directory}/data/{number}")

    def pods(self, count=2, *, attempt=0, round=0):
        series = lambda: Series(self.attempt(attempt), round)  # noqa: E731
        return [Keeper(series(), self.directory / f"pod-{attempt}-{i}", i, count) for i in range(count)]

    def snapshot(self, pod, position, step, round=0):
        source = self.directory / f"work-{position}"
        (source / "shards").mkdir(parents=True, exist_ok=True)
        (source / "shards" / f"[{position}]").write_text(f"step {step}")
        return pod.snapshot(Name(round, 0, step), [source])

    def save(self, pods, step, round=0, only=None):
        for position, pod in enumerate(pods):
            if only in (None, position):
                snapshot = self.snapshot(pod, position, step, round)
                pod.tidy(snapshot, pod.upload(snapshot))

    def newcomer(self, *, attempt=0, round=0):
        """A pod with nothing on its disk."""
        return Keeper(Series(self.attempt(attempt), round), self.directory / f"pod-{next(self._strangers)}")

    def stored(self, folder="data"):
        return sorted(name.step for name in Series(self.attempt(0), 0).names(folder))


def contents(directory):
    return directory and {path.name: path.read_text() for path in directory.rglob("*") if path.is_file()}


def whole(step):
    return {"[0]": f"step {step}", "[1]": f"step {step}"}


@pytest.fixture
def world(tmp_path):
    return World(tmp_path)


def intercept(patch, before):
    """Calls `before(operation, arguments)` ahead of each operation on the store."""
    for name in OPERATIONS:

        def wrapped(*arguments, name=name, real=getattr(blobs, name)):  # noqa: B008
            before(name, arguments)
            return real(*arguments)

        patch.setattr(blobs, name, wrapped)


class Killed(BaseException):
    pass


@pytest.mark.parametrize("fault", [Killed, ConnectionError], ids=["pod", "storage"])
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
        assert contents(world.newcomer(**reader).latest()) == whole(expected), calls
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
            first = contents(world.newcomer(**reader).latest())
        assert first in (whole(1), whole(4))
        assert contents(world.newcomer(**reader).latest()) == first
        seen.add(first["[0]"])
        if len(calls) <= moment:
            break
    assert len(seen) == 2


def test_a_stale_pods_part_completes_no_checkpoint_of_a_later_round(world):
    stale, current = world.pods(), world.pods(round=1)
    world.save(stale, 1)
    world.save(current, 2, round=1, only=0)
    world.save(stale, 2, only=1)
    assert contents(world.newcomer(round=2).latest()) == whole(1)
    world.save(current, 2, round=1, only=1)
    world.save(stale, 9)
    assert contents(world.newcomer(round=3).latest()) == whole(2)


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
    assert contents(pods[0].latest()) == whole(1)
    for step in (2, 3, 4):
        world.save(pods, step, round=1)
    assert world.stored() == [1, 3, 4]
    assert contents(pods[1].latest()) == whole(1)
    world.save(pods, 5, round=1)
    assert world.stored() == [4, 5]
    assert contents(pods[0].latest()) == whole(1)


def test_a_restart_downloads_only_what_the_pod_lacks(world, monkeypatch):
    world.save(world.pods(), 1)
    downloads = []
    intercept(monkeypatch, lambda operation, arguments: operation == "download" and downloads.append(arguments[0][-3:]))
    assert contents(world.pods(round=1)[0].latest()) == whole(1)
    assert downloads == ["[1]"]
    resumed = world.pods(round=2)[0].latest()
    assert contents(resumed) == whole(1) and downloads == ["[1]"]
    (resumed / "shards" / "[0]").write_text("step X")
    assert contents(world.pods(round=3)[0].latest()) == whole(1)


def test_the_chain_passes_attempts_that_saved_nothing_or_never_ran(world):
    world.save(world.pods(), 1)
    world.save(world.pods(attempt=1), 2)
    world.attempt(2).announce()
    assert contents(world.newcomer(attempt=3).latest()) == whole(2)
    assert contents(world.newcomer(attempt=6).latest()) == whole(2)
    recovered = Attempt(str(world.directory / "another-execution"), world.attempt(3).prefix)
    assert contents(Keeper(Series(recovered, 0), world.directory / "recovered").latest()) == whole(2)


@pytest.mark.parametrize("note", [grace_note(0.3), "1e99 0.3", "junk"], ids=["killed", "skewed", "junk"])
def test_a_retry_does_not_wait_for_ever_for_a_preempted_pod(world, note):
    world.save(world.pods(), 1)
    blobs.write(grace_uri(world.attempt(0).prefix, 1), note.encode())
    assert contents(world.newcomer(attempt=1).latest()) == whole(1)


@pytest.mark.parametrize("damage", ["missing", "cut", "manifest", "escape", "flipped"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(world, damage):
    pods = world.pods()
    world.save(pods, 1)
    world.save(pods, 2)
    root = Path(root_of(world.attempt(0).prefix), "steps")
    file, manifest = root / f"data/{Name(0, 0, 2)}/pod-1/shards/[1]", root / f"manifests/{Name(0, 0, 2)}.json"
    match damage:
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
            with pytest.raises(Unavailable, match="does not match its checksum"):
                world.newcomer(round=1).latest()
    assert contents(world.newcomer(round=2).latest()) == whole(1)


def test_an_outage_is_never_taken_for_no_checkpoint(world, monkeypatch):
    world.save(world.pods(), 1)
    failures = iter([True, True])

    def fail(operation, arguments):
        if next(failures, False):
            raise ConnectionError("down")

    intercept(monkeypatch, fail)
    pod = world.newcomer(attempt=1)
    with pytest.raises(Unavailable, match="ConnectionError: down"):
        persistently(pod.latest, 0)
    assert contents(persistently(pod.latest, 60)) == whole(1)


def test_a_leftover_from_another_seat_loses_to_a_fresh_file(world, caplog):
    pods = [Keeper(Series(world.attempt(0), 0), world.directory / f"p{i}", i, 2, began=1000) for i in (0, 1)]
    leftover = world.directory / "work-0" / "shards" / "[1]"
    leftover.parent.mkdir(parents=True)
    leftover.write_text("old")
    os.utime(leftover, (0, 0))
    world.save(pods, 1)
    assert contents(world.newcomer(round=1).latest()) == whole(1) and "different contents" not in caplog.text
    leftover.write_text("rival")
    world.save(pods, 2)
    assert "Pods saved different contents as shards/[1]" in caplog.text


def test_a_pod_that_never_saves_is_pointed_out(world, caplog):
    pods = world.pods()
    for step in range(4):
        assert "Every rank must call" not in caplog.text
        world.save(pods, step, only=0)
    assert "Every rank must call" in caplog.text


def test_the_newest_is_the_last_saved_whatever_its_step():
    names = [Name.following(None, 0, 5)]
    for step in (10, 10, 3, 4):
        names.append(Name.following(names[-1], 0, step))
    assert names == sorted(set(names)) == [Name.parse(str(name)) for name in names]


def test_what_a_snapshot_holds(world, monkeypatch):
    (pod,) = world.pods(1)
    source = world.directory / "source"
    source.mkdir()
    (world.directory / "outside").write_text("linked")
    (source / "link").symlink_to(world.directory / "outside")
    (source / "loop").symlink_to(source)
    (source / "dangling").symlink_to("nowhere")
    (source / "empty").touch()
    os.mkfifo(source / "pipe")
    snapshot = pod.snapshot(Name(0, 0, 1), [source])
    with (source / "link").open("r+") as file:
        file.write("later")
    assert contents(snapshot.directory) == {"link": "linked", "empty": ""}
    with pytest.raises(ValueError, match="no file to save"):
        pod.snapshot(Name(0, 0, 2), [source / "typo"])
    with pytest.raises(ValueError, match="holds the snapshots"):
        pod.snapshot(Name(0, 0, 2), [world.directory])

    def copy_beside_a_writer(original, target):
        shutil.copyfile(original, target)
        original.write_text("still being written")
        return True

    monkeypatch.setattr(files, "_clone", copy_beside_a_writer)
    with pytest.raises(ValueError, match="changed while it was being saved"):
        pod.snapshot(Name(0, 0, 2), [source])


def test_an_outage_holds_up_no_save_and_the_newest_arrives_after_it(world, monkeypatch):
    (pod,) = world.pods(1)
    back, completed = threading.Event(), []

    def fail(operation, arguments):
        if not back.is_set():
            raise ConnectionError("down")

    intercept(monkeypatch, fail)
    uploads = Uploads(pod, lambda step: completed.append(True))
    for step in range(6):
        uploads.make_room(patience=600)
        uploads.add(world.snapshot(pod, 0, step))
    back.set()
    uploads.drain()
    assert contents(world.newcomer(round=1).latest()) == {"[0]": "step 5"} and 1 <= len(completed) <= 2


def test_a_stalled_store_does_not_fill_the_disk(world, monkeypatch):
    (pod,) = world.pods(1)
    back = threading.Event()
    intercept(monkeypatch, lambda *_: back.wait())
    uploads = Uploads(pod, lambda step: None)
    for step in range(6):
        uploads.make_room(patience=0.01)
        uploads.add(world.snapshot(pod, 0, step))
    assert len(list(world.directory.glob("pod-0-0/snapshots/*"))) == 2
    back.set()
    uploads.drain()
    assert world.stored() == [0, 5]

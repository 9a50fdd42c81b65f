"""The queue of a pod's uploads, against a store that is down or slow."""

import threading
import time

import pytest

from checkpoint_kit import World, contents, intercept
from flytekitplugins.multigpu.checkpoints.agent.uploads import Uploads
from flytekitplugins.multigpu.checkpoints.core.messages import SaveId, SaveIsWhole
from flytekitplugins.multigpu.storage import outage
from flytekitplugins.multigpu.storage.errors import Unavailable


class Saver:
    def __init__(self, directory):
        self.world, self.completed = World(directory), []
        (self.pod,) = self.world.pods(1)
        self.uploads = Uploads(self.pod, self.completed.append, lambda: None)

    def save(self, step, *, whole=True):
        self.uploads.make_room()
        self.uploads.add(self.world.snapshot(self.pod, step))
        if whole:
            self.uploads.is_whole(SaveIsWhole(SaveId(0, 0, step), 1))


@pytest.fixture
def saver(tmp_path):
    return Saver(tmp_path)


@pytest.mark.parametrize("kind", ["errors", "silence"])
def test_an_outage_holds_up_no_save_and_fills_no_disk(saver, monkeypatch, caplog, kind):
    back = threading.Event()

    def fail(operation, arguments):
        if not (back.wait() if kind == "silence" else back.is_set()):
            raise Unavailable("down")

    monkeypatch.setattr(outage, "ANSWER_TIMEOUT", 0.1)
    intercept(monkeypatch, fail)
    for step in range(6):
        saver.save(step)
    assert len(list(saver.world.directory.glob("pod-0-0/snapshots/*/*"))) == 2
    back.set()
    saver.uploads.drain()
    assert saver.completed == [0, 5] and "Waiting for the blob store" in caplog.text
    assert contents(saver.world.newcomer(round=1).resume()) == {"[0]": "step 5"}


def test_a_slow_store_skips_no_save(saver, monkeypatch):
    intercept(monkeypatch, lambda operation, _: operation == "upload" and time.sleep(0.02))
    for step in range(5):
        saver.save(step)
    saver.uploads.drain()
    assert saver.completed == list(range(5))


@pytest.mark.parametrize("whole", [True, False])
def test_on_preemption_a_whole_save_overtakes_older_uploads(saver, monkeypatch, whole):
    released = threading.Event()
    intercept(monkeypatch, lambda operation, args: operation == "upload" and "01/" in args[1][-20:] and released.wait())
    saver.save(1)
    saver.save(2)
    third = threading.Thread(target=saver.save, args=[3], kwargs={"whole": whole})
    third.start()
    saver.uploads.hurry()
    third.join()
    saver.uploads.drain()
    released.set()
    assert saver.completed[-1] == (3 if whole else 2) and 1 not in saver.completed

"""Inputs that a pod downloads once for its ranks."""

import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from flytekit.types.directory import FlyteDirectory

from flytekitplugins.multigpu.adapters.flyte1 import inputs, torch_inputs
from flytekitplugins.multigpu.adapters.shared import input_copies, pod_inputs


class Pod:
    def __init__(self, directory, ranks):
        self.directory, self.ranks, self.downloads = directory, ranks, 0
        self.stored = directory / "stored"
        self.stored.write_text("input")

    def fetch(self, rank, round=0):
        def download(target):
            self.downloads += 1
            time.sleep(0.02)  # Gives another thread the chance to begin too.
            Path(target).write_bytes(self.stored.read_bytes())

        target = self.directory / f"{round}-{rank}" / "data"
        inputs.SharedInputs(self.directory / "pod", self.ranks, round, rank).fetch(
            str(self.stored), target, download, lambda: inputs.stored_version(str(self.stored), is_directory=False)
        )
        return target


def append_in_a_subprocess(file):
    subprocess.run(["sh", "-c", 'chmod u+w "$0"; printf + >> "$0"', file], check=True)


def test_each_rank_has_its_own_copy_of_a_large_input_and_the_pod_keeps_none(tmp_path, monkeypatch):
    monkeypatch.setattr(pod_inputs, "MAX_KEPT_BYTES", 1)
    pod = Pod(tmp_path, ranks=3)
    first = pod.fetch(0)
    append_in_a_subprocess(first)
    copies = [first, pod.fetch(1), pod.fetch(2)]
    assert ([copy.read_text() for copy in copies], pod.downloads) == (["input+", "input", "input"], 1)
    assert list((tmp_path / "pod").rglob("data")) == []


def test_without_room_for_copies_a_write_makes_one_or_fails_the_task(tmp_path, monkeypatch):
    monkeypatch.setattr(input_copies, "has_room", lambda *_: False)
    monkeypatch.setattr(input_copies, "_links", {})
    pod = Pod(tmp_path, ranks=3)
    first, second, third = map(pod.fetch, range(3))
    assert first.samefile(second)
    with first.open("a") as file:
        file.write("+")
    assert (first.read_text(), second.read_text()) == ("input+", "input")
    input_copies.check_links()
    append_in_a_subprocess(third)
    with pytest.raises(OSError, match=r"data of the input .*stored was changed in place"):
        input_copies.check_links()
    assert pod.fetch(0, round=1).read_text() == "input"


def test_a_restart_reuses_a_download_until_the_store_changes(tmp_path):
    pod = Pod(tmp_path, ranks=2)
    assert ([pod.fetch(0, round).read_text() for round in range(2)], pod.downloads) == (["input"] * 2, 1)
    pod.stored.write_text("other")
    os.utime(pod.stored, (1, 1))
    assert pod.fetch(0, round=2).read_text() == "other"


def test_threads_that_fetch_at_once_download_once(tmp_path):
    pod = Pod(tmp_path, ranks=2)
    with ThreadPoolExecutor(8) as threads:
        (target,) = set(threads.map(pod.fetch, [0] * 8))
    assert (pod.downloads, list(target.parent.iterdir()), target.read_text()) == (1, [target], "input")


def test_only_an_inputs_own_download_is_shared(tmp_path):
    directory = FlyteDirectory(str(tmp_path / "local"))
    directory._remote_source = "s3://b/state"
    shared = inputs.SharedInputs(tmp_path, 2, 0, 0)
    shared.register({"x": [directory]})
    assert shared.covers("s3://b/state", directory.path)
    assert not shared.covers("s3://b/state", str(tmp_path / "elsewhere"))
    assert not shared.covers("s3://b/state/step", f"{directory.path}/step")


@pytest.mark.parametrize(
    ("gpus", "asked", "used"), [(8, "cuda:0", "cuda:5"), (1, "cuda:0", "cuda:0"), (0, "cpu", "cpu")]
)
def test_a_tensor_goes_to_the_ranks_own_gpu(tmp_path, gpus, asked, used):
    torch = SimpleNamespace(cuda=SimpleNamespace(device_count=lambda: gpus), load=lambda _, map_location: map_location)
    (tmp_path / "tensor").touch()
    assert torch_inputs._TorchOfRank(torch, local_rank=5).load(tmp_path / "tensor", map_location=asked) == used

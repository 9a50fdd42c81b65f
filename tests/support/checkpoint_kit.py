"""Pods' keepers over one store, without processes."""

import itertools
from pathlib import Path

from flytekitplugins.multigpu.checkpoints.core.attempts import Attempt
from flytekitplugins.multigpu.checkpoints.core.messages import (
    KeepCheckpoints,
    SaveId,
    SaveIsWhole,
    Source,
    TakeSnapshot,
)
from flytekitplugins.multigpu.checkpoints.core.pod_checkpoints import PodCheckpoints
from flytekitplugins.multigpu.checkpoints.core.transfer import Transfer
from flytekitplugins.multigpu.storage import blobs

OPERATIONS = ("read", "write", "create", "names", "sizes", "upload", "download", "remove", "remove_all")


class Pod(PodCheckpoints):
    """With one rank."""

    def __init__(self, attempt, directory, round=0, position=0, pods=1, **order):
        order = {"ranks": (position,), "world": pods, "largest_world": pods, **order}
        super().__init__(KeepCheckpoints(attempt, round, str(directory), directory.name, position, pods, **order))
        self.position, self.count, self.round = position, pods, round

    def transfer(self):
        return Transfer("test", self.series.uri())

    def take(self, step, source, part=None, **order):
        sources = (Source(str(source), (self.position,), f"{self.position} {source}"),)
        part = self.position if part is None else part
        return self.snapshots.take(TakeSnapshot(SaveId(self.round, 0, step), part, sources, **order))

    def store(self, snapshot, parts=None, **whole):
        self.upload(snapshot, self.transfer())
        whole = SaveIsWhole(SaveId(*snapshot.name), parts or self.count, **whole)
        self.tidy(snapshot.name, self.complete(whole, self.transfer()))

    def resume(self, rank=None):
        return self.latest(self.position if rank is None else rank, self.transfer())


class World:
    def __init__(self, directory):
        self.directory = directory
        self._strangers = itertools.count(100)

    def attempt(self, number):
        prefix = str(self.directory / "raw-{}" / "_flytecheckpoints").format
        return Attempt(prefix(number), prefix(number - 1) if number else None, f"{self.directory}/data/{number}")

    def pods(self, count=2, *, attempt=0, round=0, **order):
        place = self.attempt(attempt)
        return [Pod(place, self.directory / f"pod-{attempt}-{i}", round, i, count, **order) for i in range(count)]

    def work(self, position, files=None):
        """The folder that a pod saves."""
        folder = self.directory / f"work-{position}"
        folder.mkdir(parents=True, exist_ok=True)
        for path, text in (files or {}).items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(text)
        return folder

    def snapshot(self, pod, step):
        return pod.take(step, self.work(pod.position, {f"shards/[{pod.position}]": f"step {step}"}))

    def save(self, pods, step, only=None):
        for pod in pods:
            if only in (None, pod.position):
                pod.store(self.snapshot(pod, step))

    def save_as_it_is(self, pods, step):
        for pod in pods:
            pod.store(pod.take(step, self.work(pod.position)))

    def newcomer(self, *, attempt=0, round=0, **order):
        """A pod with nothing on its disk."""
        return Pod(self.attempt(attempt), self.directory / f"pod-{next(self._strangers)}", round, **order)

    def stored(self, folder="data"):
        return sorted(name.step for name in self.newcomer().series.names(folder))


def contents(directory):
    return directory and {path.name: path.read_text() for path in directory.rglob("*") if path.is_file()}


def tree(directory):
    return {str(path.relative_to(directory)): path.read_text() for path in Path(directory).rglob("*") if path.is_file()}


def whole(step):
    return {"[0]": f"step {step}", "[1]": f"step {step}"}


def intercept(patch, before):
    """Calls `before(operation, arguments)` ahead of each operation on the store."""
    for name in OPERATIONS:

        def wrapped(*arguments, name=name, real=getattr(blobs, name)):  # noqa: B008
            before(name, arguments)
            return real(*arguments)

        patch.setattr(blobs, name, wrapped)

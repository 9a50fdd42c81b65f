"""A job whose ranks run one of workloads/, as seen through the events that they note."""

import abc
import json
import os
import signal
import time

import kit  # noqa: F401

from devcluster.waiting import TIME_SCALE


class ObservedJob(abc.ABC):
    """Its ranks must get `directory` as BENCH_DIRECTORY."""

    def __init__(self, name, directory, world_size):
        self.name, self.directory, self.world_size = name, directory, world_size
        self._events, self._read, self._kills = [], 0, 0
        (directory / "events").touch()

    @abc.abstractmethod
    def has_ended(self): ...

    @abc.abstractmethod
    def log(self): ...

    def events(self, kind):
        with (self.directory / "events").open("rb") as file:
            file.seek(self._read)
            for line in file.read().split(b"\n")[:-1]:
                self._events.append(json.loads(line))
                self._read += len(line) + 1
        return [event for event in self._events if event["event"] == kind]

    def wait_for(self, kind, count, timeout=120 * TIME_SCALE):
        """The last of `count` such events."""
        deadline = time.monotonic() + timeout
        while True:
            over = time.monotonic() > deadline or self.has_ended()
            if len(events := self.events(kind)) >= count:
                return events[count - 1]
            if over:
                raise RuntimeError(f"{self.name} did not get to {kind!r}:\n{self.log()}")
            time.sleep(0.1)

    def wait_for_round(self, number):
        """When the last rank of that round was running."""
        return self.wait_for("running", (number + 1) * self.world_size)["time"]

    def kill_a_rank(self):
        self.wait_for_round(self._kills)
        running = self.events("running")
        if len(running) != (self._kills + 1) * self.world_size:
            raise RuntimeError(f"{self.name} restarted without a crash:\n{self.log()}")
        (pid,) = [event["pid"] for event in running[-self.world_size :] if event["rank"] == 1]
        self._kills += 1
        os.kill(pid, signal.SIGKILL)

    def restart_times(self, crashes, after):
        """From each SIGKILL until every rank runs again. It comes when they have run for `after` seconds."""
        seconds = []
        for _ in range(crashes):
            self.wait_for_round(self._kills)
            time.sleep(after)
            killed = time.monotonic()
            self.kill_a_rank()
            seconds.append(self.wait_for_round(self._kills) - killed)
        return seconds

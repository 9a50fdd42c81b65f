"""One attempt on a virtual clock: the operator, the kubelet and Flyte, its faults, and its invariants."""

import asyncio
import collections
import contextlib
import contextvars
import functools
import logging
import random
import time
from unittest import mock

from flyteidl.core.errors_pb2 import ErrorDocument

import virtual_pod
import virtual_time
from flytekitplugins.multigpu.adapters.kubeflow import mpi_job
from flytekitplugins.multigpu.agent import admission, follower, identity, record_operations
from flytekitplugins.multigpu.coordinator.record import LeadRecord
from flytekitplugins.multigpu.protocol import wire
from flytekitplugins.multigpu.protocol.failure import Failure
from flytekitplugins.multigpu.protocol.messages import Verdict
from flytekitplugins.multigpu.settings.job import VERDICT_TIME
from flytekitplugins.multigpu.settings.platform import resolve
from flytekitplugins.multigpu.storage import blobs, outage
from flytekitplugins.multigpu.system import network
from flytekitplugins.multigpu.system.logs import log
from virtual_pod import PREFIX, Container
from virtual_store import Bucket
from virtual_training import Training

LEAD, VERDICT = (record_operations.uri(PREFIX, name) for name in ("lead.json", "verdict.json"))


class Job:
    """A broken invariant raises AssertionError out of `run`."""

    holds_retries = False

    def __init__(self, config, seed=0, *, is_rough=False, has_conditions=True):
        """In a rough job, the store is now and then slow or loses an answer, and pods start late."""
        self.settings = resolve(config.request(), {})
        self.random, self.is_rough = random.Random(seed), is_rough
        self.bucket = Bucket(has_conditions=has_conditions)
        self.bucket.on_change = self._check_change
        self.training = Training(self)
        self.indexes = range(-(self.settings.job.layout == "mpi"), self.settings.job.pods)
        self.pods, self.everyone, self.listeners = {}, [], {}
        self.pending = set()
        """The indexes whose pods are not scheduled."""
        self.store_outage = None
        self.is_suspended = self.has_ended = self.was_read = False
        self.error = None
        self.leads, self.rounds, self.log = [], {}, []
        self.faults = collections.Counter()

    def run(self, scenario):
        """Returns once the scenario has, and shows the pods' logs if it fails."""
        handler = logging.Handler()
        handler.emit = lambda record: self.say(record.getMessage())
        with contextlib.ExitStack() as stack:
            for owner, name, value in [
                (blobs, "store_for", self.bucket.store_for),
                (blobs, "_PAUSES", ()),
                (blobs, "_REQUESTS_AT_ONCE", 1),
                (blobs, "_probe_name", lambda: f"probe-{id(virtual_time.PROCESS.get())}"),
                (outage.random, "SystemRandom", lambda: self.random),
                (identity.metadata, "version", lambda _: ""),
                (network, "listen", virtual_pod.Listener),
                (network, "own_addresses", list),
                (network, "identity", str),
                (admission, "accept", virtual_pod.accept),
                (admission, "admit", virtual_pod.admit),
                (follower, "dial", virtual_pod.dial),
                (mpi_job, "_remove", self._remove_launcher),
                (mpi_job, "_namespace", str),
                (record_operations, "parse", functools.lru_cache(record_operations.parse)),  # For speed.
                (log, "handlers", [handler]),
                (log, "propagate", False),
                (log, "isEnabledFor", lambda level: True),
            ]:
                stack.enter_context(mock.patch.object(owner, name, value))
            try:
                return virtual_time.run(self._supervise(scenario))
            except BaseException:
                print(*self.log[-150:], sep="\n")
                raise

    async def _supervise(self, scenario):
        loop = asyncio.get_running_loop()
        broken = loop.create_future()
        loop.set_exception_handler(
            lambda _, context: (
                broken.done() or broken.set_exception(context.get("exception") or AssertionError(context))
            )
        )
        for index in self.indexes:
            self._schedule(index)
        tasks = [broken, asyncio.create_task(self._tick()), asyncio.create_task(scenario(self))]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            return done.pop().result()
        finally:
            self.has_ended = self.was_read = True
            loop.set_exception_handler(lambda *_: None)
            for container in self.everyone:
                container.kill()

    async def _tick(self):
        while True:
            await asyncio.sleep(1)
            self.training.tick()

    def say(self, text):
        speaker = virtual_time.PROCESS.get()
        self.log.append(f"{time.monotonic():8.2f} {speaker.index if speaker else '*':>2} {text[:300]}")

    def later(self, seconds, function, *arguments):
        context = contextvars.Context()
        asyncio.get_running_loop().call_later(seconds, function, *arguments, context=context)

    async def until(self, condition, timeout=4000):
        deadline = time.monotonic() + timeout
        while not condition():
            assert time.monotonic() < deadline, f"it has not happened in {timeout} virtual seconds"
            await asyncio.sleep(0.25)

    async def trains(self):
        """Until a checkpoint is saved after one that may have been under way."""
        saves = self.training.saves
        await self.until(lambda: self.training.saves > saves + 1 or self.has_ended)
        assert not self.has_ended, "the attempt has ended"

    async def finish(self):
        """The error that Flyte reads, or None."""
        self.training.may_finish = True
        await self.until(lambda: self.was_read)
        await self.until(lambda: all(container.is_dead for container in self.everyone))
        return self.error

    @property
    def record(self):
        return (data := self.bucket.read(LEAD)) and wire.decode_as(LeadRecord, data)

    @property
    def lead(self):
        return self.leads[-1][0]

    # Kubernetes and Flyte

    def _schedule(self, index, delay=None):
        self.pods[index] = waiting = object()

        def start():
            if self.pods.get(index) is waiting and index in self.pending:
                self.later(1, start)
            elif self.pods.get(index) is waiting and not self.has_ended:
                self.pods[index] = Container(self, index)
                self.everyone = [each for each in self.everyone if not each.is_dead] + [self.pods[index]]
                self.say(f"pod {index} starts")

        longest = 20 if self.is_rough and self.random.random() < 0.2 else 3
        self.later(self.random.uniform(0.5, longest) if delay is None else delay, start)

    def exited(self, container, code):
        self.say(f"pod {container.index} exits with {code}")
        if self.pods.get(container.index) is not container or container.is_lost:
            return
        del self.pods[container.index]
        is_missed = container.is_deleted and self.random.random() < 0.3  # The operator can miss a deleted pod's exit.
        ends_job = code == 0 and (container.index < 0 or self.indexes[0] == 0) and not is_missed
        if self.is_suspended or self.has_ended:
            return
        if ends_job:
            self.has_ended = True
            self.later(self.random.uniform(0.1, 1), self._delete_all)
            self.later(self.random.uniform(0.1, 10), self._read_result)
        elif code or container.is_deleted:
            self._schedule(container.index)

    async def _remove_launcher(self, pod, request):
        if isinstance(launcher := self.pods.get(-1), Container):
            self.lose(launcher, 2)
        return mpi_job.LauncherRemoval(removed=True)

    def _delete_all(self):
        self.heal()
        for container in self.everyone:
            self.delete(container)

    def _read_result(self):
        self.was_read, error, final = True, self.bucket.read(f"{PREFIX}/error.pb"), self.bucket.read(VERDICT)
        self.error = ErrorDocument.FromString(error).error if error else None
        if self.error is None:
            outputs = self.bucket.read(f"{PREFIX}/outputs.pb")
            assert outputs and int(outputs) in self.training.finished, "a false success"
        elif final is None:
            assert self.error.origin and self.error.kind, "an error that is not provisional has no verdict"

    # Faults

    def delete(self, container):
        container.is_deleted = True
        container.sigterm()
        self.later(self.settings.timeouts.shutdown + VERDICT_TIME, container.kill)

    def lose(self, container, replaced_after):
        container.is_lost = True
        container.kill()
        if self.pods.get(container.index) is container:
            self._schedule(container.index, replaced_after)

    def cut_off(self, container, seconds, *, from_store=False):
        container.side, container.lacks_store = self.random.choice([1, 2]), from_store
        self.later(seconds, self.heal, [container])

    def heal(self, containers=None):
        for container in containers or self.everyone:
            container.side, container.lacks_store = 0, False
        for link in [link for container in self.everyone for link in container.links]:
            link.flush()

    def pause(self, container, seconds):
        container.is_paused = True
        self.later(seconds, container.wake)

    def take_store_down(self, seconds, what="all"):
        self.store_outage = what
        self.later(seconds, setattr, self, "store_outage", None)

    def suspend(self, seconds):
        def resume():
            self.is_suspended = False
            for index in self.indexes:
                if not isinstance(self.pods.get(index), Container) or self.pods[index].is_dead:
                    self._schedule(index)

        self.is_suspended = True
        for index, container in list(self.pods.items()):
            if isinstance(container, Container):
                self.later(self.random.uniform(0, self.random.choice([0.05, 2])), self.delete, container)
            else:
                del self.pods[index]
        self.later(max(seconds, 2), resume)

    def fail_rank(self, code, **traits):
        """False if no rank runs."""
        round = self.training.current
        ranks = [rank for rank, container in round.ranks.items() if round.runs(container)] if round else []
        if ranks:
            rank, symptom = self.random.choice(ranks), str(self.random.random())
            round.ranks[rank].has_bad_gpu |= traits.get("hardware_suspected", False)
            if code == "RankHung":
                round.hung = rank
            else:
                self.training.fail(
                    round, rank, Failure(code, f"rank {rank} failed", rank=rank, symptom=symptom, **traits)
                )
        return bool(ranks)

    # Invariants

    def lead_began(self, container, term):
        assert term not in [each for _, each in self.leads], "two leads have one term"
        self.leads.append((container, term))

    def round_opened(self, container, term, order):
        record = self.record
        # A pod's own replacement does not wait for the lease, since Kubernetes has declared that pod gone.
        assert record is None or record.term == term or container.is_dead, "two leads act"
        assert order.round > max(self.rounds, default=-1), "the round's number does not rise"
        self.rounds[order.round] = [assignment.index for assignment in order.assignments]

    def _check_change(self, uri, old, new):
        assert uri != VERDICT or old in (None, new) or not self.bucket.has_conditions, "a second final verdict"
        if uri == LEAD and old and self.bucket.has_conditions:
            before, after = (wire.decode_as(LeadRecord, data) for data in (old, new))
            assert not before.verdict or before.verdict.is_provisional, "a final verdict was undone"
            assert after.term >= before.term
        if uri == f"{PREFIX}/outputs.pb":
            assert wire.decode_as(Verdict, self.bucket.read(VERDICT)).failure is None, "outputs without a success"

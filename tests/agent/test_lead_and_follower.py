"""The real Lead, Follower and AttemptStore on one event loop, over loopback and a folder. No ranks run.

As in a local run, no pod can take the lead's place. `tests/failover/` has the jobs in which one can.
"""

import asyncio
import contextlib
import json
from pathlib import Path

import pytest
from flyteidl.core.errors_pb2 import ErrorDocument

from flytekitplugins.multigpu import Timeouts
from flytekitplugins.multigpu.adapters.clusters import Local
from flytekitplugins.multigpu.agent import admission, roles, storage_worker
from flytekitplugins.multigpu.agent.attempt_store import AttemptStore
from flytekitplugins.multigpu.agent.context import Pod
from flytekitplugins.multigpu.agent.invocation import Invocation
from flytekitplugins.multigpu.coordinator.record import LeadRecord
from flytekitplugins.multigpu.protocol import messages as m
from flytekitplugins.multigpu.protocol.failure import Failure
from flytekitplugins.multigpu.settings import platform
from flytekitplugins.multigpu.settings.job import JobRequest
from flytekitplugins.multigpu.storage.errors import StoreError, Unavailable

NODE_LOST = 3
BUG = Failure("USER:RuntimeError", "a bug", recoverable=False)


class Store:
    """In place of the storage process: its operations, called directly, unless the test holds them up."""

    def __init__(self):
        self.failing, self.stalling, self.calls = set(), set(), []

    async def call(self, operation, uri, text="", **_):
        self.calls.append((operation, uri.rpartition("/")[2]))
        while operation in self.stalling:
            await asyncio.sleep(0.01)
        if operation in self.failing:
            raise Unavailable("it is down")
        return storage_worker._carry_out(storage_worker.StorageRequest(0, operation, uri, text))


class Runner:
    """In place of the RoundRunner: ready at once, and its ranks run until the test ends them."""

    def __init__(self, pod):
        self.pod, self.leaving, self.start = pod, False, None

    def introduce(self):
        self.pod.send(m.Ready(1))

    def beat(self):
        self.pod.send(m.Heartbeat())

    def handle(self, message):
        if isinstance(message, m.Open):
            self.pod.send(m.Opened(message.round, m.Rendezvous()))
        elif isinstance(message, m.Start):
            self.start = message
        elif isinstance(message, m.Stop):
            self.pod.send(m.Stopped(message.round))

    def stop(self, reason):
        return asyncio.ensure_future(asyncio.sleep(0))


class Job:
    def __init__(self, directory):
        self.directory, self.pods = directory, []

    def start(self, index):
        request = JobRequest("torch", "pytorch", 2, 2, timeouts=Timeouts(node_lost=NODE_LOST), skip_checks=("*",))
        cluster, store, prefix = Local(index, is_one_pod=False), Store(), str(self.directory)
        pod = Pod(
            settings=platform.resolve(request, {}),
            invocation=Invocation((), prefix),
            cluster=cluster,
            identity=cluster.identify({}),
            directory=self.directory,
            log_directory=self.directory,
            storage=store,
            attempt_store=AttemptStore(store, prefix, NODE_LOST),
            exit_code=asyncio.get_running_loop().create_future(),
            tree=None,
            spawner=None,
        )
        pod.runner = Runner(pod)
        pod.background(roles.take_part(pod, pod.runner))
        self.pods.append(pod)
        return pod

    async def running(self):
        pods = self.start(0), self.start(1)
        await until(lambda: all(pod.runner.start for pod in pods))
        return pods

    def record(self):
        return json.loads((self.directory / "_multigpu-v1/lead.json").read_text())["body"]

    def error_code(self):
        path = self.directory / "error.pb"
        return path.exists() and ErrorDocument.FromString(path.read_bytes()).error.code


async def until(condition):
    for _ in range(6000):
        if condition():
            return
        await asyncio.sleep(0.01)
    raise AssertionError("it never happened")


@pytest.fixture
def run(tmp_path):
    async def with_a_job(scenario):
        job = Job(tmp_path)
        try:
            await asyncio.wait_for(scenario(job), 120)
        finally:
            for pod in job.pods:
                await pod.cancel_background()

    return lambda scenario: asyncio.run(with_a_job(scenario))


def test_outputs_are_published_and_both_pods_exit_only_once_the_store_is_back(run):
    async def scenario(job):
        lead, follower = await job.running()
        (job.directory / "held").write_bytes(b"outputs")
        lead.storage.failing = {"create"}
        lead.send(m.RankFinished(0, 0, m.HeldOutputs(str(job.directory / "held"), "outputs.pb")))
        follower.send(m.RankFinished(0, 1))
        await until(lambda: lead.storage.calls.count(("create", "verdict.json")) >= 3)
        assert not (lead.exit_code.done() or follower.exit_code.done())
        lead.storage.failing = set()
        assert [await lead.exit_code, await follower.exit_code] == [0, 0]
        assert (job.directory / "outputs.pb").read_bytes() == b"outputs" and not job.error_code()

    run(scenario)


def test_the_lead_renews_its_record_while_its_reads_stall(run):
    async def scenario(job):
        lead, _ = await job.running()
        lead.storage.stalling = {"read", "read_all"}
        beat = job.record()["beat"]
        await until(lambda: job.record()["beat"] >= beat + 3)

    run(scenario)


def test_a_follower_ends_the_attempt_of_a_dead_lead_only_once_it_can_write(run):
    async def scenario(job):
        lead, follower = await job.running()
        follower.storage.failing = {"write", "create"}
        await lead.cancel_background()
        began = asyncio.get_running_loop().time()
        await until(lambda: asyncio.get_running_loop().time() > began + 2 * NODE_LOST)
        assert ("write", "1") in follower.storage.calls and ("create", "verdict.json") not in follower.storage.calls
        follower.storage.failing = set()
        assert (await follower.exit_code, job.error_code()) == (0, "NodeLost")

    run(scenario)


def test_a_second_lead_ends_the_attempt_and_the_first_obeys(run):
    async def scenario(job):
        first, _ = await job.running()
        assert [await job.start(0).exit_code, await first.exit_code, job.error_code()] == [0, 0, "NodeLost"]

    run(scenario)


def test_a_stranger_is_cut_off_after_a_few_kilobytes(run):
    async def scenario(job):
        await job.running()
        reader, writer = await asyncio.open_connection("127.0.0.1", job.record()["port"])
        writer.write(b"x" * admission.MAX_HELLO_BYTES)
        with contextlib.closing(writer):
            assert await asyncio.wait_for(reader.read(), admission.HANDSHAKE_TIMEOUT - 5) == b""

    run(scenario)


def test_the_first_verdict_stands_and_is_published_once(tmp_path):
    async def scenario():
        records = AttemptStore(Store(), str(tmp_path), NODE_LOST)
        (tmp_path / "held").write_bytes(b"outputs")
        success = m.Verdict(outputs=m.HeldOutputs(str(tmp_path / "held"), "outputs.pb"))
        assert await records.settle(success) == success
        (tmp_path / "held").unlink()
        assert await records.settle(m.Verdict(BUG)) == success == await records.final_verdict()

    asyncio.run(scenario())
    assert [path.name for path in tmp_path.glob("*.pb")] == ["outputs.pb"]


def test_claims_notes_and_a_damaged_record(tmp_path):
    async def scenario():
        records = AttemptStore(Store(), str(tmp_path), NODE_LOST)
        first, second = (LeadRecord("lead", incarnation, "token", 1, (), "") for incarnation in "ab")
        assert [await records.claim_first(record) for record in (first, first, second)] == 3 * [first]
        await records.leave_note(1, note := m.Note(0, "cannot connect"))
        Path(records.uri("waiting", "2")).write_text("of another release")
        assert await records.notes() == {1: note}
        Path(records.uri("lead.json")).write_text("{")
        with pytest.raises(StoreError, match="LeadRecord is damaged"):
            await records.lead()

    asyncio.run(scenario())

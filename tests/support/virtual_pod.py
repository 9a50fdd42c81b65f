"""A container on the virtual clock: the real agent's roles, with stand-ins for its sockets and its ranks."""

import asyncio
import itertools
import time
from pathlib import Path

from flytekitplugins.multigpu.adapters.clusters import CLUSTERS
from flytekitplugins.multigpu.agent import dialling, ending, roles
from flytekitplugins.multigpu.agent.attempt_store import AttemptStore
from flytekitplugins.multigpu.agent.context import Pod
from flytekitplugins.multigpu.agent.event_listener import EventListener
from flytekitplugins.multigpu.agent.identity import Identity
from flytekitplugins.multigpu.agent.invocation import Invocation
from flytekitplugins.multigpu.hangs.core import reports
from flytekitplugins.multigpu.health.core import messages as health
from flytekitplugins.multigpu.protocol import actions
from flytekitplugins.multigpu.protocol import messages as m
from flytekitplugins.multigpu.settings.job import VERDICT_TIME
from flytekitplugins.multigpu.storage.errors import StoreError
from virtual_store import Storage
from virtual_time import PROCESS, Process

PREFIX = "memory://attempt"
_PORTS = itertools.count(1)


class Link:
    """One end. As with TCP, what is sent across a partition arrives once that has healed."""

    def __init__(self, container):
        self.container, self.other = container, None
        self._inbox, self._unsent, self._is_closed = asyncio.Queue(), [], False
        container.links.add(self)

    def send(self, message):
        if not self._is_closed:
            self._unsent.append(message)
            self.flush()

    def flush(self):
        if self.container.reaches(self.other.container):
            for message in self._unsent:
                self.other._inbox.put_nowait(message)
            self._unsent.clear()
            if self._is_closed:
                self.container.links.discard(self)

    async def __aiter__(self):
        while (message := await self._inbox.get()) is not None:
            yield message

    def close(self):
        if not self._is_closed:
            self._is_closed = True
            self._inbox.put_nowait(None)
            self._unsent.append(None)
            self.flush()

    abort = close


class Listener:
    def __init__(self, *, loopback_only):
        self.container, self.port, self.backlog = PROCESS.get(), next(_PORTS), asyncio.Queue()
        self.container.job.listeners[self.port] = self

    def getsockname(self):
        return "", self.port

    def close(self):
        self.container.job.listeners.pop(self.port, None)


async def accept(listener, on_connection):
    while True:
        on_connection(await listener.backlog.get())


async def admit(peer, token):
    hello, link, welcome = peer
    if welcome.done() or not link.container.reaches(link.other.container):
        return None
    welcome.set_result(None)
    return hello, link


async def dial(record, identity, *, has_run):
    container = PROCESS.get()
    listener = container.job.listeners.get(record.port)
    if listener is None or listener.container.is_dead or not container.reaches(listener.container):
        await asyncio.sleep(dialling.CONNECT_TIMEOUT if listener else 0.001)
        raise dialling.Unreachable("no answer")
    own, leads, welcome = Link(container), Link(listener.container), asyncio.get_running_loop().create_future()
    own.other, leads.other = leads, own
    hello = m.Hello(identity.index, identity.name, identity.incarnation, identity.name, record.name, has_run=has_run)
    listener.backlog.put_nowait((hello, leads, welcome))
    try:
        await asyncio.wait_for(welcome, dialling.WELCOME_TIMEOUT)
    except BaseException as error:
        own.close()
        if isinstance(error, asyncio.TimeoutError):
            raise dialling.Unreachable("no welcome") from None
        raise
    return own


class Runner:
    """In place of the RoundRunner and the services. Its one rank is moved on by the job's training."""

    def __init__(self, container):
        self._container, self._pod = container, container.pod
        self._is_ready, self._stopping, self._reported_on = False, None, None
        self._checked = health.Checked()
        self.leaving = False
        self.start = None
        """Of the rank that runs."""
        self.state = None
        """What the watcher sees of a rank that stands still."""

    async def prepare(self):
        await asyncio.sleep(self._container.job.random.uniform(0.5, 3))
        self._is_ready = True
        self.introduce()

    def introduce(self):
        self.beat()
        if self.leaving:
            self._pod.send(m.Leaving())
        elif self._stopping and not self._stopping.done():
            self._stopping.add_done_callback(lambda _: self.introduce())
        elif self._is_ready:
            self._pod.send(m.Ready(int(self._pod.identity.hosts_ranks)))

    def beat(self):
        self._pod.send(m.Heartbeat())
        if self._is_ready and self._reported_on != self._pod.to_coordinator:
            self._reported_on = self._pod.to_coordinator
            self._pod.send(self._checked)
        if self.start and self.state:
            self._pod.send(reports.StallHeartbeat(round=self.start.round, states=(self.state,)))

    def handle(self, message):
        match message:
            case m.Open() if not self.leaving:
                self._stopping = None
                self._pod.send(m.Opened(message.round, m.Rendezvous()))
            case m.Start() if not self.leaving:
                assert not (self.start or (self._stopping and not self._stopping.done())), "rounds overlap in a pod"
                self.start, self.state, self._stopping, self._pod.has_run = message, None, None, True
                self._container.job.training.joined(self._container, message)
            case m.Stop():
                self.stop(message.stop_reason).add_done_callback(lambda _: self._pod.send(m.Stopped(message.round)))
            case reports.RankStatesRequest() if self.start:
                state = self.state or reports.RankState(self.start.assignment.first_rank)
                self._pod.send(reports.RankStatesReply(message.round, message.number, (state,), ()))
            case health.CheckAgain():
                findings = (health.Finding("fail", "a bad GPU", check="matmul"),) * self._container.has_bad_gpu
                self._checked = health.Checked(findings, message.id)
                self._pod.send(self._checked)
            case health.Listen():
                self._pod.send(health.Probed(message.id, 1))
            case health.Dial():
                self._pod.send(health.Probed(message.id))

    def leave(self):
        self.leaving = True
        self._pod.send(m.Leaving())
        self.stop(m.StopReason.PREEMPTED)

    def stop(self, reason):
        if self._stopping is None:
            seconds = self._container.job.random.choice([0.05, 0.05, 2, 4]) if self.start else 0
            self.start, self._stopping = None, self._pod.background(asyncio.sleep(seconds))
        return self._stopping


class _Witness(EventListener):
    def __init__(self, container):
        self._container, self._term = container, None

    def leads(self, roster, term, last_round):
        self._term = term
        self._container.job.lead_began(self._container, term)

    def decided(self, action):
        if isinstance(action, actions.Send) and isinstance(action.message, m.Open):
            self._container.job.round_opened(self._container, self._term, action.message)


class Container(Process):
    def __init__(self, job, index):
        super().__init__()
        self.job, self.index, self.links = job, index, set()
        self.side = 0
        """Of a partition."""
        self.is_lost = self.is_deleted = self.has_bad_gpu = self.lacks_store = False
        cluster, storage, settings = CLUSTERS[job.settings.job.layout](), Storage(job.bucket, self), job.settings
        name = f"job-worker-{index}" if index >= 0 else "job-launcher"
        self.pod = Pod(
            settings=settings,
            invocation=Invocation((), PREFIX),
            cluster=cluster,
            identity=Identity(index, name),
            directory=Path(),
            log_directory=Path(),
            tree=None,
            spawner=None,
            storage=storage,
            attempt_store=AttemptStore(storage, PREFIX, settings.timeouts.node_lost, holds_retries=job.holds_retries),
            exit_code=asyncio.get_running_loop().create_future(),
            listener=_Witness(self),
        )
        self.runner = Runner(self)
        self.run(self._boot)

    def _boot(self):
        self.pod.exit_code.add_done_callback(self._exited)
        if not self.is_dead:
            self.pod.background(self.runner.prepare())
            self.pod.background(roles.take_part(self.pod, self.runner))

    def _exited(self, exit_code):
        if not self.is_dead:
            self.kill(1 if isinstance(exit_code.exception(), StoreError) else exit_code.result())

    def sigterm(self):
        def leave():
            if not (self.runner.leaving or self.is_dead):
                self.pod.exit_timing.sigterm_at = time.monotonic()
                self.runner.leave()
                last_moment = self.pod.settings.timeouts.shutdown + VERDICT_TIME - 1
                asyncio.get_running_loop().call_later(last_moment, ending.exit_without_verdict, self.pod, "time is up")

        self.run(leave)

    def kill(self, code=137):
        if self.is_dead:
            return
        self.is_dead, self.runner.start = True, None
        self.pod.exit(code)
        for task in (*self.pod._tasks, *filter(None, [self.pod.exit_timing.waiting])):
            task.cancel()
        for link in list(self.links):
            link.close()
        self.wake()
        self.job.exited(self, code)

    def reaches(self, other):
        return self.side == other.side and not (self.is_lost or other.is_lost)

    @property
    def has_store(self):
        return not (self.lacks_store or self.job.store_outage)

    def store_latency(self):
        is_slow = self.job.is_rough and self.job.random.random() < 0.005
        return self.job.random.uniform(1, 15) if is_slow else self.job.random.uniform(0.005, 0.05)

    def store_trouble(self, *, is_write):
        outage = self.job.store_outage
        if self.is_dead or self.lacks_store or outage == "all" or (outage == "writes" and is_write):
            return "request lost"
        return "answer lost" if self.job.is_rough and self.job.random.random() < 0.02 else None

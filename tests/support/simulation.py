"""The real coordinator among simulated pods, on a virtual clock. Pods keep the rules that the agent keeps."""

import collections
import itertools

from flytekitplugins.multigpu.adapters.clusters import CLUSTERS
from flytekitplugins.multigpu.agent.identity import Identity
from flytekitplugins.multigpu.coordinator.coordinator import Coordinator
from flytekitplugins.multigpu.protocol import actions, wire
from flytekitplugins.multigpu.protocol import messages as m
from flytekitplugins.multigpu.settings.platform import resolve

CLOSED = object()
HELD = m.HeldOutputs("held", "outputs.pb")


class SimulatedPod:
    def __init__(self, hello, ready):
        self.hello, self.ready = hello, ready
        self.outbox, self.inbox = collections.deque(), collections.deque()
        self.start = None
        self.unfinished, self.collected = [], []
        self.cut_off = self.dead = self.wedged = self.leaving = False

    def say(self, message):
        if not self.dead:
            self.outbox.append(wire.decode(wire.encode(message)))

    def hear(self, message):
        if isinstance(message, m.Open) and not self.leaving:
            self.say(m.Opened(message.round, m.Rendezvous()))
        elif isinstance(message, m.Start) and not self.leaving:
            assert self.start is None, "a round began before the last one's ranks were gone"
            self.start, self.unfinished = message, list(message.assignment.ranks)
        elif isinstance(message, m.CollectFiles) and not self.leaving:
            self.collected.append(message.step)
            self.say(m.FilesCollected(message.round, message.step))
        elif isinstance(message, m.Stop):
            self.unfinished = []
            if not self.wedged:
                self.start = None
                self.say(m.Stopped(message.round))
        elif isinstance(message, m.Dismiss):
            self.dead = True


class Simulation:
    def __init__(self, config):
        self.settings = resolve(config.request(), {})
        self.now = 0.0
        self.pods = {}
        self.starts = {}
        """For each round, the Start messages that were sent."""
        self.finished = collections.defaultdict(set)
        """For each round, the ranks that really did finish."""
        self.uploaded = collections.defaultdict(set)
        """For each round, the pods that have said that their files are stored."""
        self.verdicts, self.finishes, self.log = [], [], []
        self.unstored = []
        self._incarnations = itertools.count()
        self.lead = (cluster := CLUSTERS[self.settings.job.layout]()).lead_index
        self.pods[self.lead] = lead = self._new_pod(self.lead)
        own = Identity(self.lead, lead.hello.name)
        self.coordinator = Coordinator(self.settings, lead.hello, self.now, lambda index: cluster.name_of(index, own))
        lead.say(lead.ready)

    def _new_pod(self, index, digest="code", protocol=m.PROTOCOL, versions=None):
        name = f"job-worker-{index}" if index >= 0 else "job-launcher"
        hello = m.Hello(index, name, str(next(self._incarnations)), f"address-{index}", "address-lead", protocol)
        slots = self.settings.job.ranks_per_pod if index >= 0 else 0
        return SimulatedPod(hello, m.Ready(slots, digest, versions or {"torch": "2.13"}))

    def arrive(self, index, *, ready=True, **traits):
        self._connect(self._new_pod(index, **traits), ready)

    def come_back(self, old):
        """A pod that lost its connection stops its ranks and dials again."""
        if (
            self.coordinator.roster.refusal(old.hello) is None
            and old.hello.index not in self.coordinator.roster.members
        ):
            again = self._new_pod(old.hello.index)
            again.hello, again.ready = old.hello, old.ready
            self._connect(again, ready=True)

    def _connect(self, pod, ready):
        self.pods[pod.hello.index] = pod
        self.carry_out(self.coordinator.joined(self.now, pod.hello))
        if ready:
            pod.say(pod.ready)

    def crash(self, index):
        self.pods[index].dead = True
        self.pods[index].outbox.append(CLOSED)

    def preempt(self, index):
        pod = self.pods[index]
        pod.leaving, pod.unfinished = True, []
        pod.say(m.Leaving())

    def finish_rank(self, pod, files=None):
        rank = pod.unfinished.pop()
        self.finished[pod.start.round].add(rank)
        pod.say(m.RankFinished(pod.start.round, rank, *((HELD, files) if rank == 0 else ())))

    def finish_ranks(self, files=None):
        for pod in self.pods.values():
            while pod.unfinished and not pod.dead:
                self.finish_rank(pod, files)

    def members(self, round):
        return [start.assignment.index for start in self.starts[round]]

    def carry_out(self, decided):
        for action in decided:
            match action:
                case actions.Send(index, message):
                    if isinstance(message, m.Start):
                        self.starts.setdefault(message.round, []).append(message)
                    if index in self.pods:
                        self.pods[index].inbox.append(wire.decode(wire.encode(message)))
                case actions.Disconnect(index):
                    self.pods.pop(index, None)
                case actions.Store(verdict):
                    self.verdicts.append(verdict)
                    self.unstored.append(verdict)
                case actions.Finish(verdict):
                    self.finishes.append(verdict)
                case actions.Log(text):
                    self.log.append(text)

    def deliver(self, pod):
        """One message each way. False if there was none."""
        index = pod.hello.index
        if pod.cut_off or self.pods.get(index) is not pod or not (pod.inbox or pod.outbox):
            return False
        if pod.inbox and (message := pod.inbox.popleft()) and not pod.dead:
            pod.hear(message)
        message = pod.outbox.popleft() if pod.outbox else None
        if message is CLOSED:
            del self.pods[index]
            self.carry_out(self.coordinator.disconnected(self.now, index))
        elif message:
            if isinstance(message, m.FilesCollected) and message.step == "upload":
                self.uploaded[message.round].add(index)
            self.carry_out(self.coordinator.received(self.now, index, message))
        return True

    def tick(self):
        self.now += self.settings.beat_interval
        for pod in self.pods.values():
            if not pod.cut_off:
                pod.say(m.Heartbeat())
        self.carry_out(self.coordinator.tick(self.now))

    def settle(self):
        while sum(self.deliver(pod) for pod in list(self.pods.values())) or self.unstored:
            if self.unstored:
                self.carry_out(self.coordinator.stored(self.now, self.unstored.pop()))

    def run_until(self, condition, timeout=4000):
        deadline = self.now + timeout
        self.settle()
        while not condition():
            assert self.now < deadline, f"still waiting after {timeout} virtual seconds: {self.log[-3:]}"
            self.tick()
            self.settle()

    def run_for(self, seconds):
        end = self.now + seconds
        self.run_until(lambda: self.now >= end)

    def run_to_verdict(self):
        self.run_until(lambda: self.finishes)
        assert self.verdicts == self.finishes
        return self.finishes[0]

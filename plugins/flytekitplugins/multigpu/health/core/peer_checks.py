"""The checks across pods: who can reach whom, and then all-reduces in pairs."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass, field

from ...protocol.actions import Action, Log, Send
from ...protocol.failure import name_some
from ...protocol.messages import PodAssignment
from ...protocol.wire import Message
from ...protocol.workload import workload
from . import messages, pairing
from .messages import Backend, Finding, Peer, Probed
from .pairing import Pair

# A link counts as broken only by its last try, which is long enough for a starved pod and for lost packets.
DIAL_TIMEOUTS = (3.0, 10.0)
_ANSWER_MARGIN = 30.0
_NETWORK_REMEDY = "check the node's network, and that no NetworkPolicy or firewall closes ports between the job's pods."
_FABRIC_REMEDY = (
    "check the node's network adapters, and the pod's NCCL_* and GLOO_* variables. The check does not see those that "
    "the task's code sets: put them in `{}`."
)


@dataclass
class _Step:
    id: int
    requests: Mapping[int, Message]
    timeout: float
    partners: Mapping[int, int] = field(default_factory=dict)
    """Whom not to wait for once a pod has failed."""


_Steps = Generator[_Step, Mapping[int, Probed], None]


class PeerChecks:
    """In the lead's coordinator: one run of the checks across pods.

    Sends requests in steps, each with a timeout, until it is `done`.
    """

    def __init__(
        self,
        assignments: tuple[PodAssignment, ...],
        ids: Iterator[int],
        *,
        dial: bool,
        backends: Mapping[int, Backend],
        timeout: float,
    ) -> None:
        """Only the pods in `backends` all-reduce, and each may take `timeout` for it."""
        self._assignments = {assignment.index: assignment for assignment in assignments}
        self._ids = ids
        self._backends = backends
        self._timeout = timeout
        self.faults: dict[int, Finding] = {}
        self.unproven: set[int] = set()
        """Those in `faults` that have to go only because they or their peer must."""
        self.done = False
        self._actions: list[Action] = []
        self._steps = self._run(dial)
        self._step: _Step | None = None
        self._answers: dict[int, Probed] = {}
        self._awaited: set[int] = set()
        self._deadline = 0.0

    def hear(self, index: int, answer: Probed) -> None:
        if self._step and answer.id == self._step.id and index in self._awaited:
            self._answers[index] = answer
            self._awaited -= {index, self._step.partners.get(index, index)} if answer.error else {index}

    def advance(self, now: float) -> list[Action]:
        while not self.done and (not self._awaited or now >= self._deadline):
            try:
                self._step = step = self._steps.send(self._answers) if self._step else next(self._steps)
            except StopIteration:
                self.done = True
                break
            self._answers, self._awaited = {}, set(step.requests)
            self._deadline = now + step.timeout + _ANSWER_MARGIN
            self._actions += [Send(index, request) for index, request in step.requests.items()]
        actions, self._actions = self._actions, []
        return actions

    def _run(self, dial: bool) -> _Steps:
        if dial:
            yield from self._check_links()
        yield from self._check_pairs([index for index in self._backends if index not in self.faults])
        # A GPU in exclusive mode takes no rank while a probe still holds it.
        id, on_gpus = next(self._ids), [index for index, backend in self._backends.items() if backend == "nccl"]
        yield _Step(id, dict.fromkeys(on_gpus, messages.StopProbing(id)), 0)

    def _check_links(self) -> _Steps:
        pods, id = list(self._assignments), next(self._ids)
        listening = yield _Step(
            id, {index: messages.Listen(id, assignment) for index, assignment in self._assignments.items()}, 0
        )
        ports = {index: answer.port for index, answer in listening.items()}
        links = pairing.sample_links(pods)
        broken: dict[Pair, str] = {}
        for timeout in DIAL_TIMEOUTS:
            id, peers = next(self._ids), pairing.peers_in(links)
            targets = {i: tuple(self._peer(other, ports.get(other, 0)) for other in peers[i]) for i in peers}
            answers = yield _Step(id, {index: messages.Dial(id, targets[index], timeout) for index in peers}, timeout)
            broken = {
                pairing.pair(index, other): why
                for index in peers
                for other in peers[index]
                if (why := answers[index].unreachable.get(str(other)) if index in answers else "no report")
            }
            if not broken:
                return
            links = pairing.follow_up_links(pods, broken, links)
        guilty = pairing.blame_links(broken)
        undecided = {link for link in broken if guilty.isdisjoint(link)}
        self._blame(messages.REACHABILITY, "cannot connect with", _NETWORK_REMEDY, broken, guilty, undecided)

    def _check_pairs(self, pods: list[int]) -> _Steps:
        rounds = pairing.Pairing(pods)
        errors: dict[Pair, str] = {}
        while pairs := rounds.next_round():
            answers: dict[int, Probed] = {}
            yield from self._all_reduce(pairs, answers)
            if skipped := [answer.error for answer in answers.values() if answer.skipped]:
                self._actions.append(Log(f"Health check {messages.ALL_REDUCE} is skipped: {skipped[0]}"))
                return
            for both in pairs:
                heard = [answers[index] for index in both if index in answers]
                error = next((answer.error for answer in heard if answer.error), "" if heard[1:] else "no report")
                rounds.record(both, None if error else max(answer.seconds for answer in heard))
                if error:
                    errors[both] = error
        guilty, undecided = rounds.guilty, rounds.undecided
        remedy = _FABRIC_REMEDY.format(workload().spelling.variables)
        self._blame(messages.ALL_REDUCE, "cannot all-reduce with", remedy, errors, guilty, undecided)
        for both in sorted(errors.keys() - undecided):
            if guilty.isdisjoint(both):
                names = " and ".join(self._assignments[index].name for index in both)
                self._warn(f"pods {names} failed together, but each passed with another pod: {errors[both]}")
        for index, factor in rounds.slow.items():
            self._warn(f"pod {self._assignments[index].name} takes {factor:.1f} times as long as the median pod.")

    def _all_reduce(self, pairs: list[Pair], results: dict[int, Probed]) -> _Steps:
        partners = {one: other for both in pairs for one, other in (both, both[::-1])}
        id = next(self._ids)
        requests: dict[int, Message] = {}
        for both in pairs:
            backend: Backend = "nccl" if all(self._backends[index] == "nccl" for index in both) else "gloo"
            requests |= {
                i: messages.PrepareAllReduce(id, self._assignments[i], rank, backend) for rank, i in enumerate(both)
            }
        prepared = yield _Step(id, requests, self._timeout, partners)
        results |= {index: answer for index, answer in prepared.items() if answer.error}
        ready = [both for both in pairs if all(index in prepared and index not in results for index in both)]
        id = next(self._ids)
        requests = {
            i: messages.RunAllReduce(id, self._peer(both[0], prepared[both[0]].port)) for both in ready for i in both
        }
        results |= yield _Step(id, requests, self._timeout, partners)

    def _blame(
        self, check: str, verb: str, remedy: str, errors: Mapping[Pair, str], guilty: set[int], undecided: set[Pair]
    ) -> None:
        unproven = pairing.cover(undecided)
        self.unproven |= unproven
        for pods, peers in ((guilty, pairing.peers_in(errors)), (unproven, pairing.peers_in(undecided))):
            for index in pods:
                reason = "it was not tried, since every pair of other pods failed"
                if others := peers.get(index):
                    names = name_some((self._assignments[other].name for other in others), 3)
                    reason = f"it {verb} {names} ({errors[pairing.pair(index, others[0])]})"
                if index in unproven:
                    why = "there are too few nodes" if len(self._assignments) < 4 else "the other nodes do not help"
                    reason += f". The fault may be at either end: {why} to tell which"
                self.faults[index] = Finding("fail", reason, remedy, check)

    def _peer(self, index: int, port: int) -> Peer:
        return Peer(index, self._assignments[index].address, port)

    def _warn(self, text: str) -> None:
        self._actions.append(Log(f"Health check {messages.ALL_REDUCE}: {text}", warning=True))

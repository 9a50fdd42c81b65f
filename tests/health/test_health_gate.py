"""The coordinator's decisions about health, on a virtual clock."""

import collections
import dataclasses
import types

import pytest

from flytekitplugins.multigpu import ElasticTorch
from flytekitplugins.multigpu.health.core import gate, messages
from flytekitplugins.multigpu.protocol import messages as m
from flytekitplugins.multigpu.protocol.failure import Failure
from flytekitplugins.multigpu.rank import errors
from simulation import SimulatedPod, Simulation

BAD = (messages.Finding("fail", "GPU 0 is lost", "repair it.", "gpu-present"),)


class CheckingPod(SimulatedPod):
    def __init__(self, world, hello, ready):
        super().__init__(hello, ready)
        self.world, self.index = world, hello.index

    def report(self, answers=0):
        failures = BAD if self.index in self.world.failing else ()
        return messages.Checked(failures, answers, self.world.backend, 0.1 if self.index in self.world.slow else 0.01)

    def say(self, message):
        if isinstance(message, m.Ready):
            super().say(self.report())
        super().say(message)

    def hear(self, message):
        super().hear(message)
        world, self.last_heard = self.world, message
        world.heard[type(message)].append(self.index)
        if (self.index, type(message)) in world.ignored:
            return
        if isinstance(message, messages.CheckAgain):
            self.say(self.report(message.id))
        elif isinstance(message, messages.Listen | messages.PrepareAllReduce):
            self.say(messages.Probed(message.id, port=1))
        elif isinstance(message, messages.Dial):
            lost = [peer.index for peer in message.peers if {self.index, peer.index} in world.cut]
            self.say(messages.Probed(message.id, unreachable=dict.fromkeys(map(str, lost), "no answer")))
        elif isinstance(message, messages.RunAllReduce):
            error = "no route" if {self.index, message.host.index} & world.bad_fabric else ""
            self.say(messages.Probed(message.id, seconds=0.01, error=error))


class World(Simulation):
    backend = "gloo"

    def __init__(self, config, *, absent=(), failing=(), cut=(), bad_fabric=(), slow=(), ignored=()):
        self.failing, self.cut, self.bad_fabric, self.slow = set(failing), list(cut), set(bad_fabric), slow
        self.ignored = ignored
        self.heard = collections.defaultdict(list)
        super().__init__(config)
        for index in range(1, self.settings.job.pods):
            if index not in absent:
                self.arrive(index)

    def _new_pod(self, index, **traits):
        plain = super()._new_pod(index, **traits)
        return CheckingPod(self, plain.hello, plain.ready)

    def started(self, round=0):
        self.run_until(lambda: round in self.starts or self.finishes)
        assert round in self.starts, self.finishes[0].failure.text()
        return self.members(round)

    def refused(self):
        failure = self.run_to_verdict().failure
        assert (failure.code, failure.origin) == ("NodeCheckFailed", "system")
        return failure

    def crash_rank(self, index, how="was killed by SIGSEGV", code="RankCrashed", restartable=True, hardware=True):
        pod = self.pods[index]
        failure = Failure(code, f"rank {how}", restartable=restartable, rank=index, pod=pod.hello.name)
        failure = dataclasses.replace(failure, hardware_suspected=hardware)
        pod.say(m.RoundFailed(pod.start.round, failure))


def test_all_fail_although_one_comes_late():
    world = World(ElasticTorch(nnodes=3), failing={0, 1, 2}, absent={2})
    world.run_for(10)
    world.arrive(2)
    failure = world.refused()
    assert not failure.recoverable and not world.starts and world.now == 10
    assert all(f"pod job-worker-{index}, check gpu-present: GPU 0 is lost" in failure.text() for index in range(3))
    assert not {messages.CheckAgain, messages.Listen} & world.heard.keys()


def test_a_pod_that_never_comes_does_not_hold_up_the_verdict():
    world = World(ElasticTorch(nnodes=3), failing={0, 1}, absent={2})
    failure = world.refused()
    assert failure.recoverable and "No findings from job-worker-2" in failure.text()
    assert world.now <= gate.FINDINGS_TIMEOUT + 1


@pytest.mark.parametrize("nnodes", [1, 3])
def test_one_fails_and_cannot_be_spared(nnodes):
    world = World(ElasticTorch(nnodes=nnodes), failing={0})
    assert world.refused().recoverable and world.now == 0


@pytest.mark.parametrize("config", [ElasticTorch(nnodes=2, spares=1), ElasticTorch(nnodes="2:3")])
@pytest.mark.parametrize("failing", [0, 1, 2])
def test_one_fails_and_is_left_out(config, failing):
    world = World(config, failing={failing})
    assert world.started() == sorted({0, 1, 2} - {failing}) and world.now <= 1


def test_report_only_leaves_nobody_out():
    world = World(ElasticTorch(nnodes=3, report_only=True), failing={1}, bad_fabric={2})
    assert world.started() == [0, 1, 2]
    assert sum("report_only" in line for line in world.log) == 2


def test_checks_across_pods_can_be_skipped():
    world = World(ElasticTorch(nnodes=2, skip_checks=["reachability", "all_reduce"]), cut=[{0, 1}], bad_fabric={1})
    assert world.started() == [0, 1]


@pytest.mark.parametrize("fault", [{"cut": [{0, 1}]}, {"bad_fabric": {0}}])
def test_two_nodes_are_too_few_to_tell(fault):
    failure = World(ElasticTorch(nnodes=2), **fault).refused()
    assert failure.recoverable and "too few nodes to tell" in failure.summary
    assert "job-worker-0" in failure.summary and "job-worker-1" in failure.summary


def test_a_spare_makes_up_for_one_broken_link():
    assert World(ElasticTorch(nnodes=4, spares=1), cut=[{1, 2}]).started() == [0, 1, 3, 4]


def test_a_fabric_that_works_nowhere_is_not_retried():
    world = World(ElasticTorch(nnodes=8), bad_fabric=range(8))
    assert not world.refused().recoverable and len(world.heard[messages.RunAllReduce]) == 8


def test_a_pod_that_never_answers_is_the_one_left_out():
    world = World(ElasticTorch(nnodes=4, spares=1), ignored={(2, messages.PrepareAllReduce)})
    assert world.started() == [0, 1, 3, 4]


def test_nobody_is_blamed_for_a_partner_that_left():
    world = World(ElasticTorch(nnodes=2, spares=1), ignored={(1, messages.RunAllReduce)})
    world.run_for(1)
    world.crash(1)
    assert world.started() == [0, 2]


def test_ranks_start_only_when_the_probes_have_left_the_gpus(monkeypatch):
    monkeypatch.setattr(World, "backend", "nccl")
    world = World(ElasticTorch(nnodes=2))
    world.run_for(5)
    assert not world.starts
    for pod in world.pods.values():
        pod.say(messages.Probed(pod.last_heard.id))
    assert world.started() == [0, 1] and world.now == 5


def test_a_slow_pod_gets_a_warning_and_stays():
    world = World(ElasticTorch(nnodes=4), slow={2})
    assert world.started() == [0, 1, 2, 3]
    assert [line for line in world.log if "median" in line] == [
        "Health check matmul: pod job-worker-2 takes 10.0 times as long as the median pod."
    ]


def test_128_pods_need_few_messages_each():
    world = World(ElasticTorch(nnodes=127, spares=1), bad_fabric={64})
    assert 64 not in world.started()
    # The spare is ready last, so there are two surveys of five messages, and the start.
    assert sum(map(len, world.heard.values())) < 12 * 128


@pytest.mark.parametrize(
    "how, code, rechecked, peer_checked",
    [
        ("raised FlyteRecoverableException: later", "USER:Recoverable", [], False),
        ("was killed by SIGKILL", "RankCrashed", [1], False),
        ("was killed by SIGSEGV", "RankCrashed", [0, 1], True),
        ("hung", "RankHung", [0, 1], True),
    ],
)
def test_what_is_checked_again_depends_on_the_failure(how, code, rechecked, peer_checked):
    world = World(ElasticTorch(nnodes=2))
    world.started()
    world.heard.clear()
    world.crash_rank(1, how, code, hardware="SIGSEGV" in how)
    assert world.started(1) == [0, 1]
    assert (
        sorted(world.heard[messages.CheckAgain]) == rechecked
        and bool(world.heard[messages.RunAllReduce]) == peer_checked
    )


def test_a_pod_that_fails_the_second_check_is_replaced_and_stays_out():
    world = World(ElasticTorch(nnodes=2, spares=1))
    world.started()
    world.bad_fabric = {1}
    world.crash_rank(1)
    assert world.started(1) == [0, 2]
    old = world.pods[1]
    world.crash(1)
    world.settle()
    world._connect(CheckingPod(world, old.hello, old.ready), ready=True)
    world.settle()
    assert world.coordinator.roster.members[1].unfit.code == "NodeCheckFailed"


def test_a_second_check_that_never_ends_has_a_deadline():
    world = World(ElasticTorch(nnodes=2), ignored={(1, messages.CheckAgain)})
    world.started()
    world.crash_rank(1)
    assert "did not end within" in world.refused().summary


@pytest.mark.parametrize("error, is_the_nodes", [("RuntimeError: CUDA error: unknown", True), ("ValueError", False)])
def test_a_device_error_on_a_faulty_node_is_not_the_users(error, is_the_nodes):
    world = World(ElasticTorch(nnodes=2))
    world.started()
    world.failing = {1}
    raised = errors.describe(types.SimpleNamespace(rank=1, pod="pod"), RuntimeError(error), None)
    world.crash_rank(1, f"raised {error}", "USER:RuntimeError", restartable=False, hardware=raised.hardware_suspected)
    world.pods[1].say(world.pods[1].report())
    failure = world.run_to_verdict().failure
    assert failure.code == ("NodeCheckFailed" if is_the_nodes else "USER:RuntimeError")
    assert error in failure.text() and not any("Restarting" in line for line in world.log)

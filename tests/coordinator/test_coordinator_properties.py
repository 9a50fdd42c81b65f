"""The coordinator under any order of delays, partitions, crashes, hangs, failed checks and failures."""

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from flytekitplugins.multigpu import ElasticTorch, HorovodJob, SafeHorovod, Timeouts, Worker
from flytekitplugins.multigpu.hangs.core import reports
from flytekitplugins.multigpu.health.core import messages as health
from flytekitplugins.multigpu.protocol import actions
from flytekitplugins.multigpu.protocol import messages as m
from flytekitplugins.multigpu.protocol.failure import ROLES, Failure
from simulation import HELD, SimulatedPod, Simulation

TIMEOUTS = {"timeouts": Timeouts(startup=60, node_lost=8), "max_restarts": 2}
CONFIGS = [
    ElasticTorch(nproc_per_node=2, **TIMEOUTS),
    ElasticTorch(nnodes="1:3", **TIMEOUTS),
    SafeHorovod(nnodes=2, nproc_per_node=2, spares=1, **TIMEOUTS),
    HorovodJob(worker=Worker(replicas=2), **TIMEOUTS),
]
any_pod = st.integers(0, 11)


class WatchedPod(SimulatedPod):
    """Reports on its health, and on its ranks when it is asked."""

    def __init__(self, job, hello, ready):
        super().__init__(hello, ready)
        self.job, self.is_sick = job, hello.index in job.sick

    def say(self, message):
        if isinstance(message, m.Ready) and self.hello.index >= 0:
            self.report()
        super().say(message)

    def report(self, answers=0):
        self.say(health.Checked((health.Finding("fail", "broken", check="matmul"),) * self.is_sick, answers))

    def states(self):
        culprit = self.job.hung.get(self.start.round)
        waits = (reports.Wait("collective", "all_reduce", number=9),)
        return tuple(
            reports.RankState(rank)
            if culprit is None
            else reports.RankState(rank, 1e4, 1e4, waits=waits * (rank != culprit))
            for rank in self.start.assignment.ranks
        )

    def hear(self, message):
        super().hear(message)
        if isinstance(message, m.Start) and self.is_sick:
            self.job.started_sick.append(self.hello.index)
        elif isinstance(message, health.CheckAgain):
            self.report(message.id)
        elif isinstance(message, health.Listen | health.Dial | health.PrepareAllReduce | health.RunAllReduce):
            self.say(health.Probed(message.id, port=1))
        elif isinstance(message, reports.RankStatesRequest) and self.start:
            self.say(reports.RankStatesReply(message.round, message.number, self.states(), ()))


class WatchedJob(Simulation):
    def __init__(self, config, sick):
        self.sick, self.started_sick, self.hung, self.found_hung = sick, [], {}, set()
        super().__init__(config)

    def _new_pod(self, index, **traits):
        plain = super()._new_pod(index, **traits)
        return WatchedPod(self, plain.hello, plain.ready)

    def carry_out(self, decided):
        for action in decided:
            if isinstance(action, actions.Diagnosed) and action.failure.code == "RankHung":
                self.found_hung.add((max(self.starts), action.failure.rank))
        super().carry_out(decided)


class Job(RuleBasedStateMachine):
    @initialize(
        config=st.sampled_from(CONFIGS),
        formed=st.booleans(),
        returns_directory=st.booleans(),
        sick=st.sampled_from([(), (), (), (0,), (1,)]),
    )
    def begin(self, config, formed, returns_directory, sick):
        self.files = m.ReturnedFiles("files", has_directory=True) if returns_directory else None
        self.job = WatchedJob(config, sick)
        self.followers = [index for index in range(self.job.settings.job.pods) if index != self.job.lead]
        self.everyone_so_far = []
        self.spoilt = set()
        """Rounds in which a rank failed, or was preempted before it finished."""
        if formed:
            for index in self.followers:
                self.job.arrive(index)
            self.job.settle()

    def pod(self, choice, *, lead=True):
        pods = [
            pod for index, pod in sorted(self.job.pods.items()) if not pod.dead and (lead or index != self.job.lead)
        ]
        return pods[choice % len(pods)] if pods else None

    @precondition(lambda self: self.followers)
    @rule(choice=any_pod, ready=st.booleans())
    def a_pod_arrives_or_replaces_another(self, choice, ready):
        self.everyone_so_far += [pod for index, pod in self.job.pods.items() if index != self.job.lead]
        self.job.arrive(self.followers[choice % len(self.followers)], ready=ready)

    @precondition(lambda self: self.everyone_so_far)
    @rule(choice=any_pod)
    def a_pod_comes_back(self, choice):
        self.job.come_back(self.everyone_so_far[choice % len(self.everyone_so_far)])

    @rule(choice=any_pod, messages=st.integers(1, 4))
    def some_messages_get_through(self, choice, messages):
        for _ in range(messages if (pod := self.pod(choice)) else 0):
            self.job.deliver(pod)

    @rule(seconds=st.sampled_from([0, 1, 6, 10]))
    def time_passes(self, seconds):
        self.job.run_for(seconds)

    @rule()
    def time_passes_with_every_message_delayed(self):
        self.job.tick()

    @rule(choice=any_pod)
    def a_rank_finishes(self, choice):
        if (pod := self.pod(choice)) and pod.unfinished:
            self.job.finish_rank(pod, self.files)

    @rule(choice=any_pod, role=st.sampled_from(ROLES), restartable=st.booleans())
    def a_rank_fails(self, choice, role, restartable):
        if (pod := self.pod(choice)) and pod.unfinished:
            failure = Failure("Failed", "", restartable=restartable, role=role, rank=pod.unfinished.pop())
            self.spoilt.add(pod.start.round)
            pod.say(m.RoundFailed(pod.start.round, failure))

    @rule(choice=any_pod, is_real=st.booleans())
    def a_rank_seems_to_hang(self, choice, is_real):
        """One that only seems to has gone on by the time that its pod is asked."""
        if (pod := self.pod(choice)) and pod.unfinished and (round := pod.start.round) not in self.job.hung:
            self.job.hung[round] = pod.unfinished[0]
            for other in self.job.pods.values():
                if other.start and other.start.round == round:
                    other.say(reports.StallHeartbeat(round=round, states=other.states()))
            if not is_real:
                del self.job.hung[round]

    @invariant()
    def only_a_real_hang_ends_a_round_and_its_culprit_is_named(self):
        assert self.job.found_hung <= set(self.job.hung.items())

    @invariant()
    def no_rank_starts_on_a_pod_that_failed_its_checks(self):
        assert self.job.started_sick == []

    @rule(choice=any_pod, fault=st.sampled_from(["crash", "partition", "wedge", "unfit"]))
    def a_pod_suffers(self, choice, fault):
        if pod := self.pod(choice, lead=False):
            self.everyone_so_far.append(pod)
            pod.cut_off ^= fault == "partition"
            pod.wedged |= fault == "wedge"
            if fault == "crash":
                self.job.crash(pod.hello.index)
            if fault == "unfit" and not pod.start:
                pod.say(m.Unfit(Failure("BundleError", "")))

    @rule(choice=any_pod)
    def a_pod_is_preempted(self, choice):
        if pod := self.pod(choice):
            if pod.unfinished:
                self.spoilt.add(pod.start.round)
            self.job.preempt(pod.hello.index)

    @rule(choice=any_pod, rank=st.integers(-1, 5))
    def a_pod_speaks_of_an_old_round_or_anothers_rank(self, choice, rank):
        if (pod := self.pod(choice)) and pod.start:
            pod.say(m.RankFinished(pod.start.round - (rank in pod.start.assignment.ranks), rank))

    @invariant()
    def there_is_at_most_one_verdict(self):
        assert len(self.job.verdicts) <= 1
        assert self.job.finishes in ([], self.job.verdicts)

    @invariant()
    def ranks_are_unique_and_without_gaps_and_follow_the_pods(self):
        request = self.job.settings.job
        for round, starts in self.job.starts.items():
            assert [rank for start in starts for rank in start.assignment.ranks] == list(range(starts[0].world_size))
            assert self.job.members(round) == sorted(set(self.job.members(round)))
            assert request.min_pods <= len(starts) <= request.max_pods
            assert round <= self.job.settings.max_restarts

    @invariant()
    def success_means_that_every_rank_finished(self):
        for verdict in self.job.verdicts:
            if verdict.failure is None:
                last = max(self.job.starts)
                assert self.job.finished[last] == set(range(self.job.starts[last][0].world_size))
                assert (last in self.spoilt, verdict.outputs) == (False, HELD)
                assert not self.files or self.job.uploaded[last] == set(self.job.members(last))
            else:
                assert verdict.outputs is None

    def teardown(self):
        """No wait is without a deadline: whatever state the job is in, it ends once its ranks do."""
        if hasattr(self, "job"):
            self.job.run_until(lambda: self.job.finish_ranks(self.files) or self.job.finishes, timeout=600)
            self.there_is_at_most_one_verdict()
            self.success_means_that_every_rank_finished()


TestJob = Job.TestCase
TestJob.settings = settings(
    max_examples=400,
    stateful_step_count=30,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)

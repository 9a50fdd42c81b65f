"""The coordinator's own CPU time with simulated pods of 8 ranks, decoding and encoding every message included.

python benchmarks/coordinator.py [--pods 1000]
"""

import time

import click

from flytekitplugins.multigpu.coordinator.coordinator import Coordinator
from flytekitplugins.multigpu.hangs.core.reports import (
    WORLD,
    RankState,
    RankStatesReply,
    RankStatesRequest,
    StackGroup,
    StallHeartbeat,
    Wait,
)
from flytekitplugins.multigpu.protocol import actions, wire
from flytekitplugins.multigpu.protocol import messages as m
from flytekitplugins.multigpu.settings.job import JobRequest
from flytekitplugins.multigpu.settings.platform import resolve

SLOTS, CULPRIT = 8, 21
FRAMES = "\n".join(f'  File "/work/model/layer{depth}.py", line {depth} in forward' for depth in range(25))


class Job:
    def __init__(self, pods):
        self.pods, self.now, self.spent = pods, 0.0, 0.0
        self.stalled_at = self.verdict = self.request = None
        request = JobRequest("torch", "pytorch", pods, pods, ranks_per_pod=SLOTS, max_restarts=0)
        self.coordinator = Coordinator(resolve(request, {}), self.hello(0), self.now)

    def hello(self, index):
        return m.Hello(index, f"job-worker-{index}", str(index), f"address-{index}", "address-0")

    def timed(self, call):
        began = time.process_time()
        decided = call()
        for action in decided:
            if isinstance(action, actions.Send):
                wire.encode(action.message)
        self.spent += time.process_time() - began
        for action in decided:
            match action:
                case actions.Send(index, m.Open(round)):
                    self.say(index, m.Opened(round, m.Rendezvous()))
                case actions.Send(index, m.Stop(round)):
                    self.say(index, m.Stopped(round))
                case actions.Send(_, RankStatesRequest() as request):
                    self.request = request
                case actions.Store(verdict):
                    self.verdict = verdict

    def say(self, index, message):
        line = wire.encode(message)
        self.timed(lambda: self.coordinator.received(self.now, index, wire.decode(line)))

    def states(self, index):
        still, waits = self.now - self.stalled_at, (Wait("collective", "all_reduce", number=900),)
        return tuple(
            RankState(rank, still, still, waits=waits * (rank != CULPRIT), entered={WORLD: 900 - (rank == CULPRIT)})
            for rank in range(index * SLOTS, (index + 1) * SLOTS)
        )

    def second(self):
        """As the agents do: a heartbeat each second, and in a stall a pulse every five."""
        self.now += 1
        for index in range(self.pods):
            self.say(index, m.Heartbeat("running its ranks", 1 << 34, 1 << 36))
            if self.stalled_at is not None and (index + int(self.now)) % 5 == 0:
                self.say(index, StallHeartbeat(round=0, states=self.states(index)))
        self.timed(lambda: self.coordinator.tick(self.now))

    def testify(self):
        request, self.request = self.request, None
        for index in range(self.pods):
            ranks = [state.rank for state in self.states(index)]
            stacks = [StackGroup(tuple(rank for rank in ranks if rank != CULPRIT), FRAMES, "train.py:9, in step")]
            stacks += [StackGroup((CULPRIT,), FRAMES[:-60], "data.py:4, in read")] * (CULPRIT in ranks)
            self.say(index, RankStatesReply(0, request.number, self.states(index), tuple(stacks)))

    def cost_of(self, work):
        before = self.spent
        work()
        return self.spent - before

    def form(self):
        for index in range(self.pods):
            self.now += 0.001
            if index:
                self.timed(lambda index=index: self.coordinator.joined(self.now, self.hello(index)))
            self.say(index, m.Ready(SLOTS, "digest", {"torch": "2.13.0"}))
        self.second()


@click.command(help=__doc__)
@click.option("--pods", type=click.IntRange(min=4), default=1000)
def main(pods):
    job = Job(pods)
    click.echo(f"Forming {pods} pods: {job.cost_of(job.form):.2f} s")
    training = sum(job.cost_of(job.second) for _ in range(30)) / 30
    click.echo(f"Training: {100 * training:.1f}% of a core; target 10%")
    job.stalled_at, waiting, diagnosis = job.now, [], 0.0
    while job.verdict is None:
        waiting.append(job.cost_of(job.second))
        if job.request:
            diagnosis = job.cost_of(job.testify)
    click.echo(f"While ranks wait: {100 * sum(waiting) / len(waiting):.1f}% of a core")
    failure = job.verdict.failure
    click.echo(f"Diagnosis: {diagnosis:.2f} s; target 1 s. The error has {len(failure.text())} characters, and begins:")
    click.echo(failure.summary)
    if failure.rank != CULPRIT:
        raise click.ClickException("That is the wrong rank.")
    if max(training, sum(waiting) / len(waiting)) > 0.1 or diagnosis > 1:
        raise click.ClickException("A target was missed.")


if __name__ == "__main__":
    main()

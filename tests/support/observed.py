"""The simulation, with the report's observer fed as the lead feeds it."""

from flytekitplugins.multigpu.hangs.core import reports
from flytekitplugins.multigpu.protocol import messages as m
from flytekitplugins.multigpu.report.core import model
from flytekitplugins.multigpu.report.core.messages import LastOutput, PodStatus
from flytekitplugins.multigpu.report.core.observer import Observer
from simulation import Simulation


class Observed(Simulation):
    def __init__(self, config):
        super().__init__(config)
        blank = model.Report(model.VERSION, "0", "train", "run", 0.0, 0.0, "running", limits={"node_lost": 30.0})
        self.observer = Observer(blank, lambda event: None, self.coordinator.roster)
        self.observer.heard(self.now, self.lead, self.pods[self.lead].hello)
        received = self.coordinator.received

        def observed(now, index, message):
            self.observer.heard(now, index, message)
            return received(now, index, message)

        self.coordinator.received = observed

    def _connect(self, pod, ready):
        self.observer.heard(self.now, pod.hello.index, pod.hello)
        super()._connect(pod, ready)

    def carry_out(self, decided):
        for action in decided:
            self.observer.decided(self.now, action)
        super().carry_out(decided)

    def begin(self):
        """Every pod comes, each with a GPU for each rank."""
        job = self.settings.job
        for index in range(1, job.pods):
            self.arrive(index)
        for index, pod in self.pods.items():
            gpus = tuple(f"GPU-{index:032}-{n}" for n in range(job.ranks_per_pod))
            pod.outbox.appendleft(PodStatus({"starting": 0.0}, (model.Check("matmul", "pass"),), gpus))
        self.run_until(lambda: self.starts)
        return self

    def hang(self, culprit, output="its last line"):
        """Until the round has been stopped for it."""
        wait, number = reports.Wait("collective", "all_reduce", number=9), max(self.starts)
        starts = self.starts[number]

        def states(assignment):
            return tuple(
                reports.RankState(r, 400, 400, waits=() if r == culprit else (wait,)) for r in assignment.ranks
            )

        self.now += 400
        for start in starts:
            self.pods[start.assignment.index].say(reports.StallHeartbeat(round=number, states=states(start.assignment)))
        self.settle()
        self.tick()
        self.settle()
        for start in starts:
            assignment, pod = start.assignment, self.pods[start.assignment.index]
            stacks = [
                reports.StackGroup((r,), "  in load_batch" if r == culprit else "  in all_reduce")
                for r in assignment.ranks
            ]
            pod.say(reports.RankStatesReply(number, 1, states(assignment), tuple(stacks)))
        self.settle()
        home = next(start.assignment.index for start in starts if culprit in start.assignment.ranks)
        self.observer.heard(self.now, home, LastOutput(number, output))

    def report(self):
        verdict: m.Verdict = self.run_to_verdict()
        return self.observer.conclude(self.now, verdict)

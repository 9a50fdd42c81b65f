"""A training job on the dev-cluster that runs until it is told to end, and the faults that can be put into it."""

import ctypes
import hashlib
import json
import os
import signal
import socket
import time
import uuid

import kit  # noqa: F401
import psutil
from flytekit.exceptions.user import FlyteRecoverableException

from devcluster.waiting import wait_until
from flytekitplugins.multigpu import ElasticTorch, SafeHorovod, checkpoints
from toolkit import Gang, shared

CONFIGS = {"torch": ElasticTorch, "horovod": SafeHorovod}


def train(steps: int, pause: float, every: int) -> str:
    """On SIGTERM it returns, as Trainer does, to invite a false success."""
    import torch
    from torch.nn.utils import parameters_to_vector as flatten

    gang, signals = Gang(), []
    signal.signal(signal.SIGTERM, lambda *_: signals.append(1))
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
    # Momentum by hand: torch's optimizers import its compiler, which would be most of each restart.
    step, momentum, file = 0, torch.tensor(0.0), checkpoints.scratch_dir() / "state.pt"
    if resume := checkpoints.latest():
        step, weights, momentum = torch.load(resume)
        model.load_state_dict(weights)
    status = {"run": uuid.uuid4().hex, "pods": gang.gather(socket.gethostname()), "resumed": step}
    while step < steps and not gang.sum(shared("done").exists() or bool(signals)):
        step += 1
        inputs = torch.randn(16, 8, generator=torch.Generator().manual_seed(step * gang.size + gang.rank))
        loss = (model(inputs) - inputs.sin().sum(1, keepdim=True)).square().mean()
        gradient = flatten(torch.autograd.grad(loss, list(model.parameters())))
        if gang.on_horovod:
            gang.library.allreduce_(gradient, op=gang.library.Sum)
        else:
            gang.library.all_reduce(gradient)
        momentum = 0.9 * momentum + gradient
        torch.nn.utils.vector_to_parameters(flatten(model.parameters()).detach() - 1e-3 * momentum, model.parameters())
        status.setdefault("first_step_at", time.time())
        time.sleep(pause)
        if step % every == 0:
            if gang.rank == 0:
                torch.save((step, model.state_dict(), momentum), file)
                shared(status["run"]).write_text(json.dumps({**status, "step": step}))
                shared(status["run"]).rename(shared("status"))
            checkpoints.save(file, step=step)
        if (order := shared(f"fault-{gang.rank}")).exists():
            fault = order.read_text()
            order.unlink()
            misbehave(fault)
    weights = flatten(model.parameters()).detach()
    assert weights.isfinite().all()
    return json.dumps([step, hashlib.sha256(weights.numpy().tobytes()).hexdigest()])


def misbehave(fault):
    if fault == "segfault":
        ctypes.string_at(0)
    if fault == "exit":
        os._exit(3)
    if fault == "sleep":
        time.sleep(3600)
    if fault in ("sigkill", "sigstop"):
        os.kill(os.getpid(), signal.Signals[fault.upper()])
    raise FlyteRecoverableException("try again")


class LongJob:
    """Two pods of one rank and a spare. Only what is given in `options` differs from the defaults."""

    EVERY = 10

    def __init__(self, jobs, launcher, **options):
        self._jobs, self._config = jobs, CONFIGS[launcher](nnodes=2, spares=1, **options)
        inputs = {"steps": 10**9, "pause": 0.05, "every": self.EVERY}
        self.job = jobs.start(train, self._config, inputs, helpers=[misbehave])
        self.status = {"run": None, "resumed": 0}

    def await_training(self, timeout=600):
        """Until new ranks have stored checkpoints."""

        def newer():
            status = json.loads(file.read_text()) if (file := self._jobs.shared / "status").exists() else self.status
            is_new = status["run"] != self.status["run"]
            return is_new and status["step"] >= status["resumed"] + 3 * self.EVERY and status

        self.status = self._await(newer, "the job is not training", timeout)

    def await_all_pods(self):
        """Until a record that the lead has written from now on misses no pod."""
        before = self._lead_record()
        self._await(
            lambda: (now := self._lead_record()) != before and not now["handover"]["absent"], "a pod is missing"
        )

    def lead(self):
        return self._pod(self._lead_record()["name"])

    def follower(self):
        """One that hosts a rank."""
        return next(pod for name in self.status["pods"] if (pod := self._pod(name)) is not self.lead())

    def order(self, rank, fault):
        (self._jobs.shared / "order").write_text(fault)
        (self._jobs.shared / "order").rename(self._jobs.shared / f"fault-{rank}")

    def ranks_alive(self):
        pids = set(self.job.cluster.processes())
        names = [each.info["name"] for each in psutil.process_iter(["name"]) if each.pid in pids]
        return sorted(name for name in names if name.startswith("rank-"))

    def finish(self):
        """The number of steps, and a digest of the weights."""
        (self._jobs.shared / "done").touch()
        result = json.loads(self.job.result())
        (self._jobs.shared / "done").unlink()
        return result

    def undisturbed(self, steps):
        job = self._jobs.start(train, self._config, {"steps": steps, "pause": 0.0, "every": steps}, helpers=[misbehave])
        job.outcome(timeout=3600)
        assert job.restarts() == []
        return json.loads(job.result())

    def _pod(self, name):
        return self.job.pod(f"worker-{name.rpartition('-')[2]}")

    def _lead_record(self):
        prefix = self.job.run.execution.attempts[0].output_prefix
        return json.loads(self.job.cluster.read(f"{prefix}/_multigpu-v1/lead.json"))["body"]

    def _await(self, probe, complaint, timeout=300):
        def checked():
            assert self.job.run.outcome is None, f"the job has ended: {self.job.run.outcome.error}"
            time.sleep(0.1)
            return probe()

        return wait_until(checked, timeout, lambda: complaint)

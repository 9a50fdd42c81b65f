"""Seeded faults of every kind, one after another, in real jobs on the dev-cluster. Needs root, for silent nodes.

python benchmarks/soak.py [--first-seed 0] [--jobs 10] [--faults 10]
"""

import collections
import contextlib
import ctypes
import io
import json
import os
import random
import re
import signal
import sys
import tempfile
import time
from pathlib import Path

import click
import kit  # noqa: F401
import psutil
from flytekit.exceptions.user import FlyteRecoverableException

from flytekitplugins.multigpu import ElasticTorch, SafeHorovod, Timeouts, checkpoints
from harness import Jobs
from toolkit import Gang, shared

SURVIVED = {
    "sigkill": "RankCrashed",
    "segfault": "RankCrashed",
    "exit": "RankCrashed",
    "recoverable": "USER:Recoverable",
    "sleep": "RankHung",
    "sigstop": "RankHung",
    "pod killed": "NodeLost",
    "pod silent": "NodeLost",
    "pod evicted": "Preempted",
}
FINAL = {"bug": "USER:RuntimeError", "lead killed": "NodeLost", "lead silent": "NodeLost", "lead evicted": "Preempted"}
WORLD_SIZE = 4


def train() -> str:
    """Adds up the steps' numbers on every rank. On SIGTERM it returns, as Trainer does, to invite a false success."""
    gang, signals = Gang(), []
    signal.signal(signal.SIGTERM, lambda *_: signals.append(1))
    resume, file = checkpoints.latest(), checkpoints.scratch_dir() / "state"
    step, total = json.loads(resume.read_text()) if resume else (0, 0)
    saves = 0
    while not gang.sum(shared("done").exists() or bool(signals)):
        step += 1
        total += gang.sum(step % 7)
        time.sleep(0.02)
        if step % 10 == 0:
            if gang.rank == 0:
                file.write_text(json.dumps([step, total]))
            checkpoints.save(file, step=step)
            if (saves := saves + 1) == 3 and gang.rank == 0:
                print("under way")
        if (order := shared(f"fault-{gang.rank}")).exists():
            fault = order.read_text()
            order.unlink()
            if fault == "segfault":
                ctypes.string_at(0)
            if fault == "exit":
                os._exit(0)
            if fault == "sleep":
                time.sleep(600)
            if fault in ("sigkill", "sigstop"):
                os.kill(os.getpid(), signal.Signals[fault.upper()])
            raise FlyteRecoverableException("try again") if fault == "recoverable" else ValueError("a bug")
    return json.dumps([step, total])


def inject(jobs, job, fault, chance):
    """Returns the words that must name the culprit."""
    if " " not in fault:
        rank = chance.randrange(WORLD_SIZE)
        (jobs.shared / "order").write_text(fault)
        (jobs.shared / "order").rename(jobs.shared / f"fault-{rank}")
        return f"rank {rank} on pod"
    who, what = fault.split()
    follower = re.findall(r"starting a world of \d+ on \S+, \S+-(worker-\d)", job.pod("worker-0").log())[-1]
    pod = job.pod("worker-0" if who == "lead" else follower)
    {"killed": pod.kill, "evicted": pod.evict, "silent": pod.lose if who == "lead" else pod.disconnect}[what]()
    return pod.name


def ranks_alive(job):
    names = []
    for pid in job.cluster.processes():
        try:
            names.append(psutil.Process(pid).name())
        except psutil.NoSuchProcess:
            continue
    return sorted(name for name in names if name.startswith("rank-"))


def soak(jobs, seed, faults, injected):
    chance = random.Random(seed)
    timeouts = Timeouts(hang=4, node_lost=4, shutdown=4)
    config = (ElasticTorch, SafeHorovod)[seed % 2](
        nnodes=2, nproc_per_node=2, spares=1, max_restarts=99, timeouts=timeouts
    )
    job = jobs.start(train, config)
    lead = job.pod("worker-0")
    ending = [*FINAL, None][seed % 5]
    job.wait_for_log("] under way")
    for number in range(1, faults + (ending is None)):
        injected[fault := chance.choice(list(SURVIVED))] += 1
        time.sleep(chance.random() / 2)
        culprit = inject(jobs, job, fault, chance)
        cause = lead.wait_for_log(rf"Restarting \({number} of 99\) after (.*)", 120)[1]
        assert cause.startswith(f"{SURVIVED[fault]}: ") and culprit in cause, f"{fault} of {culprit}: {cause}"
        for pod in job.pods():
            if fault == "pod silent" and pod.name == culprit and not pod.ended.is_set():
                pod.reconnect()
        job.wait_for_log("] under way", count=number + 1)
        if fault == "pod silent":
            time.sleep(timeouts.node_lost)  # By then the pod that was cut off has given up its own ranks.
        assert ranks_alive(job) == [f"rank-{rank}" for rank in range(WORLD_SIZE)], f"after {fault}: {ranks_alive(job)}"
    if ending is None:
        (jobs.shared / "done").touch()
        step, total = json.loads(job.result())
        assert total == WORLD_SIZE * sum(each % 7 for each in range(1, step + 1)), "steps were lost or repeated"
    else:
        injected[ending] += 1
        culprit, error = inject(jobs, job, ending, chance), job.error()
        assert error.code == FINAL[ending] and culprit in error.message, f"{ending} of {culprit}: {error.message}"
    if ending != "lead silent":
        job.assert_nothing_left()


@click.command(help=__doc__)
@click.option("--first-seed", type=int, default=0)
@click.option("--jobs", "count", type=click.IntRange(min=1), default=10)
@click.option("--faults", type=click.IntRange(min=1), default=10, help="In each job.")
def main(first_seed, count, faults):
    injected, wrong = collections.Counter(), 0
    for seed in range(first_seed, first_seed + count):
        with tempfile.TemporaryDirectory() as directory:
            jobs = Jobs(Path(directory))
            try:
                with contextlib.redirect_stdout(io.StringIO()) as logs:
                    soak(jobs, seed, faults, injected)
                click.echo(f"Job {seed}: right", err=True)
            except (AssertionError, TimeoutError) as error:
                wrong += 1
                click.echo(f"Job {seed}: WRONG: {error}\n{logs.getvalue()}", err=True)
            finally:
                jobs.close()
    click.echo(f"{injected.total()} faults, {wrong} of {count} jobs wrong: {dict(injected)}", err=True)
    sys.exit(wrong > 0)


if __name__ == "__main__":
    main()

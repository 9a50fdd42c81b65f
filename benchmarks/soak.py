"""One job with default settings, through seeded faults of every kind, on the dev-cluster. Needs root, for silent nodes.

It must stay in its first attempt, name each cause, and end with the weights of an undisturbed run.
"""

import collections
import contextlib
import io
import itertools
import random
import re
import signal
import tempfile
import time
from pathlib import Path

import click
import kit  # noqa: F401
import psutil
from long_job import CONFIGS, LongJob

from devcluster.waiting import wait_until
from harness import Jobs

# How many of every 200 faults are of each kind, and the cause that the job must give.
FAULTS = {
    ("rank", "sigkill"): (30, "RankCrashed"),
    ("rank", "segfault"): (25, "RankCrashed"),
    ("rank", "exit"): (20, "RankCrashed"),
    ("rank", "recoverable"): (25, "USER:Recoverable"),
    ("rank", "sleep"): (1, "RankHung"),
    ("rank", "sigstop"): (1, "RankHung"),
    ("follower", "killed"): (22, "NodeLost"),
    ("follower", "deleted"): (22, "Preempted"),
    ("follower", "evicted"): (16, "NodeLost"),
    ("follower", "lost"): (4, "NodeLost"),
    ("follower", "cut off"): (4, "NodeLost"),
    ("lead", "killed"): (4, "NodeLost"),
    ("lead", "deleted"): (4, "Preempted"),
    ("lead", "evicted"): (3, "NodeLost"),
    ("lead", "lost"): (5, "NodeLost"),
    ("lead", "cut off"): (2, "NodeLost"),
    ("lead", "paused"): (2, "NodeLost"),
    ("job", "suspended"): (10, "Preempted"),
}


def send(pod, number):
    for pid in pod.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            psutil.Process(pid).send_signal(number)


@contextlib.contextmanager
def fault(job, who, what, chance):
    """Gives the words that must name the culprit. What lasts is mended once the job has recovered."""
    if who == "rank":
        job.order(rank := chance.randrange(2), what)
        yield f"rank {rank} on pod"
    elif who == "job":
        job.job.suspend()
        job.job.resume()
        yield "got SIGTERM"
    else:
        pod = job.lead() if who == "lead" else job.follower()
        harm, mend = {
            "killed": (pod.kill, None),
            "deleted": (pod.evict, None),
            "evicted": (pod.evict_for_pressure, None),
            "lost": (pod.lose, pod.evict),
            "cut off": (pod.disconnect, pod.reconnect),
            "paused": (lambda: send(pod, signal.SIGSTOP), lambda: send(pod, signal.SIGCONT)),
        }[what]
        harm()
        yield pod.name
        if mend:
            mend()
        if what == "paused":  # Its rank could not be stopped while the pod did not run.
            wait_until(lambda: len(job.ranks_alive()) <= 2 or None, 15, lambda: "the woken pod keeps its rank")


def soak(job, faults, chance):
    job.await_training()
    job.await_all_pods()
    for number, (who, what) in enumerate(faults, 1):
        assert job.ranks_alive() == ["rank-0", "rank-1"], f"before fault {number}: {job.ranks_alive()}"
        time.sleep(chance.random() / 2)
        read, before, began = {pod: len(pod.log()) for pod in job.job.pods()}, job.status, time.monotonic()
        with fault(job, who, what, chance) as culprit:
            job.await_training()
        logs = "".join(pod.log()[read.get(pod, 0) :] for pod in job.job.pods())
        causes = re.findall(r"(?:Restarting \(.*?\)|from now on, in term \d+,) after (.*)", logs)
        click.echo(
            f"{number:4} {who} {what}: {time.monotonic() - began:.1f} s, from step {job.status['resumed']}", err=True
        )
        code = FAULTS[who, what][1]
        assert any(each.startswith(f"{code}: ") and culprit in each for each in causes), f"{culprit}: {causes}"
        assert job.status["resumed"] > before["resumed"], "a checkpoint was lost"
        if who != "rank":
            job.await_all_pods()


@click.command(help=__doc__)
@click.option("--seed", type=int, default=0)
@click.option("--faults", "count", type=click.IntRange(min=1), default=200)
@click.option("--launcher", type=click.Choice(list(CONFIGS)), default="torch")
def main(seed, count, launcher):
    chance = random.Random(seed)
    mix = [kind for kind, (share, _) in FAULTS.items() for _ in range(share)]
    faults = list(itertools.islice(itertools.cycle(chance.sample(mix, len(mix))), count))
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as directory, contextlib.closing(Jobs(Path(directory))) as jobs:
        job = LongJob(jobs, launcher)
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                soak(job, faults, chance)
                steps, weights = job.finish()
                took = time.monotonic() - began
                assert job.undisturbed(steps) == [steps, weights], "the weights differ from an undisturbed run's"
        except (AssertionError, TimeoutError) as error:
            with tempfile.NamedTemporaryFile("w", prefix="soak-", suffix=".log", delete=False) as file:
                file.write(job.job.logs())
            raise click.ClickException(f"{error}\nThe pods' logs are in {file.name}") from error
        attempts = len(job.job.run.execution.attempts)
    click.echo(
        f"{count} faults in {took / 60:.0f} min, {attempts} attempt: {dict(collections.Counter(w for w, _ in faults))}"
    )
    click.echo(f"The weights after {steps} steps equal those of an undisturbed run.")


if __name__ == "__main__":
    main()

"""Whole jobs under seeded faults, on a virtual clock. `benchmarks/simulate.py` runs many, and the tests a few."""

import asyncio
import random

from flytekitplugins.multigpu import ElasticTorch, HorovodJob, SafeHorovod, Timeouts, Worker
from virtual_job import Job
from virtual_pod import Container

NODE_LOST = 8
TIMEOUTS = Timeouts(node_lost=NODE_LOST, hang=24, startup=120, shutdown=6)
WITH_ROOM = (
    ElasticTorch(nnodes=2, spares=1, timeouts=TIMEOUTS),
    ElasticTorch(nnodes="2:4", timeouts=TIMEOUTS),
    SafeHorovod(nnodes="2:3", spares=1, timeouts=TIMEOUTS),
)
WITHOUT_ROOM = (
    ElasticTorch(nnodes=2, timeouts=TIMEOUTS),
    ElasticTorch(nnodes="1:2", timeouts=TIMEOUTS),
    ElasticTorch(nnodes=3, spares=2, max_restarts=30, timeouts=TIMEOUTS),
    HorovodJob(worker=Worker(replicas=2), timeouts=TIMEOUTS),
)
SURVIVABLE = ("lose", "delete", "kill", "partition", "isolate", "pause", "outage", "suspend", "crash", "hang")
ALL = (*SURVIVABLE * 4, "store lost by one", "store lost by one", "bad GPU", "bug")


def inject(job, kind):
    """Half of the faults that meet a pod meet the lead. Returns how long the cause lasts."""
    pods = [each for each in job.pods.values() if isinstance(each, Container) and not each.is_dead]
    if not pods or job.is_suspended:
        return 0
    leads = [each for each in pods if each.pod.is_lead]
    pod = job.random.choice(leads if leads and job.random.random() < 0.5 else pods)
    seconds = job.random.uniform(0, job.random.choice([1, 2, 5]) * NODE_LOST)
    job.say(f"FAULT: {kind}, pod {pod.index}, {seconds:.1f} s")
    happened = {
        "lose": lambda: job.lose(pod, seconds),
        "delete": lambda: job.delete(pod),
        "kill": pod.kill,
        "partition": lambda: job.cut_off(pod, seconds),
        "isolate": lambda: job.cut_off(pod, seconds, from_store=True),
        "pause": lambda: job.pause(pod, seconds),
        "outage": lambda: job.take_store_down(seconds, job.random.choice(["all", "writes"])),
        "store lost by one": lambda: (setattr(pod, "lacks_store", True), job.later(seconds, job.heal, [pod])),
        "suspend": lambda: job.suspend(seconds + (0 if job.is_rough else 15)),
        "crash": lambda: job.fail_rank("RankCrashed", restartable=True),
        "hang": lambda: job.fail_rank("RankHung"),
        "bad GPU": lambda: job.fail_rank("RankCrashed", restartable=True, hardware_suspected=True),
        "bug": lambda: job.fail_rank("USER:ValueError", recoverable=False),
    }[kind]()
    if happened is not False:
        is_of_pod = kind in ("lose", "delete", "kill", "partition", "isolate", "pause")
        job.faults[f"{kind} (the lead)" if is_of_pod and pod in leads else kind] += 1
    return seconds


def one_at_a_time(seed, faults=25):
    """Each fault has passed before the next, and the job has a pod to spare. So it must succeed, in this attempt."""

    async def scenario(job):
        for _ in range(faults):
            await job.trains()
            await asyncio.sleep(job.random.random() * 3)
            await asyncio.sleep(inject(job, job.random.choice(SURVIVABLE)) + 5)
            await job.until(lambda: job.has_ended or not job.is_suspended)
            await asyncio.sleep(NODE_LOST)
        assert await job.finish() is None

    job = Job(WITH_ROOM[seed % len(WITH_ROOM)], seed)
    job.run(scenario)
    return job


def overlapping(seed, faults=25, kind=Job, configs=WITH_ROOM + WITHOUT_ROOM):
    """Faults come at any moment, also while the job starts and ends. It may fail, but only with the invariants kept."""

    async def scenario(job):
        gap = job.random.choice([2, 8, 20])
        for left in reversed(range(job.random.randint(1, faults))):
            await asyncio.sleep(job.random.expovariate(1 / gap))
            job.training.may_finish = left < 2
            if job.has_ended:
                break
            inject(job, job.random.choice(ALL))
        await job.finish()

    choices = random.Random(seed)
    job = kind(choices.choice(configs), seed, is_rough=True, has_conditions=choices.random() < 0.95)
    job.run(scenario)
    return job

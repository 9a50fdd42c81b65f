"""Every task type once, on CPUs. The workflow fails unless all of their ranks took part.

pyflyte run --remote --wait --image IMAGE dev-cluster/real/smoke.py smoke
"""

from flytekit import Resources, task, workflow

from flytekitplugins.multigpu import ElasticTorch, Guarded, HorovodJob, SafeHorovod, Timeouts, Worker

SMALL = Resources(cpu="250m", mem="1Gi")
LIMITS = Resources(cpu="2", mem="2Gi")
TIMEOUTS = Timeouts(total="15m")


def count_horovod_ranks() -> int:
    import horovod.torch as hvd
    import torch

    hvd.init()
    return int(hvd.allreduce(torch.ones(1), op=hvd.Sum))


@task(task_config=SafeHorovod(nnodes=2, timeouts=TIMEOUTS), requests=SMALL, limits=LIMITS)
def safe_horovod() -> int:
    return count_horovod_ranks()


@task(task_config=HorovodJob(worker=Worker(replicas=2), timeouts=TIMEOUTS), requests=SMALL, limits=LIMITS)
def horovod_job() -> int:
    return count_horovod_ranks()


@task(task_config=ElasticTorch(nnodes=2, timeouts=TIMEOUTS), requests=SMALL, limits=LIMITS)
def elastic_torch() -> int:
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    dist.all_reduce(count := torch.ones(1))
    return int(count)


@task(task_config=Guarded(timeouts=TIMEOUTS), requests=SMALL, limits=LIMITS)
def guarded(safe_horovod: int, horovod_job: int, elastic_torch: int) -> str:
    counts = {"SafeHorovod": safe_horovod, "HorovodJob": horovod_job, "ElasticTorch": elastic_torch}
    if set(counts.values()) != {2}:
        raise ValueError(f"Each job should have counted 2 ranks: {counts}")
    return "Every task type works."


@workflow
def smoke() -> str:
    first, second, third = safe_horovod(), horovod_job(), elastic_torch()
    # One after another, so that a laptop's sandbox has room.
    first >> second >> third
    return guarded(safe_horovod=first, horovod_job=second, elastic_torch=third)

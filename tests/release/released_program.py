"""The user's code behind the fixtures. They name these functions, so keep the names."""

import os
import signal

from flytekit import task

from flytekitplugins.multigpu import checkpoints


def dataset_is_mounted():
    pass


def times_world_size(x: int) -> int:
    return x * int(os.environ["WORLD_SIZE"])


async def doubled(x: int) -> int:
    return 2 * x


@task
def survives_a_crash(x: int) -> int:
    import horovod.torch as hvd
    import torch

    hvd.init()
    mark = checkpoints.scratch_dir() / "has run"
    is_first_run = not mark.exists()
    mark.write_text("step 1")
    if is_first_run and hvd.rank() == 0:
        checkpoints.save(mark, step=1)
    total = hvd.allreduce(torch.tensor([x]), op=hvd.Sum)
    if is_first_run and hvd.rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    hvd.barrier()
    return int(total)


@task
def fails(x: int) -> int:
    import torch

    torch.distributed.init_process_group("gloo")
    if torch.distributed.get_rank() == 1:
        raise ValueError(f"batch {x} is empty")
    torch.distributed.barrier()
    return x

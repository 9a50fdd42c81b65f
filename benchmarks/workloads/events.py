"""How a workload tells the benchmark what happened, and when, by its own clock."""

import json
import os
import time
from pathlib import Path

RANK = int(os.environ.get("HOROVOD_RANK") or os.environ["RANK"])


def note(event, **fields):
    line = json.dumps({"event": event, "time": time.monotonic(), "pid": os.getpid(), "rank": RANK, **fields})
    with Path(os.environ["BENCH_DIRECTORY"], "events").open("a") as events:
        events.write(line + "\n")


def clock_steps(model, number=lambda: None, gpu_seconds=0.1):
    """Notes each rank's first optimizer step, and every step of rank 0 from its forward pass on.

    Returns a decorator for the function that fetches a step's data, if that is to count as part of the step.
    """
    from torch.optim.optimizer import register_optimizer_step_post_hook

    began, fetched, is_first = 0.0, None, True

    def fetches(function):
        def fetch(*args, **kwargs):
            nonlocal fetched
            fetched = time.monotonic()
            return function(*args, **kwargs)

        return fetch

    def before_forward(*_):
        nonlocal began
        began = time.monotonic()

    def after_step(*_):
        nonlocal is_first
        if is_first:
            note("running")
            is_first = False
        time.sleep(gpu_seconds)  # A GPU would be doing the work, and the cores would be free meanwhile.
        if RANK == 0:
            note("step", began=fetched or began, number=number())

    model.register_forward_pre_hook(before_forward)
    register_optimizer_step_post_hook(after_step)
    return fetches

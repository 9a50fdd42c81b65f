"""The real agent, with a rank that needs neither torch nor flytekit, so that 128 pods fit on one machine.

The rank reports its progress as a real one does. It steps, until files in BENCH_DIRECTORY tell it otherwise.
"""

import os
import signal
import time
from pathlib import Path

from flytekitplugins.multigpu.hangs.core.reports import Wait
from flytekitplugins.multigpu.hangs.rank import stacks
from flytekitplugins.multigpu.hangs.rank.progress import Progress
from flytekitplugins.multigpu.hangs.rank.reporter import Reporter
from flytekitplugins.multigpu.protocol.messages import RankFinished
from flytekitplugins.multigpu.protocol.rank_messages import RankAssignment


def main(channel):
    assignment, shared = channel.receive(RankAssignment), Path(os.environ["BENCH_DIRECTORY"])
    stacks.install(assignment.directory)
    progress = Progress(assignment, channel)
    Reporter(progress, channel, Path(assignment.directory)).start()
    with progress.forming(Wait("join", "init_process_group")), (shared / f"round-{assignment.round}").open("a") as file:
        print(time.monotonic(), file=file)
    is_culprit = assignment.rank == assignment.world_size - 2
    while not (order := shared / f"order-{assignment.round}").exists():
        progress.events += 1
        time.sleep(0.25)
    if order.read_text() == "finish":
        channel.send(RankFinished(assignment.round, assignment.rank))
    elif is_culprit:
        (shared / f"fault-{assignment.round}").write_text(str(time.monotonic()))
        if order.read_text() == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(3600)
    else:
        with progress.waiting(Wait("collective", "all_reduce", number=2)):
            time.sleep(3600)


if __name__ == "__main__":
    from flytekitplugins.multigpu import cli
    from flytekitplugins.multigpu.protocol.workload import workload

    type(workload()).rank_entry = "light_pod"
    cli.main()

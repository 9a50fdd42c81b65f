"""The counts by which a save tells that a rank has gone past it must be equal at one point of the program."""

import json

import pytest
import torch

from flytekitplugins.multigpu.hangs.rank import collectives
from toolkit import Gang


@pytest.mark.slow
def test_ranks_count_alike_after_a_monitored_barrier_or_a_join(jobs, config):
    def count() -> str:
        gang = Gang()
        before = collectives.begun()
        if gang.on_horovod:
            for _ in range(gang.rank):
                gang.library.allreduce(torch.ones(1), name="uneven")
            gang.library.join()
        else:
            gang.library.monitored_barrier()
        return gang.gather_json([before, collectives.begun()])

    (before, after), *others = json.loads(jobs.start(count, config(nproc_per_node=3)).result())
    assert [each[1] for each in others] == [after] * 2 and sum(after.values()) > sum(before.values())

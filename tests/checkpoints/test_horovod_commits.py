"""`state.commit()` of elastic Horovod survives a restart in place."""

import json
import os
import signal
import threading

import pytest

from flytekitplugins.multigpu import SafeHorovod, checkpoints
from flytekitplugins.multigpu.checkpoints.rank import horovod_state
from flytekitplugins.multigpu.checkpoints.rank.horovod_files import Commit, CommitFiles
from toolkit import count_run, shared


def train() -> str:
    """Rank 0 dies in batch 7. In the next round it dies in batch 12, and its node is then unfit."""
    import horovod.torch as hvd
    import torch
    from horovod.common.elastic import ObjectState

    hvd.init()
    run, starts = count_run(), []

    @hvd.elastic.run
    def count(state):
        starts.append(state.number)
        state.number = 3
        state.commit()

    def weights(disturbed):
        torch.manual_seed(0)
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        optimizer = hvd.DistributedOptimizer(optimizer, [(f"{disturbed}.{n}", p) for n, p in model.named_parameters()])
        state = hvd.elastic.TorchState(model, optimizer, batch=0, seen=[])

        def loop(state):
            starts.append(state.batch)
            while state.batch < 15:
                if disturbed and hvd.rank() == 0 and (run, state.batch) in ((0, 7), (1, 12)):
                    shared(f"died-{run}-{os.environ['HOSTNAME']}").touch()
                    os.kill(os.getpid(), signal.SIGKILL)
                optimizer.zero_grad()
                model(torch.full((2,), (state.batch + hvd.rank()) / 10)).square().sum().backward()
                optimizer.step()
                state.seen.append(state.batch)
                state.batch += 1
                if state.batch % 5 == 0:
                    state.commit()

        (hvd.elastic.run(loop) if disturbed else loop)(state)
        return [model.weight.tolist(), state.seen]

    count(ObjectState(hvd.broadcast_object, hvd.rank, number=0))
    resumed = weights(True)
    assert checkpoints.latest() is None and not list(checkpoints.scratch_dir().iterdir())
    return json.dumps([starts[:], resumed, weights(False)])


@pytest.mark.slow
def test_commits_survive_the_loss_of_rank_0_and_then_of_its_pod(jobs):
    check = "import os, toolkit\ndef node(): return not toolkit.shared('died-1-' + os.environ['HOSTNAME']).exists()"
    options, checks = SafeHorovod(nnodes=2, spares=1), {"FLYTE_MULTIGPU_HEALTH_CHECKS": "site_checks:node"}
    job = jobs.start(train, options, files={"site_checks.py": check}, env=checks)
    starts, resumed, undisturbed = json.loads(job.result())
    assert starts == [3, 10] and resumed == undisturbed
    assert "goes on from the last state.commit()" in job.pod("worker-2").log()


def test_a_commit_that_waits_for_the_disk_gives_way_to_a_newer_one(tmp_path):
    writing, disk, written = threading.Event(), threading.Event(), []
    files = CommitFiles(tmp_path, lambda: written.append(files.newest(0).serial), written.append)
    files.write(Commit(0, 0, 0), lambda file: (writing.set(), disk.wait(60)), 0)
    assert writing.wait(60) and files.newest(0) is None
    files.write(Commit(0, 0, 1), lambda file: file.write(b"1"), 0)
    files.write(Commit(0, 0, 2), lambda file: file.write(b"2"), 0)
    disk.set()
    files.write(Commit(1, 0, 3), lambda file: 1 / 0, None)
    assert written[:2] == [0, 2] and isinstance(written[2], ZeroDivisionError)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"2"]


def test_a_state_of_the_users_own_is_restored_as_it_was_at_the_commit(tmp_path):
    class State:
        def __init__(self):
            self.epoch, self.losses = 0, []

        def save(self):
            self.kept_epoch, self.kept_losses = self.epoch, self.losses

        def restore(self):
            self.epoch, self.losses = self.kept_epoch, self.kept_losses

    old, new = State(), State()
    old.epoch, old.losses = 3, [0.5]
    old.save()
    saved = horovod_state.take(old, horovod_state.set_by_save(old))
    old.losses.append(0.25)
    with (tmp_path / "commit").open("wb") as file:
        horovod_state.dump(saved, file)
    horovod_state.restore(new, tmp_path / "commit")
    assert (new.epoch, new.losses) == (3, [0.5])

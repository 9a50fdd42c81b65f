import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from flytekitplugins.multigpu.checkpoints.core.attempts import Attempt
from flytekitplugins.multigpu.checkpoints.core.messages import SCRATCH_VARIABLE
from flytekitplugins.multigpu.checkpoints.rank import session


class Attempts:
    """Runs a program in this process, each time as Flyte's next attempt: on an empty disk, with the same store."""

    def __init__(self, directory, monkeypatch):
        from flytekitplugins.multigpu.checkpoints.rank.training import identity, own_files, pace

        self._directory, self._monkeypatch, self._count, self.prefix = directory, monkeypatch, 0, None
        self._caches = identity._begun.clear, own_files.places.cache_clear
        # A snapshot after every step, and each is stored.
        monkeypatch.setattr(pace, "SAVING_SHARE", 1e9)
        monkeypatch.setattr(pace, "UPLOAD_INTERVAL", 0.0)
        monkeypatch.setattr(pace, "_MOST_STEPS_BETWEEN_AGREEMENTS", 1)

    def first(self, program, *args, **kwargs):
        self.prefix = None
        return self.next(program, *args, **kwargs)

    def next(self, program, *args, resume_from="", **kwargs):
        shutil.rmtree(self._directory / f"pod-{self._count}", ignore_errors=True)
        self._count += 1
        (work := self._directory / f"pod-{self._count}" / "work").mkdir(parents=True)
        self._monkeypatch.chdir(work)
        self._monkeypatch.setenv(SCRATCH_VARIABLE, str(work.with_name("scratch")))
        previous, self.prefix = self.prefix, str(self._directory / "store" / str(self._count))
        attempt = Attempt(self.prefix, previous, resume_from=resume_from)
        self._monkeypatch.setitem(session._of_rank, os.getpid(), session.PlainTask(attempt))
        for clear in self._caches:
            clear()
        with ThreadPoolExecutor(1) as pool:  # Its stack is the same, whichever line of the test this is.
            return pool.submit(program, *args, **kwargs).result()

    def crashing(self, program, steps, **kwargs):
        """The result of a program that takes `crash_at`, after an attempt that crashed at each of `steps`."""
        self.prefix = None
        for step in steps:
            with pytest.raises(ZeroDivisionError):
                self.next(program, crash_at=step, **kwargs)
        return self.next(program, **kwargs)


@pytest.fixture
def attempts(tmp_path, monkeypatch):
    import torch

    threads, environment = torch.get_num_threads(), dict(os.environ)
    torch.set_num_threads(1)
    os.environ["HF_HUB_OFFLINE"] = "1"
    yield Attempts(tmp_path, monkeypatch)
    monkeypatch.undo()  # With the test's own patches, which may lie on top of these.
    torch.set_num_threads(threads)
    os.environ.clear()
    os.environ.update(environment)

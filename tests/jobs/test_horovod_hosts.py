"""horovodrun in pods that are set up in unusual ways."""

import asyncio
from types import SimpleNamespace

import pytest

from flytekitplugins.multigpu import SafeHorovod
from flytekitplugins.multigpu.launchers.horovod import HorovodLauncher
from flytekitplugins.multigpu.protocol.failure import Failed
from toolkit import Gang


def count_ranks() -> float:
    return Gang().sum()


def test_a_temporary_directory_whose_name_means_something_to_a_shell(jobs):
    (awkward := jobs.shared / "12:30 it's $HOME").mkdir()
    job = jobs.start(count_ranks, SafeHorovod(nnodes=2), env={"TMPDIR": str(awkward)})
    assert job.result() == 2


def test_pods_without_ipv4_are_told_that_horovod_needs_it():
    pod, request = SimpleNamespace(identity=SimpleNamespace(name="lead")), SimpleNamespace(address="fd00::7")
    with pytest.raises(Failed) as refusal:
        asyncio.run(HorovodLauncher().open(pod, request))
    assert refusal.value.failure.summary == "Horovod needs IPv4, and other pods reach pod lead at fd00::7."

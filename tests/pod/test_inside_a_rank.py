"""Whose fault an exception is, and inputs that a pod's ranks share."""

from pathlib import Path
from types import SimpleNamespace

import pytest
from torch.distributed import DistBackendError, DistNetworkError

from flytekitplugins.multigpu.rank import errors, inputs


@pytest.mark.parametrize(
    ("error", "role", "restartable"),
    [
        (RuntimeError("[gloo/transport/tcp/pair.cc:544] Connection closed by peer"), "bystander", True),
        (DistNetworkError("Failed to recv"), "bystander", True),
        (DistBackendError("NCCL error: ncclRemoteError"), "bystander", True),
        (DistBackendError("NCCL error: ncclUnhandledCudaError: uncorrectable ECC error"), "cause", True),
        (DistBackendError("NCCL error: ncclInvalidUsage: Duplicate GPU detected"), "cause", False),
        (RuntimeError("upload failed: [Errno 104] Connection reset by peer"), "cause", False),
    ],
)
def test_only_a_lost_peer_makes_a_bystander(error, role, restartable):
    failure = errors.describe(SimpleNamespace(rank=1, pod="pod"), error, None)
    assert (failure.role, failure.restartable) == (role, restartable)


def test_a_large_input_is_linked_can_be_fetched_twice_and_is_renewed_if_changed(tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "MAX_COPIED_BYTES", 1)
    downloads = []

    def fetch(name):
        shared = inputs.SharedInputs(tmp_path / "pod")
        shared.fetch("s3://b/k", tmp_path / name / "k", lambda to: downloads.append(Path(to).write_text("input")))
        return tmp_path / name / "k"

    first, again, other = fetch("rank 0"), fetch("rank 0"), fetch("rank 1")
    assert (first.samefile(other), len(downloads), list(first.parent.iterdir())) == (True, 1, [again])
    first.chmod(0o644)
    first.write_text("overwritten")
    assert (fetch("after a restart").read_text(), len(downloads)) == ("input", 2)

"""Whose fault an exception is."""

from types import SimpleNamespace

import pytest
from torch.distributed import DistBackendError, DistNetworkError

from flytekitplugins.multigpu.rank import errors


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

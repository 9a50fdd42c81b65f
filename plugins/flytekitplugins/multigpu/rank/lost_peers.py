"""Exceptions that only say that another rank has gone."""

from __future__ import annotations

import re

from . import device_errors, out_of_memory
from .raised import chain, class_names, read

_TRANSPORT_ERRORS = {"DistNetworkError", "DistStoreError", "DistBackendError"}
_TRANSPORT_WORDS = re.compile(
    r"Horovod has been shut down|gloo/transport|Gloo connectFullMesh|NCCL communicator was aborted"
    r"|ncclRemoteError|ncclSystemError|(nccl\w+ failed|NCCL async error|NCCL Error \d+): unhandled system"
)
_MISUSE_WORDS = re.compile(r"ncclInvalidUsage|ncclInvalidArgument|Duplicate GPU|[Mm]ismatch")


def is_from_a_collective(error: BaseException) -> bool:
    """A collective failed, for whatever reason. An OSError of the user's own, from a download say, does not count."""
    names, text = class_names(error), read(error).text
    is_generic = type(error) is RuntimeError or "HorovodInternalError" in names
    return bool(
        names & _TRANSPORT_ERRORS
        or (is_generic and _TRANSPORT_WORDS.search(text))
        or device_errors.PEER_HAS_GONE in text
    )


def is_bystanders(error: BaseException | None) -> bool:
    """Also where user code has wrapped it. Not if it comes from this rank's own GPU or pod."""
    links = [link for link in chain(error) if is_from_a_collective(link) and not _MISUSE_WORDS.search(read(link).text)]
    return any(not device_errors.is_own(link) and not out_of_memory.is_lack(link) for link in links)

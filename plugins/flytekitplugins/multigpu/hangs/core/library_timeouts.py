"""What the libraries say when a timeout of their own ends a wait for other ranks."""

from __future__ import annotations

import re

_TIMED_OUT = re.compile(
    r"Timed out waiting \d+ms for|Application timeout caused pair closure|^Operation timed out!"  # Gloo
    r"|failed to pass monitoredBarrier|timed out in monitoredBarrier|successfully reached monitoredBarrier"
    r"|caught collective operation timeout|timed out in blocking wait"  # NCCL
    r"|(wait|barrier) timeout after \d+ms|seconds waiting for clients|Timeout waiting for key"  # The c10d store
    r"|^(Socket Timeout|Wait timeout)$|Timed out initializing process group"
    r"|Wait timeout after \d+ seconds for key"  # Horovod's rendezvous
)
# A monitored barrier has the same words for a peer that has died.
_PEER_HAS_GONE = re.compile(r"Connection (closed|reset) by peer")


def is_timeout(text: str) -> bool:
    return bool(_TIMED_OUT.search(text) and not _PEER_HAS_GONE.search(text))

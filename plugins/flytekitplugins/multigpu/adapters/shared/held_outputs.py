"""Rank 0's result, as it waits in the blob store for the verdict."""

from __future__ import annotations

import contextlib
import re
import sys

from ...protocol.rank_messages import RankAssignment
from ...storage import blobs
from ...storage.errors import StoreError

# The default of Flyte's `storage.limits.maxDownloadMBs`.
_BACKEND_READS = 2 * 2**20
# The verdict of a lead that has just been replaced may still name one of the last.
_ROUNDS_KEPT = 3


def warn_if_large(size: int, file_class: str = "FlyteFile") -> None:
    if size > _BACKEND_READS:
        print(
            f"WARNING: The task's return value takes {size / 2**20:,.1f} MB, and Flyte's backend reads "
            f"{_BACKEND_READS >> 20} MB unless `storage.limits.maxDownloadMBs` is higher. If the task fails over "
            f"that, return a {file_class} instead.",
            file=sys.stderr,
            flush=True,
        )


def remove_old(assignment: RankAssignment) -> None:
    """Those of rounds in which rank 0 finished and another rank failed."""
    if assignment.round < _ROUNDS_KEPT:
        return
    folder = assignment.held_outputs_uri.rpartition("/")[0]
    with contextlib.suppress(StoreError):
        for name in blobs.names(folder):
            held = re.fullmatch(r"round-(\d+)\.held(-.*)?", name)
            if held and int(held[1]) <= assignment.round - _ROUNDS_KEPT:
                (blobs.remove_all if held[2] == "-files" else blobs.remove)(blobs.join(folder, name))

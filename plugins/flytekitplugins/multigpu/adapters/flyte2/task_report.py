"""`flyte.report` in a rank: rank 0's page is the task's, with no secret in it, also after a failure."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from typing import Any

import flyte.report
import flyte.storage

from ...protocol.rank_messages import RankAssignment
from ...redaction import current_redactor
from ...storage import blobs
from ..shared.transfers import Transfers
from .workload import Flyte2

# The error waits meanwhile.
_FLUSH_TIMEOUT = 3.0


def install(assignment: RankAssignment, transfers: Transfers) -> None:
    put_stream, page = flyte.storage.put_stream, blobs.join(assignment.output_prefix, Flyte2.deck_name)

    async def put_as_rank(data_iterable: Any, **options: Any) -> str:
        if options.get("to_path") != page or not isinstance(data_iterable, bytes):
            return await put_stream(data_iterable, **options)
        if assignment.rank != 0:
            return page
        step = functools.partial(put_stream, current_redactor().hide(data_iterable.decode()).encode(), **options)
        return await transfers.insist_async("store the task's report", page, step)

    vars(flyte.storage)["put_stream"] = put_as_rank


async def keep_after_failure() -> None:
    if flyte.report.current_report().has_content():
        with contextlib.suppress(Exception):
            await asyncio.wait_for(flyte.report.flush.aio(), _FLUSH_TIMEOUT)

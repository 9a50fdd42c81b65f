"""The steps on an attempt's records that take several requests. They run in the storage process."""

from __future__ import annotations

import contextlib
from typing import TypeVar

from ..coordinator.record import LeadRecord
from ..protocol import wire
from ..protocol.messages import Verdict
from ..protocol.workload import workload
from ..storage import blobs
from ..storage.errors import Changed, StoreError

T = TypeVar("T")

# The name holds the format's version.
DIRECTORY = "_multigpu-v1"
LEAD = "lead.json"
VERDICT = "verdict.json"


def uri(output_prefix: str, *names: str) -> str:
    return blobs.join(output_prefix, DIRECTORY, *names)


def parse(kind: type[T], data: bytes) -> T:
    try:
        return wire.decode_as(kind, data)
    except wire.BadMessage as error:
        raise StoreError(f"the attempt's {kind.__name__} is damaged: {error}") from error


def offer(output_prefix: str, text: str) -> str:
    """Stores a lead's record if it may replace the one that is there. Returns whichever stands."""
    address, data = uri(output_prefix, LEAD), text.encode()
    record = parse(LeadRecord, data)
    while found := blobs.read_with_version(address):
        if not record.may_replace(parse(LeadRecord, found[0])):
            return found[0].decode()
        with contextlib.suppress(Changed):
            blobs.replace(address, data, found[1])
            return text
    return blobs.create(address, data).decode(errors="replace")


def publish(output_prefix: str, verdict: Verdict, closing: str) -> None:
    """A provisional verdict may be withdrawn at any moment, so its file must not stay in a later one's place."""
    if not verdict.is_provisional:
        workload().publish(output_prefix, verdict, closing)
    elif _standing(output_prefix) == verdict:
        workload().publish(output_prefix, verdict, closing)
        _restore(output_prefix, closing, unless=verdict)


def withdraw(output_prefix: str, _: str) -> None:
    """Removes the file of a provisional verdict that no longer stands."""
    if _standing(output_prefix) is None and workload().withdraw(output_prefix):
        _restore(output_prefix, "", unless=None)


def _restore(output_prefix: str, closing: str, unless: Verdict | None) -> None:
    if (standing := _standing(output_prefix)) and standing != unless:
        workload().publish(output_prefix, standing, closing)


def _standing(output_prefix: str) -> Verdict | None:
    if final := blobs.read_unless_refused(uri(output_prefix, VERDICT)):
        return parse(Verdict, final)
    record = blobs.read(uri(output_prefix, LEAD))
    return parse(LeadRecord, record).verdict if record else None

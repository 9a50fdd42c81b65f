"""Puts a report, its deck and its counters where they belong. This runs in the storage process."""

from __future__ import annotations

import base64
import contextlib
import secrets
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Literal

from ...protocol import wire
from ...storage import blobs
from . import accounts, counters, deck, model

Occasion = Literal["running", "ended", "ended-again", "ended-without-lead"]


@dataclass(frozen=True)
class Publication(wire.Message):
    packed: str
    """The report, compressed to fit a message. Through a file, a full disk would cost it."""
    occasion: Occasion


def order_for(report: model.Report, occasion: Occasion) -> str:
    """The text that `publish` takes."""
    packed = base64.b64encode(zlib.compress(model.dump(report).encode(), 1)).decode()
    return wire.encode(Publication(packed, occasion)).decode()


def publish(output_prefix: str, text: str) -> None:
    order = wire.decode_as(Publication, text.encode())
    data = zlib.decompress(base64.b64decode(order.packed))
    if order.occasion == "running":
        blobs.write(blobs.join(output_prefix, model.RUNNING_FILE_NAME), data, "application/json")
        counters.warm_up()
        return
    report, uri = model.load(data), blobs.join(output_prefix, model.FILE_NAME)
    counts = order.occasion == "ended"
    if order.occasion == "ended-without-lead":
        if stored := blobs.read(uri):
            _write_deck(output_prefix, model.load(stored), unless_there=True)
            return
        report = _continued(output_prefix, report)
        data = model.dump(report).encode()
        # Several survivors may get here, and the attempt must count once.
        token = secrets.token_hex(8).encode()
        counts = counters.wanted() and blobs.create(f"{uri}.counted", token) == token
    with ThreadPoolExecutor() as pool:
        jobs = [
            pool.submit(blobs.write, uri, data, "application/json"),
            pool.submit(_write_deck, output_prefix, report),
        ]
        if counts:
            counters.send(report)
    for job in jobs:
        job.result()


def _write_deck(output_prefix: str, report: model.Report, *, unless_there: bool = False) -> None:
    uri = blobs.join(output_prefix, model.DECK_NAME)
    existing = blobs.read(uri) or b""
    if not (unless_there and deck.has_report(existing)):
        blobs.write(uri, deck.beside(existing, report), "text/html")


def _continued(output_prefix: str, own: model.Report) -> model.Report:
    """What the lead last stored, with the verdict that a survivor has reached."""
    with contextlib.suppress(model.BadReport):
        earlier = model.load(blobs.read(blobs.join(output_prefix, model.RUNNING_FILE_NAME)) or b"")
        now = round(max(earlier.seconds, own.started + own.seconds - earlier.started), 3)
        lost = own.verdict.pod if own.verdict and own.verdict.code == "NodeLost" else None
        pods = tuple(replace(p, fate="lost", left=now) if p.name == lost and not p.left else p for p in earlier.pods)
        return accounts.concluded(replace(earlier, seconds=now, complete=False, pods=pods), own.verdict)
    return own

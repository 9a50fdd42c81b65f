"""Puts a report, its deck and its counters where they belong. This runs in the storage process."""

from __future__ import annotations

import base64
import contextlib
import json
import secrets
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Literal

from ...protocol import wire
from ...protocol.workload import workload
from ...storage import blobs
from ...storage.errors import Changed, Refused, StoreError, Unsupported
from . import accounts, counters, deck, model, wording

Occasion = Literal["running", "running-again", "ended", "ended-again", "ended-without-lead"]


@dataclass(frozen=True)
class Publication(wire.Message):
    packed: str
    """The report, compressed to fit a message. Through a file, a full disk would cost it."""
    occasion: Occasion
    ended_term: int | None = None
    """Of a provisional verdict."""


def order_for(report: model.Report, occasion: Occasion, ended_term: int | None = None) -> str:
    """The text that `publish` takes."""
    return wire.encode(Publication(_packed(report), occasion, ended_term)).decode()


def fetch(output_prefix: str, _: str = "") -> str | None:
    """The last report that any lead has stored, for `unpacked`."""
    report = _newest(output_prefix)
    return _packed(report) if report else None


def unpacked(packed: str) -> model.Report:
    return model.load(zlib.decompress(base64.b64decode(packed)))


def publish(output_prefix: str, text: str) -> None:
    """Does nothing for a lead whose successor has stored a report."""
    order = wire.decode_as(Publication, text.encode())
    report, uri = unpacked(order.packed), blobs.join(output_prefix, model.FILE_NAME)
    if order.occasion in ("running", "running-again"):
        is_stored = _store_running(blobs.join(output_prefix, model.RUNNING_FILE_NAME), report)
        if is_stored and order.occasion == "running-again" and (ended := _load(uri)) and ended.term < report.term:
            _write_deck(output_prefix, report)
            blobs.remove(uri)
        counters.warm_up()
        return
    counts, newest = order.occasion == "ended", _newest(output_prefix)
    term = order.ended_term if order.occasion == "ended-without-lead" else report.term
    if newest and term is not None and newest.term > term:
        return
    if order.occasion == "ended-without-lead":
        if newest and wording.status(newest) == wording.status(report):
            _write_deck(output_prefix, newest, unless_there=True)
            return
        report = _continued(newest, report) if newest else report
        # Several survivors may get here, and the verdict must count once.
        token = secrets.token_hex(8).encode()
        counts = counters.wanted() and blobs.create(f"{uri}.counted-{report.term}", token) == token
    with ThreadPoolExecutor() as pool:
        jobs = [
            pool.submit(blobs.write, uri, model.dump(report).encode(), "application/json"),
            pool.submit(_write_deck, output_prefix, report),
        ]
        if counts and counters.wanted():
            _count(f"{uri}.totals", report, is_provisional=order.ended_term is not None)
    for job in jobs:
        job.result()


def _packed(report: model.Report) -> str:
    return base64.b64encode(zlib.compress(model.dump(report).encode(), 1)).decode()


def _load(uri: str) -> model.Report | None:
    with contextlib.suppress(model.BadReport, Refused):  # Without the right to list, S3 will not say that it is absent.
        return model.load(blobs.read(uri) or b"")
    return None


def _newest(output_prefix: str) -> model.Report | None:
    stored = (_load(blobs.join(output_prefix, name)) for name in (model.FILE_NAME, model.RUNNING_FILE_NAME))
    return max(filter(None, stored), key=lambda report: report.term, default=None)


def _store_running(uri: str, report: model.Report) -> bool:
    """False if a later lead has stored its own."""
    data = model.dump(report).encode()
    with contextlib.suppress(Refused, Unsupported, model.BadReport):
        while found := blobs.read_with_version(uri):
            if model.load(found[0]).term > report.term:
                return False
            with contextlib.suppress(Changed):
                blobs.replace(uri, data, found[1])
                return True
    blobs.write(uri, data, "application/json")
    return True


def _count(uri: str, report: model.Report, *, is_provisional: bool) -> None:
    sent: dict[str, int] = {}
    with contextlib.suppress(StoreError, ValueError):
        sent = json.loads(blobs.read(uri) or b"{}") if report.term else {}
    totals = counters.send(report, sent)
    if is_provisional:
        with contextlib.suppress(StoreError):
            blobs.write(uri, json.dumps(totals).encode())


def _write_deck(output_prefix: str, report: model.Report, *, unless_there: bool = False) -> None:
    uri = blobs.join(output_prefix, workload().deck_name)
    existing = blobs.read(uri) or b""
    if not (unless_there and deck.has_report(existing)):
        blobs.write(uri, deck.beside(existing, report), "text/html")


def _continued(earlier: model.Report, own: model.Report) -> model.Report:
    """What the lead last stored, with the verdict that a survivor has reached."""
    now = round(max(earlier.seconds, own.started + own.seconds - earlier.started), 3)
    lost = own.verdict.pod if own.verdict and own.verdict.code == "NodeLost" else None
    pods = tuple(replace(p, fate="lost", left=now) if p.name == lost and not p.left else p for p in earlier.pods)
    events = tuple(event for event in earlier.events if event.kind != "verdict")
    return accounts.concluded(replace(earlier, seconds=now, complete=False, pods=pods, events=events), own.verdict)

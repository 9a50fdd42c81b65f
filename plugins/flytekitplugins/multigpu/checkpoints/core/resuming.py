"""Going on from another execution's checkpoints: their address, and whose they are. It only ever reads them."""

from __future__ import annotations

import itertools
import re
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ...protocol.wire import Message
from ...protocol.workload import TaskUse
from ...settings.platform import RESUME_FROM
from ...storage import blobs
from ...storage.errors import StoreError, Unavailable
from .attempts import Attempt
from .format import FOLDERS, OWN, PLAIN, TRAININGS, Unusable, root_of

_LOOK_TIMEOUT = 20.0
_AROUND = " \t\r\ufeff\u200b\xa0\"'`<>\u2018\u2019\u201c\u201d"
_BETWEEN = re.compile(rf"(?:(?<={root_of('')})\s|,)(?=[\n{_AROUND}]*(?:\w+://|/))")


@dataclass(frozen=True)
class Inheritance(Message):
    prefixes: tuple[str, ...] = ()
    """Of the other executions' attempts, newest first."""
    passed_by: tuple[str, ...] = ()
    """A sentence for each address that is another task's."""
    problem: str = ""


def prefixes_in(text: str) -> list[str]:
    """The checkpoint prefixes in a list of addresses as people paste it, perhaps with the error around it."""
    values = re.split(rf"{RESUME_FROM}[{_AROUND}]*[=:]", text)[1:] or [text]
    addresses = [_address_in(part) for value in values for part in _BETWEEN.split(value)]
    return [address.removesuffix(root_of("")) for address in addresses if address]


def _address_in(text: str) -> str:
    """A terminal may have broken it into lines, and other text may follow it."""
    lines = [line.strip(_AROUND) for line in text.strip().split("\n")]
    joined = [each.rstrip(f"{_AROUND}/.,;") for each in itertools.accumulate(lines)]
    return next((each for each in joined if each.endswith(root_of(""))), joined[0])


def trainings_in(prefix: str) -> list[str]:
    """Their keys."""
    return blobs.names(blobs.join(root_of(prefix), TRAININGS))


def series_of(key: str) -> list[str]:
    """The folders of a training's snapshots: without the library's own files, and with them."""
    return [f"{TRAININGS}/{key}/{kind}" for kind in (PLAIN, OWN)]


def holds_checkpoint(prefix: str) -> bool:
    def any_in(folders: Iterable[str]) -> bool:
        return any(blobs.names(blobs.join(root_of(prefix), folder, "manifests")) for folder in folders)

    return any_in(FOLDERS) or any(any_in(series_of(key)) for key in trainings_in(prefix))


def lineage(prefix: str) -> list[str]:
    """The attempt at `prefix`, and all that it would have resumed from, newest first."""
    return [] if prefix.startswith(("http://", "https://")) else list(_lineage(Attempt.stored_at(prefix), set()))


def _lineage(attempt: Attempt, seen: set[str]) -> Iterator[str]:
    for prefix in (attempt.prefix, *attempt.earlier()):
        if prefix not in seen:
            seen.add(prefix)
            yield prefix
    for prefix in prefixes_in(attempt.resume_from):
        if prefix not in seen and not _why_not(attempt, source := Attempt.stored_at(prefix)):
            yield from _lineage(source, seen)


def inheritance(attempt: Attempt) -> Inheritance:
    """What `resume_from` gives this attempt. Raises Unusable for an address with nothing there, and StoreError."""
    found: list[str] = []
    passed_by = []
    given = prefixes_in(attempt.resume_from)
    if attempt.resume_from and not given:
        raise Unusable(f"{RESUME_FROM} is {attempt.resume_from!r}, which holds no address")
    for prefix in given:
        if any(map(holds_checkpoint, prefixes := lineage(prefix))):
            if reason := _why_not(attempt, Attempt.stored_at(prefix)):
                passed_by.append(f"Not resuming from {root_of(prefix)}, which {RESUME_FROM} names: {reason}.")
            else:
                found += prefixes
        # In a long job, the bucket's lifecycle rules may since have removed what it began from.
        elif not any(map(holds_checkpoint, (attempt.prefix, *attempt.earlier()))):
            where = root_of(prefix) if given[1:] else "that address"
            raise Unusable(f"{RESUME_FROM} is {attempt.resume_from!r}, and there is no checkpoint at {where}")
    return Inheritance(tuple(found), tuple(passed_by))


def accept(attempt: Attempt) -> Inheritance:
    """As a pod starts. Once announced, the attempt leads to what it inherits, also if it never saves."""
    try:
        found = inheritance(attempt)
    except Unusable as error:
        return Inheritance(problem=str(error))
    if found.prefixes:
        attempt.announce()
    return found


def how_to_go_on(attempt: Attempt) -> str:
    """The end of the attempt's error. Checkpoints may be in another store, whose outage must not hold the error up."""
    line = f"start a new execution with\n{RESUME_FROM}="
    answers = [
        f"The store does not say whether there is a checkpoint. To go on from one, {line}{root_of(attempt.prefix)}"
    ]

    def look() -> None:
        try:
            address = _address_to_resume_from(attempt)
            answers.append(f"To go on from the last checkpoint, {line}{address}" if address else "")
        except Unavailable:
            pass
        except (StoreError, Unusable):
            answers.append("")

    looking = threading.Thread(target=look, daemon=True)
    looking.start()
    looking.join(_LOOK_TIMEOUT)
    return answers[-1]


def _address_to_resume_from(attempt: Attempt) -> str | None:
    """None if neither the attempt nor any that it would resume from has a checkpoint. Raises StoreError."""
    holder = next(filter(holds_checkpoint, _lineage(attempt, set())), None)
    if holder and holder != attempt.prefix and attempt.got_sigterm():  # Its last save may yet arrive.
        attempt.announce()
        holder = attempt.prefix
    return holder and root_of(holder)


def _why_not(attempt: Attempt, source: Attempt) -> str | None:
    """Why the checkpoints of `source` are not for `attempt`. What either does not know is no reason."""
    ours, theirs = attempt.use, source.use
    if ours.task and theirs.task and not _is_same_name(ours.task, theirs.task):
        return f"the task {theirs.task} stored it, and this is {ours.task}"
    if attempt.item and source.item and attempt.item != source.item:
        return f"item {source.item} of the map task stored it, and this is item {attempt.item}"
    if _is_other_node(ours, theirs):
        return (
            f"this task stored it as node {theirs.node} of the workflow, and this is node {ours.node}. If that is the "
            f'same call in a workflow that has changed, use with_overrides(node_name="{theirs.node.split("/")[-1]}")'
        )
    return None


def _is_other_node(ours: TaskUse, theirs: TaskUse) -> bool:
    return (
        bool(ours.node and theirs.node) and ours.node != theirs.node and _is_same_name(ours.workflow, theirs.workflow)
    )


def _is_same_name(one: str, other: str) -> bool:
    """How many packages a name begins with depends on the folder from which it was registered."""
    return f".{one}".endswith(f".{other}") or f".{other}".endswith(f".{one}")

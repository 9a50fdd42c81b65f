"""Where this attempt's checkpoints go, and how to find those of the attempts before it."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace

from ...protocol import wire
from ...protocol.workload import TaskUse
from ...storage import blobs
from .format import VERSION, Unusable, root_of

POINTER = f"_multigpu-checkpoints-v{VERSION}"


def link_uri(prefix: str) -> str:
    """The object that holds the prefix of the attempt before."""
    return blobs.join(root_of(prefix), "previous")


def grace_uri(prefix: str, pod: int) -> str:
    """The object that holds `grace_note` while a pod that got SIGTERM may still save, and nothing afterwards."""
    return blobs.join(root_of(prefix), "grace", str(pod))


def grace_note(seconds: float) -> str:
    return f"{time.time() + seconds} {seconds}"


@dataclass(frozen=True)
class Attempt:
    prefix: str
    """Flyte's `--checkpoint-path`."""
    previous: str | None = None
    output_prefix: str | None = None
    item: str = ""
    """Of a map task. Its output prefix may end in the item's number, or be shared by all items."""
    use: TaskUse = field(default_factory=TaskUse)
    resume_from: str = ""
    """The addresses of other executions' checkpoints, as they were typed."""

    @classmethod
    def stored_at(cls, prefix: str) -> Attempt:
        """As it announced itself. The first releases stored only the link. Raises Unusable."""
        if (record := blobs.read(uri := _record_uri(prefix))) is None:
            return cls(prefix, _read_text(link_uri(prefix)) or None)
        try:
            return replace(wire.convert(cls, json.loads(record)), prefix=prefix)
        except ValueError as error:
            raise Unusable(f"{uri}, which says whose checkpoints those are, is damaged: {error}") from error

    def announce(self) -> None:
        blobs.create(_record_uri(self.prefix), json.dumps(asdict(self)).encode())
        if self.previous:
            blobs.create(link_uri(self.prefix), self.previous.encode())
        if self.output_prefix and self.output_prefix.rstrip("/").rpartition("/")[2].isdecimal():
            blobs.create(blobs.join(self.output_prefix, self._pointer()), self.prefix.encode())

    def got_sigterm(self) -> bool:
        return bool(blobs.names(blobs.join(root_of(self.prefix), "grace")))

    def wait_for_last_saves(self) -> None:
        """Flyte starts a retry without waiting for the old pods, whose last checkpoint may be on its way."""
        if not self.previous:
            return
        began, folder = time.monotonic(), blobs.join(root_of(self.previous), "grace")
        uris = [blobs.join(folder, pod) for pod in blobs.names(folder)]
        while uris := [uri for uri, note in zip(uris, blobs.read_many(uris), strict=True) if _lasts(note, began)]:
            time.sleep(0.2)

    def earlier(self) -> Iterator[str]:
        """Their prefixes, newest first. Flyte names only the last, which may have saved nothing."""
        seen = set()
        for start in self._starting_points():
            prefix: str | None = start
            while prefix and prefix not in seen:
                seen.add(prefix)
                yield prefix
                prefix = _read_text(link_uri(prefix))

    def _pointer(self) -> str:
        return f"{POINTER}-item-{self.item}" if self.item else POINTER

    def _starting_points(self) -> Iterator[str]:
        if not self.previous:
            return
        yield self.previous
        # An attempt whose pods never ran has left no link. Output prefixes, unlike these, differ only in a number.
        parent, _, number = (self.output_prefix or "").rstrip("/").rpartition("/")
        for earlier in reversed(range(int(number) if number.isdecimal() and len(number) <= 3 else 0)):
            if prefix := _read_text(blobs.join(parent, str(earlier), self._pointer())):
                yield prefix


def _record_uri(prefix: str) -> str:
    return blobs.join(root_of(prefix), "attempt.json")


def _lasts(note: bytes | None, waiting_since: float) -> bool:
    try:
        end, seconds = map(float, (note or b"").split())
    except ValueError:
        return False
    return time.time() < end and time.monotonic() < waiting_since + seconds  # Clocks may disagree.


def _read_text(uri: str) -> str:
    return (blobs.read(uri) or b"").decode(errors="replace")

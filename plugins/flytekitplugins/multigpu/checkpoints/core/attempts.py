"""Where this attempt's checkpoints go, and how to find those of the attempts before it."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass

from ...storage import blobs
from .format import VERSION, root_of

_POINTER = f"_multigpu-checkpoints-v{VERSION}"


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

    def announce(self) -> None:
        if self.previous:
            blobs.create(link_uri(self.prefix), self.previous.encode())
        if self.output_prefix and self.output_prefix.rstrip("/").rpartition("/")[2].isdecimal():
            blobs.create(blobs.join(self.output_prefix, self._pointer()), self.prefix.encode())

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
        return f"{_POINTER}-item-{self.item}" if self.item else _POINTER

    def _starting_points(self) -> Iterator[str]:
        if not self.previous:
            return
        yield self.previous
        # An attempt whose pods never ran has left no link. Output prefixes, unlike these, differ only in a number.
        parent, _, number = (self.output_prefix or "").rstrip("/").rpartition("/")
        for earlier in reversed(range(int(number) if number.isdecimal() and len(number) <= 3 else 0)):
            if prefix := _read_text(blobs.join(parent, str(earlier), self._pointer())):
                yield prefix


def _lasts(note: bytes | None, waiting_since: float) -> bool:
    try:
        end, seconds = map(float, (note or b"").split())
    except ValueError:
        return False
    return time.time() < end and time.monotonic() < waiting_since + seconds  # Clocks may disagree.


def _read_text(uri: str) -> str:
    return (blobs.read(uri) or b"").decode(errors="replace")

"""The process that does the agent's blob I/O, so that a stalled store cannot stall the agent."""

from __future__ import annotations

import json
import threading
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Literal

from .. import bundle
from ..checkpoints.core import resuming
from ..checkpoints.core.attempts import Attempt
from ..protocol import wire
from ..protocol.messages import Verdict
from ..report.core import publishing
from ..storage import blobs, errors
from ..storage.connections import load_libraries
from ..system import child
from ..system.logs import log_to_stderr
from . import record_operations

Operation = Literal[
    "read",
    "read_all",
    "write",
    "create",
    "probe",
    "fences",
    "offer",
    "publish",
    "withdraw",
    "report",
    "read_report",
    "install",
    "inherit",
]

_ERRORS = {kind.__name__: kind for kind in errors.StoreError.__subclasses__()}


@dataclass(frozen=True)
class StorageRequest(wire.Message):
    id: int
    operation: Operation
    uri: str
    text: str = ""
    attempt: Attempt | None = None


@dataclass(frozen=True)
class StorageBegan(wire.Message):
    id: int


@dataclass(frozen=True)
class StorageReply(wire.Message):
    id: int
    text: str | None = None
    error: str = ""
    """The class of the exception whose message `text` is."""
    recoverable: bool = True

    @classmethod
    def of_error(cls, id: int, error: Exception) -> StorageReply:
        if isinstance(error, bundle.BundleError) and not error.outage:
            return cls(id, str(error), bundle.BundleError.__name__, error.recoverable)
        if isinstance(error, bundle.BundleError):
            return cls(id, str(error), errors.Unavailable.__name__)
        if isinstance(error, errors.StoreError):
            return cls(id, str(error), type(error).__name__)
        return cls(id, f"{type(error).__name__}: {error}", errors.StoreError.__name__)

    def result(self) -> str | None:
        if self.error == bundle.BundleError.__name__:
            raise bundle.BundleError(self.text or "", self.recoverable)
        if self.error:
            raise _ERRORS.get(self.error, errors.StoreError)(self.text)
        return self.text


def _read(uri: str, _: str) -> str | None:
    data = blobs.read(uri)
    return None if data is None else data.decode(errors="replace")


def _read_all(prefix: str, _: str) -> str:
    names = blobs.names(prefix)
    contents = blobs.read_many([blobs.join(prefix, name) for name in names])
    return json.dumps({n: (data or b"").decode(errors="replace") for n, data in zip(names, contents, strict=True)})


_OPERATIONS: dict[Operation, Callable[[str, str], str | None]] = {
    "read": _read,
    "read_all": _read_all,
    "write": lambda uri, text: blobs.write(uri, text.encode()),
    "create": lambda uri, text: blobs.create(uri, text.encode()).decode(errors="replace"),
    "probe": lambda prefix, _: blobs.probe(prefix),
    "fences": lambda prefix, _: json.dumps(blobs.writes_conditionally(prefix)),
    "offer": record_operations.offer,
    "withdraw": record_operations.withdraw,
    "report": publishing.publish,
    "read_report": publishing.fetch,
    "install": lambda uri, dest_dir: json.dumps(asdict(bundle.install(uri, dest_dir or None))),
}


def _carry_out(request: StorageRequest) -> str | None:
    if request.operation == "publish":
        verdict = wire.decode_as(Verdict, request.text.encode())
        closing = resuming.how_to_go_on(request.attempt) if verdict.failure and request.attempt else ""
        record_operations.publish(request.uri, verdict, closing)
        return None
    if request.operation == "inherit" and request.attempt:
        return wire.encode(resuming.accept(request.attempt)).decode()
    return _OPERATIONS[request.operation](request.uri, request.text)


def main(channel: child.Channel) -> None:
    log_to_stderr()
    for request in channel:
        if isinstance(request, StorageRequest):
            load_libraries(request.uri)
            channel.send(StorageBegan(request.id))
            threading.Thread(target=_serve, args=(channel, request), daemon=True).start()


def _serve(channel: child.Channel, request: StorageRequest) -> None:
    try:
        channel.send(StorageReply(request.id, _carry_out(request)))
    except Exception as error:
        channel.send(StorageReply.of_error(request.id, error))

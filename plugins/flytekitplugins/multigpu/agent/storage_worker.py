"""The process that does the agent's blob I/O, so that a stalled store cannot stall the agent."""

from __future__ import annotations

import contextlib
import json
import logging
import threading
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Literal

from .. import bundle
from ..protocol import wire
from ..protocol.messages import Verdict
from ..report.core import publishing
from ..storage import blobs, errors
from ..system import child

Operation = Literal["read", "read_all", "write", "create", "probe", "publish", "report", "install"]

_ERRORS = {kind.__name__: kind for kind in errors.StoreError.__subclasses__()}


@dataclass(frozen=True)
class StorageRequest(wire.Message):
    id: int
    operation: Operation
    uri: str
    text: str = ""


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


def _publish(output_prefix: str, text: str) -> None:
    """The same verdict always gives the same file, so any pod may do this, any number of times."""
    verdict = wire.decode_as(Verdict, text.encode())
    name = "error.pb" if verdict.failure else verdict.outputs and verdict.outputs.file_name
    with contextlib.suppress(errors.Refused):  # Without the right to list, S3 refuses to say that an object is absent.
        # All survivors of a lost lead come here, and GCS takes one write a second to an object.
        if not name or blobs.read(blobs.join(output_prefix, name)) is not None:
            return
    if failure := verdict.failure:
        from flyteidl.core.errors_pb2 import ContainerError, ErrorDocument
        from flyteidl.core.execution_pb2 import ExecutionError

        error = ContainerError(
            code=failure.code,
            message=failure.text(),
            kind=ContainerError.RECOVERABLE if failure.recoverable else ContainerError.NON_RECOVERABLE,
            origin=ExecutionError.SYSTEM if failure.origin == "system" else ExecutionError.USER,
            worker=failure.pod,
        )
        error.timestamp.GetCurrentTime()
        blobs.write(blobs.join(output_prefix, "error.pb"), ErrorDocument(error=error).SerializeToString())
    elif verdict.outputs:
        if (data := blobs.read(verdict.outputs.uri)) is None:
            raise errors.Missing(f"the task's outputs are gone from {verdict.outputs.uri}")
        blobs.write(blobs.join(output_prefix, verdict.outputs.file_name), data)


_OPERATIONS: dict[Operation, Callable[[str, str], str | None]] = {
    "read": _read,
    "read_all": _read_all,
    "write": lambda uri, text: blobs.write(uri, text.encode()),
    "create": lambda uri, text: blobs.create(uri, text.encode()).decode(errors="replace"),
    "probe": lambda prefix, _: blobs.probe(prefix),
    "publish": _publish,
    "report": publishing.publish,
    "install": lambda uri, dest_dir: json.dumps(asdict(bundle.install(uri, dest_dir or None))),
}


def main(channel: child.Channel) -> None:
    log = logging.getLogger("flytekitplugins.multigpu")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    for request in channel:
        if isinstance(request, StorageRequest):
            if blobs.local_path(request.uri) is None:
                import flytekit  # noqa: F401  Its import is not safe from several threads at once.
            channel.send(StorageBegan(request.id))
            threading.Thread(target=_serve, args=(channel, request), daemon=True).start()


def _serve(channel: child.Channel, request: StorageRequest) -> None:
    try:
        channel.send(StorageReply(request.id, _OPERATIONS[request.operation](request.uri, request.text)))
    except Exception as error:
        channel.send(StorageReply.of_error(request.id, error))

"""The process that does the agent's blob I/O, so that a stalled store cannot stall the agent."""

from __future__ import annotations

import json
import logging
import threading
from collections.abc import Callable
from dataclasses import asdict, dataclass

from .. import bundle, child, wire
from ..gang.messages import Verdict
from ..report import publishing
from ..storage import blobs


@dataclass(frozen=True)
class StorageRequest(wire.Message):
    id: int
    operation: str
    uri: str
    text: str = ""


@dataclass(frozen=True)
class StorageReply(wire.Message):
    id: int
    text: str | None = None
    error: str | None = None
    recoverable: bool = True


def _read(uri: str, _: str) -> str | None:
    data = blobs.read(uri)
    return None if data is None else data.decode(errors="replace")


def _read_all(prefix: str, _: str) -> str:
    return json.dumps({name: _read(blobs.join(prefix, name), "") or "" for name in blobs.names(prefix)})


def _publish(output_prefix: str, text: str) -> None:
    """The same verdict always gives the same file, so any pod may do this, any number of times."""
    verdict = wire.decode_as(Verdict, text.encode())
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
            raise FileNotFoundError(verdict.outputs.uri)
        blobs.write(blobs.join(output_prefix, verdict.outputs.file_name), data)


_OPERATIONS: dict[str, Callable[[str, str], str | None]] = {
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
            threading.Thread(target=_serve, args=(channel, request), daemon=True).start()


def _serve(channel: child.Channel, request: StorageRequest) -> None:
    try:
        channel.send(StorageReply(request.id, _OPERATIONS[request.operation](request.uri, request.text)))
    except bundle.BundleError as error:
        channel.send(StorageReply(request.id, error=str(error), recoverable=error.recoverable))
    except Exception as error:
        channel.send(StorageReply(request.id, error=f"{type(error).__name__}: {error}"))

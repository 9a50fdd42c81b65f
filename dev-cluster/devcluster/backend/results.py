"""Reads what a job that succeeded has left under its output prefix."""

import re

from flyteidl.core.dynamic_job_pb2 import DynamicJobSpec
from flyteidl.core.errors_pb2 import ContainerError, ErrorDocument
from flyteidl.core.execution_pb2 import ExecutionError
from flyteidl.core.literals_pb2 import LiteralMap
from flyteidl.core.tasks_pb2 import TaskTemplate

from devcluster.backend.platform import Platform
from devcluster.errors import Failure


def read_result(platform: Platform, template: TaskTemplate, prefix: str) -> LiteralMap | DynamicJobSpec:
    """Futures outrank an error, and an error outranks outputs. Raises the error."""
    if (futures := _read(platform, f"{prefix}/futures.pb")) is not None:
        return DynamicJobSpec.FromString(futures)
    if error := _read_error(platform, template, prefix):
        raise error
    if not template.interface.outputs.variables:
        return LiteralMap()
    if (outputs := _read(platform, f"{prefix}/outputs.pb")) is None:
        raise Failure("OutputsNotFound", "The task ended without writing its outputs.", recoverable=True)
    return LiteralMap.FromString(outputs)


def _read(platform: Platform, uri: str) -> bytes | None:
    data = platform.store.read_if_there(uri)
    if data and len(data) > platform.max_output_bytes:
        message = f"{uri} has {len(data)} bytes, more than the limit of {platform.max_output_bytes}."
        raise Failure("OutputSizeExceeded", message, origin="system")
    return data


def _read_error(platform: Platform, template: TaskTemplate, prefix: str) -> Failure | None:
    uris = [f"{prefix}/error.pb"]
    if platform.error_aggregation and template.type == "pytorch" and "pytorch" in platform.plugins:
        uris = [uri for uri in platform.store.list(prefix) if re.fullmatch(r"/error.*\.pb", uri[len(prefix) :])]
    files = [data for uri in uris if (data := platform.store.read_if_there(uri)) is not None]
    # Flyte overlooks an error file that is too large.
    errors = [ErrorDocument.FromString(data).error for data in files if len(data) <= platform.max_output_bytes]
    if not errors:
        return None
    first = min(errors, key=lambda error: error.timestamp.ToNanoseconds())
    return Failure(
        first.code,
        first.message,
        recoverable=first.kind == ContainerError.RECOVERABLE,
        origin="system" if first.origin == ExecutionError.SYSTEM else "user",
        worker=first.worker,
    )

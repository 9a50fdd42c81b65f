"""Serves plain methods over gRPC."""

import traceback
from collections.abc import Callable
from typing import Any

import grpc

from devcluster.errors import Refused


class NotFound(Exception):
    pass


class AlreadyExists(Exception):
    pass


STATUS = {
    NotFound: grpc.StatusCode.NOT_FOUND,
    AlreadyExists: grpc.StatusCode.ALREADY_EXISTS,
    Refused: grpc.StatusCode.INVALID_ARGUMENT,
}


class Servicer:
    """Answers each call with the method of that name, which takes the request alone."""

    def __init__(self, *services: object) -> None:
        self._services = services

    def __getattr__(self, name: str) -> Callable[[Any, Any], Any]:
        method = next((getattr(service, name) for service in self._services if hasattr(service, name)), None)

        def handle(request: Any, context: Any) -> Any:
            if method is None:
                return context.abort(grpc.StatusCode.UNIMPLEMENTED, f"The dev-cluster does not implement {name}.")
            try:
                return method(request)
            except Exception as error:
                # Left to gRPC this would be UNKNOWN, which flytekit takes as a request to log in.
                if type(error) not in STATUS:
                    traceback.print_exc()
                return context.abort(STATUS.get(type(error), grpc.StatusCode.INTERNAL), str(error))

        return handle

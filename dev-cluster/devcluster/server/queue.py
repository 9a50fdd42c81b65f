"""Suspends and resumes an execution's job. Flyte has no such calls: on a real cluster, a queue patches the job."""

import grpc

from devcluster.server.executions import Executions
from devcluster.server.rpc import Servicer

SERVICE = "devcluster.Queue"


class Queue:
    """A request is an execution's name, and an answer is empty."""

    def __init__(self, executions: Executions) -> None:
        self._executions = executions

    def Suspend(self, name: bytes) -> bytes:
        self._executions.find(name.decode()).run.suspend()
        return b""

    def Resume(self, name: bytes) -> bytes:
        self._executions.find(name.decode()).run.resume()
        return b""

    def handler(self) -> grpc.GenericRpcHandler:
        methods = {m: grpc.unary_unary_rpc_method_handler(getattr(Servicer(self), m)) for m in ("Suspend", "Resume")}
        return grpc.method_handlers_generic_handler(SERVICE, methods)

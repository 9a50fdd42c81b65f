"""Puts a cluster behind Flyte's gRPC API, on loopback."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc
import yaml
from flyteidl.service import admin_pb2_grpc, auth_pb2_grpc, dataproxy_pb2_grpc

from devcluster.cluster import Cluster
from devcluster.errors import Refused
from devcluster.server.dataproxy import DataProxy
from devcluster.server.executions import Executions
from devcluster.server.queue import Queue
from devcluster.server.registry import Registry
from devcluster.server.rpc import Servicer

# Without the first, two clusters could share one port.
OPTIONS = [("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", 64 << 20)]


@contextlib.contextmanager
def serve(cluster: Cluster, port: int = 0) -> Iterator[str]:
    """Yield the endpoint, as host:port."""
    registry = Registry()
    executions = Executions(cluster, registry)
    with contextlib.closing(DataProxy(cluster.store, executions)) as data_proxy:
        server = grpc.server(ThreadPoolExecutor(8), options=OPTIONS)
        servicer = Servicer(registry, executions, data_proxy)
        admin_pb2_grpc.add_AdminServiceServicer_to_server(servicer, server)
        auth_pb2_grpc.add_AuthMetadataServiceServicer_to_server(servicer, server)
        dataproxy_pb2_grpc.add_DataProxyServiceServicer_to_server(servicer, server)
        server.add_generic_rpc_handlers([Queue(executions).handler()])
        try:
            port = server.add_insecure_port(f"127.0.0.1:{port}")
        except RuntimeError:
            raise Refused(f"Cannot listen on port {port}. Choose another, or leave it out to get a free one.") from None
        server.start()
        try:
            yield f"127.0.0.1:{port}"
        finally:
            server.stop(grace=None).wait()


def flyte_config(cluster: Cluster, endpoint: str) -> str:
    config: dict[str, object] = {"admin": {"endpoint": f"dns:///{endpoint}", "insecure": True}}
    if s3 := cluster.s3:
        connection = {"endpoint": s3.url, "access-key": s3.access_key_id, "secret-key": s3.secret_access_key}
        config["storage"] = {"connection": connection}
    return str(yaml.safe_dump(config))

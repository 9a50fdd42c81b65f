"""The cluster, for use inside a Python process."""

import contextlib
import dataclasses
import os
import shutil
import socket
import urllib.parse
import uuid
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from flyteidl.core.literals_pb2 import LiteralMap
from flyteidl.core.tasks_pb2 import TaskTemplate
from flyteidl.core.workflow_pb2 import WorkflowTemplate

from devcluster.backend.platform import Platform
from devcluster.backend.records import Execution, Plans
from devcluster.backend.rendering import SECRET_FILES
from devcluster.backend.task import KUBEFLOW_JOBS
from devcluster.backend.workflow import Graph, by_key, single_task_workflow
from devcluster.errors import Refused
from devcluster.node.network import Network
from devcluster.node.relay import Relay
from devcluster.run import Run
from devcluster.storage import BlobStore, S3Endpoint, S3Server, digest_folder, md5_of
from devcluster.waiting import wait_until

PROJECT, DOMAIN = "flytesnacks", "development"


class Cluster:
    """Runs from construction until `close` or the end of a `with` block. The README describes the settings."""

    def __init__(
        self,
        root: Path,
        storage: str | S3Endpoint = "local",
        isolate: bool | None = None,
        env: Mapping[str, str] | None = None,
        secrets: Mapping[tuple[str, str], str] | None = None,
        error_aggregation: bool = False,
        plugins: Collection[str] = ("pytorch", "mpi"),
        system_retries: int = 3,
        offload_mb: int | None = 1,
        max_output_mb: int = 2,
    ) -> None:
        if isinstance(storage, str) and storage not in ("local", "s3"):
            raise ValueError(f"Unknown storage {storage!r}. Use 'local', 's3' or an S3Endpoint.")
        if unknown := set(plugins) - set(KUBEFLOW_JOBS):
            raise ValueError(f"Unknown plugins {sorted(unknown)}. Choose from {sorted(KUBEFLOW_JOBS)}.")
        self.root = Path(root).resolve()
        self.root.mkdir(parents=True, exist_ok=True)
        self._runs: list[Run] = []
        with contextlib.ExitStack() as resources:
            network = _open_network(isolate)
            if network:
                resources.callback(network.close)
            if storage == "s3":
                storage = resources.enter_context(contextlib.closing(S3Server(self.root))).endpoint
            self.s3 = storage if isinstance(storage, S3Endpoint) else None
            self.store = BlobStore(self.s3 or self.root / "blobs")
            defaults = _s3_environment(self.s3, network, resources) if self.s3 else {}
            if offload_mb:
                defaults |= {"_F_L_MIN_SIZE_MB": str(offload_mb), "_F_L_MAX_SIZE_MB": "1000"}
            resources.callback(shutil.rmtree, self.root / SECRET_FILES, ignore_errors=True)
            self._resources = resources.pop_all()
        self.isolated = network is not None
        self.platform = Platform(
            root=self.root,
            store=self.store,
            network=network,
            env={**defaults, **(env or {})},
            secrets=secrets or {},
            plugins=plugins,
            error_aggregation=error_aggregation,
            system_retries=system_retries,
            max_output_bytes=max_output_mb << 20,
        )

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Kill every pod, without a grace period."""
        for run in self._runs:
            run.abort("The cluster was stopped.")
        with self._resources:
            wait_until(lambda: all(run.outcome for run in self._runs), 120, lambda: "a run has not stopped.")
            for pod in self.platform.pods:
                pod.delete(at_once=True)
            for pod in self.platform.pods:
                pod.close()

    def start(
        self,
        template: TaskTemplate,
        inputs: LiteralMap | None = None,
        env: Mapping[str, str] | None = None,
        plans: Plans | None = None,
        node_timeout: float | None = None,
    ) -> Run:
        """Start a single-task execution and return at once."""
        inputs = inputs or LiteralMap()
        workflow = single_task_workflow(template, inputs.literals, node_timeout)
        return self.start_workflow(workflow, [template], inputs, env, plans)

    def start_workflow(
        self,
        workflow: WorkflowTemplate,
        tasks: Collection[TaskTemplate],
        inputs: LiteralMap | None = None,
        env: Mapping[str, str] | None = None,
        plans: Plans | None = None,
        sub_workflows: Collection[WorkflowTemplate] = (),
    ) -> Run:
        project, domain = workflow.id.project or PROJECT, workflow.id.domain or DOMAIN
        execution = Execution(self.platform, project, domain, new_name(), workflow.id.name, env or {}, plans or {})
        return self.launch(Graph(execution, by_key(tasks), by_key(sub_workflows)), workflow, inputs or LiteralMap())

    def start_on_flyte2(
        self, template: Any, inputs: Any = None, env: Mapping[str, str] | None = None, plans: Plans | None = None
    ) -> Run:
        """As `start`, with flyteidl2's TaskTemplate and Inputs. The outcome has its Outputs."""
        from flyteidl2.task.common_pb2 import Inputs

        from devcluster.flyte2.action import Action

        # No control plane answers there, but without an address the SDK would take its default, another host's.
        unanswered = self._resources.enter_context(socket.socket())
        unanswered.bind(("127.0.0.1", 0))
        execution = Execution(self.platform, PROJECT, DOMAIN, new_name(), "", env or {}, plans or {})
        action = Action(execution, template, inputs or Inputs(), "{}:{}".format(*unanswered.getsockname()))
        self._runs.append(run := Run(execution, action.run))
        return run

    def launch(self, graph: Graph, workflow: WorkflowTemplate, inputs: LiteralMap) -> Run:
        run = Run(graph.execution, lambda scope: graph.run(workflow, inputs, "", scope))
        self._runs.append(run)
        return run

    def processes(self) -> list[int]:
        return [pid for pod in self.platform.pods for pid in pod.processes()]

    def upload(self, path: Path | str) -> str:
        data = Path(path).read_bytes()
        uri = self.store.upload_uri(PROJECT, DOMAIN, digest_folder(md5_of(data)), Path(path).name)
        self.store.write(uri, data)
        return uri

    def read(self, uri: str) -> bytes:
        return self.store.read(uri)

    def write(self, uri: str, data: bytes) -> None:
        self.store.write(uri, data)

    def list(self, prefix: str) -> list[str]:
        return self.store.list(prefix)


def new_name() -> str:
    return "a" + uuid.uuid4().hex[:19]


def can_isolate() -> bool:
    """Whether pods get namespaces of their own. Root in an unprivileged container cannot make any."""
    if network := _open_network(None):
        network.close()
    return network is not None


def _open_network(isolate: bool | None) -> Network | None:
    if isolate is not None:
        return Network() if isolate else None
    try:
        return Network() if os.geteuid() == 0 else None
    except Refused:  # root in an unprivileged container
        return None


def _s3_environment(s3: S3Endpoint, network: Network | None, resources: contextlib.ExitStack) -> dict[str, str]:
    if network is None:
        return s3.environment()
    url = urllib.parse.urlsplit(s3.url)
    if url.scheme != "http" or not url.hostname:
        raise Refused(f"Isolated pods cannot reach {s3.url}. Give an http:// endpoint, or turn isolation off.")
    relay = resources.enter_context(contextlib.closing(Relay(network.listen(), (url.hostname, url.port or 80))))
    return dataclasses.replace(s3, url=f"http://{relay.address}").environment()

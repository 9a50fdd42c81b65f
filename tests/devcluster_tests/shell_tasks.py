"""Task templates whose container is a shell script. The script gets the output prefix as $1."""

from flyteidl.core.errors_pb2 import ErrorDocument
from flyteidl.core.tasks_pb2 import TaskTemplate

from devcluster.waiting import wait_until

# PID 1 ignores SIGTERM unless it has a handler.
IDLE = "trap 'exit 143' TERM; echo ready; sleep 600 & wait"
ON_FAILURE = "RESTART_POLICY_ON_FAILURE"


def shell(script, *args, retries=0, output=False, **pod):
    """`pod` holds fields of a pod spec, and `container` among them those of its container."""
    argv = ["sh", "-c", script, "sh", "{{.outputPrefix}}", *args]
    template = TaskTemplate(id={"name": "script"}, type="python-task", metadata={"retries": {"retries": retries}})
    if output:
        template.interface.outputs.variables["o0"].type.simple = "INTEGER"
    if pod:
        container = {"name": "primary", "args": argv, **pod.pop("container", {})}
        template.k8s_pod.pod_spec.update({"containers": [container], **pod})
    else:
        template.container.args.extend(argv)
    return template


def pytorch(template, workers=2, restart="RESTART_POLICY_NEVER", **policy):
    template.type, template.task_type_version = "pytorch", 1
    template.custom.update(
        {
            "workerReplicas": {"common": {"replicas": workers, "restartPolicy": restart}},
            "elasticConfig": {"minReplicas": 1, "maxReplicas": workers, "nprocPerNode": 4},
            "runPolicy": {"cleanPodPolicy": "CLEANPOD_POLICY_RUNNING", **policy},
        }
    )
    return template


def mpi(template, command=(), worker=None, launcher=None):
    template.type, template.task_type_version = "mpi", 1
    template.container.command.extend(command)
    template.custom.update(
        {"workerReplicas": {"replicas": 2, **(worker or {})}, "launcherReplicas": launcher or {}, "slots": 4}
    )
    return template


def error_file(directory, code, kind="NON_RECOVERABLE", origin="USER", at=0):
    path = directory / f"{code}.pb"
    error = {"code": code, "message": "boom", "kind": kind, "origin": origin, "timestamp": {"seconds": at}}
    path.write_bytes(ErrorDocument(error=error).SerializeToString())
    return str(path)


def ready(run, *names):
    pods = [run.pod(name) for name in names]
    for pod in pods:
        pod.wait_for_log("^ready")
    return pods


def eventually(probe):
    return wait_until(probe, 60, lambda: "the condition is still false.")

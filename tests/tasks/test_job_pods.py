"""What registration adds to the pods of a Kubeflow job, and what an MPIJob's pod makes of it."""

from pathlib import Path

import pytest
import yaml
from flyteidl.plugins.kubeflow import mpi_pb2, pytorch_pb2
from flytekit import PodTemplate, task
from google.protobuf.json_format import MessageToDict, ParseDict
from kubernetes.client import V1Container, V1EnvVar, V1PodSpec

from flytekitplugins.multigpu import ElasticTorch, HorovodJob, RunPolicy, SafeHorovod, Worker
from flytekitplugins.multigpu.adapters.kubeflow.mpi_job import MpiJob
from flytekitplugins.multigpu.explain.pods import pods_of
from flytekitplugins.multigpu.protocol.failure import Failed
from registration import serialize

ISTIO = "sidecar.istio.io/inject"
MPI = HorovodJob(worker=Worker(replicas=2))


def train() -> None:
    pass


def registered(config, **options):
    return serialize(task(train, task_config=config, **options))


def variables(template):
    return MessageToDict(template.k8s_pod.pod_spec)["containers"][0]["env"]


@pytest.mark.parametrize("config", [ElasticTorch(nnodes=2), SafeHorovod(spares=1), MPI])
def test_istio_is_kept_out_unless_the_author_decides(config):
    def labels(**fields):
        return dict(registered(config, pod_template=PodTemplate(**fields) if fields else None).k8s_pod.metadata.labels)

    assert labels() == {ISTIO: "false"}
    assert labels(labels={"team": "vision"}) == {ISTIO: "false", "team": "vision"}
    assert labels(labels={ISTIO: "true"}) == {ISTIO: "true"}
    assert labels(annotations={ISTIO: "true"}) == {}


def test_one_pod_stays_a_container():
    assert registered(ElasticTorch()).WhichOneof("target") == "container"


def test_an_mpi_jobs_pod_knows_its_name_on_the_hosts_network():
    own = V1Container(name="main", env=[V1EnvVar(name="OWN", value="kept")])
    given = PodTemplate(pod_spec=V1PodSpec(containers=[own], host_network=True), primary_container_name="main")
    template = registered(MPI, pod_template=given)
    assert (template.config["primary_container_name"], len(own.env), given.labels) == ("main", 1, None)
    assert {"name": "OWN", "value": "kept"} in variables(template)
    by_field = {each["valueFrom"]["fieldRef"]["fieldPath"]: each["name"] for each in variables(template)[-2:]}

    def index(name):
        return MpiJob().identify({by_field["metadata.name"]: name, "HOSTNAME": "pool-worker-7"}).index

    assert [index(name) for name in ("job-worker-1", "job-launcher", "a-worker-2-launcher")] == [1, -1, -1]
    with pytest.raises(Failed):
        index("job")


def test_no_variable_is_also_in_the_clusters_template():
    """Kubernetes refuses a Kubeflow job that has one twice."""
    path = Path(__file__).parents[2] / "dev-cluster/real/manifests/pod-template.yaml"
    for pods in pods_of(registered(MPI), yaml.safe_load(path.read_text())["template"]["spec"]):
        names = [each["name"] for each in pods.container["env"]]
        assert "POD_NAME" in names and len(names) == len(set(names))


@pytest.mark.parametrize("given", [None, 7])
def test_only_the_authors_backoff_limit_can_be_reached(given):
    policy = RunPolicy(backoff_limit=given)
    kinds = [
        (ElasticTorch(nnodes=2, max_restarts=0, run_policy=policy), pytorch_pb2.DistributedPyTorchTrainingTask()),
        (HorovodJob(worker=Worker(replicas=2), run_policy=policy), mpi_pb2.DistributedMPITrainingTask()),
    ]
    for config, message in kinds:
        assert ParseDict(MessageToDict(registered(config).custom), message).run_policy.backoff_limit == (
            given or 2**31 - 1
        )

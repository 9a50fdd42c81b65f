"""A real kube-apiserver judges every pod spec and manifest."""

import copy
import itertools
import json
from pathlib import Path

import pytest
import yaml
from flytekit import PodTemplate, Resources, task
from google.protobuf.json_format import ParseError
from kubernetes import client

from devcluster.waiting import wait_until
from flytekitplugins.multigpu import (
    ElasticTorch,
    Guarded,
    HorovodJob,
    Launcher,
    RunPolicy,
    SafeHorovod,
    Timeouts,
    Worker,
)
from flytekitplugins.multigpu.explain.pods import custom_of, pods_of
from registration import serialize

REAL = Path(__file__).parents[3] / "dev-cluster" / "real"
DRY_RUN = ("create", "--dry-run=server", "--validate=strict", "--warnings-as-errors", "--output=name")
GPUS = Resources(cpu="8", mem="64Gi", gpu="8", ephemeral_storage="100Gi")
CONFIGS = [
    Guarded(),
    SafeHorovod(nproc_per_node=8),
    SafeHorovod(nnodes=2, spares=1, timeouts=Timeouts(shutdown=120)),
    ElasticTorch(nproc_per_node="auto", increase_shared_mem=False),
    ElasticTorch(nnodes="2:4", run_policy=RunPolicy(active_deadline_seconds=3600)),
    HorovodJob(worker=Worker(replicas=2), slots=8),
    HorovodJob(worker=Worker(replicas=2, limits=GPUS), launcher=Launcher(requests=Resources(cpu="1"), image="small:1")),
]
WITH_SIDECAR = client.V1PodSpec(
    containers=[
        client.V1Container(name="metrics", image="metrics:1", ports=[client.V1ContainerPort(container_port=9)])
    ],
    tolerations=[client.V1Toleration(key="nvidia.com/gpu", operator="Exists")],
)
OPTIONS = [
    {},
    {"requests": GPUS, "limits": GPUS, "shared_memory": "16Gi", "environment": {"NCCL_DEBUG": "WARN"}},
    {"limits": GPUS, "pod_template": PodTemplate(pod_spec=WITH_SIDECAR)},
]


def train() -> None:
    pass


@pytest.fixture(scope="module")
def templates():
    combinations = itertools.product(CONFIGS, OPTIONS, ["s3://bucket/fast1.tar.gz", None])
    return [serialize(task(train, task_config=config, **options), bundle) for config, options, bundle in combinations]


def as_pods(specs):
    return [
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": f"pod-{number}"}, "spec": spec}
        for number, spec in enumerate(specs)
    ]


def pod_template_in(text):
    (template,) = [each for each in yaml.safe_load_all(text) if each["kind"] == "PodTemplate"]
    return template["template"]["spec"]


@pytest.mark.parametrize("base", [None, "manifests", "shared-cache"])
def test_every_pod_is_valid_and_passes_baseline(kubectl, templates, base):
    under = base and pod_template_in(kubectl("kustomize", REAL / base).stdout)
    specs = {json.dumps(pods.spec) for template in templates for pods in pods_of(template, under)}
    result = kubectl(*DRY_RUN, objects=as_pods(map(json.loads, specs)))
    assert (result.returncode, result.stderr) == (0, "")
    assert len(result.stdout.splitlines()) == len(specs) >= len(templates)


@pytest.mark.parametrize(
    ("change", "words"),
    [({"hostNetwork": True}, "baseline"), ({"volumes": []}, "Not found"), ({"graceTime": 1}, "unknown field")],
)
def test_the_server_refuses_a_bad_pod(kubectl, templates, change, words):
    assert words in kubectl(*DRY_RUN, objects=as_pods([{**pods_of(templates[-1])[0].spec, **change}])).stderr


def test_every_custom_field_parses_strictly(templates):
    jobs = [template for template in templates if template.type != "python-task"]
    assert {template.type for template in jobs} == {"pytorch", "mpi"}
    assert all(custom_of(template).worker_replicas.common.replicas >= 2 for template in jobs)
    assert not any(template.custom.fields for template in templates if template.type == "python-task")
    misspelt = copy.deepcopy(jobs[0])
    misspelt.custom["runPolicy"]["backofLimit"] = 1
    with pytest.raises(ParseError):
        custom_of(misspelt)


def test_every_manifest_is_valid(kubectl):
    documents = [each for file in REAL.rglob("*.yaml") for each in yaml.safe_load_all(file.read_text())]
    objects = [each for each in documents if each.get("kind") not in (None, "Kustomization")]
    for result in kubectl(*DRY_RUN, objects=objects), kubectl(*DRY_RUN, "--kustomize", REAL / "shared-cache"):
        assert (result.returncode, result.stderr) == (0, "")
    kinds = {"ClusterRole", "ClusterRoleBinding", "NetworkPolicy", "PersistentVolumeClaim", "PodTemplate"}
    assert {each["kind"] for each in objects} == {*kinds, "Role", "RoleBinding"}


def test_the_role_lets_flyte_run_these_jobs_and_no_others(kubectl):
    def allowed(verb, resource):
        attributes = {"group": "kubeflow.org", "resource": resource, "verb": verb, "namespace": "tasks"}
        spec = {"user": "system:serviceaccount:flyte:flytepropeller", "resourceAttributes": attributes}
        review = {"apiVersion": "authorization.k8s.io/v1", "kind": "SubjectAccessReview", "spec": spec}
        return json.loads(kubectl("create", "--output=json", objects=[review]).stdout)["status"]["allowed"]

    rbac = REAL / "manifests" / "rbac.yaml"
    assert not allowed("create", "pytorchjobs")
    kubectl("create", "--filename", rbac).check_returncode()
    try:
        wait_until(lambda: allowed("create", "pytorchjobs") or None, 60, lambda: "the role has no effect")
        assert allowed("watch", "mpijobs") and not allowed("create", "tfjobs")
    finally:
        kubectl("delete", "--filename", rbac)
    role = next(yaml.safe_load_all(rbac.read_text()))
    assert yaml.safe_load((REAL / "helm" / "flyte-binary.yaml").read_text())["rbac"]["extraRules"] == role["rules"]

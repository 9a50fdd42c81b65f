"""`with_overrides` is honoured for its node alone, or refused."""

from collections import OrderedDict

import pytest
from flytekit import PodTemplate, Resources, map_task, task, workflow
from flytekit.extras.accelerators import T4
from flytekit.tools.translator import get_serializable
from google.protobuf.json_format import MessageToDict
from kubernetes.client import V1Container, V1PodSpec, V1VolumeMount

from flytekitplugins import kfpytorch
from flytekitplugins.multigpu import ElasticTorch, Guarded, HorovodJob, PyTorch, Timeouts, Worker
from flytekitplugins.multigpu.adapters.flyte1.task_use import task_use
from registration import settings

SHM = V1Container(name="primary", volume_mounts=[V1VolumeMount(name="shm", mount_path="/dev/shm")])
WITH_SHM = PodTemplate(pod_spec=V1PodSpec(containers=[SHM]))
SIDECAR = PodTemplate(pod_spec=V1PodSpec(containers=[V1Container(name="sidecar", image="example/sidecar")]))


def train(x: int) -> int:
    return x


def disk_is_mounted():
    pass


def registered(entity, *nodes, x=1):
    """Each node and its task. A node is a list of calls of `with_overrides`. The task goes first, as in a package."""

    @workflow
    def flow():
        for calls in nodes:
            promise = entity(x=x)
            for overrides in calls:
                promise = promise.with_overrides(**overrides)

    entities, serialization = OrderedDict(), settings("s3://bucket/fast0.tar.gz")
    get_serializable(entities, serialization, entity)
    template = get_serializable(entities, serialization, flow).template.to_flyte_idl()
    tasks = {spec.template.id.name: spec.template for spec in entities.values() if hasattr(spec, "template")}
    inner = [node.array_node.node if node.HasField("array_node") else node for node in template.nodes]
    return [(node, tasks[node.task_node.reference_id.name].to_flyte_idl()) for node in inner]


def arguments(template):
    pod = MessageToDict(template.k8s_pod.pod_spec)
    return pod["containers"][0]["args"] if pod else list(template.container.args)


def test_each_node_gets_its_own_config_and_runs_the_declared_function():
    entity = task(task_config=ElasticTorch(nnodes=2))(train)
    four, one = ElasticTorch(nnodes=4, timeouts=Timeouts(shutdown=100)), ElasticTorch(nproc_per_node=8)
    nodes = [{"task_config": four}], [], [{"task_config": one}, {"retries": 1}], [{"task_config": four}]
    large, declared, small, again = (template for _, template in registered(entity, *nodes))
    assert (large.custom["elasticConfig"]["maxReplicas"], declared.custom["elasticConfig"]["maxReplicas"]) == (4, 2)
    assert "--max-pods=4" in arguments(large) and "--max-pods=2" in arguments(declared)
    assert large.k8s_pod.pod_spec["terminationGracePeriodSeconds"] == 105
    assert (small.type, "--ranks-per-pod=8" in arguments(small)) == ("python-task", True)
    assert arguments(large)[-4:] == arguments(small)[-4:] == arguments(declared)[-4:]
    assert again == large and len({large.id.name, small.id.name, declared.id.name}) == 3
    # Or a job that goes on with more pods would pass its own checkpoints by.
    assert task_use({"FLYTE_INTERNAL_TASK_NAME": large.id.name}, "").task == declared.id.name == entity.name


def test_a_guarded_task_and_fewer_checks():
    entity = task(task_config=Guarded(health_checks=[disk_is_mounted]))(train)
    ((_, template),) = registered(entity, [{"task_config": Guarded(max_restarts=2)}])
    assert "--max-restarts=2" in arguments(template) and "--user-check=disk_is_mounted" not in arguments(template)


def test_a_pod_template_gets_what_the_tasks_own_would():
    entity = task(task_config=HorovodJob(worker=Worker(replicas=2), timeouts=Timeouts(shutdown=100)))(train)
    (node, plain), (_, mounted) = registered(entity, [{"pod_template": SIDECAR}], [{"pod_template": WITH_SHM}])
    pod = MessageToDict(node.task_node.overrides.pod_template.pod_spec)
    assert [container["name"] for container in pod["containers"]] == ["primary", "sidecar"]
    assert pod["terminationGracePeriodSeconds"] == 105
    # Flyte refuses a second mount of /dev/shm.
    assert [each.extended_resources.HasField("shared_memory") for each in (plain, mounted)] == [True, False]
    entity = task(task_config=ElasticTorch(), pod_template=WITH_SHM)(train)
    ((_, replaced),) = registered(entity, [{"pod_template": SIDECAR}])
    assert replaced.extended_resources.HasField("shared_memory")


def test_flytes_own_overrides_reach_the_node_through_later_calls():
    first = {"accelerator": T4, "shared_memory": "2Gi", "limits": Resources(gpu="4"), "container_image": "other:1"}
    ((node, _),) = registered(task(task_config=ElasticTorch(nnodes=2))(train), [first, {"timeout": 60}])
    overrides = node.task_node.overrides
    assert overrides.extended_resources.gpu_accelerator.device == "nvidia-tesla-t4"
    assert overrides.extended_resources.shared_memory.size_limit == "2Gi"
    assert (overrides.resources.limits[0].value, overrides.container_image) == ("4", "other:1")
    assert node.metadata.timeout.seconds == 60


OWN_GPUS = Worker(replicas=2, limits=Resources(gpu="1"))
REFUSED = {
    "another class": (ElasticTorch(), {"task_config": Guarded()}, "takes this package's ElasticTorch"),
    "the stock class": (ElasticTorch(), {"task_config": kfpytorch.Elastic()}, "not flytekitplugins.kfpytorch"),
    "on a stock task": (kfpytorch.Elastic(), {"task_config": ElasticTorch()}, "not declared here with such a config"),
    "a new check": (Guarded(), {"task_config": Guarded(health_checks=[disk_is_mounted])}, "disk_is_mounted"),
    "a field": (ElasticTorch(), {"nnodes": 4}, "inside task_config"),
    "resources": (HorovodJob(worker=OWN_GPUS), {"limits": Resources(gpu="4")}, "lets the Worker"),
    "resources of PyTorch": (PyTorch(worker=OWN_GPUS), {"requests": Resources(gpu="4")}, "lets the Worker"),
    "image": (HorovodJob(worker=Worker(replicas=2, image="a:1")), {"container_image": "b:1"}, "lets the Worker"),
}


@pytest.mark.parametrize(("config", "overrides", "reason"), REFUSED.values(), ids=REFUSED)
def test_what_would_have_no_effect_is_refused(config, overrides, reason):
    with pytest.raises(Exception, match=reason):
        registered(task(task_config=config)(train), [overrides])


def test_a_map_task_takes_all_but_a_config():
    mapped = map_task(task(task_config=ElasticTorch(timeouts=Timeouts(shutdown=100)))(train))
    ((node, _),) = registered(mapped, [{"pod_template": SIDECAR}], x=[1])
    assert node.task_node.overrides.pod_template.pod_spec["terminationGracePeriodSeconds"] == 105
    with pytest.raises(Exception, match="cannot give a task_config to a map task"):
        registered(mapped, [{"task_config": ElasticTorch(nproc_per_node=2)}], x=[1])

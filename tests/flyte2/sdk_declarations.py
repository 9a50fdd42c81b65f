"""The configs as `plugin_config`: what is serialized, and what is refused. test_internals runs these."""

import dataclasses
import sys
from pathlib import Path

import cloudpickle
import flyte
import pytest
from flyte.extend import AsyncFunctionTaskTemplate, TaskPluginRegistry
from flyte.extras import serialize
from flyte.models import CodeBundle, SerializationContext
from google.protobuf.json_format import MessageToDict
from kubernetes.client import V1Container, V1PodSpec, V1VolumeMount

import flytekitplugins.multigpu as plugin
from flytekitplugins.multigpu import ElasticTorch, Guarded, RunPolicy, SafeHorovod, Timeouts, multigpu_flyte2_image
from flytekitplugins.multigpu.adapters.flyte2.invocation import parse
from flytekitplugins.multigpu.explain.explanation import explain
from flytekitplugins.multigpu.explain.loading import CannotExplain, load_task
from flytekitplugins.multigpu.redaction.sources import secret_values

GIT = "git+https://example.com/plugin.git@v1.0"


def train() -> None: ...


def check() -> None: ...


def declare(config, **environment):
    env = flyte.TaskEnvironment("e", plugin_config=config, **{"image": "example/image:1", **environment})
    (task := env.task(train)).kept = env  # A task refers to it weakly.
    return task


def template_of(task):
    bundle = CodeBundle(computed_version="1", pkl="s3://b/code_bundle.pkl.gz")
    return serialize(task, SerializationContext(version="1", code_bundle=bundle)).task_template


def container_of(task):
    template = template_of(task)
    if template.HasField("k8s_pod"):
        (container,) = MessageToDict(template.k8s_pod.pod_spec)["containers"]
        return container["args"], {each["name"]: each["value"] for each in container.get("env", [])}
    return list(template.container.args), {each.key: each.value for each in template.container.env}


@pytest.mark.parametrize("config", [ElasticTorch(), SafeHorovod(), Guarded()], ids=lambda each: type(each).__name__)
def test_one_pod_is_a_plain_task_behind_the_agent(config):
    task, plain = declare(config), container_of(declare(None))[0]
    template, job = template_of(task), config.request()
    assert container_of(task)[0] == [*job.agent_command(), *job.launcher_command(), *plain]
    assert (template.type, template.metadata.generates_deck.value, template.metadata.debuggable) == (
        "python",
        True,
        False,
    )
    assert template.extended_resources.HasField("shared_memory") != isinstance(config, Guarded)
    assert "flytekit" not in sys.modules


@pytest.mark.parametrize("kind", [ElasticTorch, SafeHorovod])
def test_several_pods_are_a_pytorch_job(kind):
    template = template_of(declare(kind(nnodes="2:3", spares=1, run_policy=RunPolicy(clean_pod_policy="all"))))
    custom = MessageToDict(template.custom)
    assert (template.type, template.task_type_version) == ("pytorch", 1)
    assert custom["workerReplicas"]["common"] == {"replicas": 4, "restartPolicy": "RESTART_POLICY_ON_FAILURE"}
    assert custom["runPolicy"]["cleanPodPolicy"] == "CLEANPOD_POLICY_ALL"
    assert template.k8s_pod.metadata.labels["sidecar.istio.io/inject"] == "false"


def test_a_subclass_is_a_config_too():
    @dataclasses.dataclass
    class Ours(ElasticTorch):
        nproc_per_node: int = 8

    assert "--ranks-per-pod=8" in container_of(declare(Ours()))[0]


def test_the_authors_template_and_memory_stay():
    mount = V1VolumeMount(name="own", mount_path="/dev/shm")
    own = flyte.PodTemplate(V1PodSpec(containers=[V1Container(name="primary", volume_mounts=[mount])]))
    slow = ElasticTorch(nnodes=2, timeouts=Timeouts(shutdown=100))
    template = template_of(declare(slow, pod_template=own))
    assert not template.extended_resources.HasField("shared_memory")
    assert template.k8s_pod.pod_spec["terminationGracePeriodSeconds"] == 105
    assert (own.labels, own.pod_spec.termination_grace_period_seconds) == (None, None)
    sized = template_of(declare(slow, pod_template="named", resources=flyte.Resources(shm="2Gi")))
    assert (sized.metadata.pod_template_name, sized.extended_resources.shared_memory.size_limit) == ("named", "2Gi")


def test_an_override_gives_what_declaring_it_would():
    first = ElasticTorch(nnodes=2, timeouts=Timeouts(shutdown=100), nccl_heartbeat_timeout_sec=9)
    for before, after in ((first, Guarded()), (None, first), (Guarded(), first)):
        assert template_of(declare(before).override(plugin_config=after)) == template_of(declare(after))
    changes = {"resources": flyte.Resources(gpu=2), "env_vars": {"A": "1"}, "secrets": "key"}
    assert template_of(declare(first).override(**changes)) == template_of(declare(first, **changes))


def test_a_task_is_the_same_after_pickling():
    task = declare(ElasticTorch(nnodes=2))
    del task.kept
    assert template_of(cloudpickle.loads(cloudpickle.dumps(task))) == template_of(task)


def test_the_stock_fields_become_variables_and_the_authors_win():
    config = ElasticTorch(
        rdzv_backend="c10d",
        rdzv_configs={"timeout": 900, "join_timeout": 900},
        nccl_heartbeat_timeout_sec=300,
        nccl_async_error_handling=True,
        nccl_collective_timeout_sec=60,
        nccl_enable_monitoring=False,
    )
    assert container_of(declare(config, env_vars={"TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC": "5"}))[1] == {
        "TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC": "5",
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
        "FLYTE_NCCL_COLLECTIVE_TIMEOUT_SEC": "60",
        "TORCH_NCCL_ENABLE_MONITORING": "0",
    }


def test_secrets_of_any_name_are_hidden():
    variables = container_of(declare(Guarded(), secrets=["plain-one", flyte.Secret("two", as_env_var="OTHER")]))[1]
    found = secret_values({**variables, "PLAIN_ONE": "first value", "OTHER": "second value", "THIRD": "no secret"})
    assert found & {"first value", "second value", "no secret"} == {"first value", "second value"}


def test_the_agent_finds_the_code_and_the_module():
    words = ["a0", "--inputs", "i", "--outputs-path", "o", "--prev-checkpoint", '""', "--checkpoint-path", "c"]
    loader = ["--tgz", "s3://b/fast1.tar.gz", "--dest", ".", "--resolver", "R", "mod", "instance", "instance", "mod"]
    found = parse(["horovodrun", "--gloo", *words, *loader])
    assert (found.task_module, found.task_function, found.checkpoints.previous) == ("instance", "mod", None)
    assert (found.fast_execute.uri, found.launcher_command) == ("s3://b/fast1.tar.gz", ("horovodrun", "--gloo"))


@dataclasses.dataclass
class Foreign: ...


TaskPluginRegistry.register(Foreign, AsyncFunctionTaskTemplate)
REFUSED = {
    "cannot be reusable": lambda: declare(Guarded()).override(reusable=flyte.ReusePolicy(replicas=1)),
    "environment is reusable": lambda: declare(Guarded(), reusable=flyte.ReusePolicy(replicas=1)),
    "cannot add the health check check": lambda: declare(None).override(plugin_config=Guarded(health_checks=[check])),
    "cannot take Foreign": lambda: declare(Guarded()).override(plugin_config=Foreign()),
    "rdzv_backend='etcd' cannot be honoured": lambda: ElasticTorch(rdzv_backend="etcd"),
    "must be True or False": lambda: ElasticTorch(nccl_enable_monitoring="yes"),
    'scheduler must be "kubeflow" or': lambda: SafeHorovod(scheduler="volcano"),
    "take each rank away": lambda: template_of(declare(Guarded(), env_vars={"_F_EXEC_WRAPPER": "nsys launch"})),
    "on no package index": lambda: multigpu_flyte2_image("flytekitplugins-multigpu"),
    "There is no absent.whl": lambda: multigpu_flyte2_image("absent.whl"),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_cannot_work_is_refused(reason):
    with pytest.raises(ValueError, match=reason):
        REFUSED[reason]()


def layers_of(image):
    return "\n".join(str(vars(layer)) for layer in image._layers)


def test_the_image(tmp_path):
    (wheel := tmp_path / "plugin-1-py3-none-any.whl").write_bytes(b"1")
    image = multigpu_flyte2_image(wheel, cuda=None, defaults={"TIMEOUT_HANG": "2m"}, registry="example.com")
    assert "--torch-backend cpu '/opt/flyte-multigpu/plugin-1-py3-none-any.whl[flyte2,torch]'" in layers_of(image)
    assert image._layers[-1].commands[-1].endswith("flyte-multigpu doctor")
    assert image.with_pip_packages("numpy").uri.startswith("example.com/flyte-multigpu:")
    built = multigpu_flyte2_image(GIT, horovod=True)
    assert built.base_image.startswith("nvidia/cuda:")
    assert all(part in layers_of(built) for part in (f"[flyte2,horovod] @ {GIT}", "--require-nccl", "'git'"))


def test_explain(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "package").mkdir()
    (tmp_path / "package/__init__.py").touch()
    (file := tmp_path / "package/flow.py").write_text(
        "import flyte\n"
        "DOMAIN = flyte.current_domain()\n"
        "from flytekitplugins.multigpu import ElasticTorch, multigpu_flyte2_image\n"
        f"image = multigpu_flyte2_image({GIT!r}, defaults={{'TIMEOUT_HANG': '2m'}})\n"
        "config = ElasticTorch(nnodes=2, nproc_per_node=8)\n"
        "env = flyte.TaskEnvironment('e', plugin_config=config, image=image, resources=flyte.Resources(gpu=4))\n"
        "@env.task(timeout=600)\n"
        "def train() -> None: ...\n"
        "@flyte.TaskEnvironment('other').task\n"
        "def plain() -> None: ...\n"
    )
    found = explain(load_task(Path(file), "train"), {})
    assert (found.pods[0].count, found.pods[0].gpus) == (2, 4)
    assert found.pods[0].container["args"][-3:] == ["package.flow", "instance", "train"]
    assert [row.name for row in found.settings if "the image" in row.source] == ["timeouts.hang"]
    assert ["share one" in found.warnings[0], "The task's timeout" in found.warnings[1]] == [True, True]
    with pytest.raises(CannotExplain, match="Choose from: train"):
        load_task(file, "plain")
    assert "flytekit" not in sys.modules


@pytest.mark.parametrize("kind", [ElasticTorch, SafeHorovod])
def test_a_jobset_is_a_clustered_task_whose_restarts_cost_no_retry(kind):
    task = declare(kind(nnodes=3, nproc_per_node=8, scheduler="jobset"))
    template = template_of(task)
    assert (template.type, template.task_type_version) == ("clustered-task", 1)
    assert MessageToDict(template.custom) == {
        "replicas": 3,
        "nprocPerNode": 8,
        "failurePolicy": {"maxRestarts": 100},
        "ttlSecondsAfterFinished": 3600,
    }
    assert "--layout=jobset" in container_of(task)[0] and "JobSet" in explain(task, {}).text()
    policy = RunPolicy(backoff_limit=7, ttl_seconds_after_finished=60)
    custom = MessageToDict(template_of(declare(kind(nnodes=2, scheduler="jobset", run_policy=policy))).custom)
    assert (custom["failurePolicy"], custom["ttlSecondsAfterFinished"]) == ({"maxRestarts": 7}, 60)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"spares": 1}, "spares: a JobSet starts all its pods anew"),
        ({"nnodes": "2:4"}, "a range of nnodes: a JobSet starts all its pods anew"),
        ({"run_policy": RunPolicy(active_deadline_seconds=60)}, "gives a JobSet no deadline"),
        ({"run_policy": RunPolicy(clean_pod_policy="all")}, "ends only when all its pods have exited"),
    ],
)
def test_a_jobset_refuses_what_it_cannot_do(fields, reason):
    with pytest.raises(ValueError, match=reason):
        declare(ElasticTorch(**{"nnodes": 2, "scheduler": "jobset", **fields}))


def test_the_configs_of_flyte_1_alone_are_refused():
    """Last, since they import flytekit."""
    for config in (plugin.HorovodJob(worker=plugin.Worker(replicas=2)), plugin.PyTorch(num_workers=1)):
        with pytest.raises(ValueError, match=r"Use (SafeHorovod|ElasticTorch)\(nnodes"):
            declare(config)

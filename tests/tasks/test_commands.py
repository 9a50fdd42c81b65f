"""The container's command, on every path by which flytekit serializes a task."""

import functools
from collections import OrderedDict

import pytest
from flyteidl.plugins.kubeflow import common_pb2, mpi_pb2, pytorch_pb2
from flytekit import PodTemplate, Resources, map_task, task, workflow
from flytekit.core.legacy_map_task import map_task as legacy_map_task
from flytekit.tools.translator import get_serializable
from google.protobuf.json_format import MessageToDict, ParseDict
from kubernetes.client import V1Container, V1PodSpec, V1VolumeMount

from flytekitplugins import kfmpi, kfpytorch
from flytekitplugins.multigpu import ElasticTorch, HorovodJob, Launcher, SafeHorovod, Timeouts, Worker
from flytekitplugins.multigpu.cli.pod import command as pod_command
from flytekitplugins.multigpu.settings.job import JobRequest
from registration import serialize, settings

BUNDLE = "s3://bucket/fast0.tar.gz"
STAGES = ("flyte-multigpu", "pyflyte-fast-execute", "horovodrun", "pyflyte-execute", "pyflyte-map-execute")
CONFIGS = {
    "one pod": SafeHorovod(nproc_per_node=2),
    "two pods": SafeHorovod(nnodes=2, nproc_per_node=2),
    "mpi": HorovodJob(worker=Worker(replicas=2), slots=2),
    "torch": ElasticTorch(nnodes=2),
}
SIDECAR = PodTemplate(pod_spec=V1PodSpec(containers=[V1Container(name="sidecar", image="example/sidecar")]))
OPTIONS = {
    "container": {},
    "pod_template": {"pod_template": SIDECAR},
    "pod_template_name": {"pod_template_name": "fleet"},
    "shared_memory": {"shared_memory": "1Gi"},
}
every_config = pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
every_option = pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)


def train(x: int) -> int:
    return x


def command_in(pod_spec):
    (primary,) = [container for container in MessageToDict(pod_spec)["containers"] if container["name"] == "primary"]
    return primary.get("command", []), primary["args"]


def command_of(template):
    if template.HasField("k8s_pod"):
        return command_in(template.k8s_pod.pod_spec)
    return list(template.container.command), list(template.container.args)


def stages(command_and_args):
    return [word for part in command_and_args for word in part if word in STAGES]


def expected(config, *, fast=True, execute="pyflyte-execute"):
    launcher = [] if isinstance(config, ElasticTorch) else ["horovodrun"]
    return ["flyte-multigpu", *(["pyflyte-fast-execute"] if fast else []), *launcher, execute]


@every_config
@every_option
def test_each_stage_once_and_in_order(config, options):
    entity = task(task_config=config, **options)(train)
    for _ in range(2):
        command, args = command_of(serialize(entity, BUNDLE))
        assert stages((command, args)) == expected(config)
        assert BUNDLE in args  # flytectl fills in the address only in `args`.
        # Only an MPIJob's workers need a `command`, which replaces the image's ENTRYPOINT.
        assert bool(command) == isinstance(config, HorovodJob)
        assert stages(command_of(serialize(entity))) == expected(config, fast=False)


@every_config
@every_option
def test_with_overrides(config, options):
    entity = task(task_config=config, **options)(train)

    @workflow
    def flow():
        entity(x=1).with_overrides(pod_template=SIDECAR)
        entity(x=2).with_overrides(pod_template=PodTemplate())

    entities = OrderedDict()
    nodes = get_serializable(entities, settings(BUNDLE), flow).template.to_flyte_idl().nodes
    for node in nodes:
        assert stages(command_in(node.task_node.overrides.pod_template.pod_spec)) == expected(config)
    assert stages(command_of(entities[entity].template.to_flyte_idl())) == expected(config)


@every_config
@every_option
def test_map_task(config, options):
    mapped = map_task(task(task_config=config, **options)(train))

    @workflow
    def flow():
        mapped(x=[1]).with_overrides(pod_template=PodTemplate())

    entities = OrderedDict()
    (node,) = get_serializable(entities, settings(BUNDLE), flow).template.to_flyte_idl().nodes
    wanted = expected(config, execute="pyflyte-map-execute")
    assert stages(command_in(node.array_node.node.task_node.overrides.pod_template.pod_spec)) == wanted
    assert stages(command_of(entities[mapped].template.to_flyte_idl())) == wanted


def test_the_legacy_map_task_is_refused():
    with pytest.raises(ValueError, match="from flytekit import map_task"):
        serialize(legacy_map_task(task(task_config=SafeHorovod())(train)), BUNDLE)


@pytest.mark.parametrize(
    ("config", "task_type"),
    [(SafeHorovod(), "python-task"), (ElasticTorch(nnodes="1:1"), "python-task"), (SafeHorovod(spares=1), "pytorch")],
)
def test_task_type(config, task_type):
    assert serialize(task(task_config=config)(train)).type == task_type


def custom_of(config, message, **options):
    return ParseDict(MessageToDict(serialize(task(task_config=config, **options)(train)).custom), message)


def test_a_pytorch_job_survives_a_lost_pod_and_leaves_none():
    job = custom_of(SafeHorovod(nnodes="2:4", spares=1), pytorch_pb2.DistributedPyTorchTrainingTask())
    assert (job.worker_replicas.replicas, job.elastic_config.min_replicas, job.elastic_config.max_replicas) == (5, 2, 5)
    assert job.worker_replicas.common.restart_policy == common_pb2.RESTART_POLICY_ON_FAILURE
    assert job.run_policy.clean_pod_policy == common_pb2.CLEANPOD_POLICY_RUNNING
    assert job.run_policy.backoff_limit > 5
    assert job.run_policy.ttl_seconds_after_finished > 0


def test_a_stock_run_policy_is_honoured():
    policy = kfpytorch.RunPolicy(clean_pod_policy=kfpytorch.CleanPodPolicy.ALL, active_deadline_seconds=7)
    job = custom_of(ElasticTorch(nnodes=2, run_policy=policy), pytorch_pb2.DistributedPyTorchTrainingTask())
    assert job.run_policy.clean_pod_policy == common_pb2.CLEANPOD_POLICY_ALL
    assert job.run_policy.active_deadline_seconds == 7
    assert job.run_policy.backoff_limit > 0


@pytest.mark.parametrize("resources", [Resources(gpu="8"), Resources(gpu="8", cpu="4")])
def test_the_mpi_launchers_own_resources_have_no_gpus(resources):
    job = custom_of(CONFIGS["mpi"], mpi_pb2.DistributedMPITrainingTask(), limits=resources)
    launcher = job.launcher_replicas.common.resources
    names = {launcher.ResourceName.Name(entry.name) for entry in [*launcher.requests, *launcher.limits]}
    assert "CPU" in names
    assert "GPU" not in names
    assert not job.worker_replicas.common.HasField("resources")


@pytest.mark.parametrize("classes", [(Worker, Launcher), (kfmpi.Worker, kfmpi.Launcher)], ids=["ours", "kfmpi's"])
def test_horovod_job_takes_kfmpis_fields(classes):
    worker, launcher = classes
    config = HorovodJob(
        worker=worker(replicas=3, image="example/worker:1", restart_policy=kfmpi.RestartPolicy.NEVER),
        launcher=launcher(replicas=1, requests=Resources(cpu="2")),
        run_policy=kfmpi.RunPolicy(backoff_limit=9),
        slots=2,
        verbose=True,
        log_level="debug",
        elastic_timeout=77,
    )
    job = custom_of(config, mpi_pb2.DistributedMPITrainingTask())
    assert (job.worker_replicas.common.replicas, job.worker_replicas.common.image) == (3, "example/worker:1")
    assert job.worker_replicas.common.restart_policy == common_pb2.RESTART_POLICY_NEVER
    assert (job.launcher_replicas.common.resources.requests[0].value, job.run_policy.backoff_limit) == ("2", 9)
    command, args = command_of(serialize(task(task_config=config)(train)))
    assert {"--ranks-per-pod=2", "--timeout=startup=77.0"} <= set(command)
    assert args[:5] == ["horovodrun", "--gloo", "--log-level", "DEBUG", "--verbose"]


def test_kfmpis_own_class_still_works_beside_ours():
    stock = kfmpi.HorovodJob(worker=kfmpi.Worker(replicas=2), launcher=kfmpi.Launcher(replicas=1))
    assert stages(command_of(serialize(task(task_config=stock)(train)))) == ["horovodrun", "pyflyte-execute"]


def test_container_0_of_an_mpi_job_is_the_tasks():
    template = serialize(task(task_config=CONFIGS["mpi"], pod_template=SIDECAR)(train), BUNDLE)
    assert [c["name"] for c in MessageToDict(template.k8s_pod.pod_spec)["containers"]] == ["primary", "sidecar"]


OWN_SHM = PodTemplate(
    pod_spec=V1PodSpec(
        containers=[V1Container(name="primary", volume_mounts=[V1VolumeMount(name="shm", mount_path="/dev/shm")])]
    )
)


@every_config
@pytest.mark.parametrize("options", [{}, {"shared_memory": "1Gi"}, {"pod_template": OWN_SHM}])
def test_exactly_one_shared_memory_mount(config, options):
    template = serialize(task(task_config=config, **options)(train))
    assert str(template).count('"/dev/shm"') == 1
    assert template.extended_resources.shared_memory.size_limit == options.get("shared_memory", "")


def test_shared_memory_can_be_declined():
    assert "/dev/shm" not in str(serialize(task(task_config=ElasticTorch(increase_shared_mem=False))(train)))


def test_the_grace_period_covers_shutdown():
    template = serialize(task(task_config=SafeHorovod(timeouts=Timeouts(shutdown=60)), pod_template=SIDECAR)(train))
    assert template.k8s_pod.pod_spec["terminationGracePeriodSeconds"] == 65
    assert SIDECAR.pod_spec.termination_grace_period_seconds is None


def parse(arguments):
    options = pod_command.make_context("pod", [*arguments[2:], "pyflyte-execute"]).params
    return JobRequest(**{name: options[name] for name in options.keys() - {"task_command", "local_index", "guard"}})


def test_every_field_reaches_the_agent():
    config = ElasticTorch(
        nnodes="2:3",
        nproc_per_node="auto",
        start_method="spawn",
        monitor_interval=0.5,
        max_restarts=0,
        rdzv_configs={"join_timeout": 50, "last_call_timeout": 2},
        spares=2,
        timeouts=Timeouts(hang="off", idle=1e-5, total="1.5h"),
        health_checks=[functools.partial(train, 1), lambda: None, lambda: None],
        skip_checks=[],
        report_only=False,
    )
    assert parse(config.request().agent_command()) == config.request()
    assert parse(SafeHorovod().request().agent_command()) == JobRequest("horovod")


def test_the_first_releases_command_line_still_runs():
    registered = (
        "flyte-multigpu pod --launcher=horovod --layout=pytorch --min-pods=2 --max-pods=3 --spares=1 --ranks-per-pod=8 "
        "--start-method=spawn --max-restarts=1 --report-only=True --last-call=5.0 --monitor-interval=1.0 "
        "--skip-checks=disk --timeout=hang=60.0 --user-check=mounted --"
    )
    wanted = JobRequest(
        "horovod", "pytorch", 2, 3, 1, 8, "spawn", 1, True, Timeouts(hang=60), 5.0, 1.0, ("mounted",), ("disk",)
    )
    assert parse(registered.split()) == wanted

"""What is refused when a task is defined, and how the platform's defaults combine with the author's choices."""

import dataclasses
import math
import subprocess
import sys
from datetime import timedelta

import pytest
from flytekit import Resources, dynamic

from flytekitplugins import kfmpi, kfpytorch
from flytekitplugins.multigpu import (
    ElasticTorch,
    HorovodJob,
    Launcher,
    RestartPolicy,
    RunPolicy,
    SafeHorovod,
    Timeouts,
    Worker,
)
from flytekitplugins.multigpu.settings.platform import SettingError, resolve, unknown_variables

TWO = Worker(replicas=2)


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"nproc_per_node": 0}, "nproc_per_node must be a whole number, 1 or more"),
        ({"nproc_per_node": True}, "nproc_per_node"),
        ({"nproc_per_node": "all"}, '"auto"'),
        ({"nproc_per_node": 1000}, "at most 256"),
        ({"nnodes": 0}, "nnodes"),
        ({"nnodes": 1.5}, "nnodes"),
        ({"nnodes": "0:2"}, "1 or more"),
        ({"nnodes": "2-4"}, '"2:4"'),
        ({"nnodes": "1:2:3"}, '"2:4"'),
        ({"nnodes": "4:2"}, "larger number first"),
        ({"spares": -1}, "spares"),
        ({"max_restarts": -1}, "max_restarts"),
        ({"start_method": "thread"}, "start_method"),
        ({"timeouts": 60}, r"Timeouts\(hang=60\)"),
        ({"report_only": "no"}, "True or False"),
        ({"skip_checks": "disk"}, "list of names"),
        ({"health_checks": print}, "list of functions"),
        ({"health_checks": [lambda path: None]}, "needs arguments"),
        ({"run_policy": RunPolicy()}, "ordinary pod"),
        ({"nnodes": 2, "run_policy": RunPolicy(backoff_limit=0)}, "reads as no limit"),
    ],
)
def test_bad_values(config, fields, complaint):
    with pytest.raises(ValueError, match=complaint):
        config(**fields)


def test_unknown_field(config):
    with pytest.raises(TypeError, match="num_nodes"):
        config(num_nodes=2)


def test_a_dynamic_cannot_have_ranks(config):
    with pytest.raises(ValueError, match="Give it to a @task"):
        dynamic(task_config=config())(test_unknown_field)


@pytest.mark.parametrize(("ours", "stock"), [(ElasticTorch, kfpytorch.Elastic), (HorovodJob, kfmpi.HorovodJob)])
def test_the_stock_fields_come_in_the_stock_order(ours, stock):
    positional = [field.name for field in dataclasses.fields(ours) if not field.kw_only]
    assert positional == [field.name for field in dataclasses.fields(stock)]
    assert issubclass(ElasticTorch, kfpytorch.Elastic)


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({}, "how many workers"),
        ({"worker": TWO, "num_workers": 2}, "Keep worker.replicas"),
        ({"worker": TWO, "slots": 0}, "slots"),
        ({"worker": Worker(replicas=2, command=["sshd"])}, "no sshd"),
        ({"worker": kfmpi.Worker(replicas=2, restart_policy=kfmpi.RestartPolicy.ALWAYS)}, "never end"),
        ({"worker": TWO, "launcher": Launcher(restart_policy=RestartPolicy.ALWAYS)}, "never end"),
        ({"worker": TWO, "launcher": Launcher(replicas=2)}, "exactly one launcher"),
        ({"worker": TWO, "launcher": Launcher(limits=Resources(gpu="1"))}, "sit idle"),
        ({"worker": TWO, "discovery_script_path": "/mine.sh"}, "report to the launcher"),
        ({"worker": TWO, "log_level": "loud"}, "log_level"),
        ({"worker": TWO, "elastic_timeout": 5, "timeouts": Timeouts(startup=6)}, "disagree"),
    ],
)
def test_horovod_job_refusals(fields, complaint):
    with pytest.raises(ValueError, match=complaint):
        HorovodJob(**fields)


@pytest.mark.parametrize(
    ("rdzv_configs", "startup"),
    [({"timeout": 900, "join_timeout": 600}, 900), ({"read_timeout": 60}, 1800), ({"read_timeout": "4000"}, 4000)],
)
def test_rendezvous_waits_become_the_startup_limit(rdzv_configs, startup):
    assert resolve(ElasticTorch(rdzv_configs=rdzv_configs).request(), {}).timeouts.startup == startup


@pytest.mark.parametrize(("key", "instead"), [("keep_alive_interval", "node_lost"), ("is_host", "join_timeout")])
def test_other_rendezvous_settings_are_refused(key, instead):
    with pytest.raises(ValueError, match=instead):
        ElasticTorch(rdzv_configs={key: 1})


@pytest.mark.parametrize(
    "fields",
    [
        {"hang": 0},
        {"idle": -1},
        {"total": math.nan},
        {"startup": timedelta(0)},
        {"hang": True},
        {"hang": "soon"},
        {"node_lost": "off"},
        {"hang": 61, "collective": timedelta(minutes=1)},
    ],
)
def test_bad_timeouts(fields):
    with pytest.raises(ValueError, match=r"must be|not a duration|cannot be off|longer than"):
        Timeouts(**fields)


def in_force(config=None, **variables):
    return resolve((config or SafeHorovod()).request(), {f"FLYTE_MULTIGPU_{k}": v for k, v in variables.items()})


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90", 90),
        (" 90s ", 90),
        ("5m", 300),
        ("1.5H", 5400),
        ("1h 30min", 5400),
        ('"2m"', 120),
        ("Off", math.inf),
        ("", 1800),
    ],
)
def test_durations_as_people_type_them(text, seconds):
    assert in_force(TIMEOUT_IDLE=text).timeouts.idle == seconds


@pytest.mark.parametrize(("text", "value"), [("true", True), ("1", True), ("Yes", True), ("OFF", False), ("0", False)])
def test_switches_as_people_type_them(text, value):
    assert in_force(REPORT_ONLY=text).report_only is value


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *[("TIMEOUT_HANG", text) for text in ("0", "-5", "nan", "1,5", "5 parsecs", "1 30", "1.2.3")],
        ("MAX_RESTARTS", "many"),
        ("REPORT_ONLY", "maybe"),
        ("START_METHOD", "thread"),
    ],
)
def test_a_bad_variable_is_named(name, text):
    with pytest.raises(SettingError, match=f"FLYTE_MULTIGPU_{name}: "):
        in_force(**{name: text})


@pytest.mark.parametrize(
    ("typo", "meant"),
    [("TIMEOUT_HNAG", "TIMEOUT_HANG"), ("HANG_TIMEOUT", "TIMEOUT_HANG"), ("MAX_RESTART", "MAX_RESTARTS")],
)
def test_an_unknown_variable_gets_the_nearest_name(typo, meant):
    (warning,) = unknown_variables({f"FLYTE_MULTIGPU_{typo}": "1", "FLYTE_MULTIGPU_REPORT_ONLY": "1", "HOME": "/"})
    assert warning.endswith(f"Did you mean FLYTE_MULTIGPU_{meant}?")


def test_the_author_wins_over_the_platform_even_with_the_default_value():
    platform = {"MAX_RESTARTS": "7", "TIMEOUT_HANG": "120", "REPORT_ONLY": "1", "START_METHOD": "spawn"}
    fleet = in_force(ElasticTorch(), **platform)
    assert (fleet.max_restarts, fleet.timeouts.hang, fleet.report_only, fleet.start_method) == (7, 120, True, "spawn")
    chosen = ElasticTorch(max_restarts=3, timeouts=Timeouts(hang=300), report_only=False, start_method="forkserver")
    own = in_force(chosen, **platform)
    assert (own.max_restarts, own.timeouts.hang, own.report_only, own.start_method) == (3, 300, False, "forkserver")


def test_defaults_give_way():
    assert in_force(SafeHorovod(timeouts=Timeouts(hang=3600))).timeouts.collective == 3600
    assert in_force(SafeHorovod(timeouts=Timeouts(collective=60)), TIMEOUT_HANG="100").timeouts.hang == 60
    assert in_force(SafeHorovod(timeouts=Timeouts(hang="off"))).timeouts.collective == 1800


def modules_after(code):
    output = subprocess.check_output([sys.executable, "-c", f"{code}\nimport sys; print(*sys.modules)"], text=True)
    return {name.partition(".")[0] for name in output.split()} | set(output.split())


def test_defining_tasks_needs_no_torch_horovod_or_kfmpi():
    loaded = modules_after("from flytekitplugins.multigpu import *; ElasticTorch(); HorovodJob(Worker(replicas=1))")
    assert "flytekit" in loaded
    assert not loaded & {"torch", "horovod", "flytekitplugins.kfmpi"}


def test_the_agent_imports_neither_torch_nor_flytekit():
    assert not modules_after("import flytekitplugins.multigpu.cli.pod") & {"torch", "flytekit", "horovod", "fsspec"}

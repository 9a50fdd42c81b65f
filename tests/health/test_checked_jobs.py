"""Health checks in real jobs."""

import functools
import json
import os
import re
import signal
import subprocess
import sys
import time
import warnings
from collections import OrderedDict

import cloudpickle
import flytekit
import pytest
from flytekit.tools.translator import get_serializable

from devcluster import PodPlan
from flytekitplugins.multigpu import ElasticTorch, Guarded, SafeHorovod, Timeouts
from harness import needs_root
from registration import settings
from toolkit import Gang, count_run, own_rank, shared, wait_for

GIB = 2**30
# The checks below travel inside their task's config.
cloudpickle.register_pickle_by_value(sys.modules[__name__])


def which_pods() -> str:
    shared("a rank ran").touch()
    return Gang().gather_json(int(os.environ["HOSTNAME"].rpartition("-")[2]))


def dataset_is_mounted():
    with open(os.path.join(os.environ["TEST_SHARED"], "checked"), "a") as file:
        file.write(".")
    if os.path.exists(os.environ.get("BROKEN_IF", "")):
        raise FileNotFoundError("/data is not mounted")


BROKEN = PodPlan(env={"BROKEN_IF": "/"})


def refusal(job, *, recoverable):
    error = job.error()
    assert (error.code, error.recoverable, error.origin) == ("NodeCheckFailed", recoverable, "system")
    job.assert_nothing_left()
    return error.message


@pytest.mark.exhaustive
def test_all_pods_fail(jobs):
    jobs.cluster_options["system_retries"] = 3
    job = jobs.start(which_pods, SafeHorovod(nnodes=2, health_checks=[dataset_is_mounted]), plans={"*": BROKEN})
    job.wait_for_log("Health checks:", 2)
    checked = time.time()
    message = refusal(job, recoverable=False)
    assert job.run.ended - checked < 20  # Not the wait for absent pods, let alone a rendezvous's.
    assert message.startswith("All 2 pods failed")
    for index in range(2):
        assert re.search(rf"worker-{index}, check dataset_is_mounted: FileNotFoundError: /data is not", message)
    assert not (jobs.shared / "a rank ran").exists()
    assert (jobs.shared / "checked").read_text() == ".." and len(job.run.execution.attempts) == 1


def test_one_fails_and_one_is_slow_and_all_hear_the_same_verdict(jobs):
    def takes_its_time():
        if os.environ["HOSTNAME"].endswith("-2"):
            wait_for("go on")

    checks = [dataset_is_mounted, takes_its_time]
    job = jobs.start(which_pods, ElasticTorch(nnodes=3, health_checks=checks), plans={"worker-1": BROKEN})
    job.wait_for_log("Health checks:", 2)
    (jobs.shared / "go on").touch()
    message = refusal(job, recoverable=True)
    assert re.findall(r"worker-\d", message) == ["worker-1"]
    assert all("NodeCheckFailed" in pod.log() for pod in job.pods())
    assert not (jobs.shared / "a rank ran").exists()


@pytest.mark.exhaustive(except_for=["torch"])
@pytest.mark.slow
def test_the_lead_fails_and_a_spare_steps_in(jobs, config):
    checked = config(nnodes=2, spares=1, health_checks=[dataset_is_mounted])
    job = jobs.start(which_pods, checked, plans={"worker-0": BROKEN})
    assert json.loads(job.result()) == [1, 2]
    assert re.search(r"Leaving out a pod: pod \S+worker-0 failed the health check dataset_is_mounted", job.logs())
    job.assert_nothing_left()


def test_checks_that_hang_and_crash(jobs):
    def hangs():
        subprocess.run(["sh", "-c", "setsid sleep 600 & sleep 600"])

    def crashes():
        os.kill(os.getpid(), signal.SIGSEGV)

    config = ElasticTorch(skip_checks=["gpu-*", "nvlink", "matmul"], health_checks=[hangs, crashes])
    job = jobs.start(which_pods, config, env={"FLYTE_MULTIGPU_CHECK_TIMEOUT": "4"})
    message = refusal(job, recoverable=True)
    assert "check hangs: it did not end within 4 s" in message
    assert "check crashes: its process was killed by SIGSEGV" in message


@pytest.mark.slow
def test_warnings_skips_and_the_platforms_checks(jobs, gpus):
    def leftovers() -> str:
        return str(os.path.exists(f"/proc/{shared('daemon').read_text()}/cwd"))

    def wary():
        shared("daemon").write_text(str(subprocess.Popen(["sleep", "600"], start_new_session=True).pid))
        warnings.warn(f"nearly full in {flytekit.current_context().execution_id.project}", stacklevel=1)

    gpus.change(0, errors={"nvmlDeviceGetTotalEccErrors": "CORRUPTED_INFOROM"})
    gpus.change(1, errors={"nvmlDeviceGetFieldValues": "NOT_SUPPORTED"})
    (gpus.file.parent / "site_checks.py").write_text("def fabric():\n    print('the platform was here')\n")
    env = {**gpus.environment, "FLYTE_MULTIGPU_HEALTH_CHECKS": "site_checks:fabric", "BROKEN_IF": "/"}
    config = ElasticTorch(skip_checks=["dataset_is_mounted", "dsik"], health_checks=[wary, dataset_is_mounted])
    job = jobs.start(leftovers, config, env=env)
    assert job.result() == "False"
    for line in (
        "WARNING: Health check wary: nearly full in flytesnacks",
        "WARNING: Health check gpu-ecc: GPU 0 (GPU-0000aaaa) has a corrupted infoROM",
        "[check site_checks:fabric] the platform was here",
        "'dsik' is not a health check. Did you mean 'disk'?",
    ):
        assert line in job.logs()
    assert not (jobs.shared / "checked").exists()


def test_a_lost_gpu_names_the_node(jobs, gpus):
    gpus.change(1, errors={"*": "GPU_IS_LOST"})
    job = jobs.start(which_pods, ElasticTorch(), env={**gpus.environment, "NODE_NAME": "gpu-node-7"})
    assert "(node gpu-node-7) failed the health check gpu-present: GPU 1" in refusal(job, recoverable=True)


@needs_root
@pytest.mark.slow
def test_a_tiny_dev_shm_is_named(jobs):
    def nothing() -> int:
        return 1

    job = jobs.start(nothing, ElasticTorch(), plans={"*": PodPlan(shm_size="1m")})
    assert job.result() == 1
    assert "Health check shared-memory: only 1 MiB of shared memory is free in /dev/shm" in job.logs()


def trains_until_restarted() -> str:
    gang = Gang()
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        print("training")
        wait_for("never")
    return gang.gather_json(int(os.environ["HOSTNAME"].rpartition("-")[2]))


@pytest.mark.slow
def test_a_fatal_xid_during_the_run_brings_in_the_spare(jobs, gpus):
    plans = {"worker-1": PodPlan(env=gpus.environment)}
    job = jobs.start(trains_until_restarted, ElasticTorch(nnodes=2, spares=1), plans=plans)
    job.wait_for_log("] training", 2)
    gpus.change(0, xids=[31])
    job.wait_for_log("Xid 31")
    gpus.change(0, xids=[31, 79])
    assert json.loads(job.result()) == [0, 2]
    (restart,) = job.restarts()
    assert restart["code"] == "NodeCheckFailed" and "Xid 79" in restart["summary"]
    job.assert_nothing_left()


def test_a_check_that_fails_during_the_run_ends_a_job_without_a_spare(jobs, gpus):
    job = jobs.start(trains_until_restarted, ElasticTorch(), env=gpus.environment)
    job.wait_for_log("] training")
    gpus.change(1, ecc=1)
    assert "gpu-ecc: GPU 1 (GPU-1111aaaa) has new uncorrected ECC errors" in refusal(job, recoverable=True)
    assert len(job.rounds()) == 1
    assert "Restarting" not in job.logs()  # A restart that finds no pod opens no round, so only the log would tell.


@pytest.mark.slow
def test_memory_drains_before_the_next_round_and_a_device_error_is_traced_to_the_gpu(jobs, gpus):
    def train() -> None:
        run = count_run()
        assert shared("drained").exists() == (run == 1)
        print("run", run)
        wait_for(f"end {run}")
        if run == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        raise RuntimeError("CUDA error: unspecified launch failure")

    job = jobs.start(train, ElasticTorch(timeouts=Timeouts(shutdown=100)), env=gpus.environment)
    job.wait_for_log("] run 0")
    gpus.change(0, used=60 * GIB)
    (jobs.shared / "end 0").touch()
    job.wait_for_log("Waiting for the ranks' GPU memory")
    (jobs.shared / "drained").touch()
    gpus.change(0, used=0)
    job.wait_for_log("] run 1")
    gpus.change(0, remap_failed=1)
    (jobs.shared / "end 1").touch()
    message = refusal(job, recoverable=True)
    assert "could not remap" in message and "unspecified launch failure" in message


def test_after_a_crash_the_second_check_leaves_the_node(jobs):
    def train() -> str:
        gang = Gang()
        if own_rank() == 1 and count_run() == 0:
            shared("broken").touch()
            os.kill(os.getpid(), signal.SIGSEGV)
        return gang.gather_json(int(os.environ["HOSTNAME"].rpartition("-")[2]))

    plans = {"worker-1": PodPlan(env={"BROKEN_IF": str(jobs.shared / "broken")})}
    job = jobs.start(train, ElasticTorch(nnodes=2, spares=1, health_checks=[dataset_is_mounted]), plans=plans)
    assert json.loads(job.result()) == [0, 2]


@needs_root
@pytest.mark.exhaustive
def test_among_six_pods_the_one_that_drops_some_traffic_is_named(jobs):
    job = jobs.start(which_pods, ElasticTorch(nnodes=6), plans={"worker-3": PodPlan(hold=True)})
    job.pod("worker-3").disconnect(job.pod("worker-1"), job.pod("worker-5"))
    job.pod("worker-3").release()
    message = refusal(job, recoverable=True)
    assert re.findall(r"worker-(\d)(?: failed|, check)", message) == ["3"]
    assert re.search(r"reachability: it cannot connect with \S+worker-1, \S+worker-5 \(no answer", message)


def test_pairs_isolate_the_pod_that_cannot_all_reduce(jobs):
    plans = {"worker-1": PodPlan(env={"GLOO_SOCKET_IFNAME": "absent0"})}
    message = refusal(jobs.start(which_pods, ElasticTorch(nnodes=3), plans=plans), recoverable=True)
    assert re.findall(r"worker-(\d)(?: failed|, check)", message) == ["1"]
    assert "all-reduce" in message and "absent0" in message


def test_a_local_run_has_checks_too():
    def says_no(where):
        raise OSError(f"{where} is not mounted")

    @flytekit.task(task_config=SafeHorovod(health_checks=[functools.partial(says_no, "/data")]))
    def double(value: int) -> int:
        return 2 * value

    with pytest.raises(Exception, match="check says_no: OSError: /data is not mounted"):
        double(value=1)


def test_a_map_task_runs_its_checks(jobs):
    def same(x: int) -> int:
        return x

    task, code = jobs.define(same, ElasticTorch(health_checks=[dataset_is_mounted]))

    @flytekit.workflow
    def flow() -> list[int]:
        return flytekit.map_task(task)(x=[1])

    entities = OrderedDict()
    workflow = get_serializable(entities, settings(jobs.upload(code)), flow).template.to_flyte_idl()
    templates = [spec.template.to_flyte_idl() for spec in entities.values() if hasattr(spec, "docs")]
    tasks = [template for template in templates if hasattr(template, "container")]
    run = jobs.cluster.start_workflow(workflow, tasks, env={"TEST_SHARED": str(jobs.shared)})
    assert run.wait(180).succeeded, run.logs()
    assert (jobs.shared / "checked").read_text() == "."


def test_a_guarded_task_imports_no_torch_and_outlives_gpus_that_it_was_not_given(jobs, gpus):
    def nothing() -> int:
        return 1

    imports = jobs.shared / "imports"
    with (gpus.file.parent / "sitecustomize.py").open("a") as file:
        file.write(
            "import sys\n"
            "class Spy:\n"
            "    def find_spec(name, *_):\n"
            "        if name in ('torch', 'flytekit') and sys._getframe(2).f_code.co_name != 'find_spec':\n"
            f"            print(name, file=open({str(imports)!r}, 'a'), flush=True)\n"
            "sys.meta_path.insert(0, Spy)\n"
        )
    gpus.change(0, remap_failed=1)
    env = {**gpus.environment, "NVIDIA_VISIBLE_DEVICES": "all"}
    job = jobs.start(nothing, Guarded(health_checks=[dataset_is_mounted]), env=env)
    assert job.result() == 1 and (jobs.shared / "checked").exists()
    assert "WARNING: Health check gpu-remapping: GPU 0" in job.logs()
    statuses = {check["name"]: check["status"] for pod in job.report()["pods"] for check in pod["checks"]}
    assert statuses["gpu-remapping"] == "warn" and "fail" not in statuses.values()
    assert set(imports.read_text().split()) == {"flytekit"}


@pytest.mark.exhaustive(except_for=["torch"])
def test_a_module_that_acts_as_a_rank_on_import_still_gets_its_checks(jobs, config):
    def says_no():
        return False

    preamble = """
if "TEST_SHARED" in os.environ:
    LOCAL_RANK = int(os.environ.get("HOROVOD_LOCAL_RANK") or os.environ["LOCAL_RANK"])
    Gang()
"""
    options = config(nproc_per_node=2, health_checks=[says_no])
    job = jobs.start(which_pods, options, preamble=preamble, env={"FLYTE_MULTIGPU_HEALTH_CHECKS": "misspelt:check"})
    message = refusal(job, recoverable=True)
    assert "check says_no: it returned False" in message
    assert "check misspelt:check: it cannot be loaded: ModuleNotFoundError" in message

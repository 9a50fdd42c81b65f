"""The dev-cluster as Flyte 2, with shell scripts and one plain task of the real SDK."""

import os

import pytest
from flyteidl2.core.tasks_pb2 import TaskTemplate

from devcluster_tests.shell_tasks import IDLE, error_file, eventually, pytorch, ready, shell
from flyte2_harness import on

SUCCEED = 'touch "$1/outputs.pb"'


def start(cluster, template, **options):
    return cluster.start_on_flyte2(TaskTemplate.FromString(template.SerializeToString()), **options)


def jobset(template, restarts=0):
    template.type, template.task_type_version = "clustered-task", 1
    template.custom.update({"replicas": 2, "nprocPerNode": 4, "failurePolicy": {"maxRestarts": restarts}})
    return template


@on("flyte2")
def test_a_plain_task_runs_and_its_user_retry_has_a_new_prefix_and_the_last_checkpoint(jobs):
    def double(number: int) -> int:
        import flyte

        checkpoint = flyte.ctx().checkpoint
        if os.environ["FLYTE_ATTEMPT_NUMBER"] == "0":
            checkpoint.save_sync(str(number).encode())
            raise ValueError("once")
        return 2 * int(checkpoint.load_sync().read_text())

    job = jobs.start(double, None, {"number": 21}, retries=1)
    assert job.result() == 42
    first, second = job.outcome().attempts
    assert (first.error.origin, first.output_prefix[-5:], second.output_prefix[-5:]) == ("user", "/a0/1", "/a0/2")


def test_a_system_retry_keeps_its_prefix_and_an_old_error_beats_outputs_without_end(cluster, tmp_path):
    script = f'[ -e "$1/outputs.pb" ] || cp "$2" "$1/error.pb"; {SUCCEED}'
    outcome = start(cluster, shell(script, error_file(tmp_path, "Lost", "RECOVERABLE", "SYSTEM"))).wait()
    assert outcome.error.code == "EndlessSystemRetries"
    launches = {(each.name, each.number, each.output_prefix, each.error.code) for each in outcome.attempts}
    assert len(launches) == 1 and outcome.attempts[-1].previous_checkpoint_prefix is None


def test_success_needs_an_outputs_file(cluster):
    assert start(cluster, shell("true", retries=1)).wait().error.code == "MaxSystemFailuresExceeded"


@pytest.mark.parametrize(("pod", "code"), [("worker-0", "OOMKilled"), ("worker-1", "DownstreamSystemError")])
def test_a_failed_worker_0_is_judged_as_a_lone_pod(cluster, pod, code):
    run = start(cluster, pytorch(shell(IDLE)))
    ready(run, "worker-0", "worker-1")
    run.pod(pod).kill()
    assert run.wait().error.code == code


def test_a_jobset_starts_all_pods_again_until_its_restarts_are_spent(cluster):
    run = start(cluster, jobset(shell(f"echo $HOSTNAME $JOB_COMPLETION_INDEX $JOBSET_RESTART_ATTEMPT; {IDLE}"), 1))
    old = ready(run, "worker-0", "worker-1")
    old[1].kill()
    eventually(lambda: len(run.execution.attempts[0].all_pods) == 4 or None)
    new = ready(run, "worker-0", "worker-1")
    assert [pod.exit_codes for pod in old] == [[143], [137]] and new[1].name != old[1].name
    assert new[1].log().startswith(f"{run.execution.attempts[0].name}-workers-0-1 1 1\n")
    new[0].evict()
    error = run.wait().error
    assert (error.code, error.origin) == ("ReachedMaxRestarts", "user")


def test_a_jobset_ends_only_when_every_pod_has_exited_with_0(cluster):
    script = f"[ $JOB_COMPLETION_INDEX = 0 ] || until [ -e go ]; do sleep 0.02; done; {SUCCEED}"
    run = start(cluster, jobset(shell(script)))
    eventually(lambda: run.pod("worker-0").ended.is_set() or None)
    with pytest.raises(TimeoutError):
        run.wait(0.3)
    (run.pod("worker-1").directory / "go").touch()
    assert run.wait().succeeded

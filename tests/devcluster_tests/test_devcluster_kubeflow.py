"""The training operator's rules."""

import time

import pytest

from devcluster import PodPlan, Refused
from devcluster_tests.shell_tasks import IDLE, ON_FAILURE, error_file, eventually, mpi, pytorch, ready, shell

STEERED = f'test -z "$STEP" || eval "$STEP"; {IDLE}'


def steps(**scripts):
    return {name.replace("_", "-"): PodPlan(env={"STEP": script}) for name, script in scripts.items()}


def test_workers_get_the_elastic_variables_and_no_rank(isolated):
    run = isolated.start(pytorch(shell(f"env; {IDLE}")))
    lead, worker = ready(run, "worker-0", "worker-1")
    lines = worker.log().splitlines()
    assert {f"PET_RDZV_ENDPOINT={lead.name}:23456", "PET_NNODES=1:2", f"_F_WN={worker.name}"} <= set(lines)
    assert not [line for line in lines if line.startswith(("RANK=", "MASTER_ADDR=", "_F_DES="))]


def test_the_first_clean_exit_ends_the_job(either):
    run = either.start(pytorch(shell(STEERED)), plans={"worker-1": PodPlan(hold=True, env={"STEP": "exit 0"})})
    [other] = ready(run, "worker-0")
    run.pod("worker-1").release()
    assert run.wait().succeeded
    assert (other.exit_codes, either.processes()) == ([143], [])


def test_by_default_pods_outlive_the_job_until_its_ttl(cluster):
    def finish(**policy):
        template = pytorch(shell(STEERED), cleanPodPolicy="CLEANPOD_POLICY_NONE", **policy)
        run = cluster.start(template, plans={"worker-1": PodPlan(hold=True, env={"STEP": "exit 0"})})
        [other] = ready(run, "worker-0")
        run.pod("worker-1").release()
        assert run.wait().succeeded
        return other

    kept, expiring = finish(), finish(ttlSecondsAfterFinished=1)
    assert expiring.ended.wait(60)
    assert kept.processes()


@pytest.mark.parametrize("fault", ["kill", "evict", "evict_for_pressure"])
def test_without_restarts_one_pod_fails_the_job_at_the_users_cost(cluster, fault):
    run = cluster.start(pytorch(shell(IDLE)))
    getattr(ready(run, "worker-0", "worker-1")[1], fault)()
    outcome = run.wait()
    assert (outcome.error.code, outcome.error.origin, len(outcome.attempts)) == ("DownstreamSystemError", "user", 1)


def test_a_container_restarts_in_its_pod_without_its_files(either):
    run = either.start(pytorch(shell(f"ls; touch left-over; {IDLE}"), restart=ON_FAILURE))
    [pod] = ready(run, "worker-1")
    pod.kill()
    pod.wait_for_log(r"ready\n(.*\n)*ready")
    assert (run.pod("worker-1"), pod.exit_codes, pod.log()) == (pod, [137], "ready\nready\n")


def test_restarts_end_at_the_backoff_limit(cluster):
    run = cluster.start(pytorch(shell("exit 3"), workers=1, restart=ON_FAILURE, backoffLimit=2))
    assert "backoff limit" in run.wait().error.message
    assert run.pod("worker-0").exit_codes[:2] == [3, 3]


def test_the_active_deadline_fails_the_job(cluster):
    run = cluster.start(pytorch(shell("true"), activeDeadlineSeconds=1), plans={"*": PodPlan(hold=True)})
    assert "deadline" in run.wait().error.message


def test_a_deleted_pod_is_replaced(isolated):
    plans = {"worker-1": [PodPlan(), PodPlan(env={"STEP": "echo second"})]}
    run = isolated.start(pytorch(shell(STEERED), restart=ON_FAILURE), plans=plans)
    lead, old = ready(run, "worker-0", "worker-1")
    old.evict()
    [new] = ready(run, "worker-1")
    assert (new.name, new.log()) == (old.name, "second\nready\n")
    assert new.address != old.address and new.directory != old.directory
    assert eventually(lambda: lead.exec(["getent", "hosts", new.name]).stdout).split()[0] == new.address


def test_pod_0_comes_back_after_each_fault_and_a_new_pod_has_no_restarts(either):
    run = either.start(pytorch(shell(IDLE), restart=ON_FAILURE, backoffLimit=2))
    for fault in ("evict_for_pressure", "evict", "lose"):
        [old] = ready(run, "worker-0")
        old.kill()
        old.wait_for_log(r"ready\nready")
        getattr(old, fault)()
        if fault == "lose":
            old.evict()
        assert ready(run, "worker-0") != [old]
    assert (run.outcome, run.pod("worker-1").exit_codes) == (None, [])


@pytest.mark.parametrize("kind", ["pytorch", "mpi"])
def test_a_suspended_job_ignores_exits_and_resumes_on_the_same_prefix(isolated, kind):
    task = shell('trap "exit ${STEP:-1}" TERM; echo "$1"; echo ready; sleep 600 & wait')
    names = ["worker-0", "worker-1", *["launcher"] * (kind == "mpi")]
    template = mpi(task, command=["env"]) if kind == "mpi" else pytorch(task)
    run = isolated.start(template, plans=steps(worker_0="0", launcher="0"))
    old = ready(run, *names)
    run.suspend()
    [attempt] = run.execution.attempts
    assert ([pod.exit_codes for pod in old[:2]], isolated.processes()) == ([[0], [1]], [])
    assert attempt.conditions.get("Suspended")
    run.resume()
    new = ready(run, *names)
    assert not set(new) & set(old)
    assert {pod.log() for pod in old + new} == {f"{attempt.output_prefix}\nready\n"}
    eventually(lambda: attempt.conditions.current().kind == "Running" or None)


def test_a_lost_pod_stays_through_a_suspension(cluster):
    run = cluster.start(pytorch(shell(IDLE), restart=ON_FAILURE))
    lost, other = ready(run, "worker-0", "worker-1")
    lost.lose()
    run.suspend()
    run.resume()
    assert ready(run, "worker-1") != [other]
    assert (run.pod("worker-0"), lost.terminating) == (lost, True)


def test_one_pod_cannot_be_suspended(cluster):
    run = cluster.start(shell(IDLE))
    ready(run, "pod")
    with pytest.raises(Refused, match="not running a PyTorchJob"):
        run.suspend()


def test_a_deleted_pod_that_exits_cleanly_in_a_later_second_ends_the_job(cluster):
    run = cluster.start(pytorch(shell(IDLE.replace("exit 143", "sleep 1; exit 0")), restart=ON_FAILURE))
    ready(run, "worker-0", "worker-1")[1].evict()
    assert run.wait().succeeded


def test_an_end_in_the_second_of_restarting_is_hidden_until_the_ttl(make_cluster):
    template = pytorch(shell(IDLE.replace("143", "0")), restart=ON_FAILURE, ttlSecondsAfterFinished=60)
    run = make_cluster(system_retries=0).start(template)
    deleted, other = ready(run, "worker-0", "worker-1")
    conditions, second = run.execution.attempts[0].conditions, int(time.time()) + 1
    conditions.clock = lambda: second
    deleted.evict()
    assert other.ended.wait(60)
    assert (conditions.end.kind, conditions.current().kind, run.outcome) == ("Succeeded", "Restarting", None)
    conditions.clock = lambda: second + 60
    assert (run.wait().error.code, run.outcome.error.origin) == ("ResourceDeletedExternally", "system")


def test_while_a_pod_stays_terminating_each_event_stamps_restarting_anew(cluster):
    run = cluster.start(pytorch(shell(IDLE), workers=3, restart=ON_FAILURE))
    lost, crashing, _ = ready(run, "worker-0", "worker-1", "worker-2")
    conditions = run.execution.attempts[0].conditions
    lost.lose()
    assert conditions.current().kind == "Running"
    lost.mark_terminating()
    first = conditions.get("Restarting")
    crashing.kill()
    eventually(lambda: (again := conditions.get("Restarting")) and again.at > first.at)
    lost.evict()
    eventually(lambda: not conditions.get("Restarting") and run.pod("worker-0") is not lost)


@pytest.mark.parametrize(("aggregation", "winner"), [(False, "Shared"), (True, "Early")])
def test_both_error_file_modes(make_cluster, tmp_path, aggregation, winner):
    files = [error_file(tmp_path, code, at=at) for code, at in [("Shared", 3), ("Late", 2), ("Early", 1)]]
    script = 'mkdir -p "$1"; cd "$1"; cp "$2" error.pb; cp "$3" error-a.pb; cp "$4" error-b.pb; echo "$_F_DES"'
    run = make_cluster(error_aggregation=aggregation).start(pytorch(shell(script, *files), workers=1))
    assert run.wait().error.code == winner
    assert run.pod("worker-0").log().strip() == "Earliest" * aggregation


@pytest.mark.parametrize("job", [pytorch, mpi])
def test_without_its_plugin_a_job_is_one_ordinary_pod(make_cluster, job):
    outcome = make_cluster(plugins=()).start(job(shell('test -z "$PET_RDZV_ENDPOINT" -a ! -e /etc/mpi'))).wait()
    assert (outcome.succeeded, list(outcome.attempts[0].pods)) == (True, ["pod"])


def test_mpi_workers_sleep_without_a_command_and_outlive_the_job(isolated):
    run = isolated.start(mpi(shell("true"), worker={"command": ["echo", "lost"]}))
    assert run.wait().succeeded
    assert run.pod("worker-0").exec(["cat", "/proc/1/cmdline"]).stdout == "sleep\x00365d\x00"


def test_an_mpi_worker_override_is_not_rendered(isolated):
    run = isolated.start(mpi(shell(IDLE), command=["env"], worker={"command": ["echo", "{{.input}}"]}))
    assert run.pod("worker-1").wait_for_log(".+")[0] == "{{.input}}"


@pytest.mark.parametrize("gpus", [0, 1])
def test_the_mpi_launchers_view(isolated, gpus):
    resources = {"limits": [{"name": "GPU", "value": str(gpus)}]}
    template = mpi(shell(IDLE), command=["env"], launcher={"resources": resources})
    run = isolated.start(template, plans={"worker-1": PodPlan(hold=True)})
    launcher, worker = ready(run, "launcher", "worker-0")
    hosts = [launcher.name] * gpus + [worker.name, run.pod("worker-1").name]
    assert launcher.exec(["cat", "/etc/mpi/hostfile"]).stdout == "".join(f"{host} slots=1\n" for host in hosts)
    eventually(lambda: launcher.exec(["/etc/mpi/discover_hosts.sh"]).stdout.split() == [f"{h}:1" for h in hosts[:-1]])
    assert launcher.exec(["printenv", "NVIDIA_VISIBLE_DEVICES"]).stdout == ("" if gpus else "\n")
    assert launcher.exec(["getent", "hosts", worker.name]).returncode != 0
    assert "hostfile" not in worker.exec(["ls", "/etc/mpi"]).stdout


def test_a_failed_mpi_worker_fails_the_job_and_a_finished_one_does_not(isolated):
    plans = {**steps(worker_0="exit 0"), "worker-1": PodPlan(hold=True, env={"STEP": "exit 1"})}
    run = isolated.start(mpi(shell(STEERED), command=["env"]), plans=plans)
    assert run.pod("worker-0").ended.wait(60)
    run.pod("worker-1").release()
    assert "Worker replica failed" in run.wait().error.message


def test_mpi_is_refused_without_isolation(make_cluster):
    assert "Run as root" in make_cluster(isolate=False).start(mpi(shell("true"))).wait().error.message

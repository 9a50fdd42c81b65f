"""Flyte's rules for one task: outcomes, budgets, templates and secrets."""

import pytest
from flyteidl.core.literals_pb2 import LiteralMap

from devcluster import Cluster, PodPlan
from devcluster_tests.shell_tasks import IDLE, error_file, ready, shell

STORE = 'mkdir -p "$1"; cp "$2" "$1/$3"'


@pytest.mark.parametrize(
    ("kind", "origin", "attempts"),
    [
        ("NON_RECOVERABLE", "USER", 1),
        ("NON_RECOVERABLE", "SYSTEM", 1),
        ("RECOVERABLE", "USER", 2),
        ("RECOVERABLE", "SYSTEM", 4),
    ],
)
def test_an_error_file_is_charged_to_its_origins_budget(cluster, tmp_path, kind, origin, attempts):
    outcome = cluster.start(shell(STORE, error_file(tmp_path, "Mine", kind, origin), "error.pb", retries=1)).wait()
    assert (outcome.error.code, outcome.error.origin, len(outcome.attempts)) == ("Mine", origin.lower(), attempts)


def test_a_failed_pods_error_file_is_not_read(cluster, tmp_path):
    outcome = cluster.start(shell(STORE + "; exit 1", error_file(tmp_path, "Mine"), "error.pb")).wait()
    assert (outcome.error.code, outcome.error.origin, len(outcome.attempts)) == ("Interrupted", "system", 4)


def test_system_failures_leave_the_users_retries_alone(cluster):
    outcome = cluster.start(shell('test "$FLYTE_ATTEMPT_NUMBER" -ge 2', retries=1, output=True)).wait()
    assert [attempt.error.code for attempt in outcome.attempts] == ["Interrupted"] * 2 + ["OutputsNotFound"] * 2


def test_an_error_outranks_outputs(cluster, tmp_path):
    script = STORE + '; touch "$1/outputs.pb"'
    outcome = cluster.start(shell(script, error_file(tmp_path, "Mine"), "error.pb", output=True)).wait()
    assert (outcome.error.code, outcome.outputs) == ("Mine", None)


def test_outputs_are_capped(cluster):
    outcome = cluster.start(shell('mkdir -p "$1"; head -c 3000000 /dev/zero > "$1/outputs.pb"', output=True)).wait()
    assert outcome.error.code == "OutputSizeExceeded"


def test_an_error_file_over_the_cap_is_overlooked(cluster):
    assert cluster.start(shell('mkdir -p "$1"; head -c 3000000 /dev/zero > "$1/error.pb"')).wait().succeeded


def test_an_attempt_sees_only_the_checkpoint_prefix_before_it(cluster):
    outcome = cluster.start(shell('echo "$2"; exit 1', "{{.prevCheckpointPrefix}}")).wait()
    seen = [attempt.pods["pod"].log().strip() for attempt in outcome.attempts]
    assert seen == ['""'] + [f"{attempt.raw_output_prefix}/_flytecheckpoints" for attempt in outcome.attempts[:-1]]


def test_templates_and_variables_are_rendered(cluster):
    words = ["{{ .Inputs.n }}", "{{.NAMESPACE}}", "{{.unknown}}", "$(GIVEN)", "$$(GIVEN)", "$(ABSENT)", "a 'b'; c"]
    inputs = LiteralMap(literals={"n": {"scalar": {"primitive": {"integer": 7}}}})
    run = cluster.start(shell('shift; printf "%s\\n" "$@"', *words), inputs, env={"GIVEN": "x"})
    run.wait()
    expected = ["7", "flytesnacks-development", "{{.unknown}}", "x", "$(GIVEN)", "$(ABSENT)", "a 'b'; c"]
    assert run.pod().log().splitlines() == expected


def test_an_oom_kill_is_the_users_and_a_deletion_the_systems(cluster):
    run = cluster.start(shell(IDLE))
    ready(run, "pod")[0].evict()
    run.pod(attempt=1).kill()
    errors = [(attempt.error.code, attempt.error.origin) for attempt in run.wait().attempts]
    assert errors == [("UnexpectedObjectDeletion", "system"), ("OOMKilled", "user")]


def test_a_single_task_execution_ignores_the_tasks_timeout(cluster):
    template = shell("sleep 0.5")
    template.metadata.timeout.FromMilliseconds(1)
    assert cluster.start(template).wait().succeeded


def test_twice_the_nodes_timeout_ends_all_attempts(cluster):
    outcome = cluster.start(shell("true", retries=10), plans={"pod": PodPlan(hold=True)}, node_timeout=0.7).wait()
    assert (outcome.error.code, outcome.error.recoverable) == ("TimeoutExpired", False)
    assert len(outcome.attempts) <= 2


def test_an_abort_allows_the_grace_period_and_then_kills(either):
    script = "trap 'echo asked' TERM; echo ready; while :; do sleep 0.05; done"
    run = either.start(shell(script, terminationGracePeriodSeconds=2))
    [pod] = ready(run, "pod")
    run.abort()
    assert run.wait().error.code == "Aborted"
    assert ("asked" in pod.log(), pod.exit_codes, either.processes()) == (True, [137], [])


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        (shell("true", initContainers=[{"name": "first"}]), "init containers"),
        (shell("true", container={"volumeMounts": [{"name": "claim", "mountPath": "/data"}]}), "emptyDir"),
        (shell("true", "{{.inputs.absent}}"), "no input 'absent'"),
    ],
)
def test_what_cannot_run_is_refused_once(cluster, template, reason):
    outcome = cluster.start(template).wait()
    assert (outcome.error.code, len(outcome.attempts)) == ("Refused", 1)
    assert reason in outcome.error.message


def test_other_task_types_are_refused(cluster):
    template = shell("true")
    template.type = "spark"
    assert "does not run spark" in cluster.start(template).wait().error.message


def test_bad_settings_are_refused(tmp_path):
    with pytest.raises(ValueError, match="Unknown storage"):
        Cluster(tmp_path, storage="gcs")


@pytest.mark.parametrize("isolate", [None, False])
def test_secrets_arrive_as_files_and_variables(make_cluster, isolate):
    cluster = make_cluster(isolate=isolate, secrets={("Db", "User"): "ada", ("db", "word"): "sesame"})
    template = shell('test "$(cat "$FLYTE_SECRETS_DEFAULT_DIR/db/user") $_FSEC_DB_WORD $WORD" = "ada sesame sesame"')
    template.security_context.secrets.add(group="Db", key="User")
    template.security_context.secrets.add(group="db", key="word", mount_requirement="ENV_VAR", env_var="WORD")
    assert cluster.start(template).wait().succeeded
    template.security_context.secrets.add(group="db", key="absent")
    assert "no secret db/absent" in cluster.start(template).wait().error.message


def test_uploads_land_under_their_checksum(cluster, tmp_path):
    (tmp_path / "code.tar.gz").write_bytes(b"")
    uri = cluster.upload(tmp_path / "code.tar.gz")
    assert uri.endswith("/2QOYZWMPACZAJ2MABGMOZ6CCPY======/code.tar.gz")
    assert (cluster.list(uri.rpartition("/")[0]), cluster.read(uri)) == ([uri], b"")

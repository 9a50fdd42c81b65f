"""Real jobs: no secret in anything that is stored, and no port open to the cluster."""

import json
import os

import flytekit
import psutil
import pytest

from flytekitplugins.multigpu import ElasticTorch, SafeHorovod
from harness import needs_root
from toolkit import Gang, count_run, wait_for

SECRETS = {("hub", "token"): "QZX-81f3a97c0e5d42b6", ("db", "key"): "QZX first <line>\nQZX 'second' line"}


def test_no_stored_file_holds_a_secret(jobs):
    def train() -> None:
        secrets = flytekit.current_context().secrets
        values = [secrets.get("hub", "token"), secrets.get("db", "key"), os.environ["WANDB_API_KEY"]]
        os.environ["FETCHED_TOKEN"] = "qzx-set-by-the-rank".upper()
        print(os.environ["FETCHED_TOKEN"], *values, values, json.dumps(values), "." * 495 + values[0], sep="\n")
        flytekit.Deck("settings", f"shown {values[0]}")
        flytekit.Deck.publish()
        if count_run() == 0:
            os.abort()
        raise ValueError(f"refused {values} {os.environ['FETCHED_TOKEN']}, parallelism false " + values[0] * 3000)

    jobs.cluster_options["secrets"] = SECRETS
    requests = [
        flytekit.Secret("hub", "token", mount_requirement=flytekit.Secret.MountType.ENV_VAR),
        flytekit.Secret("db", "key", mount_requirement=flytekit.Secret.MountType.FILE),
    ]
    events = jobs.shared / "events"
    env = {"WANDB_API_KEY": "QZX0a1b2c3d4", "TOKENIZERS_PARALLELISM": "false", "FLYTE_MULTIGPU_EVENTS": str(events)}
    job = jobs.start(
        train,
        ElasticTorch(nnodes=2, max_restarts=1),
        secret_requests=requests,
        env=env,
        enable_deck=True,
        deck_fields=(),
    )
    assert """refused ['***', "***", '***'] ***, parallelism false""" in job.error().message
    uris = job.cluster.list(job.run.execution.attempts[0].output_prefix)
    stored = {"events": events.read_bytes(), **{uri.rpartition("/")[2]: job.cluster.read(uri) for uri in uris}}
    assert {"error.pb", "verdict.json", "multigpu-report.json", "deck.html"} <= set(stored)
    assert b"shown ***" in stored["deck.html"]
    assert [name for name, data in stored.items() if b"QZX" in data] == []
    assert "***" in json.loads(stored["multigpu-report.json"])["rounds"][0]["cause"]["last_output"]


@needs_root
@pytest.mark.slow
def test_a_task_of_one_pod_listens_on_loopback_only(jobs, config):
    def train() -> str:
        Gang().sum()
        print("joined")
        wait_for("done")
        return os.environ["NCCL_SOCKET_IFNAME"]

    job = jobs.start(train, config(nproc_per_node=2))
    job.wait_for_log("] joined", count=2)
    listed = job.pod().exec(["ss", "--no-header", "--listening", "--tcp", "--numeric"]).stdout
    hosts = [line.split()[3].rpartition(":")[0] for line in listed.splitlines()]
    assert hosts and set(hosts) <= {"127.0.0.1", "[::1]"}
    (jobs.shared / "done").touch()
    assert job.result() == "=lo"


def test_a_local_run_of_several_pods_listens_on_loopback_only(jobs):
    def train() -> str:
        gang = Gang()
        gang.sum()
        caller = psutil.Process(int(os.environ["CALLER"]))
        ours = {process.pid for process in caller.children(recursive=True)}
        sockets = [s for s in psutil.net_connections("tcp") if s.pid in ours]
        gang.sum()
        return " ".join(sorted({s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN}))

    task, _ = jobs.define(train, SafeHorovod(nnodes=2), environment={"CALLER": str(os.getpid())})
    assert task() == "127.0.0.1"

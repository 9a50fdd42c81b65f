"""Pods find each other and get the same code, in any order and on any network."""

import json
import os
import shutil
import socket
import sys
import time
from pathlib import Path

import pytest

from devcluster import PodPlan
from flytekitplugins.multigpu import ElasticTorch, HorovodJob, SafeHorovod, Timeouts, Worker
from harness import needs_root
from toolkit import Gang, own_rank, wait_for

HELD = PodPlan(hold=True)


def pod_of_each_rank() -> str:
    return " ".join(Gang().gather(os.environ["HOSTNAME"].rpartition("-")[2]))


@pytest.mark.exhaustive
def test_pods_in_reverse_order_with_pod_0_long_after_the_others(jobs):
    config = SafeHorovod(nnodes=3, timeouts=Timeouts(node_lost=3))
    job = jobs.start(pod_of_each_rank, config, plans={"worker-0": HELD, "worker-1": HELD})
    job.wait_for_log("Code bundle")
    job.pod("worker-1").release()
    job.wait_for_log("This pod leads the job from now on, in term 0")
    job.pod("worker-0").release()
    assert job.result() == "0 1 2"
    assert job.logs().count("Code bundle") == 3


@needs_root
@pytest.mark.exhaustive(except_for=["horovod"])
def test_no_dns_unlike_interfaces_a_decoy_bridge_and_a_taken_port(jobs, config):
    def hostile(interface, hold=False):
        return PodPlan(interface=interface, decoy_bridge=True, dns=False, own_name_is_loopback=True, hold=hold)

    plans = {"worker-0": hostile("ens5"), "worker-1": hostile("net1", hold=True)}
    job = jobs.start(pod_of_each_rank, config(nnodes=2), plans=plans)
    job.wait_for_log("Limits:")
    squat = (
        "import os, socket, time; taken = [socket.create_server(('', port)) for port in (23456, 29400, 29500)]\n"
        "if not os.fork(): os.closerange(0, 3); time.sleep(120)"
    )
    jobs.own_commands.append(squat)
    assert job.pod("worker-0").exec([sys.executable, "-c", squat]).returncode == 0
    job.pod("worker-1").release()
    assert job.result() == "0 1"


@needs_root
@pytest.mark.exhaustive
def test_an_mpi_launcher_waits_for_a_late_worker_and_says_so(jobs):
    job = jobs.start(pod_of_each_rank, HorovodJob(worker=Worker(replicas=2)), plans={"worker-0": HELD})
    job.pod("launcher").wait_for_log(r"Waiting for \S+worker-0 \(no sign of it")
    job.pod("worker-0").release()
    assert job.result() == "0 1"


@needs_root
@pytest.mark.slow
def test_the_startup_limit_names_each_missing_pod_and_its_last_step(jobs):
    config = ElasticTorch(nnodes=3, timeouts=Timeouts(startup=20, node_lost=6))
    job = jobs.start(pod_of_each_rank, config, plans={"*": HELD})
    job.pod("worker-1").disconnect(job.pod("worker-0"))
    job.pod("worker-0").release()
    job.pod("worker-1").release()
    error = job.error()
    assert (error.code, error.recoverable, error.origin) == ("StartupTimeout", True, "system")
    assert f"worker-1: cannot connect from {job.pod('worker-1').address} to the lead" in error.message
    assert "worker-2: no sign of it" in error.message


def test_a_lead_that_never_comes(jobs):
    job = jobs.start(pod_of_each_rank, ElasticTorch(nnodes=3, timeouts=Timeouts(startup=2)), plans={"worker-0": HELD})
    error = job.error()
    assert error.code == "StartupTimeout"
    assert "worker-0: no sign of it" in error.message


@pytest.mark.slow
def test_a_range_starts_without_a_pod_that_misses_the_last_call(jobs):
    config = ElasticTorch(nnodes="1:2", rdzv_configs={"last_call_timeout": 1})
    assert jobs.start(pod_of_each_rank, config, plans={"worker-1": HELD}).result() == "0"


@pytest.mark.exhaustive
def test_one_rank_takes_longer_than_gloos_own_limit_to_load_its_model(jobs):
    def train() -> float:
        time.sleep(33 if own_rank() == 1 else 0)
        return Gang().sum()

    assert jobs.start(train, SafeHorovod(nproc_per_node=2)).result() == 2


def unverifiable_bundle(jobs, code):
    """At an address without Flyte's checksum, so that a change can only be noticed by comparing pods."""
    return shutil.make_archive(str(jobs.shared / "fast0"), "gztar", code)


def test_pods_with_different_code_do_not_start(jobs):
    task, code = jobs.define(pod_of_each_rank, ElasticTorch(nnodes=2))
    job = jobs.launch(task, unverifiable_bundle(jobs, code), plans={"worker-1": HELD})
    job.wait_for_log("Code bundle")
    (code / "new.py").touch()
    unverifiable_bundle(jobs, code)
    job.pod("worker-1").release()
    error = job.error()
    assert error.code == "BundleError"
    assert all(part in error.message.splitlines()[0] for part in ("different code", "worker-0", "worker-1"))
    assert job.rounds() == []


def test_a_replacement_that_finds_the_bundle_changed_does_not_run_it(jobs):
    def train() -> None:
        print("training", Gang().sum())
        wait_for("never")

    job = jobs.start(train, ElasticTorch(nnodes=2))
    job.wait_for_log("] training", count=2)
    other_code = jobs.upload(jobs.define(pod_of_each_rank, ElasticTorch())[1])
    jobs.cluster.write(job.bundle_uri, jobs.cluster.read(other_code))
    job.pod("worker-1").evict()
    error = job.error()
    assert (error.code, error.origin) == ("BundleError", "system")
    assert "MD5" in error.message
    assert len(job.rounds()) == 1


def test_a_bad_archive_is_not_retried(jobs):
    task, _ = jobs.define(pod_of_each_rank, SafeHorovod(nnodes=2))
    (archive := jobs.shared / "fast0.tar.gz").write_text("not gzip")
    error = jobs.launch(task, jobs.cluster.upload(archive)).error()
    assert (error.code, error.recoverable, error.origin) == ("BundleError", False, "system")


@pytest.mark.parametrize("module", ["helpers", "tqdm"], ids=["forked", "a name that the fork server has loaded"])
@pytest.mark.exhaustive(except_for=["forked"])
def test_the_bundles_modules_win_over_older_copies(jobs, module):
    def versions(module: str) -> str:
        return Gang().gather_json(__import__(module).VERSION)

    (jobs.shared / "helpers.py").write_text("VERSION = 'old'")
    job = jobs.start(
        versions,
        ElasticTorch(nproc_per_node=2),
        {"module": module},
        files={f"{module}.py": "VERSION = 'new'"},
        env={"PYTHONPATH": str(jobs.shared)},
        destination="~/not/yet/there",
    )
    assert json.loads(job.result()) == ["new", "new"]
    assert ("start afresh" in job.logs()) == (module == "tqdm")


def test_junk_and_strangers_on_the_control_port_do_no_harm(jobs):
    jobs.cluster_options["isolate"] = False
    job = jobs.start(pod_of_each_rank, ElasticTorch(nnodes=2), plans={"worker-1": HELD})
    job.wait_for_log("Code bundle")
    job.wait_for_log("Listening for")
    prefix = job.run.execution.attempts[0].output_prefix.removeprefix("file://")
    record = json.loads(Path(prefix, "_multigpu-v1", "lead.json").read_text())["body"]
    hello = {"index": 1, "name": "stale", "incarnation": "x", "address": "", "lead_address": "", "proof": "é"}
    for junk in (
        b"GET / HTTP/1.1\r\n\r\n",
        b"x" * 5000,  # With no end of the line, it is refused only for its size.
        b"x" * (6 << 20),
        b"[" * 100_000 + b"\n",
        b'{"kind": "Verdict", "body": {}}\n',
        json.dumps({"kind": "Hello", "body": hello}).encode() + b"\n",
    ):
        with socket.create_connection(("127.0.0.1", record["port"]), timeout=20) as connection:
            try:
                connection.sendall(junk)
                assert connection.recv(1) == b""
            except ConnectionError:
                pass
    with socket.create_connection(("127.0.0.1", record["port"])):  # And one that says nothing.
        job.pod("worker-1").release()
        assert job.result() == "0 1"
    assert record["token"] not in job.logs()

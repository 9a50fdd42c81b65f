"""Reports and decks of real jobs, against the faults that were put into them."""

import json
import os
import signal
import socket
import time

import pytest
from click.testing import CliRunner
from flytekit import Deck

from devcluster.waiting import wait_until
from flytekitplugins.multigpu import ElasticTorch, Guarded, SafeHorovod, Timeouts, checkpoints
from flytekitplugins.multigpu.cli import main
from registration import serialize
from toolkit import Gang, count_run, shared

# Ranks are looked at twenty times a second, in place of once.
WATCHFUL = {"FLYTE_MULTIGPU_TIMEOUT_NODE_LOST": "0.4"}


def of_kind(report, kind):
    return [event for event in report["events"] if event["kind"] == kind]


@pytest.fixture
def statsd():
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 0))
        server.setblocking(False)
        yield server


@pytest.mark.slow
def test_a_crash_that_was_survived_is_in_the_report_the_lines_the_counters_and_the_deck(jobs, stored, statsd):
    def train() -> int:
        gang, run = Gang(), count_run()
        if checkpoints.latest() is None:
            state = checkpoints.scratch_dir() / f"state-{gang.rank}"
            state.write_text("seven")
            checkpoints.save(state, step=7)
            while "checkpoint_saved" not in shared("events").read_text():
                time.sleep(0.05)
        if gang.rank == 1 and run == 0:
            print("my last words")
            os.kill(os.getpid(), signal.SIGKILL)
        Deck("mine", "<p>the user's own</p>")
        return int(gang.sum())

    env = {
        "FLYTE_MULTIGPU_EVENTS": str(jobs.shared / "events"),
        "FLYTE_SECRETS_HOST": "127.0.0.1",
        "FLYTE_SECRETS_PORT": str(statsd.getsockname()[1]),
    }
    jobs.cluster_options["isolate"] = False  # So that the pods reach the statsd socket.
    job = jobs.start(train, ElasticTorch(nnodes=2), env=env, enable_deck=True, deck_fields=())
    assert job.result() == 2
    report, deck = stored(job)

    assert (report["outcome"], report["verdict"], report["complete"]) == ("succeeded", None, True)
    story = [event["kind"] for event in report["events"] if event["kind"] not in ("pod_joined", "pod_ready", "warning")]
    assert [kind for kind in story if kind != "round_running"] == [
        *("round_started", "checkpoint_saved", "fault", "round_started", "checkpoint_resumed", "verdict")
    ]
    (fault,) = of_kind(report, "fault")
    assert (fault["code"], fault["rank"], fault["pod"]) == ("RankCrashed", 1, report["pods"][1]["name"])
    first, second = report["rounds"]
    assert (first["cause"]["culprits"], first["last_checkpoint_step"], second["resumed_step"]) == ([1], 7, 7)
    assert "my last words" in first["cause"]["last_output"]
    assert first["seconds_to_recover"] == pytest.approx(second["running"] - first["ended"], abs=0.01)
    usage = report["rank_seconds"]
    assert usage["lost"] == pytest.approx(2 * (second["began"] - first["last_checkpoint"]), abs=0.01)
    assert 0 < usage["useful"] < usage["held"] - usage["lost"]
    for pod in report["pods"]:
        assert {"fetching the code", "running its health checks", "ready"} <= {p["name"] for p in pod["phases"]}
        assert {"name": "matmul", "status": "pass", "reason": ""} in pod["checks"]

    lines = [json.loads(line) for line in (jobs.shared / "events").read_text().splitlines()]
    assert [{key: line[key] for key in fault} for line in lines] == report["events"]

    counted = []
    with pytest.raises(BlockingIOError):
        while True:
            counted.append(statsd.recv(1000).decode().partition(".multigpu.")[2])
    assert {"attempts.succeeded:1|c", "faults.RankCrashed:1|c", "restarts:1|c"} <= set(counted)
    assert len(counted) == len(set(counted))

    assert deck.index("<p>the user's own</p>") < deck.index("Every rank finished, after 1 restart in place")
    prefix = job.run.execution.attempts[-1].output_prefix
    assert f"The report: {prefix}/multigpu-report.json" in job.logs()


def test_a_hang_has_a_deck_though_the_task_asked_for_none(jobs, stored, tmp_path):
    def train() -> None:
        gang = Gang()
        gang.sum()
        if gang.rank == 1:
            print("<script>from a log</script>")
            time.sleep(600)  # the culprit's line
        gang.sum()

    config = SafeHorovod(nproc_per_node=3, max_restarts=0, timeouts=Timeouts(hang=3))
    job = jobs.start(train, config, env={"NODE_NAME": "<i>node</i>", "FLYTE_MULTIGPU_EVENTS": "stdout"})
    error = job.error()
    report, deck = stored(job)
    assert serialize(job.task).metadata.generates_deck.value and not job.task.enable_deck
    verdict = report["verdict"]
    assert (verdict["code"], verdict["culprits"], verdict["waiters"]) == ("RankHung", [1], [0, 2])
    assert error.message.startswith(verdict["summary"])
    assert [stack["ranks"] for stack in verdict["stacks"]] == [[1], [0, 2]]
    assert report["rounds"][0]["seconds_to_detect"] >= 3
    assert "&lt;script&gt;from a log" in deck and "&lt;i&gt;node" in deck and "<script" not in deck
    assert '<i class="culprit" title="rank 1">' in deck
    assert job.logs().count('"kind":"verdict"') == 1

    (tmp_path / "multigpu-report.json").write_text(json.dumps(report))
    shown = CliRunner().invoke(main, ["report", str(tmp_path)]).output
    assert shown.startswith(f"RankHung: {verdict['summary']}") and "To blame: rank 1" in shown


def test_a_failed_check_is_reported_though_no_rank_ran(jobs, stored):
    def train() -> None:
        pass

    checks = {"mine.py": "def mounted():\n    raise OSError('<b>no data set</b>')\n"}
    job = jobs.start(train, Guarded(), files=checks, env={"FLYTE_MULTIGPU_HEALTH_CHECKS": "mine:mounted"})
    assert job.error().code == "NodeCheckFailed"
    report, deck = stored(job)
    assert [event["code"] for event in of_kind(report, "check_failed")] == ["mine:mounted"]
    assert (report["rounds"], report["pods"][0]["fate"]) == ([], "left_out")
    assert "&lt;b&gt;no data set" in deck and "<b>no" not in deck


def test_report_only_says_what_it_would_have_killed(jobs, stored):
    def train() -> None:
        seen = shared("events")
        while "would_have_killed" not in seen.read_text():
            time.sleep(1)

    config = Guarded(report_only=True, timeouts=Timeouts(idle=2))
    job = jobs.start(train, config, env={"FLYTE_MULTIGPU_EVENTS": str(jobs.shared / "events")})
    job.result()
    report, deck = stored(job)
    assert (report["outcome"], of_kind(report, "fault")) == ("succeeded", [])
    assert report["rounds"][0]["would_have_killed"]["code"] == "RankHung"
    assert "What report_only left alone" in deck


@pytest.mark.slow
def test_one_report_spans_a_lost_lead_and_a_suspension(jobs, stored):
    def train() -> None:
        if not shared("resumed").exists():
            print("training")
            time.sleep(600)

    def so_far(rounds):
        report = json.loads(job.cluster.read(f"{prefix}/multigpu-report-so-far.json"))
        return report if len(report["rounds"]) == rounds else None

    job = jobs.start(train, ElasticTorch(nnodes="1:2", timeouts=Timeouts(node_lost=5), skip_checks=["*"]))
    job.wait_for_log("training", 2)
    prefix = job.run.execution.attempts[0].output_prefix
    wait_until(lambda: any("so-far" in uri for uri in job.cluster.list(prefix)) or None, 60, job.logs)
    wait_until(lambda: so_far(1), 60, job.logs)
    job.pod("worker-0").lose()
    assert wait_until(lambda: so_far(2), 120, job.logs)["term"] == 1
    job.run.suspend()
    (jobs.shared / "resumed").touch()
    job.run.resume()
    job.result()
    report, deck = stored(job)
    assert [each["cause"] and each["cause"]["code"] for each in report["rounds"]] == ["NodeLost", "Preempted", None]
    assert [pod["fate"] for pod in report["pods"]][:3] == ["lost", "preempted", "stayed"]
    assert (report["complete"], len(of_kind(report, "lead_changed")), len(of_kind(report, "verdict"))) == (True, 2, 1)
    assert "after 2 restarts in place" in deck


def test_a_report_that_cannot_be_stored_costs_only_a_warning(jobs, capfd):
    def train() -> int:
        import flytekit

        os.makedirs(f"{flytekit.current_context().output_metadata_prefix}/deck.html/in-the-way")
        return 7

    task, _ = jobs.define(train, Guarded(), environment={"FLYTE_MULTIGPU_EVENTS": "/nowhere/events"})
    assert task() == 7
    logged = capfd.readouterr().err
    assert "its deck could not be stored" in logged and "No more events will be written" in logged


@pytest.mark.parametrize("config", [ElasticTorch, SafeHorovod], ids=["ddp", "horovod"])
@pytest.mark.exhaustive
def test_of_four_ranks_the_one_that_is_slower_by_a_third_is_named_and_equal_ones_are_not(jobs, stored, config):
    def train() -> None:
        import torch

        gang, network = Gang(), torch.nn.Linear(2, 2)
        if not gang.on_horovod:
            network = torch.nn.parallel.DistributedDataParallel(network)

        def step(seconds):
            time.sleep(seconds)
            network(torch.ones(2)).sum().backward()
            if gang.on_horovod:
                gang.sum()

        for _ in range(30):
            step(0.45)
        if gang.rank == 0:
            shared("after-equal-ranks").write_text(shared("events").read_text())
        for number in range(300):
            step(0.6 if gang.rank == 2 else 0.45)
            if number % 4 == 0 and gang.sum("straggler" in shared("events").read_text()):
                return

    env = {**WATCHFUL, "FLYTE_MULTIGPU_EVENTS": str(jobs.shared / "events")}
    job = jobs.start(train, config(nproc_per_node=4), env=env)
    job.result()
    report, deck = stored(job)
    assert "straggler" not in (jobs.shared / "after-equal-ranks").read_text()
    assert [straggler["rank"] for straggler in report["rounds"][0]["stragglers"]] == [2]
    assert "WARNING: rank 2 on pod" in job.logs() and '<i class="slow" title="rank 2">' in deck
    assert len(report["rounds"]) == 1

"""The report over changes of lead, suspensions and very many rounds."""

import json
from pathlib import Path

import jsonschema
import pytest

from flytekitplugins.multigpu.protocol import actions
from flytekitplugins.multigpu.protocol import messages as m
from flytekitplugins.multigpu.protocol.failure import Failure
from flytekitplugins.multigpu.report.core import counters, deck, model, publishing, terminal
from flytekitplugins.multigpu.report.core.observer import Observer
from flytekitplugins.multigpu.report.core.schema import schema

CRASH = Failure("RankCrashed", "rank 0 crashed.", restartable=True, rank=0, pod="pod-0")
LOST = Failure("NodeLost", "pod pod-0, the job's lead, was lost.", pod="pod-0")
PREEMPTED = Failure("Preempted", "pod pod-0 got SIGTERM.", pod="pod-0")
RELEASED = Path(__file__).parents[1] / "release/b55f36b/success/multigpu-report.json"


class Lead:
    """Times are those of the wall clock."""

    def __init__(self, started, term=0):
        self.started = started
        blank = model.Report(1, "0", "train", "run", started, 0.0, "running", term=term)
        self.streamed = []
        self.observer = Observer(blank, self.streamed.append)

    def succeeds(self, at, reason, last_contact=None, last_round=-1):
        self.observer.took_over(at - self.started, "pod-1", last_contact and last_contact - self.started, last_round)
        return self.decides(at, actions.Diagnosed(reason))

    def hears(self, at, index, message):
        self.observer.heard(at - self.started, index, message)
        return self

    def decides(self, at, action):
        self.observer.decided(at - self.started, action)
        return self

    def meets(self, at, *runs):
        for run in runs:
            index = int(run[0])
            self.hears(at, index, m.Hello(index, f"pod-{index}", run, "", "")).hears(at, index, m.Ready(1))
        return self

    def opens(self, at, number, *indexes):
        assignments = tuple(m.PodAssignment(index, f"pod-{index}", "", n, 1) for n, index in enumerate(indexes))
        return self.decides(at, actions.Send(0, m.Open(number, "", assignments)))

    def inherits(self, at, report):
        self.observer.continue_from(at - self.started, model.load(model.dump(report).encode()))
        return self

    def report(self, at):
        return self.observer.report(at - self.started)

    def ends(self, at, failure=None):
        return self.observer.conclude(at - self.started, m.Verdict(failure))


def first_lead():
    return Lead(1000.0).meets(1000, "0a", "1a", "2a").opens(1010, 0, 0, 1).hears(1100, 0, m.Progressed(5))


@pytest.mark.parametrize("is_read_late", [False, True])
def test_a_survivor_continues_the_report_and_closes_the_open_round(is_read_late):
    stored = first_lead().report(1101)
    lead = Lead(1003.0, term=1).meets(1003, "1a").succeeds(1150, LOST, last_contact=1120)
    if not is_read_late:
        lead.inherits(1150, stored)
    lead.meets(1151, "2a").opens(1160, 3, 1, 2).hears(1161, 1, m.Resumed(5))
    if is_read_late:
        lead.inherits(1162, stored)
    report = lead.ends(1200)
    rounds = [(round.number, round.began, round.ended, round.pods) for round in report.rounds]
    assert rounds == [(0, 10, 120, (0, 1)), (3, 160, 200, (1, 2))]
    assert (report.restarts, report.faults, report.term) == (1, {"NodeLost": 1}, 1)
    assert [(pod.fate, pod.joined, pod.left) for pod in report.pods] == [("lost", 0, 120), *[("stayed", 0, None)] * 2]
    assert report.rank_seconds == model.Usage(useful=2 * (90 + 40), lost=2 * 60, held=120 + 2 * 200)
    kinds = [event.kind for event in report.events if event.kind not in ("pod_joined", "pod_ready")]
    assert kinds == ["checkpoint_saved", "pod_lost", "fault", "lead_changed", "checkpoint_resumed", "verdict"]
    assert [event.code for event in lead.streamed if event.kind in ("fault", "checkpoint_saved")] == ["NodeLost"]
    jsonschema.validate(json.loads(model.dump(report)), schema())


def resumed(stored, started=5000.0):
    lead = Lead(started, term=1).meets(started, "0b", "1b").succeeds(started + 5, PREEMPTED)
    return lead.inherits(started + 5, stored).opens(started + 10, 1, 0, 1).hears(started + 11, 0, m.Resumed(5))


def test_a_suspended_job_runs_again_and_its_pause_costs_no_gpu_time():
    lead = resumed(first_lead().ends(1120, PREEMPTED))
    running = lead.report(5020)
    assert (running.outcome, running.verdict, running.started) == ("running", None, 1000)
    report = lead.ends(5050)
    assert (report.seconds, report.rounds[0].paused, report.rounds[0].seconds_to_recover) == (4050, 3880, 10)
    assert report.rank_seconds == model.Usage(useful=2 * (90 + 40), lost=2 * 30, held=3 * 120 + 2 * 50)
    assert [pod.fate for pod in report.pods] == ["preempted"] * 3 + ["stayed"] * 2
    assert [event.code for event in report.events if event.kind == "verdict"] == [""]
    assert terminal.text(report).startswith("Succeeded: Every rank finished, after 1 restart in place (Preempted).")


def test_a_clock_that_is_behind_does_not_turn_time_back():
    report = resumed(first_lead().ends(1120, PREEMPTED), started=900.0).ends(950)
    assert [(round.began, round.ended) for round in report.rounds] == [(10, 120), (125, 165)]


def test_the_report_of_an_earlier_release_follows_the_schema_and_can_be_continued():
    jsonschema.validate(json.loads(RELEASED.read_text()), schema())
    earlier = model.load(RELEASED.read_bytes())
    report = resumed(earlier, started=earlier.started + 1000).ends(earlier.started + 1050)
    assert len(report.rounds) == len(earlier.rounds) + 1 and deck.page(report)


def test_only_the_latest_lead_is_stored_and_its_round_withdraws_a_provisional_report(tmp_path):
    def publish(report, occasion, term=None):
        publishing.publish(str(tmp_path), publishing.order_for(report, occasion, term))

    def stored():
        files = sorted(tmp_path.glob("*.json"))
        return [(report.outcome, report.term) for report in (model.load(file.read_bytes()) for file in files)]

    old = first_lead()
    publish(old.report(1101), "running")
    publish(old.ends(1120, PREEMPTED), "ended", 0)
    new = resumed(publishing.unpacked(publishing.fetch(str(tmp_path))))
    publish(new.report(5005), "running")
    assert stored() == [("running", 1), ("failed", 0)]
    publish(new.report(5020), "running-again")
    assert b"verdict running" in (tmp_path / "deck.html").read_bytes()
    publish(old.report(5030), "running")
    publish(old.ends(5030, PREEMPTED), "ended-again", 0)
    publish(Lead(1000.0).ends(5030, PREEMPTED), "ended-without-lead", 0)
    assert stored() == [("running", 1)]
    publish(new.ends(5050), "ended")
    assert stored() == [("running", 1), ("succeeded", 1)]


def test_what_was_counted_before_a_suspension_is_not_counted_again(monkeypatch):
    sent = []
    stats = type("Stats", (), {"incr": lambda _, name, count=1: sent.append((name, count)), "timing": lambda *_: None})
    monkeypatch.setattr(type(counters.workload()), "statsd", lambda *_: stats())
    totals = counters.send(stored := first_lead().ends(1120, PREEMPTED), {})
    counters.send(resumed(stored).ends(5050), totals)
    counted = [each for each in sent if each[0].startswith(("faults", "restarts"))]
    assert counted == [("faults.Preempted", 1), ("restarts", 1)]


def test_a_round_that_stops_to_grow_is_no_fault():
    growing = actions.Diagnosed(Failure("Growing", "the world grows.", charged=False))
    lead = first_lead().decides(1101, growing).decides(1102, growing).opens(1105, 1, 0, 1, 2)
    report = lead.hears(1106, 0, m.Resumed(5)).ends(1115)
    assert (report.faults, report.rounds[0].grew, report.rank_seconds.lost) == ({}, True, 2 * 5)
    assert [event.kind for event in report.events if event.kind in ("fault", "world_grows")] == ["world_grows"]
    assert "1 restart in place (to grow)" in terminal.text(report)


def test_a_thousand_rounds_on_ever_new_pods_keep_their_totals_in_a_report_of_one_size():
    lead, sizes = Lead(0.0).meets(0, "0a"), {}
    for number in range(1000):
        at = 10 * number
        lead.meets(at, f"1-{number}").opens(at, number, 0, 1).hears(at, 0, m.Resumed(number))
        lead.hears(at + 6, 0, m.Progressed(number + 1)).decides(at + 8, actions.Diagnosed(CRASH))
        lead.decides(at + 8, actions.PodGone(1, "its connection closed"))
        if number in (499, 999):
            sizes[number] = len(model.dump(report := lead.report(at + 10)))
    assert sizes[999] < 1.02 * sizes[499]
    assert (report.restarts, report.faults) == (999, {"RankCrashed": 1000})
    assert report.rank_seconds == model.Usage(useful=2 * 6000, lost=2 * 4000, held=10_000 + 8000)
    assert [report.pods[position].incarnation for position in report.rounds[-1].pods] == ["0a", "1-999"]


def test_a_lead_that_is_lost_before_it_has_stored_its_last_round_is_in_the_report():
    first = Lead(0.0).meets(1, "0a", "1a").opens(2, 0, 0, 1).decides(5, actions.Diagnosed(CRASH))
    second = Lead(0.5, term=1).succeeds(10, LOST, last_contact=7, last_round=1).meets(10, "1a").opens(11, 3, 1)
    second.inherits(11, first.observer.report(6))
    rounds = second.observer.report(12).rounds
    assert [(each.number, each.cause and each.cause.code) for each in rounds] == [
        (0, "RankCrashed"),
        (1, "NodeLost"),
        (3, None),
    ]

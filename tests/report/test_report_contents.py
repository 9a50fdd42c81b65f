"""The report and its deck, from the real coordinator on a virtual clock."""

import json
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import jsonschema
import pytest
from click.testing import CliRunner
from flytekit.deck.deck import get_deck_template

from flytekitplugins.multigpu import ElasticTorch
from flytekitplugins.multigpu.cli import main
from flytekitplugins.multigpu.protocol import messages as m
from flytekitplugins.multigpu.protocol.failure import Failure
from flytekitplugins.multigpu.report.agent.safety import harmless
from flytekitplugins.multigpu.report.core import deck, model, terminal
from flytekitplugins.multigpu.report.core.schema import schema
from observed import Observed

CRASH = Failure("RankCrashed", "rank 0 crashed.", restartable=True, rank=0, pod="job-worker-0")


class Page(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(page.decode())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def succeeded():
    job = Observed(ElasticTorch()).begin()
    job.finish_ranks()
    return job.report()


def test_the_published_schema_is_current_and_can_refuse():
    published = json.loads((Path(__file__).parents[2] / "docs/report.schema.json").read_text())
    assert published == schema(), "Run: flyte-multigpu report --schema > docs/report.schema.json"
    document = json.loads(model.dump(succeeded()))
    jsonschema.validate(document, published)
    document["events"][0]["kind"] = "unheard of"
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(document, published)


@pytest.mark.parametrize(("resumes", "useful", "lost"), [(True, 150, 20), (False, 50, 120)])
def test_a_checkpoint_keeps_work_only_if_the_next_round_resumes_from_it(resumes, useful, lost):
    job = Observed(ElasticTorch(nnodes=2, nproc_per_node=4, spares=1)).begin()
    job.run_for(100)
    job.pods[0].say(m.Progressed(5))
    job.run_for(20)
    job.pods[0].say(m.RoundFailed(0, CRASH))
    job.settle()
    if resumes:
        job.pods[1].say(m.Resumed(5))
    job.run_for(50)
    job.finish_ranks()
    report = job.report()
    assert report.gpu_seconds == model.Usage(8 * useful, 8 * lost, held=12 * 170)
    assert (report.rounds[0].checkpoint_age, len(report.pods[2].gpus)) == (20, 4)


def test_a_silent_pod_and_one_that_starts_again_are_both_lost_once():
    job = Observed(ElasticTorch(nnodes=2, spares=1)).begin()
    job.pods[1].cut_off = True
    job.run_until(lambda: 1 in job.starts)
    job.arrive(2)
    job.run_until(lambda: 2 in job.starts)
    job.finish_ranks()
    report = job.report()
    assert [(pod.index, pod.fate) for pod in report.pods] == [(0, "stayed"), (1, "lost"), (2, "lost"), (2, "stayed")]
    assert [round.seconds_to_detect for round in report.rounds] == [31, 0, None]
    assert [round.pods for round in report.rounds] == [(0, 1), (0, 2), (0, 3)]


def test_a_bystander_is_not_marked_as_the_culprit():
    job = Observed(ElasticTorch(nproc_per_node=2)).begin()
    job.finish_rank(job.pods[0])
    job.pods[0].say(m.RoundFailed(0, replace(CRASH, role="bystander")))
    report = job.report()
    assert (report.verdict.culprits, report.rounds[0].finished) == ((), (1,))


def test_a_thousand_pods_and_endless_checkpoints_give_a_small_report_that_keeps_its_fault():
    job = Observed(ElasticTorch(nnodes=1000, nproc_per_node=8, max_restarts=0)).begin()
    for step in range(5000):
        job.observer.heard(job.now, 0, m.Progressed(step))
    job.hang(culprit=7003)
    report = job.report()
    page, data = deck.page(report), model.dump(report).encode()
    assert len(data) < 1_000_000 and len(page) < 600_000 and len(terminal.text(report)) < 5000
    assert model.load(data) == report and report.events_dropped > 5000
    assert [event.code for event in report.events if event.kind == "fault"] == ["RankHung"]
    assert [len(stack.ranks) for stack in report.verdict.stacks] == [1, 7999]
    assert page.count(b'<i class="culprit"') == 1 and b'<div class="name" title="job-worker-875' in page


def test_markup_in_an_exception_a_log_line_and_a_host_name_stays_text():
    evil = '</pre></div><img src=x onerror="alert(1)"><!--/multigpu-deck--> &amp; \x1b[31m\udcff'
    job = Observed(ElasticTorch(nproc_per_node=2, max_restarts=0)).begin()
    job.hang(culprit=1, output=f"log {evil}")
    report = job.report()
    plain = Page(deck.page(report))
    report.pods[0].name, report.pods[0].node = f"pod {evil}", f"host {evil}"
    report.verdict.summary = report.rounds[0].cause.summary = f"exception {evil}"
    report.verdict.stacks[0].text = f"stack {evil}"
    page = Page(deck.page(report))
    assert (set(page.tags), page.attributes) == (set(plain.tags), plain.attributes)
    assert {"script", "img", "link"}.isdisjoint(page.tags) and {"src", "href"}.isdisjoint(page.attributes)
    for place in ("log", "pod", "host", "exception", "stack"):
        assert f"{place} {evil.partition(chr(27))[0]}" in page.text
    assert "\x1b" not in terminal.text(report).encode().decode()


@pytest.mark.parametrize("has_failed", [False, True])
def test_the_users_decks_stay_intact_however_often_ours_is_written(has_failed):
    tab, pane = '<li onclick="handleLinkClick(this)">mine</li>', "<div><ul><li>é</li></ul><div>mine</div></div>"
    theirs = get_deck_template().substitute(NAV_HTML=tab, BODY_HTML=pane).encode()
    report = replace(succeeded(), verdict=model.Cause.of(CRASH) if has_failed else None)
    both = deck.beside(theirs, report)
    assert deck.beside(both, report) == both and deck._OURS.sub(b"", both) == theirs
    assert (both.index(b">Multi-GPU</li>") < both.index(tab.encode())) == has_failed
    assert (both.index(b'class="multigpu"') < both.index(pane.encode())) == has_failed
    assert both.index(b'class="multigpu"') < both.index(b"</body>")
    assert deck.beside(b"<p>another layout</p>", report).startswith(b"<p>another layout</p><!--")
    assert deck.beside(deck.page(report), report) == deck.page(report)


def test_the_command_finds_a_report_and_shows_it_in_each_format(tmp_path):
    report = succeeded()

    def show(place, *options):
        return CliRunner().invoke(main, ["report", str(place), *options])

    assert "There is no report at" in show(tmp_path).output
    (tmp_path / model.RUNNING_FILE_NAME).write_text(model.dump(replace(report, outcome="running")))
    assert show(tmp_path).output.startswith("Running: There was no verdict yet")
    (file := tmp_path / model.FILE_NAME).write_text(model.dump(report))
    for place in (tmp_path, file, file.as_uri(), tmp_path / "deck.html"):
        assert show(place).output.startswith("Succeeded: Every rank finished.")
    assert model.load(show(file, "--format", "json").stdout_bytes) == report
    assert json.loads(show(file, "--format", "jsonl").output.splitlines()[-1])["kind"] == "verdict"
    show(file, "--format", "html", "-o", str(tmp_path / "page.html"))
    assert (tmp_path / "page.html").read_bytes() == deck.page(report)
    for text, complaint in {"[": "not a report", '{"version": 2}': "Upgrade", '{"version": 1}': "schema"}.items():
        file.write_text(text)
        assert (show(file).exit_code, complaint in show(file).output) == (1, True)


def test_a_fault_in_a_hook_is_logged_once_and_goes_no_further(monkeypatch):
    warnings = []
    monkeypatch.setattr("flytekitplugins.multigpu.system.logs.log.warning", warnings.append)
    hook = harmless(lambda: 1 / 0)
    assert (hook(), hook(), len(warnings)) == (None, None, 1)

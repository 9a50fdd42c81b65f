"""The report as one page, with no script and nothing to fetch, and its place beside the user's own decks."""

from __future__ import annotations

import re

from . import charts, wording
from .markup import Html, join, tag
from .model import Cause, Report

_BEGIN, _END = b"<!--multigpu-deck-->", b"<!--/multigpu-deck-->"
_OURS = re.compile(re.escape(_BEGIN) + b".*?" + re.escape(_END), re.DOTALL)
_TABS, _PANES = b'<ul id="flyte-frame-tabs">', b'<div id="flyte-frame-container">'
_TAB = b'<li onclick="handleLinkClick(this)">Multi-GPU</li>'
# Each rule is under one class, since the page may be shared with the user's decks.
_STYLE = """
&{font:14px/1.45 system-ui,sans-serif;color:#1c2330;background:#fff;max-width:1080px;margin:0 auto;padding:12px}
& h1{font-size:18px;line-height:1.35;margin:4px 0 6px} & h2{font-size:15px;margin:20px 0 8px} & p{margin:4px 0}
& h1,& p,& td{overflow-wrap:anywhere} & small,& .note,& th{color:#596273;font-size:12px}
& .verdict{border-left:5px solid #1f8a4c;background:#f0f9f3;padding:10px 16px}
& .verdict.failed{border-color:#c92a2a;background:#fdf3f2} & .verdict.running{border-color:#3b76c4;background:#f1f6fc}
& .figures{display:flex;flex-wrap:wrap;gap:6px 36px;margin-top:12px} & .figures strong{display:block;font-size:17px}
& pre,& code{font:12px/1.45 ui-monospace,monospace} & summary{cursor:pointer;font-weight:600;margin-top:8px}
& pre{background:#f5f6f8;padding:8px 12px;margin:4px 0;white-space:pre-wrap;overflow-wrap:anywhere;
max-height:26em;overflow:auto}
& table{border-collapse:collapse;width:100%} & td:first-child,& td:nth-child(2){min-width:5em}
& td,& th{text-align:left;vertical-align:top;padding:3px 14px 3px 0;border-bottom:1px solid #e4e7ec}
& tr.fail{color:#c92a2a} & tr.warn{color:#8a5a00}
& .row{display:grid;grid-template-columns:minmax(0,1fr) 3fr;gap:10px;align-items:center;margin:3px 0}
& .name{font-size:12px;overflow-wrap:anywhere} & .name small{margin-left:6px}
& .track{position:relative;height:20px}
& .track span{position:absolute;height:100%;min-width:2px;overflow:hidden;white-space:nowrap;font-size:11px;
line-height:20px;text-indent:5px;color:#fff}
& .axis{display:flex;justify-content:space-between;border-top:1px solid #c6ccd6;font-size:11px;color:#596273}
& .setup{background:#aab4c4} & .unpack{background:#8a63c9} & .checks{background:#1aa3a3} & .idle{background:#eceef2}
& .round,& .done{background:#2b8a57} & .undone,& .waiter{background:#3b76c4} & .slow{background:#c77700}
& .mark,& .culprit{background:#d6231f} & .other{background:#7c8698}
& .track .mark{min-width:5px;margin-left:-3px;top:-2px;height:24px;outline:1px solid #fff}
& .key{display:flex;flex-wrap:wrap;gap:2px 16px;font-size:12px;color:#596273;margin-top:6px}
& .key b{display:inline-block;width:10px;height:10px;margin-right:5px}
& .grid{display:flex;flex-wrap:wrap;gap:8px 16px} & .cells{display:flex;flex-wrap:wrap;gap:3px}
& .cells i{width:32px;height:32px;line-height:32px;text-align:center;font-style:normal;color:#fff;border-radius:3px}
& .dense{gap:5px 8px} & .dense .cells{gap:1px} & .dense i{width:10px;height:10px;border-radius:0}
& .cells .culprit{outline:2px solid #1c2330;font-weight:700;position:relative}
""".replace("&", ".multigpu")


def page(report: Report) -> bytes:
    head = Html('<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">')
    title = tag("title", f"{wording.status(report)}: {report.task}")
    return b"<!doctype html>" + _marked(tag("html", tag("head", head, title), tag("body", _body(report)), lang="en"))


def beside(existing: bytes, report: Report) -> bytes:
    """Adds a tab to the task's own page, and changes none of its bytes. An earlier report there is replaced."""
    theirs = _OURS.sub(b"", existing)
    if theirs.strip() in (b"", b"<!doctype html>"):
        return page(report)
    pane, tab = _marked(tag("div", _body(report))), _BEGIN + _TAB + _END
    tabs, panes = theirs.find(_TABS), theirs.find(_PANES)
    if not 0 <= tabs < panes:
        return theirs + pane
    if report.verdict:  # The first tab is the one that opens.
        tab_at, pane_at = tabs + len(_TABS), panes + len(_PANES)
    else:
        tab_at, pane_at = theirs.find(b"</ul>", tabs), theirs.rfind(b"</div>")
    return theirs[:tab_at] + tab + theirs[tab_at:pane_at] + pane + theirs[pane_at:]


def has_report(existing: bytes) -> bool:
    return _BEGIN in existing


def _marked(markup: Html) -> bytes:
    return _BEGIN + markup.encode("ascii", "xmlcharrefreplace") + _END


def _body(report: Report) -> Html:
    round, cause = wording.focus(report)
    figures = (tag("div", tag("small", name), tag("strong", text)) for name, text in wording.figures(report).items())
    parts = [tag("style", Html(_STYLE)), _verdict(report), tag("div.figures", *figures)]
    parts += [tag("h2", "Timeline"), charts.timeline(report)]
    if round and round.pods:
        parts += [tag("h2", f"Ranks in round {round.number}"), charts.grid(report, round, cause)]
    if round and cause and not report.verdict:
        heading = f"Why round {round.number} failed" if round.cause else "What report_only left alone"
        parts += [tag("h2", heading), tag("p", f"{cause.code}: {cause.summary}"), _advice(cause)]
    if cause:
        parts.append(_evidence(cause))
    tables = {
        "Rounds": wording.round_table(report),
        "Health checks": wording.check_table(report),
        "Events": wording.event_table(report),
    }
    parts += [join([tag("h2", heading), _table(rows)]) for heading, rows in tables.items() if rows[1:]]
    return tag("div.multigpu", *parts)


def _verdict(report: Report) -> Html:
    origin = tag("small", " · ".join(filter(None, [report.task, report.execution])))
    lines = [
        tag("strong", wording.status(report)),
        " ",
        origin,
        tag("h1", wording.sentence(report)),
    ]
    if report.verdict:
        lines.append(_advice(report.verdict))
    warnings = [event.text for event in report.events if event.kind in ("straggler", "would_have_killed")]
    if report.report_only and warnings:
        warnings.insert(0, "report_only is set, so nothing was stopped for these:")
    lines += [tag("p", text) for text in (*warnings[:5], *([] if report.complete else [wording.INCOMPLETE]))]
    return tag(f"div.verdict.{report.outcome}", *lines)


def _advice(cause: Cause) -> Html:
    location = tag("p", "at ", tag("code", cause.location)) if cause.location else ""
    words = (tag("code", part) if number % 2 else part for number, part in enumerate(cause.remedy.split("`")))
    remedy = tag("p", tag("strong", "What to do: "), *words) if cause.remedy else ""
    return join([location, remedy, *(tag("p.note", note) for note in cause.notes)])


def _evidence(cause: Cause) -> Html:
    def collapsed(title: str, text: str, is_open: bool) -> str:
        return text and tag("details", tag("summary", title), tag("pre", text), open="open" if is_open else "")

    stacks = [collapsed(wording.stack_title(stack), stack.text, n < 2) for n, stack in enumerate(cause.stacks)]
    output = collapsed(f"Last output of rank {cause.rank}", cause.last_output, True)
    evidence = join([*stacks, output, collapsed("Detail", wording.detail(cause), not stacks)])
    return join([tag("h2", "Evidence") if evidence else "", evidence])


def _table(rows: list[list[str]]) -> Html:
    heading, *body = rows
    lines = [tag(f"tr.{r[0]}" if r[0] in ("fail", "warn") else "tr", *(tag("td", cell) for cell in r)) for r in body]
    return tag("table", tag("tr", *(tag("th", cell) for cell in heading)), *lines)

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flytekitplugins.multigpu.protocol import messages as m
from flytekitplugins.multigpu.protocol import wire
from flytekitplugins.multigpu.protocol.failure import Failure, name_ranks
from flytekitplugins.multigpu.system.logs import MAX_LINE_CHARACTERS, LineSplitter

quick = settings(derandomize=True, deadline=None, database=None)
any_json = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["code", "summary", "x"]), inner),
)


@quick
@given(st.fixed_dictionaries({"round": any_json | st.integers(), "failure": any_json}))
def test_a_message_is_well_typed_or_refused(body):
    try:
        message = wire.decode(json.dumps({"kind": "RoundFailed", "body": body}).encode())
    except wire.BadMessage:
        return
    assert (type(message.round), type(message.failure.code), type(message.failure.summary)) == (int, str, str)


def test_a_stored_verdict_of_format_1_opens_with_fields_that_a_later_release_adds():
    stored = b'{"kind":"Verdict","body":{"failure":{"code":"NodeLost","summary":"lost","later":1},"outputs":null}}\n'
    assert wire.decode(stored) == m.Verdict(Failure("NodeLost", "lost"))


def test_an_oversized_message_is_not_sent():
    with pytest.raises(wire.BadMessage, match="the limit is"):
        wire.encode(m.Dismiss("x" * wire.MAX_MESSAGE_BYTES))


def split(chunks):
    splitter = LineSplitter()
    return [line for now, chunk in enumerate([*filter(None, chunks), b""]) for line in splitter.feed(chunk, now / 10)]


@quick
@given(st.lists(st.text("aé漢 ", min_size=1).filter(str.strip)), st.sampled_from(["\n", "\r\n"]), st.integers(1, 9))
def test_lines_are_whole_wherever_the_stream_is_cut(lines, ending, size):
    data = ending.join(lines).encode()
    assert split(data[at : at + size] for at in range(0, len(data), size)) == lines


def test_a_progress_bar_is_shown_now_and_then_and_at_its_end():
    assert split([*(b"\r\x1b[2K%d%%" % n for n in range(250)), b"\n"]) == ["0%", "100%", "200%", "249%"]


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ("ERROR: disk full\rretrying\n", ["ERROR: disk full", "retrying"]),
        ("name,age\rada,36\rada,37\r1,2\r3,4\r", ["name,age", "ada,36", "ada,37", "1,2", "3,4"]),
        ("loss is NaN\r 10%|#| 1/10\rval:  20%|##| 2/10\rdone\n", ["loss is NaN", "val:  20%|##| 2/10", "done"]),
        ("step 1 loss 0.9\rstep 2 loss 1e-3\r    \r\n", ["step 2 loss 1e-3"]),
        ("working |\rworking /\rworking -\n", ["working -"]),
    ],
)
def test_only_a_redraw_drops_the_text_before_a_carriage_return(text, lines):
    assert split([text.encode()]) == lines
    assert set(lines) <= set(split(bytes([byte]) for byte in text.encode()))


def test_a_line_without_end_is_not_kept_for_ever():
    assert LineSplitter().feed(b"x" * (MAX_LINE_CHARACTERS + 1), 0)


def test_many_ranks_are_named_briefly():
    assert name_ranks([3]) == "rank 3"
    assert name_ranks([0, 1, 2, 5]) == "ranks 0-2, 5"
    assert name_ranks(range(0, 8000, 2)).endswith("14 and 3992 more")

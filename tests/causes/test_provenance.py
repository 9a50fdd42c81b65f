"""What a rank can tell of its own exception: whether it was passed on, and whether it is a library's timeout."""

import contextlib
import datetime
import sys
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from flytekitplugins.multigpu.rank import errors, provenance


def weigh(function, *arguments):
    try:
        function(*arguments)
    except BaseException as error:
        return provenance.weigh(errors.describe(SimpleNamespace(rank=1, pod="pod"), error, None), error)
    raise AssertionError("nothing was raised")


def throw(error):
    raise error


def raise_later():
    try:
        {}["label"]
    except KeyError as caught:
        error = caught
    raise error


def tell_and_raise():
    try:
        raise ValueError("bad record")
    except ValueError:
        print("telling the others")
        raise


def log_and_raise(error):
    try:
        throw(error)
    except Exception:
        print("failed")
        raise


def tell_and_exit():
    try:
        {}["label"]
    except KeyError:
        sys.exit(1)


def hold_and_raise(text):
    with contextlib.suppress(KeyError):
        try:
            {}["label"]
        except KeyError as caught:
            _error = caught
    raise RuntimeError(text)


class PeerFailure(Exception):
    pass


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ((throw, RuntimeError("stopping, because another rank failed")), "told"),
        ((throw, RuntimeError("[rank 1] aborting: error on ranks [0, 3]")), "told"),
        ((throw, PeerFailure()), "told"),
        ((sys.exit, "some worker has failed"), "told"),
        ((log_and_raise, RuntimeError("a peer failed")), "told"),
        ((sys.exit, 1), "bare"),
        ((throw, ValueError("expected a tensor of rank 2")), "unclear"),
        ((throw, ValueError("the graph has a node without edges")), "unclear"),
        ((log_and_raise, ValueError("stop")), "unclear"),
        ((throw, RuntimeError("rank 1 failed")), "own"),
        ((int, "another rank failed"), "own"),
        ((hold_and_raise, "some rank failed"), "own"),
        ((hold_and_raise, "halt"), "kept"),
        ((raise_later,), "kept"),
        ((tell_and_raise,), "kept"),
        ((tell_and_exit,), "kept"),
    ],
)
def test_how_an_exception_came_out_shows_whose_it_is(call, expected):
    assert weigh(*call).provenance == expected


def test_an_exception_that_was_caught_and_never_raised_again_is_shown():
    assert "it had caught KeyError: 'label', at " in weigh(hold_and_raise, "some rank failed").headline()


def test_the_stores_timeouts_are_known_by_their_real_words():
    short = datetime.timedelta(milliseconds=50)
    store = dist.TCPStore("127.0.0.1", 0, 1, is_master=True, timeout=short)
    waits = [
        (store.get, "key"),
        (dist.HashStore().wait, ["key"], short),
        (dist.TCPStore, "127.0.0.1", 0, 2, True, short),
    ]
    assert [(failure.role, failure.timed_out) for failure in (weigh(*wait) for wait in waits)] == [
        ("bystander", True)
    ] * 3


@pytest.mark.parametrize(
    ("error", "timed_out"),
    [
        (RuntimeError("[Rank 0]: Ranks 1 failed to pass monitoredBarrier in 5000 ms"), True),
        (dist.DistBackendError("[Rank 3] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=4)"), True),
        (RuntimeError("Rank 1 failed to pass monitoredBarrier\n[gloo/transport/tcp] Connection closed by peer"), False),
        (TimeoutError("Timed out waiting 500ms for the data server"), False),
    ],
)
def test_only_a_wait_for_other_ranks_counts_as_a_timeout(error, timed_out):
    assert weigh(throw, error).timed_out == timed_out

"""What becomes of a rank's early word of an exception."""

from dataclasses import replace

import pytest

from flytekitplugins.multigpu.coordinator.causes import Causes
from flytekitplugins.multigpu.coordinator.raising import Raising
from flytekitplugins.multigpu.protocol.failure import Failure
from flytekitplugins.multigpu.protocol.raising import RankRaising

BUG = Failure("USER:RuntimeError", "rank 1 raised ValueError", rank=1, provenance="unclear")
HANG = Failure("RankHung", "rank 1 hangs", rank=1, restartable=True)


def leader(words, later):
    raising, causes = Raising(), Causes(2)
    for word in words:
        raising.heard(RankRaising(0, 1, word))
    for failure in (*raising.take_before(later), later):
        causes.add(failure)
    return causes.leader


@pytest.mark.parametrize(
    "later",
    [
        HANG,
        Failure("RankCrashed", "rank 1 aborted", rank=1, provenance="unclear"),
        Failure("RankCrashed", "rank 0 aborted", rank=0, role="suspect"),
        Failure("USER:RuntimeError", "rank 0 timed out", rank=0, role="bystander"),
    ],
)
def test_it_leads_what_follows(later):
    failure = leader([BUG], later)
    assert failure.summary == BUG.summary and not failure.restartable and later.summary in failure.notes[0]


def test_it_can_be_taken_back():
    assert leader([BUG, None], HANG) == HANG


def test_the_ranks_own_report_replaces_it():
    own = replace(BUG, summary="rank 1 raised OSError while it cleaned up")
    assert leader([BUG], own) == own

"""The straggler rule, on looks that are drawn by chance."""

import random

import pytest

from flytekitplugins.multigpu.report.core.stragglers import StragglerWatch, WaitCount


def named(shares, looks, seed=0):
    """Each rank that is named, and after how many looks. `shares` is how much of its time each rank waits."""
    chance, watch, found = random.Random(seed), StragglerWatch(len(shares)), {}
    for done in range(20, looks + 1, 20):
        for rank, share in enumerate(shares):
            watch.add(rank, 20, sum(chance.random() < share for _ in range(20)))
        for lag in watch.judge():
            assert lag.rank not in found
            found[lag.rank] = done
    return found


@pytest.mark.parametrize("size", [2, 4, 64])
@pytest.mark.parametrize("seed", range(5))
def test_a_rank_that_is_slower_by_a_third_is_named_within_ten_minutes(size, seed):
    found = named([0.29] * (size - 1) + [0.05], 1200, seed)
    assert list(found) == [size - 1] and found[size - 1] <= 600


@pytest.mark.parametrize("share", [0.02, 0.3, 0.6, 0.9])
def test_equal_ranks_name_nobody(share):
    assert named([share] * 4, 86400) == named([share] * 200, 3000) == {}


def test_a_rank_that_is_slower_by_a_twentieth_is_let_be():
    assert named([0.1, 0.1, 0.1, 0.055], 86400) == {}


def test_one_long_pause_and_the_start_are_not_counted():
    wait_count = WaitCount()
    for moves, waiting in [(0, True)] * 9 + [(1, False), (1, True)] + [(2, True)] * 200 + [(3, False), (4, False)]:
        wait_count.add(moves, waiting)
    assert (wait_count.take(), wait_count.take()) == ((3, 1), (0, 0))

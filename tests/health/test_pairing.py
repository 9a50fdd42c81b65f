"""Blame for tests between two pods."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flytekitplugins.multigpu.health.core import pairing


@st.composite
def jobs_with_bad_pods(draw):
    pods = list(range(draw(st.integers(5, 200))))
    return pods, draw(st.sets(st.sampled_from(pods), min_size=1, max_size=2))


def play(pods, seconds_of):
    rounds, played = pairing.Pairing(pods), []
    while pairs := rounds.next_round():
        assert len({pod for both in pairs for pod in both}) == 2 * len(pairs)
        played.append(pairs)
        for both in pairs:
            rounds.record(both, seconds_of(both))
    return rounds, played


def unless(bad):
    return lambda both: 0.01 if bad.isdisjoint(both) else None


def broken_links(pods, is_broken):
    tried = pairing.sample_links(pods)
    broken = set(filter(is_broken, tried))
    return set(filter(is_broken, pairing.follow_up_links(pods, broken, tried)))


@settings(max_examples=300, derandomize=True, deadline=None)
@given(jobs_with_bad_pods())
def test_pairs_find_one_or_two_bad_pods_and_blame_no_other(job):
    pods, bad = job
    rounds, played = play(pods, unless(bad))
    assert rounds.guilty == bad or (len(pods) == 5 and not rounds.guilty and rounds.undecided)
    assert len(played) <= 5 and sum(map(len, played)) <= len(pods) / 2 + 7


@pytest.mark.parametrize("count", range(2, 10))
def test_no_good_pod_is_blamed_and_no_bad_pod_kept_in_any_small_job(count):
    pods = list(range(count))
    for bad in map(set, itertools.chain(itertools.combinations(pods, 1), itertools.combinations(pods, 2))):
        rounds, _ = play(pods, unless(bad))
        assert bad <= rounds.guilty | {pod for both in rounds.undecided for pod in both}
        if count - len(bad) >= 2:  # A lone good pod has nobody with whom to prove itself.
            assert rounds.guilty <= bad
        if len(bad) == 1 and count >= 3:
            assert rounds.guilty == bad


@settings(max_examples=300, derandomize=True, deadline=None)
@given(jobs_with_bad_pods())
def test_links_find_one_or_two_bad_pods_and_blame_no_other(job):
    pods, bad = job
    assert pairing.blame_links(broken_links(pods, lambda link: not bad.isdisjoint(link))) == bad


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.integers(5, 200), st.data())
def test_a_pod_that_is_cut_off_from_some_is_the_only_one_blamed(count, data):
    pods = list(range(count))
    bad = data.draw(st.sampled_from(pods))
    lost = data.draw(st.sets(st.sampled_from([pod for pod in pods if pod != bad]), min_size=1))
    broken = broken_links(pods, {pairing.pair(bad, other) for other in lost}.__contains__)
    assert pairing.blame_links(broken) == ({bad} if len(broken) >= 2 else set())
    assert len(broken) == len(lost) or count > pairing.ALL_LINKS_UP_TO


@pytest.mark.parametrize("count", [2, 9, 10, 128, 4096])
def test_links_grow_linearly(count):
    peers = pairing.peers_in(pairing.sample_links(range(count)))
    assert len(peers) == count
    assert all(min(count - 1, 6) <= len(others) <= 8 for others in peers.values())


def test_when_all_pairs_fail_there_is_no_second_round():
    rounds, played = play(list(range(7)), lambda _: None)
    assert len(played) == 1 and rounds.guilty == set(range(7))


def test_one_failure_convicts_nobody():
    rounds, _ = play(list(range(6)), lambda both: None if both == (0, 1) else 0.01)
    assert not rounds.guilty and not rounds.undecided


def test_a_slow_pod_is_told_from_its_partner():
    rounds, _ = play(list(range(8)), lambda both: 0.5 if 3 in both else 0.01)
    assert list(rounds.slow) == [3] and not rounds.guilty

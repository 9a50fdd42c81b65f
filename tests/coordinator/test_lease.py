"""When a pod that does not hear the lead may take it for dead, on a virtual clock."""

import pytest

from flytekitplugins.multigpu.coordinator.lease import LeadLease
from flytekitplugins.multigpu.settings.timeouts import ResolvedTimeouts

TIMEOUTS = ResolvedTimeouts(startup=100)


def first_failure(*, claimed=True, renews_until=0, is_down=lambda now, writes: False, answer_time=0.0, index=1):
    """The second at which the pod proposes a verdict, and its code. It looks once a second, as the follower does."""
    lease = LeadLease(TIMEOUTS, index, 0.0)
    for now in range(2000):
        if is_down(now, lease.must_write(now)):
            lease.store_failed(now)
            continue
        if claimed and now <= renews_until:
            lease.record_changed(now)
        if lease.must_write(now):
            lease.wrote(now)
        lease.store_answered(now, now + answer_time)
        if failure := lease.failure(now, "lead"):
            return now, failure.code
    return None


def test_a_silent_lead_is_lost_after_node_lost_and_lower_indexes_say_so_first():
    assert [first_failure(renews_until=50, index=index) for index in (1, 6)] == [(81, "NodeLost"), (84, "NodeLost")]


@pytest.mark.parametrize("only_writes", [False, True])
def test_ten_minutes_without_the_store_say_nothing_of_the_lead(only_writes):
    moment, _ = first_failure(is_down=lambda now, writes: 0 < now < 600 and (writes or not only_writes))
    assert 600 + TIMEOUTS.node_lost - 1 <= moment <= 600 + TIMEOUTS.node_lost + 1


def test_a_store_that_is_slow_to_answer_says_nothing_either():
    assert first_failure(answer_time=TIMEOUTS.node_lost / 2) is None


def test_a_lead_that_never_came_gets_time_after_an_outage_of_writes():
    assert first_failure(claimed=False) == (101, "StartupTimeout")
    assert first_failure(claimed=False, is_down=lambda now, writes: writes and now < 600)[0] >= 615


def test_a_pod_gives_up_on_the_store_only_beyond_the_longest_outage():
    lease = LeadLease(TIMEOUTS, 1, 0.0)
    assert [lease.is_hopeless(now) for now in (660, 800)] == [False, True]

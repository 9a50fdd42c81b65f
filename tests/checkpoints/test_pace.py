"""When snapshots are taken, uploaded and agreed on."""

import itertools

import pytest

from flytekitplugins.multigpu.checkpoints.rank.training import pace


def test_saving_keeps_to_its_share_and_fewer_snapshots_are_uploaded():
    times, uploads = pace.Times(cost=0.05), []
    for number in range(1000):
        if times.is_upload_due(trained := number * times.interval):
            uploads.append(trained)
            times.uploaded_at = trained
    assert times.cost / (times.cost + times.interval) < 0.01 and len(uploads) < 100
    assert all(b - a <= min(b / 2, pace.UPLOAD_INTERVAL) + times.interval for a, b in itertools.pairwise(uploads))


@pytest.mark.parametrize(
    ("step_time", "until_snapshot", "gaps"),
    [
        (0.001, 100, [1, 2, 6, 18, 32, 32]),
        (0.25, 100, [1, 2, 6, 8, 8, 8]),
        (0.25, 0.6, [1, 2, 3, 3, 3, 3]),
        (60, 100, [1] * 6),
        (0.25, 0, [1] * 6),
    ],
)
def test_ranks_agree_every_two_seconds_and_when_a_snapshot_is_due(step_time, until_snapshot, gaps):
    agreements = pace.Agreements()
    for gap in gaps:
        assert [agreements.count_step() for _ in range(gap)] == [False] * (gap - 1) + [True]
        agreements.plan(gap * step_time, until_snapshot)

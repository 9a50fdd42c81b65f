"""When the lead starts a round over, and which folders count as the pod's own."""

import pytest

from flytekitplugins.multigpu.leftovers.core import places
from flytekitplugins.multigpu.leftovers.core.messages import Findings, Mix, Refusal, SetAside, Use
from flytekitplugins.multigpu.leftovers.core.rules import CODE, MOST_FREE_RESTARTS, Review
from flytekitplugins.multigpu.protocol.failure import Failure
from flytekitplugins.multigpu.protocol.messages import Progressed, Resumed

CRASH = Failure("RankCrashed", "killed", restartable=True, rank=0)
LOG = Mix("/root/log", begun=5.0)


def after_a_crash(*messages):
    """The second round, begun at 100 s, of a job whose first took as long."""
    review = Review()
    review.round_started(0.0, 0)
    for message in messages:
        review.handle(0, message)
    review.round_failed(100.0, CRASH)
    review.round_started(100.0, 1)
    return review


def test_with_nothing_to_resume_from_all_pods_start_over_at_once_and_at_no_charge():
    review = after_a_crash()
    review.handle(0, Findings(1, "a", has_untouched=True))
    review.handle(1, Findings(1, "b", mixes=(LOG,)))
    assert review.objection(101.0) is None
    review.handle(0, Findings(1, "a"))
    failure, orders = review.round_failed(101.0, review.objection(101.0))
    assert (failure.code, failure.restartable, failure.charged) == (CODE, True, False)
    assert [(order.index, order.message) for order in orders] == [(0, SetAside(1, 5.0)), (1, SetAside(1, 5.0))]


@pytest.mark.parametrize("sign", [Resumed(3), Findings(1, "a", uses=(Use("/root/state", written=9.0),))])
def test_a_log_may_be_opened_long_before_another_pod_loads_the_checkpoint(sign):
    review = after_a_crash(Progressed(3))
    review.handle(1, Findings(1, "b", mixes=(LOG,)))
    assert review.objection(300.0) is None
    review.handle(0, sign)
    assert review.objection(1e6) is None


def test_a_round_that_never_loads_its_checkpoint_is_not_left_to_run_to_its_end():
    review = after_a_crash(Progressed(3))
    review.handle(0, Findings(1, "a", mixes=(LOG,)))
    assert review.objection(400.0).code == CODE


def test_a_crash_before_the_checkpoint_is_loaded_moves_nothing():
    review = after_a_crash(Progressed(3))
    review.handle(0, Findings(1, "a", mixes=(LOG,)))
    assert review.round_failed(101.0, CRASH) == (CRASH, [])


def test_a_round_whose_first_checkpoint_will_be_resumed_from_keeps_what_it_wrote():
    review = after_a_crash()
    review.handle(0, Findings(1, "a", mixes=(LOG,), has_untouched=True))
    review.handle(0, Progressed(1))
    _, (order,) = review.round_failed(101.0, review.objection(101.0))
    assert order.message.keep_new


def test_results_wait_for_every_pod_that_is_still_there():
    review = after_a_crash()
    for index in range(3):
        review.handle(index, Findings(1, "a", has_untouched=True))
    cleared, requests = review.clear({0, 1, 2}, is_final=False)
    assert (cleared, len(requests)) == (False, 3)
    for index in range(2):
        review.handle(index, Findings(1, "a", answers=requests[0].message.number))
    assert review.clear({0, 1, 2}, is_final=False) == (False, [])
    assert review.clear({0, 1}, is_final=False) == (True, [])


def test_free_restarts_end_in_a_recoverable_error_that_names_the_file():
    review, failures = after_a_crash(), []
    for round in range(1, MOST_FREE_RESTARTS + 2):
        review.round_started(100.0, round)
        review.handle(0, Findings(round, "a", refusals=(Refusal("/root/run", rank=0),)))
        failures.append(review.round_failed(100.0, Failure("USER:Error", "raised", recoverable=False, rank=0))[0])
    assert [failure.restartable for failure in failures] == [True] * MOST_FREE_RESTARTS + [False]
    assert failures[-1].recoverable
    assert "/root/run" in failures[-1].summary


MOUNTS = r"""1 0 0:1 / / rw - overlay overlay rw
2 1 0:2 / /dev rw - tmpfs tmpfs rw
3 2 0:3 / /dev/shm rw - tmpfs shm rw
4 1 8:1 /var/lib/kubelet/pods/1/volumes/kubernetes.io~empty-dir/a /my\040space rw shared:1 - ext4 /dev/sda1 rw
5 1 8:2 / /root/claim rw - ext4 /dev/sdb rw
6 1 0:4 /export /home rw - nfs4 server:/export rw
7 1 8:1 /mnt/disk /node rw - ext4 /dev/sda1 rw"""


def kind_of(path, working="/root", local=False):
    environ = {"KUBERNETES_SERVICE_HOST": "set", "HOME": "/home/user"}
    found = places.find([working], "/tmp", ["/root/store"], places.parse_mounts(MOUNTS), environ, local=local)
    return found.place_of(path)[1]


def test_only_what_goes_with_the_pod_is_its_own():
    assert {kind_of(path) for path in ("/root/out/a", "/tmp/a/b")} == {"own"}
    assert {kind_of(path) for path in ("/output/a", "/dev/shm/a", "/my space/a")} == {"shared"}
    volumes = ("/root/claim/a", "/home/user/a", "/node/a", "/root/store/a")
    assert {kind_of(path) for path in (*volumes, "/dev/null", "/root/__pycache__/a.pyc")} == {"outside"}
    assert kind_of("/node/work/a", working="/node/work") == "outside"


def test_a_local_run_has_no_folder_to_itself():
    assert [kind_of(path, local=True) for path in ("/root/a", "/tmp/a", "/home/user/a")] == [
        "shared",
        "common",
        "common",
    ]

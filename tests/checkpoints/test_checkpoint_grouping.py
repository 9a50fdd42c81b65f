"""Which calls make a checkpoint. The pods here do at once what the grouper asks of them."""

import pytest

from flytekitplugins.multigpu.checkpoints.core import messages as c
from flytekitplugins.multigpu.checkpoints.core.grouping import WAIT_WITHOUT_COLLECTIVES as WAIT
from flytekitplugins.multigpu.checkpoints.core.grouping import Grouper, is_further
from flytekitplugins.multigpu.hangs.rank.collectives import Meetings


class Job:
    def __init__(self, pods, slots, volume=""):
        self.grouper, self.slots, self.volume, self.now = Grouper(0, pods, pods * slots, 150.0), slots, volume, 0.0
        self.ranks = range(pods * slots)
        self.counts = dict.fromkeys(self.ranks, 0)
        self.blocked, self.open, self.sent, self.errors = set(), {}, [], []
        for position in range(pods):
            self.tell(c.PodRanks(position, tuple(self.ranks[position * slots :][:slots])))

    def tell(self, message):
        self.grouper.handle(self.now, message)
        self.obey(self.grouper.advance(self.now))

    def obey(self, orders):
        replies = []
        for position, order in orders:
            self.sent.append((position, order))
            match order:
                case c.SaveBegun(save, call):
                    self.open[save] = call.counts["world"]
                    replies += [c.VolumeSeen(save, position, self.volume)] * bool(call.volume)
                case c.TakeSnapshot():
                    replies.append(c.SnapshotTaken(order.save, order.part, "done", "fingerprint"))
                case c.InspectPath():
                    replies.append(c.PathInspected(order.save, position, c.Found("pod", order.same_disk, {})))
                case c.AnswerRanks(ranks, outcome, text) if outcome != "working":
                    self.blocked -= set(ranks)
                    self.errors += [text] * (outcome != "done")
        for reply in replies:
            self.tell(reply)

    def save(self, ranks, step, path="state"):
        for rank in ranks:
            self.blocked.add(rank)
            call = c.SaveWanted(0, path, step, {"world": self.counts[rank]}, self.volume, site="loop")
            self.tell(c.SaveCalled(rank // self.slots, rank, call))

    def collective(self):
        """Each rank begins it as soon as it can."""
        behind = set(self.ranks)
        while behind:
            assert behind - self.blocked, f"ranks {behind} wait in a save for ranks that wait for them"
            behind.remove(rank := max(behind - self.blocked))
            self.counts[rank] += 1
            for save, count in list(self.open.items()):
                if self.counts[rank] == count + 1:
                    self.tell(c.RanksWentOn(save, (rank,)))

    def sleep(self, seconds):
        self.now += seconds
        self.obey(self.grouper.advance(self.now))

    def all(self, kind):
        return [order for position, order in self.sent if isinstance(order, kind) and position == 0]

    def snapshots(self):
        return [(position, order) for position, order in self.sent if isinstance(order, c.TakeSnapshot)]

    def whole(self):
        return [(each.save.step, each.parts) for each in self.all(c.SaveIsWhole)]

    def warnings(self):
        return [each for each in self.all(c.SavesAreUnclear) if not each.quiet]


@pytest.mark.parametrize("volume", ["", "nfs /out"], ids=["own disks", "one volume"])
@pytest.mark.parametrize(("pods", "slots"), [(1, 2), (2, 1), (3, 2)])
@pytest.mark.parametrize("who", ["all", "rank 0", "last rank", "local rank 0"])
def test_the_same_ranks_each_time_give_checkpoints_without_any_wait_for_the_clock(pods, slots, volume, who):
    job = Job(pods, slots, volume)
    ranks = {"all": job.ranks, "rank 0": [0], "last rank": job.ranks[-1:], "local rank 0": job.ranks[::slots]}[who]
    for step in (10, 20, 20, 5):
        job.save(ranks, step)
        job.collective()
    assert job.whole() == [(step, len({rank // slots for rank in ranks})) for step in (10, 20, 20, 5)]
    assert not job.warnings() and (who == "last rank" or not any(order.early for _, order in job.snapshots()))


@pytest.mark.parametrize(("pods", "slots"), [(1, 2), (2, 1)])
@pytest.mark.parametrize("ending", ["failed", "preempted"])
def test_a_first_save_that_a_crash_cuts_short_is_no_checkpoint_and_no_error(pods, slots, ending):
    job = Job(pods, slots)
    job.collective()
    job.save([0], 1)
    job.tell(c.RanksEnded((1,), ending))
    assert not job.whole() and not job.all(c.SavesAreUnclear) and not job.blocked


def test_a_rank_that_is_late_for_the_first_save_while_the_saver_waits_in_a_collective_raises_no_doubt():
    job = Job(2, 1)
    job.save([0], 1)
    job.tell(c.RanksWentOn(next(iter(job.open)), (0,)))
    job.sleep(1000)
    job.save([1], 1)
    assert job.whole() == [(1, 2)] and not job.all(c.SavesAreUnclear)


@pytest.mark.parametrize("ending", ["returned", "preempted", "failed"])
def test_the_last_save_of_a_lone_saver_counts_though_the_others_end(ending):
    job = Job(2, 1)
    job.save([0], 1)
    job.collective()
    job.tell(c.RanksEnded((1,), ending))
    job.save([0], 2)
    assert job.whole() == [(1, 1), (2, 1)]


def test_without_collectives_a_lone_saver_waits_once_and_is_warned():
    job = Job(1, 2)
    job.save([0], 1)
    assert job.blocked
    job.sleep(WAIT + 1)
    for step in range(2, 10):
        assert not job.blocked
        job.save([0], step)
    job.sleep(2)
    assert not job.whole() and "rank 1 did not" in job.warnings()[0].reason
    assert [each.save.step for each in job.all(c.SaveIsVoid)] == [1, 2, 3, 4, 5]
    job.tell(c.RanksEnded((1,), "returned"))
    assert job.whole()[-1] == (9, 1) and all(each.same_disk for each in job.all(c.InspectPath))


def test_a_rank_that_comes_after_the_wait_adds_a_part_and_is_waited_for_from_then_on():
    job = Job(1, 2)
    job.save([0], 1)
    job.sleep(WAIT + 1)
    job.save([1], 1)
    job.save([0], 2)
    job.sleep(1000)
    assert job.blocked == {0}
    job.save([1], 2)
    assert job.whole() == [(1, 2), (2, 1)]


@pytest.mark.parametrize(("pods", "slots", "volume"), [(1, 2, ""), (2, 1, "nfs /out")])
def test_rank_0_may_write_for_as_long_as_it_takes_while_the_others_have_called(pods, slots, volume):
    job = Job(pods, slots, volume)
    job.save([1], 1)
    job.sleep(1000)
    assert not job.snapshots()
    job.save([0], 1)
    assert job.whole() == [(1, pods)] and not job.all(c.SavesAreUnclear)


def test_a_lone_save_that_nothing_follows_is_not_forgotten_in_a_crash():
    job = Job(2, 1)
    job.collective()
    job.save([0], 1)
    job.sleep(WAIT + 1)
    job.tell(c.RanksEnded((1,), "failed"))
    assert not job.whole() and "checkpoints.save" in job.warnings()[0].reason


def test_pods_on_one_volume_wait_for_each_other_and_one_copies_first():
    job = Job(3, 1, "nfs /out")
    job.save([2, 1], 1)
    assert job.blocked == {1, 2} and not job.snapshots()
    job.save([0], 1)
    assert [(pod, order.unless) for pod, order in job.snapshots()] == [(0, ""), (1, "fingerprint"), (2, "fingerprint")]
    kinds = [type(order) for _, order in job.sent if getattr(order, "outcome", "done") == "done"]
    assert c.TakeSnapshot not in kinds[kinds.index(c.AnswerRanks) :] and not job.blocked


def test_a_pod_hears_that_a_save_is_whole_only_after_it_has_been_asked_for_its_part():
    job = Job(3, 1, "nfs /out")
    job.save(job.ranks, 1)
    for pod in range(3):
        kinds = [type(order) for position, order in job.sent if position == pod]
        assert kinds.index(c.TakeSnapshot) < kinds.index(c.SaveIsWhole)


def test_pods_that_drift_apart_meet_by_step():
    job = Job(2, 1)
    job.save([0, 1], 0)
    for rank in (0, 1):
        for step in range(1, 20):
            job.save([rank], step)
            job.sleep(60)
    assert job.whole() == [(step, 2) for step in range(20)] and not job.all(c.SavesAreUnclear)


def test_different_steps_between_the_same_collectives_are_one_save():
    job = Job(2, 2)
    for step in (10, 11, 12):
        job.collective()
        job.save([2, 3], step + 1)
        job.save([0, 1], step)
    assert job.whole() == [(11, 2), (12, 2), (13, 2)] and not job.warnings()


def test_different_steps_that_no_collective_ties_together_are_unclear():
    job = Job(2, 1)
    job.collective()
    for step in (1, 2, 3):
        job.save([0], 10 * step)
        job.save([1], 7 * step)
    job.collective()
    assert not job.whole() and "different steps" in job.warnings()[0].reason


@pytest.mark.parametrize(("pods", "slots"), [(1, 2), (2, 1)])
def test_ranks_that_take_turns_withdraw_what_seemed_whole(pods, slots):
    job = Job(pods, slots)
    for step in range(12):
        job.save([step % 2], step, path=f"shard-{step % 2}")
        job.collective()
    assert job.whole() == [(0, 1)] and job.warnings()[0].withdraws


def test_a_pod_that_misses_a_save_leaves_it_incomplete():
    job = Job(2, 1)
    for step, ranks in enumerate([(0, 1), (0,), (0, 1)]):
        job.save(ranks, step)
        job.collective()
    assert job.whole() == [(0, 2), (2, 2)] and not job.warnings()[0].withdraws


def test_different_steps_in_one_pod_are_refused():
    job = Job(1, 2)
    job.save([0], 1)
    job.save([1], 2)
    assert "different steps, from 1 to 2" in job.errors[0] and not job.blocked


def test_ranks_count_alike_again_after_a_meeting_that_left_their_counts_apart():
    ahead, behind = Meetings(), Meetings()
    ahead.enter("world")
    assert is_further(ahead.corrected({"world": 1}), behind.corrected({"world": 500}))
    behind.enter("world")
    ahead.leave("world", 4)
    behind.leave("world", 502)
    assert ahead.corrected({"world": 7}) == behind.corrected({"world": 505})


def test_a_first_save_that_a_lost_pod_cuts_short_raises_no_doubt_while_the_job_waits_for_another():
    job = Job(2, 1)
    job.save([0], 1)
    job.tell(c.RanksEnded((0,), "failed"))
    job.sleep(1000)
    assert not job.whole() and not job.all(c.SavesAreUnclear)

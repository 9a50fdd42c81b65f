"""The coordinator's rules, one at a time, on a virtual clock."""

from dataclasses import replace

import pytest

from flytekitplugins.multigpu import ElasticTorch, Timeouts
from flytekitplugins.multigpu.protocol import messages as m
from flytekitplugins.multigpu.protocol.failure import Failure
from simulation import Simulation

CRASH = Failure("RankCrashed", "crashed", restartable=True, rank=1)
BYSTANDER = Failure("USER:RuntimeError", "connection reset", restartable=True, role="bystander", rank=0)


def running(config, pods=None, **options):
    job = Simulation(config, **options)
    for index in range(1, job.settings.job.pods) if pods is None else pods:
        job.arrive(index)
    job.run_until(lambda: job.starts)
    return job


def test_a_spare_that_is_ready_first_does_not_take_a_late_pods_place():
    job = Simulation(ElasticTorch(nnodes=2, spares=1))
    job.arrive(2)
    job.run_for(20)
    job.arrive(1)
    job.run_until(lambda: job.starts)
    assert job.members(0) == [0, 1]


def test_a_spare_takes_it_after_the_last_call():
    assert running(ElasticTorch(nnodes=2, spares=1), pods=[2]).members(0) == [0, 2]


def test_a_bystanders_error_yields_to_a_silent_node():
    job = running(ElasticTorch(nnodes=2, max_restarts=0))
    job.pods[1].cut_off = True
    job.pods[0].say(m.RoundFailed(0, BYSTANDER))
    assert job.run_to_verdict().failure.code == "NodeLost"


def test_a_pod_near_its_memory_limit_is_said_to_have_run_out():
    job = running(ElasticTorch(nnodes=2, max_restarts=0))
    job.pods[1].say(m.Heartbeat("running", 97 << 30, 100 << 30))
    job.crash(1)
    assert "ran out of memory" in job.run_to_verdict().failure.summary


def test_a_stalled_lead_does_not_take_its_own_absence_for_the_others():
    job = running(ElasticTorch(nnodes=2))
    job.now += 500
    job.carry_out(job.coordinator.tick(job.now))
    job.finish_ranks()
    assert (job.run_to_verdict().failure, len(job.starts)) == (None, 1)


def test_a_late_pod_with_other_code_is_left_out_and_the_work_goes_on():
    job = running(ElasticTorch(nnodes="1:2"), pods=[])
    job.arrive(1, digest="other")
    job.run_for(5)
    job.finish_ranks()
    assert job.run_to_verdict().failure is None
    assert any("different code" in line for line in job.log)


def test_another_protocol_is_an_error_that_names_both_sides():
    job = Simulation(ElasticTorch(nnodes=2))
    job.arrive(1, protocol=99)
    summary = job.run_to_verdict().failure.summary
    assert all(part in summary for part in ("worker-0", "worker-1", "protocol 99", f"protocol {m.PROTOCOL}"))


def test_other_versions_are_a_warning():
    job = Simulation(ElasticTorch(nnodes=2))
    job.arrive(1, versions={"torch": "2.4"})
    job.run_until(lambda: job.starts)
    assert "Pods have different versions of torch: 2.13 on job-worker-0; 2.4 on job-worker-1" in job.log


def test_a_pod_that_was_replaced_is_not_let_back_in():
    job = running(ElasticTorch(nnodes=2))
    old = job.pods[1].hello
    job.arrive(1)
    assert job.coordinator.roster.refusal(old) == "another pod has taken its place"


def test_total_also_bounds_the_wait_for_pods():
    job = Simulation(ElasticTorch(nnodes=2, timeouts=Timeouts(total=60)))
    failure = job.run_to_verdict().failure
    assert (failure.code, "job-worker-1" in failure.text()) == ("TaskTimeout", True)


def test_a_pod_whose_ranks_cannot_be_killed_is_replaced():
    job = running(ElasticTorch(nnodes=2, spares=1))
    job.pods[1].wedged = True
    job.pods[0].say(m.RoundFailed(0, CRASH))
    job.run_until(lambda: 1 in job.starts)
    assert job.members(1) == [0, 2]


def test_a_lead_without_the_code_still_leads_the_others():
    job = Simulation(ElasticTorch(nnodes=2, spares=1))
    job.pods[0].outbox.clear()
    job.pods[0].say(m.Unfit(Failure("BundleError", "the disk is full")))
    job.arrive(1)
    job.arrive(2)
    job.run_until(lambda: job.starts, timeout=5)
    assert job.members(0) == [1, 2]


def test_a_culprit_that_cleans_up_slowly_is_waited_for_and_a_silent_one_is_named():
    slow, silent = (running(ElasticTorch(nnodes=2, max_restarts=0)) for _ in range(2))
    for job in (slow, silent):
        job.pods[0].say(m.RoundFailed(0, BYSTANDER))
        job.run_for(20)
    slow.pods[1].say(m.RoundFailed(0, CRASH))
    assert slow.run_to_verdict().failure.code == "RankCrashed"
    assert "rank 1 on pod job-worker-1 neither failed nor returned" in silent.run_to_verdict().failure.text()


def test_a_pod_that_connects_again_is_not_said_to_have_restarted():
    job = running(ElasticTorch(nnodes=2, max_restarts=0))
    job.carry_out(job.coordinator.joined(job.now, job.pods[1].hello))
    assert "it connected again" in job.run_to_verdict().failure.summary


def test_ten_minutes_without_the_store_do_not_count_against_a_replacement():
    def outage(job, seconds):
        for _ in range(seconds // 5):
            job.run_for(5)
            job.coordinator.store_was_down(job.now - 5, job.now)

    patient, endless = (running(ElasticTorch(nnodes=2, timeouts=Timeouts(startup=60))) for _ in range(2))
    for job in (patient, endless):
        job.crash(1)
    outage(patient, 600)
    patient.arrive(1)
    patient.run_until(lambda: 1 in patient.starts, timeout=5)
    outage(endless, 900)
    assert (patient.verdicts, endless.verdicts[0].failure.code) == ([], "NodeLost")


def test_a_pod_that_still_uploads_is_not_taken_for_wedged():
    job = running(ElasticTorch(nnodes=2))
    job.pods[1].wedged = True
    job.pods[0].say(m.RoundFailed(0, CRASH))
    for _ in range(60):
        job.run_for(10)
        job.pods[1].say(m.Finishing("an upload"))
    job.pods[1].start = None
    job.pods[1].say(m.Stopped(0))
    job.run_until(lambda: 1 in job.starts)
    assert job.members(1) == [0, 1]


def test_a_restart_at_no_charge_has_a_number_of_its_own_and_spends_nothing():
    job = running(ElasticTorch(nproc_per_node=2, max_restarts=0))
    job.pods[0].say(m.RoundFailed(0, replace(CRASH, charged=False)))
    job.run_until(lambda: 1 in job.starts)
    assert job.starts[1][0].restarts == 0


@pytest.mark.parametrize("has_directory", [True, False])
def test_a_pod_that_is_lost_after_its_ranks_matters_only_to_a_returned_directory(has_directory):
    job = running(ElasticTorch(nnodes=2, max_restarts=0))
    job.finish_rank(job.pods[1])
    job.crash(1)
    job.settle()
    job.finish_ranks(m.ReturnedFiles("files", has_directory))
    failure = job.run_to_verdict().failure
    assert (failure and failure.code) == ("NodeLost" if has_directory else None)
    assert job.pods[0].collected == ([] if has_directory else ["list", "compare", "upload"])

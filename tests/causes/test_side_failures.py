"""Threads, feeders and workers that fail while their rank lives on."""

import subprocess
import sys
from dataclasses import replace

import pytest

from flytekitplugins.multigpu.hangs.core import side_failure_files
from flytekitplugins.multigpu.hangs.core.analysis import HangFinding
from flytekitplugins.multigpu.hangs.core.reports import RankState, StackGroup, Wait
from flytekitplugins.multigpu.hangs.core.side_failures import SideFailure
from flytekitplugins.multigpu.hangs.core.wording import Scene
from flytekitplugins.multigpu.protocol.messages import PodAssignment

PROGRAM = """
import concurrent.futures, contextlib, multiprocessing, os, pathlib, queue, resource, signal, sys, threading, time

def fail(handover=None):
    raise LookupError("no label")

def run(worker):
    worker.start()
    worker.join()

def until_written():
    while not list(pathlib.Path(sys.argv[1]).glob("side-failures/[0-9]*")):
        time.sleep(0.01)

class NeedsADescriptor:
    def __reduce__(self):
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        while True:
            os.dup(0)

class CannotBeLoaded:
    def __reduce__(self):
        return fail, ()

if __name__ == "__main__":
    from flytekitplugins.multigpu.hangs.rank import stacks
    stacks.install(sys.argv[1])
    exec(sys.argv[2])
"""


def written_by(code, directory):
    (program := directory / "program.py").write_text(PROGRAM)
    subprocess.run([sys.executable, program, directory, code], check=True, timeout=120, stdin=subprocess.DEVNULL)
    return side_failure_files.read(directory)


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("threading.excepthook = print; run(threading.Thread(target=fail, name='a'))", "its thread 'a' raised Lookup"),
        ("run(threading.Thread(target=sys.exit, args=[3]))", "raised SystemExit: 3"),
        ("(q := multiprocessing.Queue()).put(lambda: 0); until_written()", "feeder of its queue raised Pickling"),
        ("(q := multiprocessing.Queue()).put(NeedsADescriptor()); q.close(); q.join_thread()", "Too many open files"),
        ("run(multiprocessing.Process(target=fail, name='a'))", "its worker process 'a' raised LookupError"),
        ("run(multiprocessing.get_context('spawn').Process(target=fail))", "raised LookupError"),
        ("run(multiprocessing.get_context('spawn').Process(args=[CannotBeLoaded()]))", "raised LookupError"),
        ("(p := multiprocessing.Pool(1)).apply_async(signal.raise_signal, [9]); until_written()", "killed by SIGKILL"),
        ("(p := multiprocessing.Pool(1)).apply_async(fail).wait()", "nobody has read, raised LookupError"),
        ("concurrent.futures.ThreadPoolExecutor().submit(fail)", "nobody has read, raised LookupError"),
    ],
)
def test_each_kind_is_written_down(code, expected, tmp_path):
    (failure,) = written_by(code, tmp_path)
    assert expected in f"{failure.subject} {failure.event}"
    assert ("Lookup" in expected) <= ("in fail: raise LookupError" in failure.location)


def test_what_was_meant_or_handled_is_not(tmp_path):
    code = """
run(threading.Thread(target=sys.exit))
(worker := multiprocessing.Process(target=time.sleep, args=[600])).start(); worker.kill(); worker.join()
with contextlib.suppress(LookupError):
    concurrent.futures.ThreadPoolExecutor().submit(fail).result()
time.sleep(0.2)
with contextlib.suppress(LookupError), multiprocessing.Pool(1) as pool:
    pool.apply(fail)
"""
    assert written_by(code, tmp_path) == []


@pytest.mark.parametrize(("arguments", "hands_over"), [("[]", False), ("[queue.Queue()]", True)])
def test_a_thread_that_nothing_can_wait_for_is_told_apart(arguments, hands_over, tmp_path):
    code = f"run(threading.Thread(target=fail, args={arguments}))"
    assert [failure.hands_over for failure in written_by(code, tmp_path)] == [hands_over]


DIED = SideFailure("its thread 'feed'", "raised LookupError: no label", "feed.py:3", "the trace", age=301.0)


@pytest.mark.parametrize(
    ("side", "awaits", "leads"),
    [
        (DIED, "", True),
        (replace(DIED, age=400.0, went_on=True), "helpers", True),
        (replace(DIED, age=400.0, went_on=True), "", False),
        (replace(DIED, age=90_000.0, went_on=True), "helpers", False),
        (replace(DIED, hands_over=False), "", True),
        (replace(DIED, hands_over=False, went_on=True), "helpers", False),
    ],
)
def test_it_leads_a_hang_that_it_explains_and_is_mentioned_in_any_other(side, awaits, leads):
    wait = Wait("collective", "all_reduce", number=5)
    states = [RankState(0, 300, 300, waits=(wait,), collectives=5), RankState(1, 300, 300, collectives=4)]
    stacks = [StackGroup((1,), "", "train.py:9", awaits=awaits), StackGroup((1,), "", side_failures=(side,))]
    scene = Scene([PodAssignment(0, "pod", "", 0, 2)], states, stacks, ())
    failure = scene.failure(HangFinding("hang", 300, 300, 150, "absent", (1,), (0,), wait, 300))
    assert ("no label" in failure.summary, failure.location) == (leads, "feed.py:3" if leads else "train.py:9")
    assert all(part in failure.headline() for part in ("no label", "never arrived", "train.py:9"))

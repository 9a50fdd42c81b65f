"""The line that is read from a dump, whatever the threads and the names."""

import subprocess
import sys
import threading

import pytest

from flytekitplugins.multigpu.hangs.agent.stacks import describe
from flytekitplugins.multigpu.hangs.rank import stacks
from flytekitplugins.multigpu.protocol import wire
from flytekitplugins.multigpu.system import crash_dump

PROGRAM = """
import ctypes, os, resource, sys, threading
from flytekitplugins.multigpu.system import crash_dump

def park():
    threading.Event().wait()

def 壊れる():
    ctypes.string_at(0)

def in_a_native_thread():
    libc = ctypes.CDLL(None)
    libc.pthread_create(ctypes.byref(ctypes.c_void_p()), None, libc.abort, None), libc.sleep(600)

def in_a_thread():
    threading.Thread(target=壊れる).start(), park()

def after_a_fork_has_crashed():
    if os.fork() == 0:
        壊れる()
    os.wait(), os.abort()

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
crash_dump.enable(sys.argv[1])
for _ in range(int(sys.argv[2])):
    threading.Thread(target=park, daemon=True).start()
globals()[sys.argv[3]]()
"""


@pytest.mark.parametrize(
    ("threads", "how", "line"),
    [
        (3, "壊れる", "in 壊れる: ctypes.string_at(0)"),
        (150, "壊れる", "in 壊れる: ctypes.string_at(0)"),
        (150, "in_a_thread", "in 壊れる: ctypes.string_at(0)"),
        (3, "in_a_native_thread", "in in_a_native_thread: libc.pthread_create"),
        (3, "after_a_fork_has_crashed", "in after_a_fork_has_crashed: os.wait()"),
    ],
)
def test_a_crash_has_its_own_line(threads, how, line, tmp_path):
    (program := tmp_path / "données_訓練_😀.py").write_text(PROGRAM, "utf-8")
    assert subprocess.run([sys.executable, program, tmp_path, str(threads), how], timeout=120).returncode < 0
    location = crash_dump.location_in(crash_dump.read(tmp_path, ""))
    assert location.startswith(str(program)) and line in location


def test_a_dump_of_many_deep_threads_fits_in_a_message_and_keeps_the_main_one():
    names = {"arrived": threading.Barrier(201), "done": threading.Event()}
    source = "def descend(depth):\n    return descend(depth - 1) if depth else (arrived.wait(), done.wait())"
    threads = []
    for number in range(200):
        exec(compile(source, f"/{'訓' * 300}/{number}.py", "exec"), own := dict(names))
        threads.append(threading.Thread(target=own["descend"], args=[300]))
        threads[-1].start()
    names["arrived"].wait()
    dumps = []
    (taker := threading.Thread(target=lambda: dumps.append(stacks.of_all_threads()))).start(), taker.join()  # here
    names["done"].set()
    for thread in threads:
        thread.join()
    assert len(dumps[0].encode("unicode_escape")) < wire.MAX_MESSAGE_BYTES
    assert describe(0, dumps[0]).location.endswith("# here")

"""An abort's stated reason leads, and decides the restart. The outputs have the shapes that the libraries give."""

import subprocess
import sys

import pytest

from flytekitplugins.multigpu.agent import aborts
from flytekitplugins.multigpu.protocol.failure import Failure

CRASH = Failure("RankCrashed", "killed", restartable=True, role="suspect", rank=1, pod="pod", hardware_suspected=True)
BACKTRACE = "".join(f"frame #{number}: <unknown function> + 0xdc253 (in libc10.so)\n" for number in range(30))


def thrown(kind, what):
    return f"step 7\nterminate called after throwing an instance of '{kind}'\n  what():  {what}\n{BACKTRACE}"


def watchdog(what):
    return thrown(
        "c10::DistBackendError", f"[PG ID 0 Rank 1] Process group watchdog thread terminated with exception: {what}"
    )


@pytest.mark.parametrize(
    ("output", "words", "role", "restartable"),
    [
        (watchdog("CUDA error: device-side assert triggered"), "device-side assert", "cause", False),
        (watchdog("CUDA error: uncorrectable ECC error encountered"), "ECC error", "cause", True),
        (watchdog("NCCL error: remote process exited or there was a network error"), "remote process", "suspect", True),
        (
            watchdog("[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=4)"),
            "SeqNum",
            "bystander",
            True,
        ),
        (thrown("gloo::IoException", "[pair.cc:598] Connection closed by peer"), "closed by peer", "suspect", True),
        (thrown("std::bad_alloc", "std::bad_alloc"), "bad_alloc", "cause", True),
        ("F0102 10:00:00.1 77 reader.cc:5] Check failed: rows > 0 (0 vs. 0)", "rows > 0", "cause", False),
        ("F0102 10:00:00.1 77 rpc.cc:5] Check failed: ok Connection reset", "Connection reset", "suspect", True),
        ("free(): invalid pointer\nFatal Python error: Aborted", "invalid pointer", "suspect", True),
    ],
)
def test_the_reason_decides(output, words, role, restartable):
    failure = aborts.explain(CRASH, aborts.reason_in(output))
    assert words in failure.summary
    assert (failure.role, failure.restartable, failure.recoverable) == (role, restartable, restartable)
    assert failure.timed_out == (role == "bystander")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("CDLL(None).__assert_fail(b'n > 0', b'ops.c', 12, b'pool')", "ops.c:12: pool: Assertion `n > 0' failed"),
        ("CDLL('libstdc++.so.6')._ZSt20__throw_out_of_rangePKc(b'index 9')", "std::out_of_range: index 9"),
    ],
)
@pytest.mark.skipif(sys.platform != "linux", reason="the names are glibc's and libstdc++'s")
def test_a_real_failed_check_is_a_bug(call, words):
    code = f"from ctypes import CDLL; import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); {call}"
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    failure = aborts.explain(CRASH, aborts.reason_in(output))
    assert (words in failure.summary, failure.restartable) == (True, False)


def test_ordinary_output_is_no_reason():
    assert aborts.reason_in("epoch 3: loss 0.1\nF1 0.93 [val] best\nAssertionError: caught and logged") == ""

"""How a rank sees SIGTERM and waits for its threads, each in an interpreter of its own."""

import subprocess
import sys
import textwrap

import pytest


def run(*parts):
    code = "\n".join(map(textwrap.dedent, parts))
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


BLOCKED = "signal.pthread_sigmask(signal.SIG_BLOCK, [15]); kill()"


@pytest.mark.parametrize(
    "taking",
    [
        "set_handler(15, print); kill(); assert signal.signal(15, signal.SIG_DFL) is print",
        "signal.signal(15, print); assert signal.getsignal(15) is print; signal.set_wakeup_fd(-1); kill()",
        "loop = asyncio.new_event_loop(); loop.add_signal_handler(15, loop.stop); kill(); loop.run_forever()",
        BLOCKED,
        f"{BLOCKED}; signal.sigwait([15])",
        f"{BLOCKED}; signal.sigtimedwait([15], 60)",
    ],
)
def test_sigterm_is_seen_however_it_is_taken(taking):
    said = run(
        """
        import asyncio, os, signal
        from signal import signal as set_handler
        from flytekitplugins.multigpu.rank import sigterm
        sigterm.install(); kill = lambda: os.kill(os.getpid(), 15)
        signal.signal(signal.SIGUSR1, lambda *_: None); signal.raise_signal(signal.SIGUSR1)
        print(sigterm.ending_signal() == 15)
        """,
        taking,
        "print(sigterm.ending_signal() == 15)",
    )
    assert (said[0], said[-1]) == ("False", "True")


@pytest.mark.parametrize(
    ("leaving", "expected"),
    [
        ("Thread(target=late).start()", "wrote waited"),
        ("pool = ThreadPoolExecutor(); pool.submit(late)", "wrote waited"),
        ("pool = ProcessPoolExecutor(1); pool.submit(late)", "wrote waited"),
        (
            "Thread(target=lambda: (jobs.get(), late())).start(); daemon(lambda: (time.sleep(2), jobs.put(1)))",
            "wrote waited",
        ),
        ("Thread(target=lambda: (list(iter(main_lives, False)), late())).start()", "wrote waited"),
        ("Thread(target=lambda: (main_thread().join(), late())).start()", "waited wrote"),
        ("Thread(target=jobs.get).start()", "waited"),
        ("daemon(lambda: time.sleep(600))", "waited"),
    ],
)
def test_threads_are_waited_for_as_python_would(leaving, expected):
    said = run(
        """
        import queue, time, types
        from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
        from threading import Thread, main_thread
        from flytekitplugins.multigpu.rank import threads
        def late(): time.sleep(0.3); print("wrote", flush=True)
        def daemon(work): Thread(target=work, daemon=True).start()
        def main_lives(): time.sleep(0.01); return main_thread().is_alive()
        jobs = queue.Queue()
        """,
        leaving,
        """
        threads.wait(types.SimpleNamespace(round=0, rank=0), types.SimpleNamespace(send=lambda message: None))
        print(ThreadPoolExecutor().submit(str, "waited").result(), flush=True)
        threads.run_exit_handlers()
        """,
    )
    assert said == expected.split()

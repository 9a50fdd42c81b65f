"""Keeps other people's processes out of the agent's tree, so that all that is in the tree is the agent's to end."""

from __future__ import annotations

import os
import signal

import psutil

from . import caller, child

STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT}


def leave_strangers_behind() -> None:
    """PID 1 inherits what the image's entrypoint and `kubectl exec` leave running. There, this process stays as a
    plain init and never returns, and the agent goes on in its child.

    Returns with STOP_SIGNALS blocked, so that none is lost before the agent can handle it.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    is_local_run = caller.descriptor(caller.STDIN_VARIABLE) is not None
    if is_local_run or (os.getpid() != 1 and not psutil.Process().children()):
        return
    agent = os.fork()
    if agent == 0:
        child.prctl(child.PR_SET_PDEATHSIG, signal.SIGKILL)
        return
    for number in STOP_SIGNALS:
        signal.signal(number, lambda number, _: os.kill(agent, number))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    while (ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)) and ended.si_pid != agent:
        os.waitpid(ended.si_pid, 0)
    assert ended
    os._exit(ended.si_status if ended.si_code == os.CLD_EXITED else 128 + ended.si_status)

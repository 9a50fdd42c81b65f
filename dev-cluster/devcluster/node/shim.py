"""Runs one container and sweeps up after it.

Started as a script for each container run, so it imports only quick standard modules. Standard input carries the
request and then one byte for each signal to deliver. Its end means that the cluster is gone, however it went, and
kills the container. Standard output carries the container's pid and then its result.
"""

from __future__ import annotations

import ctypes
import fcntl
import marshal
import os
import signal
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

CLONE_NEWNS, CLONE_NEWUTS, CLONE_NEWIPC, CLONE_NEWPID, CLONE_NEWNET = 1 << 17, 1 << 26, 1 << 27, 1 << 29, 1 << 30
MS_RDONLY, MS_REMOUNT, MS_BIND, MS_MOVE, MS_REC = 1, 1 << 5, 1 << 12, 1 << 13, 1 << 14
MS_UNBINDABLE, MS_PRIVATE = 1 << 17, 1 << 18
PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
PTRACE_CONT, PTRACE_SEIZE, PTRACE_LISTEN, PTRACE_O_TRACEEXIT = 7, 0x4206, 0x4208, 0x40
PTRACE_EVENT_EXIT, PTRACE_EVENT_STOP = 6, 128
START_ERROR = 128
WAKE_UPS = {signal.SIGCHLD, signal.SIGIO}

libc = ctypes.CDLL(None, use_errno=True)


def check(result: int, action: str) -> None:
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{action}: {os.strerror(ctypes.get_errno())}")


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    result = libc.mount(os.fsencode(source), os.fsencode(target), kind.encode(), flags, options.encode())
    check(result, f"mount {target}")


def ptrace(request: int, pid: int, data: int = 0) -> None:
    libc.ptrace(request, pid, None, ctypes.c_void_p(data))


def apply_mount(kind: str, source: str, target: str) -> None:
    os.makedirs(os.path.dirname(target), exist_ok=True)
    if kind == "link":
        os.symlink(source, target)
    elif kind.startswith("bind"):
        if os.path.isdir(source):
            os.makedirs(target, exist_ok=True)
        elif not os.path.exists(target):
            os.close(os.open(target, os.O_CREAT))
        mount(source, target, flags=MS_BIND | MS_REC)
        if kind == "bind-read-only":
            mount("", target, flags=MS_BIND | MS_REMOUNT | MS_RDONLY)
    else:
        os.makedirs(target, exist_ok=True)
        mount(kind, target, kind, options=source)


def enter_sandbox(sandbox: dict[str, Any]) -> None:
    check(libc.unshare(CLONE_NEWNS | CLONE_NEWUTS | CLONE_NEWIPC), "unshare")
    hostname = sandbox["hostname"].encode()
    check(libc.sethostname(hostname, len(hostname)), "sethostname")
    root = sandbox["root"]
    mount("", "/", flags=MS_REC | MS_PRIVATE)
    mount("tmpfs", root, "tmpfs", options="mode=755")
    mount("", root, flags=MS_UNBINDABLE)  # or binding one of its parents would copy it into itself
    for kind, source, target in sandbox["mounts"]:
        try:
            apply_mount(kind, source, root + target)
        except FileNotFoundError:
            if os.path.exists(source):  # otherwise it was a file of the machine that has gone since the listing
                raise
    os.chdir(root)
    mount(".", "/", flags=MS_MOVE)
    os.chroot(".")
    if sandbox["uid"] is not None:
        os.setgroups([])
        os.setgid(sandbox["uid"])
        os.setuid(sandbox["uid"])


def become_container(request: dict[str, Any], go: int) -> NoReturn:
    try:
        os.read(go, 1)
        os.setsid()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        os.umask(0o022)
        if request["sandbox"]:
            enter_sandbox(request["sandbox"])
        os.chdir(request["directory"])
        libc.prctl(PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        for number in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        os.execvpe(request["argv"][0], request["argv"], request["env"])
    except BaseException as error:
        print(f"dev-cluster: cannot start {request['argv'][0]!r}: {error}", file=sys.stderr, flush=True)
    os._exit(START_ERROR)


def read_proc(pid: int, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read()
    except OSError:
        return b""


def descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        if fields := read_proc(pid, "stat").rpartition(b")")[2].split():
            children.setdefault(int(fields[1]), []).append(pid)
    family = [os.getpid()]
    for pid in family:
        family.extend(children.pop(pid, ()))
    return family[1:]


def command_lines_besides(main: int) -> list[str]:
    lines = (read_proc(pid, "cmdline") for pid in descendants() if pid != main)
    return [os.fsdecode(line.replace(b"\0", b" ").strip()) for line in lines if line]


def relay_signals(main: int) -> None:
    try:
        numbers = os.read(0, 64)
    except BlockingIOError:
        return
    for number in numbers or [signal.SIGKILL]:
        os.kill(main, number)


def shared_memory_of(pid: int) -> list[str]:
    try:
        return os.listdir(f"/proc/{pid}/root/dev/shm")
    except OSError:
        return []


def supervise(main: int) -> tuple[int, list[str], list[str]]:
    """Wait for the main process. Return its exit code, and the commands and own shared memory that outlived it."""
    orphans: list[str] = []
    shared_memory: list[str] = []
    while True:
        relay_signals(main)
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid == 0:
            signal.sigwait(WAKE_UPS)
        elif pid == main and not os.WIFSTOPPED(status):
            code = os.waitstatus_to_exitcode(status)
            return (code if code >= 0 else 128 - code), orphans or command_lines_besides(main), shared_memory
        elif pid == main:
            event, number = status >> 16, os.WSTOPSIG(status)
            if event == PTRACE_EVENT_EXIT:
                orphans, shared_memory = command_lines_besides(main), shared_memory_of(main)
            stays_stopped = event == PTRACE_EVENT_STOP and number != signal.SIGTRAP
            ptrace(PTRACE_LISTEN if stays_stopped else PTRACE_CONT, main, 0 if event else number)


def sweep() -> None:
    while pids := descendants():
        for pid in pids:
            libc.kill(pid, signal.SIGKILL)
        try:
            os.wait()
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return


def report(value: Any) -> None:
    try:
        os.write(1, repr(value).encode() + b"\n")
    except BrokenPipeError:
        return


def run() -> None:
    with open(0, "rb", buffering=0, closefd=False) as control:  # unbuffered: signals may follow at once
        request = marshal.load(control)
    signal.pthread_sigmask(signal.SIG_BLOCK, WAKE_UPS)
    fcntl.fcntl(0, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(0, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    check(libc.prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0), "prctl")
    if sandbox := request["sandbox"]:
        check(libc.setns(sandbox["network"], CLONE_NEWNET), "setns")
        os.close(sandbox["network"])
        check(libc.unshare(CLONE_NEWPID), "unshare")
    go, give_go = os.pipe()
    started, closed_by_exec = os.pipe()
    main = os.fork()
    if main == 0:
        os.close(give_go)
        become_container(request, go)
    if sandbox:
        # The kernel empties a PID namespace as its first process exits. Only a tracer gets to look before that.
        ptrace(PTRACE_SEIZE, main, PTRACE_O_TRACEEXIT)
    os.close(closed_by_exec)
    os.close(give_go)
    wait_for_exec(started, main)
    report(main)
    result = supervise(main)
    sweep()
    report(result)


def wait_for_exec(started: int, main: int) -> None:
    """Return once the command runs, or its start has failed and the child waits for its tracer."""
    fcntl.fcntl(started, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(started, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    while not os.waitid(os.P_PID, main, os.WEXITED | os.WSTOPPED | os.WNOHANG | os.WNOWAIT):
        try:
            os.read(started, 1)
            return
        except BlockingIOError:
            signal.sigwait(WAKE_UPS)


if __name__ == "__main__":
    run()

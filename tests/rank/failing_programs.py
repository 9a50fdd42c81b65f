"""Workers that really die or raise, and memory that really runs out. Prints each program's Failure as JSON.

It is a script because these need forks, which the test process, with its threads, cannot make safely.
"""

import concurrent.futures
import json
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy
import torch
from joblib.externals import loky
from torch.utils.data import DataLoader

from flytekitplugins.multigpu.rank import errors
from flytekitplugins.multigpu.system import memory

FORK = multiprocessing.get_context("fork")


def loader(work):
    list(DataLoader([0], num_workers=1, collate_fn=work, multiprocessing_context=FORK))


def executor(work):
    with concurrent.futures.ProcessPoolExecutor(1, FORK) as workers:
        workers.submit(work, 0).result()


def pool(work):
    with FORK.Pool(1) as workers:
        workers.map(work, [0])


def spawn(work):
    torch.multiprocessing.start_processes(work, start_method="fork")


def joblib(work):
    with loky.ProcessPoolExecutor(1, context=FORK) as workers:
        workers.submit(work, 0).result()


def itself(work):
    work(0)


def die(_):
    os.kill(os.getpid(), signal.SIGKILL)


def bus_error(_):
    os.kill(os.getpid(), signal.SIGBUS)


def no_label(_):
    try:
        int("seven")
    except ValueError:
        {}["label"]


class BadSample(Exception):
    def __init__(self, index, why):
        super().__init__(f"sample {index} {why}\nand a second line")


def bad_sample(_):
    raise BadSample(7, "is empty")


class Unloadable:
    def __init__(self, _):
        pass

    def __reduce__(self):
        return int, ("seven",)


def killed_command(_):
    subprocess.check_call(["/bin/sh", "-c", "kill -9 $$"])


def killed_in_a_shell(_):
    subprocess.check_call("sh -c 'kill -9 $$'; exit $?", shell=True)


def failing_command(_):
    subprocess.check_call(["false"])


def huge_bytes(_):
    bytearray(2**50)


def huge_array(_):
    numpy.empty(2**50, "uint8")


def huge_tensor(_):
    torch.empty(2**48)


def report(name):
    place, work = (globals()[word] for word in name.split())
    try:
        place(work)
    except Exception as error:
        failure = errors.describe(SimpleNamespace(rank=1, pod="pod"), error, None)
        print(json.dumps([name, vars(failure)]), flush=True)


if __name__ == "__main__":
    memory._CGROUP = Path(sys.argv[1])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for each in sys.argv[2:]:
        (process := FORK.Process(target=report, args=[each])).start()
        process.join()

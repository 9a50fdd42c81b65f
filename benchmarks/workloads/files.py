"""Times what the watching of files slows down, and then leaves files behind: files.py FILES"""

import copy
import os
import sys
import tempfile
import time
import timeit
from pathlib import Path

from events import RANK, note


def cpu_seconds(call, number):
    return min(timeit.repeat(call, timer=time.thread_time, number=number, repeat=7)) / number


note("running")
if RANK == 0:
    containers = [{"a": [number], "b": (number, [])} for number in range(1000)]
    opening = cpu_seconds(lambda: open(os.__file__, "rb").close(), 2000)
    copying = cpu_seconds(lambda: copy.deepcopy(containers), 2)
    folder = Path(tempfile.mkdtemp(dir="."))
    for number in range(int(sys.argv[1])):
        (folder / str(number)).write_text("left")
    note("timed", opening=opening, copying=copying)
time.sleep(3600)

"""One real `install` in a process of its own, which can change user, pause or be killed on cue."""

import dataclasses
import json
import os
import re
import signal
import sys
import zlib

from flytekitplugins.multigpu.bundle import BundleError, fetch, install, unpack  # noqa: F401  (before setuid)

uri, destination, script = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
steps = 0


def pause():
    print("paused", flush=True)
    sys.stdin.readline()


def on_event(event, arguments):
    global steps
    steps += 1
    if steps == script.get("killed_at_step"):
        os.kill(os.getpid(), signal.SIGKILL)
    if event == "fcntl.flock" and script.pop("announce_lock", False):
        print("locking", flush=True)
    if event == "os.rename" and arguments[1].endswith(".bundle") and "publications" in script:
        with open(script["publications"], "a") as publications:
            publications.write("published\n")
    if event == "os.rename" and arguments[1] == script.get("pause_before_placing"):
        pause()


def on_call(frame, event, function):
    if event == "c_call" and function is zlib.crc32 and frame.f_code.co_name == "write":
        script["pause_at_write"] -= 1
        if script["pause_at_write"] == 0:
            pause()


if script.get("uid"):
    os.setgroups([])
    os.setgid(script["uid"])
    os.setuid(script["uid"])
if script.get("pause_at_start"):
    pause()
if "pause_at_write" in script:
    sys.setprofile(on_call)
sys.addaudithook(on_event)
try:
    result = dataclasses.asdict(install(uri, destination))
except BundleError as error:
    result = {"error": str(error), "recoverable": error.recoverable}
script.clear()
result["bytes_seen"] = sum(
    os.lstat(os.path.join(parent, name)).st_size for parent, _, names in os.walk(destination) for name in names
)
with open("/proc/self/status") as status:
    peak = re.search(r"VmHWM:\s+(\d+)", status.read())
result["peak_mib"] = peak and int(peak[1]) / 1024
print(json.dumps(result))

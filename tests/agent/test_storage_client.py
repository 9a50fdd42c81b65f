"""The agent's storage process, driven from an interpreter of its own, since the agent reaps every child."""

import json
import subprocess
import sys

SCRIPT = """
import asyncio, json, os, signal, sys
import psutil
from flytekitplugins.multigpu.agent.storage_client import Storage
from flytekitplugins.multigpu.system.processes import ProcessTree
from flytekitplugins.multigpu.system.spawner import Spawner

async def main(folder):
    tree = ProcessTree()
    storage = Storage(Spawner(tree, os.environ))

    async def outcome(*request, **options):
        try:
            return await storage.call(*request, **options)
        except Exception as error:
            return type(error).__name__

    os.mkfifo(f"{folder}/stalls")
    seen = {"absent": await outcome("read", f"{folder}/a")}
    seen["created"] = [await outcome("create", f"{folder}/a", text) for text in ("first", "second")]
    seen["refused"] = await outcome("write", f"{folder}/a/b")
    seen["bad bundle"] = await outcome("install", f"{folder}/a")
    seen["stalled"] = await outcome("read", f"{folder}/stalls", timeout=0.2)
    seen["beside a stall"] = await outcome("read", f"{folder}/a")
    pending = asyncio.ensure_future(outcome("read", f"{folder}/stalls"))
    await asyncio.sleep(0)
    psutil.Process().children()[0].send_signal(signal.SIGKILL)
    seen["killed"], seen["after that"] = await pending, await outcome("read", f"{folder}/a")
    await tree.sweep(everything=True)
    print(json.dumps(seen))

asyncio.run(main(sys.argv[1]))
"""


def test_every_call_ends_with_an_answer_or_a_typed_error(tmp_path):
    done = subprocess.run([sys.executable, "-c", SCRIPT, tmp_path], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {
        "absent": None,
        "created": ["first", "first"],
        "refused": "Refused",
        "bad bundle": "BundleError",
        "stalled": "Unavailable",
        "beside a stall": "first",
        "killed": "Unavailable",
        "after that": "first",
    }

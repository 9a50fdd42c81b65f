"""A job that crashes in each round, and measures its pod as each begins."""

import json
import os
import signal
import tempfile
import uuid
from pathlib import Path

import flytekit
import psutil
from flytekit.types.file import FlyteFile

from toolkit import count_run, shared


def measure_pod():
    agent = psutil.Process().parent()
    family = [each for each in agent.children() if each.pid != os.getpid()]
    logs, others = [], []
    for folder, folders, files in (each for root in (tempfile.gettempdir(), ".") for each in os.walk(root)):
        for name in (*folders, *files):
            try:
                size = os.lstat(os.path.join(folder, name)).st_size if name in files else 0
            except FileNotFoundError:
                continue
            (logs if "flyte-multigpu-logs-" in folder else others).append(size)
    return {
        "agent's memory": agent.memory_info().rss,
        "its children's memory": sum(each.memory_info().rss for each in family),
        "processes": len(family),
        "threads": agent.num_threads(),
        "open files": sum(each.num_fds() for each in (agent, *family)),
        "files and folders": len(others) + len(logs),
        "disk": sum(others),
        "logs": sum(logs),
    }


def restart(data: FlyteFile, restarts: int) -> int:
    from multiprocessing.shared_memory import SharedMemory

    with shared("measurements").open("a") as file:
        print(json.dumps(measure_pod()), file=file)
    context, round = flytekit.current_context(), count_run()
    assert context.checkpoint.read() == (str(round - 1).encode() if round else None)
    content = Path(data.download()).read_bytes()
    Path(context.working_directory, "copy").write_bytes(content)
    Path(tempfile.mkdtemp(), uuid.uuid4().hex).write_bytes(content)
    block = SharedMemory("-".join(shared("").parts[-3:]), create=True, size=len(content))
    context.checkpoint.write(str(round).encode())
    print(f"Round {round} has {block.size} bytes.")
    if round < restarts:
        os.kill(os.getpid(), signal.SIGKILL)
    return round


def start(jobs, config, restarts, size):
    (data := jobs.shared / "data").write_bytes(bytes(size))
    return jobs.start(restart, config, {"data": FlyteFile(str(data)), "restarts": restarts}, helpers=[measure_pod])


def measurements(jobs):
    file = jobs.shared / "measurements"
    return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []

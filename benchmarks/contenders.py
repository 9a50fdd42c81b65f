"""How each contender starts the workload, and a run of one. Flyte's contenders run their container's real command."""

import contextlib
import importlib
import json
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
import uuid
from collections import OrderedDict
from pathlib import Path

import psutil
from flytekit.configuration import FastSerializationSettings, ImageConfig, SerializationSettings
from flytekit.tools.translator import get_serializable

WORKLOAD = Path(__file__).with_name("workload.py")
PATH = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
# Without this, torchrun and the launchers built on it never recover from a crash on Gloo.
PEERS_NEED = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
RESTARTS = 100


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def container_command(directory, imports, config, *, fast=True, code=None):
    """The command of a task that runs the workload, with Flyte's templates filled in."""
    code = code or directory / "code"
    code.mkdir(exist_ok=True)
    shutil.copy(WORKLOAD, code)
    module = f"task_{uuid.uuid4().hex}"
    body = f"@task(task_config={config})\ndef run() -> int:\n    import workload\n    workload.work()\n    return 1\n"
    (code / f"{module}.py").write_text(f"from flytekit import task\n{imports}\n{body}")
    bundle = shutil.make_archive(str(directory / "fast0"), "gztar", code) if fast else None
    settings = SerializationSettings(
        ImageConfig.auto(img_name="example/image:1"),
        fast_serialization_settings=FastSerializationSettings(fast, ".", bundle),
    )
    sys.path.insert(0, str(code))
    template = get_serializable(OrderedDict(), settings, importlib.import_module(module).run).template
    sys.path.pop(0)
    (directory / "inputs.pb").touch()
    places = {
        "{{.input}}": f"{directory}/inputs.pb",
        "{{.outputPrefix}}": f"{directory}/out",
        "{{.rawOutputDataPrefix}}": f"{directory}/raw",
        "{{.checkpointOutputPrefix}}": f"{directory}/raw/checkpoints",
        "{{.prevCheckpointPrefix}}": '""',
    }
    return [places.get(word, word) for word in template.container.args]


def ours(name, options=""):
    def commands(directory, pods, ranks):
        config = f"{name}(nnodes={pods}, nproc_per_node={ranks}, max_restarts={RESTARTS}, {options})"
        return [container_command(directory, f"from flytekitplugins.multigpu import {name}", config)] * pods

    return commands


def stock_elastic(directory, pods, ranks):
    config = f"Elastic(nnodes={pods}, nproc_per_node={ranks}, max_restarts={RESTARTS}, increase_shared_mem=False)"
    return [container_command(directory, "from flytekitplugins.kfpytorch import Elastic", config)] * pods


def horovodrun(ranks):
    return ["horovodrun", "--gloo", "--disable-cache", "-np", str(ranks), "-H", f"127.0.0.1:{ranks}"]


def stock_horovod(directory, pods, ranks):
    """With the code unpacked beforehand, since the stock order does not run at all."""
    return [[*horovodrun(ranks), *container_command(directory, "", None, fast=False, code=directory / "pod-0")]]


def like_torchrun(program, *options):
    def commands(directory, pods, ranks):
        meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--local-addr=127.0.0.1"]
        shape = [f"--nnodes={pods}", f"--nproc-per-node={ranks}", f"--max-restarts={RESTARTS}"]
        return [[program, *shape, *meeting, *options, str(WORKLOAD)]] * pods

    return commands


def dlrover(directory, pods, ranks):
    return [["dlrover-run", "--nnodes=1", f"--nproc-per-node={ranks}", f"--max-restarts={RESTARTS}", str(WORKLOAD)]]


def start_dlrover_master(directory):
    """Before the clock starts. dlrover-run cannot start its own on this torch."""
    python, port = Path(shutil.which("dlrover-run", path=PATH)).with_name("python"), free_port()
    options = [f"--port={port}", "--node_num=1", "--job_name=bench", "--platform=local"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "cwd": directory}
    master = subprocess.Popen([python, "-m", "dlrover.python.master.main", *options], **quiet)
    while master.poll() is None:
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return master, {"DLROVER_MASTER_ADDR": f"127.0.0.1:{port}"}
        time.sleep(0.1)
    raise RuntimeError("DLRover's master did not start.")


CONTENDERS = {
    "ElasticTorch": ours("ElasticTorch"),
    "SafeHorovod": ours("SafeHorovod"),
    "stock Elastic": stock_elastic,
    "stock Horovod": stock_horovod,
    "torchrun": like_torchrun("torchrun"),
    "horovodrun": lambda directory, pods, ranks: [[*horovodrun(ranks), sys.executable, str(WORKLOAD)]],
    "ft_launcher": like_torchrun("ft_launcher", "--ignore-missing-fault-tol-cfg"),
    "dlrover-run": dlrover,
}
OPTIONAL_PEERS = [name for name in ("ft_launcher", "dlrover-run") if shutil.which(name, path=PATH)]


class Run:
    """Starts a contender's pods as processes on this machine, and ends them all on leaving."""

    def __init__(self, contender, scenario, pods=1, ranks=4, **variables):
        self.name, self.world_size = contender, pods * ranks
        self.directory = Path(tempfile.mkdtemp(prefix="bench-"))
        for index in range(pods):
            (self.directory / f"pod-{index}").mkdir()
        commands = CONTENDERS[contender](self.directory, pods, ranks)
        self._master, master = start_dlrover_master(self.directory) if contender == "dlrover-run" else (None, {})
        environment = {
            **os.environ,
            **master,
            **PEERS_NEED,
            **variables,
            "PATH": PATH,
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "BENCH_SCENARIO": scenario,
            "BENCH_DIRECTORY": str(self.directory),
            "PET_RDZV_ENDPOINT": f"127.0.0.1:{free_port()}",
        }
        (self.directory / "events").touch()
        self.began = time.monotonic()
        with (self.directory / "log").open("a") as log:
            self.pods = [
                subprocess.Popen(
                    command,
                    cwd=(home := self.directory / f"pod-{index}"),
                    env={**environment, "HOSTNAME": f"bench-worker-{index}", "TMPDIR": str(home)},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                )
                for index, command in enumerate(commands)
            ]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        for process in filter(None, [*self.pods, self._master]):
            process.kill()
            process.wait()
        shutil.rmtree(self.directory, ignore_errors=True)

    def processes(self):
        roots = [psutil.Process(pod.pid) for pod in self.pods if pod.poll() is None]
        return [process for root in roots for process in (root, *root.children(recursive=True))]

    def events(self, kind):
        lines = (self.directory / "events").read_text().split("\n")[:-1]
        return [event for event in map(json.loads, lines) if event["event"] == kind]

    def wait_for(self, kind, count, limit=60):
        """The last of `count` such events."""
        deadline = time.monotonic() + limit
        while True:
            over = time.monotonic() > deadline or all(pod.poll() is not None for pod in self.pods)
            if len(events := self.events(kind)) >= count:
                return events[count - 1]
            if over:
                raise RuntimeError(
                    f"{self.name} did not get to {kind!r}:\n{(self.directory / 'log').read_text()[-3000:]}"
                )
            time.sleep(0.1)

    def wait_for_exit(self):
        if any(statuses := [pod.wait() for pod in self.pods]) or (self.directory / "out" / "error.pb").exists():
            raise RuntimeError(f"{self.name} failed ({statuses}):\n{(self.directory / 'log').read_text()[-3000:]}")
        return time.monotonic()

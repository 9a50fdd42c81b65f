"""How each contender starts a workload, and a run of one. Flyte's contenders run their container's real command."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import click
import kit  # noqa: F401
import psutil
from observed_job import ObservedJob

from devcluster.storage import BlobStore, S3Server
from flytekitplugins.multigpu.explain.pods import pods_of
from registration import import_task, pack, serialize
from storage.emulators import minio_endpoint

WORKLOADS = Path(__file__).resolve().with_name("workloads")
PATH = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
# Without this, torchrun and the launchers built on it never recover from a crash on Gloo.
PEERS_NEED = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
RESTARTS = 100
_S3 = []
store_option = click.option("--store", type=click.Choice(["minio", "moto"]), default="minio", help="S3, on loopback.")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def container_command(directory, imports, config, call, *, fast=True, code=None):
    """The command of a task that makes this call, with Flyte's templates filled in."""
    code = code or directory / "code"
    shutil.copytree(WORKLOADS, code, dirs_exist_ok=True)
    body = f"@task(task_config={config})\ndef run() -> int:\n    {call}\n    return 1\n"
    task = import_task(code, f"import runpy, sys\nfrom flytekit import task\n{imports}\n{body}", "run")
    store, prefix = storage_of(directory)
    bundle = f"{prefix}/fast0.tar.gz" if fast else None
    if bundle:
        store.write(bundle, pack(code).read_bytes())
    store.write(f"{prefix}/inputs.pb", b"")
    places = {
        "{{.input}}": f"{prefix}/inputs.pb",
        "{{.outputPrefix}}": f"{prefix}/out",
        "{{.rawOutputDataPrefix}}": f"{prefix}/raw",
        "{{.checkpointOutputPrefix}}": f"{prefix}/raw/checkpoints",
        "{{.prevCheckpointPrefix}}": '""',
    }
    return [places.get(word, word) for word in pods_of(serialize(task, bundle))[0].container["args"]]


def storage_of(directory):
    """A run's store, and a prefix in it that is the run's own, since the first verdict under a prefix stands."""
    if not _S3:
        return BlobStore(directory), str(directory)
    store = BlobStore(_S3[-1])
    return store, f"{store.base}/{directory.name}"


@contextlib.contextmanager
def on_s3(server):
    """Runs in this block keep their code, inputs, checkpoints and results in an S3 server on loopback."""
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        if server == "moto":
            _S3.append(stack.enter_context(contextlib.closing(S3Server(Path(name)))).endpoint)
        elif ((tools := Path(os.environ["PLATFORM_TOOLS"])) / "minio").exists():
            _S3.append(stack.enter_context(minio_endpoint(tools, Path(name))))
        else:
            raise click.ClickException(f"MinIO is not in {tools}. `make bench` installs it; or give --store moto.")
        stack.callback(_S3.pop)
        yield


def ours(name, options=""):
    def commands(directory, pods, ranks, script):
        config = f"{name}(nnodes={pods}, nproc_per_node={ranks}, max_restarts={RESTARTS}, {options})"
        imports = f"from flytekitplugins.multigpu import {name}, run_script"
        return [container_command(directory, imports, config, f"run_script{tuple(script)!r}")] * pods

    return commands


def without_the_plugin(script):
    return f"sys.argv = {script!r}; runpy.run_path(sys.argv[0])"


def stock_elastic(directory, pods, ranks, script):
    config = f"Elastic(nnodes={pods}, nproc_per_node={ranks}, max_restarts={RESTARTS}, increase_shared_mem=False)"
    imports = "from flytekitplugins.kfpytorch import Elastic"
    return [container_command(directory, imports, config, without_the_plugin(script))] * pods


def horovodrun(ranks):
    return ["horovodrun", "--gloo", "--disable-cache", "-np", str(ranks), "-H", f"127.0.0.1:{ranks}"]


def stock_horovod(directory, pods, ranks, script):
    """With the code unpacked beforehand, since the stock order does not run at all."""
    command = container_command(directory, "", None, without_the_plugin(script), fast=False, code=directory / "pod-0")
    return [[*horovodrun(ranks), *command]]


def in_place(script):
    return [str(WORKLOADS / script[0]), *script[1:]]


def bare_horovod(directory, pods, ranks, script):
    return [[*horovodrun(ranks), sys.executable, *in_place(script)]]


def like_torchrun(program, *options):
    def commands(directory, pods, ranks, script):
        meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--local-addr=127.0.0.1"]
        shape = [f"--nnodes={pods}", f"--nproc-per-node={ranks}", f"--max-restarts={RESTARTS}"]
        return [[program, *shape, *meeting, *options, *in_place(script)]] * pods

    return commands


def dlrover(directory, pods, ranks, script):
    return [["dlrover-run", "--nnodes=1", f"--nproc-per-node={ranks}", f"--max-restarts={RESTARTS}", *in_place(script)]]


def start_dlrover_master(directory):
    """Before the clock starts. dlrover-run cannot start its own on this torch."""
    python, port = Path(shutil.which("dlrover-run", path=PATH)).resolve().with_name("python"), free_port()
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
    "ElasticTorch, auto_resume": ours("ElasticTorch", "auto_resume=True"),
    "SafeHorovod": ours("SafeHorovod"),
    "stock Elastic": stock_elastic,
    "stock Horovod": stock_horovod,
    "torchrun": like_torchrun("torchrun"),
    "horovodrun": bare_horovod,
    "ft_launcher": like_torchrun("ft_launcher", "--ignore-missing-fault-tol-cfg"),
    "dlrover-run": dlrover,
}
OPTIONAL_PEERS = [name for name in ("ft_launcher", "dlrover-run") if shutil.which(name, path=PATH)]


class Run(ObservedJob):
    """Starts a contender's pods as processes on this machine, and ends them all on leaving.

    `script` is a file of workloads/, with its arguments.
    """

    def __init__(self, contender, script, pods=1, ranks=4, **variables):
        super().__init__(contender, Path(tempfile.mkdtemp(prefix="bench-")), pods * ranks)
        for index in range(pods):
            (self.directory / f"pod-{index}").mkdir()
        commands = CONTENDERS[contender](self.directory, pods, ranks, script.split())
        self._master, master = start_dlrover_master(self.directory) if contender == "dlrover-run" else (None, {})
        environment = {
            **os.environ,
            **master,
            **(_S3[-1].environment() if _S3 else {}),
            **PEERS_NEED,
            **variables,
            "PATH": PATH,
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "HF_HUB_OFFLINE": "1",
            "BENCH_DIRECTORY": str(self.directory),
            "PET_RDZV_ENDPOINT": f"127.0.0.1:{free_port()}",
        }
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

    def log(self):
        return (self.directory / "log").read_text(errors="replace")[-3000:]

    def stored(self):
        store, prefix = storage_of(self.directory)
        return store.list(prefix)

    def has_ended(self):
        return all(pod.poll() is not None for pod in self.pods)

    def wait_for_exit(self):
        statuses, exited = [pod.wait() for pod in self.pods], time.monotonic()
        store, prefix = storage_of(self.directory)
        if any(statuses) or store.read_if_there(f"{prefix}/out/error.pb") is not None:
            raise RuntimeError(f"{self.name} failed ({statuses}):\n{self.log()}")
        return exited

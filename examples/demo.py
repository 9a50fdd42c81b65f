"""What `make demo` runs: starts a dev-cluster, runs the Horovod example on it, shows the result, and cleans up."""

import os
import shlex
import signal
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
DEV_CLUSTER = "dev-cluster/dev-cluster"
EXECUTION = "demo"


def run(*command: str) -> None:
    print(f"\n$ {shlex.join(command)}", flush=True)
    subprocess.run(command, check=True)


def accuracy() -> float:
    from flytekit.configuration import Config
    from flytekit.remote import FlyteRemote

    remote = FlyteRemote(Config.auto(os.environ["FLYTECTL_CONFIG"]), "flytesnacks", "development")
    execution = remote.sync(remote.fetch_execution(name=EXECUTION))
    if execution.error:
        sys.exit(f"The workflow failed with {execution.error.code}: {execution.error.message}")
    return execution.outputs["o0"]


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    os.chdir(ROOT)
    with tempfile.TemporaryDirectory(prefix="multigpu-demo-") as state:
        os.environ["DEV_CLUSTER_STATE"] = state
        os.environ["FLYTECTL_CONFIG"] = f"{state}/config.yaml"
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # The pods share this machine, which may have too few for four ranks.
        os.environ["GRPC_VERBOSITY"] = "ERROR"
        os.environ["VIRTUAL_ENV"] = sys.prefix
        os.environ["PATH"] = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
        logs = None
        try:
            run(DEV_CLUSTER, "up")
            logs = subprocess.Popen([DEV_CLUSTER, "logs", "--follow", EXECUTION])
            options = ["--remote", "--wait", "--poll-interval", "1", "--name", EXECUTION]
            run("pyflyte", "run", *options, "examples/horovod_workflow.py", "learn_spirals")
            result = accuracy()
        except subprocess.CalledProcessError as error:
            sys.exit(f"The demo stopped, because {error.cmd[0]} exited with status {error.returncode}.")
        finally:
            run(DEV_CLUSTER, "down")
            if logs:
                logs.wait()
    print(f"\nResult: trained on 2 pods of 2 ranks, the network labels {result:.1%} of new points correctly.")


if __name__ == "__main__":
    main()

"""The `dev-cluster` command."""

import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import click
import grpc
from flyteidl.admin.common_pb2 import ResourceListRequest
from flyteidl.core.execution_pb2 import WorkflowExecution
from flyteidl.service.admin_pb2_grpc import AdminServiceStub

from devcluster.logs import LogReader
from devcluster.server import queue
from devcluster.state import State
from devcluster.waiting import wait_until

SOURCES = Path(__file__).parent.parent
PLUGINS = ["pytorch", "mpi"]

with_state = click.option(
    "--state",
    type=click.Path(file_okay=False, path_type=Path),
    default=SOURCES.parent / ".dev-cluster",
    envvar="DEV_CLUSTER_STATE",
    show_envvar=True,
    callback=lambda _context, _option, directory: State(directory),
    help="The cluster's directory. Each cluster needs its own.",
)


@click.group()
def main() -> None:
    """A local stand-in for a Flyte backend, for development."""


@main.command()
@with_state
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="The gRPC port. By default, a free one.")
@click.option("--storage", type=click.Choice(["local", "s3"]), default="local", show_default=True)
@click.option("--s3-endpoint", metavar="URL", help="Use this S3 server, with the keys in FLYTE_AWS_* variables.")
@click.option("--isolate/--no-isolate", default=None, help="Give pods their own namespaces. By default, when root.")
@click.option("--env", multiple=True, metavar="NAME=VALUE", help="Set a variable in every pod.")
@click.option("--secrets", type=click.Path(exists=True, file_okay=False, path_type=Path), help="Holds GROUP/KEY files.")
@click.option("--error-aggregation", is_flag=True, help="One error file for each PyTorch worker; the earliest wins.")
@click.option("--disable-plugin", multiple=True, type=click.Choice(PLUGINS), help="Run that type as one ordinary pod.")
def up(
    state: State,
    s3_endpoint: str | None,
    env: tuple[str, ...],
    secrets: Path | None,
    disable_plugin: tuple[str, ...],
    **settings: Any,
) -> None:
    """Start the cluster in the background, and print the Flyte config for it."""
    if state.running():
        click.echo("The dev-cluster is running already. To change its settings, run `down` first.")
    else:
        if not all(re.match(r"[^=]+=", pair) for pair in env):
            raise click.BadParameter("Write each variable as NAME=VALUE.", param_hint="--env")
        files = [path for path in secrets.glob("*/*") if path.is_file()] if secrets else []
        settings["env"] = dict(pair.split("=", 1) for pair in env)
        settings["secrets"] = [(path.parent.name, path.name, path.read_text()) for path in files]
        settings["plugins"] = [plugin for plugin in PLUGINS if plugin not in disable_plugin]
        settings["s3"] = _given_s3(s3_endpoint) if s3_endpoint else None
        _start_daemon(state, settings)
    click.echo(_summary(state.running()))
    click.echo("\n" + re.sub(r"(secret-key:).*", r"\1 (in the file)", state.config.read_text()))
    click.echo(f"To use it:\n  export FLYTECTL_CONFIG={shlex.quote(str(state.config))}")


@main.command()
@with_state
def down(state: State) -> None:
    """Stop the cluster and kill its pods. Logs stay until the next `up`."""
    if record := state.running():
        with contextlib.suppress(ProcessLookupError):
            os.kill(record["pid"], signal.SIGTERM)
            try:
                wait_until(lambda: not state.running(), 30, str)
            except TimeoutError:
                os.kill(record["pid"], signal.SIGKILL)  # its pods follow by themselves
    click.echo("The dev-cluster has stopped." if record else _summary(None))


@main.command()
@with_state
def status(state: State) -> None:
    """Show the cluster and its executions. Exits with 1 if it is not running."""
    record = state.running()
    click.echo(_summary(record))
    if record is None:
        sys.exit(1)
    click.echo(f"Flyte config: {state.config}")
    with grpc.insecure_channel(record["endpoint"], [("grpc.enable_http_proxy", 0)]) as channel:
        for execution in AdminServiceStub(channel).ListExecutions(ResourceListRequest(), timeout=30).executions:
            phase = WorkflowExecution.Phase.Name(execution.closure.phase)
            click.echo(f"{execution.id.name}  {phase:<9}  {execution.spec.launch_plan.name}")


@main.command()
@with_state
@click.option("-f", "--follow", is_flag=True, help="Go on printing until the cluster stops.")
@click.argument("execution", required=False)
def logs(state: State, follow: bool, execution: str | None) -> None:
    """Print the pods' logs of an execution, by default of the newest."""
    reader = LogReader(state.data, execution)
    if not follow and (execution not in reader.known if execution else not reader.known):
        raise click.ClickException(f"There are no such logs in {state.directory}. `status` lists the executions.")
    while True:
        last = not (follow and state.running())
        for line in reader.new_lines(unfinished_too=last):
            click.echo(line)
        if last:
            return
        time.sleep(0.2)


@main.command()
@with_state
@click.argument("execution")
def suspend(state: State, execution: str) -> None:
    """Take all pods of an execution's PyTorchJob or MPIJob away, as a queue does. The attempt stays."""
    _ask_queue(state, "Suspend", execution)
    click.echo(f"The job of {execution} is suspended.")


@main.command()
@with_state
@click.argument("execution")
def resume(state: State, execution: str) -> None:
    """Start new pods for a suspended job."""
    _ask_queue(state, "Resume", execution)
    click.echo(f"The job of {execution} has resumed.")


def _ask_queue(state: State, method: str, execution: str) -> None:
    if (record := state.running()) is None:
        raise click.ClickException(_summary(None))
    with grpc.insecure_channel(record["endpoint"], [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            channel.unary_unary(f"/{queue.SERVICE}/{method}")(execution.encode())
        except grpc.RpcError as error:
            raise click.ClickException(f"{error.details()} `status` lists the executions.") from None


def _given_s3(url: str) -> dict[str, str]:
    try:
        key_id, key = os.environ["FLYTE_AWS_ACCESS_KEY_ID"], os.environ["FLYTE_AWS_SECRET_ACCESS_KEY"]
    except KeyError as missing:
        raise click.UsageError(f"--s3-endpoint needs the server's keys. Set the variable {missing}.") from None
    return {"url": url, "access_key_id": key_id, "secret_access_key": key}


def _start_daemon(state: State, settings: dict[str, Any]) -> None:
    try:
        state.directory.mkdir(parents=True, exist_ok=True)
        log = state.server_log.open("w")
    except OSError as error:
        raise click.ClickException(f"Cannot write to {state.directory}: {error}. Choose another --state.") from None
    with log:
        daemon = subprocess.Popen(
            [sys.executable, "-m", "devcluster.daemon"],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            cwd=state.directory,
            env={**os.environ, "PYTHONPATH": str(SOURCES), "AWS_EC2_METADATA_DISABLED": "true"},
            start_new_session=True,
        )
    assert daemon.stdin
    with daemon.stdin:
        daemon.stdin.write(json.dumps(settings).encode())
    with contextlib.suppress(TimeoutError):
        wait_until(lambda: state.running() or daemon.poll() is not None, 180, str)
    if not state.running():
        daemon.kill()
        raise click.ClickException(f"The dev-cluster did not start.\n{state.server_log.read_text().strip()}")


def _summary(record: dict[str, Any] | None) -> str:
    if record is None:
        return "The dev-cluster is not running."
    pods = "have their own namespaces" if record["isolated"] else "share this machine's network and files"
    return f"The dev-cluster is running at {record['endpoint']}. Pods {pods}. Blobs are in {record['store']}."

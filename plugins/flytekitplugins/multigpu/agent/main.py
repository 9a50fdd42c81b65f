"""Puts a pod's agent together, runs it, and leaves nothing behind."""

from __future__ import annotations

import asyncio
import contextlib
import os
import shutil
import signal
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from .. import bundle
from ..checkpoints.core.attempts import Attempt
from ..protocol.failure import Failed, Failure, setup_error
from ..protocol.messages import Verdict
from ..settings import platform
from ..settings.job import VERDICT_TIME, JobRequest
from ..storage.errors import StoreError
from ..system import init
from ..system.logs import agent_log, log
from ..system.memory_wording import SHARED
from ..system.processes import ProcessTree
from ..system.spawner import Spawner
from . import ending, roles
from .attempt_store import AttemptStore
from .cluster import Cluster
from .context import Pod
from .identity import Identity
from .invocation import Invocation
from .launcher import RankLauncher
from .round_runner import RoundRunner
from .service import Service
from .storage_client import Storage

_LAST_SWEEP_TIMEOUT = 10.0

ServiceFactory = Callable[[Pod], Service]


def run(
    job: JobRequest,
    invocation: Invocation,
    launcher: RankLauncher,
    services: Sequence[ServiceFactory],
    cluster: Cluster,
) -> int:
    """Returns the container's exit code."""
    init.leave_strangers_behind()
    with agent_log():
        return asyncio.run(_run(job, invocation, launcher, services, cluster))


async def _run(
    job: JobRequest,
    invocation: Invocation,
    launcher: RankLauncher,
    factories: Sequence[ServiceFactory],
    cluster: Cluster,
) -> int:
    pod, fault = _assemble(job, invocation, cluster)
    services = [make(pod) for make in factories]
    pod.spawner.environment.update(launcher.pod_environment(pod.settings, os.environ))
    for service in services:
        pod.spawner.environment.update(service.pod_environment())
    runner = RoundRunner(pod, launcher, services)
    _handle_signals(pod, runner)
    pod.background(runner.prepare(fault))
    pod.background(roles.take_part(pod, runner))
    try:
        return await pod.exit_code
    except StoreError as error:
        log.error(f"Giving up, because the blob store cannot be written: {error}")
        return 1
    except Exception:
        return await _report_own_fault(pod)
    finally:
        _ignore_signals()
        await pod.cancel_background()
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(pod.tree.sweep(everything=True), _LAST_SWEEP_TIMEOUT)
        shutil.rmtree(pod.directory, ignore_errors=True)


def _assemble(job: JobRequest, invocation: Invocation, cluster: Cluster) -> tuple[Pod, Failure | None]:
    """A fault in the set-up still gives a working agent, which is what stores the error."""
    fault = None
    try:
        identity = cluster.identify(os.environ)
    except Failed as error:
        job = replace(job, layout="single", min_pods=1, max_pods=1, spares=0)
        cluster = Cluster()
        identity, fault = cluster.identify(os.environ), error.failure
    try:
        settings = platform.resolve(job, os.environ)
    except platform.SettingError as error:
        settings, fault = platform.resolve(job, {}), fault or setup_error(f"In pod {identity.name}, {error}.")
    for warning in platform.unknown_variables(os.environ, bundle.VARIABLES):
        log.warning(warning)

    directory, lack = _private_directory(identity)
    tree = ProcessTree()
    environment = {name: value for name, value in os.environ.items() if name not in invocation.agent_only_variables}
    spawner = Spawner(tree, {"PYTHONUNBUFFERED": "1", **environment})
    storage = Storage(spawner, Attempt(*invocation.checkpoints) if invocation.checkpoints else None)
    holds_retries = invocation.retries_in_attempt and cluster.can_resume
    attempt_store = AttemptStore(
        storage, invocation.output_prefix, settings.timeouts.node_lost, holds_retries=holds_retries
    )
    logs = _log_directory(settings, identity, directory)
    loop = asyncio.get_running_loop()
    pod = Pod(
        settings,
        invocation,
        cluster,
        identity,
        directory,
        logs,
        tree,
        spawner,
        storage,
        attempt_store,
        loop.create_future(),
    )
    loop.set_exception_handler(pod.on_loop_error)
    return pod, fault or lack


def _private_directory(identity: Identity) -> tuple[Path, Failure | None]:
    """Without a temporary directory no task can run. The agent then works in shared memory, to say so."""
    try:
        return Path(tempfile.mkdtemp(prefix="flyte-multigpu-")), None
    except OSError as error:
        summary = f"pod {identity.name} has no temporary directory: {error}."
    os.environ["TMPDIR"] = tempfile.tempdir = SHARED
    remedy = "with `readOnlyRootFilesystem`, mount an `emptyDir` at /tmp, or point TMPDIR at a volume."
    return Path(tempfile.mkdtemp(prefix="flyte-multigpu-")), setup_error(summary, remedy)


def _log_directory(settings: platform.Settings, identity: Identity, fallback: Path) -> Path:
    directory = Path(
        settings.log_dir or Path(tempfile.gettempdir(), f"flyte-multigpu-logs-{os.getuid()}"), identity.name
    )
    try:
        # Ranks print secrets, and other users may share the temporary directory.
        directory.mkdir(0o777 if settings.log_dir else 0o700, parents=True, exist_ok=True)
    except OSError as error:
        log.warning(f"The ranks' log files go to {fallback}, and will not be kept: {error}")
        return fallback
    return directory


def _handle_signals(pod: Pod, runner: RoundRunner) -> None:
    loop = asyncio.get_running_loop()

    def leave() -> None:
        if not runner.leaving:
            pod.exit_timing.sigterm_at = time.monotonic()
            runner.leave()
            last_moment = pod.settings.timeouts.shutdown + VERDICT_TIME - 1
            loop.call_later(last_moment, ending.exit_without_verdict, pod, "its grace period is over")

    def caller_is_gone() -> None:
        loop.remove_reader(0)
        leave()

    for number in init.STOP_SIGNALS:
        loop.add_signal_handler(number, leave)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, init.STOP_SIGNALS)
    if pod.identity.is_local:
        loop.add_reader(0, caller_is_gone)


def _ignore_signals() -> None:
    """The operator deletes pods as soon as the job has ended. That must not turn this pod's exit into a failure."""
    signal.pthread_sigmask(signal.SIG_BLOCK, init.STOP_SIGNALS)
    for number in init.STOP_SIGNALS:
        asyncio.get_running_loop().remove_signal_handler(number)
        signal.signal(number, signal.SIG_IGN)


async def _report_own_fault(pod: Pod) -> int:
    """Another pod's fault is a lost node to the lead. The lead's own would be nobody's to tell."""
    trace = traceback.format_exc()
    log.error(f"The agent failed:\n{trace}")
    if not pod.is_lead:
        return 1
    summary = f"The agent of pod {pod.identity.name} failed: {trace.splitlines()[-1]}"
    remedy = "report this to flytekitplugins-multigpu, with the trace below."
    await pod.cancel_background()
    pod.exit_code = asyncio.get_running_loop().create_future()
    await ending.settle_and_exit(pod, Verdict(Failure("SYSTEM", summary, remedy, detail=trace, origin="system")))
    return await pod.exit_code

"""Everything a pod does once before it can host ranks: packages, the bundle, and the fork server."""

from __future__ import annotations

import asyncio
import contextlib
import importlib.util
import json
import os
import platform
import sys
from importlib import metadata
from pathlib import Path

from ..bundle import BundleError, Installed
from ..early_variables.core.scan import UNSEEN_SCRIPT, scan
from ..protocol.failure import Failed, Failure, setup_error
from ..protocol.messages import Ready
from ..protocol.steps import Step
from ..protocol.workload import workload
from ..storage.errors import StoreError
from ..storage.outage import Outage, ride_out_async
from ..system.logs import STDERR, STDOUT, ProcessLog, log
from . import gpu_count
from .context import Pod
from .launcher import RankLauncher

_COMPARED_PACKAGES = ("flytekitplugins-multigpu", "torch", "horovod")
_FILESYSTEM_MODULES = {"s3": "s3fs", "gs": "gcsfs", "abfs": "adlfs", "abfss": "adlfs"}


async def prepare(pod: Pod, launcher: RankLauncher) -> Ready:
    """Raises Failed."""
    hosts_ranks = pod.identity.hosts_ranks
    installed = None
    # pip may need the bundle's files, and the fork server must import what pip installs.
    if packages := list(pod.invocation.runtime_packages):
        installed = await _install_bundle(pod)
        await _install_packages(pod, packages)
    _require(launcher, pod.identity.name)
    modules = _modules_to_preload(pod, launcher, hosts_ranks)
    warming = pod.background(pod.spawner.warm_up(modules))
    if hosts_ranks and not packages:
        installed = await _install_bundle(pod)
    pod.step = Step.IMPORTING
    if hosts_ranks and await _take_early_variables(pod):
        warming.cancel()
        await asyncio.wait([warming])
        await pod.spawner.warm_up(modules)
    else:
        await warming
    await pod.spawner.adopt_callers_copy()
    pod.code_needs_fresh_process |= pod.settings.start_method == "spawn"
    if installed and (hidden := pod.spawner.hidden_by_forking(installed.top_level)):
        log.info(f"Ranks will start afresh, so that they load the bundle's own {', '.join(sorted(hidden))}.")
        pod.code_needs_fresh_process = True
    return Ready(await _count_slots(pod) if hosts_ranks else 0, installed.digest if installed else None, _versions())


async def _take_early_variables(pod: Pod) -> bool:
    """Gives every process what the task's module is sure to set for torch and NumPy. True if that changes any."""
    module, function = pod.invocation.task_module, pod.invocation.task_function
    if module is None or pod.settings.job.launcher == "single":
        return False
    search_path = {**os.environ, **pod.code_environment}.get("PYTHONPATH", "").split(os.pathsep)
    roots = [Path(entry) for entry in (*filter(None, search_path), ".")]
    found = await asyncio.to_thread(scan, module, function or "", roots, os.environ)
    if unknown := found.computed | found.in_function:
        log.info(f"Ranks will start afresh, so that torch and NumPy see {', '.join(sorted(unknown))}.")
    pod.spawner.lacks_early_variables = bool(found.computed)
    pod.spawner.has_unseen_script = UNSEEN_SCRIPT in found.in_function
    pod.code_needs_fresh_process = bool(found.in_function - {UNSEEN_SCRIPT})
    before = pod.spawner.environment
    kept = {name: value for name, value in before.items() if name not in found.defaulted}
    pod.spawner.environment = {**kept, **found.values}
    return pod.spawner.environment != before


def _require(launcher: RankLauncher, pod_name: str) -> None:
    importlib.invalidate_caches()
    for package, remedy in launcher.required_packages.items():
        if importlib.util.find_spec(package.lower()) is None:
            raise Failed(setup_error(f"{package} is not installed in pod {pod_name}: {remedy}"))


def _modules_to_preload(pod: Pod, launcher: RankLauncher, hosts_ranks: bool) -> list[str]:
    if not hosts_ranks:
        return list(launcher.preloaded_modules)
    filesystem = _FILESYSTEM_MODULES.get(pod.invocation.output_prefix.partition("://")[0])
    return [workload().rank_entry, *filter(None, [filesystem]), *launcher.preloaded_modules, *launcher.task_modules]


async def _install_bundle(pod: Pod) -> Installed | None:
    fast_execute = pod.invocation.fast_execute
    if fast_execute is None:
        return None
    pod.step = Step.FETCHING_CODE
    uri, destination, timeout = fast_execute.uri, fast_execute.dest_dir or "", pod.settings.timeouts.startup
    try:
        answer = await ride_out_async(
            lambda: pod.storage.call("install", uri, destination, timeout=timeout), Outage("fetch the task's code")
        )
    except (BundleError, StoreError) as error:
        summary = f"pod {pod.identity.name} could not get the task's code: {error}"
        recoverable = not isinstance(error, BundleError) or error.recoverable
        failure = Failure("BundleError", summary, recoverable=recoverable, origin="system", pod=pod.identity.name)
        raise Failed(failure) from error
    installed = Installed(**json.loads(answer or "{}"))
    pod.code_environment = fast_execute.environment(installed, os.environ)
    return installed


async def _install_packages(pod: Pod, packages: list[str]) -> None:
    pod.step = Step.INSTALLING_PACKAGES
    output = ProcessLog("pip")
    fds = [output.pipe(STDOUT), output.pipe(STDERR)]
    pip = pod.tree.spawn(
        [sys.executable, "-m", "pip", "install", *packages], pod.spawner.environment, fds, lasting=True
    )
    for fd in fds:
        os.close(fd)
    if await pip.wait() != 0:
        # A plain task goes on too: the image may have the packages already.
        log.warning("pip could not install the image's `runtime_packages`. Its output is above.")


async def _count_slots(pod: Pod) -> int:
    if pod.settings.job.ranks_per_pod != "auto":
        return pod.settings.job.ranks_per_pod
    pod.step = Step.COUNTING_GPUS
    counter = await pod.spawner.start(gpu_count.__name__, "gpu-count", ProcessLog("multigpu"), lasting=True)
    answer = await counter.link.receive()
    counter.link.close()
    if not isinstance(answer, gpu_count.GpuCount):
        summary = f"pod {pod.identity.name} could not count its GPUs."
        remedy = "give `nproc_per_node` a number."
        raise Failed(setup_error(summary, remedy, detail=await counter.output_tail(), recoverable=True))
    if answer.count == 0:
        log.warning('No GPU is visible, so nproc_per_node="auto" starts one rank.')
    return max(1, answer.count)


def _versions() -> dict[str, str]:
    versions = {"Python": platform.python_version()}
    for package in (workload().package, *_COMPARED_PACKAGES):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions

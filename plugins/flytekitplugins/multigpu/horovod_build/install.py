"""Takes the shortest way to a proven Horovod: what is installed, a cached wheel, or a build."""

from __future__ import annotations

import contextlib
import enum
import hashlib
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from ..system import locks
from . import packages
from .errors import HorovodBuildError
from .proof import prove_all_reduce
from .steps import BuildLog
from .target import HOROVOD_VERSION, Target, inspect_environment
from .toolchain import require_toolchain
from .wheel import build_wheel, default_jobs, tool_environment


class Outcome(enum.Enum):
    ALREADY_INSTALLED = "already installed"
    FROM_CACHE = "installed from the wheel cache"
    BUILT = "built and installed"


def default_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "flyte-multigpu")


def install_horovod(
    *,
    say: Callable[[str], None],
    cache_dir: Path | None = None,
    source: Path | None = None,
    jobs: int | None = None,
    rebuild: bool = False,
    require_nccl: bool = False,
) -> Outcome:
    """Installs Horovod for this interpreter's torch. Raises `HorovodBuildError`."""
    if source is not None:
        packages.verify_source(source)
    target, installed_version = inspect_environment()
    is_current = target.is_met_by(installed_version) and not rebuild
    if "+nccl." not in (str(installed_version) if is_current else target.version):
        if require_nccl:
            raise HorovodBuildError(f"NCCL was required, but {_why_no_nccl(target)}")
        if target.torch.cuda_version:
            say(f"Warning: no NCCL support, because {_why_no_nccl(target)}")

    entry = (cache_dir or default_cache_dir()).absolute() / "horovod" / target.cache_key
    proved = entry / f"proved-{hashlib.sha256(os.fsencode(sys.prefix)).hexdigest()[:12]}"
    if is_current and os.path.exists(proved):
        return Outcome.ALREADY_INSTALLED

    try:
        with _exclusive(entry, say):
            proved.unlink(missing_ok=True)
            log = _fresh_log(entry / "install.log")
            outcome = Outcome.ALREADY_INSTALLED
            if not is_current:
                outcome = _install(target, entry, source, jobs or default_jobs(), rebuild, log, say)
            say("Checking with an all-reduce between two ranks")
            prove_all_reduce(log)
            proved.touch()
    except OSError as error:
        raise HorovodBuildError(f"{error}. Free some space, or choose a writable --cache-dir.") from error
    return outcome


def _install(
    target: Target,
    entry: Path,
    source: Path | None,
    jobs: int,
    rebuild: bool,
    log: BuildLog,
    say: Callable[[str], None],
) -> Outcome:
    wheel = None if rebuild else next(entry.glob("horovod-*.whl"), None)
    outcome = Outcome.FROM_CACHE if wheel else Outcome.BUILT
    if wheel is None:
        require_toolchain(target.torch.cxx_standard, tool_environment(os.environ))
    packages.install_command()
    if missing := packages.missing_requirements():
        say(f"Installing {', '.join(missing)}")
        packages.install(missing, log)
    if wheel is None:
        with tempfile.TemporaryDirectory(prefix="horovod-build-") as scratch:
            source = source or _cached_source(entry.parent, Path(scratch), log, say)
            build_log = _fresh_log(entry / "build.log")
            say(
                f"Building Horovod {HOROVOD_VERSION} for torch {target.torch.version} with "
                f"{'Gloo and NCCL' if target.nccl else 'Gloo'}, {jobs} at a time. This takes a few minutes, once.\n"
                f"  log: {build_log.path}"
            )
            wheel = _publish(build_wheel(source, target, Path(scratch), jobs, build_log, say), entry)
    say(f"Installing {wheel}")
    packages.install(["--no-deps", "--no-index", "--force-reinstall", str(wheel)], log)
    return outcome


def _cached_source(directory: Path, scratch: Path, log: BuildLog, say: Callable[[str], None]) -> Path:
    cached = directory / packages.SOURCE_NAME
    with contextlib.suppress(FileNotFoundError, HorovodBuildError):
        packages.verify_source(cached)
        return cached
    say(f"Downloading {packages.SOURCE_NAME}")
    downloaded = packages.download_source(scratch, log)
    packages.verify_source(downloaded)
    return _publish(downloaded, directory)


def _publish(file: Path, directory: Path) -> Path:
    partial = directory / f"partial-{os.getpid()}"
    shutil.copyfile(file, partial)
    return partial.replace(directory / file.name)


def _fresh_log(path: Path) -> BuildLog:
    path.write_text("")
    return BuildLog(path)


@contextlib.contextmanager
def _exclusive(entry: Path, say: Callable[[str], None]) -> Iterator[None]:
    entry.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(locks.exclusive(str(entry / "lock"), wait=False))
        except BlockingIOError:
            say("Waiting for another install-horovod to finish")
            stack.enter_context(locks.exclusive(str(entry / "lock")))
        yield


def _why_no_nccl(target: Target) -> str:
    if not target.torch.cuda_version:
        return f"torch {target.torch.version} has no CUDA. Install a CUDA build of torch."
    if not target.nvcc:
        return (
            "nvcc was not found, so Horovod will take CPU tensors only. "
            f"For GPUs, install the CUDA {target.torch.cuda_version} toolkit, or set HOROVOD_CUDA_HOME."
        )
    return "NCCL was not found, so GPU tensors will pass through host memory. Install it, or set HOROVOD_NCCL_HOME."

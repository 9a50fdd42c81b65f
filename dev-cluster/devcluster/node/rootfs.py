"""Plans an isolated container's file system: the machine's, with a private `/`, `/root` and `/dev/shm`."""

import functools
import os
import stat
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from devcluster.node.container import Mount
from devcluster.node.environment import image_environment

ROOT_HOME = Path("/root")
REPLACED = {ROOT_HOME, Path("/proc"), Path("/sys")}


def plan_mounts(*, root_home: Path, state: Path, extra: list[Mount], shm_size: str, as_root: bool) -> list[Mount]:
    """List the steps that fill an empty root directory. None of them changes a directory of the machine."""
    # A directory is rebuilt entry by entry where it needs a new mount point, or would keep another user out.
    new_points = [Path(target) for _, _, target in extra if not os.path.exists(target)]
    rebuilt = {next(parent for parent in point.parents if parent.exists()) for point in new_points}
    if not as_root:
        rebuilt |= {path for needed in (state, *_software()) for path in (needed, *needed.parents) if _closed(path)}
    cgroups = Path("/sys/fs/cgroup")
    return [
        *_mirror(Path("/")),
        ("proc", "", "/proc"),
        ("sysfs", "", "/sys"),
        *([("bind", str(cgroups), str(cgroups))] if cgroups.exists() else []),
        ("tmpfs", f"size={shm_size}", "/dev/shm"),
        ("bind", str(root_home), str(ROOT_HOME)),
        *[("bind-read-only", str(path), str(path)) for path in _tops_under_root_home(_software())],
        *([("bind", str(state), str(state))] if ROOT_HOME in state.parents else []),
        *[step for directory in sorted(rebuilt - {Path("/"), ROOT_HOME}) for step in _rebuild(directory)],
        *extra,
    ]


def _rebuild(directory: Path) -> list[Mount]:
    mode = stat.S_IMODE(directory.stat().st_mode) | 0o055
    return [("tmpfs", f"mode={mode:o}", str(directory)), *_mirror(directory)]


def _mirror(directory: Path) -> Iterator[Mount]:
    for entry in directory.iterdir():
        if entry in REPLACED:
            continue
        if entry.is_symlink():
            yield "link", os.readlink(entry), str(entry)
        else:
            yield "bind", str(entry), str(entry)


def _closed(path: Path) -> bool:
    return path.is_dir() and not path.stat().st_mode & stat.S_IXOTH


def _tops_under_root_home(paths: Iterable[Path]) -> set[Path]:
    return {Path(*path.parts[:3]) for path in paths if ROOT_HOME in path.parents}


@functools.cache
def _software() -> frozenset[Path]:
    """Where Python, its packages, this repository and whatever the environment names are."""
    named = [part for value in image_environment().values() for part in value.split(os.pathsep)]
    places = [sys.prefix, sys.base_prefix, os.path.realpath(sys.executable), __file__, *sys.path, *named]
    return frozenset(Path(place) for place in places if os.path.isabs(place) and os.path.exists(place))

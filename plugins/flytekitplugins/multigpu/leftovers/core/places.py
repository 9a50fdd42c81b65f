"""Which folders go with the pod, so that a new pod would not have what a round leaves in them."""

from __future__ import annotations

import enum
import os
import pwd
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass


class Kind(str, enum.Enum):
    OWN = "own"  # Only the job writes here, so whatever is new is a round's.
    SHARED = "shared"  # A sidecar or the user may write here too, so only what a rank wrote may be moved.
    COMMON = "common"  # Like /tmp on a machine: only what a rank made right in it, and not inside another's folder.
    SCRATCH = "scratch"  # Promised to stay. It only shows that a round resumed.
    OUTSIDE = "outside"


_EMPTY_DIR = "kubernetes.io~empty-dir"
_SYSTEM = ("/proc", "/sys", "/dev", "/run", "/var/run", "/etc", "/usr", "/lib", "/lib64", "/bin", "/sbin")
_COMMON = ("/tmp", "/var/tmp")
_LOCAL_FILE_SYSTEMS = {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "overlay", "tmpfs"}
# Libraries keep these right by themselves, and the last two are this package's and flytekit's.
_IGNORED_NAME = re.compile(
    r"__pycache__|site-packages|dist-packages|node_modules|\.git|\.venv|\.triton|\.nv|\.conda|torchinductor_.*"
    r"|wandb|mlruns|mlartifacts|mlflow\.db(-\w+)?"
    r"|torch_extensions|pymp-\w+|nccl-\w+|torch_\d+_\d+_\d+|sem\..+|\.?flyte-multigpu.*|flyte-?[a-z0-9_]{8}"
)
_LIBRARY_CACHES = ("huggingface", "torch", "pip", "uv", "triton", "matplotlib")
_CACHE_VARIABLES = (
    *("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"),
    *("CUDA_CACHE_PATH", "TORCH_EXTENSIONS_DIR", "FLYTE_MULTIGPU_CACHE_DIR"),
)


@dataclass(frozen=True)
class Mount:
    point: str
    root: str
    """Its path within the file system that it comes from."""
    type: str

    @property
    def goes_with_pod(self) -> bool:
        return _EMPTY_DIR in self.root or (self.type == "tmpfs" and self.root == "/")


def parse_mounts(mountinfo: str) -> list[Mount]:
    """Of several mounts at one point, only the last."""
    mounts = {}
    for line in mountinfo.splitlines():
        fields = [re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), field) for field in line.split(" ")]
        mounts[fields[4]] = Mount(fields[4], fields[3], fields[fields.index("-") + 1])
    return list(mounts.values())


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def with_parents(path: str) -> Iterator[str]:
    while len(path) > 1:
        yield path
        path = os.path.dirname(path)


class Places:
    def __init__(self, kinds: Mapping[str, Kind]) -> None:
        self.kinds = dict(kinds)

    def place_of(self, path: str) -> tuple[str, Kind]:
        """The nearest folder above or at `path` that has a kind."""
        while path not in self.kinds:
            path, name = os.path.split(path)
            if not name or _IGNORED_NAME.fullmatch(name):
                return path, Kind.OUTSIDE
        return path, self.kinds[path]

    def is_named_as_cache(self, path: str) -> bool:
        return "cache" in path[len(self.place_of(path)[0]) :].lower()

    def leads_on(self, folder: str, name: str) -> bool:
        """Whether an entry belongs to the same place as its folder."""
        return os.path.join(folder, name) not in self.kinds and not _IGNORED_NAME.fullmatch(name)


def find(
    working: Iterable[str],
    temporary: str,
    kept: Iterable[str],
    mounts: Iterable[Mount],
    environ: Mapping[str, str],
    *,
    local: bool,
) -> Places:
    """`kept` are folders that must be left alone wherever they lie, such as a blob store on the disk."""
    in_kubernetes = "KUBERNETES_SERVICE_HOST" in environ and not local
    home = os.path.realpath(environ.get("HOME") or "/")
    temporary = os.path.realpath(temporary)
    mounts = sorted(mounts, key=lambda mount: len(mount.point))

    def mount_of(folder: str) -> Mount:
        return next((m for m in reversed(mounts) if is_within(folder, m.point)), Mount("/", "/", ""))

    def outlives_pod(folder: str) -> bool:
        mount = mount_of(folder)
        if local or mount.point == "/" or mount.goes_with_pod:
            return False
        # Where pods are made of namespaces on one machine, their folders lie somewhere on its disks.
        return in_kubernetes or mount.point == folder or mount.type not in _LOCAL_FILE_SYSTEMS

    kinds: dict[str, Kind] = dict.fromkeys(_SYSTEM, Kind.OUTSIDE)
    for mount in mounts:
        is_system = any(is_within(mount.point, folder) for folder in _SYSTEM) and mount.point != "/dev/shm"
        kinds[mount.point] = Kind.SHARED if mount.goes_with_pod and not (local or is_system) else Kind.OUTSIDE
    kinds["/"] = Kind.SHARED if in_kubernetes else Kind.COMMON
    if local:
        kinds["/dev/shm"] = Kind.COMMON
    for folder in _COMMON:
        is_volume = (in_kubernetes or mount_of(folder).type not in _LOCAL_FILE_SYSTEMS) and outlives_pod(folder)
        kinds[folder] = Kind.OUTSIDE if is_volume else Kind.COMMON

    machines = () if in_kubernetes else (*_COMMON, *([] if mount_of(home).goes_with_pod else _login_home()))
    for folder in {home, temporary} - {"/"}:
        if local or folder in machines:
            kinds[folder] = Kind.COMMON
        else:
            kinds[folder] = Kind.OUTSIDE if outlives_pod(folder) else Kind.OWN
    for folder in map(os.path.realpath, working):
        if folder != "/" and folder not in _COMMON:
            kinds[folder] = Kind.OUTSIDE if outlives_pod(folder) else Kind.SHARED if local else Kind.OWN

    caches = environ.get("XDG_CACHE_HOME") or os.path.join(home, ".cache")
    named = [*kept, *(os.path.join(caches, name) for name in _LIBRARY_CACHES), *map(environ.get, _CACHE_VARIABLES)]
    for folder in map(os.path.realpath, filter(None, named)):
        kinds.setdefault(folder, Kind.OUTSIDE)
    return Places(kinds)


def _login_home() -> list[str]:
    try:
        return [os.path.realpath(pwd.getpwuid(os.getuid()).pw_dir)]
    except KeyError:
        return []

"""Gives a pod's container its files and environment, and starts it."""

import os
import secrets
import shutil
import tempfile
from pathlib import Path

from devcluster.node.container import Container, Mount, Sandbox
from devcluster.node.environment import expand_variables, image_environment
from devcluster.node.network import Link
from devcluster.node.rootfs import plan_mounts
from devcluster.node.spec import PodPlan, PodSpec

# As in the kubelet's paths. In /proc/self/mountinfo it marks what goes with the pod.
EMPTY_DIR = "kubernetes.io~empty-dir"


class Launcher:
    def __init__(self, name: str, spec: PodSpec, plan: PodPlan, base: Path, state: Path, link: Link | None) -> None:
        self._name, self._spec, self._plan, self._base, self._state, self._link = name, spec, plan, base, state, link
        self.hostname = spec.hostname or name
        self.address = link.address if link else "127.0.0.1"
        self.uid = (spec.uid if plan.uid is None else plan.uid) if link else None
        self.log, self.hosts_file = base / "log", base / "hosts"
        self._layer = base / "fs"
        self.directory, self._home, self.tmp = self._layer / "work", self._layer / "home", self._layer / "tmp"
        self.root_home = self._layer / EMPTY_DIR / "root"
        self.reset_files()
        self.log.touch()
        # A socket's path holds 107 bytes, and DataLoader workers put theirs in TMPDIR.
        self._short_tmp = Path(tempfile.gettempdir(), f"pod-{secrets.token_hex(6)}")
        self._short_tmp.symlink_to(self.tmp)

    def close(self) -> None:
        self._short_tmp.unlink(missing_ok=True)

    def reset_files(self) -> None:
        """A restarted container keeps its volumes and loses every other file."""
        shutil.rmtree(self._layer, ignore_errors=True)
        for path in (self.directory, self._home, self.tmp, self.root_home):
            path.mkdir(parents=True, exist_ok=True)
            if self.uid is not None and path != self.root_home:
                os.chown(path, self.uid, self.uid)

    def start(self) -> Container:
        spec = self._spec
        fields = {
            "metadata.name": self._name,
            "metadata.namespace": spec.namespace,
            "spec.nodeName": f"node-{self._base.name}",
            "status.podIP": self.address,
        }
        declared = {**spec.env, **{name: fields.get(path, "") for name, path in spec.field_env.items()}}
        own = {"HOSTNAME": self.hostname, "HOME": str(self._home), "TMPDIR": str(self._short_tmp)}
        env = {**image_environment(), **own, **declared, **self._plan.env}
        argv = [expand_variables(word, declared) for word in (*spec.command, *spec.args)]
        if self._link is None:
            return Container(self._with_private_root_home(argv), env, self.directory, self.log)
        return Container(argv, env, self.directory, self.log, self._sandbox(self._link))

    def _with_private_root_home(self, argv: list[str]) -> list[str]:
        """Without a mount namespace, the best that can be done is to redirect the arguments that name /root."""
        redirected = [("--dest-dir", "/root"), ("--dynamic-dest-dir", "/root")]
        pairs = zip(["", *argv], argv, strict=False)
        return [str(self.root_home) if (flag, word.rstrip("/")) in redirected else word for flag, word in pairs]

    def _sandbox(self, link: Link) -> Sandbox:
        name_service = self._base / "nsswitch.conf"
        name_service.write_text("passwd: files\ngroup: files\nhosts: files\n")
        extra: list[Mount] = [
            ("bind", str(self.hosts_file), "/etc/hosts"),
            ("bind", str(name_service), "/etc/nsswitch.conf"),
        ]
        for number, volume in enumerate(self._spec.volumes):
            source = volume.host_path or self._base / "volumes" / EMPTY_DIR / str(number)
            if volume.host_path is None:
                source.mkdir(parents=True, exist_ok=True)
                source.chmod(0o777)
            extra.append(("bind-read-only" if volume.read_only else "bind", str(source), volume.mount_path))
        mounts = plan_mounts(
            root_home=self.root_home,
            state=self._state,
            extra=extra,
            shm_size=str(self._plan.shm_size or self._spec.shm_size),
            as_root=not self.uid,
        )
        (root := self._base / "rootfs").mkdir(exist_ok=True)
        return Sandbox(self.hostname, link.namespace.fd, str(root), mounts, self.uid)

"""A pod: its life as the kubelet runs it, and the faults that a test can inflict on it."""

import contextlib
import re
import signal
import subprocess
import threading
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

import psutil

from devcluster.errors import Refused
from devcluster.node.container import Container
from devcluster.node.dns import Zone
from devcluster.node.launch import Launcher
from devcluster.node.network import Network
from devcluster.node.spec import PodPlan, PodSpec
from devcluster.waiting import wait_until

RESTART_DELAYS = [0.0, 0.5, 1.0, 2.0, 5.0]  # the kubelet's 0, 10, 20, 40 s and so on, shortened


class Pod:
    def __init__(
        self,
        name: str,
        spec: PodSpec,
        plan: PodPlan,
        *,
        base: Path,
        state: Path,
        network: Network | None,
        zone: Zone | None,
        on_change: Callable[[], None],
    ) -> None:
        self.name, self.spec, self.plan = name, spec, plan
        self.phase: Literal["Pending", "Running", "Succeeded", "Failed"] = "Pending"
        self.exit_codes: list[int] = []
        self.orphans: list[str] = []
        self.shared_memory_left: list[str] = []
        self.restarts = 0
        self.deleted = self.terminating = self.lost = self.oom_killed = self.evicted = False
        self.replaceable = True
        self.ended = threading.Event()
        self._link = network.attach(plan.interface, plan.decoy_bridge) if network else None
        self._launcher = Launcher(name, spec, plan, base, state, self._link)
        self.address, self.directory = self._launcher.address, self._launcher.directory
        self.root_home = self._launcher.root_home  # what the pod sees as /root
        self.tmp = self._launcher.tmp  # its TMPDIR
        self._zone, self._on_change = zone or Zone(), on_change
        self._has_service, self._dns_ready = zone is not None, plan.dns
        self._container: Container | None = None
        self._lock = threading.RLock()
        self._released, self._stopping = threading.Event(), threading.Event()
        own_address = "127.0.1.1" if plan.own_name_is_loopback else self.address
        self._zone.subscribe(self._launcher.hosts_file, self._launcher.hostname, own_address)
        threading.Thread(target=self._live, name=name, daemon=True).start()

    def __repr__(self) -> str:
        return f"<Pod {self.name} {self.phase} exit_codes={self.exit_codes}>"

    def log(self) -> str:
        """Both output streams, of all runs of the container."""
        return self._launcher.log.read_text(errors="replace")

    def wait_for_log(self, regex: str, timeout: float = 60) -> re.Match[str]:
        def search() -> re.Match[str] | None:
            ended = self.ended.is_set()
            found = re.search(regex, self.log(), re.MULTILINE)
            if ended and not found:
                raise TimeoutError(f"{self} ended without logging {regex!r}:\n{self.log()}")
            return found

        return wait_until(search, timeout, lambda: f"{self} has not logged {regex!r}:\n{self.log()}")

    def processes(self) -> list[int]:
        """The machine's ids of the live processes, the main one first."""
        with self._lock:  # A container can run, and log, before its start has returned.
            container = self._container
        if container is None:
            return []
        return sorted((process.pid for process in container.processes()), key=lambda pid: pid != container.pid)

    def exec(self, argv: Sequence[str], timeout: float = 60) -> subprocess.CompletedProcess[str]:
        container = self._running_container()
        if self._link:
            uid = self._launcher.uid
            user = [] if uid is None else [f"--setuid={uid}", f"--setgid={uid}"]
            argv = ["nsenter", f"--target={container.pid}", "-m", "-u", "-i", "-n", "-p", "-r", "-w", *user, *argv]
        return subprocess.run(
            argv, env=container.env, cwd=self.directory, input="", capture_output=True, text=True, timeout=timeout
        )

    def release(self) -> None:
        self._released.set()

    def publish_dns(self) -> None:
        with self._lock:
            self._dns_ready = True
            self._update_dns()

    def kill(self, oom: bool = True) -> None:
        """SIGKILL the container. The restart policy decides what follows."""
        container = self._running_container()
        self.oom_killed = oom
        container.signal(signal.SIGKILL)

    def evict(self, replace: bool = True) -> None:
        """Delete the pod: SIGTERM now, SIGKILL after its grace period. Returns at once."""
        self.replaceable = replace
        self.delete()

    def evict_for_pressure(self) -> None:
        """What a kubelet that is short of memory or disk does: SIGKILL, and the pod is Failed but not deleted."""
        self._running_container()
        with self._lock:
            self.evicted = True
            self._stop()
            self._signal(signal.SIGKILL)

    def disconnect(self, *peers: "Pod") -> None:
        """Silently drop all the pod's traffic, or only what it sends to `peers`."""
        if self._link is None:
            raise Refused("Only isolated pods can be disconnected. Run as root.")
        if not peers:
            self._link.cut()
        for peer in peers:
            self._link.cut_towards(peer.address)

    def throttle(self, bytes_per_second: int) -> None:
        """Limit what the pod sends, for good."""
        if self._link is None:
            raise Refused("Only isolated pods can be slowed down. Run as root.")
        self._link.throttle(bytes_per_second)

    def reconnect(self) -> None:
        if self._link:
            self._link.mend()

    def lose(self) -> None:
        """The node dies: peers hear nothing, and the control plane goes on taking the pod for running."""
        with self._lock:
            self.lost = True
            self._stop()
            if self._link:
                self._link.cut()
                self._signal(signal.SIGKILL)
            else:
                # Killing would close the sockets. Freeze the processes until the pod is deleted.
                for process in self._container.processes() if self._container else []:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.suspend()
        self._on_change()

    def mark_terminating(self) -> None:
        """What Kubernetes does to a lost node's pod. No kubelet answers, so it stays until `evict` removes it."""
        self.terminating = True
        self._on_change()

    def delete(self, at_once: bool = False) -> None:
        self.mark_terminating()
        with self._lock:
            already, self.deleted = self.deleted, True
            self._stop()
            if at_once or self.lost:
                self._signal(signal.SIGKILL)
            elif not already and self._container:
                self._signal(signal.SIGTERM)
                threading.Thread(target=self._enforce_grace_period, daemon=True).start()
        self._on_change()

    def close(self) -> None:
        self.delete(at_once=True)
        self.ended.wait()
        self._launcher.close()
        if self._link:
            self._link.namespace.close()

    def _stop(self) -> None:
        self._stopping.set()
        self._released.set()
        self._update_dns()

    def _enforce_grace_period(self) -> None:
        if not self.ended.wait(self.spec.grace_period):
            self._signal(signal.SIGKILL)

    def _signal(self, number: signal.Signals) -> None:
        if container := self._container:
            container.signal(number)

    def _running_container(self) -> Container:
        wait_until(lambda: self._container or self.ended.is_set(), 60, lambda: f"{self} has not started.")
        if container := self._container:
            return container
        raise ProcessLookupError(f"{self} has no running container:\n{self.log()}")

    def _update_dns(self) -> None:
        if self._has_service and self._dns_ready and self._container and not self._stopping.is_set():
            domain = ".".join(filter(None, [self.spec.subdomain, self.spec.namespace]))
            self._zone.publish(self._launcher.hostname, domain, self.address)
        else:
            self._zone.withdraw(self._launcher.hostname)

    def _live(self) -> None:
        try:
            if self.plan.hold:
                self._released.wait()
            self._stopping.wait(self.plan.delay)
            while self._run_container() and self._restarts():
                if self._stopping.wait(RESTART_DELAYS[min(self.restarts, len(RESTART_DELAYS) - 1)]):
                    break
                self._launcher.reset_files()
        except Exception:
            with self._launcher.log.open("a") as log:
                traceback.print_exc(file=log)
            self.phase = "Failed"
        finally:
            if self.exit_codes and not self.lost:
                self.phase = "Failed" if self.exit_codes[-1] or self.evicted else "Succeeded"
            if self._link and not self.lost:  # a lost pod's address must go on swallowing packets
                with self._lock:
                    self._link.namespace.close()
            self.ended.set()
            self._on_change()

    def _restarts(self) -> bool:
        policy = self.spec.restart_policy
        return policy == "Always" or (policy == "OnFailure" and self.exit_codes[-1] != 0)

    def _run_container(self) -> bool:
        if self.plan.prepare and not self._stopping.is_set():
            self.plan.prepare(self)
        with self._lock:
            if self._stopping.is_set():
                return False
            self.oom_killed = False
            self._container = container = self._launcher.start()
            self.phase, self.restarts = "Running", len(self.exit_codes)
            self._update_dns()
        self._on_change()
        code, orphans = container.wait()
        with self._lock:
            self._container = None
            self.orphans += orphans
            self.shared_memory_left += container.shared_memory_left
            self.exit_codes.append(code)
            self._update_dns()
        return True

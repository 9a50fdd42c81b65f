"""Hosts files that stand in for headless Services."""

import threading
from pathlib import Path


class Zone:
    """The names of one job's pods."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._records: dict[str, str] = {}
        self._own_lines: dict[Path, str] = {}

    def subscribe(self, hosts_file: Path, name: str, address: str) -> None:
        with self._lock:
            self._own_lines[hosts_file] = f"127.0.0.1 localhost\n{address} {name}\n"
            hosts_file.write_text(self._own_lines[hosts_file])
            self._append(hosts_file, self._records)

    def publish(self, name: str, namespace: str, address: str) -> None:
        line = f"{address} {name} {name}.{namespace}.svc {name}.{namespace}.svc.cluster.local\n"
        with self._lock:
            if name not in self._records:
                self._records[name] = line
                for hosts_file in self._own_lines:
                    self._append(hosts_file, {name: line})

    def withdraw(self, name: str) -> None:
        with self._lock:
            if not (line := self._records.pop(name, "").encode()):
                return
            for hosts_file in self._own_lines:
                # The file is mounted, so it cannot be replaced, and a reader must never find it cut short.
                with hosts_file.open("r+b") as file:
                    if (position := file.read().find(b"\n" + line)) >= 0:
                        file.seek(position + 1)
                        file.write(b"#")

    def _append(self, hosts_file: Path, records: dict[str, str]) -> None:
        own_name = self._own_lines[hosts_file].split()[-1]
        with hosts_file.open("a") as file:
            file.write("".join(line for name, line in records.items() if name != own_name))

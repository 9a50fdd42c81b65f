"""The directory in which a background cluster keeps its files."""

import json
from pathlib import Path
from typing import Any

import psutil


class State:
    def __init__(self, directory: Path) -> None:
        self.directory = directory.resolve()
        self.config = self.directory / "config.yaml"
        self.server_log = self.directory / "server.log"
        self.lock = self.directory / "dev-cluster.lock"
        self.data = self.directory / "dev-cluster-data"
        self._record = self.directory / "server.json"

    def announce(self, **facts: object) -> None:
        me, draft = psutil.Process(), self._record.with_suffix(".draft")
        draft.write_text(json.dumps({"pid": me.pid, "started": me.create_time(), **facts}))
        draft.replace(self._record)

    def running(self) -> dict[str, Any] | None:
        """What the server announced, if that very process is still alive."""
        try:
            record: dict[str, Any] = json.loads(self._record.read_text())
            process = psutil.Process(record["pid"])
            same = abs(process.create_time() - record["started"]) < 2  # the boot time drifts with the clock
            return record if same and process.status() != psutil.STATUS_ZOMBIE else None
        except (FileNotFoundError, psutil.NoSuchProcess):
            return None

"""Reads pods' logs from a cluster's directory, line by line."""

from collections.abc import Iterator
from pathlib import Path


class LogReader:
    def __init__(self, data: Path, execution: str | None) -> None:
        """Without a name, read the newest execution and any that start later."""
        self._pods, self._execution = data / "pods", execution
        self.known = [path.name for path in sorted(self._pods.glob("*"), key=lambda path: path.stat().st_mtime)]
        self._older = set(self.known[:-1])
        self._offsets: dict[Path, int] = {}

    def new_lines(self, unfinished_too: bool) -> Iterator[str]:
        for log in sorted(self._pods.glob("*/*/log"), key=lambda path: int(path.parent.suffix[1:])):
            execution = log.parent.parent.name
            if execution != self._execution if self._execution else execution in self._older:
                continue
            with log.open("rb") as file:
                file.seek(self._offsets.get(log, 0))
                for line in file:
                    if line.endswith(b"\n") or unfinished_too:
                        self._offsets[log] = file.tell()
                        text = line.decode(errors="replace").rstrip("\n")
                        yield f"[{log.parent.stem.removeprefix(execution + '-')}] {text}"

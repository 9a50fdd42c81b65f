"""Which task and which node of its workflow an attempt belongs to. Flyte names the node only in the output prefix."""

from __future__ import annotations

import re
from collections.abc import Mapping

from ...protocol.workload import TaskUse

# Follows the name of a task that `with_overrides` has given another config, and comes before a digest.
OVERRIDE_MARK = "-override-"


def task_use(environ: Mapping[str, str], output_prefix: str, name_in_command: str = "") -> TaskUse:
    name = environ.get("FLYTE_INTERNAL_TASK_NAME") or name_in_command
    execution = re.escape(environ.get("FLYTE_INTERNAL_EXECUTION_ID", ""))
    below = re.search(rf"[/-]{execution}/([^/]+/data/.+)", output_prefix) if execution else None
    workflow = environ.get("FLYTE_INTERNAL_EXECUTION_WORKFLOW", "").rpartition(":")[2]
    return TaskUse(name.partition(OVERRIDE_MARK)[0], workflow, node_and_attempts(below[1])[0] if below else "")


def node_and_attempts(path: str) -> tuple[str, tuple[int, ...]]:
    """`path` is an output prefix from the execution's folder on: `<node>/data/<attempt>[/<inner node>/<attempt>…]`."""
    parts = path.strip("/").split("/")
    return "/".join([parts[0], *parts[3::2]]), tuple(int(part) for part in parts[2::2] if part.isdecimal())

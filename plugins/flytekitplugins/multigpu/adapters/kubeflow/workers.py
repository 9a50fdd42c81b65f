"""What both kinds of job share: workers are numbered in their names."""

from __future__ import annotations

import re
from collections.abc import Mapping

from ...agent.cluster import pod_names
from ...protocol.failure import Failed, setup_error


def worker_index(name: str) -> int | None:
    numbered = re.search(r"-worker-(\d+)$", name)
    return int(numbered[1]) if numbered else None


def not_in_a_job(plugin: str, environ: Mapping[str, str]) -> Failed:
    return Failed(
        setup_error(
            f"This task needs several pods, but pod {pod_names(environ)[0]} is not part of a Kubeflow job: "
            f"Flyte's `{plugin}` backend plugin seems to be off.",
            f"install the Kubeflow training operator, and add `{plugin}` to `enabled-plugins` and "
            "`default-for-task-types` in Flyte's configuration. If it is on and pods use `hostNetwork`, give them "
            "their name in POD_NAME through the downward API.",
        )
    )

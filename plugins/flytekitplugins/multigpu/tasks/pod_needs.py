"""What a task's pods need of their template, whichever SDK's class that is."""

from __future__ import annotations

import math
from typing import Any

from ..settings.job import VERDICT_TIME, JobRequest
from ..settings.timeouts import ResolvedTimeouts

_KUBERNETES_GRACE_PERIOD = 30
# Istio's proxy cannot carry the ranks' random ports, and a classic sidecar keeps a finished pod Running.
_ISTIO_INJECTION = "sidecar.istio.io/inject"


def longer_grace_period(job: JobRequest) -> int | None:
    """None where Kubernetes' default will do."""
    needed = math.ceil(ResolvedTimeouts().overridden_by(job.timeouts).shutdown + VERDICT_TIME)
    return needed if needed > _KUBERNETES_GRACE_PERIOD else None


def keep_sidecar_out(template: Any) -> None:
    """Unless the task's author has chosen."""
    if _ISTIO_INJECTION not in (template.annotations or {}):
        template.labels = {_ISTIO_INJECTION: "false", **(template.labels or {})}


def mounts_shared_memory(template: Any) -> bool:
    if template is None or template.pod_spec is None:
        return False
    primary = [c for c in template.pod_spec.containers or [] if c.name == template.primary_container_name]
    return any(mount.mount_path.rstrip("/") == "/dev/shm" for c in primary for mount in c.volume_mounts or [])

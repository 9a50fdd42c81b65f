"""Checkpoints, as a pod's agent sees to them."""

from __future__ import annotations

from ..pod.service import Service


class Checkpointing(Service):
    pass

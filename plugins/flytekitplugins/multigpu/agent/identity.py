"""Which pod of the job this is."""

from __future__ import annotations

import secrets
from dataclasses import dataclass, field
from importlib import metadata

from ..protocol.messages import Hello


@dataclass(frozen=True)
class Identity:
    index: int
    name: str
    node: str = ""
    is_local: bool = False
    """Whether it is one of a local run's pods, which all live on this machine."""
    incarnation: str = field(default_factory=lambda: secrets.token_hex(16))

    @property
    def hosts_ranks(self) -> bool:
        """A pod that only leads has a negative index."""
        return self.index >= 0

    def hello(self, address: str, lead_address: str, proof: str = "", *, has_run: bool = False) -> Hello:
        release = metadata.version("flytekitplugins-multigpu")
        return Hello(
            self.index,
            self.name,
            self.incarnation,
            address,
            lead_address,
            release=release,
            node=self.node,
            proof=proof,
            has_run=has_run,
        )

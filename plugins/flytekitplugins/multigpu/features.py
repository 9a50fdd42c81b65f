"""What runs in each pod's agent beside the ranks."""

from __future__ import annotations

from ..leftovers.service import Leftovers
from ..outputs.service import Collecting
from ..pod.service import Service
from .checking import Checking
from .checkpointing import Checkpointing
from .early_variables import EarlyVariables
from .reporting import Reporting
from .watching import Watching

SERVICES: tuple[type[Service], ...] = (
    Watching,
    Checking,
    Checkpointing,
    Collecting,
    Leftovers,
    Reporting,
    EarlyVariables,
)

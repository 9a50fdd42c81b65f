"""What runs in each pod's agent beside the ranks."""

from __future__ import annotations

from ..agent.service import Service
from ..checkpoints.agent.resuming import Resuming
from ..checkpoints.agent.service import Checkpointing
from ..early_variables.agent.service import EarlyVariables
from ..hangs.agent.service import Watching
from ..health.agent.memory_warning import MemoryWarning
from ..health.agent.service import Checking
from ..leftovers.agent.service import Leftovers
from ..numa.service import NumaBinding
from ..outputs.agent.service import Collecting
from ..report.agent.service import Reporting
from ..warming.agent.service import Warming

SERVICES: tuple[type[Service], ...] = (
    Watching,
    Checking,
    MemoryWarning,
    NumaBinding,
    Checkpointing,
    Resuming,
    Collecting,
    Leftovers,
    Reporting,
    EarlyVariables,
    Warming,
)

"""Variables that torch's and Horovod's ranks both get, unless the user has set them."""

from __future__ import annotations

from collections.abc import Mapping

from ..protocol.messages import Start
from ..settings.platform import Settings
from ..system import nccl_settings, network


def unless_set(environ: Mapping[str, str], defaults: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in defaults.items() if name not in environ}


def thread_limit(settings: Settings, environ: Mapping[str, str]) -> dict[str, str]:
    """As under torchrun: otherwise each rank starts a thread for every core of the node."""
    return unless_set(environ, {"OMP_NUM_THREADS": "1"} if settings.job.ranks_per_pod != 1 else {})


def interfaces(start: Start, environ: Mapping[str, str], *gloo_variables: str) -> dict[str, str]:
    """Each pod names its own route to the others, which for a pod alone is loopback.

    Left alone, Gloo goes by what the host name resolves to, and NCCL listens on any interface but loopback.
    """
    interface = network.interface_of(start.assignment.address)
    if interface is None:
        return {}
    return {
        **unless_set(environ, dict.fromkeys(gloo_variables, interface)),
        # A variable would beat the site's choice in nccl.conf.
        **unless_set(nccl_settings.read(environ), {"NCCL_SOCKET_IFNAME": f"={interface}"}),
    }

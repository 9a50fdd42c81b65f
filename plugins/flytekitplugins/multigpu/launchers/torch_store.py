"""The process that hosts one round's c10d store."""

from __future__ import annotations

import signal
from dataclasses import dataclass

from ..protocol import wire
from ..protocol.messages import Open
from ..protocol.roster import LOOPBACK
from ..system import child, network


@dataclass(frozen=True)
class StoreListening(wire.Message):
    port: int


def main(channel: child.Channel) -> None:
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    request = channel.receive(Open)
    # Given no socket, the store would listen on every interface, even for a job that has only this host.
    listener = network.listen(loopback_only=request.address == LOOPBACK)
    port = listener.getsockname()[1]
    store = TCPStore(request.address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    channel.send(StoreListening(store.port))
    while True:
        signal.pause()

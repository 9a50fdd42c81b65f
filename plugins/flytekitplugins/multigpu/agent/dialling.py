"""Connecting to the lead, at whichever of its addresses leads there."""

from __future__ import annotations

import asyncio
import os

from ..coordinator.record import LeadRecord
from ..protocol import wire
from ..protocol.messages import Welcome
from ..protocol.roster import LOOPBACK
from ..system import network
from ..system.link import Link
from .identity import Identity

CONNECT_TIMEOUT = 3.0
WELCOME_TIMEOUT = 15.0


class Unreachable(Exception):
    pass


async def dial(lead: LeadRecord, identity: Identity, *, has_run: bool) -> Link:
    """Raises Unreachable, with what happened at each address."""
    if lead.network == network.identity():
        addresses = [LOOPBACK]
    else:
        # An address that both hosts have, such as a Docker bridge's, would lead back here.
        own = network.own_addresses()
        addresses = [address for address in lead.addresses if address not in own]
    attempts = [asyncio.ensure_future(_connect(address, lead.port)) for address in addresses]
    obstacles, link = [], None
    try:
        # Tried at once, but taken in the lead's order, so that all pods settle on the same network.
        for address, attempt in zip(addresses, attempts, strict=True):
            outcome = await attempt
            if isinstance(outcome, Link) and await _shake_hands(outcome, lead, identity, address, has_run):
                link = outcome
                return link
            obstacles.append(f"{address} port {lead.port}: {'no welcome' if isinstance(outcome, Link) else outcome}")
    finally:
        for attempt in attempts:
            if not attempt.cancel() and not attempt.cancelled():
                unused = attempt.result()
                if isinstance(unused, Link) and unused is not link:
                    unused.close()
    tried = "; ".join(obstacles) or "it has no address of its own"
    own_addresses = ", ".join(network.own_addresses()) or "no address"
    raise Unreachable(f"cannot connect from {own_addresses} to the lead ({tried})")


async def _connect(address: str, port: int) -> Link | str:
    try:
        opening = asyncio.open_connection(address, port, limit=wire.MAX_MESSAGE_BYTES)
        return Link(*await asyncio.wait_for(opening, CONNECT_TIMEOUT))
    except asyncio.TimeoutError:
        return "no answer"
    except OSError as error:
        return os.strerror(error.errno).lower() if error.errno else str(error)


async def _shake_hands(link: Link, lead: LeadRecord, identity: Identity, address: str, has_run: bool) -> bool:
    proof = network.proof(lead.token, "pod", identity.incarnation)
    link.send(identity.hello(link.own_address, address, proof, has_run=has_run))
    try:
        answer = await asyncio.wait_for(link.receive(), WELCOME_TIMEOUT)
    except (asyncio.TimeoutError, wire.BadMessage):
        return False
    return isinstance(answer, Welcome) and network.proves(answer.proof, lead.token, "lead", identity.incarnation)

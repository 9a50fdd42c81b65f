"""The lead pod's extra job: it accepts the other pods, feeds the coordinator, and carries out its actions."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import time
from dataclasses import replace

from .. import wire
from ..gang import actions, diagnoses
from ..gang import messages as m
from ..gang.coordinator import Coordinator
from ..gang.hangs.wording import worst_case
from ..gang.roster import LOOPBACK
from . import ending, network
from .context import Pod
from .host import Host
from .ledger import LeadRecord
from .link import Link
from .logs import log
from .storage import StorageError

HANDSHAKE_LIMIT = 30.0
RENEWALS_PER_NODE_LOST = 6


class Lead:
    def __init__(self, pod: Pod, host: Host) -> None:
        self._pod = pod
        self._host = host
        self._token = secrets.token_hex(32)
        self._links: dict[int, Link] = {}
        self._coordinator = Coordinator(pod.settings, pod.identity.hello(LOOPBACK, LOOPBACK), time.monotonic())
        self._server: asyncio.Server | None = None

    async def run(self) -> None:
        pod = self._pod
        log.info(f"Limits: {pod.settings.limits}. Restarts in place: at most {pod.settings.max_restarts}.")
        log.info(worst_case(pod.settings))
        if pod.settings.job.layout != "single" and not await self._open_to_pods():
            await ending.settle_and_exit(pod, m.Verdict(diagnoses.lead_lost(pod.identity.name, "it started again")))
            return
        pod.witness.leads(self._coordinator.roster)
        pod.to_coordinator = self._from_own_pod
        self._host.introduce()
        while True:
            await asyncio.sleep(pod.settings.beat_interval)
            self._host.beat()
            for link in self._links.values():
                link.send(m.Heartbeat())
            self._carry_out(self._coordinator.tick(time.monotonic()))

    async def _open_to_pods(self) -> bool:
        """False if the attempt has had a lead before, whose knowledge died with it."""
        identity = self._pod.identity
        listener = network.listen(loopback_only=identity.folded)
        port, addresses = listener.getsockname()[1], tuple(network.own_addresses())
        record = LeadRecord(identity.name, identity.incarnation, self._token, port, addresses, network.identity())
        if not await self._pod.ledger.claim_lead(record):
            listener.close()
            return False
        self._server = await asyncio.start_server(
            self._on_connection, sock=listener, limit=wire.MAX_MESSAGE_BYTES, backlog=4096
        )
        log.info(f"Listening for the other pods on port {port}.")
        self._pod.background(self._renew(record))
        return True

    async def _renew(self, record: LeadRecord) -> None:
        """Shows pods that are cut off that the job goes on, and reads what they have to say."""
        ledger = self._pod.ledger
        while True:
            await asyncio.sleep(self._pod.settings.limits.node_lost / RENEWALS_PER_NODE_LOST)
            record = replace(record, beat=record.beat + 1)
            try:
                await ledger.renew_lead(record)
                if self._coordinator.is_forming:
                    for index, step in (await ledger.notes()).items():
                        self._coordinator.noted(index, step)
                if (verdict := await ledger.verdict()) and not self._coordinator.has_concluded:
                    self._carry_out(self._coordinator.overruled(time.monotonic(), await ledger.settle(verdict)))
            except StorageError as error:
                log.warning(f"Cannot renew the lead's record in the blob store: {error}")

    def _on_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._pod.background(self._attend(Link(reader, writer)))

    async def _attend(self, link: Link) -> None:
        with contextlib.closing(link):
            hello = await self._admit(link)
            if hello is None:
                return
            if earlier := self._links.get(hello.index):
                earlier.close()
            self._links[hello.index] = link
            self._pod.witness.heard(hello.index, hello)
            self._carry_out(self._coordinator.joined(time.monotonic(), hello))
            async for message in link:
                if self._links.get(hello.index) is not link:
                    return
                self._receive(hello.index, message)
            if self._links.get(hello.index) is link:
                del self._links[hello.index]
                self._carry_out(self._coordinator.disconnected(time.monotonic(), hello.index))

    async def _admit(self, link: Link) -> m.Hello | None:
        try:
            hello = await asyncio.wait_for(link.receive(), HANDSHAKE_LIMIT)
        except (asyncio.TimeoutError, wire.BadMessage):
            return None
        if not (isinstance(hello, m.Hello) and network.proves(hello.proof, self._token, "pod", hello.incarnation)):
            return None
        link.send(m.Welcome(network.proof(self._token, "lead", hello.incarnation)))
        if refusal := self._coordinator.roster.refusal(hello):
            link.send(m.Dismiss(refusal))
            return None
        return hello

    def _from_own_pod(self, message: wire.Message) -> None:
        # Deferred, so that the coordinator is never entered from within one of its own actions.
        asyncio.get_running_loop().call_soon(self._receive, self._pod.identity.index, message)

    def _receive(self, index: int, message: wire.Message) -> None:
        self._pod.witness.heard(index, message)
        self._carry_out(self._coordinator.received(time.monotonic(), index, message))

    def _wake(self) -> None:
        self._carry_out(self._coordinator.woken(time.monotonic()))

    def _carry_out(self, decided: list[actions.Action]) -> None:
        for action in decided:
            self._pod.witness.decided(action)
            match action:
                case actions.Send(index, message) if index == self._pod.identity.index:
                    self._host.handle(message)
                case actions.Send(index, message) if index in self._links:
                    self._links[index].send(message)
                case actions.Disconnect(index) if index in self._links:
                    self._links.pop(index).close()
                case actions.Log(text, warning):
                    (log.warning if warning else log.info)(text)
                case actions.Wake(at):
                    asyncio.get_running_loop().call_later(at - time.monotonic(), self._wake)
                case actions.Store(verdict):
                    self._pod.background(self._store(verdict))
                case actions.Finish(verdict):
                    self._pod.background(self._finish(verdict))

    async def _finish(self, verdict: m.Verdict) -> None:
        await self._pod.witness.sign_off(verdict)
        for link in self._links.values():
            link.send(verdict)
        ending.exit_with(self._pod, verdict)

    async def _store(self, proposal: m.Verdict) -> None:
        verdict = await self._pod.ledger.settle(proposal)
        self._pod.witness.stored(verdict)
        self._carry_out(self._coordinator.stored(time.monotonic(), verdict))

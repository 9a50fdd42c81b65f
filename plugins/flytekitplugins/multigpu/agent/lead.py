"""The lead pod's extra job: it accepts the other pods, feeds the coordinator, and carries out its actions."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import secrets
import socket
import time
from dataclasses import replace

from ..coordinator.coordinator import Coordinator
from ..coordinator.lease import write_interval
from ..hangs.core.wording import worst_case
from ..protocol import actions, diagnoses, wire
from ..protocol import messages as m
from ..protocol.roster import LOOPBACK
from ..storage.errors import StoreError, Unavailable
from ..storage.outage import Outage
from ..system import network
from ..system.link import Link
from ..system.logs import log
from . import admission, ending
from .attempt_store import LeadRecord
from .context import Pod
from .round_runner import RoundRunner


class Lead:
    """Runs in the lead's agent, and is the only part that touches the coordinator."""

    def __init__(self, pod: Pod, runner: RoundRunner) -> None:
        self._pod = pod
        self._runner = runner
        self._token = secrets.token_hex(32)
        self._links: dict[int, Link] = {}
        self._coordinator = Coordinator(
            pod.settings, pod.identity.hello(LOOPBACK, LOOPBACK), time.monotonic(), pod.name_of
        )
        self._write_interval = write_interval(pod.settings.timeouts.node_lost)
        self._store_answered_at = time.monotonic()
        self._outage = Outage("show other pods that the lead lives")

    async def run(self) -> None:
        pod = self._pod
        log.info(f"Limits: {pod.settings.timeouts}. Restarts in place: at most {pod.settings.max_restarts}.")
        log.info(worst_case(pod.settings))
        if not pod.cluster.is_one_pod and not await self._open_to_pods():
            await ending.settle_and_exit(pod, m.Verdict(diagnoses.lead_lost(pod.identity.name, "it started again")))
            return
        pod.listener.leads(self._coordinator.roster, 0)
        pod.background(self._read_records())
        pod.to_coordinator = self._from_own_pod
        self._runner.introduce()
        while True:
            await asyncio.sleep(pod.settings.beat_interval)
            self._runner.beat()
            for link in self._links.values():
                link.send(m.Heartbeat())
            self._carry_out(self._coordinator.tick(time.monotonic()))

    async def _open_to_pods(self) -> bool:
        """False if the attempt has had a lead before, whose knowledge died with it."""
        identity = self._pod.identity
        listener = network.listen(loopback_only=identity.is_local)
        port, addresses = listener.getsockname()[1], tuple(network.own_addresses())
        record = LeadRecord(identity.name, identity.incarnation, self._token, port, addresses, network.identity())
        if not await self._pod.attempt_store.claim_lead(record):
            listener.close()
            return False
        self._excuse_wait_for_store()
        self._pod.background(admission.accept(listener, lambda peer: self._pod.background(self._attend(peer))))
        log.info(f"Listening for the other pods on port {port}.")
        self._pod.background(self._keep_renewing(record))
        return True

    async def _keep_renewing(self, record: LeadRecord) -> None:
        """Shows pods that are cut off that the job goes on. No renewal waits for another request."""
        for beat in itertools.count(1):
            await asyncio.sleep(self._write_interval)
            self._pod.background(self._renew(replace(record, beat=beat)))

    async def _renew(self, record: LeadRecord) -> None:
        try:
            await self._pod.attempt_store.renew_lead(record)
        except StoreError as error:
            self._outage.announce(f"{error}. Ranks that do not need the store go on.")
            if isinstance(error, Unavailable):
                self._excuse_wait_for_store()
        else:
            self._store_answered_at = time.monotonic()
            self._outage.end()

    async def _read_records(self) -> None:
        """What pods that cannot connect have to say, and a verdict that another pod or an earlier run has stored."""
        attempt_store, is_alone = self._pod.attempt_store, self._pod.cluster.is_one_pod
        while not self._coordinator.has_concluded:
            asked = time.monotonic()
            try:
                if self._coordinator.is_forming or not is_alone:
                    await self._read_verdict()
                await asyncio.sleep(self._write_interval)
                if self._coordinator.is_forming and not is_alone:
                    for index, step in (await attempt_store.notes()).items():
                        self._coordinator.noted(index, step)
            except StoreError as error:
                await asyncio.sleep(self._write_interval)
                if isinstance(error, Unavailable):
                    self._coordinator.store_was_down(asked, time.monotonic())

    async def _read_verdict(self) -> None:
        if (verdict := await self._pod.attempt_store.verdict()) and not self._coordinator.has_concluded:
            await self._pod.attempt_store.publish(verdict)
            log.warning("This attempt has a verdict already, which stands.")
            self._carry_out(self._coordinator.overruled(time.monotonic(), verdict))

    def _excuse_wait_for_store(self) -> None:
        self._coordinator.store_was_down(self._store_answered_at, time.monotonic())

    async def _attend(self, peer: socket.socket) -> None:
        admitted = await admission.admit(peer, self._token)
        if admitted is None:
            return
        hello, link = admitted
        with contextlib.closing(link):
            if refusal := self._coordinator.roster.refusal(hello):
                link.send(m.Dismiss(refusal))
                return
            if earlier := self._links.get(hello.index):
                earlier.close()
            self._links[hello.index] = link
            self._pod.listener.heard(hello.index, hello)
            self._carry_out(self._coordinator.joined(time.monotonic(), hello))
            async for message in link:
                if self._links.get(hello.index) is not link:
                    return
                self._receive(hello.index, message)
            if self._links.get(hello.index) is link:
                del self._links[hello.index]
                self._carry_out(self._coordinator.disconnected(time.monotonic(), hello.index))

    def _from_own_pod(self, message: wire.Message) -> None:
        # Deferred, so that the coordinator is never entered from within one of its own actions.
        asyncio.get_running_loop().call_soon(self._receive, self._pod.identity.index, message)

    def _receive(self, index: int, message: wire.Message) -> None:
        self._pod.listener.heard(index, message)
        self._carry_out(self._coordinator.received(time.monotonic(), index, message))

    def _wake(self) -> None:
        self._carry_out(self._coordinator.woken(time.monotonic()))

    def _carry_out(self, decided: list[actions.Action]) -> None:
        for action in decided:
            self._pod.listener.decided(action)
            match action:
                case actions.Send(index, message) if index == self._pod.identity.index:
                    self._runner.handle(message)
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
        await self._pod.listener.sign_off(verdict)
        await ending.announce_and_exit(self._pod, verdict, self._coordinator.roster, self._tell_all)

    def _tell_all(self, message: wire.Message) -> None:
        for link in self._links.values():
            link.send(message)

    async def _store(self, proposal: m.Verdict) -> None:
        verdict = await self._pod.attempt_store.settle(proposal)
        self._pod.listener.stored(verdict)
        self._carry_out(self._coordinator.stored(time.monotonic(), verdict))

"""The lead pod's extra job: it accepts the other pods, feeds the coordinator, and carries out its actions."""

from __future__ import annotations

import asyncio
import contextlib
import socket
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from ..coordinator.coordinator import Coordinator
from ..coordinator.election import write_interval
from ..hangs.core.wording import worst_case
from ..protocol import actions, wire
from ..protocol import messages as m
from ..protocol.roster import LOOPBACK
from ..storage.errors import StoreError, Unavailable
from ..storage.outage import Outage
from ..system.link import Link
from ..system.logs import log
from . import admission, ending
from .context import Pod
from .lease import Deposed, Lease
from .round_runner import RoundRunner
from .tasks import Tasks

T = TypeVar("T")


class Lead:
    """One term of this pod as the lead. It is the only part that touches the coordinator."""

    def __init__(self, pod: Pod, runner: RoundRunner, lease: Lease | None) -> None:
        """Without `lease` the pod is alone, and keeps no record."""
        self._pod = pod
        self._runner = runner
        self._lease = lease
        self._term = lease.record.term if lease else 0
        self._tasks = Tasks(pod)
        self._links: dict[int, Link] = {}
        self._coordinator = Coordinator(
            pod.settings,
            pod.identity.hello(LOOPBACK, LOOPBACK, has_run=pod.has_run),
            time.monotonic(),
            pod.name_of,
            lease.succession if lease else None,
            any_pod_leads=pod.cluster.any_pod_leads,
            replaces_pods=pod.cluster.replaces_pods,
            retries_in_attempt=pod.attempt_store.holds_retries,
        )
        self._write_interval = write_interval(pod.settings.timeouts.node_lost)
        self._store_answered_at = time.monotonic()
        self._outage = Outage("show other pods that the lead lives")
        self._has_news = False
        self._is_closing = False
        self._withdrawing: asyncio.Task[None] | None = None
        self._ended = asyncio.Event()

    async def run(self) -> None:
        """Returns when this pod no longer leads, and the attempt has no verdict from it."""
        pod, lease = self._pod, self._lease
        counted = "in all" if pod.settings.max_restarts_is_total else "in a row without a newer checkpoint"
        log.info(f"Limits: {pod.settings.timeouts}. Restarts in place: at most {pod.settings.max_restarts} {counted}.")
        log.info(worst_case(pod.settings))
        succession = lease.succession if lease else None
        pod.listener.leads(self._coordinator.roster, self._term, succession.handover.round if succession else -1)
        pod.to_coordinator = self._from_own_pod
        try:
            if lease:
                self._hold(lease)
            self._tasks.start(self._read_records())
            self._tasks.start(self._beat())
            self._runner.introduce()
            await self._ended.wait()
        finally:
            self._ended.set()
            self._tasks.cancel()
            pod.to_coordinator = None
            for link in self._links.values():
                link.close()
        pod.listener.stopped_leading()

    def _hold(self, lease: Lease) -> None:
        if listener := lease.listener:
            self._tasks.start(admission.accept(listener, lambda peer: self._tasks.start(self._attend(peer, lease))))
            log.info(f"Listening for the other pods on port {lease.record.port}.")
        self._tasks.start(self._keep_renewing(lease))
        self._confirm(lease)
        if self._term:  # The last lead's loss has been charged.
            self._carry_out([actions.Renew()])

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(self._pod.settings.beat_interval)
            self._runner.beat()
            for link in self._links.values():
                link.send(m.Heartbeat())
            self._carry_out(self._coordinator.tick(time.monotonic()))

    async def _keep_renewing(self, lease: Lease) -> None:
        """Shows pods that are cut off that the job goes on, and a retry how far it got. None waits for another."""
        while True:
            await asyncio.sleep(self._write_interval)
            if lease.listener or self._has_news or self._pod.attempt_store.holds_retries:
                self._tasks.start(self._unless_deposed(self._renew, lease))

    async def _renew(self, lease: Lease) -> None:
        self._has_news = False
        try:
            await lease.renew(self._coordinator.handover(time.monotonic()))
        except StoreError as error:
            self._has_news = True
            self._outage.announce(f"{error}. Ranks that do not need the store go on.")
            if isinstance(error, Unavailable):
                self._coordinator.store_was_down(self._store_answered_at, time.monotonic())
        else:
            self._store_answered_at = time.monotonic()
            self._outage.end()
            self._confirm(lease)

    def _confirm(self, lease: Lease) -> None:
        if lease.record.handover:
            self._carry_out(self._coordinator.renewed(time.monotonic(), lease.holds_until, lease.record.handover))

    async def _unless_deposed(self, work: Callable[[T], Awaitable[None]], argument: T) -> None:
        try:
            await work(argument)
        except Deposed as reason:
            if not self._is_closing:
                log.warning(f"This pod no longer leads: {reason}.")
                self._ended.set()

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
                    for index, note in (await attempt_store.notes()).items():
                        self._coordinator.noted(index, note)
            except StoreError as error:
                await asyncio.sleep(self._write_interval)
                if isinstance(error, Unavailable):
                    self._coordinator.store_was_down(asked, time.monotonic())

    async def _read_verdict(self) -> None:
        if (verdict := await self._pod.attempt_store.final_verdict()) and not self._coordinator.has_concluded:
            await self._pod.attempt_store.settle(verdict)
            log.warning("This attempt has a verdict already, which stands.")
            self._is_closing = True
            self._carry_out(self._coordinator.overruled(time.monotonic(), verdict))

    async def _attend(self, peer: socket.socket, lease: Lease) -> None:
        admitted = await admission.admit(peer, lease.record.token)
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
        for action in () if self._ended.is_set() else decided:
            self._pod.listener.decided(action)
            match action:
                case actions.Send(index, message):
                    self._send(index, message)
                case actions.Disconnect(index) if index in self._links:
                    self._links.pop(index).close()
                case actions.Log(text, warning):
                    (log.warning if warning else log.info)(text)
                case actions.Wake(at):
                    asyncio.get_running_loop().call_later(at - time.monotonic(), self._wake)
                case actions.Renew() if self._lease and self._lease.succession:
                    self._tasks.start(self._unless_deposed(self._renew, self._lease))
                case actions.Resign() if self._lease:
                    self._tasks.start(self._unless_deposed(self._resign, self._lease))
                case actions.Store(verdict):
                    self._tasks.start(self._unless_deposed(self._store, verdict))
                case actions.Finish(verdict):
                    self._pod.background(self._finish(verdict))

    def _send(self, index: int, message: wire.Message) -> None:
        if isinstance(message, m.Start) and self._term and self._withdrawing is None:
            self._withdrawing = self._tasks.start(self._withdraw())
        if index == self._pod.identity.index:
            self._runner.handle(message)
        elif index in self._links:
            self._links[index].send(message)

    async def _withdraw(self) -> None:
        """Not before ranks run. Until then an old pod's clean exit may end the job, and Flyte must find an error."""
        with contextlib.suppress(StoreError):  # The next verdict replaces it in any case.
            await self._pod.attempt_store.withdraw()

    async def _resign(self, lease: Lease) -> None:
        await self._pod.listener.hands_over()
        await lease.resign(self._coordinator.handover(time.monotonic()))
        self._ended.set()

    async def _store(self, proposal: m.Verdict) -> None:
        if self._withdrawing:
            await self._withdrawing
        if self._lease:
            handover = self._coordinator.handover(time.monotonic())
            verdict = await self._lease.conclude(proposal, handover, is_leaving=self._runner.leaving)
        else:
            verdict = await self._pod.attempt_store.settle(proposal)
        self._is_closing = True
        self._pod.listener.stored(verdict)
        self._carry_out(self._coordinator.stored(time.monotonic(), verdict))

    async def _finish(self, verdict: m.Verdict) -> None:
        await self._pod.listener.sign_off(verdict)
        await ending.announce_and_exit(self._pod, verdict, self._coordinator.roster, self._tell_all)

    def _tell_all(self, message: wire.Message) -> None:
        # The pod that replaces this one may resume the attempt, and no pod replaces one that has ended well.
        is_awaited = isinstance(message, m.Verdict) and message.is_provisional and self._runner.leaving
        for index, link in self._links.items():
            member = self._coordinator.roster.members.get(index)
            if not is_awaited or self._pod.cluster.any_pod_leads or (member and member.leaving):
                link.send(message)

"""Health, as a pod's agent sees to it: before the first round, during rounds, and after those that fail."""

from __future__ import annotations

import asyncio
import collections
import os
import time
from collections.abc import Iterable
from dataclasses import replace

from ...agent.context import Pod
from ...agent.ranks import Rank
from ...agent.service import Service
from ...protocol.messages import Ready, RoundFailed, Start, Stop, StopReason
from ...protocol.steps import Step
from ...protocol.wire import Message
from ...storage.errors import StoreError
from ...system.logs import ProcessLog, log
from ..checks import blob_store, catalogue, monitor
from ..checks.base import Context, Occasion, worst
from ..checks.catalogue import CheckSpec
from ..core import failures as check_failures
from ..core import messages
from ..core.messages import Finding
from .check_runner import CheckRunner, Crashed, hear, supervised
from .probing import Probing

_BLOB_STORE_TIMEOUT = 20.0
_LEAST_DRAIN_TIME = 3.0
_ROUND_END_MARGIN = 10.0


class Checking(Service):
    def __init__(self, pod: Pod) -> None:
        super().__init__(pod)
        self._custom = catalogue.custom(pod.settings.job.user_checks, pod.settings.platform_checks)
        self._context = Context()
        self._ran: set[CheckSpec] = set()
        """The built-in checks that found something to look at."""
        self._report: messages.Checked | None = None
        self._reported_on: object = None
        self._logged: set[tuple[str, str]] = set()
        self._probing = Probing(pod)
        self._again: asyncio.Task[None] | None = None
        self._round: tuple[int, list[Rank]] | None = None
        self._finished = False

    async def pod_prepared(self, ready: Ready) -> None:
        pod, launcher = self.pod, self.pod.settings.job.launcher
        if not pod.identity.hosts_ranks:
            return
        pod.step, began = Step.CHECKING, time.monotonic()
        for complaint in catalogue.unknown_skips(pod.settings.skip_checks, self._custom):
            log.warning(f"skip_checks: {complaint}")
        self._context = Context(
            ranks=ready.slots,
            pods=pod.settings.job.max_pods,
            launcher=launcher,
            tolerant=launcher == "single" or pod.identity.is_local,
            settle_timeout=min(Context.settle_timeout, pod.settings.check_timeout / 2),
            blob_prefix=pod.invocation.raw_output_prefix or "",
        )
        pods = 1 if pod.identity.is_local else self._context.pods
        built_in = self._wanted(c for c in catalogue.for_job(launcher, pods) if c != catalogue.BLOB_STORE)
        findings, of_store = await asyncio.gather(
            self._runner().run([*built_in, *self._wanted(self._custom)], self._context), self._check_blob_store()
        )
        first = dict(zip(built_in, findings, strict=False))
        self._ran = {check for check, finding in first.items() if finding.status != "skipped"}
        seen = {check.name: finding.observed for check, finding in first.items() if finding.observed}
        self._context = replace(self._context, first_seen=seen)
        self._report = messages.Checked(backend=self._backend(), matmul_seconds=seen.get("matmul", {}).get("seconds"))
        self._take([*findings, *of_store], announce=True)
        counts = collections.Counter(self._weighed(finding).status for finding in (*findings, *of_store))
        summary = ", ".join(f"{counts[status]} {status}" for status in reversed(messages.STATUSES) if counts[status])
        log.info(f"Health checks: {summary or 'none'} ({time.monotonic() - began:.2f} s).")
        if self._has_gpus or catalogue.INFINIBAND in self._ran:
            pod.background(self._monitor())

    def beat(self) -> None:
        # A new connection is introduced with a beat, so the coordinator has the findings before it has `Ready`.
        if self._report and self._reported_on != self.pod.to_coordinator:
            self._take([], announce=True)

    def from_coordinator(self, message: Message) -> None:
        self._probing.handle(message)
        if isinstance(message, Stop):
            self._round, self._finished = None, message.stop_reason is StopReason.FINISHED
        elif isinstance(message, messages.CheckAgain):
            if self._again:
                self._again.cancel()
            self._again = self.pod.background(self._check_again(message))

    def round_started(self, start: Start, ranks: list[Rank]) -> None:
        self._round = start.round, ranks
        self._end_round_if_unfit()

    async def round_ended(self, deadline: float) -> None:
        """Waits for GPU memory to drain. A fault found here reaches the coordinator before it judges the round."""
        self._round = None
        checks = [check for check in catalogue.AT_ROUND_END if check in self._ran]
        if self._finished or not checks or self._unfit_for:
            return
        timeout = max(_LEAST_DRAIN_TIME, deadline - time.monotonic())
        context = replace(self._context, occasion="round-end", settle_timeout=timeout)
        notice = asyncio.get_running_loop().call_later(1, log.info, "Waiting for the ranks' GPU memory to drain.")
        try:
            self._take(await asyncio.wait_for(self._runner(timeout).run(checks, context), timeout + _ROUND_END_MARGIN))
        except asyncio.TimeoutError:
            log.warning("NVML does not answer, so it is unknown whether the ranks' GPU memory has drained.")
        finally:
            notice.cancel()

    @property
    def _unfit_for(self) -> tuple[Finding, ...]:
        return self._report.failures if self._report and not self.pod.settings.report_only else ()

    @property
    def _has_gpus(self) -> bool:
        return not self._ran.isdisjoint(catalogue.NVML)

    def _wanted(self, checks: Iterable[CheckSpec]) -> list[CheckSpec]:
        return [check for check in checks if not messages.is_skipped(check.name, self.pod.settings.skip_checks)]

    def _on(self, occasion: Occasion) -> Context:
        return replace(self._context, occasion=occasion)

    def _runner(self, longer_by: float = 0.0) -> CheckRunner:
        pod = self.pod
        return CheckRunner(
            pod.spawner,
            pod.settings.check_timeout + longer_by,
            pod.settings.timeouts.startup / 2,
            pod.invocation.task_command,
            pod.code_environment,
            pod.code_needs_fresh_process,
        )

    def _backend(self) -> messages.Backend | None:
        launcher = self.pod.settings.job.launcher
        if launcher == "single" or self.pod.identity.is_local:
            return None
        needed = ("matmul", "horovod") if launcher == "horovod" else ("matmul",)
        return "nccl" if all(self._context.first_seen.get(name, {}).get("nccl") for name in needed) else "gloo"

    async def _check_blob_store(self) -> list[Finding]:
        """Through the agent's storage process, which spares a second log-in to the store."""
        if not (self._context.blob_prefix and self._wanted([catalogue.BLOB_STORE])):
            return []
        outputs = self.pod.invocation.output_prefix

        async def probe(prefix: str) -> Finding:
            try:
                probed: str | StoreError = (
                    await self.pod.storage.call("probe", prefix, timeout=_BLOB_STORE_TIMEOUT) or ""
                )
            except StoreError as error:
                probed = error
            return blob_store.judge_probe(self._context, prefix, probed, holds_outputs=prefix == outputs)

        findings = await asyncio.gather(*map(probe, filter(None, dict.fromkeys([self._context.blob_prefix, outputs]))))
        return [replace(worst(findings), check=catalogue.BLOB_STORE.name)]

    async def _check_again(self, request: messages.CheckAgain) -> None:
        checks = [check for check in catalogue.after_a_failure(thorough=request.thorough) if check in self._ran]
        findings = await self._runner().run([*checks, *self._wanted(self._custom)], self._on("again"))
        self._report = replace(self._report or messages.Checked(), answers=request.id)
        self._take(findings, announce=True)

    async def _monitor(self) -> None:
        names = tuple(check.name for check in catalogue.DURING_THE_RUN if check in self._ran)
        xids = self._has_gpus and not messages.is_skipped(catalogue.XID, self.pod.settings.skip_checks)
        output = ProcessLog("health monitor", quiet=True)
        try:
            process = await self.pod.spawner.start(monitor.__name__, "health-monitor", output, lasting=True)
            async with supervised(process):
                process.link.send(monitor.Monitor(names, self._on("run"), xids))
                while True:
                    try:
                        message = await hear(process, monitor.INTERVAL + self.pod.settings.check_timeout)
                    except asyncio.TimeoutError:
                        # Ranks on a wedged GPU stop making progress, which is surer evidence than this.
                        message = Finding("warn", "the checks during the run are stuck", check="monitor")
                    if isinstance(message, Finding):
                        self._take([message])
        except (Crashed, OSError) as error:
            log.warning(f"There will be no more health checks during the run: {error}")

    def _weighed(self, finding: Finding) -> Finding:
        # CUDA images set this, so a pod that asked for no GPU sees those of the whole node.
        sees_all = os.environ.get("NVIDIA_VISIBLE_DEVICES") == "all"
        may_be_anothers = sees_all and (self._context.tolerant or finding.check == catalogue.GPU_MEMORY.name)
        is_of_a_gpu = finding.check in (catalogue.XID, *(check.name for check in catalogue.NVML))
        is_excused = finding.status == "fail" and is_of_a_gpu and may_be_anothers
        return replace(finding, status="warn") if is_excused else finding

    def _take(self, findings: list[Finding], *, announce: bool = False) -> None:
        """Logs what is new, and tells the coordinator of failures. A pod that has failed stays failed."""
        assert self._report
        findings = [self._weighed(finding) for finding in findings]
        self.pod.listener.checked(findings)
        for finding in findings:
            if finding.status in ("warn", "fail") and (finding.check, finding.reason) not in self._logged:
                self._logged.add((finding.check, finding.reason))
                verb = " failed" if finding.status == "fail" else ""
                remedy = finding.remedy and f" What to do: {finding.remedy}"
                log.warning(f"Health check {finding.check}{verb}: {finding.reason.rstrip('.')}.{remedy}")
        known = {finding.check for finding in self._report.failures}
        failures = [finding for finding in findings if finding.status == "fail" and finding.check not in known]
        self._report = replace(self._report, failures=(*self._report.failures, *failures))
        if announce or failures:
            self._reported_on = self.pod.to_coordinator
            self.pod.send(self._report)
        if failures:
            self._end_round_if_unfit()

    def _end_round_if_unfit(self) -> None:
        if self._round is None or not self._unfit_for:
            return
        number, ranks = self._round
        if not all(rank.reported for rank in ranks):
            name = self.pod.identity.name
            fault = check_failures.Fault(name, f"pod {name}", self._unfit_for)
            self.pod.send(RoundFailed(number, check_failures.of_one_pod(fault)))

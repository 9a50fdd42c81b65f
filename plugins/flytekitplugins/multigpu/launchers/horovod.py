"""Real `horovodrun`, with no sshd.

horovodrun assigns the slots and hosts the rendezvous. The command that it starts for each rank is a stub, which writes
down the rank's `HOROVOD_*` variables. They travel over the agents' own connections, and each agent starts
the task's command with them, in its own pod's environment.
"""

from __future__ import annotations

import ipaddress
import os
import re
from collections.abc import Mapping
from typing import ClassVar

from ..agent.context import Pod
from ..agent.launcher import RankLauncher
from ..protocol.failure import Failed, setup_error
from ..protocol.messages import Open, PodAssignment, Rendezvous, Start
from ..protocol.roster import LOOPBACK
from ..settings.platform import Settings
from ..system import network
from ..system.logs import ProcessLog
from . import defaults, horovodrun

INSTALL_REMEDY = "run `flyte-multigpu install-horovod` in the task's image."

# horovodrun looks every host up in DNS, where pod names may be slow or absent. It only needs them to differ.
_FIRST_HOST_LABEL = ipaddress.ip_address("127.1.0.1")
_STUB = 'echo $(env | grep ^HOROVOD_) >> "$0"'


class HorovodLauncher(RankLauncher):
    required_packages: ClassVar[Mapping[str, str]] = {"Horovod": INSTALL_REMEDY}
    preloaded_modules = ("torch", "horovod.torch", "horovod.runner.launch", horovodrun.__name__)
    task_modules = ("flytekitplugins.multigpu.tasks.safe_horovod",)

    def pod_environment(self, settings: Settings, environ: Mapping[str, str]) -> dict[str, str]:
        return defaults.thread_limit(settings, environ)

    async def open(self, pod: Pod, request: Open) -> Rendezvous:
        if ipaddress.ip_address(request.address).version != 4:
            summary = f"Horovod needs IPv4, and other pods reach pod {pod.identity.name} at {request.address}."
            raise Failed(setup_error(summary, "give the pods IPv4 addresses, or use `ElasticTorch`."))
        slots = pod.directory / "horovod-slots"  # The stubs append to it.
        slots.write_text("")
        world_size = sum(assignment.slots for assignment in request.assignments)
        command = (
            *(pod.invocation.launcher_command or ("horovodrun", "--gloo")),
            *("--disable-cache", "-np", str(world_size), "-H", _hosts(request.assignments)),
            *(
                "--network-interface",
                network.interface_of(request.address if request.assignments[1:] else LOOPBACK) or "lo",
            ),
            *("sh", "-c", _STUB, str(slots)),
        )
        # It puts its whole environment on command lines, where secrets would show.
        environment = {"PATH": os.defpath}
        output = ProcessLog("horovodrun", quiet="--verbose" not in command)
        driver = await pod.spawner.start(horovodrun.__name__, "horovodrun", output)
        driver.link.send(horovodrun.RunHorovodrun(command, environment, loopback_only=request.address == LOOPBACK))
        answer = await driver.link.receive()
        driver.link.close()
        if not isinstance(answer, horovodrun.SlotsAssigned):
            was_killed, words = await driver.process.wait() < 0, await driver.output_tail()
            summary = f"horovodrun failed in pod {pod.identity.name}: {words.rpartition(chr(10))[2]}"
            remedy = f"if Horovod was built without Gloo, or for another torch, {INSTALL_REMEDY}"
            raise Failed(setup_error(summary, remedy, recoverable=was_killed).with_output_tail(words))
        ranks = [dict(re.findall(r"(HOROVOD_\w+)=(\S*)", line)) for line in slots.read_text().splitlines()]
        shared = dict(set.intersection(*(set(variables.items()) for variables in ranks)))
        by_rank = {variables["HOROVOD_RANK"]: dict(variables.items() - shared.items()) for variables in ranks}
        return Rendezvous({**shared, "HOROVOD_GLOO_RENDEZVOUS_ADDR": request.address}, by_rank)

    def rank_environment(self, pod: Pod, start: Start, rank: int) -> dict[str, str]:
        given = {
            **start.rendezvous.by_rank[str(rank)],
            **start.rendezvous.shared,
            "HOROVOD_HOSTNAME": start.assignment.name,
        }
        given.pop("HOROVOD_GLOO_IFACE", None)  # The lead's; this pod's may have another name.
        if "HOROVOD_LOG_LEVEL" in os.environ:
            given.pop("HOROVOD_LOG_LEVEL", None)
        return {
            **{name: value for name, value in given.items() if name.startswith("HOROVOD_")},
            **defaults.interfaces(start, os.environ, "HOROVOD_GLOO_IFACE"),
        }


def _hosts(assignments: tuple[PodAssignment, ...]) -> str:
    if len(assignments) == 1:
        return f"{LOOPBACK}:{assignments[0].slots}"
    return ",".join(
        f"{_FIRST_HOST_LABEL + position}:{assignment.slots}" for position, assignment in enumerate(assignments)
    )

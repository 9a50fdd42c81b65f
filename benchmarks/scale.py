"""Real agents in network namespaces: forming, re-forming and diagnosing a hang as the job grows. Needs root.

python benchmarks/scale.py [16 128]
"""

import contextlib
import re
import sys
import tempfile
import time
from pathlib import Path

import click
import kit  # noqa: F401
import psutil
from flyteidl.core.tasks_pb2 import TaskTemplate
from flyteidl.plugins.kubeflow import pytorch_pb2

from devcluster import Cluster, PodPlan
from devcluster.waiting import wait_until
from flytekitplugins.multigpu import Timeouts
from flytekitplugins.multigpu.settings.job import JobRequest
from flytekitplugins.multigpu.tasks.kubeflow import pytorch_job

HERE = Path(__file__).parent.resolve()
# Under a much shorter limit, agents take a rank for resting between two of its reports, and measure it each second.
HANG = 24
# Of the CPU time for each pod, from the smallest job to the largest. Caches hold less of a larger one.
ALLOWED_GROWTH = 1.5


def start(cluster, shared, pods, startup, plans=None):
    job = JobRequest("single", "pytorch", pods, pods, max_restarts=2, timeouts=Timeouts(hang=HANG, startup=startup))
    task = ["pyflyte-execute", "--output-prefix", "{{.outputPrefix}}"]
    arguments = ["python", str(HERE / "light_pod.py"), *job.agent_command()[1:], *task]
    template = TaskTemplate(id={"name": "light"}, type="pytorch", task_type_version=1, container={"args": arguments})
    template.custom.update(pytorch_job(job, None, pytorch_pb2))
    return cluster.start(template, env={"BENCH_DIRECTORY": str(shared), "PYTHONPATH": str(HERE)}, plans=plans)


def cpu_seconds():
    """Of all pods, ended processes included. Unlike the wall clock, it leaves out the machine's other work."""
    total = 0.0
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


def timings(cluster, shared, pods):
    began, run = time.monotonic(), start(cluster, shared, pods, startup=600)
    lead = run.pod("worker-0")

    def all_running(round):
        def probe():
            file = shared / f"round-{round}"
            times = file.read_text().split() if file.exists() else []
            return len(times) == pods and max(map(float, times))

        return wait_until(probe, 300, lead.log)

    def order(round, text):
        time.sleep(2)
        spent = cpu_seconds()
        (shared / "order").write_text(text)
        (shared / "order").rename(shared / f"order-{round}")
        return spent

    forming = all_running(0) - began
    spent = order(0, "crash")
    reforming = all_running(1) - float((shared / "fault-0").read_text())
    spent = cpu_seconds() - spent
    order(1, "hang")
    verdict = lead.wait_for_log(r"Restarting \(2 of 2\) after (.*)", 300)[1]
    diagnosing = time.monotonic() - float((shared / "fault-1").read_text()) - HANG
    all_running(2)
    order(2, "finish")
    if not (run.wait(300).succeeded and re.match(rf"RankHung: rank {pods - 2} on pod \S+-{pods - 2} ", verdict)):
        raise click.ClickException(lead.log())
    return {"forming": forming, "re-forming": reforming, "diagnosing": diagnosing}, spent


def names_the_unreachable_pod(cluster, shared, pods, startup):
    """That pod can still write to the blob store, so the error must say what it could not reach."""
    run = start(cluster, shared, pods, startup, plans={"worker-7": PodPlan(hold=True)})
    run.pod("worker-7").disconnect(run.pod("worker-0"))
    run.pod("worker-7").release()
    error = run.wait(300 + startup).error
    named = re.findall(r"^  \S+-(worker-\d+): (cannot connect|.*)", error.message, re.MULTILINE)
    return (error.code, named) == ("StartupTimeout", [("worker-7", "cannot connect")])


@click.command(help=__doc__)
@click.argument("sizes", nargs=-1, type=click.IntRange(min=8))
def main(sizes):
    click.echo(
        "| Pods | Forming | Re-forming | Hang verdict, past the limit | CPU time of re-forming |\n|---|---|---|---|---|"
    )
    sizes, costs = sorted(sizes or (16, 128)), []
    for pods in sizes:
        with tempfile.TemporaryDirectory() as name, Cluster(Path(name), isolate=True, system_retries=0) as cluster:
            taken, spent = timings(cluster, Path(name), pods)
            costs.append(spent / pods)
            cells = [f"{each:.2f} s ({1000 * each / pods:.0f} ms a pod)" for each in (*taken.values(), spent)]
            click.echo(f"| {pods} | {' | '.join(cells)} |")
            if pods == sizes[-1]:
                is_named = names_the_unreachable_pod(cluster, Path(name), pods, startup=taken["forming"] + 12)
    click.echo(f"\nThe one pod of {sizes[-1]} that cannot connect: {'named' if is_named else 'NOT NAMED'}")
    click.echo(f"A pod's CPU time grows {costs[-1] / costs[0]:.2f}x; at most {ALLOWED_GROWTH}")
    sys.exit(not is_named or costs[-1] > ALLOWED_GROWTH * costs[0])


if __name__ == "__main__":
    main()

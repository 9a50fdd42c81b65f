"""What a pod is: its processes, files and network."""

import contextlib
import subprocess
import sys
import uuid
from pathlib import Path

import psutil
import pytest

import devcluster
from devcluster import PodPlan
from devcluster.storage import S3Server
from devcluster_tests.shell_tasks import IDLE, ON_FAILURE, eventually, pytorch, ready, shell

SERVER = 'exec python -c "$2"'
LISTENER = """
import signal, socket, sys
server = socket.create_server(("", 5000), backlog=99)
signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
print("ready", flush=True)
signal.pause()
"""
DIAL = """
import socket, sys
try:
    socket.create_connection((sys.argv[1], 5000), timeout=float(sys.argv[2]))
    print("connected")
except OSError as error:
    print(type(error).__name__)
"""


def dial(pod, host, patience=30):
    return pod.exec(["python", "-S", "-c", DIAL, host, str(patience)]).stdout.strip()


def listeners(cluster, count, plans=None):
    run = cluster.start(pytorch(shell(SERVER, LISTENER), workers=count, restart=ON_FAILURE), plans=plans)
    return run, ready(run, *(f"worker-{index}" for index in range(count)))


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_pod_starts_clean(either, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "/inherited")
    baked = PodPlan(prepare=lambda pod: (pod.directory / "baked").touch())
    [pod] = ready(either.start(shell(f"ls; env; {IDLE}"), plans={"pod": baked}), "pod")
    assert {"baked", f"HOSTNAME={pod.name}", f"PWD={pod.directory}"} <= set(pod.log().splitlines())
    assert "PYTHONPATH" not in pod.log()
    assert pod.exec(["python", "-c", "import sys; print(sys.prefix)"]).stdout.strip() == sys.prefix


def test_what_outlives_the_main_process_is_recorded_and_killed(either):
    run = either.start(shell("(setsid sleep 601 &); until test -e done; do sleep 0.05; done"))
    pod = run.pod()
    pids = eventually(lambda: [pid for pid in pod.processes() if b"sleep\x00601" in read_command(pid)[:10]])
    (pod.directory / "done").touch()
    assert run.wait().succeeded
    assert (pod.orphans, alive(pids[0])) == (["sleep 601"], False)


def read_command(pid):
    try:
        return Path(f"/proc/{pid}/cmdline").read_bytes()
    except OSError:
        return b""


def test_a_missing_command_is_named(either):
    template = shell("true")
    template.container.command.append("no-such-program")
    assert "cannot start 'no-such-program'" in either.start(template).wait().error.message


def test_a_pod_can_be_stopped_and_continued(either):
    run = either.start(shell(IDLE))
    [pod] = ready(run, "pod")
    main = psutil.Process(pod.processes()[0])
    main.suspend()
    eventually(lambda: main.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP))
    main.resume()
    run.abort()
    run.wait()
    assert pod.exit_codes == [143]


def test_an_isolated_pod_is_its_own_machine(isolated):
    name = f"dev-cluster-{uuid.uuid4().hex}"
    first, second = ready(isolated.start(pytorch(shell(f"echo $$$$; hostname; {IDLE}"))), "worker-0", "worker-1")
    assert first.log().split() == ["1", first.name, "ready"]
    for path in (f"/root/{name}", f"/{name}", f"/dev/shm/{name}"):
        assert first.exec(["touch", path]).returncode == 0
        assert second.exec(["test", "-e", path]).returncode == 1
        assert not Path(path).exists()


def test_without_isolation_the_root_destination_is_redirected(make_cluster):
    run = make_cluster(isolate=False).start(shell('echo "$3"', "--dest-dir", "/root"))
    run.wait()
    assert run.pod().log().strip() == str(run.pod().root_home)


def test_a_pod_can_run_as_another_user(isolated, tmp_path):
    script = 'id -u; python -c "import psutil" && mkdir -p "$1" && touch here "$HOME/x" "$1/x" && ! touch /root/x 2>&-'
    mode = tmp_path.stat().st_mode
    run = isolated.start(shell(script), plans={"pod": PodPlan(uid=4321)})
    assert run.wait().succeeded, run.logs()
    assert (run.pod().log(), tmp_path.stat().st_mode) == ("4321\n", mode)


def test_shared_memory_follows_the_pod_spec_and_then_the_plan(isolated):
    def size(template, **plan):
        run = isolated.start(template, plans={"pod": PodPlan(**plan)})
        return int(run.pod().wait_for_log(r"(\d+)\n")[1]) >> 20

    script = "df -B1 --output=size /dev/shm | tail -1"
    volume = {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "128Mi"}}
    roomy = shell(script, volumes=[volume], container={"volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}]})
    assert [size(shell(script)), size(roomy), size(roomy, shm_size="1m")] == [64, 128, 1]


def test_an_empty_dir_survives_a_restart(isolated):
    mounts = {"volumeMounts": [{"name": "kept", "mountPath": "/var/dev-cluster-test/kept"}]}
    script = "cd /var/dev-cluster-test/kept; test -e marker || { touch marker; exit 1; }"
    template = shell(script, volumes=[{"name": "kept", "emptyDir": {}}], container=mounts)
    run = isolated.start(pytorch(template, workers=1, restart=ON_FAILURE))
    assert run.wait().succeeded
    assert (run.pod("worker-0").exit_codes, Path("/var/dev-cluster-test").exists()) == ([1, 0], False)


def test_names_can_resolve_late_or_to_loopback(isolated):
    _, (late, other) = listeners(isolated, 2, {"worker-0": PodPlan(dns=False, own_name_is_loopback=True)})
    assert dial(other, late.name) == "gaierror"
    late.publish_dns()
    assert dial(other, late.name) == "connected"
    assert late.exec(["getent", "hosts", late.name]).stdout.split()[0] == "127.0.1.1"


def test_interfaces_can_be_unlike_and_behind_a_decoy(isolated):
    _, (odd, other) = listeners(isolated, 2, {"worker-0": PodPlan(interface="ens7", decoy_bridge=True)})
    assert odd.exec(["python", "-c", "import socket; print(*dict(socket.if_nameindex()).values())"]).stdout.split() == [
        "lo",
        "docker0",
        "ens7",
    ]
    assert dial(other, odd.address) == "connected"


def test_packets_are_dropped_silently(isolated):
    _, (first, second, third) = listeners(isolated, 3)
    first.disconnect()
    assert [dial(first, second.address, 0.3), dial(second, first.address, 0.3)] == ["TimeoutError"] * 2
    first.reconnect()
    first.disconnect(second)
    assert [dial(second, first.address, 0.3), dial(third, first.address)] == ["TimeoutError", "connected"]
    first.reconnect()
    assert dial(second, first.address) == "connected"


def test_a_lost_node_says_nothing_and_is_not_replaced(isolated):
    run, (lost, other) = listeners(isolated, 2)
    lost.lose()
    assert lost.ended.wait(60)
    assert dial(other, lost.address, 0.5) == "TimeoutError"
    assert (run.pod("worker-0"), lost.exit_codes, run.outcome) == (lost, [137], None)


def test_pods_reach_a_given_s3_server_until_disconnected(isolated, make_cluster, tmp_path):
    fetch = "import os, urllib.request as r; r.urlopen(os.environ['FLYTE_AWS_ENDPOINT'], timeout={})"
    with contextlib.closing(S3Server(tmp_path)) as server:
        [pod] = ready(make_cluster(storage=server.endpoint).start(shell(IDLE)), "pod")
        assert pod.exec(["python", "-c", fetch.format(50)]).stderr == ""
        pod.disconnect()
        assert "timed out" in pod.exec(["python", "-c", fetch.format(0.3)]).stderr


def test_clusters_do_not_meet(isolated, make_cluster):
    _, (server,) = listeners(isolated, 1)
    [stranger] = ready(make_cluster().start(shell(IDLE)), "pod")
    assert dial(stranger, server.address) == "ConnectionRefusedError"


def test_network_plans_are_refused_without_isolation(make_cluster):
    outcome = make_cluster(isolate=False).start(shell("true"), plans={"pod": PodPlan(dns=False)}).wait()
    assert "Only isolated pods can have dns" in outcome.error.message


@pytest.mark.parametrize("isolate", [None, False])
def test_pods_die_with_a_killed_cluster(tmp_path, isolate):
    program = f"""
import sys
from devcluster import Cluster
from devcluster_tests.shell_tasks import IDLE, ready, shell
[pod] = ready(Cluster(sys.argv[1], isolate={isolate}).start(shell("(setsid sleep 600 &); " + IDLE)), "pod")
print(*pod.processes(), flush=True)
input()
"""
    env = {"PYTHONPATH": f"{Path(devcluster.__file__).parents[1]}:{Path(__file__).parents[1]}"}
    argv = [sys.executable, "-c", program, tmp_path]
    with subprocess.Popen(argv, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        pids = [int(pid) for pid in owner.stdout.readline().split()]
        owner.kill()
    assert len(pids) >= 2
    eventually(lambda: not any(map(alive, pids)))

"""Real servers, on loopback."""

import contextlib
import json
import os
import secrets
import subprocess
import urllib.request
from pathlib import Path

import pytest

from devcluster.node.network import free_port
from devcluster.storage import S3Endpoint
from devcluster.waiting import wait_until


@pytest.fixture(scope="session")
def tools():
    if "PLATFORM_TOOLS" not in os.environ:
        pytest.fail("Run these tests with `make test-platform`, which installs their programs.", pytrace=False)
    return Path(os.environ["PLATFORM_TOOLS"])


@contextlib.contextmanager
def serving(command, directory, is_ready, **variables):
    log = directory / f"{command[0].name}.log"
    with log.open("w") as output:
        env = {"HOME": str(directory), "PATH": os.defpath, **variables}
        server = subprocess.Popen(command, env=env, cwd=directory, stdout=output, stderr=output)

    def has_started():
        assert server.poll() is None, log.read_text()[-3000:]
        with contextlib.suppress(OSError):
            return is_ready() or None

    try:
        wait_until(has_started, 120, lambda: log.read_text()[-3000:])
        yield
    finally:
        server.kill()
        server.wait()


def answers(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=5) as response:
        return response.status == 200


@pytest.fixture(scope="session")
def minio(tools, tmp_path_factory):
    directory, address = tmp_path_factory.mktemp("minio"), f"127.0.0.1:{free_port()}"
    endpoint = S3Endpoint(f"http://{address}", secret_access_key=secrets.token_hex(16))
    with serving(
        [tools / "minio", "server", "--address", address, "data"],
        directory,
        lambda: answers(f"{endpoint.url}/minio/health/cluster"),
        MINIO_ROOT_USER=endpoint.access_key_id,
        MINIO_ROOT_PASSWORD=endpoint.secret_access_key,
        MINIO_UPDATE="off",
        MINIO_BROWSER="off",
    ):
        yield endpoint


@pytest.fixture(scope="session")
def kubectl(tools, tmp_path_factory):
    """Runs kubectl against a new API server, whose namespace `tasks` enforces Pod Security `baseline`."""
    directory, token = tmp_path_factory.mktemp("kubernetes"), secrets.token_hex(16)
    client, peer, port = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}", free_port()
    (directory / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    (directory / "kubeconfig").write_text("")
    subprocess.run(["openssl", "genrsa", "-out", directory / "accounts.key", "2048"], check=True, capture_output=True)

    def kubectl(*arguments, objects=None):
        own = [f"--kubeconfig={directory}/kubeconfig", f"--cache-dir={directory}/cache", "--namespace=tasks"]
        own += [f"--server=https://127.0.0.1:{port}", f"--certificate-authority={directory}/apiserver.crt"]
        given = objects and json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        command = [tools / "kubectl", *own, f"--token={token}", *arguments, *(["--filename=-"] if objects else [])]
        return subprocess.run(command, input=given or "", env={"HOME": str(directory)}, capture_output=True, text=True)

    etcd = [
        *(tools / "etcd", "--data-dir=etcd", f"--listen-client-urls={client}", f"--advertise-client-urls={client}"),
        *(f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}", f"--initial-cluster=default={peer}"),
    ]
    api_server = [
        *(tools / "kube-apiserver", f"--etcd-servers={client}", "--cert-dir=.", f"--secure-port={port}"),
        *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
        *("--token-auth-file=tokens.csv", "--authorization-mode=RBAC", "--service-cluster-ip-range=10.0.0.0/24"),
        *("--service-account-key-file=accounts.key", "--service-account-signing-key-file=accounts.key"),
        "--service-account-issuer=tests",
    ]
    with (
        serving(etcd, directory, lambda: answers(f"{client}/health")),
        serving(api_server, directory, lambda: kubectl("get", "--raw=/readyz").returncode == 0),
    ):
        labels = {"pod-security.kubernetes.io/enforce": "baseline"}
        namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "tasks", "labels": labels}}
        account = {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}}
        kubectl("create", objects=[namespace, account]).check_returncode()
        yield kubectl

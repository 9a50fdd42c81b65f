"""Real servers, on loopback."""

import json
import os
import secrets
import subprocess
from pathlib import Path

import pytest

from devcluster.node.network import free_port
from storage.emulators import answers, minio_endpoint, serving


@pytest.fixture(scope="session")
def tools():
    if "PLATFORM_TOOLS" not in os.environ:
        pytest.fail("Run these tests with `make test-platform`, which installs their programs.", pytrace=False)
    return Path(os.environ["PLATFORM_TOOLS"])


@pytest.fixture(scope="session")
def minio(tools, tmp_path_factory):
    with minio_endpoint(tools, tmp_path_factory.mktemp("minio")) as endpoint:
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
        kubectl.port, kubectl.certificate = port, directory / "apiserver.crt"
        yield kubectl

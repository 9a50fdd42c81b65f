"""`infiniband` and `nccl-network`, on a device tree as the kernel and a device plugin lay it out."""

import os

import pytest

from flytekitplugins.multigpu.health.checks import nccl_network, rdma
from flytekitplugins.multigpu.health.checks.base import Context
from flytekitplugins.multigpu.health.checks.worker import run_built_in
from flytekitplugins.multigpu.system import nccl_settings

UP, DOWN = "4: ACTIVE\n", "1: DOWN\n"
VERBS = """
static const char *devices[] = {%s 0};
void *ibv_get_device_list(int *count) { *count = sizeof devices / sizeof *devices - 1; return devices; }
const char *ibv_get_device_name(const char *device) { return device; }
"""


class Node:
    def __init__(self, root):
        self._root, self._count = root, 0

    def add(self, device, state=UP, link_layer="InfiniBand", given=True):
        verbs = f"uverbs{self._count}"
        self._count += 1
        self._write(f"class/infiniband_verbs/{verbs}/ibdev", f"{device}\n")
        self._write(f"class/infiniband/{device}/ports/1/link_layer", f"{link_layer}\n")
        self.set(device, state)
        if given:
            self._write(f"dev/{verbs}", "")

    def set(self, device, state):
        self._write(f"class/infiniband/{device}/ports/1/state", state)

    def _write(self, path, text):
        (self._root / path).parent.mkdir(parents=True, exist_ok=True)
        (self._root / path).write_text(text)


@pytest.fixture
def node(tmp_path, monkeypatch):
    monkeypatch.setattr(rdma, "CLASSES", tmp_path / "class")
    monkeypatch.setattr(rdma, "DEVICE_FILES", tmp_path / "dev")
    monkeypatch.setattr(nccl_settings, "SYSTEM_FILE", tmp_path / "nccl.conf")
    monkeypatch.setattr(nccl_network, "VERBS_LIBRARIES", (str(tmp_path / "libibverbs.so.1"),))
    for name in [name for name in os.environ if name.startswith("NCCL_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("NCCL_CONF_FILE", os.devnull)
    monkeypatch.setenv("NCCL_NET_PLUGIN", "none")
    return Node(tmp_path)


def ports_later(first, occasion="again"):
    return run_built_in("infiniband", Context(occasion, first_seen={"infiniband": first.observed}))


def network():
    return run_built_in("nccl-network", Context())


def test_only_ports_that_were_up_count(node):
    assert run_built_in("infiniband", Context()).status == "skipped"
    node.add("mlx5_0")
    node.add("mlx5_1", DOWN)
    first = run_built_in("infiniband", Context())
    assert (first.status, first.reason) == ("pass", "up: mlx5_0:1")
    node.set("mlx5_0", DOWN)
    assert [ports_later(first, occasion).status for occasion in ("run", "again")] == ["warn", "fail"]
    assert "mlx5_0:1" in ports_later(first).reason and "mlx5_1" not in ports_later(first).reason


def test_a_port_of_another_pod_or_one_that_nccl_leaves_alone_may_drop(node, tmp_path):
    (tmp_path / "nccl.conf").write_text("NCCL_IB_HCA=^mlx5_2\n")
    node.add("mlx5_0", given=False)
    node.add("mlx5_1")
    node.add("mlx5_2")
    first = run_built_in("infiniband", Context())
    node.set("mlx5_0", DOWN)
    node.set("mlx5_2", DOWN)
    assert (ports_later(first).status, ports_later(first).reason) == ("pass", "up: mlx5_1:1")
    (tmp_path / "nccl.conf").write_text("NCCL_IB_DISABLE=1\n")
    assert run_built_in("infiniband", Context()).observed == {}


@pytest.mark.parametrize(
    "text, allowed",
    [
        ("", "mlx5_1:1 mlx5_1:2 mlx5_10:1"),
        ("mlx5", "mlx5_1:1 mlx5_1:2 mlx5_10:1"),
        ("mlx5_1:1", "mlx5_1:1 mlx5_10:1"),
        ("=mlx5_1", "mlx5_1:1 mlx5_1:2"),
        ("=mlx5_1:2,mlx5_10", "mlx5_1:2 mlx5_10:1"),
        ("^=mlx5_1", "mlx5_10:1"),
        ("^mlx5_1", ""),
        ("=mlx5_1:1:0:1,mlx5_10::1,", "mlx5_1:1 mlx5_10:1"),
    ],
)
def test_nccl_ib_hca_is_read_as_nccl_reads_it(text, allowed):
    ports = [rdma.Port(*name.split(":"), True, "InfiniBand") for name in ("mlx5_1:1", "mlx5_1:2", "mlx5_10:1")]
    assert [str(port) for port in ports if rdma.is_allowed(port, {"NCCL_IB_HCA": text})] == allowed.split()


def test_the_nodes_devices_are_not_the_pods(node):
    node.add("mlx5_0", given=False)
    assert network().status == "skipped"


def test_the_image_needs_libibverbs_and_a_provider(node, shared_library, monkeypatch):
    node.add("mlx5_0")
    node.add("mlx5_1", link_layer="Ethernet")
    finding = network()
    assert finding.status == "warn" and "libibverbs1 and ibverbs-providers" in finding.remedy
    assert finding.reason == (
        "NCCL will use sockets between pods, and not RDMA on mlx5_0, mlx5_1, because libibverbs.so.1 does not load"
    )
    monkeypatch.setenv("NCCL_IBVERBS_LIB", shared_library("libbare.so", VERBS % ""))
    assert network().status == "warn" and "no provider" in network().reason
    monkeypatch.setenv("NCCL_IBVERBS_LIB", shared_library("libwhole.so", VERBS % '"mlx5_0", "mlx5_1",'))
    assert (network().status, network().reason) == ("pass", "NCCL can use mlx5_0:1, mlx5_1:1")


@pytest.mark.parametrize("setting", ["NCCL_IB_DISABLE=1", "NCCL_NET=Socket", "NCCL_IB_HCA=mlx4"])
def test_a_setting_that_sends_nccl_to_sockets_is_named(node, tmp_path, setting):
    node.add("mlx5_0")
    (tmp_path / "nccl.conf").write_text(f"{setting}\n")
    assert network().status == "warn" and f"because {setting} " in network().reason


def test_devices_with_no_port_up(node):
    node.add("mlx5_0", DOWN)
    assert network().status == "warn" and "no port is up" in network().reason


def test_efa_needs_its_plugin_and_a_plugin_is_not_second_guessed(node, shared_library, monkeypatch):
    node.add("rdmap16s27", link_layer="Unknown")
    assert network().status == "warn" and "aws-ofi-nccl" in network().remedy
    monkeypatch.setenv("NCCL_IB_DISABLE", "1")
    monkeypatch.setenv("NCCL_NET_PLUGIN", shared_library("libnccl-net-test.so", "int ncclNetPlugin_v10;"))
    assert network().status == "skipped"
    monkeypatch.setenv("NCCL_NET", "Socket")
    assert network().status == "warn"

"""Our choice of NCCL's interface yields to the site's configuration files."""

import pytest

from flytekitplugins.multigpu.launchers import defaults
from flytekitplugins.multigpu.protocol.messages import PodAssignment, Rendezvous, Start
from flytekitplugins.multigpu.protocol.roster import LOOPBACK
from flytekitplugins.multigpu.system import nccl_settings

SITE = b"# \xe9t\xe9\r\nNCCL_DEBUG=WARN\r\nNCCL_SOCKET_IFNAME=ib0\r\n"
OURS = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "=lo"}


@pytest.fixture
def interfaces(tmp_path, monkeypatch):
    monkeypatch.setattr(nccl_settings, "SYSTEM_FILE", tmp_path / "etc.conf")
    start = Start(0, PodAssignment(0, "pod", LOOPBACK, 0, 1), 0, 1, 1, Rendezvous())
    return lambda **environ: defaults.interfaces(start, {"HOME": str(tmp_path), **environ}, "GLOO_SOCKET_IFNAME")


@pytest.mark.parametrize("file", ["chosen.conf", ".nccl.conf", "etc.conf"])
def test_an_interface_in_any_of_nccls_files_stands(tmp_path, interfaces, file):
    chosen = {"NCCL_CONF_FILE": str(tmp_path / "chosen.conf")} if file != ".nccl.conf" else {}
    assert interfaces(**chosen) == OURS
    (tmp_path / file).write_bytes(SITE)
    assert interfaces(**chosen) == {"GLOO_SOCKET_IFNAME": "lo"}


def test_what_nccl_ignores_changes_nothing(tmp_path, interfaces):
    lines = ["#NCCL_SOCKET_IFNAME=ib0", "export NCCL_SOCKET_IFNAME=ib0", "NCCL_SOCKET_IFNAME =ib0"]
    (tmp_path / "etc.conf").write_text("\n".join(lines))
    (tmp_path / ".nccl.conf").write_bytes(SITE)
    assert interfaces(NCCL_CONF_FILE=str(tmp_path)) == OURS


def test_the_environment_comes_first_and_the_systems_file_last(tmp_path, interfaces):
    (tmp_path / ".nccl.conf").write_text("NCCL_A=user\nNCCL_B=user\n")
    (tmp_path / "etc.conf").write_text("NCCL_A=system\nNCCL_B=system\nNCCL_C==system\n")
    settings = nccl_settings.read({"HOME": str(tmp_path), "NCCL_A": "variable"})
    assert [settings[f"NCCL_{name}"] for name in "ABC"] == ["variable", "user", "=system"]

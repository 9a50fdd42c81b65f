"""Everything short of the compile itself, which takes minutes."""

import dataclasses
import importlib.metadata
import io
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from flytekitplugins.multigpu.horovod_build import HorovodBuildError, packages
from flytekitplugins.multigpu.horovod_build.install import default_cache_dir
from flytekitplugins.multigpu.horovod_build.patches import patch_source
from flytekitplugins.multigpu.horovod_build.proof import prove_all_reduce
from flytekitplugins.multigpu.horovod_build.steps import BuildLog
from flytekitplugins.multigpu.horovod_build.target import Torch, choose_target
from flytekitplugins.multigpu.horovod_build.toolchain import require_toolchain
from flytekitplugins.multigpu.horovod_build.wheel import build_environment, link_libraries, unpack_source

CPU_TORCH = Torch("2.13.0", "abc", "/site/torch", 20, True, "libstdc++.so.6.0.30", None, None)
MAIN = "from flytekitplugins.multigpu.cli import main; main()"


def install_horovod(*arguments, python=sys.executable, **environ):
    command = [python, "-c", MAIN, "install-horovod", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env={**os.environ, **environ}, timeout=280)


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path


@pytest.fixture
def log(tmp_path):
    return BuildLog(tmp_path / "step.log")


@pytest.fixture
def cuda_torch(tmp_path):
    write(tmp_path / "cuda/bin/nvcc", "#!/bin/sh\necho release 13.0")
    write(tmp_path / "site/nvidia/nccl/include/nccl.h", "#define NCCL_MAJOR 2\n#define NCCL_MINOR 28\n")
    write(tmp_path / "site/nvidia/nccl/lib/libnccl.so.2")
    paths = {"directory": str(tmp_path / "site/torch"), "cuda_home": str(tmp_path / "cuda")}
    return dataclasses.replace(CPU_TORCH, cuda_version="13.0", **paths)


@pytest.mark.exhaustive
def test_an_installed_horovod_is_proved_once_and_needs_no_tools(tmp_path):
    if not any("+" in found.version for found in importlib.metadata.distributions(name="horovod")):
        pytest.skip("run `flyte-multigpu install-horovod` first")
    # With no compiler, a mistake here cannot start a build.
    first, second = (install_horovod("--cache-dir", tmp_path, CXX="no-such-compiler") for _ in range(2))
    assert "already installed" in first.stdout, first.stderr
    assert "already installed" in second.stdout
    assert "all-reduce" in first.stdout and "all-reduce" not in second.stdout
    [install_log] = tmp_path.rglob("install.log")
    assert install_log.read_text().count("of 2: 1 + 2 = 3.0") == 2


@pytest.mark.slow
def test_missing_tools_are_named_before_anything_is_downloaded(tmp_path):
    result = install_horovod("--rebuild", "--cache-dir", tmp_path, PATH=str(tmp_path), CXX="", CC="")
    assert result.returncode == 1
    assert all(text in result.stderr for text in ("C++ compiler", "C compiler", "- make", "apt-get install"))
    assert "Downloading" not in result.stdout


def test_missing_or_old_tools(tmp_path):
    with pytest.raises(HorovodBuildError, match=r"- CMake 3\.13 or later\n"):
        require_toolchain(20, {"PATH": str(tmp_path)})
    write(tmp_path / "cmake", "#!/bin/sh\necho cmake version 3.10.2")
    write(tmp_path / "g++", "#!/bin/sh\nexit 1")
    with pytest.raises(HorovodBuildError, match=r"(?s)a compiler for C\+\+20.*cmake is 3\.10"):
        require_toolchain(20, {"PATH": str(tmp_path)})


def test_a_missing_torch_is_named(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    (tmp_path / "only").mkdir()
    for module in ("click", "psutil"):
        (tmp_path / "only" / module).symlink_to(os.path.dirname(importlib.import_module(module).__file__))
    plugin = os.path.dirname(sys.modules["flytekitplugins.multigpu"].__file__)
    (tmp_path / "only/flytekitplugins").mkdir()
    (tmp_path / "only/flytekitplugins/multigpu").symlink_to(plugin)
    result = install_horovod(python=tmp_path / "venv/bin/python", PYTHONPATH=str(tmp_path / "only"))
    assert result.stderr.startswith("Error: torch is not installed")


def test_without_pip_uv_is_used_and_without_either_the_remedy_is_given(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pip", None)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(HorovodBuildError, match="ensurepip"):
        packages.install_command()
    uv = write(tmp_path / "uv")
    assert packages.install_command() == [str(uv), "pip", "install", "--python", sys.executable]


def test_a_wrong_source_file_is_refused(tmp_path):
    result = install_horovod("--source", write(tmp_path / "horovod.tar.gz", "something else"))
    assert result.returncode == 1
    assert packages.SOURCE_SHA256 in result.stderr


def test_a_wrong_package_on_pips_index_is_refused_before_its_setup_runs(tmp_path, monkeypatch, log):
    pytest.importorskip("pip")
    setup = f"open({str(tmp_path / 'ran')!r}, 'w')".encode()
    (tmp_path / "index").mkdir()
    with tarfile.open(tmp_path / "index" / packages.SOURCE_NAME, "w:gz") as tar:
        header = tarfile.TarInfo("horovod-0.28.1/setup.py")
        header.size = len(setup)
        tar.addfile(header, io.BytesIO(setup))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "index"))
    with pytest.raises(HorovodBuildError, match="DO NOT MATCH THE HASHES"):
        packages.download_source(tmp_path, log)
    assert not (tmp_path / "ran").exists()


def test_the_patches_fit_the_real_source_exactly_once(tmp_path):
    source = default_cache_dir() / "horovod" / packages.SOURCE_NAME
    if not source.exists():
        pytest.skip("run `flyte-multigpu install-horovod` first")
    tree, target = unpack_source(source, tmp_path), choose_target(dataclasses.replace(CPU_TORCH, cxx_standard=23), {})
    patch_source(tree, target)
    assert "CMAKE_CXX_STANDARD 23" in (tree / "horovod/torch/CMakeLists.txt").read_text()
    with pytest.raises(HorovodBuildError, match="unmodified source"):
        patch_source(tree, target)


@pytest.mark.parametrize(
    "change",
    [{"version": "2.12.0"}, {"commit": "def"}, {"cxx11_abi": False}, {"cxx_runtime": "libstdc++.so.6.0.33"}],
    ids=lambda change: next(iter(change)),
)
def test_another_torch_needs_another_wheel(change):
    old, new = choose_target(CPU_TORCH, {}), choose_target(dataclasses.replace(CPU_TORCH, **change), {})
    assert old.cache_key != new.cache_key
    assert old.is_met_by(old.version)
    assert not any(new.is_met_by(version) for version in (old.version, "0.28.1", None))


def test_the_key_follows_the_compiler_settings_but_not_the_environments_place():
    settings = [{}, {"CXX": "clang++"}, {"CXXFLAGS": "-g"}, {"HOROVOD_BUILD_ARCH_FLAGS": "-mavx2"}]
    keys = [choose_target(CPU_TORCH, environ).cache_key for environ in settings]
    assert len(set(keys)) == len(keys)
    assert choose_target(dataclasses.replace(CPU_TORCH, directory="/elsewhere/torch"), {}).cache_key == keys[0]


def test_stray_horovod_settings_do_not_reach_the_build(tmp_path):
    stray = {"HOROVOD_WITH_MPI": "1", "HOROVOD_WITHOUT_GLOO": "1", "HOROVOD_GPU_OPERATIONS": "NCCL"}
    settings = build_environment(choose_target(CPU_TORCH, stray), tmp_path, 2, stray)
    assert not stray.keys() & settings.keys()
    assert settings["HOROVOD_WITH_GLOO"] == settings["HOROVOD_WITHOUT_MPI"] == "1"


def test_nccl_comes_from_pips_wheel_or_from_the_chosen_home(tmp_path, cuda_torch):
    settings = build_environment(choose_target(cuda_torch, {}), tmp_path, 2, {})
    assert settings["HOROVOD_GPU_OPERATIONS"] == "NCCL"
    assert settings["HOROVOD_NCCL_INCLUDE"] == str(tmp_path / "site/nvidia/nccl/include")
    chosen = {"HOROVOD_NCCL_HOME": str(tmp_path / "own")}
    with pytest.raises(HorovodBuildError, match="HOROVOD_NCCL_HOME"):
        choose_target(cuda_torch, chosen)
    shutil.copytree(tmp_path / "site/nvidia/nccl", tmp_path / "own")
    assert choose_target(cuda_torch, chosen).nccl.library == tmp_path / "own/lib/libnccl.so.2"


def test_a_toolkit_from_nvidias_wheels_has_its_libraries_found(tmp_path, cuda_torch):
    runtime = write(tmp_path / "cuda/lib/libcudart.so.13")
    target = choose_target(cuda_torch, {})
    link_libraries(target, tmp_path)
    settings = build_environment(target, tmp_path, 2, {"LIBRARY_PATH": "/own"})
    assert settings["LIBRARY_PATH"] == f"/own:{runtime.parent}"
    assert Path(settings["CMAKE_LIBRARY_PATH"], "libcudart.so").resolve() == runtime


def test_a_gpu_build_is_kept_where_there_is_no_toolkit_and_a_cpu_build_is_upgraded(tmp_path, cuda_torch):
    with_toolkit = choose_target(cuda_torch, {})
    (tmp_path / "cuda/bin/nvcc").unlink()
    without = choose_target(cuda_torch, {"PATH": str(tmp_path)})
    assert (without.nvcc, without.nccl) == (None, None)
    assert without.is_met_by(with_toolkit.version)
    assert not with_toolkit.is_met_by(without.version)


def test_a_failed_step_shows_its_tail_and_keeps_its_log_without_secrets(tmp_path, log):
    script = "seq 100; echo 'from https://me:hunter2@index/x?token=hunter2'; exit 3"
    with pytest.raises(HorovodBuildError, match=r"(?s)^It broke\..*exited with 3.*step\.log.*  100\n") as caught:
        log.run(["sh", "-c", script], failure="It broke.", cwd=tmp_path)
    assert "  1\n" not in str(caught.value)
    assert log.path.read_text().startswith("1\n2\n")
    assert "hunter2" not in str(caught.value) + log.path.read_text()


def test_an_interrupted_step_takes_its_children_along(tmp_path, log):
    def interrupt(line):
        raise KeyboardInterrupt

    fifo = tmp_path / "held"
    os.mkfifo(fifo)
    reader = os.open(fifo, os.O_RDONLY | os.O_NONBLOCK)
    with pytest.raises(KeyboardInterrupt):
        log.run(
            ["sh", "-c", "exec 3>held; sleep 600 & echo started; wait"], failure="", cwd=tmp_path, on_line=interrupt
        )
    os.set_blocking(reader, True)
    with open(reader) as held_by_the_child:
        assert held_by_the_child.read() == ""  # Returns once every writer is dead.


def test_a_step_past_its_limit_is_stopped(tmp_path, log):
    with pytest.raises(HorovodBuildError, match="was stopped after"):
        log.run(["sleep", "600"], failure="", cwd=tmp_path, timeout=0.05)


def test_an_extension_that_does_not_load_fails_the_proof_with_the_real_reason(tmp_path, monkeypatch, log):
    write(tmp_path / "horovod/__init__.py", "raise ImportError('version CXXABI_9 not found')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(HorovodBuildError, match=r"(?s)does not load.*CXXABI_9"):
        prove_all_reduce(log)

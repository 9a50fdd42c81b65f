"""A module, class or function that the source names in a string exists. After a move, most would fail silently."""

import ast
import functools
import importlib.util
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

import flytekitplugins.multigpu as plugin
from flytekitplugins.multigpu import cli
from flytekitplugins.multigpu.health.checks import catalogue
from flytekitplugins.multigpu.launchers import LAUNCHERS
from flytekitplugins.multigpu.system import frames

ROOT = Path(plugin.__file__).parent
OUR_NAME = re.compile(r"flytekitplugins\.multigpu(?:[.:]\w+)*")
IMPORT = re.compile(r"from (\S+) import (\w+)")


def texts(file):
    """Every string in a file, with `__name__` and `__package__` filled in. Other fields become a star."""
    package = ".".join([plugin.__name__, *file.relative_to(ROOT).parts[:-1]])
    known = {"__package__": package, "__name__": package if file.stem == "__init__" else f"{package}.{file.stem}"}
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value
        elif isinstance(node, ast.JoinedStr):
            parts = node.values
            yield "".join(
                p.value if isinstance(p, ast.Constant) else known.get(ast.unparse(p.value), "*") for p in parts
            )


@functools.cache
def names_in_the_source():
    strings = (IMPORT.sub(r"\1:\2", text) for file in ROOT.rglob("*.py") for text in texts(file))
    return {name for text in strings for name in OUR_NAME.findall(text)}


def exists(name):
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True


def test_every_dotted_name_of_ours_exists():
    names = names_in_the_source()
    assert {
        f"{plugin.__name__}.{end}" for end in ("adapters.flyte1.rank", "system.child:run", "drill.faults:bad_node")
    } <= names
    # Elsewhere, because importing Flyte 2 starts a thread and takes S3 away from flytekit.
    resolve = "import pkgutil, sys; [pkgutil.resolve_name(name) for name in sys.argv[1:]]"
    subprocess.run([sys.executable, "-c", resolve, *sorted(names)], check=True)


def test_the_public_names_and_the_commands_exist():
    assert [name for name in plugin.__all__ if not hasattr(plugin, name)] == []
    assert all(cli.main.get_command(None, name).name == name for name in cli.main.list_commands(None))


@pytest.mark.parametrize("launcher", LAUNCHERS.values(), ids=LAUNCHERS)
def test_what_a_launcher_preloads_exists(launcher):
    modules = (*launcher.preloaded_modules, *launcher.task_modules)
    assert [name for name in modules if importlib.util.find_spec(name) is None] == []


def test_every_built_in_check_has_its_module():
    names = [f"{catalogue.__package__}.{check.name.replace('-', '_')}:check" for check in catalogue.BUILT_IN]
    assert names and [name for name in names if not exists(name)] == []


def test_our_own_frames_are_those_of_the_whole_package():
    assert Path(frames._OWN_PACKAGE) == ROOT

"""The look-up pages name everything that the source has."""

import ast
import dataclasses
import inspect
import re
from pathlib import Path

import click

import flytekitplugins.multigpu as plugin
from flytekitplugins.multigpu import bundle
from flytekitplugins.multigpu.cli import main
from flytekitplugins.multigpu.settings import platform

DOCS = Path(__file__).parents[2] / "docs"
SOURCES = [file.read_text() for file in Path(plugin.__file__).parent.rglob("*.py")]
VARIABLE = r"\bFLYTE_MULTIGPU_[A-Z_]*[A-Z]\b(?!\{)"


def missing(names, page):
    code = " ".join(re.findall(r"`([^`\n]+)`", (DOCS / page).read_text()))
    return {name for name in names if not re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", code)}


def test_variables():
    known = {*platform.VARIABLES, *bundle.VARIABLES}
    assert {name for source in SOURCES for name in re.findall(VARIABLE, source)} <= known
    assert set(re.findall(rf"^\| `({VARIABLE})` \|", (DOCS / "variables.md").read_text(), re.MULTILINE)) == known
    assert {name for page in DOCS.glob("*.md") for name in re.findall(VARIABLE, page.read_text())} == known


def commands(group, path):
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        if isinstance(command, click.Group):
            yield from commands(command, f"{path} {name}")
        else:
            yield f"{path} {name}", command


def test_commands_and_their_options():
    rows = re.findall(r"^\| `(flyte-multigpu [^`]+)`", (DOCS / "cli.md").read_text(), re.MULTILINE)
    found = dict(commands(main, "flyte-multigpu"))
    assert len(rows) == len(found)
    for path, command in found.items():
        (row,) = [row for row in rows if f"{row} ".startswith(f"{path} ")]
        options = {each.opts[0] for each in command.params if isinstance(each, click.Option)}
        assert set(re.findall(r"--\w[\w-]*", row)) == options or path == "flyte-multigpu pod"


def test_exported_names_and_their_fields():
    names = {*plugin.__all__, *(f"checkpoints.{name}" for name in plugin.checkpoints.__all__)}
    for value in (getattr(plugin, name) for name in plugin.__all__):
        if dataclasses.is_dataclass(value):
            names |= {field.name for field in dataclasses.fields(value)}
    names |= inspect.signature(plugin.multigpu_image).parameters.keys() - {"image_spec"}
    assert missing(names, "api.md") == set()


def test_error_codes():
    codes = {code for source in SOURCES for code in re.findall(r'^\w*CODE = "(\w+)"', source, re.MULTILINE)}
    for call in (node for source in SOURCES for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)):
        if ast.unparse(call.func).rpartition(".")[2] in ("Failure", "replace"):
            given = [keyword.value for keyword in call.keywords if keyword.arg == "code"]
            given += call.args[:1] if ast.unparse(call.func).endswith("Failure") else []
            codes |= {value.value.partition(":")[0] for value in given if isinstance(value, ast.Constant)}
    assert {"SetupError", "RankCrashed", "NodeCheckFailed"} <= codes
    assert missing(codes, "errors.md") == set()

"""What the agent's process has loaded when it starts."""

import ast
import json
import subprocess
import sys
from pathlib import Path

import pytest

import flytekitplugins.multigpu as plugin

LOAD_THE_AGENT = """
import json, sys
from flytekitplugins.multigpu import cli
from flytekitplugins.multigpu.protocol.wire import Message

cli.main.get_command(None, "pod")
print(json.dumps({"modules": list(sys.modules), "messages": list(Message._kinds)}))
"""
# These travel between other processes, or into a file.
NEVER_SENT_TO_THE_AGENT = set()


@pytest.fixture(scope="module")
def agent():
    return json.loads(subprocess.check_output([sys.executable, "-c", LOAD_THE_AGENT]))


def messages_in_the_source():
    trees = (ast.parse(file.read_text()) for file in Path(plugin.__file__).parent.rglob("*.py"))
    classes = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    found, before = {"Message"}, None
    while found != before:
        before = set(found)
        found |= {c.name for c in classes if any(ast.unparse(base).rpartition(".")[2] in before for base in c.bases)}
    return found - {"Message"}


def test_it_knows_every_message(agent):
    """A message is known once its module is imported, and a link skips an unknown one without a word."""
    assert messages_in_the_source() - NEVER_SENT_TO_THE_AGENT - set(agent["messages"]) == set()
    assert messages_in_the_source() >= {*agent["messages"], *NEVER_SENT_TO_THE_AGENT}


def test_it_loads_neither_torch_nor_flytekit(agent):
    assert {"torch", "flytekit", "flyteidl", "horovod"} & set(agent["modules"]) == set()

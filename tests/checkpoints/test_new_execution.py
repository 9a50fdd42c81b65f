"""FLYTE_MULTIGPU_RESUME_FROM, and the commands that read checkpoints, without processes."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner
from flyteidl.core.errors_pb2 import ErrorDocument
from flytekit.exceptions.user import FlyteRecoverableException

from checkpoint_kit import World, contents, intercept, tree, whole
from flytekitplugins.multigpu import checkpoints
from flytekitplugins.multigpu.adapters.flyte1.checkpoint import RankCheckpoint
from flytekitplugins.multigpu.adapters.flyte1.task_use import task_use
from flytekitplugins.multigpu.adapters.flyte1.workload import WORKLOAD
from flytekitplugins.multigpu.checkpoints.core import resuming
from flytekitplugins.multigpu.checkpoints.core.attempts import grace_uri
from flytekitplugins.multigpu.checkpoints.core.format import Unusable, root_of
from flytekitplugins.multigpu.checkpoints.rank.session import PlainTask
from flytekitplugins.multigpu.cli import main
from flytekitplugins.multigpu.protocol.failure import Failure
from flytekitplugins.multigpu.protocol.messages import Verdict
from flytekitplugins.multigpu.protocol.workload import TaskUse
from flytekitplugins.multigpu.settings.timeouts import ResolvedTimeouts
from flytekitplugins.multigpu.storage import blobs
from flytekitplugins.multigpu.storage.errors import Unavailable

NAME = "FLYTE_MULTIGPU_RESUME_FROM"
TRAIN = TaskUse("flows.train", "flows.flow", "n1")


class Execution(World):
    def __init__(self, directory, resume_from="", use=TRAIN, item=""):
        super().__init__(directory)
        self._fields = {"resume_from": resume_from, "use": use, "item": item}

    def attempt(self, number):
        return replace(super().attempt(number), **self._fields)

    def line(self, attempt=0):
        return resuming.how_to_go_on(self.attempt(attempt)).rpartition("\n")[2]

    def flytes_api(self):
        self.directory.mkdir(exist_ok=True)
        rank = SimpleNamespace(round=0, rank=0, pod="pod", directory=str(self.directory), timeouts=ResolvedTimeouts())
        return RankCheckpoint(self.attempt(0), rank)


@pytest.fixture
def old(tmp_path):
    old = Execution(tmp_path / "old run")
    pods = old.pods()
    for step in (1, 2):
        old.save(pods, step)
    return old


def step_of(execution, **where):
    pod = execution.newcomer(**where)
    return pod.latest_step(pod.transfer())


def test_it_is_only_read_and_only_until_there_is_a_checkpoint(old, tmp_path, monkeypatch):
    touched = []
    intercept(monkeypatch, lambda name, arguments: touched.append((name, str(arguments[name == "upload"]))))
    new = Execution(tmp_path / "new", old.line())
    assert step_of(new) == 2 and "download" not in dict(touched)
    assert contents(new.newcomer().resume()) == contents(new.newcomer(attempt=1, round=3).resume()) == whole(2)
    pods = new.pods(3, attempt=2)
    for step in (3, 4, 5):
        new.save(pods, step)
    assert {name for name, where in touched if "old run" in where} == {"read", "names", "sizes", "download"}
    shutil.rmtree(old.directory)  # As the bucket's lifecycle rules will.
    assert (step_of(new, attempt=3), resuming.accept(new.attempt(3)).problem) == (5, "")


def test_a_chain_of_executions_and_attempts(old, tmp_path):
    assert old.line(attempt=0) == old.line(attempt=1) == f"{NAME}={root_of(old.attempt(0).prefix)}"
    second = Execution(tmp_path / "second", old.line())
    assert second.line(attempt=1) == old.line()
    second.save(second.pods(attempt=1), 7)
    third = Execution(tmp_path / "third", second.line(attempt=2))
    assert step_of(third) == 7
    shutil.rmtree(second.newcomer(attempt=1).series.uri("data"))
    assert step_of(third, round=1) == 2
    assert Execution(tmp_path / "unrelated").line() == ""


def test_the_line_covers_a_save_that_follows_sigterm(old, tmp_path):
    blobs.write(grace_uri(old.attempt(1).prefix, 0), b"")
    new = Execution(tmp_path / "new", old.line(attempt=1))
    assert step_of(new) == 2
    old.save(old.pods(attempt=1), 3)
    assert step_of(new, round=1) == 3


def test_a_silent_store_costs_neither_the_error_nor_the_line(old, monkeypatch):
    def down(*_):
        raise Unavailable("down")

    line = old.line()
    intercept(monkeypatch, down)
    assert old.line() == line


def test_the_line_ends_a_long_error_and_is_added_to_one_that_lacks_it(old, tmp_path):
    verdict, closing = Verdict(Failure("Bug", "It broke.", detail="trace\n" * 99_999)), old.line()
    for given in ("", closing, ""):
        WORKLOAD.publish(str(tmp_path), verdict, given)
    message = ErrorDocument.FromString((tmp_path / "error.pb").read_bytes()).error.message
    assert message.startswith("It broke.") and message.endswith(f"trace\n\n{closing}")


@pytest.mark.parametrize(
    "pasted",
    [
        "{root}/",
        " '{root}' \r\n",
        "`{root}`.",
        "\ufeff\u201c{root}\u201d",
        "{prefix}",
        "{name}={root:.20}\n{rest}\n\nThe above exception was the direct cause",
        "file://{root}",
        'export {name}="{root}"',
        "{name}: {root}",
        "ZeroDivisionError, at /a/b.py\n\nTo go on, start a new execution with\n{name}={root}\n",
    ],
)
def test_the_address_as_people_paste_it(old, tmp_path, pasted):
    prefix = old.attempt(0).prefix
    new = Execution(
        tmp_path / "new", pasted.format(root=root_of(prefix), prefix=prefix, rest=root_of(prefix)[20:], name=NAME)
    )
    assert contents(new.newcomer().resume()) == whole(2)


def test_a_copy_of_the_folder(old, tmp_path):
    shutil.move(root_of(old.attempt(0).prefix), copy := tmp_path / "kept-multigpu-v1")
    assert contents(Execution(tmp_path / "new", str(copy)).newcomer().resume()) == whole(2)


@pytest.mark.parametrize("address", ["{old}/raw-9", "{old}", "an-execution", f"{NAME}=", "https://127.0.0.1:1/console"])
def test_an_address_with_nothing_there_is_an_error(old, tmp_path, address):
    new = Execution(tmp_path / "new", address.format(old=old.directory))
    assert repr(new.attempt(0).resume_from) in resuming.accept(new.attempt(0)).problem
    with pytest.raises(Unusable, match=NAME):
        new.newcomer().resume()
    with pytest.raises(FlyteRecoverableException, match=NAME):
        PlainTask(new.attempt(0))


def test_a_script_does_not_pass_it_by_in_silence(monkeypatch):
    assert checkpoints.latest_step() is None
    monkeypatch.setenv(NAME, "/somewhere")
    with pytest.raises(RuntimeError, match=NAME):
        checkpoints.latest()


USES = {
    "registered from another folder": (TaskUse("project.flows.train", "project.flows.flow", "n1"), None),
    "run alone": (TaskUse("flows.train", ".flytegen.flows.train", "flowstrain"), None),
    "another task": (replace(TRAIN, task="flows.pretrain"), "the task flows.train stored it"),
    "one of its name in another module": (replace(TRAIN, task="other.train"), "the task flows.train stored it"),
    "its second call": (replace(TRAIN, node="n2"), "as node n1 of the workflow, and this is node n2"),
}


@pytest.mark.parametrize(("use", "reason"), USES.values(), ids=USES)
def test_it_applies_only_to_the_task_that_stored_it(old, tmp_path, use, reason):
    new = Execution(tmp_path / "new", old.line(), use)
    assert [reason in sentence for sentence in resuming.accept(new.attempt(0)).passed_by] == [True] * bool(reason)
    assert (step_of(new), new.line()) == ((None, "") if reason else (2, old.line()))
    Path(root_of(old.attempt(0).prefix), "attempt.json").unlink()  # As the first releases stored it.
    assert step_of(new, round=1) == 2


def test_items_of_a_map_task_each_take_their_own_of_several(tmp_path):
    items = [Execution(tmp_path / f"old-{item}", item=str(item)) for item in (0, 1)]
    for step, item in enumerate(items, 10):
        item.save(item.pods(), step)
    addresses = ", ".join(item.line().partition("=")[2] for item in items)
    assert [step_of(Execution(tmp_path / f"new-{n}", addresses, item=str(n))) for n in range(3)] == [10, 11, None]
    error = "".join(f"[{n}]: It broke, at\n/root/flows.py.\n\n{item.line()}\n" for n, item in enumerate(items))
    assert resuming.prefixes_in(error) == resuming.prefixes_in(addresses.replace(", ", "\n"))
    assert resuming.prefixes_in(error) == resuming.prefixes_in(addresses)


@pytest.mark.parametrize(
    ("below", "node"), [("n1/data/2", "n1"), ("n0/data/1/dn3/0", "n0/dn3"), ("n0/data/0/17/1/", "n0/17")]
)
def test_the_node_is_the_same_in_every_attempt(below, node):
    environ = {"FLYTE_INTERNAL_EXECUTION_ID": "f8a", "FLYTE_INTERNAL_EXECUTION_WORKFLOW": "project:domain:flows.flow"}
    use = task_use(environ, f"s3://bucket/metadata/project-domain-f8a/{below}", "flows.train")
    assert use == replace(TRAIN, node=node)


def test_flytes_own_api_and_a_plain_task(old, tmp_path):
    assert PlainTask(Execution(tmp_path / "plain", old.line()).attempt(0)).latest_step() == 2
    first = Execution(tmp_path / "first")
    first.flytes_api().write(b"epoch 3")
    assert Execution(tmp_path / "second", first.line()).flytes_api().read() == b"epoch 3"


def run(*words, status=0):
    result = CliRunner().invoke(main, ["checkpoints", *map(str, words)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def test_list_goes_back_through_executions_and_marks_damage(old, tmp_path):
    new = Execution(tmp_path / "new", old.line())
    new.save(new.pods(3), 3)
    new.flytes_api().write(b"epoch 3")
    shutil.rmtree(old.newcomer().series.uri("data", "0000-0000-000000001"))
    before = tree(tmp_path)
    (group,) = json.loads(run("list", new.line(), "--json"))
    rows = [(row["api"], row["step"], row["files"], row["ranks"], row["usable"]) for row in group["checkpoints"]]
    assert rows[:3] == [("steps", 3, 3, 3, True), ("steps", 2, 2, 2, True), ("steps", 1, 0, None, False)]
    assert rows[3:] == [("flyte", None, 1, None, True)]
    lines = run("list", new.line()).splitlines()
    assert (lines[0], "unusable" in lines[4], lines[-1]) == ("flows.train, as node n1", True, new.line())
    assert tree(tmp_path) == before
    assert "There is no checkpoint at" in run("list", tmp_path / "nothing", status=1)
    assert "step 3" in run("fetch", new.line(), tmp_path / "steps")
    run("fetch", new.line(), tmp_path / "flyte", "--api", "flyte")
    assert list(contents(tmp_path / "flyte").values()) == ["epoch 3"]


def test_fetch_verifies_and_overwrites_nothing(old, tmp_path):
    copy = tmp_path / "a" / "copy"
    assert "the checkpoint of step 2: 2 files" in run("fetch", old.line(), copy)
    (copy / "shards" / "[1]").unlink()
    run("fetch", old.line(), copy)
    assert "Name an empty directory" in run("fetch", old.line(), copy, "--step", 1, status=1)
    assert contents(copy) == whole(2)
    assert "can be had: 2, 1" in run("fetch", old.line(), tmp_path / "b", "--step", 5, status=1)
    next(Path(old.newcomer().series.uri("data", "0000-0000-000000002")).rglob("file")).write_text("step 9")
    assert "does not match its checksum" in run("fetch", old.line(), tmp_path / "b", status=1)
    run("fetch", old.line(), tmp_path / "c", "--step", 1)
    assert contents(tmp_path / "c") == whole(1)


def test_fetch_keeps_each_ranks_file_of_one_name(tmp_path):
    execution = Execution(tmp_path / "old")
    for pod in execution.pods():
        pod.store(pod.take(1, execution.work(pod.position, {"state": f"rank {pod.position}"})))
    run("fetch", execution.line(), tmp_path / "copy")
    assert tree(tmp_path / "copy") == {"state": "rank 0", "multigpu/rank-1/state": "rank 1"}

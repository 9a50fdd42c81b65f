"""Small programs, crashed and run again as a rank would be, with the real hooks, tracker, rules and disk."""

import glob
import io
import json
import logging
import multiprocessing
import os
import pickle
import shutil
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
import time
import uuid
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from flytekitplugins.multigpu.checkpoints.core.messages import SCRATCH_VARIABLE
from flytekitplugins.multigpu.leftovers.agent.history import History
from flytekitplugins.multigpu.leftovers.core import notes, places
from flytekitplugins.multigpu.leftovers.core.messages import SetAside
from flytekitplugins.multigpu.leftovers.core.rules import CODE, Review
from flytekitplugins.multigpu.leftovers.rank import watching
from flytekitplugins.multigpu.leftovers.tracker import Tracker
from flytekitplugins.multigpu.protocol import wire
from flytekitplugins.multigpu.protocol.failure import Failure

STEPS = 10
ROWS = [str(step) for step in range(STEPS)]


def as_rank(program, root, round, crash_at):
    def steps(first=0):
        (root / f"first-{round}").write_text(str(first))
        for step in range(first, STEPS):
            if step == crash_at:
                os._exit(9)
            time.sleep(0.005)  # Files' times are only as fine as the kernel's tick.
            yield step

    os.chdir(root / "work")
    os.environ.update({notes.ROUND_VARIABLE: "later" if round else "first", SCRATCH_VARIABLE: str(root / "scratch")})
    note_failure = watching.install(SimpleNamespace(directory=str(root / f"round-{round}"), round=round))
    try:
        (root / "result").write_text(json.dumps(program(steps)))
    except BaseException as error:
        note_failure(error, isinstance(error, SystemExit))
        raise
    os._exit(0)


class Pod:
    def __init__(self, root):
        self.root, self.work = root, root / "work"
        self.work.mkdir()
        (root / "scratch").mkdir()
        (root / "volume").mkdir()
        self.free_restarts = 0

    def run(self, program, crashes=(6,), local=False):
        """The program's result, or the job's failure."""
        kinds = {"/": "outside", str(self.work): "shared" if local else "own"}
        tracker, review = Tracker(History(places.Places(kinds), self.root, local=local), "pod"), Review()
        crashes = list(crashes)
        for self.round in range(20):
            directory = self.root / f"round-{self.round}"
            directory.mkdir()
            review.round_started(0.0, self.round)
            tracker.begin_round(self.round, {0: directory})
            arguments = program, self.root, self.round, crashes[0] if crashes else None
            process = multiprocessing.get_context("fork").Process(target=as_rank, args=arguments)
            process.start()
            process.join()
            if process.exitcode == 9:
                crashes.pop(0)
                failure = Failure("RankCrashed", "killed", restartable=True, rank=0)
            else:
                failure = Failure("USER:Error", "raised", rank=0) if process.exitcode else self._finish(tracker, review)
            self._tell(review, tracker.end_round())
            if failure is None:
                return json.loads((self.root / "result").read_text())
            failure, orders = review.round_failed(0.0, failure)
            if not failure.restartable:
                return failure
            self.free_restarts += not failure.charged
            for order in orders:
                assert isinstance(order.message, SetAside)
                tracker.set_aside(order.message)
        raise AssertionError("it restarts without end")

    def _finish(self, tracker, review):
        self._tell(review, tracker.inspect())
        while True:
            cleared, requests = review.clear({0}, is_final=False)
            if cleared or not requests:
                return None if cleared else review.objection(0.0)
            if requests[0].message.drop_superseded:
                tracker.drop_superseded()
            self._tell(review, tracker.inspect(), requests[0].message.number)

    def _tell(self, review, findings, answers=0):
        if findings:
            review.handle(0, wire.decode(wire.encode(type(findings)(**{**vars(findings), "answers": answers}))))

    @property
    def first_step(self):
        return int((self.root / f"first-{self.round}").read_text())

    def set_aside(self, name):
        return [path.read_text().split() for path in self.root.glob(f"flyte-multigpu-leftovers-*/**/{name}")]


@pytest.fixture
def pod(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return Pod(tmp_path)


def add(path, text):
    with open(path, "a") as file:
        print(text, file=file)


def words(path):
    return Path(path).read_text().split()


def appends(steps):
    for step in steps():
        add("rows", step)
    return words("rows")


def appends_by_descriptor(steps):
    fd = os.open("rows", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    for step in steps():
        os.write(fd, b"%d\n" % step)
    return words("rows")


def logs_with_times(steps):
    logger = logging.Logger("rows")
    logger.addHandler(handler := logging.FileHandler("log"))
    handler.setFormatter(logging.Formatter("%(created)f:%(message)s"))
    for step in steps():
        logger.error(step)
    return [word.partition(":")[2] for word in words("log")]


def appends_a_table(steps):
    if not os.path.exists("out"):
        os.makedirs("out")
    for step in steps():
        add("out/rows.csv", step if os.path.exists("out/rows.csv") else f"step\n{step}")
    header, *rows = words("out/rows.csv")
    assert header == "step"
    return rows


def appends_in_a_shell(steps):
    for step in steps():
        os.system(f"echo {step} >> rows")
    return words("rows")


def appends_in_a_script(steps):
    Path("add.sh").write_text("echo $1 >> rows")
    for step in steps():
        subprocess.run(["sh", "add.sh", str(step)], check=True)
    return words("rows")


def inserts(steps, table="if not exists rows", journal="delete"):
    database = sqlite3.connect("rows.db", isolation_level=None)
    database.executescript(f"pragma synchronous=off; pragma journal_mode={journal}; create table {table} (step text)")
    for step in steps():
        database.execute("insert into rows values (?)", (step,))
    return [step for (step,) in database.execute("select step from rows")]


def inserts_through_a_log(steps):
    return inserts(steps, journal="wal")


def makes_its_table(steps):
    return inserts(steps, table="rows")


def adds_to_an_archive(steps):
    for step in steps():
        with zipfile.ZipFile("rows.zip", "a") as archive:
            archive.writestr(uuid.uuid4().hex, str(step))
    with zipfile.ZipFile("rows.zip") as archive:
        return [archive.read(name).decode() for name in archive.namelist()]


def gathers_random_parts(steps):
    os.makedirs("out", exist_ok=True)
    for step in steps():
        Path(f"out/part-{uuid.uuid4()}.txt").write_text(str(step))
    return sorted(path.read_text() for path in Path("out").glob("*") if path.is_file())


def gathers_temporary_files(steps):
    os.makedirs("out", exist_ok=True)
    for step in steps():
        os.write(tempfile.mkstemp(dir="out", prefix="part_", suffix=".txt")[0], b"%d" % step)
    return sorted(Path(path).read_text() for path in glob.glob("out/*"))


def gathers_in_a_shell(steps):
    for step in steps():
        Path(f"part-{os.getpid()}-{step}").write_text(f"{step}\n")
    return sorted(subprocess.check_output("cat part-*", shell=True, text=True).split())


def checks_its_count(steps):
    rows = appends(steps)
    assert len(rows) == STEPS
    return rows


def makes_its_folder(steps):
    os.mkdir("run")
    os.chdir("run")
    return appends(steps)


def creates_each_file(steps):
    for step in steps():
        with open(f"row-{step}", "x") as file:
            file.write(str(step))
    return [Path(f"row-{step}").read_text() for step in range(STEPS)]


def copies_a_tree(steps):
    shutil.copytree("../volume", "copy")
    return list(map(str, steps()))


def makes_its_folder_in_a_shell(steps):
    subprocess.run(["mkdir", "run"], check=True)
    return list(map(str, steps()))


def wants_an_empty_folder(steps, refusal=ValueError):
    os.makedirs("out", exist_ok=True)
    if os.listdir("out"):
        raise refusal("The output directory is not empty.")
    Path("out/config").write_text("{}")
    return list(map(str, steps()))


def exits_over_a_full_folder(steps):
    return wants_an_empty_folder(steps, SystemExit)


def makes_many_folders(steps):
    for name in "abcdefgh":
        os.mkdir(name)
    return list(map(str, steps()))


FROM_THE_TOP = [
    *(appends, appends_by_descriptor, logs_with_times, appends_a_table, appends_in_a_shell, appends_in_a_script),
    *(inserts, inserts_through_a_log, makes_its_table, adds_to_an_archive, checks_its_count),
    *(gathers_random_parts, gathers_temporary_files, gathers_in_a_shell),
    *(makes_its_folder, creates_each_file, copies_a_tree, makes_its_folder_in_a_shell, makes_many_folders),
    *(wants_an_empty_folder, exits_over_a_full_folder),
]


@pytest.mark.parametrize("crashes", [(6,), (6, 8, 2)], ids=["once", "thrice"])
@pytest.mark.parametrize("program", FROM_THE_TOP)
def test_code_that_starts_from_the_top_gets_the_result_of_a_new_pod(pod, program, crashes):
    assert pod.run(program, crashes) == ROWS


@pytest.mark.parametrize("program", [appends, appends_in_a_shell, inserts, gathers_random_parts, makes_its_folder])
def test_so_it_does_in_a_local_run(pod, program):
    assert pod.run(program, local=True) == ROWS


def test_a_first_round_has_no_audit_hook_and_its_functions_behave_as_built_in_ones(pod, monkeypatch):
    def looks(steps):
        class Holder:
            opener = open

        Holder().opener(file="a", mode="w").close()
        os.mkdir("b", mode=0o700)
        os.replace("a", "c")
        tarfile.open("d", "w").close()
        sqlite3.connect(database="e").close()
        subprocess.run(["touch", "f"], check=True)
        functions = [open, os.open, os.replace, sqlite3.connect]
        return pickle.loads(pickle.dumps(functions)) == functions and io.open is open and os.open in os.supports_dir_fd

    monkeypatch.delattr(sys, "addaudithook")
    assert pod.run(looks, crashes=()) is True
    made = [note.path for note in notes.NoteReader(pod.root / "round-0").new_notes() if note.act == "creates"]
    assert {str(pod.work / name) for name in "abcdef"} <= set(made)


def test_what_is_set_aside_is_kept(pod):
    pod.run(appends)
    assert (pod.set_aside("rows"), pod.free_restarts) == ([ROWS[:6] + ROWS], 1)


def test_old_parts_leave_a_returned_folder_without_a_restart(pod):
    def writes_parts(steps):
        for step in steps():
            Path(f"{uuid.uuid4().hex}.txt").write_text(str(step))

    pod.run(writes_parts)
    assert (sorted(path.read_text() for path in pod.work.iterdir()), pod.free_restarts) == (ROWS, 0)


def test_code_that_overwrites_its_files_is_left_alone(pod):
    def overwrites(steps):
        with open("rows", "w", buffering=1) as file:
            for step in steps():
                print(step, file=file)
                Path(f"part-{step}").write_text("data")
        return words("rows"), len(glob.glob("part-*"))

    assert (pod.run(overwrites), pod.free_restarts, pod.set_aside("*")) == ([ROWS, STEPS], 0, [])


@pytest.mark.parametrize("program", [appends, appends_in_a_script])
def test_a_file_of_the_bundle_is_put_back_as_it_was(pod, program):
    (pod.work / "rows").write_text("old\n")
    assert pod.run(program) == ["old", *ROWS]


@pytest.mark.parametrize("program", [appends, appends_in_a_shell])
def test_a_local_run_leaves_the_users_file_alone_and_names_it(pod, program):
    (pod.work / "rows").write_text("old\n")
    failure = pod.run(program, local=True)
    assert (failure.code, failure.recoverable) == (CODE, True)
    assert str(pod.work / "rows") in failure.summary
    assert words(pod.work / "rows") == ["old", *ROWS[:6], *ROWS]


def test_a_local_run_moves_nothing_that_others_made_or_that_a_rank_only_renamed(pod):
    def renames(steps):
        if os.path.exists("input"):
            os.rename("input", "taken")
        subprocess.run(["sh", "../editor.sh"], check=True)
        return appends(steps)

    (pod.work / "input").write_text("mine")
    (pod.root / "editor.sh").write_text("echo mine > draft")
    time.sleep(0.02)
    assert pod.run(renames, local=True) == ROWS
    assert words(pod.work / "taken") == words(pod.work / "draft") == ["mine"]


def test_a_volume_and_the_scratch_directory_are_left_alone(pod):
    def appends_everywhere(steps):
        for place in ("../volume", "../scratch"):
            add(f"{place}/rounds", "round")
        return appends(steps)

    assert pod.run(appends_everywhere) == ROWS
    assert words(pod.root / "volume/rounds") == words(pod.root / "scratch/rounds") == ["round"] * 3


def test_the_log_of_a_daemon_is_no_leftover(pod):
    def waits_for_the_daemon(steps):
        return [str(step) for step in steps() if not time.sleep(0.01)]

    with (pod.work / "daemon.log").open("a") as log:
        daemon = subprocess.Popen(["sh", "-c", "while sleep 0.01; do date +%N; done"], stdout=log)
    try:
        assert (pod.run(waits_for_the_daemon), pod.free_restarts) == (ROWS, 0)
    finally:
        daemon.kill()
        daemon.wait()


def test_an_error_that_no_leftover_caused_stays_the_tasks(pod):
    def has_a_bug(steps):
        for step in steps():
            Path("state").write_text(str(step))
        raise KeyError("label")

    assert (pod.run(has_a_bug).code, pod.free_restarts) == ("USER:Error", 0)


def download(path):
    add("../volume/downloads", path)
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    Path(path).write_text("data")


def reads_its_download(steps):
    if not os.path.exists("data/train"):
        download("data/train")
        Path("data/test").write_text("data")
    words("data/train")
    rows = logs_with_times(steps)
    words("data/test")
    return rows


def opens_its_log_and_then_downloads(steps):
    open("log", "a").close()
    time.sleep(0.02)
    return reads_its_download(steps)


def memoizes(steps):
    words("features") if os.path.exists("features") else download("features")
    time.sleep(0.02)
    return appends(steps)


def downloads_as_it_goes(steps):
    for step in steps():
        if not os.path.exists(f"images/{step}"):
            download(f"images/{step}")
        add("rows", step * len(words(f"images/{step}")))
    return words("rows")


@pytest.mark.parametrize(
    "program", [reads_its_download, opens_its_log_and_then_downloads, memoizes, downloads_as_it_goes]
)
def test_a_cache_is_no_proof_of_resuming_and_is_not_fetched_again(pod, program):
    assert pod.run(program) == ROWS
    downloads = words(pod.root / "volume/downloads")
    assert len(downloads) == len(set(downloads))


def resume(steps, load, save):
    """The log is opened, and written to, before the state is loaded."""
    with open("log", "a", buffering=1) as log:
        print("starting", file=log)
        for step in steps(load()):
            print(step, file=log)
            save(step + 1)
    return [word for word in words("log") if word != "starting"]


def reads_its_state(steps, path="state"):
    return resume(
        steps, lambda: int(*words(path)) if os.path.exists(path) else 0, lambda n: Path(path).write_text(str(n))
    )


def reads_its_state_in_scratch(steps):
    return reads_its_state(steps, "../scratch/state")


def reads_its_state_in_a_cache_folder(steps):
    os.makedirs(".cache/trainer", exist_ok=True)
    return reads_its_state(steps, ".cache/trainer/state")


def reads_its_state_natively(steps):
    def save(step):
        Path("draft").write_text(str(step))
        os.replace("draft", "state")

    return resume(steps, lambda: int(subprocess.check_output("cat state || echo 0", shell=True)), save)


def looks_for_markers(steps):
    def load():
        return next(step for step in range(1, STEPS + 1) if not Path(f"done-{step}").exists()) - 1

    return resume(steps, load, lambda step: Path(f"done-{step}").touch())


def lists_its_shards(steps):
    os.makedirs("shards", exist_ok=True)
    return resume(steps, lambda: len(os.listdir("shards")), lambda step: Path(f"shards/{step}").write_text("data"))


def lists_shard_folders(steps):
    os.makedirs("shards", exist_ok=True)
    return resume(steps, lambda: len(os.listdir("shards")), lambda step: os.mkdir(f"shards/{step}"))


def verifies_each_checkpoint(steps):
    def save(step):
        Path(f"step-{step}").write_text(str(step))
        words(f"step-{step}")

    return resume(steps, lambda: int(*words(max(found))) if (found := glob.glob("step-*")) else 0, save)


def counts_its_rows(steps):
    with open("rows", "a", buffering=1) as rows:
        for step in steps(len(words("rows"))):
            print(step, file=rows)
    return words("rows")


def queries_its_database(steps):
    database = sqlite3.connect("rows.db", isolation_level=None)
    database.executescript("pragma synchronous=off; create table if not exists rows (step text)")
    for step in steps(*database.execute("select count(*) from rows").fetchone()):
        database.execute("insert into rows values (?)", (step,))
    return [step for (step,) in database.execute("select step from rows")]


def makes_a_folder_and_then_resumes(steps):
    os.mkdir("run")
    return reads_its_state(steps)


RESUMING = [
    *(reads_its_state, reads_its_state_in_scratch, reads_its_state_in_a_cache_folder, reads_its_state_natively),
    *(looks_for_markers, lists_its_shards, lists_shard_folders, verifies_each_checkpoint, counts_its_rows),
    *(queries_its_database, makes_a_folder_and_then_resumes),
]


@pytest.mark.parametrize("crashes", [(6,), (1, 4, 4)], ids=["once", "thrice"])
@pytest.mark.parametrize("program", RESUMING)
def test_code_that_resumes_finds_all_its_files(pod, program, crashes):
    assert (pod.run(program, crashes), pod.first_step) == (ROWS, crashes[-1])
    assert not pod.set_aside("log")


def test_a_round_from_the_top_that_saves_and_crashes_keeps_its_own_rows_only(pod):
    def saves_late(steps):
        first = int(*words("state")) if os.path.exists("state") else 0
        for step in steps(first):
            add("rows.csv", step if os.path.exists("rows.csv") else f"step\n{step}")
            if step >= 5:
                Path("state").write_text(str(step + 1))
        return words("rows.csv")

    assert (pod.run(saves_late, crashes=(4, 8)), pod.first_step) == (["step", *ROWS], 8)


def test_a_checkpoint_that_was_cut_short_gives_way_to_the_one_before(pod):
    def saves_in_two_steps(steps):
        found = glob.glob("step-*")
        for step in steps(int(Path(max(found)).read_text()) if found else 0):
            Path(f"step-{step}").write_text(str(step))
            Path(f"step-{step + 1}").touch()

    assert (pod.run(saves_in_two_steps), pod.first_step) == (None, 5)

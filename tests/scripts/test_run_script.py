"""run_script and run_module outside any task, against what Python itself does with the same files."""

import json
import logging
import os
import subprocess
import sys
import textwrap

import pytest

from flytekitplugins.multigpu import run_module, run_script

OBSERVE = """
import argparse, json, os, sys
def typed(value: int): ...
seen = dict(
    name=__name__, file=__file__, package=__package__, spec=__spec__ and __spec__.name, argv=sys.argv, doc=__doc__,
    first=sys.path[0], prog=argparse.ArgumentParser().prog, is_main=vars(sys.modules["__main__"]) is globals(),
    annotations_are_types=typed.__annotations__["value"] is int, loader=type(__loader__).__name__,
)
print(json.dumps(seen))
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a file in the working directory. An empty script at the end clears away what the test's have left."""

    def write(name, text=""):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(text))
        return name

    monkeypatch.chdir(tmp_path)
    yield write
    run_script(tmp_path / write("empty.py"))


def python(*arguments):
    return subprocess.check_output([sys.executable, *arguments], text=True, timeout=120)


@pytest.mark.parametrize("command", ["tools/look.py", "linked.py", "-m tools.look", "-m tools"])
def test_it_sees_what_it_sees_under_python(write, capsys, tmp_path, command):
    for name in ("tools/look.py", "tools/__main__.py"):
        write(name, OBSERVE)
    write("tools/__init__.py")
    os.symlink("tools/look.py", "linked.py")
    before = sys.argv, list(sys.argv), list(sys.path), sys.modules["__main__"]
    run = run_module if command.startswith("-m") else run_script
    assert run(command.split()[-1], "--lr", 1e-3, None, "two words", tmp_path) is None
    expected = python(*command.split(), "--lr", "0.001", "None", "two words", tmp_path)
    assert json.loads(capsys.readouterr().out) == json.loads(expected)
    assert (sys.argv, list(sys.argv), sys.path, sys.modules["__main__"]) == before


def test_a_script_saved_on_windows_runs(write, tmp_path, capsys):
    (tmp_path / "train.py").write_bytes("\ufeffprint('größe')\r\n".encode())
    run_script("train.py")
    assert capsys.readouterr().out == "größe\n"


@pytest.mark.parametrize(
    "source",
    [
        "sys.exit()",
        "sys.exit(0)",
        "import click\nclick.command()(lambda: None)()",
        "try:\n  sys.exit(0)\nexcept SystemExit:\n  sys.exit(0)",
    ],
)
def test_an_exit_with_zero_returns_also_while_the_caller_handles_an_error(write, source):
    try:
        raise KeyError("the caller's")
    except KeyError:
        assert run_script(write("train.py", f"import sys\n{source}")) is None


@pytest.mark.parametrize(
    ("source", "code", "context"),
    [
        ("sys.exit(3)", 3, type(None)),
        ("sys.exit('no data')", "no data", type(None)),
        ("try:\n  1 / 0\nexcept Exception:\n  sys.exit(1)", 1, ZeroDivisionError),
        ("try:\n  1 / 0\nexcept Exception:\n  sys.exit(0)", 0, ZeroDivisionError),
    ],
)
def test_any_other_exit_passes_through_with_its_own_context(write, tmp_path, source, code, context):
    argv = sys.argv
    try:
        raise KeyError("the caller's")
    except KeyError:
        with pytest.raises(SystemExit) as caught:
            run_script(write("train.py", f"import os, sys\nos.chdir('/')\n{source}"))
    assert (caught.value.code, type(caught.value.__context__)) == (code, context)
    assert (sys.argv, os.getcwd()) == (argv, str(tmp_path))


@pytest.mark.parametrize(
    ("run", "name", "error", "words"),
    [
        (run_script, "scripts/absent.py", FileNotFoundError, "--copy all"),
        (run_script, "train.py --epochs 3", FileNotFoundError, "each argument by itself"),
        (run_script, "train.sh", ValueError, "not a Python script"),
        (run_module, "absent.train", ModuleNotFoundError, "--copy all"),
        (run_module, "train.py", ModuleNotFoundError, 'Leave out the ".py"'),
        (run_module, "scripts/train", ValueError, "use run_script"),
        (run_module, "broken.train", ModuleNotFoundError, "^No module named 'absent_library'$"),
    ],
)
def test_what_cannot_be_run_is_named_with_the_remedy(write, run, name, error, words):
    write("train.py")
    write("train.sh", "#!/bin/bash\ntorchrun train.py $@\n")
    write("broken/__init__.py", "import absent_library")
    with pytest.raises(error, match=words):
        run(name)


def test_all_that_it_writes_is_there_when_it_returns(write, tmp_path):
    source = """
        import atexit, concurrent.futures, threading, time
        log = open("log", "w")
        def late():
            while threading.main_thread().is_alive():
                time.sleep(0.01)
            log.write("thread ")
        threading.Thread(target=late).start()
        pool = concurrent.futures.ThreadPoolExecutor()
        pool.submit(int).result()
        atexit.register(log.write, "last")
        atexit.register(lambda: log.write("handler "))
        atexit.unregister(atexit.register(lambda: log.write("withdrawn ")))
    """
    run_script(write("train.py", source))
    assert (tmp_path / "log").read_text() == "thread handler last"


def test_each_script_starts_as_if_it_were_the_first(write, capsys, monkeypatch):
    source = """
        import multiprocessing, os, weakref
        from omegaconf import OmegaConf
        import statistics
        from parts import options
        multiprocessing.set_start_method("spawn")
        OmegaConf.register_new_resolver("option", lambda: options.value)
        class Model: ...
        model = Model()
        weakref.finalize(model, print, "freed", options.value)
        print(statistics.HOME, OmegaConf.create({"a": "${option:}"}).a, os.environ.setdefault("OPTION", options.value))
    """
    import statistics

    for home in ("first", "second"):
        write(f"{home}/train.py", source)
        write(f"{home}/statistics.py", f"HOME = {home!r}")
        write(f"{home}/parts/options.py", f"import sys\nvalue = {home[0]!r} + sys.argv[1]")
    for script, option in (("first", 1), ("first", 2), ("second", 3)):
        run_script(f"{script}/train.py", option)
    lines = ["first f1 f1", "freed f1", "first f2 f2", "freed f2", "second s3 s3"]
    assert capsys.readouterr().out.splitlines() == lines
    assert sys.modules["statistics"] is statistics


def test_each_script_sets_up_its_own_logging(write, tmp_path, monkeypatch):
    monkeypatch.setattr(logging.getLogger(), "handlers", [])
    write("train.py", "import logging, sys\nlogging.basicConfig(filename=sys.argv[1])\nlogging.error(sys.argv[1])")
    for name in ("first", "second"):
        run_script("train.py", name)
    assert [(tmp_path / name).read_text() for name in ("first", "second")] == [
        "ERROR:root:first\n",
        "ERROR:root:second\n",
    ]


def test_its_classes_pickle_to_workers_and_back_and_to_the_caller(write):
    source = """
        import multiprocessing, pickle, sys
        from sibling import FACTOR
        class Box:
            def __init__(self, value): self.value = value
        def grow(box): return Box(box.value * FACTOR + len(sys.argv))
        if __name__ == "__main__":
            box = Box(1)
            for method in ("spawn", "forkserver", "fork"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    box = pool.apply(grow, [box])
            pickle.dump(box, open("box", "wb"))
    """
    write("app/scripts/train.py", source)
    write("app/scripts/sibling.py", "FACTOR = 10")
    caller = """
        import pickle
        from flytekitplugins.multigpu import run_script
        run_script("scripts/train.py", "one")
        print(pickle.load(open("box", "rb")).value)
    """
    assert python(write("app/caller.py", caller)) == "1222\n"

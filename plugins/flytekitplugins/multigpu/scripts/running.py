"""`run_script` and `run_module`."""

from __future__ import annotations

import builtins
import contextlib
import os
import sys
import types
from collections.abc import Callable, Iterator

from ..early_variables.rank import watch
from ..protocol.workload import workload
from . import finding, separation

_MAIN_NAMES = ("__main__", "__mp_main__")


def run_script(path: str | os.PathLike[str], *args: object) -> None:
    """Runs a Python script in this process as `__main__`, as `torchrun path args` would in each of its ranks.

    A relative path is looked for beside the task's file, then from the bundle's root, then from the working directory.
    A path-like argument, or one of Flyte's files or directories, is passed as its local path,
    and any other as `str(arg)`.
    Returns when the script ends or exits with 0. Whatever else it raises passes through, a SystemExit included.
    Raises FileNotFoundError if there is no such script.
    """
    typed = os.fsdecode(path)
    script = finding.find_script(typed, finding.search_directories(sys._getframe(1).f_globals))
    name = typed if os.path.abspath(typed) == os.path.abspath(script) else str(script)
    directory = script if script.is_dir() else script.resolve().parent
    _run([name, *map(_as_text, args)], str(directory), lambda main: finding.load_script(script, main))


def run_module(name: str, *args: object) -> None:
    """Runs a module, or a package's `__main__`, as `python -m name args` would. Otherwise as `run_script`.

    Raises ModuleNotFoundError if there is no such module.
    """

    def load(main: types.ModuleType) -> types.CodeType:
        code = finding.load_module(name, main)
        sys.argv[0] = str(main.__file__)
        return code

    directory = finding.import_directory(name, finding.search_directories(sys._getframe(1).f_globals))
    _run(["-m", *map(_as_text, args)], directory, load)


def _as_text(argument: object) -> str:
    return (
        os.fsdecode(argument) if isinstance(argument, os.PathLike) else workload().local_path(argument) or str(argument)
    )


def _run(argv: list[str], directory: str, load: Callable[[types.ModuleType], types.CodeType]) -> None:
    from . import ending  # Not at the top: registration must work where psutil does not.

    main = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    with (
        separation.from_other_scripts(main, directory),
        _as_main(main, argv, directory),
        ending.as_a_process_would(),
        watch.while_script_loads(),
    ):
        exec(load(main), vars(main))


@contextlib.contextmanager
def _as_main(main: types.ModuleType, argv: list[str], directory: str) -> Iterator[None]:
    before = sys.argv, sys.path, list(sys.path), sys.stdout, sys.stderr, os.getcwd()
    callers = sys.modules["__main__"]
    # multiprocessing finds a spawned worker's classes under the second name.
    sys.modules.update(dict.fromkeys(_MAIN_NAMES, main))
    sys.argv = argv
    sys.path.insert(0, directory)
    try:
        yield
    finally:
        sys.argv, sys.path, sys.path[:], sys.stdout, sys.stderr, working_directory = before
        sys.modules.update(dict.fromkeys(_MAIN_NAMES, callers))
        _keep_names(callers, main)
        os.chdir(working_directory)


def _keep_names(callers: types.ModuleType, script: types.ModuleType) -> None:
    """So that the task can load what the script has pickled, whose classes are named `__main__.Net`."""
    earlier = vars(callers).get("__getattr__")

    def __getattr__(name: str) -> object:
        if name in vars(script) and not name.startswith("__"):
            return vars(script)[name]
        if earlier:
            return earlier(name)
        raise AttributeError(f"module '__main__' has no attribute {name!r}")

    vars(callers)["__getattr__"] = __getattr__

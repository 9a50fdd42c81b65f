"""What a SystemExit means."""

from __future__ import annotations

import argparse
import optparse
from dataclasses import replace
from typing import Any

from ..protocol.failure import Failure
from ..system import frames
from . import sigterm
from .raised import class_names, frames_of, package_of, read

# These end every run of a command with an exit, which says nothing of what their caller is handling.
_COMMAND_RUNNERS = {("click", "main"), ("rich_click", "main"), ("typer", "_main"), ("absl", "_run_main")}
_ENDS_OF_DATA = (StopIteration, StopAsyncIteration, GeneratorExit)
_COMPLAINTS = ("UsageError", "ConfigCompositionException", "MissingConfigException", "OverrideParseException")
_USAGE_STATUS = 2
_MEND_ARGUMENTS = "correct the arguments. Without `run_script` or a list of its own, a parser reads Flyte's."


def is_success(exit: SystemExit) -> bool:
    """Whether it says that the program has done its work, as a return would."""
    return not sigterm.ending_signal() and _is_plain_zero(exit)


def is_exit(error: BaseException) -> bool:
    """click and typer exit through an exception of their own."""
    return isinstance(error, SystemExit) or ("Exit" in class_names(error) and hasattr(error, "exit_code"))


def behind(exit: BaseException) -> BaseException | None:
    """The exception, or the earlier exit, that this one only passes on."""
    stack = [frame for frame, _ in frames_of(exit)]
    given = [_code(exit), exit.__cause__]
    if stack and (package_of(stack[0]), stack[0].f_code.co_name) in _COMMAND_RUNNERS:
        del stack[1:]
        # click 8.5 exits after its `except` block, and keeps the error's `show` until then.
        given.append(getattr(stack[0].f_locals.get("report"), "__self__", None))
    handled = exit.__context__
    if handled is not None and handled.__traceback__ and handled.__traceback__.tb_frame in stack:
        given.append(handled)
    error = next((each for each in given if isinstance(each, BaseException) and each is not exit), None)
    if error is None or _complaint(exit) or (_is_zero(exit) and isinstance(error, _ENDS_OF_DATA)):
        return None
    return None if is_exit(error) and _is_plain_zero(error) else error


def describe(failure: Failure, who: str, exit: BaseException) -> Failure:
    """For an exit with nothing behind it."""
    code = _code(exit)
    if complaint := _complaint(exit):
        return replace(failure, summary=f"{who} has bad arguments: {complaint}", remedy=_MEND_ARGUMENTS)
    if _is_zero(exit):
        summary = f"{who} called sys.exit({code!r}) outside the task's function."
        return replace(failure, summary=summary, remedy="put a script's own work under `if __name__ == '__main__':`.")
    if not isinstance(code, int):
        remedy = "see its message. Another try would only repeat it."
        if not isinstance(code, str):
            remedy = "Python takes any value but 0 and None for an error: look for `sys.exit(main())`."
        return replace(failure, summary=f"{who} exited with the message: {read(exit).as_one_line}", remedy=remedy)
    if code == _USAGE_STATUS and [frames.ownership(frame.file) for frame in read(exit).stack[:1]] == [1]:
        summary = f"{who} was ended by {package_of(frames_of(exit)[0][0])} with status 2, which means bad arguments."
        return replace(failure, summary=summary, remedy=f"see the rank's log, and {_MEND_ARGUMENTS}")
    return replace(
        failure,
        code="RankCrashed",
        summary=f"{who} called sys.exit({code!r}) before the task returned.",
        remedy="see its last output. To end the job without a restart, raise an exception or exit with a message.",
        recoverable=True,
        restartable=True,
    )


def describe_complaint(failure: Failure, who: str, error: BaseException) -> Failure | None:
    """For the parsers that complain through an exception."""
    if class_names(error).isdisjoint(_COMPLAINTS):
        return None
    raised = read(error)
    return replace(failure, summary=f"{who} raised {raised.name}: {raised.as_one_line}", remedy=_MEND_ARGUMENTS)


def mention(failure: Failure, exit: BaseException) -> Failure:
    """Adds what an exit said to the failure of the exception behind it."""
    if isinstance(_code(exit), str):
        return replace(failure, summary=f"{failure.summary} (and exited with the message: {read(exit).as_one_line})")
    if _is_zero(exit):
        return failure.noting("It exited with 0 while handling this. If that is a normal end, exit after the block.")
    return failure


def _code(exit: Any) -> object:
    return exit.code if isinstance(exit, SystemExit) else exit.exit_code


def _is_zero(exit: BaseException) -> bool:
    """Not for 256, which only the shell's eight bits make 0: it is what `os.system` gives for a status of 1."""
    code = _code(exit)
    return code is None or (isinstance(code, int) and code == 0)


def _is_plain_zero(exit: BaseException) -> bool:
    return _is_zero(exit) and not _complaint(exit) and behind(exit) is None


def _complaint(exit: BaseException) -> str:
    """A parser's own words, which it printed and left out of the exit."""
    if "FireExit" in class_names(exit) and (trace := vars(exit)["trace"]).HasError():
        return str(trace.elements[-1].ErrorAsStr())
    for frame, _ in reversed(frames_of(exit)):
        code = frame.f_code
        if code.co_name in ("error", "exit") and code.co_argcount > 1:
            parser, *arguments = (frame.f_locals.get(name) for name in code.co_varnames[: code.co_argcount])
            is_error = code.co_name == "error" or not _is_zero(exit)
            if is_error and isinstance(parser, argparse.ArgumentParser | optparse.OptionParser):
                return " ".join(next((each for each in arguments if isinstance(each, str)), "").split())
    return ""

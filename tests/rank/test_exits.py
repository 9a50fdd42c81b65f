"""What an exit means, on real parsers."""

import argparse
import optparse
import signal
import subprocess
import sys
from dataclasses import dataclass
from types import SimpleNamespace

import click
import pytest
import typer

from flytekitplugins.multigpu.rank import errors, exits

RANK = SimpleNamespace(rank=1, pod="pod")


def exit_of(program, *arguments):
    with pytest.raises(SystemExit) as caught:
        program(*arguments)
    return caught.value


def while_handling(error, program, *arguments):
    try:
        raise error
    except BaseException:
        program(*arguments)


def with_argparse(*arguments):
    parser = argparse.ArgumentParser(prog="train.py")
    parser.add_argument("--lr", type=float)
    parser.parse_args(arguments)


def with_optparse(*arguments):
    optparse.OptionParser().parse_args(list(arguments))


def with_click(*arguments):
    @click.command()
    @click.option("--lr", type=float)
    def main(lr):
        if lr == 0:
            raise click.ClickException("nothing to learn")

    main(arguments)


def with_typer(*arguments):
    (app := typer.Typer()).command()(typed)
    app(arguments)


def typed(lr: float = 1.0):
    if lr == 0:
        while_handling(KeyError("rate"), throw, typer.Exit(0))


def throw(error):
    raise error


def with_transformers(*arguments):
    from transformers import HfArgumentParser

    HfArgumentParser(dataclass(type("Arguments", (), {"__annotations__": {"lr": float}}))).parse_args_into_dataclasses(
        list(arguments)
    )


def with_jsonargparse(*arguments):
    import jsonargparse

    parser = jsonargparse.ArgumentParser()
    parser.add_argument("--lr", type=float)
    parser.parse_args(list(arguments))


@pytest.mark.parametrize(
    "program",
    [
        (sys.exit,),
        (sys.exit, 0),
        (sys.exit, False),
        (with_click,),
        (with_typer,),
        (with_argparse, "--help"),
        (with_click, "--help"),
        (with_typer, "--help"),
        (while_handling, StopIteration(), sys.exit, 0),
        (while_handling, SystemExit(0), sys.exit, 0),
        (while_handling, ImportError("an optional library"), with_click),
        (while_handling, ImportError("an optional library"), with_typer),
    ],
)
def test_exits_that_are_a_success(program):
    assert exits.is_success(exit_of(*program))


@pytest.mark.parametrize(
    ("program", "words", "is_restarted"),
    [
        ((sys.exit, 1), "called sys.exit(1)", True),
        ((sys.exit, 2), "called sys.exit(2)", True),
        ((sys.exit, True), "called sys.exit(True)", True),
        ((sys.exit, 256), "called sys.exit(256)", True),
        ((sys.exit, 0.0), "exited with the message: 0.0", False),
        ((sys.exit, ""), "exited with the message", False),
        ((sys.exit, "no data in /data"), "exited with the message: no data in /data", False),
        ((sys.exit, OSError("no data")), "raised OSError: no data", False),
        ((while_handling, KeyError("lr"), sys.exit, 0), "raised KeyError: 'lr'", False),
        ((while_handling, KeyError("lr"), sys.exit, 1), "raised KeyError: 'lr'", False),
        (
            (while_handling, KeyError("lr"), sys.exit, "bad config"),
            "'lr' (and exited with the message: bad config)",
            False,
        ),
        ((while_handling, KeyboardInterrupt(), sys.exit, 0), "raised KeyboardInterrupt", False),
        ((while_handling, SystemExit("no data"), sys.exit, 0), "exited with the message: no data", False),
        ((while_handling, RuntimeError("CUDA error: unknown error"), sys.exit, 1), "CUDA error: unknown", True),
        ((with_argparse, "--lr", "fast"), "argument --lr: invalid float value: 'fast'", False),
        ((with_argparse, "--epochs"), "unrecognized arguments: --epochs", False),
        ((with_optparse, "--epochs"), "no such option: --epochs", False),
        ((with_click, "--lr", "fast"), "Invalid value for '--lr': 'fast' is not a valid float", False),
        ((with_click, "--lr", "0"), "nothing to learn", False),
        ((with_typer, "--lr", "fast"), "Invalid value for '--lr'", False),
        ((with_typer, "--lr", "0"), "raised KeyError: 'rate'", False),
        ((with_transformers,), "the following arguments are required: --lr", False),
        ((with_jsonargparse, "--lr", "fast"), "Got value: fast", False),
    ],
)
def test_exits_that_are_not(program, words, is_restarted):
    exit = exit_of(*program)
    failure = errors.describe(RANK, exit, None)
    assert not exits.is_success(exit)
    assert words in failure.summary and failure.summary.startswith("rank 1 on pod pod")
    assert (failure.restartable, failure.recoverable, failure.role) == (is_restarted, is_restarted, "cause")
    assert failure.location.startswith(__file__)


def test_a_lost_peer_behind_an_exit_is_a_bystanders():
    lost = RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer")
    assert errors.describe(RANK, exit_of(while_handling, lost, sys.exit, 0), None).role == "bystander"


def describe_script(tmp_path, source, *arguments):
    """In an interpreter of its own."""
    (tmp_path / "script.py").write_text(source)
    code = """if True:
        import runpy, types
        from flytekitplugins.multigpu.rank import errors, exits, sigterm
        sigterm.install()
        try:
            runpy.run_path("script.py", run_name="__main__")
        except SystemExit as exit:
            failure = errors.describe(types.SimpleNamespace(rank=1, pod="pod"), exit, None)
            print(exits.is_success(exit), failure.restartable, failure.headline())
    """
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_an_exit_with_0_in_a_signals_handler_is_a_crash(tmp_path, number):
    source = f"import signal, sys; signal.signal({+number}, lambda *_: sys.exit(0)); signal.raise_signal({+number})"
    said = describe_script(tmp_path, source)
    assert said.startswith(f"False True rank 1 on pod pod was sent {number.name} and then called sys.exit(0)")


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        ("+lr=0", ["ZeroDivisionError", "in main: 1 / config.lr"]),
        ("lr=1", ["Could not override 'lr'", "+lr=1", "script.py:5"]),
    ],
)
def test_hydra_hides_neither_a_bug_nor_its_own_complaint(tmp_path, argument, words):
    source = "import hydra\n@hydra.main(version_base=None)\ndef main(config):\n    1 / config.lr\nmain()"
    said = describe_script(tmp_path, source, argument)
    assert said.startswith("False False") and all(each in said for each in words), said

"""A task's function for either version of Flyte. The tests' harness copies it, with this file's imports."""

from flytekitplugins.multigpu import run_script


def train() -> int:
    run_script("ddp.py")
    return 1

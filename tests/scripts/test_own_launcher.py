"""Telling a command that starts a launcher from one that only names it."""

import shlex

import pytest

from flytekitplugins.multigpu.scripts.own_launcher import launcher_in


@pytest.mark.parametrize(
    ("command", "launcher"),
    [
        ("/opt/bin/torchrun --nproc-per-node 8 train.py --help", "torchrun"),
        ("python3 -u -m torch.distributed.run train.py", "python -m torch.distributed.run"),
        ("env A=1 timeout 60 uv run accelerate launch train.py", "accelerate launch"),
        ("bash -lc 'cd src && A=1 deepspeed --num_gpus 8 train.py | tee log'", "deepspeed"),
        ("bash -e train.sh", "torchrun"),
        ("./train.sh", "torchrun"),
        ("pip install deepspeed", None),
        ("python train.py --deepspeed config.json -m torchrun", None),
        ("accelerate env", None),
        ("torchrun --help", None),
        ("sh -c 'echo torchrun; echo \"'", None),
        ("bash loop.sh", None),
        ("bash absent.sh", None),
    ],
)
def test_commands(tmp_path, command, launcher):
    (tmp_path / "train.sh").write_text("# deepspeed x\nif true; then\n  N=1 \\\n  torchrun \\\n  train.py\nfi\n")
    (tmp_path / "loop.sh").write_text("bash loop.sh")
    assert launcher_in(shlex.split(command), str(tmp_path)) == launcher

"""Every drill on the examples that resume: python benchmarks/drills.py [EXAMPLE:FAULT ...]"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import kit  # noqa: F401
import torch

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
FAULTS = ("crash", "hang", "node-loss", "lead-loss", "preempt", "suspend", "bad-node")


def main() -> int:
    from spirals import make_points

    failures = 0
    with tempfile.NamedTemporaryFile(suffix=".pt") as points:
        torch.save(make_points(4096, seed=0).tensors, points.name)
        inputs = {"ddp": [], "horovod_workflow": ["--input", f"points={points.name}"]}
        for case in sys.argv[1:] or [f"{example}:{fault}" for example in inputs for fault in FAULTS]:
            example, fault = case.split(":")
            command = [Path(sys.executable).with_name("flyte-multigpu"), "drill", EXAMPLES / f"{example}.py", "train"]
            options = ["--fault", fault, "--limit", "5s", "--input", "epochs=1000", *inputs[example]]
            done = subprocess.run([*command, *options], capture_output=True, text=True)
            failures += done.returncode != 0
            summary = "\n".join(re.findall(r"^  [A-Z].*", done.stdout, re.MULTILINE))
            print(f"{case}\n{done.stdout + done.stderr if done.returncode else summary}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())

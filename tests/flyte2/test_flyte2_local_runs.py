"""`flyte run --local` and `flyte.run`, as a user starts them."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
import json, os, flyte, flyte.errors
from pathlib import Path
from flytekitplugins.multigpu import ElasticTorch, Guarded, checkpoints
from flyte.io import Dir, File

if __name__ == "__main__":
    flyte.init(domain="staging")
DOMAIN = flyte.current_domain()

ranks = flyte.TaskEnvironment("ranks", plugin_config=ElasticTorch(nproc_per_node=2), env_vars={"GIVEN": "yes"})
guarded = flyte.TaskEnvironment("guarded", plugin_config=Guarded())
plain = flyte.TaskEnvironment("plain")

@plain.task
def double(n: int) -> int:
    return 2 * n

@ranks.task(retries=1)
def resumes(task: str) -> tuple[File, Dir, Dir, str]:
    if (found := flyte.ctx().checkpoint.load_sync()) is None:
        flyte.ctx().checkpoint.save_sync(b"saved")
        next(iter([]))
    os.mkdir(kept := f"model[{os.environ['RANK']}]")
    Path(kept, "weights").write_text("best")
    best = Dir.from_local_sync(kept)
    Path(kept, "weights").write_text("last")
    (checkpoints.scratch_dir() / os.environ["RANK"]).touch()
    folder = Dir.from_local_sync(checkpoints.scratch_dir())
    seen = " ".join([os.environ["WORLD_SIZE"], os.environ["GIVEN"], flyte.ctx().mode, flyte.current_domain(), task])
    return File.from_local_sync(found), folder, best, seen

@ranks.task(retries=3)
def calls_a_task() -> int:
    return double.forward(1) + double(1)

@guarded.task
def parent(n: int) -> int:
    return double(n)

@plain.task
async def main() -> str:
    try:
        await calls_a_task.aio()
    except flyte.errors.RuntimeUserError as error:
        refusal = str(error)
    file, folder, best, seen = await resumes.aio(task="mnli")
    resumed = open(file.path).read(), sorted(os.listdir(folder.path)), Path(best.path, "weights").read_text(), seen
    return json.dumps([resumed, await parent.aio(n=4), refusal])

if __name__ == "__main__":
    print("RESULT", flyte.run(main).outputs()[0])
"""


def run(command, folder, tmp_path):
    variables = {**os.environ, "HOME": str(tmp_path), "COLUMNS": "200", "NO_COLOR": "1"}
    done = subprocess.run(command, cwd=folder, env=variables, text=True, capture_output=True, timeout=280)
    print(done.stdout, done.stderr)
    assert done.returncode == 0
    return done.stdout + done.stderr


@pytest.mark.slow
def test_a_script_with_retries_and_child_tasks(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    output = run([sys.executable, "program.py"], tmp_path, tmp_path)
    resumed, doubled, refusal = json.loads(re.search("RESULT (.*)", output)[1])
    assert (resumed, doubled) == (["saved", ["0", "1"], "best", "2 yes local staging mnli"], 8)
    assert re.search(r"raised StopIteration\n.*program.py:\d+, in resumes", output)
    assert re.search(r"rank \d on pod .*A rank cannot call a task.*\n  at .*program.py:\d+, in calls_a_task", refusal)
    assert output.count("The report of ranks.calls_a_task") == 1


@pytest.mark.slow
def test_the_example(tmp_path):
    command = [Path(sys.executable).with_name("flyte"), "run", "--local", "flyte2_ddp.py", "main"]
    output = run(command, Path(__file__).parents[2] / "examples", tmp_path)
    assert "a world of 4" in output
    assert float(re.search(r"o0=([\d.]+)", output)[1]) > 0.9

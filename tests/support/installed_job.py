"""Runs the main job on the dev-cluster with this interpreter's copy of the plugin, and prints what the ranks saw."""

import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "dev-cluster"))

import textwrap

from devcluster import Cluster
from registration import import_task, pack, serialize

SOURCE = """
    from flytekit import task
    import flytekitplugins.multigpu as plugin

    @task(task_config=plugin.SafeHorovod(nnodes={pods}, nproc_per_node=2))
    def train() -> str:
        import horovod.torch as hvd
        import torch

        hvd.init()
        return f"{{int(hvd.allreduce(torch.ones(1), op=hvd.Sum))}} ranks with {{plugin.__file__}}"
"""


def main(directory, pods):
    (code := directory / "code").mkdir()
    train = import_task(code, textwrap.dedent(SOURCE).format(pods=pods), "train")
    with Cluster(directory / "cluster", system_retries=0) as cluster:
        run = cluster.start(serialize(train, cluster.upload(pack(code))))
        outcome = run.wait(240)
        if not outcome.succeeded:
            sys.exit(f"{outcome.error.message}\n{run.logs()}")
        print(outcome.outputs.literals["o0"].scalar.primitive.string_value)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name), int(sys.argv[1]))

"""Runs the main job on the dev-cluster with this interpreter's copy of the plugin, and prints what the ranks saw."""

import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "dev-cluster"))

import tarfile
import textwrap
from collections import OrderedDict

from flytekit.configuration import FastSerializationSettings, ImageConfig, SerializationSettings
from flytekit.tools.translator import get_serializable

from devcluster import Cluster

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
    (directory / "main_job.py").write_text(textwrap.dedent(SOURCE).format(pods=pods))
    with tarfile.open(directory / "fast1.tar.gz", "w:gz") as bundle:
        bundle.add(directory / "main_job.py", "main_job.py")
    sys.path.insert(0, str(directory))
    from main_job import train

    with Cluster(directory / "cluster", system_retries=0) as cluster:
        fast = FastSerializationSettings(True, ".", cluster.upload(directory / "fast1.tar.gz"))
        settings = SerializationSettings(ImageConfig.auto(img_name="image:1"), fast_serialization_settings=fast)
        run = cluster.start(get_serializable(OrderedDict(), settings, train).template.to_flyte_idl())
        outcome = run.wait(240)
        if not outcome.succeeded:
            sys.exit(f"{outcome.error.message}\n{run.logs()}")
        print(outcome.outputs.literals["o0"].scalar.primitive.string_value)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name), int(sys.argv[1]))

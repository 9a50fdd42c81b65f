"""Batch inference: each rank scores its share of a table, and the task returns one dataset.

pyflyte run examples/batch_inference.py flow
"""

import os
import tempfile

import pandas as pd
import torch
from flytekit import StructuredDataset, task, workflow
from spirals import gpu_for_each_rank, make_network, make_points

from flytekitplugins.multigpu import ElasticTorch

BATCH = 256


@task
def make_table(rows: int) -> pd.DataFrame:
    points = make_points(rows, seed=0).tensors[0].numpy()
    return pd.DataFrame({"id": range(len(points)), "x": points[:, 0], "y": points[:, 1]})


@task(task_config=ElasticTorch(nnodes=2, nproc_per_node=2))
def predict(table: pd.DataFrame) -> StructuredDataset:
    rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if gpu_for_each_rank() else torch.device("cpu")
    torch.manual_seed(0)
    network = make_network().to(device).eval()  # Load your trained weights here.

    # Not DistributedSampler, which repeats rows to make the shares equal.
    share = table.iloc[rank * len(table) // world : (rank + 1) * len(table) // world]
    with torch.inference_mode():
        batches = torch.tensor(share[["x", "y"]].to_numpy()).split(BATCH)
        arms = torch.cat([network(batch.to(device)).argmax(dim=1).cpu() for batch in batches])

    # Every rank's directory goes into the output. A new one holds nothing from before a restart.
    parts = tempfile.mkdtemp()
    share.assign(arm=arms.numpy()).to_parquet(f"{parts}/part-{rank:05}.parquet", index=False)
    return StructuredDataset(uri=parts, file_format="parquet")


@task
def count(predictions: pd.DataFrame) -> int:
    print(predictions["arm"].value_counts())
    return len(predictions)


@workflow
def flow(rows: int = 10_001) -> int:
    return count(predictions=predict(table=make_table(rows=rows)))

"""Datasets that several ranks return."""

import importlib
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from flytekit import StructuredDataset
from flytekit.core.type_engine import TypeEngine

from flytekitplugins.multigpu import ElasticTorch
from flytekitplugins.multigpu.adapters.flyte1.file_types import FlyteFileTypes
from flytekitplugins.multigpu.outputs.core.datasets import DatasetsReturned, warnings
from flytekitplugins.multigpu.outputs.rank.digests import digest_of

EXAMPLES = Path(__file__).parents[2] / "examples"


def frame(middle=0.0):
    """Too large to print whole, or for pickle to copy."""
    numbers = np.zeros((50_000, 2))
    numbers[25_000, 1] = middle
    return pd.DataFrame(numbers, columns=["a", "b"]).assign(tokens=[[1, 2]] * 50_000, text="same")


@pytest.mark.parametrize("wrap", [pd.DataFrame, pa.Table.from_pandas, StructuredDataset])
def test_one_changed_cell_shows_and_equal_data_does_not(wrap):
    TypeEngine.lazy_import_transformers()  # As declaring a task does.
    first, same, other = (digest_of(FlyteFileTypes().dataset_in(wrap(frame(n)))) for n in (0, 0, 1))
    assert first == same and other not in (first, None)


def test_files_count_by_content_and_directories_are_merged_anyway(tmp_path):
    for name, text in {"a": "same", "b": "same", "c": "other"}.items():
        (tmp_path / name).write_text(text)
    a, b, c, folder = (
        digest_of(FlyteFileTypes().dataset_in(StructuredDataset(uri=str(tmp_path / name))))
        for name in ("a", "b", "c", "")
    )
    assert (a == b != c, folder, digest_of(pd.DataFrame())) == (True, None, None)


def test_only_ranks_that_differ_are_named():
    returned = [DatasetsReturned(rank, {"o0": "same", "o1": "same" if rank < 2 else str(rank)}) for rank in range(4)]
    (warning,) = warnings(returned)
    assert warning.startswith("Output o1 holds only rank 0's data. That of ranks 2-3 is different")


@pytest.mark.slow
def test_the_log_names_rows_that_another_pod_loses(jobs):
    def predict() -> tuple[pd.DataFrame, pd.DataFrame]:
        return pd.DataFrame({"classes": [1, 2]}), pd.DataFrame({"rank": [int(os.environ["RANK"])]})

    job = jobs.start(predict, ElasticTorch(nnodes=2))
    assert job.result()["o1"]["rank"].tolist() == [0]
    assert job.logs().count("holds only rank 0's data") == 1
    assert "Output o1 holds only rank 0's data. That of rank 1 is different" in job.logs()


@pytest.mark.slow
def test_the_batch_inference_example_returns_every_row_once(jobs, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    example = importlib.import_module("batch_inference")
    table = example.make_table.task_function(rows=1003)
    code = shutil.copytree(EXAMPLES, jobs.shared / "code")
    job = jobs.launch(example.predict, jobs.upload(code), {"table": table})
    predictions = job.result().open(pd.DataFrame).all()

    example.torch.manual_seed(0)
    expected = example.make_network()(example.torch.tensor(table[["x", "y"]].to_numpy())).argmax(dim=1)
    pd.testing.assert_frame_equal(predictions, table.assign(arm=expected.numpy()))
    assert "holds only rank 0's data" not in job.logs()

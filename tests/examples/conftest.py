import shutil
from pathlib import Path

import pytest

MODEL = "distilbert/distilgpt2"


@pytest.fixture(scope="session")
def offline_hub(tmp_path_factory):
    """The variables with which a pod, which cannot reach the hub, loads the model by its name."""
    from huggingface_hub import try_to_load_from_cache

    weights = try_to_load_from_cache(MODEL, "model.safetensors")
    assert isinstance(weights, str), f"{MODEL} has not been downloaded. Run `make model`."
    repository, cache = Path(weights).parents[2], tmp_path_factory.mktemp("hub")
    shutil.copytree(repository, cache / repository.name, ignore=shutil.ignore_patterns("blobs"))
    yield {"HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "1"}
    shutil.rmtree(cache)

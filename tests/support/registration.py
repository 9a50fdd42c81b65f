"""Builds a task and its bundle as fast registration does, for tests and benchmarks. It needs only flytekit."""

import importlib
import sys
import tarfile
import uuid
from collections import OrderedDict

from flytekit.configuration import FastSerializationSettings, Image, ImageConfig, SerializationSettings
from flytekit.tools.translator import get_serializable


def settings(bundle_uri=None, destination="."):
    image = Image(name="default", fqn="example/image", tag="1")
    return SerializationSettings(
        image_config=ImageConfig(default_image=image, images=[image]),
        project="flytesnacks",
        domain="development",
        version="1",
        fast_serialization_settings=bundle_uri and FastSerializationSettings(True, destination, bundle_uri),
    )


def serialize(entity, bundle_uri=None, destination="."):
    return get_serializable(OrderedDict(), settings(bundle_uri, destination), entity).template.to_flyte_idl()


def import_task(code, source, name):
    """Writes `source` as a module in the folder `code`, and returns what that module calls `name`."""
    module = code.name if code.name.startswith("job_") else f"job_{uuid.uuid4().hex[:8]}"
    (code / f"{module}.py").write_text(source)
    sys.path.insert(0, str(code))
    try:
        return getattr(importlib.import_module(module), name)
    finally:
        sys.path.remove(str(code))


def pack(code):
    """The folder's bundle, beside it."""
    archive = code.with_name(f"fast{uuid.uuid4().hex}.tar.gz")
    with tarfile.open(archive, "w:gz") as tar:
        for path in sorted(code.iterdir()):
            tar.add(path, path.name)
    return archive


def variables_for_plugin(plugins, scratch):
    """Make every Python process load the plugin from the folder `plugins`, whichever one is installed.

    PYTHONPATH alone would not: other plugins fix the namespace's path while Python starts.
    """
    place = str(plugins / "flytekitplugins")
    source = f"import flytekitplugins as namespace\nnamespace.__path__ = [{place!r}, *namespace.__path__]\n"
    (scratch / "sitecustomize.py").write_text(source)
    return {"PYTHONPATH": str(scratch)}

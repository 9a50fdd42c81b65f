"""Serializes a task with Flyte 2's SDK. Usage: flyte2_registration.py MODULE_FILE TASK BUNDLE_URI DESTINATION FOLDER

It takes pickled inputs on stdin, and writes `template.pb` and `inputs.pb` in FOLDER. It is a program of its own
because importing `flyte` starts a thread and takes over fsspec's `s3`, which the tests of Flyte 1 must not meet.
"""

import asyncio
import importlib
import pickle
import sys
from pathlib import Path

import flyte.extras
from flyte._internal.runtime.convert import convert_from_native_to_inputs
from flyte.models import CodeBundle, SerializationContext


def main(file, name, bundle_uri, destination, folder):
    sys.path.insert(0, str(Path(file).parent))
    task = getattr(importlib.import_module(Path(file).stem), name)
    bundle = CodeBundle(computed_version="1", tgz=bundle_uri, destination=destination) if bundle_uri else None
    context = SerializationContext(
        version="1", project="flytesnacks", domain="development", root_dir=Path(file).parent, code_bundle=bundle
    )
    inputs = asyncio.run(convert_from_native_to_inputs(task.native_interface, **pickle.load(sys.stdin.buffer)))
    Path(folder, "template.pb").write_bytes(flyte.extras.serialize(task, context).task_template.SerializeToString())
    Path(folder, "inputs.pb").write_bytes(inputs.proto_inputs.SerializeToString())


if __name__ == "__main__":
    main(*sys.argv[1:])

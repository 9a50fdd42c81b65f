"""Stock flytekit code for the client tests."""

import functools
import os
import time
import uuid

from flytekit import PodTemplate, current_context, dynamic, map_task, task, workflow
from flytekit.exceptions.user import FlyteRecoverableException
from flytekit.types.file import FlyteFile
from kubernetes.client import V1Container, V1EnvVar, V1PodSpec


@task
def shout(text: FlyteFile) -> FlyteFile:
    with open(text) as source, open("loud.txt", "w") as loud:
        loud.write(source.read().upper())
    print("shouted")
    return FlyteFile("loud.txt")


@task(retries=1)
def resume() -> dict[str, int]:
    checkpoint = current_context().checkpoint
    if saved := checkpoint.read():
        return {"saved": int(saved)}
    checkpoint.write(b"5")
    raise FlyteRecoverableException("again")


@task
def scale(value: int, factor: int) -> int:
    return value * factor


@dynamic
def spread(factor: int) -> list[int]:
    return map_task(functools.partial(scale, factor=factor))(value=[1, 2])


@task
def large() -> str:
    return "x" * (3 << 20)


@task
def describe(values: list[int], text: str, label: str) -> str:
    return f"{label} {values} {len(text)} {os.environ['FLAVOUR']}"


@workflow
def inner() -> int:
    return resume()["saved"]


@workflow
def everything(label: str = "got") -> str:
    container = V1Container(name="primary", env=[V1EnvVar(name="FLAVOUR", value="mint")])
    template = PodTemplate(pod_spec=V1PodSpec(containers=[container]))
    return describe(values=spread(factor=inner()), text=large(), label=label).with_overrides(pod_template=template)


@task(cache=True, cache_version="1")
def draw(seed: int) -> str:
    return uuid.uuid4().hex


@task
def nap() -> None:
    time.sleep(600)


@task
def crash() -> None:
    raise ValueError("no good")

"""The only module that touches private names of Flyte 2's SDK. `tests/flyte2/test_internals.py` checks each use."""

from __future__ import annotations

import atexit
import functools
import importlib
import inspect
import logging
import os
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable, Sequence
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import flyte
from flyte import _initialize
from flyte._bin import runtime
from flyte._checkpoint import CHECKPOINT_CACHE_KEY
from flyte._context import contextual_run, internal_ctx
from flyte._internal import controllers
from flyte._internal.runtime import convert, entrypoints, io, taskrunner
from flyte._utils import adjust_sys_path
from flyte._utils.entry_points import _installed_entry_points
from flyte.models import CodeBundle
from flyte.syncify import syncify
from flyteidl2.core.execution_pb2 import ExecutionError
from flyteidl2.task import common_pb2

from ...bundle.address import PICKLE_NAME
from ...protocol.failure import Failure
from . import filesystems

# It would start every rank again under a profiler, with no agent above it.
WRAPPER_VARIABLE = "_F_EXEC_WRAPPER"
# `a0` imports these only as it runs, which would cost each rank of each round a fifth of a second.
_LATE_IMPORTS = (
    "flyte._internal.resolvers.default",
    "flyte.git",
    "flyte.remote._client.auth._interceptors.default_metadata",
    "flyte.remote._client.auth._interceptors.retry",
    "flyte.remote._client.controlplane",
    "httpcore",
)
_ANNOUNCEMENTS = ("Flyte runtime started", "Flyte runtime completed")

Step = Callable[[], Awaitable[Any]]


@functools.cache
def make_forks_safe() -> None:
    """`import flyte` starts a thread with an event loop, for which a fork would wait for ever.

    From now on that loop starts when it is first needed, in each process.
    """
    background: Any = syncify._bg_loop
    name, starting = background.thread.name, threading.Lock()

    def start_when_needed(self: Any, attribute: str) -> Any:
        if attribute in ("loop", "thread"):
            with starting:
                if "thread" not in vars(self):
                    self.__init__(name)
        return object.__getattribute__(self, attribute)

    def forget() -> None:
        nonlocal starting
        starting = threading.Lock()
        atexit.unregister(background.stop)
        vars(background).clear()

    type(background).__getattr__ = start_when_needed
    os.register_at_fork(after_in_child=forget)


def prepare_to_fork() -> None:
    """Imports what each fork would, and leaves the process with one thread."""
    for name in _LATE_IMPORTS:
        importlib.import_module(name)
    # `flyte.init` reads every distribution's entry points, and compiles the patterns that parse a native signature.
    _installed_entry_points()
    inspect.signature(sorted)
    make_forks_safe()
    background: Any = syncify._bg_loop
    if "thread" in vars(background):
        atexit.unregister(background.stop)
        background.loop.call_soon_threadsafe(background.loop.stop)
        background.thread.join()
        background.loop.close()
        vars(background).clear()


def notice_bundled_plugins() -> None:
    """The bundle may have arrived after `prepare_to_fork`, and bring a distribution with entry points."""
    folders = [entry for entry in (".", *sys.path) if not entry.endswith("-packages")]
    if list(metadata.distributions(path=folders)):
        _installed_entry_points.cache_clear()


def init_offline(**options: Any) -> None:
    """Without a control plane. A task's module may ask for the project and the domain as it is imported."""
    names = {"org": runtime.ORG_NAME, "project": runtime.PROJECT_NAME, "domain": runtime.DOMAIN_NAME}
    notice_bundled_plugins()
    flyte.init(**{name: os.environ.get(variable) for name, variable in names.items()} | options)


def variables_of_init() -> dict[str, str]:
    """What this process gave to `flyte.init`, as a pod would be told it."""
    config = _initialize._get_init_config()
    found = {
        runtime.PROJECT_NAME: getattr(config, "project", None),
        runtime.DOMAIN_NAME: getattr(config, "domain", None),
    }
    for name, variable in (filesystems.S3_VARIABLES | filesystems.AZURE_VARIABLES).items():
        found[variable] = getattr(getattr(config, "storage", None), name, None)
    return {variable: value for variable, value in found.items() if value}


def load_task(command: Sequence[str]) -> Any:
    """As `a0` does, from the code that the agent has installed."""
    options = _parsed(command).params
    adjust_sys_path([os.path.abspath(options["dest"])] if options["dest"] else [])
    if options["pkl"]:
        bundle = CodeBundle(computed_version=options["version"], pkl=options["pkl"])
        return entrypoints.load_pkl_task(bundle.with_downloaded_path(Path(options["dest"] or ".", PICKLE_NAME)))
    return entrypoints.load_task(options["resolver"], *options["resolver_args"])


def extend_import_path() -> None:
    adjust_sys_path()


def wants_debugger(command: Sequence[str]) -> bool:
    options = _parsed(command).params
    asks_for_ssh = os.environ.get(runtime.FLYTE_ENABLE_SSH_KEY, "").lower() in ("1", "true", "yes")
    return bool(options["debug"] or asks_for_ssh) and os.environ.get(runtime.ACTION_NAME) == "a0"


def run_action(
    command: Sequence[str],
    load: Callable[[], Any],
    *,
    is_local: bool,
    stand_in: object | None,
    on_controller: Callable[[Any], None],
    around_inputs: Callable[[Step], Awaitable[Any]],
    around_outputs: Callable[[Step], Awaitable[Any]],
) -> bytes | Failure:
    """Runs a task through `a0`, which stores nothing for the backend. Returns `outputs.pb`, or the error.

    Args:
        load: Returns the task. It is called once the SDK is initialised, and outside its event loop.
        is_local: No control plane is asked, and child tasks run in this process.
        stand_in: Takes the calls of child tasks, in place of a controller.
        on_controller: Sees the controller, if there is one.
        around_inputs: Awaits the reading of the inputs.
        around_outputs: Awaits the conversion of the return value, or returns None to drop it.
    """
    results: list[bytes | Failure] = []
    load_inputs, to_outputs = io.load_inputs, convert.convert_from_native_to_outputs
    create_controller, init_in_cluster = controllers.create_controller, _initialize.init_in_cluster
    task: Any = None

    # A local child task passes through these too, while this task's function is running.
    async def load_own_inputs(*args: Any, **kwargs: Any) -> Any:
        _replace(taskrunner, load_inputs=load_inputs)
        return await around_inputs(lambda: load_inputs(*args, **kwargs))

    async def to_own_outputs(value: Any, interface: Any, *args: Any, **kwargs: Any) -> Any:
        step = functools.partial(to_outputs, value, interface, *args, **kwargs)
        return await (around_outputs(step) if interface is task.native_interface and not running else step())

    async def execute_and_note(*args: Any, **kwargs: Any) -> Any:
        running.append(True)
        try:
            return await run_task(*args, **kwargs)
        finally:
            running.pop()

    async def run_loaded_task(*, resolver: str, resolver_args: Sequence[str], **options: Any) -> None:
        if options["controller"] is not None:
            on_controller(options["controller"])
        outputs, error = await contextual_run(taskrunner.convert_and_run, task=task, **options)
        if error is not None:
            results.append(_as_failure(error.err, error.recoverable))
        else:
            results.append(outputs.proto_outputs.SerializeToString() if outputs else b"")

    async def keep_error(error: Any, output_prefix: str, recoverable: bool = True) -> str:
        results.append(_as_failure(error, recoverable))
        return "the agent"

    def init_and_load(**identity: Any) -> dict[str, Any]:
        nonlocal task
        _replace(_initialize, init_in_cluster=init_in_cluster)  # The task's code may call it too.
        for_controller: dict[str, Any] = {}
        if is_local:
            init_offline()
        else:
            notice_bundled_plugins()
            for_controller = init_in_cluster(**identity)
        task = load()
        return for_controller

    running: list[bool] = []
    run_task = taskrunner.run_task
    _replace(
        taskrunner,
        load_inputs=load_own_inputs,
        convert_from_native_to_outputs=to_own_outputs,
        run_task=execute_and_note,
    )
    _replace(entrypoints, load_and_run_task=run_loaded_task)
    _replace(io, upload_error=keep_error)
    _replace(_initialize, init_in_cluster=init_and_load)
    if is_local:
        _replace(controllers, create_controller=lambda **_: create_controller("local"))
    if stand_in is not None:
        _replace(controllers._ControllerState, controller=stand_in)
    context = _parsed(command)
    runtime._run_action(context, controller_enabled=stand_in is None, **context.params)
    return results[-1]


def can_be_watched_twice(controller: object) -> bool:
    """Whether `watch_for_errors` takes further callers. That is not known of the optional controller in Rust."""
    return any(kind.__module__ == "flyte._internal.controllers.remote._core" for kind in type(controller).__mro__)


def logs_start_or_end(record: logging.LogRecord) -> bool:
    return record.funcName == "_run_action" and str(record.msg).startswith(_ANNOUNCEMENTS)


def logs_the_tasks_error(record: logging.LogRecord) -> bool:
    return record.funcName == "run_task"


def failure_of(error: BaseException) -> Failure:
    """The code, kind and origin that the SDK gives an exception."""
    converted = convert.convert_from_native_to_error(error)
    return _as_failure(converted.err, converted.recoverable)


def rank_context(checkpoint: flyte.Checkpoint | None, *, is_local: bool) -> Any:
    """A context manager, within the running task."""
    context = flyte.ctx()
    data = {**context.data, **({CHECKPOINT_CACHE_KEY: checkpoint} if checkpoint else {})}
    changed = context.replace(data=data, **({"mode": "local"} if is_local else {}))
    return internal_ctx().replace_task_context(changed)


def running_function() -> Callable[..., object] | None:
    """A sync task's is called in a thread of its own, unless it runs in a rank."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        place = frame.f_globals.get("__name__"), frame.f_code.co_name
        if place in (("flyte._task", "execute"), ("flyte._utils.asyncify", "_runner")):
            variables = frame.f_locals
            function: Callable[..., object] = variables.get("func") or variables["self"].func
            return function
    return None


async def serialized_inputs(task: Any, /, *args: Any, **kwargs: Any) -> bytes:
    """The content of `inputs.pb`."""
    inputs = await convert.convert_from_native_to_inputs(task.native_interface, *args, **kwargs)
    return bytes(inputs.proto_inputs.SerializeToString())


def typed_in(kind: type, text: str) -> Any:
    """An input's value, from its text as `flyte run --local` takes it."""
    import click
    from flyte.cli._params import FlyteLiteralConverter
    from flyte.types import TypeEngine

    converter = FlyteLiteralConverter(TypeEngine.to_literal_type(kind), kind)
    context = click.Context(click.Command("run"), obj=SimpleNamespace(run_args=SimpleNamespace(local=True)))
    return converter.convert(context, None, converter.click_type.convert(text, None, context))


async def returned_value(task: Any, outputs: bytes) -> Any:
    """From the content of `outputs.pb`."""
    message = convert.Outputs(proto_outputs=common_pb2.Outputs.FromString(outputs))
    return await convert.convert_outputs_to_native(task.native_interface, message)


def image_variables(image: flyte.Image) -> dict[str, str]:
    return {name: value for layer in image._layers for name, value in getattr(layer, "env_vars", ())}


def _parsed(command: Sequence[str]) -> Any:
    return runtime.main.make_context(command[0], list(command[1:]))


def _as_failure(error: Any, recoverable: bool) -> Failure:
    is_systems = error.kind == ExecutionError.SYSTEM
    return Failure(
        error.code, "", detail=error.message, recoverable=recoverable, origin="system" if is_systems else "user"
    )


def _replace(owner: object, **values: object) -> None:
    for name, value in values.items():
        getattr(owner, name)  # A name that has moved must not pass unseen.
        setattr(owner, name, value)

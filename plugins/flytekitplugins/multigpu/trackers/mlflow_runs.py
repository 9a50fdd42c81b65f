"""MLflow: hands out the job's run in place of a new one. `start_run` and every `MlflowClient` pass through here."""

from __future__ import annotations

import inspect
import os
from typing import Any

import wrapt

from .record import RunRecord

MODULE = "mlflow.tracking._tracking_service.client"
_PARENT_TAG = "mlflow.parentRunId"
_CHANGED_TAG = "flyte-multigpu.param."


def hook(record: RunRecord, module: Any) -> None:
    client, pid = module.TrackingServiceClient, os.getpid()
    earlier_params: dict[str, dict[str, str]] = {}

    def create_run(original: Any, self: Any, args: Any, kwargs: Any) -> Any:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        if os.getpid() != pid or _PARENT_TAG in (given.get("tags") or {}):
            return original(*args, **kwargs)
        with record.lock:
            run_id = record.run_to_carry_on()
            if run := run_id and _reopen(self, run_id, given["experiment_id"]):
                earlier_params[run.info.run_id] = dict(run.data.params)
            else:
                run = original(*args, **kwargs)
            record.started(run.info.run_id)
        return run

    # MLflow refuses a second value for a parameter, and a restart often has one: a dated folder, or the world's size.
    def is_changed(run_id: str, key: str, value: object) -> bool:
        return earlier_params.get(run_id, {}).get(key, str(value)) != str(value)

    def log_param(original: Any, self: Any, args: Any, kwargs: Any) -> Any:
        call = inspect.signature(original).bind(*args, **kwargs)
        run_id, key, value = (call.arguments[name] for name in ("run_id", "key", "value"))
        if is_changed(run_id, key, value):
            self.set_tag(run_id, _CHANGED_TAG + key, value)
            call.arguments["value"] = earlier_params[run_id][key]
        return original(*call.args, **call.kwargs)

    def log_batch(original: Any, self: Any, args: Any, kwargs: Any) -> Any:
        if not earlier_params:
            return original(*args, **kwargs)
        call = inspect.signature(original).bind(*args, **kwargs)
        run_id, params = call.arguments["run_id"], call.arguments.get("params", ())
        if changed := [param for param in params if is_changed(run_id, param.key, param.value)]:
            tags = [module.RunTag(_CHANGED_TAG + param.key, param.value) for param in changed]
            kept = [param for param in params if not is_changed(run_id, param.key, param.value)]
            call.arguments.update(params=kept, tags=[*call.arguments.get("tags", ()), *tags])
        return original(*call.args, **call.kwargs)

    for wrapper in (create_run, log_param, log_batch):
        wrapt.wrap_function_wrapper(client, wrapper.__name__, wrapper)


def _reopen(client: Any, run_id: str, experiment_id: object) -> Any:
    """None if the run is gone, as when it was on a lost pod's disk, or belongs elsewhere."""
    try:
        info = client.get_run(run_id).info
    except Exception:  # A kill can leave the file store's record empty, and reading that raises an AttributeError.
        return None
    if info.lifecycle_stage != "active" or (experiment_id is not None and info.experiment_id != str(experiment_id)):
        return None
    client.update_run(run_id, status="RUNNING")
    return client.get_run(run_id)

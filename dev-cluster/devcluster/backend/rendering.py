"""What Flyte adds to a pod for one attempt: template values, variables and secrets."""

import dataclasses
import re
from collections.abc import Mapping

from flyteidl.core.literals_pb2 import Literal, LiteralMap
from flyteidl.core.security_pb2 import Secret
from flyteidl.core.tasks_pb2 import TaskTemplate

from devcluster.backend.records import Attempt, Execution
from devcluster.errors import Refused
from devcluster.node.spec import PodSpec, Volume

SECRETS_DIRECTORY = "/etc/flyte/secrets"
SECRET_FILES = "mounted-secrets"  # under the cluster's root


def render(spec: PodSpec, template: TaskTemplate, inputs: LiteralMap, attempt: Attempt, run: Execution) -> PodSpec:
    namespace = f"{run.project}-{run.domain}"
    values = {
        "input": f"{attempt.input_prefix}/inputs.pb",
        "inputprefix": attempt.input_prefix,
        "outputprefix": attempt.output_prefix,
        "rawoutputdataprefix": attempt.raw_output_prefix,
        "checkpointoutputprefix": attempt.checkpoint_prefix,
        "prevcheckpointprefix": attempt.previous_checkpoint_prefix or '""',
        "perretryuniquekey": re.sub(r"\W", "_", attempt.name),
        "tasktemplatepath": f"{attempt.output_prefix}/task.pb",
        "namespace": namespace,
    }

    def value_of(found: re.Match[str]) -> str:
        key = found[1].lower()
        if key == "tasktemplatepath":
            run.platform.store.write(values[key], template.SerializeToString())
        if not key.startswith("inputs."):
            return values.get(key, found[0])
        if (name := found[1].partition(".")[2]) not in inputs.literals:
            raise Refused(f"The command uses {found[0]}, but the task has no input {name!r}.")
        return _as_text(inputs.literals[name])

    def fill(words: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(re.sub(r"{{\s*[.$]([\w.]+)\s*}}", value_of, word) for word in words)

    env = {
        **spec.env,
        "FLYTE_INTERNAL_EXECUTION_ID": run.name,
        "FLYTE_INTERNAL_EXECUTION_PROJECT": run.project,
        "FLYTE_INTERNAL_EXECUTION_DOMAIN": run.domain,
        "FLYTE_INTERNAL_EXECUTION_WORKFLOW": f"{run.project}:{run.domain}:{run.workflow}",
        "FLYTE_ATTEMPT_NUMBER": str(attempt.number),
        **_task_variables(template, run),
        **run.env,
        **run.platform.env,
    }
    spec = dataclasses.replace(spec, command=fill(spec.command), args=fill(spec.args), env=env, namespace=namespace)
    return _with_secrets(spec, template, attempt, run) if template.security_context.secrets else spec


def _task_variables(template: TaskTemplate, run: Execution) -> Mapping[str, str]:
    task = template.id
    parts = {
        "PROJECT": task.project or run.project,
        "DOMAIN": task.domain or run.domain,
        "NAME": task.name,
        "VERSION": task.version,
    }
    prefixes = ("FLYTE_INTERNAL_TASK_", "FLYTE_INTERNAL_")
    return {prefix + part: value for prefix in prefixes for part, value in parts.items()}


def _as_text(literal: Literal) -> str:
    if literal.HasField("collection"):
        return f"[{','.join(map(_as_text, literal.collection.literals))}]"
    if literal.scalar.HasField("blob"):
        return str(literal.scalar.blob.uri)
    kind = literal.scalar.primitive.WhichOneof("value")
    if kind not in ("integer", "float_value", "string_value", "boolean"):
        raise Refused("The dev-cluster puts only numbers, strings, booleans, files and lists of them in a command.")
    text = str(getattr(literal.scalar.primitive, kind))
    return text.lower() if kind == "boolean" else text


def _with_secrets(spec: PodSpec, template: TaskTemplate, attempt: Attempt, run: Execution) -> PodSpec:
    directory = run.platform.root / SECRET_FILES / attempt.name
    directory.mkdir(parents=True, exist_ok=True)
    isolated = run.platform.network is not None
    seen_as = SECRETS_DIRECTORY if isolated else str(directory)
    env = dict(spec.env)
    for secret in template.security_context.secrets:
        value = run.platform.secrets.get((secret.group, secret.key))
        if value is None:
            raise Refused(f"The cluster has no secret {secret.group}/{secret.key}. Give it one at start.")
        if secret.mount_requirement == Secret.ENV_VAR:
            env |= {"FLYTE_SECRETS_ENV_PREFIX": "_FSEC_", f"_FSEC_{secret.group}_{secret.key}".upper(): value}
        else:  # Flyte's webhook takes ANY for a file
            relative = f"{secret.group}/{secret.key}".lower()
            (directory / relative).parent.mkdir(exist_ok=True)
            (directory / relative).write_text(value)
            env |= {"FLYTE_SECRETS_DEFAULT_DIR": seen_as, "FLYTE_SECRETS_FILE_PREFIX": ""}
            value = f"{seen_as}/{relative}"
        if secret.env_var:
            env[secret.env_var] = value
    volume = Volume(SECRETS_DIRECTORY, directory, read_only=True)
    return dataclasses.replace(spec, env=env, volumes=(*spec.volumes, volume) if isolated else spec.volumes)

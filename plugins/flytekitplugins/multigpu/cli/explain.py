"""`flyte-multigpu explain`."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from pathlib import Path
from typing import Any

import click

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command("explain")
@click.argument("file", type=_FILE)
@click.argument("task")
@click.option("--pod-template", type=_FILE, help="The cluster's PodTemplate, as YAML, to lay under the task's pods.")
@click.option("--strict", is_flag=True, help="Exit with 1 if there is a warning.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with whole pod specs.")
def command(file: Path, task: str, pod_template: Path | None, strict: bool, as_json: bool) -> None:
    """Show the pods, settings and deadlines of TASK in FILE.

    Imports FILE. Contacts no cluster and builds no image. FLYTE_MULTIGPU_* variables in this shell stand in for the
    platform's.
    """
    # These load protobuf, which `flyte-multigpu --help` should not wait for.
    from ..explain.explanation import explain
    from ..explain.loading import CannotExplain, load_task

    base = _pod_spec_in(pod_template) if pod_template else None
    try:
        with contextlib.redirect_stdout(sys.stderr):
            explanation = explain(load_task(file, task), os.environ, base)
    except CannotExplain as error:
        raise click.ClickException(str(error)) from error
    click.echo(json.dumps(explanation.document(), indent=2) if as_json else explanation.text())
    sys.exit(int(strict and bool(explanation.warnings)))


def _pod_spec_in(file: Path) -> dict[str, Any]:
    import yaml

    try:
        documents = [each for each in yaml.safe_load_all(file.read_bytes()) if isinstance(each, dict)]
        (spec,) = [each["template"]["spec"] for each in documents if each.get("kind") == "PodTemplate"]
        if all(isinstance(container["name"], str) for container in spec["containers"]):
            return dict(spec)
    except yaml.YAMLError as error:
        raise click.BadParameter(
            f"{file} is not valid YAML{_yaml_fault(error)}.", param_hint="--pod-template"
        ) from None
    except (KeyError, TypeError, ValueError):
        pass
    raise click.BadParameter(
        f"{file} must hold exactly one PodTemplate, as `kubectl get podtemplate NAME --output yaml` prints it.",
        param_hint="--pod-template",
    )


def _yaml_fault(error: Any) -> str:
    """Without the quoted line, which may hold a secret."""
    if not getattr(error, "problem_mark", None):
        return f": {str(error).splitlines()[0]}"
    context = f" ({error.context}, from line {error.context_mark.line + 1})" if error.context_mark else ""
    return f", at line {error.problem_mark.line + 1}, column {error.problem_mark.column + 1}: {error.problem}{context}"

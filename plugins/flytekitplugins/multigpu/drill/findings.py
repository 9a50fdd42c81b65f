"""What a drill has shown, and what to change."""

from __future__ import annotations

from ..settings.values import format_duration
from .plan import Plan
from .rehearsal import DrillOutcome


def has_passed(plan: Plan, outcome: DrillOutcome) -> bool:
    """The task went on, and kept its work. A bad node is found before there is any work."""
    return bool(outcome.recovered and not outcome.verdict and (outcome.resumed or plan.fault == "bad-node"))


def text(plan: Plan, outcome: DrillOutcome) -> str:
    rows = {"Detected": _detection(plan, outcome), "Recovered": _recovery(plan, outcome)}
    if plan.fault != "bad-node" and outcome.recovered:
        rows["Resumed"] = _resumption(outcome)
    if outcome.verdict or outcome.finished:
        rows["Ended"] = f"with {outcome.verdict.code}: {outcome.verdict.summary}" if outcome.verdict else "with success"
    if outcome.prefix and (outcome.prefix / plan.task.deck_name).exists():
        rows["Deck"] = str(outcome.prefix / plan.task.deck_name)
    lines = [f"The {plan.fault} drill {'passed' if has_passed(plan, outcome) else 'failed'}."]
    lines += [f"  {name:<10} {value}" for name, value in rows.items()]
    return "\n".join([*lines, *(f"What to change: {advice}" for advice in _advice(plan, outcome))])


def _detection(plan: Plan, outcome: DrillOutcome) -> str:
    if outcome.detected is None:
        return "not here: the task has one pod, whose loss only Kubernetes can notice"
    took = _seconds(outcome.detected.timestamp - outcome.injected)
    if plan.fault == "bad-node":
        return f"{took} after the pod started, before any rank ran"
    sign = (
        "when another pod took the lead" if outcome.detected.kind == "lead_changed" else f"as {outcome.detected.code}"
    )
    words = f"after {took}, {sign}"
    if plan.shortened:
        name, timeout = plan.shortened
        own = format_duration(getattr(plan.settings.timeouts, name))
        words += f". The drill set `{name}` to {format_duration(timeout)}; the task's own is {own}"
    return words


def _recovery(plan: Plan, outcome: DrillOutcome) -> str:
    if outcome.recovered is None:
        return "no"
    since = outcome.detected.timestamp if outcome.detected else outcome.injected
    return f"{_seconds(outcome.recovered.timestamp - since)} later, {_means(plan, outcome)}"


def _means(plan: Plan, outcome: DrillOutcome) -> str:
    if outcome.retried:
        return "in a new attempt"
    if outcome.relaunched:
        return "by a system retry, on new pods"
    if plan.fault == "suspend" or plan.restarts_all_pods:
        return "in the same attempt, on new pods"
    if plan.fault == "shrink":
        return f"in place, on {plan.job.min_pods} of {plan.job.max_pods} pods"
    return (
        "in place, on a spare" if plan.job.spares else "in place, on a replacement" if outcome.replaced else "in place"
    )


def _resumption(outcome: DrillOutcome) -> str:
    if outcome.resumed is None:
        return "no: it started over"
    step = outcome.resumed.step
    source = "Flyte's checkpoint" if step is None else f"the checkpoint of step {step}"
    return f"from {source}, {_seconds(outcome.resumed.timestamp - outcome.injected)} after the fault"


def _advice(plan: Plan, outcome: DrillOutcome) -> list[str]:
    advice = []
    if outcome.recovered is None and not (outcome.retried or outcome.relaunched):
        advice.append("set `max_restarts` in the task's config, or its `retries`, so that it goes on after this.")
    elif outcome.verdict:
        advice.append(outcome.verdict.remedy or "find out why the task fails after a restart. Its log says more.")
    if plan.fault != "bad-node" and outcome.saved is None and outcome.resumed is None:
        advice.append(
            f"no checkpoint was complete {format_duration(plan.checkpoint_timeout)} into the run. Call "
            "`checkpoints.save(path, step=step)` on every rank, or raise --patience if the first save comes later. "
            "Files that the task keeps by other means are not seen."
        )
    elif outcome.saved and outcome.recovered and not outcome.resumed:
        advice.append("the task saves checkpoints, but asked for none. Load `checkpoints.latest()` when it starts.")
    if (outcome.replaced or (plan.fault == "bad-node" and plan.job.spares)) and not plan.has_slack:
        advice.append(
            "the drill supplied another pod at once. On a cluster one seldom comes in time, and Flyte then retries the "
            "whole task. To go on in place, set `spares=1` or a range of `nnodes`."
        )
    return advice


def _seconds(seconds: float) -> str:
    return f"{max(0.0, seconds):.2f} s"

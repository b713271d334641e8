"""Puts what a model repository holds into words."""

import shlex

from autotune.records import Contents, ModelStatus
from autotune.report.quality import quality_words
from autotune.report.text import conditions_words, figure, target_words

MOST_EDITS = 5


def status_facts(model: ModelStatus) -> dict[str, str]:
    """Return what is deployed under one name, any hold on it, and what a rollback would restore."""
    rows = _deployed_facts(model.deployed) if model.deployed else {"deployed": "its folder is gone"}
    if model.edits:
        more = len(model.edits) - MOST_EDITS
        rows["edited"] = "\n".join(model.edits[:MOST_EDITS])
        rows["edited"] += f"\nand {more:,} more" if more > 0 else ""
    elif model.deployed and model.deployed.study:
        rows["files"] = "as they were exported"
    if model.hold:
        rows["hold"] = f"{model.hold}, so nightly will not replace it"
    return rows | {"rollback": _rollback_words(model)}


def status_commands(model: ModelStatus) -> list[str]:
    """List the commands that end a hold or a canary, each on a line that can be copied."""
    lines = [f"To lift the hold: {model.hold.lift_command}"] if model.hold else []
    if (now := model.deployed) and now.canary_of and now.models[-1] == model.name:
        lines.append(canary_words(now.path))
    return lines


def canary_words(path: str) -> str:
    command = shlex.join(["autotune", "canary", path])
    return f"To compare the canary: {command} --url URL. Then add --promote or --remove."


def _deployed_facts(now: Contents) -> dict[str, str]:
    rows = {"deployed": str(now)}
    if now.canary_of:
        rows["canary of"] = now.canary_of
    if now.exported_at:
        rows["exported"] = f"{now.exported_at:%Y-%m-%d %H:%M} UTC"
        if len(now.models) > 1:
            rows["exported"] += f", as one of {', '.join(now.models)}"
    if now.measured and now.conditions:
        target = target_words(now.conditions.workload["target"])
        rows["measured"] = f"{figure(now.measured.throughput_rps)} requests/s at {target}"
        if not now.as_measured:
            rows["measured"] += ", in the runner: this native form was not measured"
        rows["quality"] = quality_words(now.measured.quality)
        words = conditions_words(now.conditions)
        rows |= {name: words[name] for name in ("hardware", "workload")}
    return rows


def _rollback_words(model: ModelStatus) -> str:
    lost = [f"its history in {path} cannot be read here" for path in model.out_of_reach]
    if not (model.rollback and model.replaced_at):
        return "\n".join(lost) or "nothing to restore"
    lines = [f"would restore {model.rollback}"]
    lines.append(f"which was replaced at {model.replaced_at:%Y-%m-%d %H:%M} UTC")
    if model.rollback_with:
        lines.append(f"and with it {', '.join(model.rollback_with)}")
    if model.rollbacks > 1:
        lines.append(f"{model.rollbacks:,} earlier models are kept in all")
    return "\n".join([*lines, *lost])

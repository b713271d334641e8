"""Puts comparisons of runs, and nightly results, into words for a terminal and for Markdown."""

from collections.abc import Sequence

from autotune.records import Change, Comparison, Difference, Night, Trial
from autotune.records.objectives import OBJECTIVES
from autotune.report.quality import quality_words
from autotune.report.text import figure, gain_facts, gain_words, trials_by_role

OUTCOMES = {
    "better": "An improvement, beyond noise.",
    "same": "No change beyond noise.",
    "worse": "A regression.",
    "unknown": "Not comparable: the workload, target, hardware or evaluation set changed.",
}
DIFFERENCE_HEADS = ("winner's", "before", "now", "noise", "change")


def outcome_words(found: Comparison) -> str:
    """Say in a sentence how a run compares with an earlier one."""
    if not found.unclear:
        return OUTCOMES[found.outcome]
    return f"Too noisy to tell: {'; '.join(map(unclear_words, found.unclear))}."


def unclear_words(found: Difference) -> str:
    """Give the figures of a difference that is too noisy to tell, and what would settle it."""
    if found.objective == "quality":
        words = f"quality went from {found.before:.4f} to {found.now:.4f}"
        return f"{words}, and more evaluation rows would settle it"
    now = f"{figure(found.now)} {OBJECTIVES[found.objective].unit}".strip()
    words = f"{found.objective} went from {figure(found.before)} to {now}"
    return f"{words}, and a quieter machine or a higher budget.minutes would settle it"


def difference_rows(found: Comparison) -> list[Sequence[str]]:
    """Return a row of cells for each objective on which two runs' winners were compared."""
    rows: list[Sequence[str]] = []
    for each in found.differences:
        values, exact = (each.before, each.now, each.noise), each.objective == "quality"
        cells = [f"{v:.4f}" if exact and v is not None else figure(v) for v in values]
        name = f"{each.objective} {OBJECTIVES[each.objective].unit}".strip()
        judged: str = each.outcome if found.outcome != "unknown" else "unknown"
        judged = "too noisy to tell" if judged == "same" and each.too_noisy else judged
        name += f", in turns with the deployed model: {gain_words(each.gain)}" if each.gain else ""
        rows.append((name, *cells, {"same": "within noise", "unknown": "-"}.get(judged, judged)))
    return rows


def comparison_facts(found: Comparison) -> dict[str, str]:
    runs = found.run, found.against
    now, before = (str(run.front[0].config) if run.front else "none" for run in runs)
    conditions = [change for change in found.changes if change.key != "baseline"]
    rows = {
        "winner": f"{now}, as before" if now == before else f"{now}\nwas {before}",
        "new on the front": "\n".join(str(trial.config) for trial in found.joined),
        "off the front": "\n".join(str(trial.config) for trial in found.left),
        "baseline": _baseline_words(found),
        "conditions": change_words(conditions, "\n") or "the same",
    }
    return {name: words for name, words in rows.items() if words}


def _baseline_words(found: Comparison) -> str:
    """Return a note that the two runs' baselines differ, or an empty string if they do not."""
    for change in found.changes:
        if change.key == "baseline":
            words = "it differs, so the gains of the two runs cannot be compared"
            return f"{words}: {change.now}\nwas {change.before}"
    return ""


def change_words(changes: Sequence[Change], between: str = "; ") -> str:
    return between.join(f"{c.key}: {_short(c.before)} to {_short(c.now)}" for c in changes)


def _short(value: object) -> str:
    text = "none" if value is None else str(value)
    return text[:12] if len(text) == 64 and text.isalnum() else text


def _measured(trial: Trial) -> str:
    if not trial.feasible:
        return f"{trial.config}: {trial.reason}"
    rate = figure(trial.throughput_rps)
    return f"{trial.config}: {rate} requests/s; {quality_words(trial.quality)}"


def night_facts(night: Night) -> dict[str, str]:
    rows: dict[str, str] = {night.action: night.reason}
    if concerns := [words for words in night.attention if words != night.reason]:
        rows["needs a person"] = "\n".join(concerns)
    elif night.attention:
        rows["needs a person"] = "yes, for that reason"
    if night.hold:
        rows["hold"] = f"{night.hold}. To lift it: {night.hold.lift_command}"
    if night.run:
        rows |= {role: _measured(trial) for role, trial in trials_by_role(night.run).items()}
        rows |= gain_facts(night.run)
    if found := night.comparison:
        rows[f"since run {found.against.run}"] = outcome_words(found)
        if words := _baseline_words(found):
            rows[f"baseline since run {found.against.run}"] = words
    return rows | ({"path": night.path} if night.path else {})

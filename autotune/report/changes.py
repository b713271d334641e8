"""Comparisons and nights in words, for a terminal and for Markdown."""

from collections.abc import Sequence

from autotune.records.changes import Change, Comparison, Night
from autotune.records.trial import Trial
from autotune.report.text import figure, quality_words

OUTCOMES = {
    "better": "An improvement, beyond noise.",
    "same": "No change beyond noise.",
    "worse": "A regression.",
    "unknown": "Not comparable: the workload, target, hardware or evaluation set changed.",
}
UNITS = {"throughput": "requests/s", "memory": "MB", "latency": "ms", "energy": "J"}


def difference_rows(found: Comparison) -> list[Sequence[str]]:
    """The heads first."""
    rows: list[Sequence[str]] = [("winner's", "before", "now", "noise", "change")]
    for each in found.differences:
        values = (each.before, each.now, each.noise)
        cells = [
            f"{v:.4f}" if v is not None and each.objective == "quality" else figure(v)
            for v in values
        ]
        name = f"{each.objective} {UNITS.get(each.objective, '')}".strip()
        judged = each.outcome if found.outcome != "unknown" else "unknown"
        rows.append((name, *cells, {"same": "within noise", "unknown": "-"}.get(judged, judged)))
    return rows


def comparison_facts(found: Comparison) -> dict[str, str]:
    now, before = (
        str(r.front[0].config) if r.front else "none" for r in (found.run, found.against)
    )
    rows = {
        "winner": f"{now}, as before" if now == before else f"{now}\nwas {before}",
        "new on the front": "\n".join(str(trial.config) for trial in found.joined),
        "off the front": "\n".join(str(trial.config) for trial in found.left),
        "baseline": _baseline_words(found),
        "conditions": change_words([c for c in found.changes if c.key != "baseline"], "\n")
        or "the same",
    }
    return {name: words for name, words in rows.items() if words}


def _baseline_words(found: Comparison) -> str:
    """Say that the runs' baselines differ; or nothing, where they do not."""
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
    return (
        f"{trial.config}: {figure(trial.throughput_rps)} requests/s; {quality_words(trial.quality)}"
    )


def night_facts(night: Night) -> dict[str, str]:
    rows: dict[str, str] = {night.action: night.reason}
    if run := night.run:
        trials = {
            "winner": run.front and run.front[0],
            "deployed": run.deployed,
            "baseline": run.baseline,
        }
        rows |= {name: _measured(trial) for name, trial in trials.items() if trial}
    if found := night.comparison:
        rows[f"since run {found.against.run}"] = OUTCOMES[found.outcome]
        if words := _baseline_words(found):
            rows[f"baseline since run {found.against.run}"] = words
    return rows | ({"path": night.path} if night.path else {})

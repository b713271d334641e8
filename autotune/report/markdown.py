"""Results as Markdown, for a CI summary. Users' text is escaped, so that it stays text."""

import re
from collections.abc import Iterable, Mapping, Sequence

from autotune.records import Comparison, Night, Run, Trial
from autotune.report import changes, text
from autotune.report.quality import rejected_words
from autotune.report.text import figure, printable
from autotune.study.target import observed_ms


def escaped(words: object) -> str:
    marks = re.sub(r"([\\`*_\[\]<>|&~$#!]|(?<=:)/(?=/)|(?<=www)\.)", r"\\\1", printable(words))
    return re.sub(r"(?<!\w)@", "@\u200b", marks).replace("\n", "<br>")  # @name would be a mention


def table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = ("| " + " | ".join(map(escaped, row)) + " |\n" for row in (heads, *rows))
    return next(lines) + "|---" * len(heads) + "|\n" + "".join(lines)


def facts(rows: Mapping[str, str]) -> str:
    return "".join(f"- **{escaped(name)}:** {escaped(words)}\n" for name, words in rows.items())


def trials(run: Run, shown: Sequence[Trial]) -> str:
    bound, rows = text.headline_bound(run), []
    figure_heads = ("requests/s", "gain", "limit", text.bound_head(bound), "quality delta", "MB")
    ranks = {trial.trial: "front" if rank else "winner" for rank, trial in enumerate(run.front)}
    for trial in shown:
        name = "0, the baseline" if trial.is_baseline else trial.trial
        found = text.front_gain(trial, run)
        gain = text.gain_words(found) if found else text.gain_figure(trial, run)
        rates = text.throughput_figure(trial), gain
        limit, tail, mb = map(figure, (trial.limit_rps, observed_ms(trial, bound), trial.memory_mb))
        delta, verdict = trial.quality.delta, trial.quality.verdict
        quality = "-" if delta is None else f"{text.change(delta)}, {verdict}"
        status = ranks.get(trial.trial) or trial.reason or trial.status
        rows.append((name, trial.config, *rates, limit, tail, quality, mb, status))
    notes = [f"No config meets the study: {run.nearest_miss.relax}."] if run.nearest_miss else []
    notes += (f"Failed on quality: {words}." for words in rejected_words(run))
    if any("+" in text.throughput_figure(trial) for trial in shown):
        notes.append("+ marks a lower bound.")
    listed = "".join(f"- {escaped(words)}\n" for words in (*notes, *run.warnings))
    title, heads = escaped(text.title_words(run)), ("trial", "config", *figure_heads, "status")
    listed += facts(text.gain_facts(run))
    return f"## {title}\n\n{table(heads, rows)}\n{listed}{_conditions(run)}"


def _conditions(run: Run) -> str:
    return facts(text.conditions_words(run.conditions))


def comparison(found: Comparison) -> str:
    title = f"## {escaped(found.run.study)}: run {found.run.run} against {found.against.run}\n"
    outcome = f"**{changes.OUTCOMES[found.outcome]}**\n"
    return "\n".join([title, outcome, *_compared(found), _conditions(found.run)])


def _compared(found: Comparison) -> list[str]:
    rows, words = changes.difference_rows(found), facts(changes.comparison_facts(found))
    return [table(changes.DIFFERENCE_HEADS, rows), words] if rows else [words]


def nights(done: Sequence[Night]) -> str:
    rows = [(night.study, night.action, night.reason) for night in done]
    parts = ["# autotune nightly\n", table(("study", "action", "why"), rows)]
    for night in done:
        if not (run := night.run):
            continue
        parts += [f"## {escaped(night.study)}, run {run.run}\n", facts(changes.night_facts(night))]
        if found := night.comparison:
            parts += [f"### Against run {found.against.run}\n", *_compared(found)]
        parts += ["### Conditions\n", _conditions(run)]
        if night.diff:
            lines = printable(night.diff).splitlines()
            parts += ["### What changed\n", "".join(f"    {line}\n" for line in lines)]
        if night.warnings:
            parts += ["### Warnings\n", "".join(f"- {escaped(w)}\n" for w in night.warnings)]
    return "\n".join(parts)

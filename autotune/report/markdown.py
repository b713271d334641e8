"""Results as Markdown, for a CI summary. Users' text is escaped, so that it stays text."""

import re
from collections.abc import Iterable, Mapping, Sequence

from autotune.records.changes import Comparison, Night
from autotune.records.run import Run
from autotune.records.trial import Trial
from autotune.report.changes import OUTCOMES, comparison_facts, difference_rows, night_facts
from autotune.report.text import (
    bound_head,
    change,
    conditions_words,
    figure,
    headline_bound,
    printable,
    throughput_figure,
    title_words,
)
from autotune.study.target import observed_ms


def escaped(text: object) -> str:
    marks = re.sub(r"([\\`*_\[\]<>|&~$#!]|(?<=:)/(?=/)|(?<=www)\.)", r"\\\1", printable(text))
    return re.sub(r"(?<!\w)@", "@\u200b", marks).replace("\n", "<br>")  # or it would be a mention


def table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = ("| " + " | ".join(map(escaped, row)) + " |\n" for row in (heads, *rows))
    return next(lines) + "|---" * len(heads) + "|\n" + "".join(lines)


def facts(rows: Mapping[str, str]) -> str:
    return "".join(f"- **{escaped(name)}:** {escaped(words)}\n" for name, words in rows.items())


def trials(run: Run, shown: Sequence[Trial]) -> str:
    bound, base = headline_bound(run), run.baseline and run.baseline.throughput_rps
    heads = (
        "trial",
        "config",
        "requests/s",
        "gain",
        "limit",
        bound_head(bound),
        "quality delta",
        "MB",
        "status",
    )
    ranks = {trial.trial: "front" if rank else "winner" for rank, trial in enumerate(run.front)}
    rows = (
        (
            trial.trial or "0, the baseline",
            trial.config,
            throughput_figure(trial),
            f"{trial.throughput_rps / base:.1f}x" if base and trial.throughput_rps else "-",
            *map(figure, (trial.limit_rps, observed_ms(trial, bound))),
            "-"
            if (delta := trial.quality.delta) is None
            else f"{change(delta)}, {trial.quality.verdict}",
            figure(trial.memory_mb),
            ranks.get(trial.trial) or trial.reason or trial.status,
        )
        for trial in shown
    )
    notes = [f"No config meets the study: {run.nearest_miss.relax}."] if run.nearest_miss else []
    notes += ["+ marks a lower bound."] * any("+" in throughput_figure(trial) for trial in shown)
    listed = "".join(f"- {escaped(words)}\n" for words in (*notes, *run.warnings))
    parts = [f"## {escaped(title_words(run))}\n", table(heads, rows)]
    return "\n".join([*parts, listed + facts(conditions_words(run.conditions))])


def comparison(found: Comparison) -> str:
    title = f"## {escaped(found.run.study)}: run {found.run.run} against {found.against.run}\n"
    parts = [title, f"**{OUTCOMES[found.outcome]}**\n", *_compared(found)]
    return "\n".join([*parts, facts(conditions_words(found.run.conditions))])


def _compared(found: Comparison) -> list[str]:
    heads, *rows = difference_rows(found)
    return [*([table(heads, rows)] if rows else []), facts(comparison_facts(found))]


def nights(done: Sequence[Night]) -> str:
    parts = [
        "# autotune nightly\n",
        table(("study", "action", "why"), ((n.study, n.action, n.reason) for n in done)),
    ]
    for night in (night for night in done if night.run):
        assert night.run
        parts += [f"## {escaped(night.study)}, run {night.run.run}\n", facts(night_facts(night))]
        if found := night.comparison:
            parts += [f"### Against run {found.against.run}\n", *_compared(found)]
        parts += ["### Conditions\n", facts(conditions_words(night.run.conditions))]
        if night.diff:
            lines = printable(night.diff).splitlines()
            parts += ["### What changed\n", "".join(f"    {line}\n" for line in lines)]
        if night.warnings:
            parts += ["### Warnings\n", "".join(f"- {escaped(w)}\n" for w in night.warnings)]
    return "\n".join(parts)

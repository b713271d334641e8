"""Results as Markdown, for a CI summary. Users' text is escaped, so that it stays text."""

import re
from collections.abc import Iterable, Mapping, Sequence

from autotune.ranking.concerns import concerns
from autotune.records import Comparison, Night, Run, Trial
from autotune.report import changes, text
from autotune.report.answers import answers, standing_risks
from autotune.report.quality import rejected_words
from autotune.report.text import figure, printable, sentence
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
    """Return a run's answers and risks, and then a table of these trials."""
    asked = "".join(
        f"- {each.question} **{escaped(each.headline)}.** {escaped(each.detail)}\n"
        for each in answers(run)
    )
    parts = [f"## {escaped(text.title_words(run))}\n", asked]
    if risks := _risks(run):
        parts += ["### What could go wrong?\n", risks]
    notes = [f"Failed on quality: {words}." for words in rejected_words(run)]
    speeds = "".join(text.speed_figure(trial, run) for trial in shown)
    notes += [text.ESTIMATE_WORDS] if "~" in speeds else []
    notes += ["+ marks a config that may carry more."] if "+" in speeds else []
    parts += ["### Configs\n", _trial_table(run, shown)]
    if listed := "".join(f"- {escaped(words)}\n" for words in notes) + facts(text.gain_facts(run)):
        parts.append(listed)
    return "\n".join([*parts, _conditions(run)])


def _risks(run: Run) -> str:
    lines = []
    for concern in concerns(run):
        fix = f" **Fix:** {escaped(concern.fix)}." if concern.fix else ""
        lines.append(f"- **Warning:** {escaped(sentence(concern.title))}{fix}\n")
        lines += (f"  - {escaped(sentence(words))}\n" for words in concern.effects)
    return "".join([*lines, *(f"- {escaped(words)}\n" for words in standing_risks(run))])


def _trial_table(run: Run, shown: Sequence[Trial]) -> str:
    bound, rows = text.headline_bound(run), []
    ranks = {trial.trial: "front" if rank else "winner" for rank, trial in enumerate(run.front)}
    for trial in shown:
        name = "0, the baseline" if trial.is_baseline else trial.trial
        rates = text.speed_figure(trial, run), text.gain_figure(trial, run)
        tail, mb = map(figure, (observed_ms(trial, bound), trial.memory_mb))
        delta, verdict = trial.quality.delta, trial.quality.verdict
        quality = "-" if delta is None else f"{text.change(delta)}, {verdict}"
        status = ranks.get(trial.trial) or trial.reason or trial.status
        rows.append((name, trial.config, *rates, tail, quality, mb, status))
    figure_heads = ("requests/s", "gain", text.bound_head(bound), "quality delta", "MB")
    return table(("trial", "config", *figure_heads, "status"), rows)


def _conditions(run: Run) -> str:
    """Return the conditions in a line, with all of them folded away under it."""
    line, whole = text.conditions_line(run.conditions), text.conditions_words(run.conditions)
    folded = f"<details><summary>All conditions</summary>\n\n{facts(whole)}\n</details>\n"
    return f"{escaped(line)}\n\n{folded}"


def comparison(found: Comparison) -> str:
    title = f"## {escaped(found.run.study)}: run {found.run.run} against {found.against.run}\n"
    outcome = f"**{escaped(changes.outcome_words(found))}**\n"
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

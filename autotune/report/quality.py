"""Puts a variant's quality into words."""

from autotune.records import Quality, Run
from autotune.report.text import change, score_figure


def quality_words(quality: Quality) -> str:
    if quality.score is None or quality.delta is None or quality.interval is None:
        return "unchecked"
    low, high = map(change, quality.interval)
    words = f"{quality.metric} {score_figure(quality.score)}, {change(quality.delta)} from the "
    words += f"baseline (95% interval {low} to {high}): {quality.verdict}"
    words += "".join(f"; {each}" for each in sample_words(quality))
    for name, other in quality.report.items():
        words += f"; {name} {score_figure(other.score)} ({change(other.delta or 0)})"
    if worst := worst_slice_words(quality):
        words += f"; of {len(quality.slices)} slices the worst is {worst}"
    return words


def sample_words(quality: Quality) -> list[str]:
    """Say how far a variant's answers moved, and what its rows could have missed."""
    flipped = quality.flipped_share
    words = [f"{flipped:.2%} of the answers flip"] if flipped else []
    drifts = [f"'{name}' by {own.drift:.2%}" for name, own in quality.outputs.items() if own.drift]
    if drifts and quality.missable_share:
        words.append(f"raw outputs move, {', '.join(drifts)}")
    for name, own in quality.outputs.items():
        if own.changed_values and own.verdict != "unchecked":
            words.append(f"{own.changed_share:.2%} of the values of '{name}' change")
    return [*words, missable] if (missable := missable_words(quality)) else words


def missable_words(quality: Quality) -> str | None:
    """Say how rare a fault must be for the evaluation set to have missed it."""
    if not (share := quality.missable_share):
        return None
    rare = f"a fault that hits fewer than 1 in {1 / share:,.0f} inputs"
    return f"{rare} could have gone unseen in {quality.rows_words}"


def rejected_words(run: Run) -> list[str]:
    """Name each variant that failed on quality, with its delta."""
    lines = []
    for each in run.rejected:
        quality, parts = each.quality, each.config.parts.values()
        name = " + ".join(dict.fromkeys(part.label for part in parts if part.executes))
        words = (
            [each.reason]
            if quality.delta is None or quality.cause or quality.deciding_slice
            else []
        )
        if quality.delta is not None:
            delta = f"{quality.metric} {change(quality.delta)} on {quality.rows:,} rows"
            words.insert(0, f"{delta}, where a loss of {quality.max_drop:.3g} is allowed")
        lines.append(f"{name} (trial {each.trial}): {'; '.join(words)}")
    return lines


def worst_slice_words(quality: Quality) -> str:
    judged = {name: part for name, part in quality.slices.items() if part.delta is not None}
    if not judged:
        return ""
    sign = 1 if quality.higher_is_better else -1
    name = min(judged, key=lambda n: (sign * (judged[n].delta or 0), sign * (judged[n].score or 0)))
    part = judged[name]
    score = f"{score_figure(part.score)} ({change(part.delta or 0)})"
    return f"'{name}', at {score} on {part.rows:,} rows"

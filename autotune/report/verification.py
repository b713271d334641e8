"""Shows what verifying a served model, or comparing a canary, found: as lines and as JSON."""

from collections.abc import Callable, Iterator

from rich.table import Table

from autotune.records import Probe
from autotune.records.verification import Agreement, CanaryComparison, Side, Verification
from autotune.report.documents import MEASUREMENT, Document, document
from autotune.report.text import change, figure, plain, target_words
from autotune.study.target import Target, observed_ms

OUTCOMES = {"ok": "ok", "differs": "DIFFERS", "unchecked": "not checked"}


def verification_lines(done: Verification) -> Iterator[str]:
    rate = f"{figure(done.promised_rps)} requests/s" if done.promised_rps else "no confirmed rate"
    yield f"{done.model} at {done.url}: {done.study}, run {done.run}, trial {done.trial}"
    yield f"Promised: {rate} at {target_words(done.target)} ({done.measured_on})\n"
    width = max(len(OUTCOMES[check.outcome]) for check in done.checks)
    for check in done.checks:
        yield f"  {check.name:<11}{OUTCOMES[check.outcome]:<{width}}  {check.words}"


def verdict_words(done: Verification) -> str:
    if differing := [check.name for check in done.differences]:
        return f"It differs in: {', '.join(differing)}."
    if unchecked := [check.name for check in done.checks if check.outcome == "unchecked"]:
        return f"No difference from the export was found. Not checked: {', '.join(unchecked)}."
    return "It is served as it was exported."


def sides_table(done: CanaryComparison) -> Table:
    """Return a table with a column for the canary, and one for the incumbent."""
    target = Target.model_validate(done.verification.target)
    rows: dict[str, Callable[[Side], str | None]] = {
        "export": lambda s: s.config and f"run {s.run}, trial {s.trial}: {s.config}",
        "promised": _promise,
        "quality": _quality,
        "traffic since loaded": _traffic,
        "one request alone": lambda s: f"{figure(s.lone_ms)} ms" if s.lone_ms else None,
        "under --rate": lambda s: _load(s.probe, target) if s.probe else None,
    }
    table, sides = Table(box=None, padding=(0, 2), pad_edge=False), (done.canary, done.incumbent)
    table.add_column(style="bold", no_wrap=True)
    for side, role in zip(sides, ("canary", "incumbent"), strict=True):
        table.add_column(plain(f"{side.model} ({role})"), overflow="fold")
    for name, words in rows.items():
        if any(cells := list(map(words, sides))):
            table.add_row(name, *(plain(cell or "-") for cell in cells))
    return table


def _promise(side: Side) -> str | None:
    if not (side.promised_rps and side.target):
        return None
    rate = f"{figure(side.promised_rps)} requests/s"
    return f"{rate} at {target_words(side.target)} ({side.measured_on})"


def _quality(side: Side) -> str | None:
    if not (own := side.quality) or own.score is None:
        return None
    return f"{own.metric} {own.score:.4g} ({change(own.delta)} on its baseline): {own.verdict}"


def _traffic(side: Side) -> str | None:
    if side.requests is None:
        return None
    mean = f" in a mean of {figure(side.mean_ms)} ms" if side.mean_ms else ""
    return f"{side.requests:,} answered{mean}, {side.failures:,} failed"


def probe_words(probe: Probe, target: Target) -> str:
    """Give a probe's median, and its figure for each bound of the target."""
    seen = {"p50": probe.latency_ms.p50}
    seen |= {
        b.key.removesuffix("_ms").replace("_", " "): observed_ms(probe, b) for b in target.bounds
    }
    return ", ".join(
        f"{name} {'unanswered' if ms is None else f'{figure(ms)} ms'}" for name, ms in seen.items()
    )


def _load(probe: Probe, target: Target) -> str:
    return f"{probe_words(probe, target)}; {probe.errors:,} of {probe.requests:,} failed"


def comparison_lines(done: CanaryComparison) -> Iterator[str]:
    if done.agreement:
        yield _agreement_words(done.agreement)
    if done.lone_ratio and done.lone_interval:
        low, high = done.lone_interval
        words = f"{done.lone_ratio:.2f} times as long (95% interval {low:.2f} to {high:.2f})"
        yield f"For one request alone, the canary takes {words}."


def _agreement_words(found: Agreement) -> str:
    of = f"of {found.examples} examples"
    if found.same_class is None:
        words = f"They give the same answer on {found.alike} {of}"
    else:
        words = f"They choose the same class on {found.same_class} {of}"
    if found.largest_difference < 0.0005:
        return f"{words}."
    return f"{words}; their outputs differ by up to {found.largest_difference:.1%}."


def _probe(probe: Probe | None) -> Document | None:
    return probe.model_dump(mode="json", include=set(MEASUREMENT.split())) if probe else None


def verification_document(done: Verification) -> Document:
    fields = done.model_dump(mode="json") | {"probe": _probe(done.probe)}
    return document(passed=not done.differences, **fields)


def comparison_document(done: CanaryComparison) -> Document:
    fields = done.model_dump(mode="json", exclude={"verification"})
    for role, side in {"canary": done.canary, "incumbent": done.incumbent}.items():
        fields[role]["probe"] = _probe(side.probe)
    return verification_document(done.verification) | fields

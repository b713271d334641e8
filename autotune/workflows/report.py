"""autotune report: one page for a run."""

from itertools import pairwise
from pathlib import Path

from autotune.errors import BadInput
from autotune.ops.home import Home, file_name
from autotune.ops.notify import write_whole
from autotune.ranking import insights
from autotune.ranking.comparison import changes_between
from autotune.ranking.explanation import explain
from autotune.records import Change, Insights, Run
from autotune.report.page.render import page
from autotune.store.store import Store

MOST_RUNS = 400


def insights_of(store: Store, run: Run) -> Insights:
    trials, decisions = store.trials(run), store.decisions(run)
    runs = [*store.finished(run.study, MOST_RUNS, before=run.run)[::-1], run]
    changes = [_changes(now, before) for before, now in pairwise(runs)]
    effects = insights.effects(trials)
    return Insights(
        run=run,
        trials=trials,
        reasons=insights.reasons(run, trials),
        effects=effects,
        findings=list(insights.findings(run, trials, effects)),
        explanation=explain(run, trials, decisions),
        decisions=decisions,
        history=list(zip(runs, [[], *changes], strict=True)),
    )


def _changes(now: Run, before: Run) -> list[Change]:
    """List what changed between two runs. A new `pick` makes their winners incomparable."""
    return [c.but(comparable=False) if c.key == "pick" else c for c in changes_between(now, before)]


def report(study: str, number: int | None, path: Path | None, home: Home) -> tuple[Run, Path]:
    """Write a run's HTML page, by default as reports/STUDY.html in the state folder."""
    is_other_file = path and path.is_file() and path.suffix.lower() not in (".html", ".htm")
    if path and (path.is_dir() or is_other_file):
        raise BadInput(path, "this exists, and is not a page", "name a file such as report.html")
    with home.store() as store:
        run = store.find(study, number)
        text = page(insights_of(store, run), home.flags)
    path = path or home.folder / "reports" / f"{file_name(study)}.html"
    write_whole(path, text)
    return run, path

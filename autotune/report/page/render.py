"""Fills the page's template. Jinja escapes all text, and the page may fetch nothing."""

import base64
import hashlib
import importlib.util
from collections.abc import Sequence
from pathlib import Path

import jinja2

from autotune import __version__
from autotune.model.pbtxt import config_diff
from autotune.records import Insights, Run
from autotune.report import text
from autotune.report.changes import change_words
from autotune.report.page import charts, summary
from autotune.report.quality import rejected_words

HERE = Path(__file__).parent
DECISIONS_AT_EACH_END = 250  # a long run's page shows its first and its last decisions


def page(insights: Insights, flags: Sequence[str] = ()) -> str:
    """Return the report's HTML. Its export command gets `flags`, to find the run's store."""
    run = insights.run
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(HERE),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: text.printable(value) if type(value) is str else value,
    )
    templates.filters |= {"figure": text.figure, "change_words": change_words}
    scripts = [_plotly(), (HERE / "page.js").read_text(encoding="utf-8")]
    hashes = (base64.b64encode(hashlib.sha256(s.encode()).digest()).decode() for s in scripts)
    return templates.get_template("page.html").render(
        insights=insights,
        run=run,
        rejected=rejected_words(run),
        target=text.run_target_words(run),
        tail=text.bound_head(text.headline_bound(run)),
        conditions=text.conditions_words(run.conditions),
        answers=summary.answers(run),
        sides=summary.sides(run),
        rows=summary.side_by_side(run),
        trials=summary.trial_rows(insights),
        others=summary.other_warnings(run),
        diff=_diff(run).splitlines(),
        command=text.export_command("autotune", run.study, ["--run", str(run.run), *flags]),
        charts=charts.charts(insights),
        ends=DECISIONS_AT_EACH_END,
        scripts=scripts,
        allowed=" ".join(f"'sha256-{each}'" for each in hashes),
        style=(HERE / "page.css").read_text(encoding="utf-8"),
        version=__version__,
    )


def _plotly() -> str:
    """Return Plotly's JavaScript, without importing its Python package, which is slow."""
    package = importlib.util.find_spec("plotly")
    assert package and package.origin
    path = Path(package.origin).parent / "package_data" / "plotly.min.js"
    return path.read_text(encoding="utf-8")


def _diff(run: Run) -> str:
    given = run.baseline and run.baseline.artifact
    won = run.front[0].artifact if run.front else None
    if not (given and won):
        return ""
    pairs = {name: (given.members[name], own) for name, own in won.members.items()}
    return "".join(
        config_diff(before.configs.get(file, ""), content, "baseline", f"{name}/{file}")
        for name, (before, now) in ({run.conditions.model["name"]: (given, won)} | pairs).items()
        for file, content in now.configs.items()
    )

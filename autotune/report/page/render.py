"""Fills the page's template. Jinja escapes all text, and the page may fetch nothing."""

import base64
import hashlib
import importlib.util
from collections.abc import Sequence
from pathlib import Path

import jinja2

from autotune import __version__
from autotune.model.pbtxt import config_diff
from autotune.ranking.concerns import concerns
from autotune.records import Insights, Run
from autotune.report import text
from autotune.report.answers import answers, sized_rps, standing_risks
from autotune.report.changes import change_words
from autotune.report.page import charts, summary
from autotune.report.quality import rejected_words

HERE = Path(__file__).parent
DECISIONS_AT_EACH_END = 250  # a long run's page shows its first and its last decisions


def page(insights: Insights, flags: Sequence[str] = ()) -> str:
    """Return the report's HTML. Its commands get `flags`, to find the run's store."""
    run, flags = insights.run, ["--run", str(insights.run.run), *flags]
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(HERE),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: text.printable(value) if type(value) is str else value,
    )
    templates.filters |= {"figure": text.figure, "change_words": change_words}
    templates.filters["sentence"] = text.sentence
    scripts = [_plotly(), (HERE / "page.js").read_text(encoding="utf-8")]
    hashes = (base64.b64encode(hashlib.sha256(s.encode()).digest()).decode() for s in scripts)
    return templates.get_template("page.html").render(
        insights=insights,
        run=run,
        rejected=rejected_words(run),
        target=text.run_target_words(run),
        tail=text.bound_head(text.headline_bound(run)),
        conditions=text.conditions_words(run.conditions),
        conditions_line=text.conditions_line(run.conditions),
        answers=answers(run),
        concerns=concerns(run),
        warnings_on=summary.warnings_on,
        risks=standing_risks(run),
        gain_parts=text.gain_facts(run),
        knobs=summary.knob_rows(insights),
        estimate_words=text.ESTIMATE_WORDS,
        sides=summary.sides(run),
        rows=summary.side_by_side(run),
        trials=summary.trial_rows(insights),
        diff=_diff(run).splitlines(),
        command=text.export_command("autotune", run.study, flags),
        plan=run.front and text.plan_command("autotune", run.study, flags, sized_rps(run)[0]),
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

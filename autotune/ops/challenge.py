"""Judges a nightly run: whether it should replace the deployed model, and what needs a person."""

from collections.abc import Iterator

from autotune.ranking.comparison import (
    deciding,
    difference,
    is_too_lossy,
    may_have_fallen,
    rate_difference,
)
from autotune.ranking.faults import errs_more
from autotune.records import Comparison, Difference, Run, Trial
from autotune.report.changes import unclear_words
from autotune.report.text import figure, gain_words

UNMEASURED = ("load", "crash", "hang")


def challenge(run: Run, is_deployed: bool) -> tuple[Trial | None, str]:
    """Return the trial that should replace the deployed model, if any, and why or why not."""
    if obstacle := export_obstacle(run):
        return None, obstacle
    best, deployed = next(filter(_passes, run.front)), run.deployed
    if not is_deployed:
        return best, "nothing was deployed"
    if deployed is None:
        return None, "another worker ended the run, and did not measure the deployed model"
    if deployed.trial == best.trial:
        return None, "the deployed config is still the best"
    if deployed.failure in UNMEASURED:
        why = str(deployed.reason).splitlines()[0][:300]
        words = f"the deployed model could not be measured here ({why})"
        return None, f"{words}: export once by hand to replace it"
    if loss := _quality_loss(best, deployed):
        return None, loss
    if not deployed.feasible:
        return best, f"the deployed model no longer meets the study: {deployed.reason}"
    found = deciding(best, deployed, run)
    if found is None:
        if (rates := rate_difference(best, deployed, run)).too_noisy:
            words = f"it is too noisy to tell trial {best.trial} from the deployed model"
            return None, f"{words} on {_figures(rates)}: raise budget.minutes"
        return None, f"trial {best.trial} is within noise of the deployed model"
    if found.outcome == "worse":
        return None, f"trial {best.trial} loses to the deployed model on {_figures(found)}"
    return best, f"trial {best.trial} beats the deployed model on {_figures(found)}"


def export_obstacle(run: Run) -> str | None:
    """Say why none of a run's trials may be exported unattended, whatever is deployed."""
    if run.nearest_miss:
        return f"no config meets the study: {run.nearest_miss.relax}"
    best = next(filter(_passes, run.front), None)
    if best is None:
        verdict = run.front[0].quality.verdict.replace("pass", "inconclusive when batched")
        more = "set quality.data" if verdict == "unchecked" else "give more evaluation rows"
        more = run.front[0].quality.cause or more
        return f"the winner's quality is {verdict}, and only a pass is exported: {more}"
    bears_errors = (run.spec.get("target") or {}).get("max_error_rate") is not None
    if run.baseline and errs_more(best, run.baseline) and not bears_errors:
        words = (
            f"{best.error_rate:.2%} of trial {best.trial}'s requests fail, more than the baseline's"
        )
        return f"{words}: set target.max_error_rate to what you can bear"
    return None


def _quality_loss(trial: Trial, deployed: Trial) -> str | None:
    """Say so if a trial answers clearly worse than the deployed model. New weights are their own
    baseline, so nothing else can show that they are bad."""
    loss = difference(trial, deployed, "quality", 0)
    if not is_too_lossy(loss, trial.quality.max_drop or 0):
        return None
    return f"trial {trial.trial} is worse than the deployed model on {_figures(loss)}"


def _figures(found: Difference) -> str:
    if found.gain:
        return f"{found.objective}, at {gain_words(found.gain)}"
    return f"{found.objective}, {found.now:.4g} against {found.before:.4g}"


def _passes(trial: Trial) -> bool:
    return trial.quality.worst_verdict == "pass"


def concerns_of(run: Run, comparison: Comparison | None) -> Iterator[str]:
    """Yield what a person should know of a run, for as long as the deployed model stays."""
    if (deployed := run.deployed) and deployed.failure not in UNMEASURED:
        if not deployed.feasible:
            yield f"the deployed model no longer meets the study: {deployed.reason}"
        if run.front and (loss := _quality_loss(run.front[0], deployed)):
            yield loss
    yield from regressions(comparison)


def regressions(comparison: Comparison | None) -> Iterator[str]:
    """Yield any regression since the run before, and any large fall that noise may explain."""
    if comparison is None:
        return
    since = f"since run {comparison.against.run}"
    if comparison.outcome == "worse":
        worse = [each for each in comparison.differences if each.outcome == "worse"]
        figures = (f"{d.objective} went from {figure(d.before)} to {figure(d.now)}" for d in worse)
        yield f"a regression {since}: {', '.join(figures) or 'there is no longer a winner'}"
    for found in comparison.unclear:
        if may_have_fallen(found, comparison.run.front[0]):
            yield f"a fall {since} is too noisy to tell: {unclear_words(found)}"

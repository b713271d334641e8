"""A run's first step: scores the baseline, and says at once if the budget is too short."""

from autotune.log import log
from autotune.measure.bench import Bench
from autotune.records import MEASURE, Caveat, Decision
from autotune.search.space import Space
from autotune.tuning.budget import Budget
from autotune.tuning.remedies import short_of_time


def score_baseline(bench: Bench, space: Space, budget: Budget) -> list[Decision]:
    """Score the baseline. Return a decision to run over the budget, if that had to be made."""
    variants = max(len(each.variants) for each in (space, *space.members.values()))
    began = budget.clock.now()
    expected_s = bench.scoring_seconds(space.baseline)
    load_s = budget.clock.now() - began
    early = budget.make_room(expected_s, load_s, 0, variants > 1)
    is_told = early is not None and expected_s > MEASURE.least_patience_s
    if early and is_told:
        log.warning("%s, so it will take longer", overrun_caveat(early))
    rows = bench.score(space.baseline).rows
    # Few rows are not timed beforehand, and may yet be slow.
    taken_s = budget.clock.now() - began - load_s
    overrun = budget.make_room(taken_s, load_s, taken_s / rows if rows else 0, variants > 1)
    if overrun and not is_told:
        log.warning("%s, so it will take longer", overrun_caveat(overrun))
    return [overrun] if overrun else []


def overrun_caveat(overrun: Decision) -> Caveat:
    """Make the warning that a budget could not cover even the least that a run does."""
    least_s, budget_s, scoring_s = (
        float(overrun.figures[k] or 0) for k in ("least_s", "budget_s", "scoring_s")
    )
    words = f"even the shortest run needs about {least_s:.0f} s"
    words += f", and budget.minutes allows {budget_s:.0f} s"
    if scoring_s > least_s / 4:
        words += f" (scoring one variant takes {scoring_s:.0f} s, and fewer rows would be quicker)"
    return short_of_time(words, None, 0)  # the time that the run then takes shows what it lacked

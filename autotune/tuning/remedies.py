"""Works out the one value to set for all the warnings that share a cause."""

import math
from collections.abc import Sequence

from autotune.records import Caveat
from autotune.study.spec import Budget, Study

LEAST_GROWTH_FACTOR = 2  # a budget that is raised by less seldom changes what a run can do
SPARE_FACTOR = 1.25  # no two runs take quite the same time


def short_of_time(words: str, topic: str | None, more_s: float, trial: int | None = None) -> Caveat:
    """Make a warning that about `more_s` further seconds of budget would have prevented."""
    return Caveat(words=words, topic=topic, trial=trial, cause="time", needs=round(more_s))


def with_remedies(found: Sequence[Caveat], study: Study, spent_s: float) -> list[Caveat]:
    """Give each warning of too little time, or too few rows, a fix that serves them all. It is
    never less than the default budget, since a search grows to fill any that is smaller."""
    needs = {
        cause: [each.needs for each in found if each.cause == cause] for cause in ("time", "rows")
    }
    minutes = study.budget.minutes
    wanted_s = SPARE_FACTOR * (max(spent_s, minutes * 60) + sum(filter(None, needs["time"])))
    enough = _rounded_up(max(Budget().minutes, LEAST_GROWTH_FACTOR * minutes, wanted_s / 60))
    most_rows = max(filter(None, needs["rows"]), default=None)
    rows = f"about {_rounded_up(most_rows):,} rows" if most_rows else "far more rows"
    fixes = {
        "time": f"set budget.minutes to {enough} (it is {minutes:g})",
        "rows": f"give quality.data {rows}",
    }
    return [each.but(fix=fixes[each.cause]) if each.cause in fixes else each for each in found]


def _rounded_up(value: float) -> int:
    """Round up to a whole number of two significant digits, since an estimate has no more."""
    step: int = 10 ** max(0, math.floor(math.log10(value)) - 1)
    return math.ceil(value / step) * step

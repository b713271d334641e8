"""A run's time: builds are timed apart, and the search leaves enough for the later phases."""

import math
import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

from autotune.measure.burst import burst_seconds
from autotune.measure.limit import trusted
from autotune.measure.sizing import confirm_looks
from autotune.records import MEASURE, SEARCH, Clock, Decision, Trial, decided
from autotune.study.spec import Study


class Budget:
    def __init__(self, study: Study, clock: Clock) -> None:
        self._study, self._limits, self.clock = study, study.budget, clock
        self._origin, self._whole_s = clock.now(), study.budget.minutes * 60
        self.build_seconds = self._earlier_builds = 0.0
        self.excused_s = 0.0  # spent waiting for the store
        bursts = 1 + MEASURE.least_recovery_bursts
        self._burst_s = SEARCH.least_setup_s + bursts * burst_seconds(
            math.inf, study.goal.watched.ms
        )
        self.scoring_s = 0.0  # what scoring one variant should take

    def carry_on(self, spent_s: float, build_s: float) -> None:
        self._origin -= spent_s
        self.build_seconds += build_s
        self._earlier_builds += build_s

    def make_room(
        self, scoring_s: float, load_s: float, row_s: float, has_variants: bool
    ) -> Decision | None:
        """Lengthen the budget, and say so, if it cannot cover the least that a run does: score and
        measure the baseline and one rival, compare them once, and prove both. `row_s` is the time
        that one row took to score. Their checks under batching take about half a scoring."""
        self.scoring_s, limits = scoring_s, self._limits
        asked_s, bound_s = limits.minutes * 60, self._study.goal.longest_ms / 1e3
        warm_s = min(SEARCH.warm_up_rows * row_s, SEARCH.most_warm_up_bounds * bound_s)
        warm_s = min(warm_s, max(MEASURE.batch_sizes_s, MEASURE.fewest_first_calls * row_s))
        load_s = max(SEARCH.least_setup_s, load_s + warm_s)
        probe_s = max(MEASURE.least_allotted_s, asked_s * MEASURE.probe_budget_share)
        trial_s = load_s + warm_s + 2 * probe_s  # its ramp takes about as long as its warm-up
        least_s = (
            scoring_s * (1.5 + has_variants) + 2 * trial_s + self._after_search_s([load_s] * 2)
        )
        self._whole_s = max(asked_s, least_s)
        figures = {"least_s": least_s, "budget_s": asked_s, "scoring_s": scoring_s}
        rounded = {name: round(value) for name, value in figures.items()}
        return decided("over_budget", **rounded) if least_s > asked_s else None

    def take_back_room(self, trials: Sequence[Trial]) -> None:
        """Shorten a lengthened budget, once the first two trials show that less will do."""
        if len(trials) > 1:
            least_s = self.spent() + self._after_search_s([setup_s(t) for t in trials[:2]])
            least_s += sum(map(checks_s, trials[:2]))
            self._whole_s = max(self._limits.minutes * 60, min(self._whole_s, least_s))

    def _after_search_s(self, setups_s: Sequence[float]) -> float:
        """Return the least time to compare configs once and prove them, given their set-up."""
        visits_s = sum(each + SEARCH.shortest_probe_s for each in setups_s)
        return visits_s * (2 if self._limits.rounds else 1) + self._limits.soak_s

    def spent(self) -> float:
        return self.clock.now() - self._origin - self.excused_s

    def left(self) -> float:
        return self._whole_s - self.spent()

    @contextmanager
    def building(self) -> Iterator[float]:
        """Stop the search's clock within this context, and give the seconds left for builds."""
        began = self.clock.now()
        try:
            yield self._limits.build_minutes * 60 - (self.build_seconds - self._earlier_builds)
        finally:
            taken = self.clock.now() - began
            self._origin += taken
            self.build_seconds += taken

    def stop(
        self,
        trials: Sequence[Trial],
        to_confirm: Sequence[Trial],
        pending: int = 0,
        new_variant: bool = False,
    ) -> Literal["trials", "minutes"] | None:
        """Return which budget, "trials" or "minutes", has no room for another trial, or None."""
        if len(trials) + pending >= self._limits.trials:
            return "trials"
        if len(trials) + pending <= 1 or not trials:
            return None  # the baseline alone answers nothing
        rounds = min(self._limits.rounds, SEARCH.fewest_rounds) if len(to_confirm) > 1 else 0
        needed = self.proofs_s(to_confirm) + rounds * sum(map(visit_s, to_confirm))
        reserve = min(needed, SEARCH.most_reserved_share * self._whole_s)
        reserve *= SEARCH.new_variant_reserve_share if new_variant else 1
        typical = statistics.median(trial.seconds for trial in trials)
        if new_variant:
            typical = max(typical, self._first_trial_s(trials))
        return "minutes" if self.left() < reserve + typical else None

    def _first_trial_s(self, trials: Sequence[Trial]) -> float:
        """Return how long a new variant's first trial should take, with its scoring. Other new
        variants tell that better than the baseline, which may be far slower."""
        firsts = {trial.config.answers: trial for trial in reversed(trials)}.values()
        scored = (t for t in firsts if t.feasible and not (t.is_baseline or t.quality.from_run))
        by_baseline_s = self.scoring_s + min(trial.seconds for trial in trials)
        return min(by_baseline_s, max((trial.seconds for trial in scored), default=math.inf))

    def proofs_s(self, waiting: Sequence[Trial]) -> float:
        """Return the time to keep to soak the first of these trials, confirm the rest, and time a
        burst."""
        probes_s = [SEARCH.probes_to_confirm * self._probe_s(trial) for trial in waiting]
        probes_s[:1] = [max(self._limits.soak_s, first) for first in probes_s[:1]]
        return sum(probes_s) + sum(map(before_proof_s, waiting)) + self._burst_s

    def least_proofs_s(self, waiting: Sequence[Trial]) -> float:
        """Return the same, if only the first and the baseline get probes of their full length."""
        full = [t for t in waiting[1:] if t.is_baseline]
        rest = (t for t in waiting[1:] if not t.is_baseline)
        brief_s = (before_proof_s(t) + SEARCH.shortest_probe_s for t in rest)
        return self.proofs_s([*waiting[:1], *full]) + sum(brief_s)

    def confirm_share(self, waiting: Sequence[Trial]) -> float:
        """Return the seconds allotted to each confirming probe of the first waiting trial."""
        wanted = [self._probe_s(trial) for trial in waiting]
        available = self.left() - self._burst_s - sum(map(before_proof_s, waiting))
        available /= SEARCH.probes_to_confirm
        weighted = available * wanted[0] / sum(wanted)
        return max(SEARCH.shortest_probe_s, available / len(waiting), weighted)

    def _probe_s(self, trial: Trial) -> float:
        rate, whole = max(trial.limit_rps or 0, 1e-3), self._whole_s
        share_s = min(whole, MEASURE.extended_probe_s)
        return confirm_looks(rate, self._study.goal, share_s, whole)[0] / rate


def setup_s(trial: Trial) -> float:
    """Return how long it should take to load and warm a trial's config, and to read its speed."""
    reading_s = trial.speed.pair_s if trial.speed else 0
    return max(SEARCH.least_setup_s, (trial.setup_s or 0) + reading_s)


def checks_s(trial: Trial) -> float:
    """Return how long the rows should take that are still to be scored before a trial's proof."""
    quality, rows = trial.quality, trial.quality.rows or 0
    if not trial.speed:
        return 0.0
    is_due = trial.config.most_merged > 1 and not quality.is_checked_in_batches
    due = is_due * min(rows, MEASURE.batched_rows) + bool(quality.from_run) * rows
    return due / trial.speed.readings_rps[-1]


def before_proof_s(trial: Trial) -> float:
    return setup_s(trial) + checks_s(trial)


def visit_s(trial: Trial) -> float:
    """Return how long a trial's turn in a round of a comparison should take."""
    return setup_s(trial) + min((probe.seconds for probe in trusted(trial.probes)), default=0)

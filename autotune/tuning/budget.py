"""A run's time: builds are timed apart, and the search leaves enough to confirm the front."""

import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

from autotune.measure.sizing import confirm_looks
from autotune.records import MEASURE, SEARCH, Clock, Trial
from autotune.study.spec import Study


class Budget:
    def __init__(self, study: Study, clock: Clock) -> None:
        self._study, self._limits, self.clock = study, study.budget, clock
        self._origin, self._whole_s = clock.now(), study.budget.minutes * 60
        self.build_seconds = self._earlier_builds = 0.0
        self.excused_s = 0.0  # spent waiting for the store

    def carry_on(self, spent_s: float, build_s: float) -> None:
        self._origin -= spent_s
        self.build_seconds += build_s
        self._earlier_builds += build_s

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
        needed = sum(_setup_s(t) + SEARCH.probes_to_confirm * self._probe_s(t) for t in to_confirm)
        needed += hold_s(self._study, to_confirm[0]) if to_confirm else 0
        reserve = min(needed, SEARCH.most_reserved_share * self._whole_s)
        reserve *= SEARCH.new_variant_reserve_share if new_variant else 1
        typical = statistics.median(trial.seconds for trial in trials)
        return "minutes" if self.left() < reserve + typical else None

    def confirm_share(self, waiting: Sequence[Trial]) -> float:
        """Return the seconds allotted to each confirming probe of the first waiting trial."""
        wanted = [self._probe_s(trial) for trial in waiting]
        available = (self.left() - sum(map(_setup_s, waiting))) / SEARCH.probes_to_confirm
        weighted = available * wanted[0] / sum(wanted)
        return max(SEARCH.shortest_probe_s, available / len(waiting), weighted)

    def _probe_s(self, trial: Trial) -> float:
        rate, whole = max(trial.limit_rps or 0, 1e-3), self._whole_s
        share_s = min(whole, MEASURE.extended_probe_s)
        return confirm_looks(rate, self._study.goal, share_s, whole)[0] / rate


def _setup_s(trial: Trial) -> float:
    return max(SEARCH.least_setup_s, trial.setup_s or 0)


def hold_s(study: Study, winner: Trial) -> float:
    """Return the least time for which a winner must hold its rate, which is 0 on a CPU."""
    most_s = SEARCH.most_hold_share * study.budget.minutes * 60
    return min(SEARCH.gpu_hold_s, most_s) if winner.config.uses_gpu else 0.0

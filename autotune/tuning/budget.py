"""A run's time: builds are timed apart, and the search leaves enough to confirm the front."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

from autotune.measure.sizing import confirm_looks
from autotune.records.policy import MEASURE, SEARCH
from autotune.records.trial import Trial
from autotune.study.spec import Study


class Budget:
    def __init__(self, study: Study, clock: Callable[[], float] = time.monotonic) -> None:
        self._limits, self._target, self._clock = study.budget, study.goal, clock
        self._origin = clock()
        self.build_seconds = self._earlier_builds = 0.0
        self.excused_s = 0.0  # spent waiting for the store

    def carry_on(self, spent_s: float, build_s: float) -> None:
        self._origin -= spent_s
        self.build_seconds += build_s
        self._earlier_builds += build_s

    def spent(self) -> float:
        return self._clock() - self._origin - self.excused_s

    def left(self) -> float:
        return self._limits.minutes * 60 - self.spent()

    @contextmanager
    def building(self) -> Iterator[float]:
        """Stops the search's clock. Gives the seconds that builds have left."""
        began = self._clock()
        try:
            yield self._limits.build_minutes * 60 - (self.build_seconds - self._earlier_builds)
        finally:
            taken = self._clock() - began
            self._origin += taken
            self.build_seconds += taken

    def stop(
        self,
        trials: Sequence[Trial],
        to_confirm: Sequence[Trial],
        pending: int = 0,
        new_variant: bool = False,
    ) -> Literal["trials", "minutes"] | None:
        """Why there is no room for another trial, if so. A new variant may use half the reserve."""
        if len(trials) + pending >= self._limits.trials:
            return "trials"
        if len(trials) + pending <= 1 or not trials:
            return None  # the baseline alone answers nothing
        needed = sum(_setup_s(t) + SEARCH.probes_to_confirm * self._probe_s(t) for t in to_confirm)
        needed += self.hold_s(to_confirm[0]) if to_confirm else 0
        reserve = min(needed, SEARCH.most_reserved_share * self._limits.minutes * 60) / (
            2 if new_variant else 1
        )
        typical = statistics.median(trial.seconds for trial in trials)
        return "minutes" if self.left() < reserve + typical else None

    def confirm_share(self, waiting: Sequence[Trial]) -> float:
        """The seconds for one confirming probe of the first that waits."""
        wanted = [self._probe_s(trial) for trial in waiting]
        available = (self.left() - sum(map(_setup_s, waiting))) / SEARCH.probes_to_confirm
        return max(
            SEARCH.shortest_probe_s, available / len(waiting), available * wanted[0] / sum(wanted)
        )

    def hold_s(self, winner: Trial) -> float:
        """Return the least time for which the winner must hold its rate; 0 on a CPU."""
        if not winner.config.uses_gpu:
            return 0.0
        return min(SEARCH.gpu_hold_s, SEARCH.most_hold_share * self._limits.minutes * 60)

    def _probe_s(self, trial: Trial) -> float:
        rate, whole = max(trial.limit_rps or 0, 1e-3), self._limits.minutes * 60
        return (
            confirm_looks(rate, self._target, min(whole, MEASURE.extended_probe_s), whole)[0] / rate
        )


def _setup_s(trial: Trial) -> float:
    return max(SEARCH.least_setup_s, trial.setup_s or 0)

"""What the trials so far imply: the likely front, and what is still to be confirmed."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from autotune.measure.confirm import confirming_probe, lacks_margin
from autotune.measure.drift import beyond_drift, drift, widened
from autotune.ranking.pareto import front_trials
from autotune.records import MEASURE, SEARCH, Trial
from autotune.study.spec import Study
from autotune.tuning.budget import hold_s


@dataclass(frozen=True)
class Standings:
    study: Study
    trials: Sequence[Trial]
    seconds_left: float
    reconfirmed: frozenset[int] = frozenset()  # these have had their one second confirmation

    @cached_property
    def drift(self) -> float | None:
        return drift(trial.probes for trial in self.trials)

    @property
    def headroom(self) -> float:
        return widened(self.study.target.headroom, self.drift)

    @cached_property
    def front(self) -> list[Trial]:
        """Return the front as it will be if every trial is confirmed, with the leader first."""
        return self._front_of(self.trials)

    @property
    def confirmed_front(self) -> list[Trial]:
        return self._front_of([trial for trial in self.trials if trial.status == "confirmed"])

    @property
    def unconfirmed(self) -> list[Trial]:
        """List the front's trials, and then the baseline, that still need a confirmation."""
        ordered = {trial.trial: trial for trial in (*self.front, *self.trials[:1])}
        return [t for t in ordered.values() if t.status == "measured" or self._is_due_again(t)]

    @property
    def waiting(self) -> list[Trial]:
        """List the trials to confirm now: once time is up, only one winner and the baseline."""
        has_winner = any(t.status == "confirmed" and not t.is_baseline for t in self.trials)
        is_over = self.seconds_left <= 0 and has_winner
        return [trial for trial in self.unconfirmed if trial.is_baseline or not is_over]

    def hold_s(self, trial: Trial) -> float:
        """Return the seconds that a trial's confirmation must last: 0 for all but the leader."""
        leads = bool(self.front) and self.front[0].trial == trial.trial
        return min(hold_s(self.study, trial), max(0.0, self.seconds_left)) if leads else 0.0

    def _is_due_again(self, trial: Trial) -> bool:
        """Say whether a confirmed trial now needs more margin, or leads after too brief a probe."""
        probe = confirming_probe(trial)
        if not probe or trial.trial in self.reconfirmed:
            return False
        has_time = self.seconds_left > MEASURE.repeat_time_factor * probe.seconds
        too_brief = probe.seconds < SEARCH.least_held_share * self.hold_s(trial)
        return has_time and (too_brief or lacks_margin(trial, self.headroom))

    def _front_of(self, trials: Sequence[Trial]) -> list[Trial]:
        # Confirming one after another on a drifting machine would only find the luckiest.
        kept = (1 - self.headroom) / beyond_drift(self.drift)
        return front_trials(trials, self.study.objectives, self.study.pick, 1 - kept)

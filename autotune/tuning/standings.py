"""What the trials so far imply: the front to be, and what is still to be confirmed."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from autotune.measure.confirm import confirming_probe, lacks_margin
from autotune.measure.drift import beyond_drift, drift, widened
from autotune.ranking.pareto import front_trials
from autotune.records.trial import Trial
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
        """The front as it will be if each trial is confirmed, with the leader first."""
        return self._front_of(self.trials)

    @property
    def confirmed_front(self) -> list[Trial]:
        return self._front_of([trial for trial in self.trials if trial.status == "confirmed"])

    @property
    def unconfirmed(self) -> list[Trial]:
        """The trials of the front, and then the baseline, that still need a confirmation."""
        ordered = {trial.trial: trial for trial in (*self.front, *self.trials[:1])}
        return [t for t in ordered.values() if t.status == "measured" or self._is_due_again(t)]

    @property
    def waiting(self) -> list[Trial]:
        """The trials to confirm now. Once time is up, that is only one winner and the baseline."""
        has_winner = any(t.status == "confirmed" and not t.is_baseline for t in self.trials)
        is_over = self.seconds_left <= 0 and has_winner
        return [trial for trial in self.unconfirmed if trial.is_baseline or not is_over]

    def hold_s(self, trial: Trial) -> float:
        """Return how long a confirmation must last: only the leader's is held, and in time."""
        leads = bool(self.front) and self.front[0].trial == trial.trial
        return min(hold_s(self.study, trial), max(0.0, self.seconds_left)) if leads else 0.0

    def _is_due_again(self, trial: Trial) -> bool:
        """Say whether a confirmed trial now needs more margin, or leads after too brief a probe."""
        probe = confirming_probe(trial)
        if not probe or trial.trial in self.reconfirmed or self.seconds_left <= 2 * probe.seconds:
            return False
        return lacks_margin(trial, self.headroom) or probe.seconds < self.hold_s(trial) / 2

    def _front_of(self, trials: Sequence[Trial]) -> list[Trial]:
        # Confirming one after another on a drifting machine would only find the luckiest.
        kept = (1 - self.headroom) / beyond_drift(self.drift)
        return front_trials(trials, self.study.objectives, self.study.pick, 1 - kept)

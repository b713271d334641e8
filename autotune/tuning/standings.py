"""What the trials so far imply: the likely front, and what is still to be compared or confirmed."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from autotune.measure.confirm import confirming_probe, lacks_margin
from autotune.measure.drift import beyond_drift, drift, widened
from autotune.measure.limit import estimate_limit, searched
from autotune.ranking.faults import is_faulty
from autotune.ranking.gains import reference
from autotune.ranking.pareto import covers, front_trials, point_of
from autotune.records import MEASURE, SEARCH, Trial
from autotune.records.objectives import OBJECTIVES
from autotune.study.spec import Study
from autotune.tuning.budget import before_proof_s


@dataclass(frozen=True)
class Standings:
    study: Study
    trials: Sequence[Trial]
    seconds_left: float
    reconfirmed: frozenset[int] = frozenset()  # these have had their one second confirmation

    @cached_property
    def drift(self) -> float | None:
        return drift(self.trials)

    @cached_property
    def headroom(self) -> float:
        """Return the margin below each limit. A soak that had to step down, through no fault of
        its config's, has shown what the machine calls for, and the others get the same."""
        sound = (
            t
            for t in self.trials
            if t.is_soaked and t.soak and t.soak.attempts > 1 and not is_faulty(t)
        )
        needed = (1 - (t.throughput_rps or 0) / (t.limit_rps or 1) for t in sound)
        usual = widened(self.study.target.headroom, self.trials)
        return max([usual, *(share for share in needed if share < usual + SEARCH.own_fault_share)])

    @cached_property
    def front(self) -> list[Trial]:
        """Return the front as it will be if every trial is confirmed, with the leader first."""
        return self._front_of(self.trials)

    @property
    def confirmed_front(self) -> list[Trial]:
        """Return the front of the confirmed trials. A short pass never overrules a soak: where one
        would win without a soak, it is left out."""
        confirmed = [trial for trial in self.trials if trial.status == "confirmed"]
        has_soak = any(trial.is_soaked for trial in confirmed)
        while (front := self._front_of(confirmed)) and has_soak and not front[0].is_soaked:
            confirmed.remove(front[0])
        return front

    @property
    def rivals(self) -> list[Trial]:
        """List the trials that are near enough to the leader to beat it, the nearest first.
        The best of each other variant goes ahead, since one reading may be all that it has had."""
        if not self.front:
            return []
        leader = self.front[0]
        others = [name for name in self.study.objectives if not OBJECTIVES[name].by_rate]
        reach = 1 + SEARCH.rival_share + SEARCH.rival_deviations * (self.drift or 0)
        near = [
            trial
            for trial in self.trials
            if trial is not leader
            and trial.feasible
            and (trial.limit_rps or 0) * reach >= (leader.limit_rps or 0)
            and (
                OBJECTIVES[self.study.pick].by_rate
                or covers(point_of(trial, 0), point_of(leader, 0), others)
            )
        ]
        near.sort(key=lambda trial: -(trial.limit_rps or 0))
        best = {trial.config.variants: trial for trial in (*reversed(near), leader)}
        near.sort(key=lambda trial: best[trial.config.variants] is not trial)
        return near[: SEARCH.most_rivals]

    @property
    def finalists(self) -> list[Trial]:
        """List the trials to compare: the leader, the baseline, the leader's rivals, the best on
        the baseline's variant, and the rest of the front."""
        if not self.front:
            return []
        leader = self.front[0]
        keeps_variant = leader.config.variants == self.trials[0].config.variants
        tuned = None if keeps_variant else reference(self.trials)
        wanted = (leader, self.trials[0], *self.rivals, tuned, *self.front)
        distinct = {trial.trial: trial for trial in wanted if trial and trial.feasible}
        return list(distinct.values())[: SEARCH.most_finalists]

    @property
    def unconfirmed(self) -> list[Trial]:
        """List the front's trials, and then the baseline, that still need a confirmation."""
        ordered = {trial.trial: trial for trial in (*self.front, *self.trials[:1])}
        return [t for t in ordered.values() if t.status == "measured" or self._is_due_again(t)]

    @property
    def waiting(self) -> list[Trial]:
        """List the trials to confirm now. Once time is up, those are one winner and the baseline;
        and the baseline alone, if soak after soak has failed."""
        confirmed = (trial for trial in self.trials if trial.status == "confirmed")
        has_winner = any(trial.is_soaked or not trial.is_baseline for trial in confirmed)
        overrun_s = 0 if has_winner else MEASURE.late_soaks * self.study.budget.soak_s
        is_over = self.seconds_left <= -overrun_s and (
            has_winner or any(t.soak for t in self.trials)
        )
        has_soak = any(trial.is_soaked for trial in self.trials)

        def fits(trial: Trial) -> bool:
            needed_s = self.soak_s(trial) + before_proof_s(trial)
            return not is_over and not (
                has_soak and self.soak_s(trial) and needed_s > self.seconds_left
            )

        return [trial for trial in self.unconfirmed if trial.is_baseline or fits(trial)]

    def soak_s(self, trial: Trial) -> float:
        """Return how long a trial must be soaked for: 0, unless it leads or is the last hope."""
        leads = bool(self.front) and self.front[0].trial == trial.trial
        soaks = [each.soak.passed for each in self.trials if each.soak]
        is_last_hope = trial.is_baseline and bool(soaks) and not any(soaks)
        is_wanted = (leads and not self._is_a_late_tie(trial)) or is_last_hope
        return self.study.budget.soak_s if is_wanted else 0.0

    def floor_rps(self, trial: Trial) -> float:
        """Return the rate under which a trial's soak should give way to the runner-up's."""
        others = self._front_of([other for other in self.trials if other.trial != trial.trial])
        has_given_way = any(other.soak and not other.soak.passed for other in self.trials)
        if not others or has_given_way or not OBJECTIVES[self.study.pick].by_rate:
            return 0.0
        hoped_rps = (others[0].limit_rps or 0) * (1 - self.headroom)
        return SEARCH.give_way_share * hoped_rps

    def _is_a_late_tie(self, trial: Trial) -> bool:
        """Say whether the baseline is only level with a soaked trial, with no time to soak it."""
        if not trial.is_baseline or self.seconds_left >= self.study.budget.soak_s:
            return False
        held = (t.throughput_rps or 0 for t in self.trials if t.is_soaked and t is not trial)
        hoped = (trial.limit_rps or 0) * (1 - self.headroom)
        return hoped < max(held, default=0) * (1 + SEARCH.settled_share)

    def _is_due_again(self, trial: Trial) -> bool:
        """Say whether a confirmed trial now needs more margin, or leads without a soak."""
        probe = confirming_probe(trial)
        if not probe or trial.trial in self.reconfirmed:
            return False
        if self.soak_s(trial) and not trial.is_soaked:
            return self.seconds_left > self.soak_s(trial) or not any(
                t.is_soaked for t in self.trials
            )
        has_time = self.seconds_left > MEASURE.repeat_time_factor * probe.seconds
        return has_time and lacks_margin(trial, self.headroom)

    @cached_property
    def _uncompared_share(self) -> float:
        """Return the share of its limit with which to rank a trial that was not compared. It is
        less where the machine was slower in the comparison than in the search, or drifts."""
        then = {
            t.trial: estimate_limit(searched(t.probes)).rps
            for t in self.trials
            if t.compared_limit_rps and t.feasible
        }
        moved = [
            (t.compared_limit_rps or 0) / then[t.trial] for t in self.trials if then.get(t.trial)
        ]
        return min(1.0, statistics.geometric_mean(moved or [1])) / beyond_drift(self.drift)

    def _front_of(self, trials: Sequence[Trial]) -> list[Trial]:
        def ranked(trial: Trial) -> Trial:
            if trial.compared_limit_rps or not trial.limit_rps:
                return trial
            return trial.model_copy(update={"limit_rps": trial.limit_rps * self._uncompared_share})

        study, numbered = self.study, {trial.trial: trial for trial in trials}
        front = front_trials(list(map(ranked, trials)), study.objectives, study.pick, self.headroom)
        return [numbered[trial.trial] for trial in front]

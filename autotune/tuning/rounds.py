"""Compares configs in interleaved rounds, so that the machine's drift touches them all alike."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from autotune.ranking.gains import gain, lasting_margin
from autotune.records import DEPLOYED, SEARCH, Decision, Trial, decided
from autotune.tuning.budget import visit_s


@dataclass(frozen=True)
class Rounds:
    most: int
    visit: Callable[[Trial, int], Trial]  # takes a trial's turn in a round, and stores it
    spare_s: Callable[[int], float]  # after so many rounds, the time that no later step needs
    drift: Callable[[], float | None]
    record: Callable[[Decision, Trial | None], None]
    note_lead: Callable[[Trial], None]  # after each round that could have changed the leader

    def compare(
        self, finalists: Sequence[Trial], anchors: set[int], rivals: set[int], first_round: int
    ) -> None:
        """Visit the finalists, round after round, until the leader and its gain are plain.

        The first finalist leads. The `anchors` are what it is set against, so they stay to the end,
        and the `rivals` may overtake it. Where time is short, the last finalists are left out.
        """
        left, rounds = affordable(finalists, self.spare_s(0)), 0
        contenders = {finalists[0].trial, *rivals}
        while rounds < self.most:
            if rounds and sum(map(visit_s, left)) > self.spare_s(rounds):
                return self.record(decided("no_time_to_compare", rounds=rounds), None)
            visited = self._round(left, rounds % len(left), first_round + rounds)
            left, rounds = [trial for trial in visited if trial.feasible], rounds + 1
            if len(left) < 2:
                return None
            leader = max(left, key=lambda trial: _mean_limit(trial, first_round))
            if sum(trial.trial in contenders for trial in visited) > 1:
                self.note_lead(leader)
            if rounds >= SEARCH.fewest_rounds:
                stays = anchors | {leader.trial}
                left = [t for t in left if t.trial in stays or self._may_win(t, leader)]
                if all(self._is_known(leader, t) for t in left if t is not leader):
                    break
        return self.record(decided("settled", rounds=rounds, leader=leader.trial), None)

    def _round(self, trials: list[Trial], turn: int, number: int) -> list[Trial]:
        """Visit each trial once, beginning at `turn`. Return them in the order given."""
        order = trials[turn:] + trials[:turn]
        numbers = ", ".join(str(trial.trial) for trial in order)
        self.record(decided("round", trials=numbers, round=number), None)
        visited = {trial.trial: self.visit(trial, number) for trial in order}
        return [visited[trial.trial] for trial in trials]

    def _is_known(self, leader: Trial, other: Trial) -> bool:
        """Say whether more rounds would tell little of a ratio. One that decides whether a deployed
        model is replaced must be known more closely, while it may yet be 1."""
        if (found := gain(leader, other, self.drift())) is None:
            return True
        low, high = found.interval
        is_open = DEPLOYED in (leader.trial, other.trial) and low <= 1 <= high
        share = SEARCH.least_rate_noise_share if is_open else SEARCH.settled_share
        lasting = SEARCH.lasting_error_factor * lasting_margin(leader, other, self.drift())
        return high / found.ratio <= max(1 + share, math.exp(lasting))

    def _may_win(self, trial: Trial, leader: Trial) -> bool:
        found = gain(trial, leader, self.drift())
        if found is None or found.interval[1] >= 1:
            return found is not None
        self.record(decided("clear_loser", share=found.interval[1], leader=leader.trial), trial)
        return False


def affordable(finalists: Sequence[Trial], seconds: float) -> list[Trial]:
    """Return the first finalists that the fewest rounds have time for, and at least two."""
    left = list(finalists)
    while len(left) > 2 and SEARCH.fewest_rounds * sum(map(visit_s, left)) > seconds:
        left.pop()
    return left


def _mean_limit(trial: Trial, first_round: int) -> float:
    limits = [visit.limit_rps for visit in trial.visits if visit.round >= first_round]
    return sum(limits) / len(limits)

"""Chooses a worker's next step from the state of the run. It changes nothing."""

from dataclasses import dataclass
from typing import Literal

from autotune.records import BASELINE, SEARCH, Config, Decision, Trial, decided
from autotune.search.sampler import GuidedSampler, Proposal
from autotune.store.lease import RunSnapshot
from autotune.tuning.budget import Budget
from autotune.tuning.standings import Standings


@dataclass(frozen=True)
class Step:
    action: Literal["measure", "stop_search", "compare", "confirm", "finish", "wait"]
    trial: Trial | None = None
    decision: Decision | None = None
    share_s: float = 0.0  # for each confirming probe


@dataclass(frozen=True)
class SearchState:
    sampler: GuidedSampler
    baseline: Config
    has_deployed: bool = False  # a deployed model is to be measured too, at the end
    failures_at_stop: int | None = None  # how many trials were infeasible when it last stopped
    compared: frozenset[int] = frozenset()  # the trials that this worker has set out to compare


def next_step(
    snapshot: RunSnapshot, standings: Standings, search: SearchState, budget: Budget
) -> Step:
    """Choose a worker's next step: search, compare the finalists, soak the leader, confirm the
    rest of the front and the baseline, and finish."""
    if snapshot.reserved:
        return Step("wait")
    if snapshot.orphans:
        return _measure(Proposal(snapshot.orphans[0], "taken_over"))
    if not (snapshot.trials or snapshot.in_hand):
        return _measure(Proposal(Trial(trial=BASELINE, config=search.baseline), "baseline"))
    # Copies of the leader stand in for the time that the deployed model will take.
    reserved = standings.front[:1] * SEARCH.deployed_confirmations if search.has_deployed else []
    # A config that fails its confirmation leaves a gap that another may fill.
    has_gap = search.failures_at_stop != snapshot.failures and not standings.waiting
    if search.failures_at_stop is None or has_gap:
        pending = [trial.config for trial in snapshot.unmeasured]
        proposal, stop = search.sampler.propose(snapshot.trials, pending), "converged"
        if proposal:
            is_new = all(t.config.answers != proposal.trial.config.answers for t in snapshot.trials)
            to_confirm = [*standings.unconfirmed, *reserved]
            if not (stop := budget.stop(snapshot.trials, to_confirm, len(pending), is_new) or ""):
                return _measure(proposal)
        leader = next(iter(standings.front), None)
        has_room = len(snapshot.trials) < standings.study.budget.trials and budget.left() > 0
        rebuilt = leader and search.sampler.rebuilt(leader.config, snapshot.trials)
        if rebuilt and has_room and not pending:
            return _measure(Proposal(Trial(trial=len(snapshot.trials), config=rebuilt), "rebuilt"))
        if not pending:
            return Step("stop_search", decision=decided(stop, seconds_left=round(budget.left())))
    if snapshot.unmeasured:
        return Step("wait")
    if _needs_comparison(standings, search):
        return Step("wait" if snapshot.in_hand else "compare")
    taken = {trial.trial for trial in snapshot.in_hand}
    if waiting := [trial for trial in standings.waiting if trial.trial not in taken]:
        return Step("confirm", waiting[0], share_s=budget.confirm_share([*waiting, *reserved]))
    return Step("wait" if snapshot.in_hand else "finish")


def _needs_comparison(standings: Standings, search: SearchState) -> bool:
    """Say whether the leader has yet to be compared. Past the time, only the first one is."""
    finalists = standings.finalists
    if not standings.study.budget.rounds or len(finalists) < 2:
        return False
    leader, is_first = finalists[0], not any(trial.visits for trial in standings.trials)
    is_new = not (leader.compared_limit_rps or leader.trial in search.compared)
    return is_new and leader.status == "measured" and (is_first or standings.seconds_left > 0)


def _measure(proposal: Proposal) -> Step:
    trial = proposal.trial
    why = decided(proposal.code, config=str(trial.config), predicted_rps=trial.predicted_limit_rps)
    return Step("measure", trial, why)

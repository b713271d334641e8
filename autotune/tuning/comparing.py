"""A run's second phase: sets finalists against each other, and against a deployed model."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from autotune.measure.drift import long_pairs, margin_of_doubt
from autotune.measure.findings import with_limit
from autotune.ranking.gains import paired_limits, twin_of
from autotune.records import DEPLOYED, SEARCH, Run, Trial, decided
from autotune.tuning.budget import setup_s, visit_s
from autotune.tuning.rounds import Rounds, affordable
from autotune.tuning.state import RunState


def compare(state: RunState, finalists: list[Trial], has_deployed: bool = False) -> None:
    """Compare trials in rounds, and rank those of the run by the limits that this gives."""
    standings = state.standings
    waiting = standings.unconfirmed
    to_prove = [*waiting, *waiting[:1] * has_deployed]
    leader, most = finalists[0], state.task.study.budget.rounds
    deployed_s = leader.seconds + 2 * most * visit_s(leader) if has_deployed else 0
    # The first rounds may take what the rest of the front could spare.
    least_s = state.budget.least_proofs_s(to_prove)
    kept_s = state.budget.proofs_s(to_prove) + deployed_s
    if has_deployed:  # a night's verdict matters more than a lesser config's place on the front
        finalists = affordable(finalists, state.budget.left() - least_s - deployed_s)

    def visit(trial: Trial, number: int) -> Trial:
        work = partial(state.runner(trial).visit, trial, number)
        return state.work_on(trial, work, release=False, comparing=True)

    def spare_s(rounds: int) -> float:
        return state.budget.left() - (least_s if rounds < SEARCH.fewest_rounds else kept_s)

    def drifted() -> float | None:
        return state.standings.drift

    rounds = Rounds(most, visit, spare_s, drifted, state.record, state.note_lead)
    first = 1 + max((each.round for trial in state.trials for each in trial.visits), default=0)
    given = state.trials[0].config.variants
    anchors = {
        t.trial
        for t in finalists
        if t.trial <= 0 or t.config.variants == given != leader.config.variants
    }
    rivals = [] if leader.trial == DEPLOYED else standings.rivals
    rounds.compare(finalists, anchors, {trial.trial for trial in rivals}, first)
    if leader.trial == DEPLOYED:  # the ranking is settled by now
        return
    _watch(state, leader.trial, kept_s)
    visited = [trial for trial in state.trials if trial.visits and trial.status == "measured"]
    limits = paired_limits(state.trials) if visited else {}
    for trial in visited:
        state.keep(with_limit(trial, limits[trial.trial]), release=False)


def _watch(state: RunState, number: int, kept_s: float) -> None:
    """Go on reading a trial's speed while the drift is in doubt, and more than `kept_s` is
    left. What stays in doubt is paid for in headroom."""
    for _ in range(SEARCH.most_watches):
        trial = next(each for each in state.trials if each.trial == number)
        doubt = margin_of_doubt(state.trials)
        reading_s = long_pairs(trial.speed) * trial.speed.pair_s if trial.speed else 0
        spare_s = state.budget.left() - kept_s - setup_s(trial) - reading_s
        if doubt < SEARCH.doubt_share or spare_s < 0 or not trial.feasible:
            return
        state.record(decided("watch", doubt=round(1 - math.exp(-doubt), 3)), trial)
        state.work_on(trial, partial(state.runner(trial).watch, trial), False, comparing=True)


def measure_deployed(state: RunState, find: Callable[[Run, Sequence[Trial]], Trial]) -> None:
    """Measure the deployed model, in turns with the trials that might replace it."""
    with state.budget.building():
        deployed = find(state.run, state.trials)
    twin = twin_of(deployed, state.trials) if deployed.trial == DEPLOYED else None
    if deployed.trial == DEPLOYED and deployed.feasible:
        deployed = deployed.but(speed=twin and twin.speed)
        measure = partial(state.runner(deployed).measure, deployed, True)
        deployed = state.work_on(deployed, measure, release=False)
    state.run, front = state.run.but(deployed=deployed), state.standings.confirmed_front
    passing = [trial for trial in front if trial.quality.verdict == "pass"]
    wanted = (*front[:1], *passing[:1], twin) if front else ()
    rivals = {t.trial: t for t in wanted if t and t.trial != deployed.trial}
    if rivals and deployed.feasible and state.task.study.budget.rounds:
        compare(state, [deployed, *rivals.values()])
    latest = (t for t in (*state.trials, state.run.deployed) if t and t.trial == deployed.trial)
    deployed = next(latest)
    if deployed.status == "measured":
        deployed = state.confirm(deployed)
    state.run = state.run.but(deployed=deployed)

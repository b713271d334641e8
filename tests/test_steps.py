"""`next_step`, as a table: the state of a run, and what a worker does next."""

from dataclasses import dataclass

import pytest

from autotune.records import Soak, Trial, Visit
from autotune.search.sampler import Proposal
from autotune.store.lease import RunSnapshot
from autotune.tuning.budget import Budget
from autotune.tuning.standings import Standings
from autotune.tuning.steps import SearchState, next_step
from tests import records
from tests.virtual.bench import FakeClock


def measured(number, rps, **keys):
    trial = records.trial(number, rps, **keys)
    return trial.but(status="measured", throughput_rps=None, seconds=10)


def confirmed(trial):
    return trial.but(status="confirmed", throughput_rps=trial.limit_rps * 0.92)


def compared(trial):
    visit = Visit(round=1, speed_rps=trial.limit_rps, limit_rps=trial.limit_rps, probed=True)
    probes = [records.probe(trial.limit_rps, estimate=trial.limit_rps)]
    return trial.but(probes=probes, visits=[visit], compared_limit_rps=trial.limit_rps)


def soaked(trial, passed=True):
    trial = compared(trial).but(soak=Soak(seconds=60, attempts=1, passed=passed))
    return confirmed(trial) if passed else trial.failed("target", "it stalls")


BASE, FAST, SMALL = measured(0, 100), measured(1, 400), measured(2, 200, memory=50)
SLOW, FAILED = measured(3, 150), FAST.failed("crash", "it died")
NEXT = Trial(trial=9, config=records.config(batch=64))
NEW_VARIANT = Trial(trial=9, config=records.config(precision="int8"))


@dataclass
class OneIdea:
    """A search that proposes one trial, or none."""

    idea: Trial | None

    def propose(self, trials, pending=()):
        return self.idea and Proposal(self.idea, "forecast")

    def rebuilt(self, leader, trials):
        return None


def step_for(
    trials=(), in_hand=(), orphans=(), finishing=False, idea=None, left_s=600, full=False, **search
):
    """Return the next step of a run that has ten minutes and five trials. Only a `full` one
    compares and soaks."""
    brief = {} if full else {"soak_seconds": 0, "rounds": 0}
    study, clock = records.study(budget={"minutes": 10, "trials": 5} | brief), FakeClock()
    budget = Budget(study, clock)
    clock.sleep(600 - left_s)
    snapshot = RunSnapshot(False, list(trials), list(in_hand), list(orphans), finishing)
    state = SearchState(OneIdea(idea), BASE.config, **search)
    return next_step(snapshot, Standings(study, trials, left_s), state, budget)


def case(name, action, trial=None, code=None, **state):
    return pytest.param(state, (action, trial and trial.trial, code), id=name)


STOPPED = {"failures_at_stop": 0}
FULL = STOPPED | {"full": True}
# BASE and FAST need 24 s to confirm, a burst 5 s and a trial 10 s. A deployed model needs 36 s.
TWO, THREE = [BASE, FAST], [BASE, FAST, SMALL]
FOUR = [*THREE, SLOW]
# fmt: off
TABLE = [
    case("the baseline is first", "measure", BASE, "baseline", idea=NEXT),
    case("even past the time", "measure", BASE, "baseline", left_s=-9),
    case("an orphan is before the baseline", "measure", FAST, "taken_over", orphans=[FAST]),
    case("an orphan is taken after a stop", "measure", SMALL, "taken_over",
         trials=TWO, orphans=[SMALL], left_s=-9, **STOPPED),
    case("another worker is finishing", "wait", orphans=[FAST], finishing=True),
    case("a proposal", "measure", NEXT, "forecast", trials=TWO, idea=NEXT),
    case("beside another's baseline", "measure", NEXT, "forecast", in_hand=[BASE], idea=NEXT),
    case("another's trial may reopen the search", "wait", trials=TWO, in_hand=[SMALL]),
    case("converged", "stop_search", None, "converged", trials=TWO),
    case("room for a last trial", "measure", NEXT, "forecast", trials=FOUR, idea=NEXT),
    case("no room", "stop_search", None, "trials", trials=[*FOUR, measured(4, 9)], idea=NEXT),
    case("another has the last trial", "wait", trials=FOUR, in_hand=[measured(4, 9)], idea=NEXT),
    case("just time", "measure", NEXT, "forecast", trials=TWO, idea=NEXT, left_s=40),
    case("no time", "stop_search", None, "minutes", trials=TWO, idea=NEXT, left_s=38),
    case("a new variant may use half the reserve", "measure", NEW_VARIANT, "forecast",
         trials=TWO, idea=NEW_VARIANT, left_s=25),
    case("time is kept for a deployed model", "stop_search", None, "minutes",
         trials=TWO, idea=NEXT, left_s=57, has_deployed=True),
    case("a baseline needs a rival", "measure", NEXT, "forecast",
         trials=[BASE], idea=NEXT, left_s=-9),
    case("the leader is confirmed first", "confirm", FAST, trials=FOUR, idea=NEXT, **STOPPED),
    case("then the front", "confirm", SMALL, trials=[BASE, confirmed(FAST), SMALL], **STOPPED),
    case("then the baseline", "confirm", BASE, trials=[BASE, confirmed(FAST), SLOW], **STOPPED),
    case("another confirms the leader", "confirm", SMALL, trials=THREE, in_hand=[FAST], **STOPPED),
    case("all is measured before confirming", "wait", trials=TWO, in_hand=[SMALL], **STOPPED),
    case("others confirm the rest", "wait", trials=TWO, in_hand=TWO, **STOPPED),
    case("after a failed confirmation, the runner-up is next", "confirm", SLOW,
         trials=[BASE, FAILED, SLOW], idea=NEXT, **STOPPED),
    case("and then the search reopens", "measure", NEXT, "forecast",
         trials=[confirmed(BASE), FAILED, confirmed(SLOW)], idea=NEXT, **STOPPED),
    case("or stops again", "stop_search", None, "converged",
         trials=[confirmed(BASE), FAILED], **STOPPED),
    case("a failure from before the stop reopens nothing", "finish",
         trials=[confirmed(BASE), FAILED], idea=NEXT, failures_at_stop=1),
    case("past the time, a winner", "confirm", FAST, trials=THREE, left_s=-9, **STOPPED),
    case("past the time, the baseline and not the front", "confirm", BASE,
         trials=[BASE, confirmed(FAST), SMALL], left_s=-9, **STOPPED),
    case("past the time, the rest stay unconfirmed", "finish",
         trials=[confirmed(BASE), confirmed(FAST), SMALL], left_s=-9, **STOPPED),
    case("finish", "finish", trials=[*map(confirmed, THREE), SLOW], idea=NEXT, **STOPPED),
    case("time is kept to compare and to soak", "stop_search", None, "minutes",
         trials=TWO, idea=NEXT, left_s=80, full=True),
    case("the finalists are compared", "compare", trials=THREE, **FULL),
    case("by one worker, alone", "wait", trials=TWO, in_hand=[BASE], **FULL),
    case("the baseline alone is not", "confirm", BASE, trials=[BASE], **FULL),
    case("then the leader is soaked", "confirm", FAST, trials=[*map(compared, THREE)], **FULL),
    case("after a failed soak, the next leader is compared", "compare",
         trials=[compared(BASE), soaked(FAST, False), SLOW], **FULL),
    case("or soaked at once, past the time", "confirm", SLOW,
         trials=[compared(BASE), soaked(FAST, False), SLOW], left_s=-9, **FULL),
    case("long past the time, only the baseline is left", "confirm", BASE,
         trials=[compared(BASE), soaked(FAST, False), SLOW], left_s=-121, **FULL),
    case("finish after the soak", "finish",
         trials=[confirmed(compared(BASE)), soaked(FAST)], **FULL),
]
# fmt: on


@pytest.mark.parametrize(("state", "expected"), TABLE)
def test_the_next_step(state, expected):
    step = step_for(**state)
    trial, decision = step.trial and step.trial.trial, step.decision
    assert (step.action, trial, decision and decision.code) == expected


@pytest.mark.parametrize(
    ("left_s", "has_deployed", "share_s"), [(409, False, 100), (579, True, 40), (-9, False, 2)]
)
def test_confirmations_share_the_time_that_is_left(left_s, has_deployed, share_s):
    # Each has 2 s to load, and two probes.
    step = step_for(TWO, left_s=left_s, has_deployed=has_deployed, **STOPPED)
    assert step.share_s == pytest.approx(share_s, rel=0.001)


def test_a_decision_has_its_figures():
    step = step_for(TWO, idea=NEXT.but(predicted_limit_rps=512.5))
    assert step.decision.figures == {"config": str(NEXT.config), "predicted_rps": 512.5}
    assert step_for(TWO, idea=NEXT, left_s=20).decision.figures == {"seconds_left": 20}

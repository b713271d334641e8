from hypothesis import given
from hypothesis import strategies as st

from autotune.ranking.pareto import covers, dominates, front_trials, point_of
from tests.records import trial

OBJECTIVES = ("throughput", "quality", "memory")


def front(*trials, pick="throughput"):
    return [entry.trial for entry in front_trials(trials, OBJECTIVES, pick, 0.08)]


def test_trade_offs_stay_and_the_dominated_go():
    fast, small, exact = trial(0, 300, 200, -0.005), trial(1, 150, 100, -0.005), trial(2, 100, 300)
    assert front(small, exact, fast, trial(3, 140, 250, -0.005)) == [0, 1, 2]
    assert front(small, exact, fast, pick="memory")[0] == 1
    assert front(small, exact, fast, pick="quality")[0] == 2


def test_an_infeasible_trial_neither_joins_nor_dominates():
    assert front(trial(0, 900).failed("batching", "wrong"), trial(1, 100)) == [1]


def test_ties_go_to_quality_then_memory_then_fewer_instances():
    assert front(trial(0, 101, 100, -0.005), trial(1, 100, 200))[0] == 1
    assert front(trial(0, 101, 200), trial(1, 100, 100)) == [1]
    assert front(trial(0, 101, 101, instances=2), trial(1, 100, 100, instances=1)) == [1]


def test_an_advantage_within_noise_earns_no_place():
    assert front(trial(0, 300, 101), trial(1, 100, 100)) == [0]


def test_a_doubtful_config_does_not_crowd_out_a_sure_one():
    doubtful = trial(0, 300, 100, -0.004, margin=0.02, verdict="inconclusive")
    assert front(doubtful, trial(1, 100, 200)) == [0, 1]


figures = st.tuples(st.integers(90, 110), st.integers(90, 110), st.sampled_from([0, -0.001, -0.01]))


@given(st.lists(figures, min_size=1, max_size=12), st.randoms())
def test_the_front_is_optimal_complete_and_free_of_order(rows, random):
    trials = [trial(number, *row, margin=0.004) for number, row in enumerate(rows)]
    kept = front(*trials)
    assert front(*random.sample(trials, len(trials))) == kept
    points = [point_of(entry, 0.08) for entry in trials]
    for number, point in enumerate(points):
        if any(dominates(other, point, OBJECTIVES) for other in points):
            assert number not in kept
        else:
            assert any(covers(points[entry], point, OBJECTIVES) for entry in kept)

"""Ratios from interleaved rounds, on made-up visits."""

import pytest

from autotune.ranking.gains import gain, gains, paired_limits
from autotune.records import Visit
from autotune.report.text import gain_figure, gain_words
from tests import records

MACHINE = (1.0, 0.6, 1.3)  # its speed in each round


def visited(number, rps, speeds=MACHINE, **knobs):
    visits = [
        Visit(round=place, speed_rps=rps * speed, limit_rps=rps * speed, probed=True)
        for place, speed in enumerate(speeds, 1)
    ]
    return records.trial(number, rps, **knobs).but(visits=visits, limited_by="target")


def test_the_machines_speed_cancels_in_a_ratio():
    found = gain(visited(1, 300), visited(0, 100), drift=0)
    assert (found.ratio, found.rounds) == (3, 3)
    assert gain_words(found) == "3.00x (95% interval 2.81 to 3.21)"


def test_an_interval_widens_with_drift_with_scatter_and_with_fewer_rounds():
    def width(speeds=MACHINE, drift=0):
        low, high = gain(visited(1, 300, speeds), visited(0, 100), drift).interval
        return high / low

    assert width() < min(width(drift=0.1), width((1.2, 0.5, 1.3)), width(MACHINE[:1]))


def test_a_trial_that_left_early_is_ranked_at_the_same_speed_as_the_rest():
    limits = paired_limits([visited(0, 100), visited(1, 90, MACHINE[:1])])
    assert limits[1] / limits[0] == pytest.approx(0.9, abs=0.001)


@pytest.mark.parametrize("cause", ["client", "budget"])
def test_there_is_no_gain_over_a_lower_bound(cause):
    fast, slow = visited(1, 300), visited(0, 100)
    assert gain(fast, slow.but(limited_by=cause), 0) is None
    assert gain_words(gain(fast.but(limited_by=cause), slow, 0)) == "at least 2.81x"
    of_the_first_release = records.run(baseline=slow.but(limited_by=cause), front=[fast])
    assert gain_figure(fast, of_the_first_release) == "-"


def test_the_gains_from_knobs_and_from_precision_are_told_apart():
    trials = [visited(0, 100), visited(1, 600, precision="int8"), visited(2, 200)]
    found = gains(trials[1], trials, None, 0)
    assert [each.ratio for each in (found.total, found.serving, found.precision)] == [6, 2, 3]
    assert found.reference == 2

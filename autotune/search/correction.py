"""A Gaussian process that learns, from the trials, what the search's prior leaves out.

Its kernel is fixed. One that was fitted to a few trials would decide that a setting is of no use,
and so never find two that gain only together. Only its height grows, when the trials surprise it.
With nothing to fit it is two linear solves, where importing scikit-learn's doubles the start-up.
"""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
from scipy.spatial.distance import cdist

from autotune.records import SEARCH, Config
from autotune.study.arrays import Array

Feature = tuple[str, str, str]  # its group, its model, and its name there
# The distance over which each group's effect changes: in doublings, or for a setting in values.
LENGTHS = {"batch": 2.0, "delay": 3.0, "instances": 1.0, "setting": 0.6, "variant": 0.7}
LEVEL_DEVIATION = 3.0  # leaves the mean to the trials


@cache
def _features(config: Config) -> dict[Feature, float]:
    found: dict[Feature, float] = {}
    for name, part in config.parts.items():
        found |= {
            ("batch", name, ""): math.log2(part.largest_batch),
            ("delay", name, ""): math.log2(1 + part.queue_delay_us / 1e3),
            ("instances", name, ""): math.log2(part.instance_count),
            ("instances", name, "threads"): math.log2(part.threads_per_instance or 1),
            ("variant", name, part.label): math.sqrt(0.5),
        }
        found |= {("setting", name, f"{k} {v}"): math.sqrt(0.5) for k, v in part.settings.items()}
    return found


def _covariance(first: Array, second: Array, groups: Array, deviations: dict[str, float]) -> Array:
    """Return the covariance of two tables of features, whose columns are in those groups. It is a
    sum of effects: one for each group, and a small one of all together."""
    distances = {
        group: cdist(first[:, groups == group], second[:, groups == group], "sqeuclidean") / size**2
        for group, size in LENGTHS.items()
    }
    distances["together"] = sum(distances.values())
    return np.asarray(sum(sd**2 * np.exp(-distances[name] / 2) for name, sd in deviations.items()))


def corrections(
    measured: Sequence[Config],
    errors: Sequence[float],
    noises: Sequence[float],
    is_earlier: Sequence[bool],
    wanted: Sequence[Config],
    deviations: dict[str, float],
) -> tuple[Array, Array]:
    """Return the mean and the deviation of log(limit / prior) for each wanted config.

    `errors` are those logs for the measured configs, and `noises` their deviations. Trials of
    earlier runs may all be off by one factor.
    """
    rows = [_features(config) for config in (*measured, *wanted)]
    columns, count = sorted({feature for row in rows for feature in row}), len(measured)
    table = np.array([[row.get(feature, 0.0) for feature in columns] for row in rows])
    knobs = _covariance(table, table[:count], np.array([each[0] for each in columns]), deviations)
    earlier = np.append(is_earlier, [False] * len(wanted))
    shift = SEARCH.earlier_run_deviation**2 if any(is_earlier) and not all(is_earlier) else 0
    level = LEVEL_DEVIATION**2 + shift * np.equal.outer(earlier, is_earlier)
    centred, noise = np.subtract(errors, centre := np.mean(errors)), np.diag(np.square(noises))
    surprise = centred @ np.linalg.solve((level + knobs)[:count] + noise, centred)
    height = max(1.0, surprise / max(1, count - 1))
    known, asked = np.split(level + height * knobs, [count])
    weights = np.linalg.solve(known + noise, asked.T).T
    own = LEVEL_DEVIATION**2 + shift + height * sum(sd**2 for sd in deviations.values())
    return centre + weights @ centred, np.sqrt(np.maximum(0, own - (weights * asked).sum(axis=1)))

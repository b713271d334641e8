"""A Gaussian process that learns, from the trials, what the search's prior leaves out.

Its kernel is fixed. One that was fitted to a few trials would decide that a setting is of no use,
and so never find two that gain only together. Only its height grows, when the trials surprise it.
"""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, Kernel

from autotune.records import SEARCH, Config
from autotune.study.arrays import Array

Feature = tuple[str, str, str]  # its group, its model, and its name there
# The distance over which each group's effect changes: in doublings, or for a setting in values.
LENGTHS = {"batch": 2.0, "delay": 3.0, "instances": 1.0, "setting": 0.6, "variant": 0.7}
IGNORED = 1e9  # a length at which a feature makes no difference
EARLIER: Feature = ("earlier", "", "")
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


def _kernel(columns: Sequence[Feature], deviations: dict[str, float]) -> Kernel:
    """Return a sum of effects: one for each group of features, and a small one of all together."""

    def effect(deviation: float, lengths: dict[str, float]) -> Kernel:
        scales = [lengths.get(group, IGNORED) for group, _, _ in columns]
        return ConstantKernel(deviation**2) * RBF(scales)

    kernel = effect(deviations["together"], LENGTHS)
    for group in deviations.keys() & LENGTHS.keys():
        kernel += effect(deviations[group], {group: LENGTHS[group]})
    return kernel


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
    columns = [*sorted({feature for row in rows for feature in row}), EARLIER]
    table = np.array([[row.get(feature, 0.0) for feature in columns] for row in rows])
    known, asked = table[: len(measured)], table[len(measured) :]
    knobs, noise = _kernel(columns, deviations), np.square(noises)
    level = ConstantKernel(LEVEL_DEVIATION**2)
    if any(is_earlier) and not all(is_earlier):
        known[:, -1] = is_earlier
        level += ConstantKernel(SEARCH.earlier_run_deviation**2) * RBF(
            [IGNORED] * (len(columns) - 1) + [0.1]
        )
    centred = np.subtract(errors, centre := np.mean(errors))

    def fitted(height: float) -> GaussianProcessRegressor:
        kernel = level + ConstantKernel(height) * knobs
        return GaussianProcessRegressor(kernel, alpha=noise, optimizer=None).fit(known, centred)

    process = fitted(1.0)
    surprise = float(centred @ process.alpha_) / max(1, len(measured) - 1)
    mean, deviation = (fitted(surprise) if surprise > 1 else process).predict(
        asked, return_std=True
    )
    return mean + centre, deviation

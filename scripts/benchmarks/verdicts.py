"""Simulates how often a variant passes a bar of 1%, on samples of a task whose truth is known."""

import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from autotune.quality.tally import Mean, Tally
from autotune.quality.verdict import MetricFailed, compare, score
from scripts.benchmarks.verdict_tasks import TASKS
from tests.judging import judge_of

FAULTS = ("rare", "repeated", "grouped")
ROWS = (10, 50, 160, 300, 500, 1000, 3000, 5000)
REPEATS, GROUP = 20, 10  # how often each row is there; and the rows of a group, which fail together


class Simulation:
    """Draws samples from a population on which a worse variant loses twice the bar, by being
    useless on a few rows and the baseline on all others. That is the hardest loss to see."""

    def __init__(self, name: str, population: int = 40_000, seed: int = 0) -> None:
        self._random = np.random.default_rng([seed, list(TASKS).index(name)])
        with tempfile.TemporaryDirectory() as folder:
            self._task = task = TASKS[name](population, self._random, Path(folder))
            self._judge = judge_of(task.metric, task.baseline, task.labels, **task.more)
        self._population, self._baseline = population, self._tally(task.baseline.outputs["y"])
        self._sound = self._tally(task.sound)
        before = score(self._judge.metric, self._baseline)
        twice, ruined = 2 * self._judge.evaluation.spec.max_drop.allowed(before), population // 50
        for _ in range(3):  # the loss is about in proportion to the rows that are ruined
            self._worse = self._with_ruined(ruined)
            self.bars_lost = 2 * abs(score(self._judge.metric, self._worse) - before) / twice
            ruined = round(ruined * 2 / self.bars_lost)

    def _tally(self, outputs: np.ndarray) -> Tally:
        scoring, baseline = self._judge.scorings[0], self._task.baseline
        ours = replace(baseline, outputs=dict.fromkeys(baseline.outputs, outputs))
        return scoring.tally(ours, baseline, scoring.labels)

    def _with_ruined(self, items: int) -> Tally:
        """Ruin the first items, so that a group of neighbours mostly fails together."""
        outputs, rows = (
            self._task.baseline.outputs["y"].copy(),
            items * self._task.rows_for_each_item,
        )
        outputs[:rows] = self._task.ruined[:rows]
        return self._tally(outputs)

    @property
    def is_quick(self) -> bool:
        """Say whether the metric is a mean, whose interval needs no resampling."""
        return isinstance(self._baseline.score, Mean)

    def pass_rate(self, kind: str, rows: int, draws: int) -> float:
        """Return the share of samples that pass. `kind` is one of FAULTS, or "sound"."""
        pair = self._sound if kind == "sound" else self._worse, self._baseline
        bar, passed = self._judge.evaluation.spec.max_drop, 0
        for _ in range(draws):
            items, units = self._sample(kind, max(1, rows // self._task.rows_for_each_item))
            try:
                judged = partial(compare, self._judge.metric, pair, items, units, bar)
                # A delta beyond the bar fails, whatever its interval, which takes most of the time.
                passed += judged(is_exact=True).verdict != "fail" and judged().verdict == "pass"
            except MetricFailed:  # such a study is refused
                continue
        return passed / draws

    def _sample(self, kind: str, count: int) -> tuple[np.ndarray, np.ndarray]:
        size = {"repeated": REPEATS, "grouped": GROUP}.get(kind, 1)
        units, stride = np.arange(count) // size, GROUP if kind == "grouped" else 1
        firsts = stride * self._random.choice(self._population // stride, units[-1] + 1, False)
        return firsts[units] + np.arange(count) % stride, units

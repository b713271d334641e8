"""Optuna's view of a run: a constrained, multi-objective study of the trials measured so far.

The study is rebuilt from the journal for each choice. So it is right after a resume, and after a
confirmation has changed a trial's figures, and it never holds a prediction.
"""

from collections.abc import Iterator, Sequence

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from autotune.search.menu import KNOBS
from autotune.search.pareto import point_of
from autotune.search.space import Space
from autotune.study.words import Config, Trial

STARTUP_TRIALS = 4


def proposals(
    space: Space, trials: Sequence[Trial], objectives: Sequence[str], headroom: float, seed: int
) -> Iterator[Config]:
    """TPE's suggestions, without end. They may repeat each other, and what has been measured."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    labels = [variant.label for variant in space.variants]
    # A knob is a position in its sorted values, so that TPE knows which are neighbours.
    distributions: dict[str, BaseDistribution] = {
        "variant": CategoricalDistribution(labels),
        **{
            name: IntDistribution(
                0, max(len(menu.knobs[name]) for menu in space.menus.values()) - 1
            )
            for name in KNOBS
        },
    }
    sampler = optuna.samplers.TPESampler(seed=seed + len(trials), n_startup_trials=STARTUP_TRIALS)
    study = optuna.create_study(directions=["maximize"] * len(objectives), sampler=sampler)
    for trial in trials:
        if trial.config.label not in labels:
            continue
        position = dict(zip(KNOBS, space.position(trial.config), strict=True))
        study.enqueue_trial({"variant": trial.config.label} | position)
        told = study.ask(distributions)
        # TPE would ignore a failed trial, and propose its like again. An infeasible one it avoids.
        told.set_constraint("infeasible", float(not trial.feasible))
        measured = point_of(trial, headroom).values
        study.tell(told, [measured[name] for name in objectives])

    while True:
        asked = study.ask(distributions).params
        variant = space.variants[labels.index(asked["variant"])]
        yield space.at(variant, [asked[name] for name in KNOBS])

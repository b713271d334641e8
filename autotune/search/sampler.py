"""Optuna's view of a run: a constrained, multi-objective study of the trials measured so far.

The study is rebuilt from the journal for each choice. So it is right after a resume, and after a
confirmation has changed a trial's figures, and it never holds a prediction.
"""

from collections.abc import Iterator, Mapping, Sequence

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from autotune.ranking.pareto import point_of
from autotune.records.config import Config
from autotune.records.policy import SEARCH
from autotune.records.trial import Trial
from autotune.search.choices import SIMULATED
from autotune.search.space import Space


def proposals(
    parts: Mapping[str, Space],
    trials: Sequence[Trial],
    objectives: Sequence[str],
    headroom: float,
    seed: int,
    like: Config | None = None,
) -> Iterator[dict[str, Config]]:
    """Yield TPE's suggestions for each model, without end, with the settings of `like`. They may
    repeat each other, and what has been measured."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    variants = {name: {v.label: v for v in space.variants} for name, space in parts.items()}
    distributions: dict[str, BaseDistribution] = {}
    for name, space in parts.items():
        distributions[f"{name}variant"] = CategoricalDistribution(list(variants[name]))
        # A knob is a position in its sorted values, so that TPE knows which are neighbours.
        for knob in SIMULATED:
            most = max(len(choices.knobs[knob]) for choices in space.by_variant.values())
            distributions[name + knob] = IntDistribution(0, most - 1)
    sampler = optuna.samplers.TPESampler(
        seed=seed + len(trials), n_startup_trials=SEARCH.startup_trials
    )
    study = optuna.create_study(directions=["maximize"] * len(objectives), sampler=sampler)
    for trial in trials:
        own = trial.config.parts
        if any(part.label not in variants[name] for name, part in own.items()):
            continue
        study.enqueue_trial(
            {
                name + key: value
                for name, part in own.items()
                for key, value in zip(
                    ("variant", *SIMULATED), (part.label, *parts[name].position(part)), strict=True
                )
            }
        )
        told = study.ask(distributions)
        # TPE would ignore a failed trial, and propose its like again. An infeasible one it avoids.
        told.set_constraint("infeasible", float(not trial.feasible))
        measured = point_of(trial, headroom).values
        study.tell(told, [measured[name] for name in objectives])
    while True:
        asked = study.ask(distributions).params
        yield {
            name: space.at(
                variants[name][asked[f"{name}variant"]],
                [asked[name + knob] for knob in SIMULATED],
                like and like.parts[name],
            )
            for name, space in parts.items()
        }

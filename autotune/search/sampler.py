"""Optuna's view of a run: a constrained, multi-objective study of the trials measured so far.

The study is rebuilt from the journal for each choice. So it is right after a resume, and after a
confirmation has changed a trial's figures, and it never holds a prediction.
"""

from collections.abc import Iterator, Mapping, Sequence

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from autotune.ranking.pareto import point_of
from autotune.records import SEARCH, Config, Trial
from autotune.search.choices import SIMULATED
from autotune.search.space import Space
from autotune.study.spec import Study


def proposals(
    parts: Mapping[str, Space], trials: Sequence[Trial], study: Study, like: Config | None = None
) -> Iterator[dict[str, Config]]:
    """Yield the configs that Optuna's TPE suggests for each model, with the settings of `like`.
    They may repeat each other, and what has been measured."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    variants = {name: {v.label: v for v in space.variants} for name, space in parts.items()}
    distributions: dict[str, BaseDistribution] = {}
    for name, space in parts.items():
        distributions[f"{name}variant"] = CategoricalDistribution(list(variants[name]))
        # A knob is a position in its sorted values, so that TPE knows which are neighbours.
        for knob in SIMULATED:
            most = max(len(choices.knobs[knob]) for choices in space.by_variant.values())
            distributions[name + knob] = IntDistribution(0, most - 1)
    seed = study.seed + len(trials)
    sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=SEARCH.startup_trials)
    tpe = optuna.create_study(directions=["maximize"] * len(study.objectives), sampler=sampler)
    for trial in trials:
        own = trial.config.parts
        if any(part.label not in variants[name] for name, part in own.items()):
            continue
        chosen: dict[str, object] = {f"{name}variant": part.label for name, part in own.items()}
        for name, part in own.items():
            position = zip(SIMULATED, parts[name].position(part), strict=True)
            chosen |= {name + knob: index for knob, index in position}
        tpe.enqueue_trial(chosen)
        told = tpe.ask(distributions)
        # TPE would ignore a failed trial, and propose its like again. An infeasible one it avoids.
        told.set_constraint("infeasible", float(not trial.feasible))
        measured = point_of(trial, study.target.headroom).values
        tpe.tell(told, [measured[name] for name in study.objectives])
    for _ in range(SEARCH.most_draws):
        asked, drawn = tpe.ask(distributions).params, {}
        for name, space in parts.items():
            variant = variants[name][asked[f"{name}variant"]]
            indices = [asked[name + knob] for knob in SIMULATED]
            drawn[name] = space.at(variant, indices, like and like.parts[name])
        yield drawn

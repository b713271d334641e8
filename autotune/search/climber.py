"""Chooses the next config by measurement alone, for what the simulation does not model: several
models together, sequences and streams.

1. The last run's front goes first, and then every model at its largest batch and most instances.
2. Each other variant of each model takes its place in the best config so far.
3. One knob of the best config moves one step, those of its bottleneck first.
4. Optuna's proposals are measured, until several in a row have added nothing.
"""

from collections.abc import Iterator, Sequence
from itertools import chain

from autotune.ranking.pareto import front_trials, point_of, rate_to_beat
from autotune.records import MAIN, SEARCH, Config, Trial
from autotune.search.joint import JointSpace
from autotune.search.openings import is_open, opening
from autotune.search.sampler import proposals
from autotune.search.searcher import Proposal
from autotune.search.space import Space
from autotune.study.spec import Study


class Climber:
    def __init__(self, space: Space, study: Study, last_front: Sequence[Config] = ()) -> None:
        self._space, self._study = JointSpace(space), study
        self._own_name = space.name
        self._last_front = [
            self._space.join({n: self._space.parts[n].nearest(p) for n, p in config.parts.items()})
            for config in last_front
            if self._space.holds(config)
        ]

    def propose(self, trials: Sequence[Trial], pending: Sequence[Config] = ()) -> Proposal | None:
        if not all(part.by_variant for part in self._space.parts.values()):
            return None
        configs = chain(self._planned(trials), () if pending else self._drawn(trials))
        config = next((c for c in configs if is_open(c, trials) and c not in pending), None)
        return Proposal(Trial(trial=len(trials), config=config), "climb") if config else None

    def rate_to_beat(self, trial: Trial, trials: Sequence[Trial]) -> float:
        measured = [point_of(t.but(throughput_rps=None), 0) for t in trials if t.feasible]
        return rate_to_beat(point_of(trial, 0), measured, self._study.objectives)

    def untried(self, trials: Sequence[Trial]) -> list[Config]:
        return list(dict.fromkeys(c for c in self._planned(trials) if is_open(c, trials)))

    def _best(self, trials: Sequence[Trial]) -> Trial | None:
        limits = [trial.but(throughput_rps=None) for trial in trials]
        return next(iter(front_trials(limits, self._study.objectives, self._study.pick, 0)), None)

    def _planned(self, trials: Sequence[Trial]) -> Iterator[Config]:
        space, best = self._space, self._best(trials)
        yield from self._last_front
        opened = space.join({name: _opening(part) for name, part in space.parts.items()})
        yield opened
        start = best.config if best and space.holds(best.config) else opened
        tuned = start if best and not best.is_baseline else opened  # the baseline may set no knob
        seen = {(name, part.variant) for t in trials for name, part in t.config.parts.items()}
        for name, part in space.parts.items():
            for variant in (v for v in part.variants if (name, v) not in seen):
                like = tuned.parts[name].but(**dict(variant))
                yield space.moved(tuned, name, part.nearest(like))
        slowest = best.bottleneck if best and best.bottleneck != self._own_name else MAIN
        for name in sorted(space.parts, key=lambda name: name != slowest):
            yield from space.neighbours(start, name)

    def _drawn(self, trials: Sequence[Trial]) -> Iterator[Config]:
        best, planned = self._best(trials), set(self._planned(trials))
        since = [trial for trial in trials if trial.trial > (best.trial if best else 0)]
        if sum(trial.config not in planned for trial in since) < SEARCH.climb_patience_trials:
            drawn = proposals(self._space.parts, trials, self._study, best.config if best else None)
            yield from map(self._space.join, drawn)


def _opening(space: Space) -> Config:
    """Choose the first config to try for a model, on its given variant if the space has that."""
    given = space.baseline.variant
    variant = given if given in space.by_variant else space.variants[0]
    candidates = [config for config in space.configs() if config.variant == variant]
    return opening(candidates, [], 0 if variant.on_gpu else space.cores) or candidates[0]

"""The parts of the virtual benchmark. Each runs one model on many seeds, and sums the runs up."""

import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from statistics import mean, median

import optuna

from autotune.ranking.comparison import compare_runs
from autotune.search.joint import JointSpace
from tests.virtual.catalogue import MODELS, UNSEEN
from tests.virtual.model import VirtualModel
from tests.virtual.runs import VirtualRun, tune, without_optuna_tables
from tests.virtual.space import baseline_of, space_of
from tests.virtual.truth import best_config, best_limit, true_limit, wandering_limit

EVERY = MODELS | UNSEEN
NEAR_BEST = 0.95
WANDERING = 0.1  # the standard deviation of the machine's speed
SLOWER = 1.15
UNCHANGED, CAUGHT = "unchanged is a regression", "15% slower is caught"
MOST_ASKS = 200
SEED_STRIDE, NIGHT_STRIDE = 1000, 100_000
Figures = dict[str, float]
Measured = dict[str, dict[str, list[Figures]]]  # by part and by model, each seed's figures


@dataclass(frozen=True)
class Part:
    title: str
    one_run: Callable[[VirtualModel, int, Path], Figures]
    columns: dict[str, Callable[[list[float]], str]]  # how each figure is summed up

    def runs(self, name: str, seeds: int) -> list[Figures]:
        """Each model has seeds of its own, so that no two runs meet the same machine."""
        found, first = [], SEED_STRIDE * (1 + list(EVERY).index(name))
        for seed in range(first, first + seeds):
            with tempfile.TemporaryDirectory() as folder, without_optuna_tables():
                found.append(self.one_run(EVERY[name], seed, Path(folder)))
        return found

    def cells(self, runs: list[Figures]) -> list[str]:
        known = {name: [run[name] for run in runs if name in run] for name in self.columns}
        return [self.columns[name](values) if values else "-" for name, values in known.items()]


def count(values: list[float]) -> str:
    return f"{sum(values):g} of {len(values)}"


def middle(values: list[float]) -> str:
    return f"{median(values):.0f}"


def share(values: list[float]) -> str:
    return f"{median(values):.0%}"


def trials(values: list[float]) -> str:
    """Return the mean over the runs that got there, and how many never did."""
    reached = [value for value in values if value < math.inf]
    never = f"; never in {len(values) - len(reached)}" if len(reached) < len(values) else ""
    return f"{mean(reached):.1f}{never}" if reached else "never"


def steady(model: VirtualModel, seed: int, folder: Path) -> Figures:
    return judged(model, tune(model, folder, seed))


def wandering(model: VirtualModel, seed: int, folder: Path) -> Figures:
    """Tune a model and deploy its winner. Then run a night unchanged, and one with it slower."""
    drifting = model.but(drift=WANDERING)
    first = tune(drifting, folder, seed)
    found = judged(model, first)
    nights = {UNCHANGED: drifting, CAUGHT: drifting.slowed(SLOWER)} if first.run.front else {}
    for number, (name, tonight) in enumerate(nights.items(), 1):
        run = tune(tonight, folder, seed + NIGHT_STRIDE * number, first).run
        found[name] = compare_runs(run, first.run).outcome == "worse"
    return found


def judged(model: VirtualModel, done: VirtualRun) -> Figures:
    """Compare a run with the truth about its model, which is given as it is without drift."""
    best, drift = best_limit(model), done.bench.model.drift
    near = (t.trial + 1 for t in done.trials if true_limit(model, t.config) >= NEAR_BEST * best)
    found = {
        "trials to 95%": next(near, math.inf),
        "plain TPE's": tpe_trials(model, done.bench.seed),
        "trials": len(done.trials),
        "s to the winner": done.leads_s()[-1],
    }
    if not done.run.front:
        return found | {"within 95%": False, "throughput / best": 0, "holds": False}
    limit, gain = true_limit(model, done.winner.config), done.run.gains.total
    found |= {"within 95%": limit >= NEAR_BEST * best, "holds": done.holds()}
    if gain and (given := true_limit(model, baseline_of(model))):
        found["gain covered"] = gain.interval[0] <= limit / given <= gain.interval[1]
    if drift:
        found["/ steady best"] = done.winner.throughput_rps / best
        best = wandering_limit(model, best_config(model), drift)
    found["s to its proof"] = done.proved_s[done.winner.trial]
    return found | {"throughput / best": done.winner.throughput_rps / best}


@cache
def tpe_trials(model: VirtualModel, seed: int) -> float:
    """Count the distinct configs, the baseline included, that Optuna's TPE tries up to the first
    within 95% of the best. It is told each true limit, and a repeat costs it nothing."""
    space, tried = JointSpace(space_of(model)), {baseline_of(model)}
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed))
    for _ in range(MOST_ASKS):
        asked = study.ask(space.distributions)
        tried.add(config := space.config(asked.params))
        study.tell(asked, limit := true_limit(model, config))
        if limit >= NEAR_BEST * best_limit(model):
            return len(tried)
    return math.inf


def warm(model: VirtualModel, seed: int, folder: Path) -> Figures:
    """Run a study, and then again with every bound of its target half as large again."""
    first = tune(model, folder, seed)
    looser = model.with_keys(target={key: 1.5 * ms for key, ms in model.keys["target"].items()})
    again = tune(looser, folder, seed + NIGHT_STRIDE)
    return {
        "trials": len(first.trials),
        "warm trials": len(again.trials),
        "search time / the first's": again.leads_s()[0] / first.leads_s()[0],
        "within 95%": bool(again.run.front) and again.share_of_best(again.winner) >= NEAR_BEST,
    }


SEARCH_COLUMNS = {
    "trials to 95%": trials,
    "plain TPE's": trials,
    "trials": middle,
    "s to the winner": middle,
    "s to its proof": middle,
    "within 95%": count,
    "throughput / best": share,
    "holds": count,
    "gain covered": count,
}
PARTS = {
    "steady": Part("On a steady machine:", steady, SEARCH_COLUMNS),
    "wandering": Part(
        "With speed wandering by 10%:",
        wandering,
        SEARCH_COLUMNS | {"/ steady best": share, UNCHANGED: count, CAUGHT: count},
    ),
    "warm": Part(
        "With only the target changed, on a steady machine:",
        warm,
        {
            "trials": middle,
            "warm trials": middle,
            "search time / the first's": share,
            "within 95%": count,
        },
    ),
}


def _of_model(name: str, seeds: int, parts: Sequence[str]) -> dict[str, list[Figures]]:
    return {part: PARTS[part].runs(name, seeds) for part in parts}


def measure(names: Sequence[str], seeds: int, parts: Sequence[str]) -> Measured:
    """Run each model in one process, which then works out its true limits only once."""
    with ProcessPoolExecutor() as pool:
        found = list(pool.map(partial(_of_model, seeds=seeds, parts=parts), names))
    return {p: {name: own[p] for name, own in zip(names, found, strict=True)} for p in parts}


def tables(measured: Measured) -> Iterator[str]:
    """Yield the lines of a Markdown table for each part."""
    for key, by_model in measured.items():
        part, everything = PARTS[key], [run for runs in by_model.values() for run in runs]
        yield from ("", part.title, "", f"| model | {' | '.join(part.columns)} |")
        yield f"{'|---' * (len(part.columns) + 1)}|"
        for name, runs in (by_model | {"**all**": everything}).items():
            yield f"| {name} | {' | '.join(part.cells(runs))} |"


# Each is a part, a column, and the least or the most that its mean or median may be.
GOALS = {
    "Throughput holds for 10 minutes, wandering": ("wandering", "holds", mean, 0.99, 1),
    "Throughput / the best limit, wandering": ("wandering", "throughput / best", median, 0.85, 1),
    "Throughput / the best limit, steady": ("steady", "throughput / best", median, 0.9, 1),
    "Winner within 95% of the best, wandering": ("wandering", "within 95%", mean, 0.95, 1),
    "Unchanged, and called a regression": ("wandering", UNCHANGED, mean, 0, 0.01),
    "15% slower, and caught": ("wandering", CAUGHT, mean, 0.9, 1),
    "The gain's interval covers the truth": ("wandering", "gain covered", mean, 0.9, 1),
}


def goals(measured: Measured) -> Iterator[tuple[str, str, str, bool]]:
    """Yield each goal that was measured: its name, the figure, the goal, and whether it is met."""

    def values(part: str, column: str) -> list[float]:
        runs = (run for each in measured.get(part, {}).values() for run in each)
        return [run[column] for run in runs if column in run]

    for name, (part, column, middle_of, least, most) in GOALS.items():
        if found := values(part, column):
            goal = f"≥ {least:.0%}" if least else f"≤ {most:.0%}"
            words = PARTS[part].columns[column](found)
            yield f"Virtual: {name}", words, goal, least <= middle_of(found) <= most
    if ours := values("wandering", "trials to 95%"):
        # A search that never got there is left out of its own mean, and its count is shown.
        theirs = values("wandering", "plain TPE's")
        ratio = mean(filter(math.isfinite, ours)) / mean(filter(math.isfinite, theirs))
        words = f"{trials(ours)}, against {trials(theirs)}: {ratio:.2f}"
        yield "Virtual: Trials to 95%, and plain TPE's", words, "≤ 0.5", ratio <= 0.5

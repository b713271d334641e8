"""How quick, how good and how safe is the search, on models whose truth is known?

    python scripts/benchmark_virtual.py [--seeds N] [MODEL ...]

Tunes each model of tests/virtual/catalogue.py once for each seed, on a fake clock, and prints a
Markdown table. A run takes a second or two, and other load on the machine changes only that.
"""

import argparse
import math
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from tests.virtual.catalogue import MODELS
from tests.virtual.model import VirtualModel
from tests.virtual.runs import tune
from tests.virtual.truth import best_limit

NEAR_BEST = 0.95
COLUMNS = (
    "model",
    "trials to 95% of the best",
    "trials",
    "virtual s",
    "winner's limit / best (least)",
    "throughput / best",
    "holds",
    "CPU s",
)
NOTE = """
Medians over {seeds} seeds. Trials include the baseline; in brackets are the runs that got to 95%.
Limits are true ones, without drift. A throughput holds if it meets the target for the ten minutes
after its run, with drift. CPU seconds leave out the work of finding the truth."""


@dataclass(frozen=True)
class Figures:
    trials_to_best: float  # infinite if no trial came near it
    trials: int
    virtual_s: float
    winner_share: float
    throughput_share: float
    holds: bool
    cpu_s: float


def figures(model: VirtualModel, seed: int) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        began = time.process_time()
        done = tune(model, Path(folder), seed)
        cpu_s = time.process_time() - began
    near = (trial.trial + 1 for trial in done.trials if done.share_of_best(trial) >= NEAR_BEST)
    effort = next(near, math.inf), len(done.trials), done.bench.clock.now()
    if not done.run.front:
        return Figures(*effort, 0, 0, False, cpu_s)
    shares = done.share_of_best(done.winner), done.winner.throughput_rps / best_limit(model)
    return Figures(*effort, *shares, done.holds(), cpu_s)


def row(name: str, runs: list[Figures]) -> list[str]:
    reached = [run.trials_to_best for run in runs if run.trials_to_best < math.inf]
    shares = [run.winner_share for run in runs]
    return [
        name,
        f"{median(reached):g} ({len(reached)} of {len(runs)})" if reached else "never",
        f"{median(run.trials for run in runs):g}",
        f"{median(run.virtual_s for run in runs):.0f}",
        f"{median(shares):.0%} ({min(shares):.0%})",
        f"{median(run.throughput_share for run in runs):.0%}",
        f"{sum(run.holds for run in runs)} of {len(runs)}",
        f"{median(run.cpu_s for run in runs):.1f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", help=f"by default all: {', '.join(MODELS)}")
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    if options.seeds < 1 or not MODELS.keys() >= set(options.models):
        parser.error(f"give 1 seed or more, and models from: {', '.join(MODELS)}")
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    for name in options.models or MODELS:
        runs = [figures(MODELS[name], seed) for seed in range(options.seeds)]
        print(f"| {' | '.join(row(name, runs))} |", flush=True)
    print(NOTE.format(seeds=options.seeds))


if __name__ == "__main__":
    main()

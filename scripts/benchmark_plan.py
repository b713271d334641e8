"""How near does `autotune plan` come to a run at half, and at double, the target?

    python scripts/benchmark_plan.py virtual [--seeds N] [--unseen] [--drift SHARE] [MODEL ...]
    python scripts/benchmark_plan.py run STUDY FOLDER [--minutes M] [--only FACTOR]
    python scripts/benchmark_plan.py compare FOLDER

Each plan is made from a run at the study's own target, and set against the winner's throughput in
a separate run at the other target. `virtual` tunes the models of tests/virtual/catalogue.py on a
fake clock. `run` tunes a real study on the embedded Triton, at its own target first, into a
store in FOLDER. The later runs' searches start warm, and measure all that they report. `compare`
reads that store again.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median

os.environ["OPENBLAS_NUM_THREADS"] = "1"
sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from autotune.errors import NothingMeetsStudy
from autotune.records import Run, Trial
from autotune.records.sizing import Throughput
from autotune.report.text import run_target_words
from autotune.store.store import Store
from autotune.study.reader import read_study
from autotune.workflows.plan import Question, plan_for
from tests.virtual.catalogue import MODELS, UNSEEN
from tests.virtual.runs import tune, without_optuna_tables

FACTORS = {"same": 1.0, "half": 0.5, "double": 2.0}
OTHERS = ("half", "double")
EVERY = MODELS | UNSEEN
STORE = "plan.db"
VIRTUAL_GOAL, REAL_GOAL = 0.1, 0.2


@dataclass(frozen=True)
class Pair:
    """What a plan said of a target, and what a run at that target found. 0 is no rate."""

    planned: Throughput
    ran_rps: float

    @property
    def error(self) -> float:
        """Return the plan's error as a share of the run's figure; 100% if only one found a rate."""
        if not self.ran_rps:
            return float(bool(self.planned.rps))
        return self.planned.rps / self.ran_rps - 1

    @property
    def is_in_range(self) -> bool:
        low, high = self.planned.range_rps or (self.planned.rps, self.planned.rps)
        return low <= self.ran_rps <= high


def scaled(target: dict[str, float], factor: float) -> dict[str, float]:
    return {key: ms * factor for key, ms in target.items()}


def pair(run: Run, trials: list[Trial], other: Run) -> Pair:
    """Plan from one run for another's target."""
    bounds = [f"{key}={ms}" for key, ms in other.conditions.workload["target"].items()]
    try:
        planned = plan_for(run, trials, Question(bounds=bounds)).best.throughput
    except NothingMeetsStudy:
        planned = None
    ran_rps = other.front[0].throughput_rps if other.front else 0
    return Pair(planned or Throughput(rps=0, basis="simulated"), ran_rps or 0)


def virtual_runs(name: str, seed: int, drift: float) -> dict[str, tuple[Run, list[Trial]]]:
    """Tune a model at each target. Each run has a seed of its own, so meets its own machine."""
    model, found = EVERY[name].but(drift=drift), {}
    for at, (label, factor) in enumerate(FACTORS.items()):
        own = model.with_keys(target=scaled(model.keys["target"], factor))
        with tempfile.TemporaryDirectory() as folder, without_optuna_tables():
            done = tune(own, Path(folder), 1000 * list(EVERY).index(name) + 3 * seed + at)
        found[label] = done.run, done.trials
    return found


def summary(pairs: list[Pair]) -> str:
    """Sum pairs up. Those in which both found no rate agree, but say nothing of the error."""
    told = [each for each in pairs if each.planned.rps or each.ran_rps]
    if not told:
        return "both find no rate | - | -"
    errors = [each.error for each in told]
    inside = f"{sum(each.is_in_range for each in told)} of {len(told)}"
    return f"{median(map(abs, errors)):.1%} | {min(errors):+.0%} to {max(errors):+.0%} | {inside}"


def virtual(names: list[str], seeds: int, drift: float) -> Iterator[str]:
    yield "| model | target | median error | all errors | in the range |\n|---|---|---|---|---|"
    every: list[Pair] = []
    for name in names:
        runs = [virtual_runs(name, seed, drift) for seed in range(seeds)]
        for label in OTHERS:
            pairs = [pair(*each["same"], each[label][0]) for each in runs]
            every += pairs
            yield f"| {name} | {label} | {summary(pairs)} |"
    yield f"| all | both | {summary(every)} |"
    errors = [abs(each.error) for each in every if each.planned.rps or each.ran_rps]
    verdict = "met" if errors and median(errors) <= VIRTUAL_GOAL else "MISSED"
    yield f"\nA median error of {VIRTUAL_GOAL:.0%} or less: {verdict}"


def run_real(study: Path, folder: Path, minutes: float, labels: list[str]) -> None:
    target = {bound.key: bound.ms for bound in read_study(study).study.target.bounds}
    for label in labels:
        keys = [f"target.{key}={ms}" for key, ms in scaled(target, FACTORS[label]).items()]
        keys += ["server.launch=embedded", f"budget.minutes={minutes}"]
        command = [sys.executable, "-m", "autotune", "run", str(study)]
        command += ["--store", str(folder / STORE), *(f"--set={key}" for key in keys)]
        if (code := subprocess.run(command, check=False).returncode) not in (0, 3):
            sys.exit(code)


def compare(folder: Path) -> Iterator[str]:
    with Store(str(folder / STORE), create=False) as store:
        runs = [run for run in store.runs() if run.status == "finished"]
        if len(runs) < 2:
            sys.exit(f"{folder} has fewer than two finished runs: use 'run' first")
        trials = store.trials(runs[0])
    yield "| target | planned | its range | a run found | error | goal |\n|---|---|---|---|---|---|"
    for other in runs[1:]:
        each = pair(runs[0], trials, other)
        ends = " to ".join(f"{end:.3g}" for end in each.planned.range_rps or ())
        verdict = "met" if abs(each.error) <= REAL_GOAL else "MISSED"
        figures = f"{each.planned.rps:.3g} | {ends} | {each.ran_rps:.3g} | {each.error:+.0%}"
        yield f"| {run_target_words(other)} | {figures} | {verdict} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(dest="command", required=True)
    bench = commands.add_parser("virtual")
    bench.add_argument("models", nargs="*", help=f"by default: {', '.join(MODELS)}")
    bench.add_argument("--seeds", type=int, default=10)
    bench.add_argument("--unseen", action="store_true", help="add the models that are held back")
    bench.add_argument(
        "--drift", type=float, default=0, help="of the machine's speed, such as 0.05"
    )
    real = commands.add_parser("run")
    real.add_argument("study", type=Path)
    real.add_argument("folder", type=Path)
    real.add_argument("--minutes", type=float, default=8)
    real.add_argument("--only", action="append", choices=FACTORS)
    commands.add_parser("compare").add_argument("folder", type=Path)
    options = parser.parse_args()
    if options.command == "virtual":
        if options.seeds < 1 or not EVERY.keys() >= set(options.models):
            parser.error(f"give 1 seed or more, and models from: {', '.join(EVERY)}")
        names = options.models or [*MODELS, *(UNSEEN if options.unseen else ())]
        for line in virtual(names, options.seeds, options.drift):
            print(line, flush=True)
        return
    if options.command == "run":
        run_real(options.study, options.folder, options.minutes, options.only or list(FACTORS))
    if options.command == "compare" or not options.only:
        print(*compare(options.folder), sep="\n")


if __name__ == "__main__":
    main()

"""How good is the search's prior for LLM servers, and how quick is a run?

    python scripts/benchmark_llm.py virtual [--seeds N] [MODEL ...]
    python scripts/benchmark_llm.py predicted [PRECISION ...]
    python scripts/benchmark_llm.py study

The last two need prepare_smollm2.py, llama.cpp on PATH, and an idle machine.
"""

import argparse
import math
import os
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import mean, median

os.environ["OPENBLAS_NUM_THREADS"] = "1"
ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import autotune
from autotune.kinds import prepare
from autotune.kinds.baseline import open_bench
from autotune.measure.calibration import idle, loaded
from autotune.measure.session import Session
from autotune.measure.sizing import search_rule
from autotune.ops.home import find_home
from autotune.records import MAIN, Trial
from autotune.search.forecast import forecaster_for
from autotune.study.reader import read_study
from autotune.tuning.progress import Progress, Status
from tests.virtual.catalogue import LLM_SERVERS
from tests.virtual.model import VirtualModel
from tests.virtual.runs import tune, without_optuna_tables
from tests.virtual.space import every_config
from tests.virtual.truth import best_limit, true_limit

STUDY = ROOT / "studies" / "smollm2.yaml"
NEAR_BEST = 0.95
# Under the study's own target a queue takes minutes to settle, and a probe would flatter it.
TARGET = "target={ttft_p90_ms: 1000, tpot_p90_ms: 150}"
FITTED_SLOTS, FORECAST_SLOTS = 4, (1, 2, 8)
REQUESTS, BISECTIONS = 70, 3


class Ended(Exception):
    """Ends a virtual run as soon as its count of trials is known."""


class Watch(Progress):
    def __init__(self, model: VirtualModel) -> None:
        self.model, self.trials, self.found = model, 0, False

    def ended(self, status: Status) -> None:
        if status.comparing or status.trial.trial < self.trials:
            raise Ended  # the search is over
        self.trials += 1
        limit = true_limit(self.model, status.trial.config)
        if limit >= NEAR_BEST * best_limit(self.model):
            self.found = True
            raise Ended


def trials_to_near_best(model: VirtualModel, seed: int, has_prior: bool) -> tuple[int, bool]:
    """Count the trials, with the baseline, up to the first within 95% of the best or to the
    search's end; and say which of those it was."""
    watch = Watch(model)
    with tempfile.TemporaryDirectory() as folder, without_optuna_tables(), suppress(Ended):
        tune(model.but(has_prior=has_prior), Path(folder), seed, progress=watch)
    return watch.trials, watch.found


def virtual(names: list[str], seeds: int) -> None:
    print("| server | configs | trials with the prior | without | ratio |\n|---|---|---|---|---|")
    for name in names or LLM_SERVERS:
        model, cells, means = LLM_SERVERS[name], [], []
        for has_prior in (True, False):
            runs = [trials_to_near_best(model, seed, has_prior) for seed in range(seeds)]
            means.append(mean(count for count, _ in runs))
            never = sum(not found for _, found in runs)
            cells.append(f"{means[-1]:.1f}" + (f"; it stopped short in {never}" if never else ""))
        row = name, len(every_config(model)), *cells, f"{means[0] / means[1]:.2f}"
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def measured_limit(session: Session) -> float:
    """Bisect a config's limit by probes alone, from the rate of a closed loop."""
    level, target = session.config.batch_rows + 1, session.load.target
    session.closed([level] * level)
    high = 1.2 * 4 * level / float(session.closed([level] * 4 * level).ended.max())
    low = high / 3
    for seed in range(BISECTIONS):
        rate = math.sqrt(low * high)
        probe, _ = session.probe(rate, REQUESTS, seed, "search", search_rule(REQUESTS, target))
        low, high = (rate, high) if probe.met_target else (low, rate)
    return math.sqrt(low * high)


def predicted(precisions: list[str]) -> None:
    """Fit each precision's steps on one config, and forecast the others before they are loaded.
    Each forecast has a new fit, since the machine's speed changes within minutes."""
    job, errors = prepare(read_study(STUDY, [TARGET])), []
    bench = open_bench(job, find_home(None).variants)
    configs = {(each.precision, each.max_batch_size): each for each in job.space.configs()}
    print("| weights | slots | forecast, requests/s | measured | error |\n|---|---|---|---|---|")
    for precision in precisions or ("q8_0", "q4_0"):
        fitted = configs[precision, FITTED_SLOTS]
        bench.build(MAIN, fitted.variant, 600)
        for slots in FORECAST_SLOTS:
            with bench.open(fitted) as session:
                began, timing = time.monotonic(), loaded(session, idle(session).timing)[0]
            print(f"{timing.steps}, in {time.monotonic() - began:.1f} s", file=sys.stderr)
            anchor, config = Trial(trial=0, config=fitted, timing=timing), configs[precision, slots]
            forecast = forecaster_for(session.load).limit(config, anchor)
            with bench.open(config) as session:
                errors.append(forecast / (measured := measured_limit(session)) - 1)
            row = f"{precision} | {slots} | {forecast:.2f} | {measured:.2f} | {errors[-1]:+.0%}"
            print(f"| {row} |", flush=True)
    print(f"\nThe median error is {median(map(abs, errors)):.0%}; the goal is 20% or less.")


def study() -> None:
    began = time.monotonic()
    result = autotune.load_study(STUDY).run(fresh=True)
    taken_s = time.monotonic() - began
    with find_home(None).store() as store:
        trials = store.trials(run := store.find("smollm2", result.run))
    print("| config | limit | confirmed | KL divergence | verdict |\n|---|---|---|---|---|")
    for trial in trials:
        found = trial.quality
        quality = "{:+.4f} ({:+.4f} to {:+.4f})".format(found.delta, *found.interval)
        row = trial.config, trial.limit_rps, trial.throughput_rps, quality, found.verdict
        print(f"| {' | '.join(str(cell or '') for cell in row)} |")
    print(f"\nIt took {taken_s - run.build_seconds:.0f} s, builds apart; the goal is 480 or less.")
    print(*run.warnings, sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=("virtual", "predicted", "study"))
    parser.add_argument("names", nargs="*", help="of virtual servers, or of precisions")
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_intermixed_args()
    match options.part:
        case "virtual":
            virtual(options.names, options.seeds)
        case "predicted":
            predicted(options.names)
        case "study":
            study()

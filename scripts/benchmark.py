"""Measures autotune on virtual models, and beside Model Analyzer, Perf Analyzer and LoadGen.

    scripts/install.sh banking77,benchmark,transformers
    python scripts/prepare_banking77.py FOLDER
    python scripts/benchmark.py --banking77 FOLDER

docs/results.md has the method. It takes about four hours: run nothing beside it.
"""

import argparse
import csv
import json
import os
import statistics
import subprocess
import sys
import tempfile
import traceback
from dataclasses import asdict
from functools import cached_property
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from autotune.hardware.host import read_host
from autotune.records import Config
from scripts.benchmarks import generators, levers, ours, peers, table, virtual
from scripts.benchmarks.truth import Known, trials_needed, true_limit
from tests.models import known_model, write_full_study

TARGET_MS = 100
BATCHES, INSTANCES = [1, 2, 4, 8, 16, 32], [1, 2, 3, 4]
SPACE = {"max_batch_size": BATCHES, "instance_count": INSTANCES}
DELAYS_US = [0, 100, 250, 500, 1000, 2000, 4000, 6000, 8000, 12_000, 16_000, 20_000]
KNOWN = {
    "linear": Known(12, 3),
    "stepped": Known(8, 1, step_at=9, step_ms=40, one_device=True),
    "padded": Known(10, 3, padded=1),
}
BANKING77 = ROOT / "studies" / "banking77"
PARTS = ("virtual", "generator", "real", "banking77", "loadgen", "large", *KNOWN)
PARTS += ("mixed", "bare", "trimmed", "compiled", "shared", "runner")
# Public models whose dynamic int8 fails a bar of 1% on BANKING77's queries, by cosine.
FRAGILE = ("sentence-transformers/all-mpnet-base-v2", "distilbert/distilbert-base-uncased")
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
ROOMY_TARGET_MS = 500  # far above a lone request's time, so that computing sets the limit
LONG_REPLAY_S, REPEATS, VIRTUAL_SEEDS = 60, 5, 50


class Benchmark:
    def __init__(self, options: argparse.Namespace, work: Path) -> None:
        self.options, self.work, self.home = options, work, work / "home"

    @cached_property
    def tools(self) -> peers.Tools:
        return peers.install(self.options.peers.absolute())

    def study(self, name: str, model: Path | str, space: dict, **keys: object) -> Path:
        keys = {"target": {"p99_ms": TARGET_MS}, "objectives": ["throughput"]} | keys
        return write_full_study(
            self.work / f"{name}.yaml", model=str(model), search_space=space, **keys
        )

    def known_folder(self, name: str) -> Path:
        folder, settings = self.work / f"{name}-repository" / name, asdict(KNOWN[name])
        device = {"device": self.work / f"{name}.device"} if settings.pop("one_device") else {}
        return folder if folder.exists() else known_model(folder, 1, **settings, **device)

    def tune_and_replay(
        self, study: Path, seed: int, seconds: float = 0
    ) -> tuple[ours.Tuned, dict]:
        tuned, seconds = ours.tune(study, self.home, seed), seconds or self.options.seconds
        rate = tuned.winner["throughput_rps"]
        with ours.deployed(study, self.home, tuned.winner["config"]) as session:
            p99 = ours.replay_p99(session, rate, round(rate * seconds), 100 + seed)
        run = {"to_winner_s": tuned.to_winner_s, "whole_s": tuned.whole_s, "rps": rate}
        run |= {"to_proof_s": tuned.to_proof_s, "gains": tuned.result["gains"]}
        run |= {"variant": Config(**tuned.winner["config"]).label}
        run |= {"drift": tuned.result["drift"], "config": tuned.winner["config"]}
        run["trial_seconds"] = [trial["seconds"] for trial in tuned.trials]
        run["probe_seconds"] = {
            purpose: sum(
                p["seconds"] for t in tuned.trials for p in t["probes"] if p["purpose"] == purpose
            )
            for purpose in ("search", "compare", "confirm")
        }
        run |= {"trials": len(tuned.trials), "replay_p99_ms": p99, "held": p99 <= TARGET_MS}
        print(f"{study.stem}, seed {seed}: {json.dumps(run)}", file=sys.stderr)
        return tuned, run

    def model_analyzer(
        self,
        study: Path,
        model: Path,
        like: dict,
        instances: int,
        runs: list[dict],
        inputs: Path | None = None,
    ) -> dict:
        work = self.work / f"analyzer-{model.name}"
        decisive_s = 5 * statistics.median(run["to_winner_s"] for run in runs)
        found = peers.fastest_mode(
            self.tools, model, work, instances, TARGET_MS, inputs, decisive_s
        )
        config = like | {key: found[key] for key in like.keys() & found.keys()}
        rate = found["reported_rps"]
        with ours.deployed(study, self.home, config) as session:
            p99 = ours.replay_p99(session, rate, round(rate * self.options.seconds), 100)
        return found | {"config": config, "replay_p99_ms": p99}

    def known(self, name: str) -> dict:
        model = self.known_folder(name)
        study = self.study(name, model, SPACE)
        limits = {
            (b, n): true_limit(KNOWN[name], b, n, TARGET_MS) for b in BATCHES for n in INSTANCES
        }
        best = max(limits, key=limits.__getitem__)

        def of_best(trial: dict) -> float:
            config = trial["config"]
            return limits[config["max_batch_size"], config["instance_count"]] / limits[best]

        runs = []
        for seed in range(self.options.seeds):
            tuned, run = self.tune_and_replay(study, seed)
            # The baseline is trial 0 for all. A run that never got there is charged the space.
            hits = (n for n, trial in enumerate(tuned.trials) if of_best(trial) >= 0.95)
            runs.append(
                run | {"of_best": of_best(tuned.winner), "trials_to_best": next(hits, len(limits))}
            )
        like = tuned.winner["config"]
        config = like | {"max_batch_size": best[0], "instance_count": best[1]}
        with ours.deployed(study, self.home, config) as session:
            [spot] = ours.replayed_limits(
                [session], [limits[best]], TARGET_MS, self.options.seconds / 2
            )
        return {
            "runs": runs,
            "best": best,
            "best_rps": limits[best],
            "spot_rps": spot,
            "tpe": trials_needed(limits, "tpe"),
            "random": trials_needed(limits, "random"),
            "model_analyzer": self.model_analyzer(study, model, like, len(INSTANCES), runs),
        }

    def real(self) -> dict:
        """Model Analyzer cannot tie threads to instances, so the shared space has one for each."""
        data = BANKING77 / "test.npz"
        space = SPACE | {"instance_count": [1, 2], "threads_per_instance": 1}
        model = BANKING77 / "intents.onnx"
        study = self.study("minilm", model, space, workload={"inputs": str(data)})
        runs = [self.tune_and_replay(study, seed) for seed in range(self.options.real_seeds)]
        like = runs[0][0].winner["config"]
        folder = self.exported("minilm", "intents")
        arrays = {name: rows for name, rows in np.load(data).items() if name != "label"}
        rows = [{name: rows[n].tolist() for name, rows in arrays.items()} for n in range(1000)]
        (self.work / "inputs.json").write_text(json.dumps({"data": rows}))
        timed = [run for _, run in runs]
        theirs = self.model_analyzer(study, folder, like, 2, timed, self.work / "inputs.json")

        full = BANKING77.with_suffix(".yaml")
        tuned = ours.tune(full, self.home)
        quality = tuned.winner["quality"]
        with (
            ours.deployed(full, self.home, tuned.winner["config"]) as first,
            ours.deployed(study, self.home, theirs["config"]) as second,
        ):
            guesses = [tuned.winner["limit_rps"], runs[0][0].winner["limit_rps"]]
            limits = ours.replayed_limits([first, second], guesses, TARGET_MS, self.options.seconds)
        variants = {
            "limits": limits,
            "relative_delta": quality["delta"] / (quality["score"] - quality["delta"]),
            "whole_s": tuned.whole_s,
            "result": tuned.result,
        }
        return {"runs": timed, "model_analyzer": theirs, "variants": variants}

    def queries(self) -> dict:
        """Write a sample of BANKING77's queries, and return the keys of a brief study of them."""
        with (self.options.banking77 / "test.csv").open(encoding="utf-8", newline="") as file:
            texts = [row["text"] for row in csv.DictReader(file)][::7]
        (self.work / "queries.json").write_text(json.dumps([{"text": text} for text in texts]))
        budget = {"minutes": 2, "trials": 8, "rounds": 0, "soak_seconds": 0}
        return {"quality": {"data": "queries.json"}, "target": {"p50_ms": 500}, "budget": budget}

    def mixed(self) -> dict:
        found = {}
        for name in FRAGILE:
            space = {"precision": "int8", "quantization": "dynamic", "mixed_precision": True}
            space |= {"max_batch_size": 4, "instance_count": 2, "pad_batches": True}
            study = self.study(name.partition("/")[2], name, space, **self.queries())
            found[name] = levers.mixed(study, self.home, self.options.seconds / 4)
        return found

    def bare(self) -> dict:
        keys = {
            "workload": {"inputs": str(BANKING77 / "test.npz")},
            "target": {"p99_ms": ROOMY_TARGET_MS},
        }
        keys["budget"] = {"minutes": 2, "rounds": 0, "soak_seconds": 0}
        study = self.study(
            "roomy", BANKING77 / "intents.onnx", SPACE | {"instance_count": [1, 2]}, **keys
        )
        return levers.against_bare(study, self.home, ROOMY_TARGET_MS, 2 * self.options.seconds)

    def trimmed(self) -> dict:
        study, found = BANKING77.with_suffix(".yaml"), {}
        int8 = ours.baseline(study).but(
            precision="int8", quantization="dynamic", threads_per_instance=1
        )
        for size in (1, 4):
            pair = [int8.but(max_batch_size=size, trim_padding=trims) for trims in (False, True)]
            found[f"batch {size}"] = levers.speeds(study, self.home, pair, self.options.seconds / 4)
        return found

    def compiled(self) -> dict:
        study = self.study(
            "embedder",
            EMBEDDER,
            {"backend": "pytorch", "compiled": [False, True]},
            **self.queries(),
        )
        eager = ours.baseline(study).but(
            backend="pytorch", threads_per_instance=1, pad_batches=True
        )
        pair = [eager, eager.but(provider="inductor")]
        return {"batch 4": levers.speeds(study, self.home, pair, self.options.seconds / 4)}

    def shared(self) -> dict:
        return levers.shared_memory(self.work, self.home, 300, self.options.seconds / 2)

    def runner(self) -> dict:
        return levers.runner_cost(self.work, self.home)

    def virtual(self) -> dict:
        return virtual.measure(list(virtual.EVERY), VIRTUAL_SEEDS, list(virtual.PARTS))

    def banking77(self) -> dict:
        """Tune BANKING77 afresh several times. The first run is followed by a warm one, with a
        target half as long again."""
        study, looser = BANKING77.with_suffix(".yaml"), f"target.p99_ms={1.5 * TARGET_MS:g}"
        first, run = self.tune_and_replay(study, 0, LONG_REPLAY_S)
        again = ours.tune(study, self.home, 0, ["--set", looser])
        more = [self.tune_and_replay(study, seed, LONG_REPLAY_S)[1] for seed in range(1, REPEATS)]
        times = {"first_s": first.to_search_end_s, "again_s": again.to_search_end_s}
        return {"runs": [run, *more], **times}

    def exported(self, study: str, name: str) -> Path:
        """The runner's folder for Model Analyzer, set back to the model as it was given."""
        repository = self.work / "minilm-repository"
        command = ["env", f"AUTOTUNE_HOME={self.home}", sys.executable, "-m", "autotune", "export"]
        subprocess.run([*command, study, repository, "--trial", "0"], check=True, stdout=sys.stderr)
        config = repository / name / "config.pbtxt"
        threads = f'string_value: "{read_host().cores}"'
        config.write_text(config.read_text().replace(threads, 'string_value: "1"'))
        return config.parent

    def loadgen(self) -> dict:
        study = self.study("linear", self.known_folder("linear"), SPACE)
        winner = ours.tune(study, self.home, seed=20).winner
        seconds, logs = 60, self.work / "loadgen"
        with ours.deployed(study, self.home, winner["config"]) as session:
            return generators.loadgen(session, winner["throughput_rps"], TARGET_MS, seconds, logs)

    def large(self) -> dict:
        model = self.known_folder("linear")
        studies = [
            self.study("small", model, SPACE),
            self.study("large", model, SPACE | {"queue_delay_us": DELAYS_US}),
        ]
        small, large = (ours.tune(study, self.home, seed=30) for study in studies)
        return {
            # A batch of one has no delay to choose.
            "configs": ((len(BATCHES) - 1) * len(DELAYS_US) + 1) * len(INSTANCES),
            "small_s": small.whole_s,
            "large_s": large.whole_s,
            "peak_mb": large.peak_mb,
        }

    def generator(self) -> dict:
        model, seconds = known_model(self.work / "echo", 64), self.options.seconds / 2
        config = {"backend": "python", "runtime": "native", "max_batch_size": 64}
        config |= {"dynamic_batching": True, "queue_delay_us": 0, "instance_count": 1}
        found: dict = {"lag": {}}
        for protocol in ("http", "grpc"):
            study = self.study(
                "echo",
                model,
                SPACE,
                server={"protocol": protocol},
                workload={"client_processes": 1},
            )
            with ours.deployed(study, self.home, config) as session:
                found["lag"][protocol] = generators.send_lag(session, 4000, seconds)
                if protocol == "http":
                    found["cpu"] = generators.cpu_per_request(
                        self.tools, session, "echo", 2000, seconds
                    )
        return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--seeds", type=int, default=10, help="runs on each test model")
    parser.add_argument("--real-seeds", type=int, default=3, help="runs on the real model")
    parser.add_argument("--seconds", type=float, default=8, help="of each replay")
    parser.add_argument("--peers", type=Path, default=ROOT / ".venv-peers", help="installed here")
    parser.add_argument("--json", type=Path, help="also write every measurement here")
    parser.add_argument("--banking77", type=Path, metavar="FOLDER", help="holds test.csv")
    options = parser.parse_args()
    if {"mixed", "compiled"} & set(options.only) and not options.banking77:
        parser.error("the parts mixed and compiled need --banking77")
    if {"real", "banking77", "bare", "trimmed"} & set(options.only) and not (
        BANKING77 / "intents.onnx"
    ).exists():
        parser.error("the real model is missing: run scripts/prepare_banking77.py first")
    host = read_host()
    figures: dict = {
        "conditions": f"{host.cpu}, {host.cores} cores; p99 <= {TARGET_MS} ms, Poisson."
    }
    failed = []
    with tempfile.TemporaryDirectory() as work:
        benchmark = Benchmark(options, Path(work))
        benchmark.home = Path(os.environ.setdefault("AUTOTUNE_HOME", str(benchmark.home)))
        for part in options.only:
            try:
                if part in KNOWN:
                    found = benchmark.known(part)
                    figures.setdefault("known", {})[part] = found
                else:
                    figures[part] = getattr(benchmark, part)()
            except Exception:  # the other parts are still worth their hour
                failed.append(part)
                traceback.print_exc()
            if options.json:
                options.json.write_text(json.dumps(figures, indent=1))
    print(table.markdown(figures))
    sys.exit(f"These parts failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()

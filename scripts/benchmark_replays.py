"""Does the reported throughput hold, and is it tight?

    python scripts/benchmark_replays.py

Tunes two models of known timing, then replays each winner on new schedules at its reported
throughput, and at 1.2 times that. It takes about 8 minutes. Run nothing beside it.
"""

import argparse
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from scripts.benchmarks import ours
from tests.models import known_model, write_full_study

TARGET_MS = 50
OVERLOAD = 1.2
MODELS = {
    "batching": {"max_batch_size": 8, "base_ms": 6, "row_ms": 1.2},
    "unbatched": {"max_batch_size": 0, "base_ms": 2, "row_ms": 1},
}


def benchmark(folder: Path, name: str, options: argparse.Namespace) -> bool:
    known_model(folder / name, **MODELS[name])
    study = write_full_study(
        folder / f"{name}.yaml",
        model=name,
        target={"p99_ms": TARGET_MS},
        search_space={"max_batch_size": [1, 2, 4, 8, 16], "instance_count": [1, 2, 3]},
    )
    result = ours.tune(study, folder / "home", options.seed).result
    winner = result["front"][0]
    config, reported = winner["config"], winner["throughput_rps"]
    print(
        f"{name} {MODELS[name]}: batch {config['max_batch_size']}, {config['instance_count']} "
        f"instance(s), {reported:.0f} requests/s at p99 <= {TARGET_MS} ms, "
        f"tuned in {result['search_seconds']:.0f} s on {result['conditions']['hardware']['cpu']}"
    )
    met = {}
    for factor in (1, OVERLOAD):
        with ours.deployed(study, folder / "home", config) as session:
            rate, seeds = reported * factor, range(options.replays)
            tails = [ours.replay_p99(session, rate, options.requests, seed) for seed in seeds]
        met[factor] = sum(tail <= TARGET_MS for tail in tails)
        print(
            f"  at {factor:g}x: met in {met[factor]} of {options.replays} replays of "
            f"{options.requests} requests; p99 ms: {', '.join(f'{t:.0f}' for t in tails)}",
            flush=True,
        )
    return met[1] >= 0.9 * options.replays and met[OVERLOAD] < options.replays / 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--replays", type=int, default=10)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0, help="the studies' seed")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        held = [benchmark(Path(folder), name, options) for name in MODELS]
    sys.exit(0 if all(held) else "The reported throughput was not both safe and tight.")


if __name__ == "__main__":
    main()

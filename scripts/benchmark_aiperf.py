"""Our TTFT and TPOT beside AIPerf's, on one llama-server at one load, by turns.

`python scripts/benchmark_aiperf.py AIPERF`, after prepare_smollm2.py and with llama.cpp on PATH.
AIPERF is that program, from `pip install aiperf==0.13.0` in an environment of its own.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from autotune.kinds import prepare
from autotune.kinds.baseline import open_bench
from autotune.measure.session import Session
from autotune.records import MAIN
from autotune.study.reader import read_study

STUDY = Path(__file__).parents[1] / "studies" / "smollm2.yaml"
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
RATE, REQUESTS, PROMPT, OUTPUT, ROUNDS = 0.5, 20, 32, 16, 3
KEYS = [
    f"workload={{prompt_tokens: {PROMPT}, output_tokens: {OUTPUT}, arrivals: constant}}",
    "search_space.precision=q8_0",
    "search_space.max_batch_size=4",
]


def ours(session: Session, seed: int) -> tuple[float, ...]:
    probe = session.probe(RATE, REQUESTS, seed, "measure")[0]
    assert not probe.errors
    return probe.ttft_ms.p50, probe.tpot_ms.p50, probe.tokens.prompt


def theirs(session: Session, seed: int, folder: Path) -> tuple[float, ...]:
    """What it calls inter-token latency is a request's mean gap: our TPOT."""
    flags = (
        f"profile -m smol --tokenizer {TOKENIZER} --endpoint-type chat --streaming --ui none "
        f"--url http://127.0.0.1:{session.deployment.address[1]} --request-rate {RATE} "
        f"--arrival-pattern constant --request-count {REQUESTS} --isl {PROMPT} --osl {OUTPUT} "
        "--extra-inputs ignore_eos:true --extra-inputs temperature:0 --use-server-token-count "
        f"--no-gpu-telemetry --no-server-metrics --random-seed {seed} --workers-max 1"
    )
    command = [sys.argv[1], *flags.split(), "--artifact-dir", folder / str(seed)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    found = json.loads((folder / str(seed) / "profile_export_aiperf.json").read_text())
    ttft, tpot = (found[name]["p50"] for name in ("time_to_first_token", "inter_token_latency"))
    return ttft, tpot, found["input_sequence_length"]["avg"]


def main(folder: Path) -> None:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    job = prepare(read_study(STUDY, KEYS))
    bench, [config] = open_bench(job, folder), job.space.configs()
    bench.build(MAIN, config.variant, 600)
    with bench.open(config) as session:
        rounds = [(ours(session, seed), theirs(session, seed, folder)) for seed in range(ROUNDS)]
    for index, name in enumerate(("median TTFT, ms", "median TPOT, ms", "prompt tokens")):
        sides = [[round(each[side][index], 1) for each in rounds] for side in (0, 1)]
        ratio = statistics.median(sides[0]) / statistics.median(sides[1])
        print(f"{name}: autotune {sides[0]}, AIPerf {sides[1]}; ratio of the medians {ratio:.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))

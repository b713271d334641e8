"""Tunes a transformer and a ResNet-50 on a GPU, or smaller on a CPU, with no download.

    python scripts/benchmark_gpu.py BANKING77_FOLDER --output FOLDER

It needs PyTorch and the embedded Triton, and Pillow for the ResNet-50's photographs. It ends within
--minutes: run nothing beside it. FOLDER gets results.md, results.json, benchmark.log and a report
for each model. The exit code is 1 if any step failed, and 2 for bad input.
"""

import argparse
import json
import os
import signal
import sys
import tempfile
import time
import traceback
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from scripts.benchmarks.gpu_commands import Commands, StepFailed
from scripts.benchmarks.gpu_deadline import next_slot
from scripts.benchmarks.gpu_input import BadInput, read_banking77
from scripts.benchmarks.gpu_steps import Job, Outcome
from scripts.benchmarks.gpu_studies import MODELS
from scripts.benchmarks.gpu_table import markdown

TABLE, RAW, LOG = "results.md", "results.json", "benchmark.log"
MOST_MINUTES = 24 * 60


def parse_options() -> argparse.Namespace:
    """Read the command line."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("banking77", type=Path, metavar="BANKING77_FOLDER", help="holds train.csv and test.csv")
    add("--output", type=Path, required=True, metavar="FOLDER", help="for the results")
    add("--device", choices=("gpu", "cpu"), help="by default a GPU, if PyTorch can use one")
    add("--only", choices=MODELS, help="give all the time to one model")
    add("--minutes", type=float, default=9, help="the most that it may take (default: 9)")
    return parser.parse_args()


def check_input(options: argparse.Namespace, models: list[str]) -> None:
    """Raise BadInput for what would otherwise fail minutes later."""
    if not 1 <= options.minutes <= MOST_MINUTES:
        fix = f"give 1 to {MOST_MINUTES}; a model needs about 4"
        raise BadInput("--minutes", f"{options.minutes:g} is out of range", fix)
    if "banking77" in models:
        read_banking77(options.banking77)
    if not find_spec("torch"):
        raise BadInput(sys.executable, "this Python has no torch", "use one that has PyTorch")
    if "resnet50" in models and not find_spec("PIL"):
        fix = "install pillow, or add --only banking77"
        raise BadInput(sys.executable, "this Python has no Pillow to read the photographs", fix)


def clear_output(folder: Path) -> None:
    """Make the folder, and remove the files of an earlier benchmark, which would pass for new."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name in (TABLE, RAW, *(f"{model}.html" for model in MODELS)):
            (folder / name).unlink(missing_ok=True)
        (folder / LOG).write_bytes(b"")
    except OSError as error:
        fix = "give --output a folder that you can write to"
        raise BadInput(folder, f"it cannot be written: {error.strerror}", fix) from None


def environment(work: Path, device: str | None) -> dict[str, str]:
    """Return the commands' environment, in which autotune has a store of its own."""
    variables = {key: value for key, value in os.environ.items() if key != "AUTOTUNE_STORE"}
    variables["AUTOTUNE_HOME"] = str(work / "state")
    paths = filter(None, (str(ROOT), os.environ.get("PYTHONPATH")))
    variables["PYTHONPATH"] = os.pathsep.join(paths)
    if device == "cpu":
        variables["CUDA_VISIBLE_DEVICES"] = ""
    return variables


def find_device(commands: Commands, wanted: str | None, stop_at: float) -> str:
    """Return the device to use. This also reads PyTorch from disk before its start is timed."""
    try:
        found = commands.torch(stop_at, "describe", device=wanted)
    except StepFailed as error:
        fix = f"mend PyTorch or its driver; {commands.log} has the whole error"
        raise BadInput(sys.executable, f"PyTorch does not start: {error}", fix) from None
    if not found["usable"]:
        fix = "check nvidia-smi and that torch is a CUDA build, or use --device cpu"
        raise BadInput("--device", f"torch {found['torch']} finds no GPU", fix)
    commands.note(f"torch {found['torch']} computes on the {found['device'].upper()}")
    return found["device"]


def write_whole(path: Path, text: str) -> None:
    """Replace a file in one step, so that a kill leaves the last whole version."""
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)


def benchmark(
    options: argparse.Namespace, models: list[str], work: Path, began: float
) -> list[str]:
    """Benchmark each model in turn, and return a line for each step that failed."""
    output, deadline = options.output, began + 60 * options.minutes
    commands = Commands(output / LOG, environment(work, options.device), began)
    device = find_device(commands, options.device, next_slot(began, deadline, 1).stop_commands_at)
    outcomes = {model: Outcome() for model in models}

    def publish(finished: bool = False) -> None:
        seconds = round(time.monotonic() - began, 1)
        raw = {"device": device, "seconds": seconds, "finished": finished}
        raw["models"] = {model: asdict(outcome) for model, outcome in outcomes.items()}
        write_whole(output / RAW, json.dumps(raw, indent=1))
        try:
            write_whole(output / TABLE, markdown(outcomes, device, seconds, finished))
        except Exception:  # it can be made again from the JSON, so the measuring must go on
            commands.note(traceback.format_exc(), shown=False)
            if finished:
                raise

    for done, (model, outcome) in enumerate(outcomes.items()):
        job = Job(model, device, options.banking77, work, output, commands, outcome, publish)
        try:
            job.complete(next_slot(time.monotonic(), deadline, len(models) - done))
        except Exception as error:  # the other model must still have its turn
            commands.note(traceback.format_exc(), shown=False)
            outcome.failures["the benchmark"] = repr(error)
    publish(finished=True)
    return [
        f"{model}: {step} failed: {reason}"
        for model, outcome in outcomes.items()
        for step, reason in outcome.failures.items()
    ]


def main() -> int:
    """Run the benchmark, and return its exit code."""
    began, options = time.monotonic(), parse_options()
    models = [options.only] if options.only else list(MODELS)
    # A background job ignores SIGINT, and so would the commands that must be stopped with it.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    try:
        check_input(options, models)
        clear_output(options.output)
        with tempfile.TemporaryDirectory(prefix="benchmark-", ignore_cleanup_errors=True) as work:
            failures = benchmark(options, models, Path(work), began)
    except BadInput as error:
        print(error, file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(f"Stopped. What was done is in {options.output}", file=sys.stderr)
        return 130
    print(f"Wrote {options.output / TABLE}")
    for failure in failures:
        print(f"error: {failure}", file=sys.stderr)
    if failures:
        fix = f"see {options.output / LOG}; if time ran out, use --only or more --minutes"
        print(f"fix: {fix}", file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())

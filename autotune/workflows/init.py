"""autotune init: a first study, fitted to a model or carried over from Model Analyzer."""

import copy
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autotune.errors import BadInput
from autotune.kinds import prepare
from autotune.kinds.baseline import baseline_must_work, open_bench
from autotune.kinds.defaults import quality_example
from autotune.measure.calibration import idle
from autotune.model.hub import repository_of
from autotune.ops.home import Home
from autotune.report.text import figure
from autotune.study.model_analyzer import convert
from autotune.study.reader import apply_override, make_study
from autotune.study.target import Target
from autotune.study.writer import study_text

TARGETS_MS = [step * 10**power for power in range(1, 6) for step in (2, 5, 10)]
GUESSED_MS = 100
LONE_REQUEST_MS = 60_000
STDOUT = Path("-")  # as the output: the study is returned, and no file is written


@dataclass(frozen=True)
class Written:
    path: Path
    warnings: tuple[str, ...] = ()
    not_carried_over: tuple[str, ...] = ()
    text: str = ""


def init(
    model: str, output: Path | None, overrides: Sequence[str], home: Home, wait_s: float
) -> Written:
    """Write a first study for a model. The model is loaded, so the study is known to run."""
    folder = output.parent if output else Path()
    if "://" in model and not _is_on_the_hub(model):  # an LLM server may read such a URL itself
        name, source = model.rstrip("/").rpartition("/")[2].removesuffix(".gguf"), model
    elif repository := repository_of(model, Path(), "MODEL"):
        name, source = repository.name, model
    else:
        given = Path(model).expanduser()
        name = given.resolve().name if given.is_dir() else given.stem
        source = str(given) if given.is_absolute() else os.path.relpath(given, folder)
    path = output if output and output != STDOUT else _study_path(name)
    _refuse_existing([] if output == STDOUT else [path])
    values: dict[str, Any] = {"model": source}
    places = {"model": "MODEL"}
    for override in overrides:
        apply_override(override, values, places)
    patient = {"target": {"p99_ms": LONE_REQUEST_MS}}
    job = prepare(make_study(patient | copy.deepcopy(values), places, path))
    with home.measuring(job, wait_s):
        bench = open_bench(job, home.variants)
        with baseline_must_work(job), bench.open(job.space.baseline) as session:
            lone = idle(session)
    usage = f"Check it with 'autotune check {path.name}', and tune with 'autotune run {path.name}'."
    heading, first = [usage], job.first_study(lone)
    if "target" not in values:
        values["target"] = {
            key: next((ms for ms in TARGETS_MS if ms >= least), TARGETS_MS[-1])
            for key, least in first.target.items()
        }
        lone_ms = figure(lone.latency_ms)
        heading.append(f"Set your own target: this one is from a lone request's {lone_ms} ms here.")
    if job.implied:
        values["quality"] |= job.implied
    if first.space:
        values.setdefault("search_space", first.space(Target.model_validate(values["target"])))
    values.setdefault("budget", {"minutes": first.minutes, "trials": 40})
    examples = {key: text for key, text in first.examples.items() if key not in values}
    is_classical = job.model.graph and job.model.graph.classical
    lists_precision = "precision" in values.get("search_space", ["precision"])
    if job.model.precision == "fp32" and not is_classical and not lists_precision:
        examples["search_space"] = "  precision: [fp32, fp16, int8]    # once quality is checked"
    warnings = tuple(note.words for note in job.notes if note.topic == "config")
    return _write(Written(output or path, warnings, (), study_text(values, heading, examples)))


def _is_on_the_hub(url: str) -> bool:
    try:
        return repository_of(url, Path(), "MODEL") is not None
    except BadInput:  # opening the model says this again, if its kind takes no other URL
        return False


def from_model_analyzer(
    config: Path, output: Path | None, overrides: Sequence[str]
) -> list[Written]:
    """Write a study for each model in a Model Analyzer config, loading none: they may be remote."""
    studies = convert(config, output.parent if output else Path())
    if output and len(studies) > 1:
        cause = f"{config} has {len(studies)} models, and each gets a study"
        raise BadInput("--output", cause, "leave it out, to have them named after the models")
    paths = [output if output and output != STDOUT else _study_path(name) for name in studies]
    _refuse_existing([] if output == STDOUT else paths)
    written = []
    for path, (values, lost) in zip(paths, studies.values(), strict=True):
        places = dict.fromkeys(values, str(config))
        for override in overrides:
            apply_override(override, values, places)
        warnings = [f"not carried over: {', '.join(lost)}"] if lost else []
        if "target" not in values:
            values["target"] = {"p99_ms": GUESSED_MS}
            warnings.append(f"it gives no latency bound, so p99_ms is {GUESSED_MS}: set your own")
        make_study(copy.deepcopy(values), places, path)
        heading = [f"From Model Analyzer's {config.name}."]
        heading += (f"Not carried over: {key}" for key in lost)
        text = study_text(values, heading, quality_example(["each input"]))
        notes = tuple(f"{path}: {warning}" for warning in warnings)
        written.append(Written(output or path, notes, tuple(lost), text))
    return list(map(_write, written))


def _study_path(name: str) -> Path:
    return Path(re.sub(r"[^\w.-]+", "_", name).lstrip(".-") + ".yaml")


def _refuse_existing(paths: Sequence[Path]) -> None:
    for path in paths:
        if os.path.lexists(path) or paths.count(path) > 1:
            raise BadInput(path, "this file exists", "move it, or name another with --output")
        if not path.parent.is_dir():
            raise BadInput(path, "its folder does not exist", "make it first")


def _write(study: Written) -> Written:
    if study.path != STDOUT:
        with study.path.open("x", encoding="utf-8") as file:
            file.write(study.text)
    return study

"""An LLM study's prompts and lengths, and the keys that do not suit it."""

from dataclasses import replace

import numpy as np

from autotune.data.column import column_of
from autotune.data.reading import read_rows
from autotune.data.rows import Rows
from autotune.data.sets import DataSets, Needs, for_scoring, scored_columns
from autotune.data.trace import read_lengths
from autotune.errors import BadInput
from autotune.load.generating import TOP_LOGPROBS
from autotune.load.payloads import MOST_ROTATION_ROWS
from autotune.load.prompts import Prompts
from autotune.model.source import Model
from autotune.serving.server import Server
from autotune.study.arrays import Array
from autotune.study.lengths import Lengths
from autotune.study.spec import Study, StudyFile

SCORED_TOKENS = 64  # of each answer, unless quality.max_tokens is set
LIKELIEST_TOKENS = 20  # at each position; vLLM gives no more
TENSOR_KEYS = {"pooling", "normalize", "pairs", "corpus", "annotations", "detection"}


def check_llm_keys(file: StudyFile) -> None:
    study = file.study
    keys = study.model_fields_set & {"calibration", "members", "preprocess", "shared_with"}
    others = {"repeats", "sequence_by", "sequence_length", "step_gap_ms"}
    unfit = [*keys, *(f"workload.{key}" for key in study.workload.model_fields_set & others)]
    if study.quality:
        unfit += (f"quality.{key}" for key in study.quality.model_fields_set & TENSOR_KEYS)
    if unfit:
        raise BadInput(file.place(unfit[0]), "this is not for an LLM", "leave it out")
    output = study.workload.output_tokens
    bounds_gaps = any(bound.measure in ("tpot", "itl") for bound in study.goal.bounds)
    if output and output.is_always_one and bounds_gaps:
        cause = "an answer of one token has no tpot or itl"
        raise BadInput(file.place("workload.output_tokens"), cause, "raise it, or bound ttft alone")
    if study.workload.inputs and study.workload.prompt_tokens:
        cause = "workload.inputs has the prompts"
        raise BadInput(file.place("workload.prompt_tokens"), cause, "keep one")


def read_prompts(file: StudyFile, model: Model, needs: Needs, with_logprobs: bool) -> DataSets:
    """Read the study's prompts, each with the most tokens that its answer may have."""
    study, spec, evaluation = file.study, file.study.quality, None

    def limited(rows: Rows, tokens: int, name: str = "most_tokens") -> Rows:
        most = column_of(np.full((len(rows), 1), tokens))
        return replace(rows, columns=rows.columns | {name: most})

    if spec:
        place = file.place("quality.data")
        kept = scored_columns(file, needs.kept)
        rows = for_scoring(file, read_rows(spec.data, model.inputs, place, kept))
        evaluation = limited(rows, spec.max_tokens or SCORED_TOKENS)
    traced = traced_lengths(file)
    if study.workload.inputs:
        place = file.place("workload.inputs")
        workload = limited(
            read_rows(study.workload.inputs, model.inputs, place).shuffled(study.seed), 4
        )
    elif evaluation is not None and not (study.workload.prompt_tokens or traced):
        workload = evaluation.unlabelled
    else:
        workload = limited(Rows.of("generated", {"prompt": np.array([[b"One"], [b"Two"]])}), 4)
        workload = workload.shuffled(study.seed)
    if evaluation is not None and with_logprobs:
        evaluation = limited(evaluation, LIKELIEST_TOKENS, TOP_LOGPROBS)
    return DataSets(workload, evaluation, None, ())


def prompts_for(
    study: Study,
    data: DataSets,
    server: Server,
    model: Model,
    prompt_tokens: Lengths | Array,
    output_tokens: Lengths | Array,
) -> Prompts:
    """Return what makes a study's requests for that server."""

    def encode(prompt: str, tokens: int) -> bytes:
        tensors = {"prompt": np.array([prompt], object), "tokens": np.array([tokens])}
        return server.wire.encode(model.name, tensors)

    rows, shared = data.workload, study.workload.shared_prefix or 0
    kept = range(0 if rows.source == "generated" else min(len(rows), MOST_ROTATION_ROWS))
    texts = [rows.request(row)["prompt"].item().decode(errors="replace") for row in kept]
    first = [encode("Count to ten.", 2)]
    return Prompts(first, encode, texts, prompt_tokens, output_tokens, shared)


def traced_lengths(file: StudyFile) -> tuple[Array, Array] | None:
    """Return the lengths of prompts and of answers in the study's trace, if it gives them."""
    arrivals = file.study.workload.arrivals
    place = file.place("workload.arrivals.trace")
    return read_lengths(arrivals.trace, arrivals.column, place) if arrivals.trace else None

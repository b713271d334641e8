"""Fills in the keys of `quality` that a study leaves open, from what is known of its model."""

from dataclasses import replace
from typing import Any

from autotune.converters.cache import as_file
from autotune.data.columns import LABELS, PAIRS, SIMILAR, TEXT, USUAL, first_present, is_index
from autotune.data.formats.chunk import Chunk, Wanted, plain_name
from autotune.data.reading import read_chunks
from autotune.errors import BadInput
from autotune.model import pbtxt
from autotune.model.conversion import LABELS as LABELS_FILE
from autotune.model.conversion import Conversion
from autotune.model.source import Model
from autotune.quality.classes import class_names
from autotune.quality.labels import respelt
from autotune.study.quality import QualitySpec
from autotune.study.spec import StudyFile

Keys = dict[str, Any]
UNLABELLED = ("agreement", "cosine", "matched_answers")  # metrics that need no column of labels
BY_LABELS = {"tagging": "span_f1", "answering": "answer_f1", "regression": "rmse"}
BY_BASELINE = {
    "classification": "agreement",
    "tagging": "agreement",
    "answering": "matched_answers",
    "embedding": "cosine",
}


def with_implied(file: StudyFile, model: Model) -> tuple[StudyFile, Keys, list[str]]:
    """Return the study with those keys filled in, then the keys, and a note on any guess."""
    if (spec := file.study.quality) is None:
        return file, {}, []
    keys = _of_conversion(file, model, model.conversion) if model.conversion else {}
    if not spec.output and (output := _judged_output(file, model, keys.get("metric", spec.metric))):
        keys["output"] = output
    study = file.study.model_copy(update={"quality": spec.model_copy(update=keys)})
    named = (
        f"quality.{key} is taken to be {keys[key]!r}"
        for key in ("labels", "group_by", "pairs")
        if key in keys
    )
    notes = [f"{words}: set it, to that or to another" for words in named]
    has_labels = spec.has_labels or "labels" in keys
    if model.conversion and model.conversion.task != "embedding" and not has_labels:
        notes += (
            []
            if spec.metric
            else ["no column of labels was found: set quality.labels, if there is one"]
        )
    return file.model_copy(update={"study": study}), keys, notes


def with_labels(file: StudyFile, model: Model) -> Model:
    """Give a converted model the study's names for its classes, for Triton to answer with."""
    if not (model.conversion and file.study.quality and file.study.quality.classes):
        return model
    config, names = pbtxt.copy(model.config), class_names(file, model)
    for output in config.output:
        if output.name == model.conversion.output and list(output.dims) == [len(names)]:
            output.label_filename = LABELS_FILE
            labels = {LABELS_FILE: as_file("".join(f"{name}\n" for name in names).encode())}
            forms = {
                name: replace(own, files=own.files | labels) for name, own in model.forms.items()
            }
            return replace(model, config=config, files=model.files | labels, forms=forms)
    return model


def _judged_output(file: StudyFile, model: Model, metric: str | None) -> str | None:
    """Choose among several outputs, where the model's files or the metric say which is meant."""
    if len(model.outputs) < 2:
        return None
    if model.conversion:
        return None if model.conversion.task == "answering" else model.conversion.output
    if not plain_name(metric or "").replace("-", "_").startswith(("roc_auc", "top")):
        return None
    floats = [tensor.name for tensor in model.outputs if tensor.dtype.kind == "f"]
    if not floats:
        cause = f"{metric} needs scores, and no output of the model is floating point"
        raise BadInput(file.place("quality.metric"), cause, "use accuracy or f1")
    named = [name for name in floats if "prob" in name.lower()]
    return chosen[0] if len(chosen := named or floats) == 1 else None


def _of_conversion(file: StudyFile, model: Model, own: Conversion) -> Keys:
    spec, steps = file.study.quality, file.study.preprocess
    assert spec
    named = [*filter(None, [spec.labels]), *steps.text, *steps.columns, *own.columns]
    wanted = Wanted(model.inputs, named, usual=USUAL)
    try:
        first = next(read_chunks(spec.data, wanted, file.place("quality.data")), Chunk({}, 0))
    except OSError:  # reading it whole will say why
        return {}
    keys: Keys = {}
    if own.task == "embedding" and not (spec.pairs or spec.corpus or steps.text):
        keys |= {"pairs": pair} if (pair := first_present(SIMILAR, first.columns)) else {}
    has_task = own.task != "embedding" or spec.pairs or keys
    reads_labels = (spec.metric or "").lower() not in UNLABELLED and not own.each_alone
    if has_task and reads_labels and not spec.has_labels:
        used = [
            *named,
            *(t.name for t in model.inputs),
            *filter(None, [spec.group_by, spec.slice_by]),
        ]
        keys |= {"labels": found} if (found := _label_column(first, own, spec, used)) else {}
    if spec.metric or spec.corpus:
        return keys
    if not (labels := keys.get("labels", spec.labels)):
        metric = "cosine" if own.each_alone else BY_BASELINE.get(str(own.task))
        return keys | ({"metric": metric} if metric else {})
    texts = steps.text or first_present(PAIRS, first.columns)
    if own.task == "scoring" and len(texts) == 2:
        return keys | _for_pairs(first, spec, texts[0], labels)
    if own.task == "classification":
        has_scores = model.outputs[-1].dtype.kind == "f" and own.output == model.outputs[-1].name
        by_area = own.is_tabular and model.outputs[-1].shape[-1] == 2 and has_scores
        return keys | {"metric": "roc_auc" if by_area else "accuracy"}
    return keys | ({"metric": BY_LABELS[own.task]} if own.task in BY_LABELS else {})


def _values(first: Chunk, name: str) -> list[str]:
    columns = first_present([(plain_name(name),)], first.columns)
    return [str(cell).strip() for key in columns for cell in first.columns[key]]


def _label_column(first: Chunk, own: Conversion, spec: QualitySpec, used: list[str]) -> str | None:
    """Find the labels: by the names of the classes, by a usual name, or as the only column left."""
    taken = {*map(plain_name, used), *(() if own.is_tabular else TEXT)}
    spare = [key for key in first.columns if plain_name(key) not in taken and not is_index(key)]
    classes = spec.classes if len(spec.classes) > 1 else own.classes
    are_words = not all(name.lstrip("-").replace(".", "").isdecimal() for name in classes)
    naming = [
        key for key in spare if are_words and {*respelt(_values(first, key), classes)} <= {*classes}
    ]
    candidates = naming or spare
    if usual := first_present(zip(LABELS), candidates):
        return usual[0]
    return candidates[0] if len(candidates) == 1 and (naming or own.columns) else None


def _for_pairs(first: Chunk, spec: QualitySpec, query: str, labels: str) -> Keys:
    """Choose how to judge a model that scores pairs: as a reranker, if its first texts repeat."""
    queries = _values(first, query)
    if spec.group_by or len(set(queries)) <= len(queries) / 2:
        return {"metric": "ndcg@10"} | ({} if spec.group_by else {"group_by": query})
    return {"metric": "roc_auc" if len(set(_values(first, labels))) == 2 else "spearman"}

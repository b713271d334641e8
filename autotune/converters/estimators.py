"""Loads a tabular model with its own library. Runs in the converter's process."""

import importlib
import json
import warnings
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from autotune.converters.checkpoints import TRUST_PICKLE
from autotune.converters.job import Job, Unconvertible
from autotune.study.arrays import Array

FEATURES = "features"  # the name of the one input
OPSET = 15  # the latest that the converters for trees take
OPSETS = {"": OPSET, "ai.onnx.ml": 3}
# skops trusts none of these unasked. They hold only data, though a crafted tree may crash a reader.
PLAIN_TYPES = ("sklearn.", "numpy.", "xgboost.", "lightgbm.", "collections.")
BY_HAND = "convert it to ONNX yourself, and give that file"


@dataclass(frozen=True)
class Estimator:
    library: str
    graph: Any  # the ONNX model
    predict: Callable[[pd.DataFrame], Array]  # its probabilities if it has them, else its answers
    columns: Sequence[str]  # as it names them; empty if it does not
    classes: Sequence[Any] = ()  # a range, where it knows only their number
    categories: dict[str, Sequence[Any]] = field(default_factory=dict)  # that it takes as codes
    choices: dict[str, Sequence[Any]] = field(default_factory=dict)  # that it encodes itself
    # The least and the greatest value of each feature, where it compares them as 64-bit floats.
    spans: dict[int, tuple[float, float]] = field(default_factory=dict)


def load(job: Job) -> Estimator:
    if job.kind == "xgboost":
        import xgboost

        data = job.source.read_bytes().removeprefix(b"\xef\xbb\xbf")
        return _xgboost(xgboost.Booster(model_file=bytearray(data)))
    if job.kind == "lightgbm":
        import lightgbm

        return _lightgbm(lightgbm.Booster(model_str=job.source.read_text(encoding="utf-8-sig")))
    model = _unpacked(job)
    model = getattr(model, "best_estimator_", model)
    match type(model).__module__.partition(".")[0]:
        case "xgboost":
            if not np.isnan(getattr(model, "missing", np.nan)):
                raise Unconvertible(f"it takes {model.missing} for a missing value", BY_HAND)
            return _xgboost(model.get_booster() if hasattr(model, "get_booster") else model)
        case "lightgbm":
            return _lightgbm(getattr(model, "booster_", model), getattr(model, "classes_", ()))
    if not hasattr(model, "predict") or not hasattr(model, "n_features_in_"):
        cause = f"it holds a {type(model).__name__}, and no fitted model of a table's columns"
        raise Unconvertible(cause, f"save the fitted estimator alone; or {BY_HAND}")
    return _scikit_learn(model)


def _unpacked(job: Job) -> Any:
    if job.kind == "pickle":
        import joblib

        return joblib.load(job.source)
    from skops import io

    types = io.get_untrusted_types(file=job.source)
    if (
        odd := [name for name in types if not name.startswith(PLAIN_TYPES)]
    ) and not job.trust.pickle:
        raise Unconvertible(f"loading it would import {odd[0]}, which can run code", TRUST_PICKLE)
    return io.load(job.source, trusted=types)


def _both_classes(scores: Array, classes: Sequence[Any]) -> Array:
    return np.stack([1 - scores, scores], axis=1) if len(classes) and scores.ndim == 1 else scores


def _xgboost(booster: Any) -> Estimator:
    import onnxmltools
    import xgboost
    from onnxmltools.convert.common.data_types import FloatTensorType

    columns, kinds = booster.feature_names or (), booster.feature_types
    categories = {}
    if "c" in (kinds or ()):
        named = booster.get_categories(export_to_arrow=True).to_arrow() or ()
        categories = {name: own.to_pylist() for name, own in named if own is not None}
    if (best := booster.attr("best_iteration")) is not None:  # as its estimators predict
        booster = booster[: int(best) + 1]
    booster.feature_names = None  # the converter reads only its own f0, f1 and so on
    # Nor does it read a split on a column of booleans, which splits as one of floats does.
    booster.feature_types = kinds and ["c" if kind == "c" else "float" for kind in kinds]
    learner = json.loads(booster.save_config())["learner"]
    objective, count = (
        learner["objective"]["name"],
        int(learner["learner_model_param"]["num_class"]),
    )
    if objective == "multi:softmax":
        booster.set_param("objective", "multi:softprob")
    classes = range(count or (2 if objective == "binary:logistic" else 0))
    types = [(FEATURES, FloatTensorType([None, booster.num_features()]))]

    def predict(rows: pd.DataFrame) -> Array:
        table = xgboost.DMatrix(
            rows.to_numpy(), feature_types=booster.feature_types, enable_categorical=True
        )
        return _both_classes(booster.predict(table), classes)

    graph = onnxmltools.convert_xgboost(booster, initial_types=types, target_opset=OPSET)
    return Estimator(f"xgboost {xgboost.__version__}", graph, predict, columns, classes, categories)


def _lightgbm(booster: Any, classes: Sequence[Any] = ()) -> Estimator:
    import lightgbm
    import onnxmltools
    from onnxmltools.convert.common.data_types import FloatTensorType

    about, names = booster.dump_model(), booster.feature_name()
    count = about["num_class"] if about["num_class"] > 1 else 2 * ("binary" in about["objective"])
    classes = list(classes) or range(count)
    categories = {}
    if coded := booster.pandas_categorical:
        listed = booster.params.get("categorical_feature") or booster.params.get(
            "categorical_column"
        )
        places = listed.split(",") if isinstance(listed, str) else listed or ()
        if len(places) != len(coded):
            cause = "it does not say which columns its categories are of"
            raise Unconvertible(cause, "train it on their codes, as whole numbers")
        categories = {names[int(at)]: own for at, own in zip(places, coded, strict=True)}
    types = [(FEATURES, FloatTensorType([None, len(names)]))]
    graph = onnxmltools.convert_lightgbm(
        booster, initial_types=types, zipmap=False, target_opset=OPSET
    )
    return Estimator(
        f"lightgbm {lightgbm.__version__}",
        graph,
        lambda rows: _both_classes(booster.predict(rows.to_numpy()), classes),
        () if names == [f"Column_{at}" for at in range(len(names))] else names,
        classes,
        categories,
        spans={
            names.index(name): (own["min_value"], own["max_value"])
            for name, own in about["feature_infos"].items()
            if not own["values"]
        },
    )


def _scikit_learn(model: Any) -> Estimator:
    import sklearn
    from skl2onnx import convert_sklearn
    from skl2onnx.common.data_types import FloatTensorType, Int64TensorType, StringTensorType
    from sklearn.preprocessing import StandardScaler

    columns, copy = list(getattr(model, "feature_names_in_", ())), deepcopy(model)
    types, steps = [(FEATURES, FloatTensorType([None, model.n_features_in_]))], list(_steps(copy))
    choices: dict[str, Sequence[Any]] = {}
    if columns and hasattr(steps[0], "transformers_"):  # each column is then an input
        choices = _choices(steps[0], columns)
        kinds = {"O": StringTensorType, "U": StringTensorType, "i": Int64TensorType}
        of_column = {name: kinds.get(np.asarray(own).dtype.kind) for name, own in choices.items()}
        types = [(name, (of_column.get(name) or FloatTensorType)([None, 1])) for name in columns]
    _register(steps[-1])
    convert = partial(convert_sklearn, copy, initial_types=types, target_opset=OPSETS)
    # A tree's split may lie right on a scaled value, which must then round as scikit-learn's does.
    exact = {StandardScaler: {"div": "div_cast"}}
    last = {"zipmap": False} if hasattr(model, "classes_") else {}
    try:
        graph = convert(options=exact | {id(steps[-1]): last})
    except NameError:  # this is how it says that the estimator has no such option
        graph = convert(options=exact | {id(steps[-1]): {"nocl": False}})
    classes = getattr(model, "classes_", ())
    if len(classes) and not hasattr(model, "predict_proba"):  # any scores are the converter's own
        del graph.graph.output[1:]

    def predict(rows: pd.DataFrame) -> Array:
        with warnings.catch_warnings(action="ignore"):
            method = getattr(model, "predict_proba", model.predict)
            return np.asarray(method(rows if columns else rows.to_numpy()))

    library = f"scikit-learn {sklearn.__version__}"
    return Estimator(library, graph, predict, columns, classes, choices=choices)


def _choices(transformer: Any, columns: list[str]) -> dict[str, Sequence[Any]]:
    """Return the categories of each column that is encoded. A tensor of text cannot hold NaN, so
    the steps are changed to take an empty string for it."""
    found, names = dict[str, Sequence[Any]](), pd.Series(columns, columns)
    for _, inner, chosen in transformer.transformers_:
        for step in _steps(inner):
            if getattr(getattr(step, "statistics_", None), "dtype", None) == np.dtype(object):
                step.missing_values = "" if pd.isna(step.missing_values) else step.missing_values
            if hasattr(step, "categories_"):
                picked = (
                    names.iloc[chosen] if np.asarray(chosen).dtype.kind == "i" else names[chosen]
                )
                found |= dict(zip(picked, step.categories_, strict=True))
                step.categories_ = [
                    np.where(pd.isna(own), "", own) if own.dtype == object else own
                    for own in step.categories_
                ]
    return found


def _register(last: Any) -> None:
    """Let skl2onnx convert a pipeline whose last step is XGBoost's or LightGBM's."""
    from skl2onnx import update_registered_converter
    from skl2onnx.common import shape_calculator

    library = type(last).__module__.partition(".")[0]
    if not (name := {"xgboost": "XGBoost", "lightgbm": "LightGbm"}.get(library)):
        return
    module = importlib.import_module(f"onnxmltools.convert.{library}.operator_converters.{name}")
    kind = "classifier" if hasattr(last, "classes_") else "regressor"
    shapes = getattr(shape_calculator, f"calculate_linear_{kind}_output_shapes")
    options = (
        {"nocl": [True, False], "zipmap": [True, False]}
        if kind == "classifier"
        else {"split": None}
    )
    convert = getattr(module, f"convert_{library}")
    update_registered_converter(type(last), type(last).__name__, shapes, convert, options=options)


def _steps(model: Any) -> Iterator[Any]:
    """Yield the steps of a pipeline, and of pipelines within it; or else the model itself."""
    if hasattr(model, "steps"):
        for _, step in model.steps:
            yield from _steps(step)
    else:
        yield model

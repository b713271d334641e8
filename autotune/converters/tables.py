"""Recognises the file of a tabular model, and has it converted."""

from pathlib import Path

from autotune.converters.cache import converted
from autotune.converters.checkpoints import TRUST_PICKLE
from autotune.converters.job import Trust
from autotune.errors import BadInput, require
from autotune.model.conversion import Conversion
from autotune.model.files import sha256

PICKLES = (".joblib", ".pkl", ".pickle", ".sav")
NEEDS = {
    "xgboost": ("xgboost", "onnxmltools"),
    "lightgbm": ("lightgbm", "onnxmltools"),
    "skops": ("skops", "skl2onnx"),
    "pickle": ("skl2onnx",),
}


def tabular_kind(path: Path) -> str | None:
    """Tell a tabular model's format. XGBoost's and LightGBM's files go by many suffixes."""
    with path.open("rb") as file:
        start = file.read(256)
    if path.suffix.lower() == ".skops":
        return "skops"
    if path.suffix.lower() in PICKLES or start[:2] in (b"\x80\x04", b"\x80\x05"):
        return "pickle"
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip()
    if text.startswith(b"{") and b"learner" in text:
        return "xgboost"
    return "lightgbm" if text.split()[:1] == [b"tree"] else None


def from_file(path: Path, kind: str, trust: Trust, place: str) -> Conversion:
    if kind == "pickle" and not trust.pickle:
        fix = f"{TRUST_PICKLE}; or save it with skops.io.dump, or its library's save_model"
        raise BadInput(place, f"{path.name} is a pickle, which can run code", fix)

    def stage(_: Path) -> Path:
        for module in NEEDS[kind]:
            require(module, "tabular", place)
        return path.absolute()

    return converted(kind, sha256(path), trust, stage, path.name, place)

"""Writes docs/study.schema.json, for editors, from the study's types."""

import json
from pathlib import Path
from typing import Any

import yaml

from autotune.records.backends import PROVIDERS, selectable_backends
from autotune.records.objectives import OBJECTIVES
from autotune.study.presets import preset_recipe, presets
from autotune.study.server import LAUNCHES, TRANSPORTS
from autotune.study.space import PRECISIONS, QUANTIZATIONS
from autotune.study.spec import Study
from autotune.study.target import MEASURES, PERCENTILES, Bound

DOCS = Path(__file__).resolve().parent.parent / "docs"
MEANINGS = yaml.safe_load(Path(__file__).with_name("study_keys.yaml").read_text())
TIMES = {
    "latency": "a request's latency",
    "ttft": "the time to a stream's first token",
    "tpot": "a stream's mean time for each later token",
    "itl": "the gap between a stream's parts",
}
MEANINGS["Target"] |= {
    Bound(measure, p / 100, 0).key: f"The bound on the p{p} of {TIMES[measure]}, in milliseconds."
    for measure in MEASURES
    for p in PERCENTILES
}
RECIPES = {
    name: preset_recipe(name) for name in presets() if "servers:" in presets()[name].read_text()
}
LLM_PRECISIONS = [
    p for r in RECIPES.values() if "precision" in r.knobs for p in r.knobs["precision"].values
]
WORDS = {
    "backend": (*selectable_backends(), *RECIPES),
    "precision": tuple(dict.fromkeys((*PRECISIONS, *LLM_PRECISIONS))),
    "endpoint": ("chat", "completions"),
    "quantization": QUANTIZATIONS,
    "device": ("cpu", "gpu"),
    "provider": PROVIDERS,
    "objectives": OBJECTIVES,
    "pick": OBJECTIVES,
    "launch": ("auto", *LAUNCHES),
    "transport": TRANSPORTS,
    "protocol": ("http", "grpc", "openai"),
}
TEXT = {"type": "string"}
AMOUNT, RANGE = ({"$ref": f"#/$defs/{name}"} for name in ("Amount", "Range"))
AN_AMOUNT = {
    "type": ["number", "string"],
    "pattern": r"^\s*[-+]?[\d._]+([eE][-+]?\d+)?\s*[a-zA-Z%]*$",
}
A_RANGE = {
    "type": "object",
    "properties": {
        key: AMOUNT | {"description": words} for key, words in MEANINGS["Range"].items()
    },
    "required": ["min", "max"],
    "additionalProperties": False,
}
# What a section may be written as, beside a mapping.
SHORT_FORMS = {
    "SearchSpace": TEXT,
    "OwnVariant": TEXT,
    "Lengths": AMOUNT,
    "Effect": {"type": "array"},
    "Knob": {"type": "array"},
    "Arrivals": {"enum": ["poisson", "constant"]},
}


def loosened(node: Any, key: str) -> Any:
    """As the reader takes it: with units, in any letter case, and one value for a list."""
    if "anyOf" in node:
        return loosened(node["anyOf"][0], key)  # the other is null
    if "$ref" in node:
        name = node["$ref"].rpartition("/")[2]
        if name == "MaxDrop":
            return AMOUNT
        return {"anyOf": [{"$ref": node["$ref"]}, *filter(None, [SHORT_FORMS.get(name)])]}
    match node["type"]:
        case "array":
            one = loosened(node["items"], key)
            ranged = [RANGE] if node["items"].get("type") == "integer" else []
            return {"anyOf": [one, {"type": "array", "items": one}, *ranged]}
        case "object":
            inner = {} if key == "config" else loosened(node["additionalProperties"], "")
            return {"type": "object", "additionalProperties": inner}
        case "number" | "integer":
            return AMOUNT
        case "string" if key in WORDS:
            pattern = "|".join("".join(f"[{c}{c.upper()}]" for c in word) for word in WORDS[key])
            return {"anyOf": [{"enum": list(WORDS[key])}, TEXT | {"pattern": f"^({pattern})$"}]}
        case "string":
            return {"type": ["string", "number"]}
    return {"type": node["type"]}


def schema() -> dict[str, Any]:
    # Sections are published under their titles, and PresetKnob's is Knob.
    strict = json.loads(json.dumps(Study.model_json_schema()).replace("/PresetKnob", "/Knob"))
    sections = dict(sorted((node["title"], node) for node in strict["$defs"].values()))

    def section(node: dict[str, Any]) -> dict[str, Any]:
        properties = {
            key: {"description": MEANINGS[node["title"]][key]} | loosened(inner, key)
            for key, inner in node["properties"].items()
        }
        required = [key for key in node.get("required", ()) if key != "name"]
        shape = {"type": "object", "properties": properties, "additionalProperties": False}
        return shape | ({"required": required} if required else {})

    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "An autotune study",
        **section(strict),
        "$defs": {name: section(node) for name, node in sections.items() if name != "MaxDrop"}
        | {"Amount": AN_AMOUNT, "Range": A_RANGE},
    }


if __name__ == "__main__":
    (DOCS / "study.schema.json").write_text(json.dumps(schema(), indent=1) + "\n")

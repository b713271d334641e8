"""Writes a study as commented YAML."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from autotune.study.spec import Study

COMMENTS = {
    "target": "The latency to keep to. Throughput is the most traffic that does.",
    "workload": "Real requests. Without them, the evaluation rows or generated ones are sent.",
    "quality": "An evaluation set. Without one, nothing checks that the answers stay as good.",
    "search_space": "What to try. A knob left out stays as the model has it.",
    "budget": "Whichever ends first. A run that has converged stops sooner.",
}


class _Dumper(yaml.SafeDumper):
    """Writes YAML that quotes no number or boolean, since our reader keeps all but null as text."""


_Dumper.yaml_implicit_resolvers = {}
_Dumper.add_implicit_resolver("tag:yaml.org,2002:null", re.compile(r"^(~|null|Null|NULL|)$"), None)


def _as_text(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _as_text(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_text, value))
    return str(value).lower() if isinstance(value, bool) else value if value is None else str(value)


_Dumper.add_representer(
    list, lambda dumper, items: dumper.represent_sequence("tag:yaml.org,2002:seq", items, True)
)


def _commented(text: str) -> str:
    """Return text as YAML comment lines, without the control characters that could end one."""
    return "".join(f"# {''.join(filter(str.isprintable, line))}\n" for line in text.splitlines())


def study_text(
    values: Mapping[str, Any], heading: Sequence[str], examples: Mapping[str, str]
) -> str:
    """Return a study as YAML under a heading, with each key's example as a comment."""
    text = _commented("\n".join(heading))
    for key in [*Study.model_fields, *(key for key in values if key not in Study.model_fields)]:
        if key in values or key in examples:
            text += "\n" + _commented(COMMENTS[key]) if key in COMMENTS else ""
        if key in values:
            part = {key: _as_text(values[key])}
            text += yaml.dump(part, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=100)
        if key in examples:
            text += _commented(examples[key])
    return text

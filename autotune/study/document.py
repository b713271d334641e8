"""Parses YAML into plain values, and remembers the line of each key."""

from pathlib import Path
from typing import Any

import yaml

from autotune.errors import BadInput

MOST_BYTES = 1_000_000
MOST_VALUES = 100_000
MOST_DEPTH = 20


def read_document(
    path: Path, place: object, prefix: str = "", may_repeat: bool = False
) -> tuple[Any, dict[str, str]]:
    try:
        with path.open("rb") as file:
            text = file.read(MOST_BYTES + 1)
    except OSError as error:
        cause = f"cannot read {path}: {error.strerror}"
        raise BadInput(place, cause, "give the path of a YAML file") from None
    if len(text) > MOST_BYTES:
        raise BadInput(path, "this file is over 1 MB", "give the path of a YAML study")
    return parse_document(text, str(path), prefix, may_repeat)


def parse_document(
    text: str | bytes, source: str, prefix: str = "", may_repeat: bool = False
) -> tuple[Any, dict[str, str]]:
    """Parse YAML into values and the line of each dotted key. `prefix` is their parent key. With
    `may_repeat`, a key may come twice with the same value."""
    places: dict[str, str] = {}
    values = 0

    def build(node: yaml.Node, key: str, depth: int) -> Any:
        nonlocal values
        values += 1
        line = f"{source}:{node.start_mark.line + 1}"
        if depth > MOST_DEPTH or values > MOST_VALUES:
            cause = "this nests too deeply, or its aliases expand too far"
            raise BadInput(line, cause, "flatten it")
        if isinstance(node, yaml.SequenceNode):
            return [build(item, key, depth + 1) for item in node.value]
        if not isinstance(node, yaml.MappingNode):
            return _scalar(node, line)
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for name_node, value_node in node.value:
            name, line = str(name_node.value), f"{source}:{name_node.start_mark.line + 1}"
            if name == "<<" and isinstance(value_node, yaml.MappingNode):
                merged |= build(value_node, key, depth + 1)
                continue
            full = f"{key}.{name}" if key else name
            first, places[full] = places.get(full), line
            value = build(value_node, full, depth + 1)
            if name in own and not (may_repeat and own[name] == value):
                raise BadInput(line, f"'{full}' is already set at {first}", "keep one")
            own[name] = value
        return merged | own

    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        marks = [mark.line + 1 for mark in (error.context_mark, error.problem_mark) if mark]
        start = f" ({error.context}, from line {marks[0]})" if error.context_mark else ""
        cause = f"this is not valid YAML: {error.problem}{start}"
        fix = "indent with spaces, close each bracket and quote, and put a space after each colon"
        raise BadInput(f"{source}:{marks[-1]}", cause, fix) from None
    except (yaml.YAMLError, RecursionError) as error:
        cause = f"this is not YAML text: {str(error).splitlines()[0]}"
        raise BadInput(source, cause, "save the study as YAML, in UTF-8") from None
    return (None if root is None else build(root, prefix, 0)), places


def _scalar(node: yaml.Node, line: str) -> Any:
    """Return a scalar as text or None. Numbers are parsed later, as YAML 1.1 reads 010 as 8."""
    if not node.tag.startswith("tag:yaml.org,2002:") or "python/" in node.tag:
        raise BadInput(line, f"the tag {node.tag} is not supported", "write the value plainly")
    return None if node.tag.endswith(":null") else node.value

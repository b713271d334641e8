"""Sets any field of a config.pbtxt by its path, such as `optimization.priority`."""

import re
from typing import Any

from google.protobuf import text_format

from autotune.errors import suggest
from autotune.model.pbtxt import ModelConfig
from autotune.study.values import Invalid

# Paths that cannot be swept this way, and what to do instead.
RESERVED = {
    r"max_batch_size": "use search_space.max_batch_size",
    r"dynamic_batching(\.max_queue_delay_microseconds)?": "use search_space.queue_delay_us",
    r"instance_group(\.\d+)?(\.(count|kind|gpus))?": "use search_space.instance_count or device",
    r"name|backend|platform|runtime|default_model_filename|cc_model_filenames.*|version_policy.*"
    r"|(input|output)(\.\d+)?(\.(name|data_type|dims|reshape.*))?": "list it under 'variants'",
    r"sequence_batching\.\w+\.max_queue_delay_microseconds": "use search_space.queue_delay_us",
    r"(sequence_batching(?!\.(oldest|direct)\.)|ensemble_scheduling|model_transaction_policy).*": (
        "leave it out"
    ),
    r"parameters\.runner_(backend|precision).*": "use search_space.backend or precision",
    r"parameters\.(runner_threads|intra_op_thread_count).*": "use threads_per_instance",
    r"parameters\.runner_pads.*": "use search_space.pad_batches",
    r"response_cache.*": "use search_space.response_cache, with workload.repeats",
}


def set_field(config: ModelConfig, path: str, value: str) -> None:
    """Set a field by its path, or raise Invalid. With no index, set it in each entry of a list."""
    for pattern, fix in RESERVED.items():
        if re.fullmatch(pattern, path):
            raise Invalid(f"{path} cannot be swept by its path", fix)
    scheduler = config.WhichOneof("scheduling_choice") or "dynamic_batching"
    if scheduler == "sequence_batching":
        scheduler += ".oldest" if config.sequence_batching.HasField("oldest") else ".direct"
    if re.match(r"(dynamic|sequence)_batching\.", path) and not path.startswith(scheduler):
        raise Invalid(f"the model's scheduler is {scheduler}", "name a field of that one")
    if path.startswith("parameters."):  # its keys may hold dots
        key = path.removeprefix("parameters.").removesuffix(".string_value")
        config.parameters[key].string_value = value
    else:
        _set(config, path.split("."), value)


def _set(message: Any, path: list[str], value: str) -> None:
    name, *rest = path
    known = message.DESCRIPTOR.fields_by_name
    if name not in known:
        raise Invalid(f"{message.DESCRIPTOR.name} has no field '{name}'", suggest(name, known))
    field, inner = known[name], getattr(message, name)
    if not rest:
        _assign(message, field, value)
    elif field.message_type is None:
        raise Invalid(f"'{name}' has no fields", "end the path there")
    elif field.message_type.GetOptions().map_entry:
        _set_entry(inner, field.message_type, rest, value)
    elif not field.is_repeated:
        _set(inner, rest, value)
    else:
        index = int(rest.pop(0)) if rest[0].isdecimal() else None
        if not rest or (index or 0) > len(inner):
            fix = f"name a field of an entry from 0 to {len(inner)}, as in {name}.0.name"
            raise Invalid(f"this is no field of '{name}'", fix)
        if (index or 0) == len(inner):
            inner.add()
        for entry in inner if index is None else [inner[index]]:
            _set(entry, list(rest), value)


def _set_entry(entries: Any, kind: Any, path: list[str], value: str) -> None:
    key_field, value_field = kind.fields
    textual = key_field.type == key_field.TYPE_STRING
    if value_field.message_type is None and textual:
        entries[".".join(path)] = value
    elif len(path) > 1 and (textual or re.fullmatch(r"[0-9]{1,18}", path[0])):
        _set(entries[path[0] if textual else int(path[0])], path[1:], value)
    else:
        raise Invalid(f"'{'.'.join(path)}' is not a key and a field", "write it as KEY.FIELD")


def _assign(message: Any, field: Any, value: str) -> None:
    message.ClearField(field.name)
    message.SetInParent()
    if field.type == field.TYPE_STRING:
        if field.is_repeated:
            getattr(message, field.name).extend(re.findall(r"[^\[\], ]+", value))
        else:
            setattr(message, field.name, value)
        return
    literal = value.upper() if field.enum_type else value if field.message_type else value.lower()
    parsed = type(message)()
    try:
        text_format.Parse(f"{field.name}: {literal}", parsed)
        sound = all(other == field for other, _ in parsed.ListFields())
    except text_format.ParseError:
        sound = False
    if not sound:
        fix = "write it as in config.pbtxt"
        if field.enum_type:
            fix = f"use one of: {', '.join(field.enum_type.values_by_name)}"
        raise Invalid(f"'{value}' is not a value of {field.name}", fix)
    message.MergeFrom(parsed)

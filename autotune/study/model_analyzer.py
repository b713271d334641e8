"""Converts Model Analyzer's YAML config into studies."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from autotune.errors import BadInput
from autotune.study.document import read_document
from autotune.study.values import listed

Values = dict[str, Any]
LAUNCHES = {"local": "local", "docker": "docker", "remote": "attach"}
OBJECTIVES = {
    "perf_throughput": "throughput",
    "gpu_used_memory": "memory",
    "cpu_used_ram": "memory",
    **{f"perf_latency_{kind}": "latency" for kind in ("avg", "p90", "p95", "p99")},
}
TUNED = "model_config_parameters."
RENAMED = {
    "latency_budget": "target.p99_ms",
    **{f"constraints.perf_latency_p{p}.max": f"target.p{p}_ms" for p in (90, 95, 99)},
    "constraints.gpu_used_memory.max": "constraints.gpu_memory_mb",
    "constraints.cpu_used_ram.max": "constraints.host_memory_mb",
    "client_protocol": "server.protocol",
    "gpus": "server.gpus",
    "optuna_max_trials": "budget.trials",
    f"{TUNED}max_batch_size": "search_space.max_batch_size",
    f"{TUNED}instance_group.count": "search_space.instance_count",
    f"{TUNED}dynamic_batching.max_queue_delay_microseconds": "search_space.queue_delay_us",
    f"{TUNED}dynamic_batching.preferred_batch_size": "search_space.preferred_batch_size",
}
BY_LAUNCH = {
    "local": {"triton_server_path": "binary"},
    "docker": {"triton_docker_image": "image"},
    "attach": {
        "triton_http_endpoint": "url",
        "triton_grpc_endpoint": "grpc_url",
        "triton_metrics_url": "metrics_url",
    },
}


def convert(path: Path, folder: Path) -> dict[str, tuple[Values, list[str]]]:
    """Return, for each model of a Model Analyzer config, a study's values and the keys it loses.
    The config's paths are relative to the working folder, and the study's to `folder`."""
    document, _ = read_document(path, "--from-model-analyzer", may_repeat=True)
    required = ("model_repository", "profile_models")
    if not isinstance(document, dict) or not all(document.get(key) for key in required):
        cause = "it lacks model_repository or profile_models"
        raise BadInput(path, cause, "add those that you give Model Analyzer on its command line")
    models, repository = document.pop("profile_models"), Path(str(document.pop("model_repository")))
    studies, members = {}, dict(_models(document.pop("bls_composing_models", None) or []))
    for name, own in _models(models):
        keys = dict(_flat(document | own))  # a model's own section takes the general one's place
        replaced = [key for key, _ in _flat(document) if key not in keys]
        values, lost = _study(keys, _relative_to(folder, repository / name), folder)
        lost += _add_members(values, members)
        studies[name] = values, [*lost, *replaced]
    return studies


def _add_members(study: Values, members: dict[str, Values]) -> list[str]:
    """Add the models that a BLS model calls to its study, and return the keys that they lose."""
    lost: list[str] = []
    for name, own in members.items():
        study.setdefault("members", []).append(name)
        keys = dict(_flat(own))
        tuned = {key: keys.pop(key) for key in list(keys) if key.startswith((TUNED, "cpu_only"))}
        found, left = _study(tuned | {"run_config_search_disable": "true"}, name, Path())
        if space := found.get("search_space"):
            study.setdefault("search_space", {}).setdefault("members", {})[name] = space
        lost += (f"bls_composing_models.{name}.{key}" for key in (*left, *keys))
    return lost


def _relative_to(folder: Path, path: Path) -> str:
    return str(path) if path.is_absolute() else os.path.relpath(path, folder)


def _models(models: Any) -> Iterator[tuple[str, Values]]:
    for entry in models.split(",") if isinstance(models, str) else listed(models):
        for name, own in entry.items() if isinstance(entry, dict) else [(entry, None)]:
            yield str(name).strip(), own if isinstance(own, dict) else {}


def _flat(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value with its dotted key. A list of one mapping counts as that mapping."""
    while isinstance(value, list) and len(value) == 1 and isinstance(value[0], dict):
        value = value[0]
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _flat(inner, f"{path}.{key}" if path else key)
    elif value is not None:
        yield path, value


def _study(keys: Values, model: str, folder: Path) -> tuple[Values, list[str]]:
    """Move what can be converted out of `keys`, and return the study and the keys left over."""
    space = _ranges(keys)
    study: Values = {"model": model, "search_space": space, "server": _server(keys)}
    sizes = f"{TUNED}max_batch_size"
    if "0" in listed(keys.get(sizes)):
        keys[f"{sizes}: 0"] = [{}]  # it cannot be swept, and so stays among the lost
        keys[sizes] = [size for size in listed(keys[sizes]) if size != "0"] or ["1"]
    for theirs, ours in RENAMED.items():
        section, key = ours.split(".")
        if theirs in keys and not (section == "target" and key in study.get(section, ())):
            study.setdefault(section, {})[key] = keys.pop(theirs)
    kinds = listed(keys.get(f"{TUNED}instance_group.kind", []))
    if kinds and all(kind in ("KIND_CPU", "KIND_GPU") for kind in kinds):
        del keys[f"{TUNED}instance_group.kind"]
        space["device"] = [kind.removeprefix("KIND_").lower() for kind in kinds]
    if str(keys.pop("cpu_only", "")).lower() == "true":
        space["device"] = "cpu"
    for key in [key for key in keys if key.startswith(TUNED)]:
        has_mappings = any(isinstance(value, dict) for value in listed(keys[key]))
        if not has_mappings and not key.startswith(f"{TUNED}instance_group"):
            space.setdefault("config", {})[key.removeprefix(TUNED)] = keys.pop(key)
    inputs = listed(keys.get("perf_analyzer_flags.input-data", []))
    if len(inputs) == 1 and str(inputs[0]).endswith(".json"):
        del keys["perf_analyzer_flags.input-data"]
        study["workload"] = {"inputs": _relative_to(folder, Path(inputs[0]))}
    if objectives := _objectives(keys):
        study["objectives"] = list(dict.fromkeys([*objectives, "throughput", "quality"]))
        study["pick"] = objectives[0]
    return {key: value for key, value in study.items() if value}, list(keys)


def _ranges(keys: Values) -> Values:
    """Return Model Analyzer's automatic search as a search space, with batch sizes that double."""

    def number(name: str, default: int) -> int:
        key = f"run_config_search_{name}"
        return int(keys.pop(key)) if str(keys.get(key)).isdecimal() else default

    if str(keys.pop("run_config_search_disable", "")).lower() == "true":
        return {}
    least, most = max(1, number("min_model_batch_size", 1)), number("max_model_batch_size", 128)
    sizes = [least << power for power in range(13) if least << power <= most]
    instances = {"min": number("min_instance_count", 1), "max": number("max_instance_count", 5)}
    return {"max_batch_size": sizes, "instance_count": instances}


def _server(keys: Values) -> Values:
    launch = LAUNCHES.get(str(keys.get("triton_launch_mode")))
    if launch is None:
        return {}
    del keys["triton_launch_mode"]
    server = {"launch": launch} | ({"url": "http://localhost:8000"} if launch == "attach" else {})
    if keys.get("triton_server_path") == "tritonserver":  # the default: look on PATH
        del keys["triton_server_path"]
    for theirs, ours in BY_LAUNCH[launch].items():
        if theirs in keys:
            value = str(keys.pop(theirs))
            server[ours] = f"http://{value}" if "url" in ours and "://" not in value else value
    return server


def _objectives(keys: Values) -> list[str]:
    """Take the objectives out of `keys`, and return our names for them, the heaviest first."""
    for name in listed(keys.pop("objectives", [])):
        keys[f"objectives.{name}"] = "1"
    weights = {}
    for name in [key.removeprefix("objectives.") for key in keys]:
        if name in OBJECTIVES and f"objectives.{name}" in keys:
            weight = str(keys.pop(f"objectives.{name}"))
            weights[name] = float(weight) if weight.replace(".", "", 1).isdecimal() else 1
    return [OBJECTIVES[name] for name in sorted(weights, key=lambda name: -weights[name])]

"""The search space of a study that names none."""

from collections.abc import Collection, Sequence
from typing import Any

from autotune.kinds.shapes import can_pad
from autotune.model.source import Model
from autotune.records import Config
from autotune.records.backends import INDUCTOR
from autotune.search.space import Space
from autotune.study.space import SearchSpace
from autotune.study.spec import Study
from autotune.study.target import Target
from autotune.variants.backends import all_backends, backend_named

GPU_INSTANCES = 4


def longest_delay_us(target: Target) -> int:
    """Return the longest queue delay to try: a quarter of the tightest bound, at most 1 s."""
    return min(int(min(bound.ms for bound in target.bounds) * 250), 10**6)


def default_search_space(
    baseline: Config, study: Study, cores: int, has_evaluation: bool, forms: Collection[str] = ()
) -> SearchSpace:
    """Return the default space for a model here. It lowers precision only if quality is judged.
    `forms` names the other backends that the model has files for."""
    backend, given = backend_named(baseline.backend), max(1, baseline.max_batch_size)
    lower = backend.lower_precisions.get(baseline.device)
    # Code may have been written for the limit that it declares, and an engine built for it.
    may_grow = backend.takes_any_batch or (given == 1 and (lower or backend.runs_user_code))
    sizes = [1, 2, 4, 8, 16, 32, *([64] if baseline.on_gpu else []), given]
    if not may_grow or baseline.sequence_batching:
        sizes = [size for size in sizes if size <= given]
    on_cpu = min(cores if lower and cores else max(2, cores), 16)
    most = GPU_INSTANCES if baseline.on_gpu else on_cpu
    keys: dict[str, Any] = {
        "max_batch_size": sizes,
        "queue_delay_us": {"min": 0, "max": longest_delay_us(study.goal)},
        "instance_count": [*(2**power for power in range(most.bit_length())), most],
        "pad_batches": [True, False],
        "trim_padding": [True, False],
        "compiled": [False, True] if baseline.on_gpu else None,
        "backends": {each.name: dict(each.knobs) for each in all_backends() if each.knobs},
    }
    if study.shared_with:
        keys |= {"rate_limiter": [False, True], "priority": [1, 4]}
    readers = [each for each in all_backends() if each.reads in (backend.name, *forms)]
    if len(names := [each.name for each in readers if baseline.device in each.devices]) > 1:
        keys["backend"] = names
    if lower and has_evaluation and baseline.precision in ("fp32", "tf32"):
        keys["precision"] = [baseline.precision, *lower]
    return SearchSpace.model_validate({key: own for key, own in keys.items() if own is not None})


def spelt_out(space: Space, model: Model, target: Target) -> dict[str, Any]:
    """Return the default search space as a study's keys, less what cannot run here."""
    variants, keys = [v for v in space.variants if not v.name], dict[str, Any]()
    for key in ("backend", "precision"):
        if len(found := list(dict.fromkeys(getattr(v, key) for v in variants))) > 1:
            keys[key] = found
    choices = space.by_variant[space.variants[0]]
    if max(choices.batch_sizes) > 1:
        keys["max_batch_size"] = choices.batch_sizes
        keys["queue_delay_us"] = {"min": 0, "max": longest_delay_us(target)}
    keys["instance_count"] = choices.knobs["instance_count"]
    if can_pad(model) and space.baseline.runtime == "runner":
        keys["pad_batches"] = [True, False]
    if any("trim_padding" in each.settings for each in space.by_variant.values()):
        keys["trim_padding"] = [True, False]
    if any(variant.provider == INDUCTOR for variant in variants):
        keys["compiled"] = [False, True]
    for variant in space.variants:
        own, settings = backend_named(variant.backend).knobs, space.by_variant[variant].settings
        keys |= {name: list(values) for name, values in own.items() if name in settings}
    return keys


def quality_example(columns: Sequence[str]) -> dict[str, str]:
    data = f"data: eval.npz    # or a table or a folder, with: {', '.join(columns)}"
    return {"quality": f"quality:\n  {data}\n  labels: label\n  max_drop: 1%"}

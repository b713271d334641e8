"""The search space of a study that names none."""

import math

from autotune.records.config import Config
from autotune.study.space import SearchSpace
from autotune.study.spec import Study
from autotune.study.target import Target

LOWER_PRECISIONS = {
    ("onnxruntime", "cpu"): ["int8", "bf16", "fp16"],
    ("onnxruntime", "gpu"): ["fp16", "int8", "fp8", "bf16"],
    ("pytorch", "cpu"): ["bf16", "fp16"],
    ("pytorch", "gpu"): ["fp16", "bf16", "tf32"],
}
GPU_INSTANCES = 4


def longest_delay_us(target: Target) -> int:
    return min(int(min(bound.ms for bound in target.bounds) * 250), 10**6)


def default_search_space(
    baseline: Config, study: Study, cores: int, has_evaluation: bool
) -> SearchSpace:
    """Fitted to the model and the machine. Precision is lowered only where it can be judged."""
    onnx, given = baseline.backend == "onnxruntime", max(1, baseline.max_batch_size)
    lower = LOWER_PRECISIONS.get((baseline.backend, baseline.device))
    lowered = lower and has_evaluation and baseline.precision in ("fp32", "tf32")
    # Code may have been written for the limit that it declares, and an engine built for it.
    declared = not onnx and (given > 1 or not (lower or baseline.backend == "python"))
    declared |= baseline.sequence_batching
    sizes = [1, 2, 4, 8, 16, 32, *([64] if baseline.on_gpu else []), given]
    most = (
        GPU_INSTANCES if baseline.on_gpu else min(cores if lower and cores else max(2, cores), 16)
    )
    powers = (2**power for power in range(int(math.log2(most)) + 1))
    other = "tensorrt" if baseline.on_gpu else "openvino"
    return SearchSpace.model_validate(
        {
            "max_batch_size": [n for n in sizes if n <= given or not declared],
            "queue_delay_us": {"min": 0, "max": longest_delay_us(study.goal)},
            "instance_count": [*powers, most],
            "pad_batches": [True, False],
            "backends": {"tensorrt": {"cuda_graphs": [False, True]}},
        }
        | ({"rate_limiter": [False, True], "priority": [1, 4]} if study.shared_with else {})
        | ({"backend": ["onnxruntime", other]} if onnx else {})
        | ({"precision": [baseline.precision, *(lower or ())]} if lowered else {})
    )

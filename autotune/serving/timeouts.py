"""Decides how long Triton may take to load a config, and to answer requests that are not timed."""

from collections.abc import Hashable, Sequence

from autotune.model.pbtxt import ModelConfig, instance_count
from autotune.study.server import DEFAULT_LOAD_TIMEOUT_S
from autotune.variants.backends import all_backends

# ONNX Runtime's TensorRT provider builds an engine as it loads, and again for each new shape.
ENGINE_BUILD_S = 1800
# Once a variant has loaded, a config of it that takes this many times as long has hung.
HUNG = 20
# First calls on a GPU load kernels and choose among them, however quick the load was.
LEAST_CPU_S, LEAST_GPU_S = 20, 120
# The default never cuts off a load that takes less than this many times what is expected.
SLOW = 3


class LoadTimeouts:
    """Gives each load `server.load_timeout_s`, or where that is at its default, a time fitted to
    the model. Each method takes the configs of all the models that load together."""

    def __init__(self, asked_s: float) -> None:
        self._asked_s = asked_s
        self._slowest_instance_s: dict[Hashable, float] = {}

    def seconds(self, variant: Hashable, configs: Sequence[ModelConfig], on_gpu: bool) -> float:
        if self._asked_s != DEFAULT_LOAD_TIMEOUT_S:
            return self._asked_s
        if any(each.builds_as_it_loads(config) for each in all_backends() for config in configs):
            return ENGINE_BUILD_S
        if variant not in self._slowest_instance_s:
            return DEFAULT_LOAD_TIMEOUT_S
        expected_s = self._slowest_instance_s[variant] * sum(map(instance_count, configs))
        most_s = max(DEFAULT_LOAD_TIMEOUT_S, SLOW * expected_s)
        return round(min(most_s, max(LEAST_GPU_S if on_gpu else LEAST_CPU_S, HUNG * expected_s)))

    def record(self, variant: Hashable, configs: Sequence[ModelConfig], seconds: float) -> None:
        """Remember that this variant has loaded, and answered, in so many seconds."""
        each_s = seconds / sum(map(instance_count, configs))
        self._slowest_instance_s[variant] = max(self._slowest_instance_s.get(variant, 0.0), each_s)

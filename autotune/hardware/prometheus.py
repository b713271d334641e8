"""Reads a server's GPUs from its Prometheus metrics."""

import contextlib
import math
import time
from collections.abc import Callable

from prometheus_client.parser import text_string_to_metric_families

from autotune.hardware.meter import Reading

MB = 2**20
USED = "gpu_memory_used_bytes"
Counters = dict[str, dict[str, float]]  # by the GPU's UUID, then by the metric's name less "nv_"


def parse(text: str) -> Counters:
    """Return the GPU counters in a page of metrics, skipping any line that is malformed or cut."""
    found: Counters = {}
    # Parse line by line: on a whole page, the library stops at the first bad line, renames
    # counters, and spends time on every model's metrics while a probe is running.
    for line in text.splitlines(keepends=True):
        if line.startswith(("nv_gpu_", "nv_energy_")) and line.endswith("\n"):
            with contextlib.suppress(ValueError, LookupError, OverflowError):
                sample = next(iter(text_string_to_metric_families(line))).samples[0]
                counters = found.setdefault(sample.labels["gpu_uuid"], {})
                if math.isfinite(sample.value):
                    counters[sample.name.removeprefix("nv_")] = float(sample.value)
    return found


class RemoteCard:
    """Reads the GPU that an attached server runs the model on. Metrics name GPUs by UUID and
    configs by number, so of several, it is taken to be the one whose memory has grown the most."""

    def __init__(self, scrape: Callable[[], str]) -> None:
        self._scrape = scrape
        self.before = parse(scrape())

    def read(self) -> Reading:
        now = parse(self._scrape())
        if not now:
            return Reading(time.monotonic())
        grown_mb = {
            uuid: (now[uuid][USED] - before[USED]) / MB
            for uuid, before in self.before.items()
            if USED in before and USED in now.get(uuid, {})
        }
        uuid = max(now, key=lambda uuid: grown_mb.get(uuid, 0))
        return Reading(
            at=time.monotonic(),
            used_mb=grown_mb.get(uuid),
            utilization=now[uuid].get("gpu_utilization"),
            power_w=now[uuid].get("gpu_power_usage"),
            energy_j=now[uuid].get("energy_consumption"),
        )

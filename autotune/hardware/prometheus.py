"""A server's GPUs, as its Prometheus metrics show them."""

import math
import re
import time
from collections.abc import Callable

from autotune.hardware.meter import Reading

LINE = re.compile(r'(?m)^nv_((?:gpu|energy)_\w+)\{[^}\n]*gpu_uuid="([^"]+)"[^}\n]*\} +(\S+)')
MB = 2**20
Counters = dict[str, dict[str, float]]  # by the GPU's UUID, then by the metric's name less "nv_"


def parse(text: str) -> Counters:
    found: Counters = {}
    for name, uuid, value in LINE.findall(text):
        counters = found.setdefault(uuid, {})
        if math.isfinite(float(value)):
            counters[name] = float(value)
    return found


class RemoteCard:
    """Metrics name GPUs by UUID and configs by number, so of several, the model's is taken to be
    the one whose memory has grown the most."""

    def __init__(self, scrape: Callable[[], str]) -> None:
        self._scrape = scrape
        self.before = parse(scrape())

    def read(self) -> Reading:
        now = parse(self._scrape())
        grown = {uuid: self._grown_mb(uuid, counters) for uuid, counters in now.items()}
        if not grown:
            return Reading(time.monotonic())
        uuid = max(grown, key=lambda uuid: grown[uuid] or 0)
        return Reading(
            at=time.monotonic(),
            used_mb=grown[uuid],
            utilization=now[uuid].get("gpu_utilization"),
            power_w=now[uuid].get("gpu_power_usage"),
            energy_j=now[uuid].get("energy_consumption"),
        )

    def _grown_mb(self, uuid: str, counters: dict[str, float]) -> float | None:
        now, before = (
            c.get("gpu_memory_used_bytes") for c in (counters, self.before.get(uuid, {}))
        )
        return None if now is None or before is None else (now - before) / MB

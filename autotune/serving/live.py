"""Reads and queries a model on someone's running Triton. Nothing here loads or unloads a model."""

import time
from dataclasses import dataclass, field
from typing import Any, Self
from urllib.parse import quote

from autotune.load.kserve import HTTP
from autotune.model import pbtxt
from autotune.serving.server import ConfigFailed
from autotune.serving.triton import PHASES, Control, Endpoint

COUNTING_S = 0.5  # Triton counts a request a moment after it has answered it


@dataclass(frozen=True)
class Statistics:
    """What a model has done over some time, by the server's own count. Times are totals."""

    requests: int = 0
    failures: int = 0
    cache_hits: int = 0
    server_ms: float = 0.0  # from each request's arrival until its answer
    compute_ms: float = 0.0  # of each request's batch, so counted once for each request in it
    batches: dict[int, tuple[float, int]] = field(default_factory=dict)  # by rows: ms, executions

    @property
    def mean_ms(self) -> float | None:
        return self.server_ms / self.requests if self.requests else None

    def since(self, before: Self) -> "Statistics":
        """Return what was added since an earlier reading: nothing, if the counts began anew."""
        if self.requests < before.requests or self.failures < before.failures:
            return Statistics()
        batches = {}
        for rows, (ms, count) in self.batches.items():
            earlier_ms, earlier = before.batches.get(rows, (0.0, 0))
            if count > earlier:
                batches[rows] = ms - earlier_ms, count - earlier
        return Statistics(
            self.requests - before.requests,
            self.failures - before.failures,
            self.cache_hits - before.cache_hits,
            self.server_ms - before.server_ms,
            self.compute_ms - before.compute_ms,
            batches,
        )


@dataclass(frozen=True)
class LiveModel:
    server: Endpoint
    name: str

    def versions(self) -> list[int]:
        """List the versions that are ready, or raise ConfigFailed."""
        about = self.server.json(f"/v2/models/{quote(self.name)}")
        return sorted(map(int, about.get("versions", ())))

    def config(self) -> pbtxt.ModelConfig:
        return Control(self.server, quote(self.name), HTTP, self.server.address).effective()

    def statistics(self) -> Statistics:
        """Return the totals of its latest version since it was loaded, or raise ConfigFailed."""

        def compute_ms(times: dict[str, Any]) -> float:
            return sum(int(times[phase]["ns"]) for phase in PHASES) / 1e6

        try:
            every = self.server.json(f"/v2/models/{quote(self.name)}/stats")["model_stats"]
            own = max(every, key=lambda each: int(each["version"]))
            times = own["inference_stats"]
            return Statistics(
                int(times["success"]["count"]),
                int(times["fail"]["count"]),
                int(times.get("cache_hit", {}).get("count", 0)),
                int(times["success"]["ns"]) / 1e6,
                compute_ms(times),
                {
                    int(b["batch_size"]): (compute_ms(b), int(b["compute_infer"]["count"]))
                    for b in own["batch_stats"]
                },
            )
        except (KeyError, TypeError, ValueError):
            raise ConfigFailed("crash", "its statistics are not in Triton's form") from None

    def counted_since(self, before: Statistics) -> Statistics:
        """Return what the model has done since a reading, waiting a little for it to be counted."""
        deadline = time.monotonic() + COUNTING_S
        while True:
            done = self.statistics().since(before)
            if (done.requests and (done.batches or done.cache_hits)) or time.monotonic() > deadline:
                return done
            time.sleep(0.005)

"""Simulates requests passing through an LLM server that batches continuously.

Each step gives a token to every request that is decoding, and spends what is left of its token
budget on prompts, in the order of their arrival. A request is let in when there is a slot for it,
and room for it in the KV cache.
"""

import math
from collections import deque
from dataclasses import dataclass
from heapq import heappop, heappush

import numpy as np

from autotune.records.trial import StepTime
from autotune.study.arrays import Array


@dataclass(frozen=True)
class Scheduler:
    """The limits within which one replica forms its steps."""

    slots: int
    step_tokens: int
    chunked: bool = True  # a prompt may be read over several steps
    cache_tokens: float = math.inf


@dataclass(frozen=True)
class Replay:
    """The ms at which each request got its first and its last token, and the gaps between all."""

    first: Array
    last: Array
    gaps: Array  # each length of a gap ...
    gap_counts: Array  # ... and how many gaps were of it


def replay(
    arrivals_ms: Array, prompts: Array, outputs: Array, scheduler: Scheduler, step: StepTime
) -> Replay:
    """Serve requests of these lengths in one replica. Steps that are alike are taken together, so
    the work grows with the requests, and not with their tokens."""
    arrivals, count = [*arrivals_ms.tolist(), math.inf], len(arrivals_ms)
    unread, lengths, held = prompts.tolist(), outputs.tolist(), (prompts + outputs).tolist()
    first, last, gaps, gap_counts = [0.0] * count, [0.0] * count, [], []
    reading, decoding = deque[int](), list[tuple[int, int]]()  # the latter by their last steps
    now, steps, admitted, room = 0.0, 0, 0, scheduler.cache_tokens
    while admitted < count or reading or decoding:
        if not (reading or decoding):
            now = max(now, arrivals[admitted])
        while arrivals[admitted] <= now and (running := len(reading) + len(decoding)) < (
            scheduler.slots
        ):
            if running and held[admitted] > room:
                break
            reading.append(admitted)
            room -= held[admitted]
            admitted += 1
        size = len(decoding)
        read, done = _read(reading, unread, scheduler, size) if reading else (0, [])
        step_ms = step.base_ms + step.prompt_token_ms * read + step.request_ms * size
        taken = 1 if read else decoding[0][0] - steps
        if not read and now < arrivals[admitted] < now + taken * step_ms:
            taken = math.ceil((arrivals[admitted] - now) / step_ms)
        now, steps = now + taken * step_ms, steps + taken
        gaps.append(step_ms)
        gap_counts.append(taken * size)
        for request in done:
            first[request] = now
            heappush(decoding, (steps + lengths[request] - 1, request))
        while decoding and decoding[0][0] <= steps:
            last[request := heappop(decoding)[1]] = now
            room += held[request]
    return Replay(*map(np.array, (first, last, gaps, gap_counts)))


def _read(
    reading: deque[int], unread: list[int], scheduler: Scheduler, decoding: int
) -> tuple[int, list[int]]:
    """Spend one step's budget on prompts. Return the tokens read, and the prompts that ended."""
    read, done, budget = 0, list[int](), scheduler.step_tokens - decoding
    while reading and read < budget:
        wanted = unread[reading[0]]
        if scheduler.chunked and read + wanted > budget:
            unread[reading[0]] -= budget - read
            return budget, done
        if read and read + wanted > budget:
            break
        read += wanted
        done.append(reading.popleft())
    return read, done

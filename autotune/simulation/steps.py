"""Fits the time of an LLM server's step to the times at which its tokens arrived."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import lsq_linear

from autotune.records.trial import StepTime
from autotune.study.arrays import Array

# Where the requests cannot tell two terms apart, this pushes the time off the first of them: off
# the overhead onto the prompt, and off the decoding load onto the step itself.
TIE_BREAK = 0.03
LEAST_MS = 1e-3
# A front end on loopback takes no longer than this. Any more of a lone request's wait is taken for
# work on its prompt, which holds other requests up.
MOST_OVERHEAD_MS = 50


@dataclass(frozen=True)
class Answer:
    """One streamed answer: when it was asked for and when its parts came, in ms, and its size."""

    sent: float
    parts: Array
    prompt_tokens: int
    tokens: int


def fit_steps(
    loops: Sequence[Sequence[Answer]], replicas: int, step_tokens: int
) -> StepTime | None:
    """Return the step time that best explains some loops of requests, by relative least squares;
    or None if they show nothing of it."""
    rows = np.array([row for loop in loops for row in _rows(loop, replicas, step_tokens)])
    if not len(rows):
        return None
    terms = rows[:, :-1] / np.maximum(rows[:, -1:], LEAST_MS)
    typical = np.maximum(np.sqrt(np.square(terms).mean(axis=0)), 1e-12)
    ties = TIE_BREAK * np.diag([1, 0, 0.1, 1])
    wanted = np.append(np.ones(len(terms)), np.zeros(len(ties)))
    most = typical * [MOST_OVERHEAD_MS, np.inf, np.inf, np.inf]
    fit = lsq_linear(np.vstack([terms / typical, ties]), wanted, (0, most), method="bvls")
    overhead, base, prompt, request = fit.x / typical
    return StepTime(
        overhead_ms=round(overhead, 3),
        base_ms=max(LEAST_MS, round(base, 4)),
        prompt_token_ms=round(prompt, 6),
        request_ms=round(request, 5),
    )


def most_decoding(loop: Sequence[Answer]) -> int:
    """Return the most answers that were under way at once."""
    firsts, lasts = (np.sort([each.parts[end] for each in loop]) for end in (0, -1))
    return int((np.arange(len(loop)) + 1 - np.searchsorted(lasts, firsts)).max())


def _rows(loop: Sequence[Answer], replicas: int, step_tokens: int) -> Iterator[tuple[float, ...]]:
    """Yield spans of time, each as its requests, steps, prompt tokens and decoded tokens, and then
    its length. They are a lone request's wait for its first token, and each answer's decoding."""
    sent, firsts, lasts = np.array([(each.sent, *each.parts[[0, -1]]) for each in loop]).T
    prompts = np.array([each.prompt_tokens for each in loop])
    gaps = [np.diff(each.parts) for each in loop]
    # A prompt that took several steps is taken to have been read evenly over them.
    chunks = np.ceil(prompts / step_tokens)
    reading_ms = np.minimum((chunks - 1) * np.concatenate(gaps).max(initial=0), firsts - sent)
    later = np.concatenate([each.parts[1:] for each in loop])
    means = [(each.tokens - 1) / max(1, len(each.parts) - 1) for each in loop]
    in_part = np.repeat(means, list(map(len, gaps)))[np.argsort(later)]
    later, decoded = np.sort(later), np.append(0, np.cumsum(in_part))

    def read_by(time: float) -> float:
        return float(prompts @ np.clip(1 - (firsts - time) / (reading_ms + LEAST_MS), 0, 1))

    for each, own_gaps, own_chunks in zip(loop, gaps, chunks, strict=True):
        first, last, steps = each.parts[0], each.parts[-1], each.tokens - 1
        if ((sent < first) & (lasts > each.sent)).sum() <= 1:
            unseen = 0 if len(own_gaps) else steps  # all its tokens came in one part
            yield 1, own_chunks + unseen, each.prompt_tokens, unseen, first - each.sent
        if steps and len(own_gaps):
            # The tokens of one step arrive in any order, so the span is moved by half a step.
            span = np.array([first, last]) + np.median(own_gaps) / 2
            read = read_by(span[1]) - read_by(span[0])
            others = max(0, np.ptp(decoded[np.searchsorted(later, span, "right")]) - steps)
            yield 0, steps, read / replicas, steps + others / replicas, last - first

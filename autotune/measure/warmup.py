"""Takes each instance of a deployment through its slow first calls, before anything is timed."""

import math
import time

from autotune.measure.rig import Rig

# TorchScript optimises over its first few calls, and a GPU's libraries load their kernels then.
FEWEST_CALLS, MOST_CALLS = 3, 10  # for each instance
MOST_CALLS_S = 5.0  # a slow model gets no more than the fewest calls after this long
MOST_SIZES_S = 10.0  # for meeting batch sizes beforehand; the rest are met if a probe needs them


def warm_up(rig: Rig) -> None:
    """Warm a deployment, unless it is warm already.

    The largest batch goes first. An allocator that caches its blocks then fits every later batch
    into them, where rising sizes would each add blocks of their own.
    """
    if rig.warm:
        return
    began = time.monotonic()
    if rig.config.continuous_batching:  # an LLM's server warms itself, and a request takes seconds
        rig.closed([1] * (rig.config.instance_count + 1))
    else:
        _run_extremes(rig)
        _make_first_calls(rig)
        if _plans_for_each_size(rig):
            _run_each_size(rig)
    rig.batches()  # these times must not count as the model's
    rig.warm, rig.warmup_s = True, time.monotonic() - began


def _run_extremes(rig: Rig) -> None:
    """Run the largest batch, and the longest and shortest requests, on each instance. A backend
    that builds an engine for the range of shapes that it has met then builds no more."""
    stacker, largest = rig.load.stacker, rig.config.most_rows
    if largest > 1 and (stacker or rig.config.uses_gpu):
        rig.run_batches(largest, longest=True)
    for request in stacker.extremes() if stacker else ():
        rig.one_by_one([request] * rig.config.most_instances)


def _make_first_calls(rig: Rig) -> None:
    deadline = time.monotonic() + MOST_CALLS_S
    for calls in range(1, MOST_CALLS + 1):
        rig.one_by_one(rig.load.mix.for_each_model(rig.config.most_instances))
        if calls >= FEWEST_CALLS and time.monotonic() > deadline:
            return


def _plans_for_each_size(rig: Rig) -> bool:
    """Whether a batch is slow at a new size, as cuDNN makes it. An engine's plans are built in."""
    return any(part.on_gpu and part.backend != "tensorrt" for part in rig.config.parts.values())


def _run_each_size(rig: Rig) -> None:
    """Run each batch size on each instance, from the largest that there is time for down to 2."""
    largest = rig.config.most_rows
    if largest == 1:
        return
    began = time.monotonic()
    rig.run_batches(largest)
    row_s = (time.monotonic() - began) / largest
    # The sizes up to n hold about n squared over 2 rows.
    affordable = min(largest - 1, int(math.sqrt(2 * MOST_SIZES_S / row_s)))
    rig.cold_sizes = set(range(2, largest))
    for size in range(affordable, 1, -1):
        rig.run_batches(size)
        if time.monotonic() > began + 3 * MOST_SIZES_S:
            return

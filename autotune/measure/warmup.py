"""Takes each instance of a deployment through its slow first calls, before anything is timed."""

import math

from autotune.measure.session import Session
from autotune.records import MEASURE
from autotune.variants.backends import backend_named


def warm_up(session: Session) -> None:
    """Warm a deployment, unless it is warm already.

    The largest batch goes first. An allocator that caches its blocks then fits every later batch
    into them, where rising sizes would each add blocks of their own.
    """
    if session.warm:
        return
    session.load.mix.fit(session.counted)
    began = session.clock.now()
    if session.load.traits.warms_itself:
        session.closed([1] * (session.config.instance_count + 1))
    else:
        _run_extremes(session)
        _make_first_calls(session)
        if _plans_for_each_size(session):
            _run_each_size(session)
    session.batches()  # these times must not count as the model's
    session.warm, session.warmup_s = True, session.clock.now() - began


def _run_extremes(session: Session) -> None:
    """Run the largest batch, and the longest and shortest requests, on each instance. A backend
    that builds an engine for the range of shapes that it has met then builds no more."""
    stacker, largest = session.load.stacker, session.config.most_rows
    if largest > 1 and (stacker or session.config.uses_gpu):
        session.run_batches(largest, longest=True)
    for request in stacker.extremes() if stacker else ():
        session.one_by_one([request] * session.config.most_instances)


def _make_first_calls(session: Session) -> None:
    deadline = session.clock.now() + MEASURE.first_calls_s
    for calls in range(1, MEASURE.most_first_calls + 1):
        session.one_by_one(session.load.mix.for_each_model(session.config.most_instances))
        if calls >= MEASURE.fewest_first_calls and session.clock.now() > deadline:
            return


def _plans_for_each_size(session: Session) -> bool:
    """Say whether each size's first batch is slow: on a GPU (cuDNN), but not in an engine."""
    parts = session.config.parts.values()
    return any(part.on_gpu and not backend_named(part.backend).builds_engines for part in parts)


def _run_each_size(session: Session) -> None:
    """Run each batch size on each instance, from the largest that there is time for down to 2."""
    largest = session.config.most_rows
    if largest == 1:
        return
    began = session.clock.now()
    session.run_batches(largest)
    row_s = (session.clock.now() - began) / largest
    # The sizes up to n hold about n squared over 2 rows.
    affordable = min(largest - 1, int(math.sqrt(2 * MEASURE.batch_sizes_s / row_s)))
    session.cold_sizes = set(range(2, largest))
    for size in range(affordable, 1, -1):
        session.run_batches(size)
        if session.clock.now() > began + MEASURE.batch_sizes_overrun_factor * MEASURE.batch_sizes_s:
            return

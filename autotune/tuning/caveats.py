"""What a reader of a run's figures must know. Each warning ends in what to do."""

import math
from collections.abc import Iterator, Sequence

from autotune.measure.confirm import confirming_probe, lacks_margin
from autotune.measure.drift import widened
from autotune.measure.sizing import fewest_to_prove
from autotune.records.probe import Probe
from autotune.records.run import Caveat, Run
from autotune.records.trial import Trial
from autotune.search.forecast import forecasts_miss
from autotune.study.spec import Study

SUSPECT_ACCURACY = 0.1
BUFFERED = 1.5  # tokens in a chunk
GPU_ADVICE = "free the GPU, or check its cooling and power supply"
MOSTLY_IDLE = 0.5  # the GPU's utilisation
NOTABLE_LAG = 0.1  # the share of the target that the generator's own lag takes


def confirmed_durations(trials: Sequence[Trial]) -> str:
    probes = [probe for trial in trials if (probe := confirming_probe(trial))]
    if not probes:
        return "nothing was confirmed"

    def span(values: list[int]) -> str:
        return " to ".join(f"{value:,}" for value in sorted({min(values), max(values)}))

    requests, seconds = span([p.requests for p in probes]), span([round(p.seconds) for p in probes])
    return f"each throughput confirmed on {requests} requests over {seconds} s"


def of_note(words: str) -> Caveat:
    """One from before the run."""
    topic = "quality" if words.startswith("quality") else None
    return Caveat(words=words, topic="throughput" if "are generated" in words else topic)


def caveats(
    run: Run, trials: Sequence[Trial], unconfirmed: Sequence[Trial], study: Study, cycle: int
) -> Iterator[Caveat]:
    shown = {trial.trial: trial for trial in (*run.front, trials[0])}
    for trial in shown.values():
        for topic, words in _of_trial(trial, study, cycle):
            yield Caveat(words=words, topic=topic, trial=trial.trial)
    given = trials[0].quality
    if (
        given.metric in ("accuracy", "exact_match", "multiple_choice")
        and (given.score or 0) < SUSPECT_ACCURACY
    ):
        yield Caveat(
            words=f"the baseline's {given.metric} is only {given.score:.1%}: check the labels "
            "and their order",
            topic="quality",
        )
    if (
        trials[0].config.continuous_batching
        and given.metric == "agreement"
        and (given.score or 0) < 1
    ):
        words = (
            f"the baseline agrees with itself on {given.score:.0%} of the rows, and deltas "
            "are from that"
        )
        yield Caveat(words=words, topic="quality")
    broken = ("load", "crash", "hang", "batching")
    for trial in {t.failure: t for t in trials[:0:-1] if t.failure in broken}.values():
        yield Caveat(
            words=f"trial {trial.trial} ({trial.config}) failed: {trial.reason}. Do not "
            "deploy its like"
        )
    for trial in [t for t in trials if t.failure == "constraint" and _is_built_engine(t)][:1]:
        yield Caveat(
            words="an engine takes the memory of the largest batch that it was built for, whatever "
            f"its config: to fit trial {trial.trial}'s like, lower search_space.max_batch_size",
            topic="memory",
        )
    if unconfirmed:
        numbers = ", ".join(str(trial.trial) for trial in unconfirmed)
        yield Caveat(
            words=f"trial(s) {numbers} might be on the front, unconfirmed: raise budget.minutes",
            topic="config",
        )
    if run.untried:
        yield Caveat(
            words=f"the search ended on budget.{run.stopped_by} with {len(run.untried)} promising "
            "config(s) untried: raise it to try them",
            topic="config",
        )
    headroom = widened(study.target.headroom, run.drift)
    if headroom > study.target.headroom + 0.01:
        yield Caveat(
            words=f"the machine's speed drifted: one config's speed moved by about {run.drift:.0%} "
            f"between probes, so headroom was widened to about {headroom:.0%}. A quieter machine "
            "would give higher figures",
            topic="throughput",
        )
    if thin := [str(trial.trial) for trial in run.front if lacks_margin(trial, headroom)]:
        yield Caveat(
            words=f"trial(s) {', '.join(thin)} passed with less than {headroom:.0%} of "
            "headroom, and may "
            "not hold when the machine is slower: raise "
            "budget.minutes",
            topic="throughput",
        )
    if any(trial.calibrated_limit_rps is not None for trial in trials) and forecasts_miss(trials):
        yield Caveat(
            words="the simulation kept missing this model's limits, so the search relied on "
            "measurement "
            "alone: a quieter machine or a larger "
            "budget would help"
        )


def _of_trial(trial: Trial, study: Study, cycle: int) -> Iterator[tuple[str, str]]:
    """Each with its topic."""
    if not trial.feasible:
        yield "config", (str(trial.reason))
        return
    probe, fewest = confirming_probe(trial), fewest_to_prove(study.goal)
    if probe and probe.cut_short:
        yield (
            "throughput",
            (
                f"it met {study.goal} on {probe.requests:,} requests, but stalls kept "
                "any rate from "
                "proving it: try a quieter machine"
            ),
        )
    elif probe and not probe.proven:
        seconds = fewest / probe.offered_rps
        lower = ", or bound p90 or p95" * any(bound.quantile > 0.95 for bound in study.goal.bounds)
        yield (
            "throughput",
            (
                f"{probe.requests} requests cannot prove {study.goal}. That takes "
                f"{fewest}, which is "
                f"{seconds:.0f} s at this rate: add {math.ceil(2 * seconds / 60)} to "
                f"budget.minutes{lower}"
            ),
        )
    elif trial.limited_by == "budget":
        yield (
            "throughput",
            ("its limit was not pinned down in the time, and may be higher: raise budget.minutes"),
        )
    if probe and probe.requests < cycle:
        seconds = cycle / probe.offered_rps
        yield (
            "throughput",
            (
                f"it was confirmed on {probe.requests:,} of the trace's arrivals, which "
                "may lack its "
                f"peaks. {cycle:,} take {seconds:.0f} s at this rate: raise budget.minutes"
            ),
        )
    if disturbed := next((p.disturbed for p in trial.probes[::-1] if p.disturbed), None):
        yield (
            "throughput",
            (f"it was measured {disturbed}, also when repeated: {GPU_ADVICE}"),
        )
    unknown = [key for key, most in study.constraints if most and getattr(trial, key) is None]
    for key in (key for key in unknown if trial.config.uses_gpu or key == "host_memory_mb"):
        yield (
            "memory",
            (f"its {key} could not be read, so that constraint is unchecked: check it yourself"),
        )
    if "energy" in study.objectives and not (trial.gpu and trial.gpu.joules_per_request):
        yield (
            "energy",
            ("its energy could not be read, so it ranks last by that: use another objective"),
        )
    if trial.burst and trial.burst.failure:
        yield (
            "burst",
            (f"it failed under a burst ({trial.burst.failure}): bound its queue by max_queue_size"),
        )
    if trial.limited_by == "client":
        yield (
            "throughput",
            ("the load generator lagged, so its throughput is a lower bound: give it a free core"),
        )
    elif probe and (lag_ms := _notable_lag_ms(probe, study)):
        words = f"the load generator's own lag was {lag_ms:.2g} ms of its tail latency"
        yield "throughput", f"{words}: give it a free core, or raise workload.client_processes"
    if idle := _idle_gpu_words(trial):
        yield "throughput", idle
    tokens = trial.tokens
    if (
        tokens
        and tokens.per_chunk > BUFFERED
        and not any(b.measure == "itl" for b in study.goal.bounds)
    ):
        yield (
            "tpot",
            f"its chunks hold {tokens.per_chunk:g} tokens each, which tpot hides: bound itl too",
        )
    hits, stated = trial.cache_hit_share, study.workload.repeats
    if hits is not None and stated and abs(hits - stated) > 0.05:
        yield (
            "throughput",
            (f"{hits:.0%} of its requests were cache hits, not {stated:.0%}: give more inputs"),
        )
    quality = trial.quality
    if name := quality.deciding_slice:
        rows = quality.slices[name].rows
        yield (
            "quality",
            (f"its quality is inconclusive on the {rows:,} rows of '{name}': more would decide"),
        )
    elif quality.verdict == "inconclusive":
        more = f"about {quality.rows_to_decide:,}" if quality.rows_to_decide else "far more"
        yield (
            "quality",
            (f"its quality is inconclusive on {quality.rows:,} rows: {more} would decide"),
        )
    elif quality.batched and quality.batched.verdict == "inconclusive":
        yield (
            "quality",
            ("its quality passes alone, and is inconclusive when batched: more rows would decide"),
        )
    formed = max(trial.timing.batch_ms, default=1) if trial.timing else 1
    if quality.batched and quality.batched.largest_batch < formed:
        checked = quality.batched.largest_batch
        yield (
            "quality",
            (f"its answers were checked in batches of up to {checked}, and load formed {formed}"),
        )


def _is_built_engine(trial: Trial) -> bool:
    """Whether it is an engine of ours. A user's plan has a name, or no known precision."""
    config = trial.config
    in_tensorrt = "tensorrt" in (config.backend, config.provider)
    return in_tensorrt and config.precision is not None and config.name is None


def _notable_lag_ms(probe: Probe, study: Study) -> float | None:
    bound = study.goal.watched
    lag_ms: float | None = getattr(probe.send_lag_ms, bound.percentile)
    return lag_ms if lag_ms and lag_ms > NOTABLE_LAG * bound.ms else None


def _idle_gpu_words(trial: Trial) -> str | None:
    """Say so if the GPU had little to do at the highest rate that met the target."""
    met = [p for p in trial.probes if p.met_target and p.gpu and p.gpu.utilization is not None]
    busy = max((p.gpu.utilization or 0 for p in met if p.gpu), default=None)
    if busy is None or busy >= MOSTLY_IDLE or trial.limited_by == "budget":
        return None
    return (
        f"the GPU was only {busy:.0%} busy at its limit, so what was measured is the server's "
        "front end, the host code around the model or the client, and precisions may tie: try "
        "more instances, smaller requests or 'server.protocol: grpc'"
    )

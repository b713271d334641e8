"""What a reader of a run's figures must know. Each warning ends in what to do."""

import math
from collections.abc import Iterator, Sequence

from autotune.measure.confirm import confirming_probe, lacks_margin
from autotune.measure.drift import drift_margin, margin_of_doubt
from autotune.measure.sizing import fewest_to_prove
from autotune.records import MEASURE, Caveat, Config, Probe, Run, Trial
from autotune.study.spec import Study
from autotune.tuning.findings import on_gains, on_soaks
from autotune.variants.backends import backend_named

Topics = Iterator[tuple[str | None, str]]  # pairs of a topic and a warning
MORE_TIME = "raise budget.minutes"
GPU_ADVICE = "free the GPU, or check its cooling and power supply"


def caveats(
    run: Run,
    trials: Sequence[Trial],
    unconfirmed: Sequence[Trial],
    study: Study,
    cycle: int,
    headroom: float,
) -> Iterator[Caveat]:
    """Yield the warnings on the front, the baseline and the run. `cycle` is a trace's length."""
    for trial in {trial.trial: trial for trial in (*run.front, trials[0])}.values():
        found: list[tuple[str | None, str]] = [("config", str(trial.reason))]
        if trial.feasible:
            found = [("throughput", words) for words in _on_throughput(trial, study, cycle)]
            found += [*_on_resources(trial, study), *(("quality", w) for w in _on_quality(trial))]
        yield from (Caveat(words=words, topic=topic, trial=trial.trial) for topic, words in found)
    yield from on_soaks(run, trials, study)
    of_the_run = (
        *_on_trials(trials),
        *_on_search(run, trials, unconfirmed, study, headroom),
        *on_gains(run, study),
    )
    yield from (Caveat(words=words, topic=topic) for topic, words in of_the_run)


def _on_trials(trials: Sequence[Trial]) -> Topics:
    metric, score = trials[0].quality.metric, trials[0].quality.score or 0
    is_accuracy = metric in ("accuracy", "exact_match", "multiple_choice", "span_f1", "map")
    if is_accuracy and score < MEASURE.suspect_accuracy_share:
        words = f"the baseline's {metric} is only {score:.1%}"
        yield "quality", f"{words}: check the labels and their order"
    if metric == "agreement" and score < 1:
        words = f"the baseline agrees with itself on {score:.0%} of the rows"
        yield "quality", f"{words}, and deltas are from that"
    faults = "load", "crash", "hang", "batching", "errors"
    broken = [t for t in trials[1:] if t.failure in faults]
    for trial in {t.failure: t for t in reversed(broken)}.values():  # the first of each failure
        words = f"trial {trial.trial} ({trial.config}) failed: {trial.reason}"
        yield None, f"{words}. Do not deploy its like"
    if large := [t.trial for t in trials if t.failure == "constraint" and _is_our_engine(t.config)]:
        words = "an engine takes the memory of the largest batch that it was built for, whatever"
        fix = f"to fit trial {large[0]}'s like, lower search_space.max_batch_size"
        yield "memory", f"{words} its config: {fix}"


def _on_search(
    run: Run, trials: Sequence[Trial], unconfirmed: Sequence[Trial], study: Study, headroom: float
) -> Topics:
    if numbers := ", ".join(str(trial.trial) for trial in unconfirmed):
        yield "config", f"trial(s) {numbers} might be on the front, unconfirmed: {MORE_TIME}"
    if run.untried:
        words = f"the search ended on budget.{run.stopped_by} with {len(run.untried)} promising"
        yield "config", f"{words} config(s) untried: raise it to try them"
    decays = any(trial.soak and trial.soak.decay_per_minute for trial in trials)
    if drift_margin(run.drift) > MEASURE.notable_widening_share and not decays:
        words = f"the machine's speed drifted: one config's speed moved by about {run.drift:.0%}"
        words += f" between loads, so headroom was widened to about {headroom:.0%}"
        yield "throughput", f"{words}. A quieter machine would give higher figures"
    elif margin_of_doubt(trials) > MEASURE.notable_widening_share and not decays:
        words = "there were too few readings of speed to show that the machine is steady"
        words += f", so headroom was widened to about {headroom:.0%}"
        yield "throughput", f"{words}: {MORE_TIME}, or use a quieter machine"
    if thin := ", ".join(str(trial.trial) for trial in run.front if lacks_margin(trial, headroom)):
        words = f"trial(s) {thin} passed with less than {headroom:.0%} of headroom"
        yield "throughput", f"{words}, and may not hold when the machine is slower: {MORE_TIME}"


def _on_throughput(trial: Trial, study: Study, cycle: int) -> Iterator[str]:
    probe, goal, fewest = confirming_probe(trial), study.goal, fewest_to_prove(study.goal)
    if probe and (probe.cut_short or (not probe.proven and probe.requests >= fewest)):
        words = f"it met {goal} on {probe.requests:,} requests"
        fix = "look for pauses in the model, or try a quieter machine"
        yield f"{words}, but stalls kept any rate from proving it: {fix}"
    elif probe and not probe.proven:
        seconds = fewest / probe.offered_rps
        lower = ", or bound p90 or p95" if any(b.quantile > 0.95 for b in goal.bounds) else ""
        words = f"{probe.requests} requests cannot prove {goal}. That takes {fewest}, which is"
        fix = f"add {math.ceil(2 * seconds / 60)} to budget.minutes{lower}"
        yield f"{words} {seconds:.0f} s at this rate: {fix}"
    elif trial.limited_by == "budget":
        yield f"its limit was not pinned down in the time, and may be higher: {MORE_TIME}"
    if probe and probe.requests < cycle:
        words = f"it was confirmed on {probe.requests:,} of the trace's arrivals, which may lack"
        whole = f"{cycle:,} take {cycle / probe.offered_rps:.0f} s at this rate"
        yield f"{words} its peaks. {whole}: {MORE_TIME}"
    if disturbed := next((p.disturbed for p in reversed(trial.probes) if p.disturbed), None):
        yield f"it was measured {disturbed}, also when repeated: {GPU_ADVICE}"
    if trial.limited_by == "client":
        yield "the load generator lagged, so its throughput is a lower bound: give it a free core"
    elif probe and (lag_ms := _notable_lag_ms(probe, study)):
        words = f"the load generator's own lag was {lag_ms:.2g} ms of its tail latency"
        yield f"{words}: give it a free core, or raise workload.client_processes"
    if idle := _idle_gpu_words(trial):
        yield idle
    hits, stated = trial.cache_hit_share, study.workload.repeats
    if hits is not None and stated and abs(hits - stated) > MEASURE.notable_cache_gap_share:
        yield f"{hits:.0%} of its requests were cache hits, not {stated:.0%}: give more inputs"


def _on_resources(trial: Trial, study: Study) -> Topics:
    for key, most in study.constraints:
        applies = most and (trial.config.uses_gpu or key == "host_memory_mb")
        if applies and getattr(trial, key) is None:
            words = f"its {key} could not be read, so that constraint is unchecked"
            yield "memory", f"{words}: check it yourself"
    if "energy" in study.objectives and not trial.joules_per_request:
        words = "its energy could not be read, so it ranks last by that"
        yield "energy", f"{words}: use another objective"
    if trial.burst and trial.burst.failure:
        words = f"it failed under a burst ({trial.burst.failure})"
        yield "burst", f"{words}: bound its queue by max_queue_size"
    per_chunk = trial.tokens.per_chunk if trial.tokens else 0
    bounds_itl = any(bound.measure == "itl" for bound in study.goal.bounds)
    if per_chunk > MEASURE.buffered_chunk_tokens and not bounds_itl:
        yield "tpot", f"its chunks hold {per_chunk:g} tokens each, which tpot hides: bound itl too"


def _on_quality(trial: Trial) -> Iterator[str]:
    quality, batched = trial.quality, trial.quality.batched
    if quality.cause:
        yield f"its quality is inconclusive, since {quality.cause}"
    elif name := quality.deciding_slice:
        rows = quality.slices[name].rows
        yield f"its quality is inconclusive on the {rows:,} rows of '{name}': more would decide"
    elif quality.verdict == "inconclusive":
        more = f"about {quality.rows_to_decide:,}" if quality.rows_to_decide else "far more"
        yield f"its quality is inconclusive on {quality.rows_words}: {more} would decide"
    elif batched and batched.verdict == "inconclusive":
        why = batched.cause or "more rows would decide"
        yield f"its quality passes alone, and is inconclusive when batched: {why}"
    for name, found in quality.outputs.items():
        if found.verdict == "unchecked" and found.moved_share > MEASURE.moved_rows_share:
            words = (
                f"its '{name}' is far from the baseline's in {found.moved_share:.0%} of the rows"
            )
            yield f"{words}: check what your clients read of it, beyond what {quality.metric} does"
    if quality.collapsed and not quality.cause:
        yield f"it finds {quality.collapsed[0]}: check that you can bear that"
    formed = max(trial.timing.batch_ms, default=1) if trial.timing else 1
    if batched and (checked := batched.largest_batch) < formed:
        yield f"its answers were checked in batches of up to {checked}, and load formed {formed}"


def _is_our_engine(config: Config) -> bool:
    """Say whether a config runs an engine that we built. A user's has a name, or no precision."""
    is_ours = config.precision is not None and config.name is None
    return is_ours and backend_named(config.backend).needs_shapes(config)


def _notable_lag_ms(probe: Probe, study: Study) -> float | None:
    bound = study.goal.watched
    lag_ms: float | None = getattr(probe.send_lag_ms, bound.percentile)
    return lag_ms if lag_ms and lag_ms > MEASURE.notable_lag_share * bound.ms else None


def _idle_gpu_words(trial: Trial) -> str | None:
    """Return a warning if the GPU was mostly idle at every rate that met the target."""
    used = (probe.gpu.utilization for probe in trial.probes if probe.met_target and probe.gpu)
    busy = max((share for share in used if share is not None), default=None)
    if busy is None or busy >= MEASURE.idle_gpu_share or trial.limited_by == "budget":
        return None
    return (
        f"the GPU was only {busy:.0%} busy at its limit, so what was measured is the server's "
        "front end, the host code around the model or the client, and precisions may tie: try "
        "more instances, smaller requests or 'server.protocol: grpc'"
    )

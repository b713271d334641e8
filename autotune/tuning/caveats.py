"""What a reader of a run's figures must know. Each warning says what it means, and has a fix."""

import statistics
from collections.abc import Iterator, Sequence

from autotune.measure.confirm import confirming_probe, lacks_margin
from autotune.measure.drift import drift_margin, margin_of_doubt
from autotune.measure.sizing import fewest_to_prove
from autotune.ranking.concerns import counted
from autotune.records import MEASURE, SEARCH, Caveat, Config, Probe, Run, Trial
from autotune.study.spec import Study
from autotune.tuning.budget import before_proof_s
from autotune.tuning.findings import on_gains, on_soaks
from autotune.tuning.remedies import short_of_time
from autotune.variants.backends import backend_named

GPU_ADVICE = "free the GPU, or check its cooling and power supply"
QUIET_ADVICE = "tune on a quieter machine, for higher throughputs and a surer gain"
USED_UP_SHARE = 0.8  # a run that took less of its budget would not have used more
CLIENT_ADVICE = "give the load generator a free core, or raise workload.client_processes"


def caveats(
    run: Run,
    trials: Sequence[Trial],
    unconfirmed: Sequence[Trial],
    study: Study,
    cycle: int,
    headroom: float,
) -> Iterator[Caveat]:
    """Yield the warnings on the front, the baseline and the run. `cycle` is a trace's length."""
    rows = run.conditions.evaluation.get("rows") or 0
    for trial in {trial.trial: trial for trial in (*run.front, trials[0])}.values():
        found = [Caveat(words=str(trial.reason), topic="config")]
        if trial.feasible:
            found = [*_on_proof(trial, study, cycle), *_on_measuring(trial, study)]
            found += [*_on_resources(trial, study), *_on_verdict(trial, rows), *_on_answers(trial)]
        yield from (caveat.but(trial=trial.trial) for caveat in found)
    yield from on_soaks(run, trials, study)
    yield from _on_trials(trials)
    yield from _on_search(run, trials, unconfirmed, study)
    yield from _on_margin(run, trials, study, headroom)
    yield from on_gains(run, study)


def _on_trials(trials: Sequence[Trial]) -> Iterator[Caveat]:
    metric, score = trials[0].quality.metric, trials[0].quality.score or 0
    is_accuracy = metric in ("accuracy", "exact_match", "multiple_choice", "span_f1", "map")
    if is_accuracy and score < MEASURE.suspect_accuracy_share:
        words = f"the baseline's {metric} is only {score:.1%}"
        yield Caveat(words=words, topic="quality", fix="check the labels and their order")
    if metric == "agreement" and score < 1:
        words = f"asked twice, the baseline gives the same answer on only {score:.0%} of the rows"
        yield Caveat(words=f"{words}, so a variant's loss is counted from there", topic="quality")
    faults = "load", "crash", "hang", "batching", "errors"
    broken = [t for t in trials[1:] if t.failure in faults]
    for trial in {t.failure: t for t in reversed(broken)}.values():  # the first of each failure
        words = f"trial {trial.trial} ({trial.config}) failed: {trial.reason}"
        yield Caveat(words=f"{words}. Do not deploy a config like it")
    if large := [t.trial for t in trials if t.failure == "constraint" and _is_our_engine(t.config)]:
        words = f"trial {large[0]} took too much memory, since an engine always takes enough for"
        words += " the largest batch that it was built for"
        yield Caveat(words=words, topic="memory", fix="lower search_space.max_batch_size")


def _on_search(
    run: Run, trials: Sequence[Trial], unconfirmed: Sequence[Trial], study: Study
) -> Iterator[Caveat]:
    for trial in unconfirmed:
        words = "it may belong on the front, but was never confirmed"
        yield short_of_time(words, "config", _proof_s(trial, study), trial.trial)
    if not run.untried:
        return
    words = f"{counted(len(run.untried), 'config')} that might do better went untried"
    more = 2 * len(run.untried)  # each that is tried may show another to be worth it
    if run.stopped_by == "trials":
        fix = f"set budget.trials to {len(trials) + more} (it is {study.budget.trials})"
        yield Caveat(words=words, topic="config", fix=fix)
    else:
        yield short_of_time(words, "config", more * statistics.median(t.seconds for t in trials))


def _on_margin(
    run: Run, trials: Sequence[Trial], study: Study, headroom: float
) -> Iterator[Caveat]:
    decays = any(trial.soak and trial.soak.decay_per_minute for trial in trials)
    is_used_up = run.search_seconds > USED_UP_SHARE * (whole_s := study.budget.minutes * 60)
    wide = f"so the safety margin on each throughput was widened to {headroom:.0%} or more"
    if drift_margin(run.drift) > MEASURE.notable_widening_share and not decays:
        more = " or more" if margin_of_doubt(trials) > MEASURE.notable_widening_share else ""
        words = f"the machine's speed drifted by about {run.drift:.0%}{more} during the run, {wide}"
        yield Caveat(words=words, topic="throughput", fix=QUIET_ADVICE)
    elif margin_of_doubt(trials) > MEASURE.notable_widening_share and not decays:
        words = f"there were too few readings of speed to show that the machine is steady, {wide}"
        if is_used_up:
            yield short_of_time(words, "throughput", whole_s)
        else:
            yield Caveat(words=words, topic="throughput", fix=QUIET_ADVICE)
    for trial in run.front:
        if lacks_margin(trial, headroom):
            words = f"its throughput has less than the {headroom:.0%} safety margin that this"
            words += " machine calls for, and may not hold on a slow day"
            if is_used_up:
                yield short_of_time(words, "throughput", _proof_s(trial, study), trial.trial)
            else:
                yield Caveat(words=words, topic="throughput", trial=trial.trial, fix=QUIET_ADVICE)


def _proof_s(trial: Trial, study: Study) -> float:
    """Return about how long it would take to load a config again and confirm it."""
    probe_s = max(SEARCH.shortest_probe_s, fewest_to_prove(study.goal) / (trial.limit_rps or 1))
    return before_proof_s(trial) + SEARCH.probes_to_confirm * probe_s


def _on_proof(trial: Trial, study: Study, cycle: int) -> Iterator[Caveat]:
    probe, goal, fewest = confirming_probe(trial), study.goal, fewest_to_prove(study.goal)
    if probe and (probe.cut_short or (not probe.proven and probe.requests >= fewest)):
        words = f"it met {goal} on {probe.requests:,} requests, but stalled too often to prove it"
        fix = "look for pauses in the model, or try a quieter machine"
        yield Caveat(words=words, topic="throughput", fix=fix)
    elif probe and not probe.proven:
        words = f"its {probe.requests:,} requests cannot prove {goal}, which takes {fewest:,}"
        if any(bound.quantile > 0.95 for bound in goal.bounds):
            words += " (a p90 or p95 target takes fewer)"
        more_s = SEARCH.probes_to_confirm * fewest / probe.offered_rps
        yield short_of_time(words, "throughput", more_s)
    elif trial.limited_by == "budget":
        words = "it may carry more than is shown, since no higher rate could be tried"
        yield short_of_time(words, "throughput", _proof_s(trial, study))
    if probe and probe.requests < cycle:
        words = f"it was tested on only {probe.requests:,} of the trace's {cycle:,} requests"
        more_s = SEARCH.probes_to_confirm * cycle / probe.offered_rps
        yield short_of_time(f"{words}, and may fail at the trace's peaks", "throughput", more_s)


def _on_measuring(trial: Trial, study: Study) -> Iterator[Caveat]:
    def warning(words: str, fix: str, cause: str | None = None) -> Caveat:
        return Caveat(words=words, topic="throughput", fix=fix, cause=cause)

    if disturbed := next((p.disturbed for p in reversed(trial.probes) if p.disturbed), None):
        yield warning(f"it was measured {disturbed}, also when repeated", GPU_ADVICE, "gpu")
    if trial.limited_by == "client":
        words = "the load generator lagged, so the server may carry more than is shown"
        yield warning(words, CLIENT_ADVICE, "client")
    elif (probe := confirming_probe(trial)) and (lag_ms := _notable_lag_ms(probe, study)):
        words = f"{lag_ms:.2g} ms of its tail latency was the load generator's own lag"
        yield warning(words, CLIENT_ADVICE, "client")
    if (busy := _idle_gpu_share(trial)) is not None:
        words = (
            f"the GPU was only {busy:.0%} busy at its limit, so a faster precision may not help:"
        )
        words += " the bottleneck is the server's front end, the host's code or the client"
        yield warning(words, "try more instances, smaller requests or 'server.protocol: grpc'")
    hits, stated = trial.cache_hit_share, study.workload.repeats
    if hits is not None and stated and abs(hits - stated) > MEASURE.notable_cache_gap_share:
        words = f"{hits:.0%} of its requests were cache hits, and workload.repeats is {stated:.0%}"
        yield warning(words, "give workload.inputs more rows")


def _on_resources(trial: Trial, study: Study) -> Iterator[Caveat]:
    for key, most in study.constraints:
        applies = most and (trial.config.uses_gpu or key == "host_memory_mb")
        if applies and getattr(trial, key) is None:
            words = f"its {key} could not be read, so that constraint is unchecked"
            yield Caveat(words=words, topic="memory", fix="check it yourself")
    if "energy" in study.objectives and not trial.joules_per_request:
        words = "its energy could not be read, so it ranks last by that"
        yield Caveat(words=words, topic="energy", fix="use another objective")
    if trial.burst and trial.burst.failure:
        words = f"it failed under a burst of traffic ({trial.burst.failure})"
        yield Caveat(words=words, topic="burst", fix="bound its queue by max_queue_size")
    per_chunk = trial.tokens.per_chunk if trial.tokens else 0
    bounds_itl = any(bound.measure == "itl" for bound in study.goal.bounds)
    if per_chunk > MEASURE.buffered_chunk_tokens and not bounds_itl:
        words = f"it streams {per_chunk:g} tokens at a time, so readers see pauses that tpot hides"
        yield Caveat(words=words, topic="tpot", fix="bound itl too, by target.itl_p99_ms")


def _on_verdict(trial: Trial, rows_in_set: int) -> Iterator[Caveat]:
    quality, batched = trial.quality, trial.quality.batched
    doubt = Caveat(words="its quality is inconclusive", topic="quality")
    if quality.cause:
        yield doubt.but(words=f"{doubt.words}, since {quality.cause}")
    elif name := quality.deciding_slice:
        words = f"{doubt.words} in the slice '{name}', of {quality.slices[name].rows:,} rows"
        yield doubt.but(words=words, fix="add rows of that slice to quality.data")
    elif quality.verdict == "inconclusive":
        words = f"{doubt.words}, as {quality.rows_words} cannot rule out too large a loss"
        needed = quality.rows_to_decide
        if needed and needed <= rows_in_set:  # the rows are there, and were not all scored
            scoring_s = needed / (trial.limit_rps or 1)
            yield short_of_time(words, "quality", scoring_s / MEASURE.more_rows_budget_share)
        else:
            yield doubt.but(words=words, cause="rows", needs=needed)
    elif batched and batched.verdict == "inconclusive":
        words = "its quality passes for lone requests, and is inconclusive when they are batched"
        if batched.cause:
            yield doubt.but(words=f"{words}: {batched.cause}")
        else:
            yield doubt.but(words=words, fix="give quality.data more rows")


def _on_answers(trial: Trial) -> Iterator[Caveat]:
    quality, batched = trial.quality, trial.quality.batched
    for name, found in quality.outputs.items():
        if found.verdict == "unchecked" and found.moved_share > MEASURE.moved_rows_share:
            words = (
                f"its '{name}' is far from the baseline's in {found.moved_share:.0%} of the rows"
            )
            fix = f"check any client that uses its values, since {quality.metric} may not show this"
            yield Caveat(words=words, topic="quality", fix=fix)
    if quality.collapsed and not quality.cause:
        words = f"it finds {quality.collapsed[0]}"
        yield Caveat(words=words, topic="quality", fix="check how much that class matters to you")
    formed = max(trial.timing.batch_ms, default=1) if trial.timing else 1
    if batched and (checked := batched.largest_batch) < formed:
        words = f"its answers were checked in batches of up to {checked}, but batches of {formed}"
        yield Caveat(words=f"{words} formed under load", topic="quality")


def _is_our_engine(config: Config) -> bool:
    """Say whether a config runs an engine that we built. A user's has a name, or no precision."""
    is_ours = config.precision is not None and config.name is None
    return is_ours and backend_named(config.backend).needs_shapes(config)


def _notable_lag_ms(probe: Probe, study: Study) -> float | None:
    bound = study.goal.watched
    lag_ms: float | None = getattr(probe.send_lag_ms, bound.percentile)
    return lag_ms if lag_ms and lag_ms > MEASURE.notable_lag_share * bound.ms else None


def _idle_gpu_share(trial: Trial) -> float | None:
    """Return how busy the GPU was, if it was mostly idle at every rate that met the target."""
    used = (probe.gpu.utilization for probe in trial.probes if probe.met_target and probe.gpu)
    busy = max((share for share in used if share is not None), default=None)
    if busy is None or busy >= MEASURE.idle_gpu_share or trial.limited_by == "budget":
        return None
    return busy

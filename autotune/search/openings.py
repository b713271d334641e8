"""Which configs are still worth a trial, and which of a variant's to try first."""

from collections.abc import Iterator, Sequence

from autotune.records import SEARCH, Config, Trial


def is_open(config: Config, trials: Sequence[Trial]) -> bool:
    """Say whether a config is unmeasured, and not doomed by the failure of a smaller one."""
    return all(trial.config != config for trial in trials) and not ruled_out_by(config, trials)


def ruled_out_by(config: Config, trials: Sequence[Trial]) -> Trial | None:
    """Return a trial whose failure this config would repeat, if there is one."""
    for trial in trials:
        tried = trial.config
        if trial.feasible or tried.answers != config.answers:
            continue
        if trial.failure == "quality" or (trial.failure == "batching" and _merges(config, tried)):
            return trial
        as_large = all(
            theirs.settings.items() <= ours.settings.items()
            and ours.largest_batch >= theirs.largest_batch
            and ours.instance_count >= theirs.instance_count
            for ours, theirs in _paired(config, tried)
        )
        # The baseline's failure alone does not write off its variant.
        if (
            trial.failure in ("load", "crash", "hang", "errors")
            and not trial.is_baseline
            and as_large
        ):
            return trial
    return None


def may_not_load(config: Config, trials: Sequence[Trial]) -> bool:
    """Say whether several configs of a variant have failed to load in as many instances, or fewer.
    Smaller batches may yet load, but are the worse bet."""
    alike = (t.config for t in trials if t.failure == "load" and t.config.answers == config.answers)
    failures = sum(1 < other.most_instances <= config.most_instances for other in alike)
    return failures >= SEARCH.telling_load_failures


def _paired(first: Config, second: Config) -> Iterator[tuple[Config, Config]]:
    return ((part, second.parts[name]) for name, part in first.parts.items())


def _merges(config: Config, other: Config) -> bool:
    """Say whether a config can form every batch that the other can: as large, and as padded."""
    return all(
        ours.largest_batch >= theirs.largest_batch and (ours.pad_batches or not theirs.pad_batches)
        for ours, theirs in _paired(config, other)
    )


def opening_order(part: Config, failed: Sequence[Trial], name: str, cores: int) -> tuple[int, ...]:
    """Return a sort key that is least for the config with which to open one model's variant: the
    least like any that failed, and then the largest, whose timing covers all the smaller ones.
    A GPU's instances share one device, and each costs a warm-up, so there the fewest go first."""
    broken = [own for t in failed if (own := t.config.parts[name]).label == part.label]
    unloadable = [t.config.parts[name].instance_count for t in failed if t.failure == "load"]
    batch, instances, threads = (
        part.largest_batch,
        part.instance_count,
        part.threads_per_instance or 0,
    )
    risk = sum(batch >= other.largest_batch for other in broken)
    risk += sum(instances >= count for count in unloadable)
    crowded = not part.on_gpu and instances * threads > cores
    return (
        risk,
        crowded,
        -batch,
        instances if part.on_gpu else -instances,
        part.queue_delay_us,
        -threads,
    )


def needs_batching_check(config: Config, trials: Sequence[Trial]) -> bool:
    """Say whether a config's answers must be checked under batching now. Until it is confirmed, a
    pass at a larger batch size stands for the smaller ones."""
    passed = (t.config for t in trials if t.quality.batched and t.quality.batched.verdict != "fail")
    return not any(other.answers == config.answers and _merges(other, config) for other in passed)

"""Which configs are still worth a trial, and which of a variant's to try first."""

from collections.abc import Iterator, Sequence

from autotune.records import Config, Trial


def is_open(config: Config, trials: Sequence[Trial]) -> bool:
    """Say whether a config is unmeasured, and not doomed by the failure of a smaller one."""
    for trial in trials:
        tried = trial.config
        if tried == config:
            return False
        if trial.feasible or tried.answers != config.answers:
            continue
        if trial.failure == "quality" or (trial.failure == "batching" and _merges(config, tried)):
            return False
        as_large = all(
            theirs.settings.items() <= ours.settings.items()
            and ours.largest_batch >= theirs.largest_batch
            and ours.instance_count >= theirs.instance_count
            for ours, theirs in _paired(config, tried)
        )
        # The baseline's failure alone does not write off its variant.
        if trial.failure in ("load", "crash", "hang") and not trial.is_baseline and as_large:
            return False
    return True


def _paired(first: Config, second: Config) -> Iterator[tuple[Config, Config]]:
    return ((part, second.parts[name]) for name, part in first.parts.items())


def _merges(config: Config, other: Config) -> bool:
    """Say whether a config can form every batch that the other can: as large, and as padded."""
    return all(
        ours.largest_batch >= theirs.largest_batch and (ours.pad_batches or not theirs.pad_batches)
        for ours, theirs in _paired(config, other)
    )


def opening(candidates: Sequence[Config], trials: Sequence[Trial], cores: int) -> Config | None:
    """Choose a variant's first config: the least like any that failed, then the largest."""

    def order(config: Config) -> tuple[int, ...]:
        broken = [t.config for t in trials if not t.feasible and t.config.label == config.label]
        unloadable = [t.config.instance_count for t in trials if t.failure == "load"]
        batch, instances = config.largest_batch, config.instance_count
        threads = config.threads_per_instance or 0
        risk = sum(batch >= other.largest_batch for other in broken)
        risk += sum(instances >= count for count in unloadable)
        crowded = instances * threads > cores
        return risk, crowded, -batch, -instances, config.queue_delay_us, -threads

    return min((c for c in candidates if is_open(c, trials)), key=order, default=None)


def needs_batching_check(config: Config, trials: Sequence[Trial]) -> bool:
    """Say whether a config's answers must be checked under batching now. Until it is confirmed, a
    pass at a larger batch size stands for the smaller ones."""
    passed = (t.config for t in trials if t.quality.batched and t.quality.batched.verdict != "fail")
    return not any(other.answers == config.answers and _merges(other, config) for other in passed)

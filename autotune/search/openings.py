"""Which configs are still worth a trial, and which of a variant's to try first."""

from collections.abc import Iterator, Sequence

from autotune.records.config import Config
from autotune.records.trial import Trial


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
    """Say whether a config forms every batch that the other does."""
    return all(
        ours.largest_batch >= theirs.largest_batch and (ours.pad_batches or not theirs.pad_batches)
        for ours, theirs in _paired(config, other)
    )


def opening(candidates: Sequence[Config], trials: Sequence[Trial], cores: int) -> Config | None:
    """Choose the config of one variant that shows the most of its timing, and is least like a
    failure."""

    def order(config: Config) -> tuple[int, ...]:
        broken = [t.config for t in trials if not t.feasible and t.config.label == config.label]
        unloadable = [t.config.instance_count for t in trials if t.failure == "load"]
        threads = config.threads_per_instance or 0
        return (
            sum(config.largest_batch >= other.largest_batch for other in broken)
            + sum(config.instance_count >= count for count in unloadable),
            config.instance_count * threads > cores,
            -config.largest_batch,
            -config.instance_count,
            config.queue_delay_us,
            -threads,
        )

    return min((c for c in candidates if is_open(c, trials)), key=order, default=None)


def needs_batching_check(config: Config, trials: Sequence[Trial]) -> bool:
    """Say whether a config must be scored under load now. Until its confirmation, a pass at a
    larger batch size stands for the smaller ones."""
    return not any(
        trial.config.answers == config.answers
        and trial.quality.batched is not None
        and trial.quality.batched.verdict != "fail"
        and _merges(trial.config, config)
        for trial in trials
    )

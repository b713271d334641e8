"""Which configs are still worth a trial, and which of a variant's to try first."""

from collections.abc import Sequence

from autotune.study.words import Config, Trial


def is_open(config: Config, trials: Sequence[Trial]) -> bool:
    """Whether a config is unmeasured, and not doomed by what befell a smaller one."""
    for trial in trials:
        tried = trial.config
        if tried == config:
            return False
        if trial.feasible or tried.answers != config.answers:
            continue
        as_large = config.largest_batch >= tried.largest_batch
        padded = config.pad_batches or not tried.pad_batches
        if trial.failure == "quality" or (trial.failure == "batching" and as_large and padded):
            return False
        alike = tried.settings.items() <= config.settings.items()
        broke = alike and trial.failure in ("load", "crash", "hang")
        # The baseline's failure alone does not write off its variant.
        if broke and trial.trial and as_large and config.instance_count >= tried.instance_count:
            return False
    return True


def opening(candidates: Sequence[Config], trials: Sequence[Trial], cores: int) -> Config | None:
    """The config of one variant that shows the most of its timing, and is least like a failure."""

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
    """Until confirmation, a pass at a larger batch size stands for the smaller ones."""
    return not any(
        trial.config.answers == config.answers
        and bool(trial.config.pad_batches) >= bool(config.pad_batches)
        and trial.quality.batched is not None
        and trial.quality.batched.verdict != "fail"
        and trial.config.largest_batch >= config.largest_batch
        for trial in trials
    )

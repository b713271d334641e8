"""autotune prune: bounds the store and the variant cache."""

from dataclasses import dataclass

from autotune.ops.home import Home
from autotune.store.pruning import prune_store
from autotune.variants.cache import sweep


@dataclass(frozen=True)
class Freed:
    trials: int
    runs: int
    cache_entries: int
    cache_mb: float


def prune(home: Home, keep: int, forget_days: float | None, dry_run: bool) -> Freed:
    with home.store() as store, home.using_cache(alone=True):
        pruned = prune_store(store, keep, forget_days, dry_run)
        swept = (
            sweep(f, store.id, pruned.wanted, dry_run) for f in (home.variants, home.conversions)
        )
        entries, size = map(sum, zip(*swept, strict=True))
    return Freed(pruned.trials, pruned.runs, entries, round(size / 2**20, 1))

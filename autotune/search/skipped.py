"""Says why the search left configs untried, for each variant and reason."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from autotune.records import MAIN, Config, Decision, Trial, decided
from autotune.search.sampler import GuidedSampler, measured_points
from autotune.search.surrogate import Estimate


def skipped(sampler: GuidedSampler, trials: Sequence[Trial]) -> Iterator[Decision]:
    """Yield a decision for each group of untried configs, which names the best of the group."""
    if sampler.space.is_empty:
        return
    tried, points = {trial.config for trial in trials}, measured_points(trials)
    doomed: dict[tuple[str, str], list[Config]] = defaultdict(list)
    obstacle, unfit = sampler.space.parts[MAIN].obstacle, list[Config]()
    for config in sampler.candidates(trials):
        if obstacle(config):
            unfit.append(config)
        elif config not in tried and (failed := sampler.ruled_out_by(config, trials)):
            by = f"trial {failed.trial}" if failed.config in tried else "its like in an earlier run"
            doomed[by, str(failed.failure)].append(config)
    if unfit:
        yield decided("cannot_fit", config=str(unfit[0]), count=len(unfit), why=obstacle(unfit[0]))
    for (by, failure), same in doomed.items():
        yield decided("ruled_out", config=str(same[0]), count=len(same), by=by, failure=failure)
    groups: dict[tuple[object, bool], list[Estimate]] = defaultdict(list)
    for each in sampler.estimates(trials):
        groups[each.config.variants, sampler.fits(each)].append(each)
    for (_, fits), found in groups.items():
        if not fits:
            yield decided("too_large", config=str(found[0].config), count=len(found))
            continue
        needed = {each.config: sampler.needed_rps(each, points) for each in found}
        slow = [each for each in found if not each.optimistic_rps(needed[each.config])]
        if slow:
            best = sampler.most_promising(slow, []) or slow[0]
            figures = {"optimistic_rps": best.optimistic_rps(), "rate_to_beat": needed[best.config]}
            yield decided("too_slow", config=str(best.config), count=len(slow), **figures)

"""A run's first phase: builds the variants, the likeliest winners first."""

from dataclasses import replace

from autotune.errors import AutotuneError
from autotune.measure.bench import Bench
from autotune.records import MAIN, LeftOut, Variant
from autotune.search.choices import KnobChoices
from autotune.search.space import Space
from autotune.serving.causes import causes_in
from autotune.tuning.budget import Budget
from autotune.variants.backend import Unbuildable
from autotune.variants.catalogue import build_order


def build_variants(space: Space, bench: Bench, budget: Budget) -> tuple[Space, list[LeftOut]]:
    """Build each variant. Return the space of those that were built, and why others were not."""
    spaces, left_out = {MAIN: space} | space.members, []
    built: dict[str, dict[Variant, KnobChoices]] = {name: {} for name in spaces}
    wanted = [(name, variant) for name, own in spaces.items() for variant in own.variants]
    for name, variant in sorted(wanted, key=lambda pair: build_order(pair[1])):
        try:
            with budget.building() as seconds:
                most = bench.build(name, variant, seconds)
            built[name][variant] = spaces[name].by_variant[variant].up_to(most)
            reason = most and f"for batches above {most}, its build ran out of the GPU's memory"
        except Unbuildable as error:
            stop_if_disk_is_full(reason := str(error))
        if reason:
            member = None if name == MAIN else name
            left_out.append(LeftOut(variant=variant, reason=reason, member=member))
    for name, own in spaces.items():  # in the study's order again
        kept = {variant: built[name][variant] for variant in own.variants if variant in built[name]}
        kept |= {mix: own.by_variant[mix] for mix in own.mixes if mix.but(mix=None) in kept}
        spaces[name] = replace(own, by_variant=kept)
    return replace(spaces.pop(MAIN), members=spaces), left_out


def stop_if_disk_is_full(reason: str) -> None:
    """End the run if a failure came from a full disk, which is no fault of a config's."""
    if "disk_full" in causes_in(reason):
        fix = "free some; the same command carries on"
        raise AutotuneError("the disk", f"it is full: {reason}", fix)

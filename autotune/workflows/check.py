"""autotune check: finds out all that can be known of a study without load."""

from typing import Any

from autotune.kinds import prepare, trace_of
from autotune.kinds.baseline import as_settled, baseline_must_work, open_bench
from autotune.kinds.conditions import conditions
from autotune.ops.home import Home
from autotune.records import MAIN
from autotune.records.traffic import CheckedStudy
from autotune.search.space import Space
from autotune.study.spec import StudyFile

TRIED_ROWS = 8


def check(file: StudyFile, home: Home, wait_s: float = 0) -> CheckedStudy:
    trace = trace_of(file)
    job = prepare(file, trace)
    space = job.space
    with home.store(), home.measuring(job, wait_s):  # opening the store is its check
        bench = open_bench(job, home.variants)
        with baseline_must_work(job), bench.deployer.keeping():
            with bench.open(space.baseline) as session:
                bench.scorer.rehearse(session, TRIED_ROWS)
            job.check_baseline(bench)
    job = as_settled(job, bench)
    return CheckedStudy(
        study=job.study.name,
        baseline=space.baseline,
        variants=space.variants,
        left_out=job.left_out,
        knobs=_knobs(space),
        warnings=list(map(str, job.notes)),
        conditions=conditions(job, "nothing was measured"),
        traffic=trace.traffic if trace else None,
    )


def _knobs(space: Space) -> dict[str, tuple[Any, ...]]:
    """Return the values that each knob may take, over all variants and members."""
    found: dict[str, dict[Any, None]] = {}
    for member, part in ({MAIN: space} | space.members).items():
        for choices in part.by_variant.values():
            for name, values in (choices.knobs | choices.settings).items():
                key = name if member == MAIN else f"{member}.{name}"
                found.setdefault(key, {}).update({v: None for v in values if v is not None})
    return {name: tuple(sorted(values)) for name, values in found.items()}

"""autotune check: all that can be known of a study without load."""

from typing import Any

from autotune.search.space import Space
from autotune.study.spec import StudyFile
from autotune.study.words import Plan
from autotune.workflows.baseline import baseline_must_work, open_lab, try_longest
from autotune.workflows.conditions import conditions
from autotune.workflows.home import Home
from autotune.workflows.prepare import prepare

TRIED_ROWS = 8


def check(file: StudyFile, home: Home, wait_s: float = 0) -> Plan:
    job = prepare(file)
    space = job.space
    with home.store(), home.measuring(job, wait_s):  # opening the store is its check
        lab = open_lab(job, home.variants)
        with baseline_must_work(job, lab), lab.deployed(space.baseline) as rig:
            lab.scorer.rehearse(rig, TRIED_ROWS)
            try_longest(job, rig)
    return Plan(
        study=job.study.name,
        baseline=space.baseline,
        variants=space.variants,
        left_out=job.left_out,
        knobs=_knobs(space),
        warnings=job.notes,
        conditions=conditions(job, "nothing was measured"),
    )


def _knobs(space: Space) -> dict[str, tuple[Any, ...]]:
    """Over all variants."""
    found: dict[str, dict[Any, None]] = {}
    parts = {"": space} | {f"{name}.": member for name, member in space.members.items()}
    for prefix, menu in ((p, menu) for p, part in parts.items() for menu in part.menus.values()):
        for name, values in (menu.knobs | menu.settings).items():
            chosen = dict.fromkeys(value for value in values if value is not None)
            found.setdefault(prefix + name, {}).update(chosen)
    return {name: tuple(sorted(values)) for name, values in found.items()}

"""autotune compare: a run against an earlier one."""

from autotune.errors import BadInput
from autotune.ops.home import Home
from autotune.ranking.comparison import compare_runs
from autotune.records import Comparison, Run
from autotune.store.store import Store

LOOKED_BACK = 10


def compare(study: str, home: Home, number: int | None, against: int | None) -> Comparison:
    with home.store() as store:
        run = store.find(study, number)
        before = None if against is None else store.find(study, against)
        if unfinished := [each.run for each in (run, before) if each and each.status != "finished"]:
            cause = f"run {unfinished[0]} has not finished"
            raise BadInput(study, cause, "run the study to its end")
        found = compare_runs(run, before) if before else compare_with_last(store, run)
    if found is None:
        raise BadInput(study, f"no run finished before run {run.run}", "run the study again")
    return found


def compare_with_last(store: Store, run: Run) -> Comparison | None:
    """Compare a run with the last one on the same hardware, or failing that with the last of all.
    The hardware matters since a fleet stores a run for each kind that it has."""
    earlier = store.finished(run.study, LOOKED_BACK, run.run)
    found = [compare_runs(run, before) for before in earlier]
    alike = (c for c in found if not any(each.key.startswith("hardware.") for each in c.changes))
    return next(alike, found[0] if found else None)

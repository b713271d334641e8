"""autotune compare: a run against an earlier one."""

from autotune.errors import BadInput
from autotune.ops.home import Home
from autotune.ranking.comparison import compare_runs
from autotune.records.changes import Comparison
from autotune.records.run import Run
from autotune.store.store import Store

LOOKED_BACK = 10


def compare(study: str, home: Home, number: int | None, against: int | None) -> Comparison:
    with home.store() as store:
        run = store.find(study, number)
        before = None if against is None else store.find(study, against)
        for each in (each for each in (run, before) if each and each.status != "finished"):
            raise BadInput(study, f"run {each.run} has not finished", "run the study to its end")
        found = compare_runs(run, before) if before else with_the_last(store, run)
    if found is None:
        raise BadInput(study, f"no run finished before run {run.run}", "run the study again")
    return found


def with_the_last(store: Store, run: Run) -> Comparison | None:
    """On the same hardware, where a fleet's runs on several kinds come by turns."""
    found = [
        compare_runs(run, before) for before in store.finished(run.study, LOOKED_BACK, run.run)
    ]
    alike = (
        each
        for each in found
        if not any(change.key.startswith("hardware.") for change in each.changes)
    )
    return next(alike, found[0] if found else None)

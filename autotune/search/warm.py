"""What a run may take over from earlier runs of the same model on the same hardware.

It guides the search alone. Whatever a run reports, it has measured itself.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from autotune.records import Config, Quality, Run, Trial
from autotune.search.forecast import Forecaster

# A config's timing does not depend on these conditions.
NO_BEARING: dict[str, Any] = {
    "model": {"source"},
    "hardware": {"gpu": {"uuid"}, "price_per_hour": True},
    "workload": {"inputs", "hash", "rows", "target", "timeout_ms", "arrivals", "trace_hash"},
    "measurement": {"launch", "generator", "duration", "headroom", "seed"},
    "evaluation": True,
}
UNSURE = ("load", "crash", "hang")  # failures that the machine may have caused


@dataclass(frozen=True)
class WarmStart:
    front: Sequence[Config] = ()  # the last run's, to be measured first
    measured: Sequence[Trial] = ()  # with their timings, and their limits under today's target
    failed: Sequence[Trial] = ()  # those that would fail again
    has_same_target: bool = False  # every run that is remembered had today's target and traffic

    def with_quality(self, trial: Trial) -> Trial:
        """Give a new trial its variant's remembered quality, so that the search skips scoring."""
        known = (t.quality for t in self.measured if t.config.answers == trial.config.answers)
        quality = next((each for each in known if each.from_run), None)
        return trial.but(quality=quality.but(batched=None)) if quality else trial


def warm_start(
    now: Run,
    earlier: Sequence[tuple[Run, Sequence[Trial]]],
    has_files: Callable[[Trial], bool],
    forecaster: Forecaster | None,
) -> WarmStart:
    """Gather what still holds of earlier runs, which are given newest first with their trials."""
    latest: dict[Config, Trial] = {}
    has_same_target = True
    for run, trials in reversed(earlier):
        if _facts(run) != _facts(now):
            continue
        has_same_target &= run.conditions.workload == now.conditions.workload
        scores_hold = _quality_facts(run) == _quality_facts(now)
        for trial in filter(has_files, trials):
            if trial.failure in ("quality", "batching") and not scores_hold:
                continue
            if trial.failure in ("load", "hang") and _server_keys(run) != _server_keys(now):
                continue
            if _failed_on_requests(trial) and _requests(run) != _requests(now):
                continue
            known = latest.get(trial.config)
            if trial.failure in UNSURE and known and known.feasible:
                continue  # it has also worked, so it is worth another try
            scored = trial.quality.but(from_run=trial.quality.from_run or run.run)
            latest[trial.config] = trial.but(quality=scored if scores_hold else Quality())
    measured, failed = [], []
    for trial in latest.values():
        if trial.failure in (*UNSURE, "quality", "batching"):
            failed.append(trial)
        elif trial.timing and trial.limit_rps is not None:
            is_simulated = forecaster and trial.calibrated_limit_rps is not None
            limit = (
                forecaster.limit(trial.config, trial)
                if forecaster and is_simulated
                else trial.limit_rps
            )
            anew = {"status": "measured", "failure": None, "throughput_rps": None}
            measured.append(trial.but(limit_rps=limit, **anew))
    front = [trial.config.but(built_for=None) for trial in earlier[0][0].front] if earlier else []
    # Under another target, the simulation knows better where the front lies.
    if measured and forecaster and earlier[0][0].conditions.workload != now.conditions.workload:
        front = []
    failed = [trial for trial in failed if not trial.is_baseline]
    return WarmStart(front, measured, failed, has_same_target)


def _failed_on_requests(trial: Trial) -> bool:
    """Say whether a trial's failure may be owed to the workload's requests. Without evaluation
    data, those are what its answers are checked on."""
    is_unscored = trial.failure in ("quality", "batching") and trial.quality.verdict == "unchecked"
    return is_unscored or trial.failure in ("crash", "hang")


def _facts(run: Run) -> object:
    return run.conditions.model_dump(mode="json", exclude=NO_BEARING)


def _quality_facts(run: Run) -> object:
    return run.conditions.evaluation, run.spec.get("quality"), run.spec.get("preprocess")


def _requests(run: Run) -> object:
    return run.conditions.workload.get("hash")


def _server_keys(run: Run) -> object:
    return run.spec.get("server")

"""What --json prints. Scripts rely on these fields: only add."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from autotune.records.changes import Comparison, Night
from autotune.records.probe import Probe
from autotune.records.run import Conditions, Run
from autotune.records.trial import Trial

SCHEMA_VERSION = 1
Document = dict[str, Any]


def document(**fields: Any) -> Document:
    return {"schema_version": SCHEMA_VERSION, **fields}


def entry(trial: Trial, probes: bool = False) -> Document:
    hidden = {"artifact", "timing"} | (set() if probes else {"probes"})
    fields = trial.model_dump(mode="json", exclude=hidden)
    return {"trial": trial.trial, "config_id": trial.config_id} | fields


def result(run: Run) -> Document:
    hidden = {
        "fingerprint",
        "model_path",
        "member_paths",
        "caveats",
        "spec",
        "baseline",
        "deployed",
        "front",
    }
    return document(
        **run.model_dump(mode="json", exclude=hidden),
        baseline=run.baseline and entry(run.baseline),
        deployed=run.deployed and entry(run.deployed),
        front=[entry(trial) for trial in run.front],
    )


def journal(run: Run, trials: Sequence[Trial]) -> Document:
    on_front = {trial.trial for trial in run.front}
    return document(
        **run.model_dump(mode="json", include={"study", "run", "status", "conditions"}),
        trials=[entry(t, probes=True) | {"on_front": t.trial in on_front} for t in trials],
    )


def listing(runs: Sequence[Run]) -> Document:
    shown = {"study", "run", "status", "started_at", "finished_at", "conditions"}
    return document(
        runs=[
            run.model_dump(mode="json", include=shown)
            | {"front_size": len(run.front), "winner": entry(run.front[0]) if run.front else None}
            for run in runs
        ]
    )


def measurement(
    probe: Probe, trial: Trial, conditions: Conditions, warnings: Sequence[str]
) -> Document:
    return document(
        **probe.model_dump(mode="json", exclude={"purpose", "limit_estimate_rps", "pace"}),
        config_id=trial.config_id,
        config=trial.config.model_dump(mode="json"),
        conditions=conditions.model_dump(mode="json"),
        warnings=list(warnings),
    )


def exported(
    run: Run, trial: Trial, folder: Path, replaced: Path | None, warnings: Sequence[str]
) -> Document:
    return document(
        study=run.study,
        run=run.run,
        trial=trial.trial,
        config_id=trial.config_id,
        config=trial.config.model_dump(mode="json"),
        path=str(folder.absolute()),
        replaced=replaced and str(replaced),
        warnings=list(warnings),
    )


def comparison(found: Comparison) -> Document:
    sides = {"now": found.run, "before": found.against}
    return document(
        study=found.run.study,
        run=found.run.run,
        against=found.against.run,
        regression=found.outcome == "worse",
        **found.model_dump(mode="json", include={"outcome", "differences", "changes"}),
        winner={side: entry(run.front[0]) if run.front else None for side, run in sides.items()},
        joined_front=list(map(entry, found.joined)),
        left_front=list(map(entry, found.left)),
        conditions={side: run.conditions.model_dump(mode="json") for side, run in sides.items()},
    )


def nights(done: Sequence[Night]) -> Document:
    return document(
        studies=[
            night.model_dump(mode="json", exclude={"run", "comparison", "challenger"})
            | {
                "challenger": night.challenger and night.challenger.trial,
                "result": night.run and result(night.run),
                "comparison": night.comparison and comparison(night.comparison),
            }
            for night in done
        ]
    )

"""The documents that --json prints. Scripts rely on their fields, so only ever add to them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from autotune.records import (
    Comparison,
    Conditions,
    Contents,
    Decision,
    Explanation,
    Hold,
    ModelStatus,
    Night,
    Probe,
    Record,
    Run,
    Trial,
)

SCHEMA_VERSION = 1
Document = dict[str, Any]
# The published fields of each record. A field that is added to a record stays private until listed.
OBSERVED = """ttft_ms tpot_ms itl_ms first_answer_ms tokens output_tokens_per_s others_latency_ms
    stages cache_hit_share batch_sizes latency_quantiles_ms latency_ms latency_split_ms gpu"""
ENTRY = f"""{OBSERVED} config status failure cause reason throughput_rps limit_rps
    limit_interval_rps limited_by missed_ms bottleneck idle_latency_ms cold_start_s setup_s
    cost_per_million_requests cost_per_million_tokens burst expected_load quality gpu_memory_mb
    host_memory_mb idle_gpu_memory_mb idle_host_memory_mb calibrated_limit_rps predicted_limit_rps
    predicted_is_bound predicted_from seconds confirmed_at worker compared_limit_rps speed visits
    gain soak error_rate memory_growth_mb_per_minute"""
MEASUREMENT = f"""{OBSERVED} seed offered_rps achieved_rps requests warmup_requests seconds errors
    first_error late_answers unsent send_lag_ms met_target proven cut_short client_limited
    client_processes client_cpu_us repeated disturbed"""
PROBE = f"{MEASUREMENT} purpose limit_estimate_rps pace missed_share"
RESULT = """study run status started_at finished_at stopped_by search_seconds build_seconds drift
    objectives pick warnings conditions left_out untried nearest_miss gains rejected"""


def document(**fields: Any) -> Document:
    return {"schema_version": SCHEMA_VERSION, **fields}


def _fields(record: Record, names: str) -> Document:
    """Return the named fields of a record, as JSON values. Spaces separate the names."""
    return record.model_dump(mode="json", include=set(names.split()))


def entry(trial: Trial) -> Document:
    return _fields(trial, "trial config_id") | _fields(trial, ENTRY)


def _winner(run: Run) -> Document | None:
    return entry(run.front[0]) if run.front else None


def result(run: Run) -> Document:
    return document(
        **_fields(run, RESULT),
        baseline=run.baseline and entry(run.baseline),
        deployed=run.deployed and entry(run.deployed),
        front=[entry(trial) for trial in run.front],
    )


def journal(run: Run, trials: Sequence[Trial], decisions: Sequence[Decision] = ()) -> Document:
    """Return what `autotune trials --json` prints: a run's trials, probes and decisions."""
    front = {trial.trial for trial in run.front}
    probes = {t.trial: [_fields(probe, PROBE) for probe in t.probes] for t in trials}
    entries = [entry(t) | {"probes": probes[t.trial], "on_front": t.trial in front} for t in trials]
    return document(
        **_fields(run, "study run status conditions policy"),
        trials=entries,
        decisions=list(map(_decision, decisions)),
    )


def _decision(decision: Decision) -> Document:
    return _fields(decision, "phase trial code figures") | {"words": str(decision)}


def explained(
    run: Run, found: Explanation, trial: int | None, decisions: Sequence[Decision]
) -> Document:
    return document(
        **_fields(run, "study run status conditions gains"),
        trial=run.front[0].trial if trial is None and run.front else trial,
        **_fields(found, "winner limited_by limit skipped"),
        rivals=[{"trial": number, "reason": words} for number, words in found.rivals.items()],
        decisions=list(map(_decision, decisions)),
    )


def listing(runs: Sequence[Run]) -> Document:
    shown = "study run status started_at finished_at conditions"
    rows = [_fields(r, shown) | {"front_size": len(r.front), "winner": _winner(r)} for r in runs]
    return document(runs=rows)


def measurement(
    probe: Probe, trial: Trial, conditions: Conditions, warnings: Sequence[str]
) -> Document:
    measured = _fields(probe, MEASUREMENT) | _fields(trial, "config_id config")
    return document(**measured, conditions=conditions.model_dump(mode="json"), warnings=[*warnings])


def exported(
    run: Run, trial: Trial, folder: Path, replaced: Path | None, warnings: Sequence[str]
) -> Document:
    source = _fields(run, "study run") | _fields(trial, "trial config_id config")
    path, kept = str(folder.absolute()), replaced and str(replaced)
    return document(**source, path=path, replaced=kept, warnings=list(warnings))


def comparison(found: Comparison) -> Document:
    sides = {"now": found.run, "before": found.against}
    return document(
        **_fields(found.run, "study run"),
        against=found.against.run,
        regression=found.outcome == "worse",
        too_noisy=bool(found.unclear),
        **_fields(found, "outcome differences changes"),
        winner={side: _winner(run) for side, run in sides.items()},
        joined_front=list(map(entry, found.joined)),
        left_front=list(map(entry, found.left)),
        conditions={side: run.conditions.model_dump(mode="json") for side, run in sides.items()},
    )


def hold(found: Hold | None) -> Document | None:
    return _fields(found, "path since by reason") if found else None


def contents(found: Contents | None) -> Document | None:
    """Return what a model folder holds. One that is no export has nulls, but for its path."""
    if found is None:
        return None
    shown = _fields(found, "path study run exported_at models canary_of as_measured conditions")
    return shown | {"trial": found.trial, "measured": found.measured and entry(found.measured)}


def status(models: Sequence[ModelStatus]) -> Document:
    shown = "name edits replaced_at rollback_with rollbacks out_of_reach warnings"
    return document(
        models=[
            _fields(model, shown)
            | {"deployed": contents(model.deployed), "rollback": contents(model.rollback)}
            | {"hold": hold(model.hold)}
            for model in models
        ]
    )


def nights(done: Sequence[Night]) -> Document:
    return document(studies=list(map(_night, done)))


def _night(night: Night) -> Document:
    shown = "study action reason exit_code path diff warnings seconds dry_run would_export"
    return _fields(night, shown) | {
        "needs_attention": bool(night.attention),
        "attention": list(night.attention),
        "hold": hold(night.hold),
        "challenger": night.challenger and night.challenger.trial,
        "result": night.run and result(night.run),
        "comparison": night.comparison and comparison(night.comparison),
    }

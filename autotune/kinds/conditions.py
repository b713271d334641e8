"""Records the conditions of a measurement: model, hardware, software, workload and method."""

import platform

from autotune import __version__
from autotune.errors import distribution
from autotune.kinds.callees import is_bls
from autotune.kinds.kind import ModelKind
from autotune.model import pbtxt
from autotune.model.files import sha256
from autotune.model.source import Model
from autotune.quality.judge import Judge
from autotune.records import MEASURE, Conditions, digest
from autotune.variants.backends import backend_named


def conditions(job: ModelKind, duration: str, headroom: float | None = None) -> Conditions:
    study, model, judge = job.study, job.model, job.judge
    workload, evaluation = job.data.workload, job.data.evaluation
    server, variants = job.server, [variant for variant in job.all_variants if variant.executes]
    used = {str(backend_named(v.backend).package) for v in variants if v.runtime == "runner"}
    packages = ["numpy", *sorted(used)] if server.site.own_python else []
    settings = study.server.backend_config
    devices, gpu = sorted({variant.device for variant in variants}), server.site.gpu
    calibration, arrivals = job.data.calibration, study.workload.arrivals
    sequences = None
    if model.stateful:
        steps = round(len(workload) / len(workload.starts()), 1)
        sequences = {"mean_steps": steps, "step_gap_ms": study.workload.step_gap_ms}
    return Conditions(
        model={
            "name": model.name,
            "version": model.version,
            "source": model.source,
            "revision": model.revision,
            "origin": model.graph and model.graph.origin,
            "hash": job.hash,
            "config_hash": digest(pbtxt.text(model.config)),
            "variants": {variant.name: _hash(own) for variant, own in job.own_variants.items()},
            "has_bls": any(map(is_bls, job.served_models)),
            "members": {name: _hash(member.model) for name, member in job.members.items()},
        }
        | _conversion(model),
        hardware=server.hardware
        | {
            "device": " and ".join(devices),
            "gpu": gpu.model_dump(mode="json") if gpu and "gpu" in devices else None,
            "price_per_hour": study.server.price_per_hour,
        },
        software={"autotune": __version__, "python": platform.python_version()}
        | server.software
        | ({"backend_config": "; ".join(settings)} if settings else {})
        | ({"flags": " ".join(study.server.flags)} if study.server.flags else {})
        | dict(filter(None, map(distribution, packages))),
        workload={
            "inputs": workload.source,
            "hash": workload.hash,
            "rows": len(workload),
            "shapes": {name: _axes(workload.shapes(name)) for name in workload.columns},
            # A series of rates has no gaps to replay.
            "arrivals": "poisson" if arrivals.trace and not job.pattern.cycle else str(arrivals),
            "trace_hash": arrivals.trace and sha256(arrivals.trace),
            "target": {bound.key: bound.ms for bound in study.target.bounds},
            "timeout_ms": study.timeout_ms,
            "tokens": job.token_conditions(),
            "repeats": study.workload.repeats,
            "sequences": sequences,
            "shared_with": {
                name: {
                    "share": other.share,
                    "target": {bound.key: bound.ms for bound in other.target.bounds},
                    "hash": job.members[name].data.workload.hash,
                }
                for name, other in study.shared_with.items()
            },
        },
        measurement={
            "load": "open loop",
            "protocol": server.wire.name,
            **({"transport": study.server.transport} if study.server.shares_memory else {}),
            "generator": "on the server's host" if server.site.cores else f"on {platform.node()}",
            "launch": job.launch,
            "warmup": "the largest batch and first calls on each instance, a ramp, and "
            f"up to {MEASURE.lead_in_share:.0%} more load",
            "duration": duration,
            "headroom": round(headroom or study.target.headroom, 3),
            "seed": study.seed,
        },
        evaluation={
            "set": None if evaluation is None else evaluation.source,
            "hash": None if evaluation is None else evaluation.hash,
            "rows": None if evaluation is None else len(evaluation),
            "metric": judge and judge.metric.name,
            "metric_hash": judge and judge.metric.file and sha256(judge.metric.file),
            "output": judge and judge.evaluation.output,
            "max_tokens": study.quality and study.quality.max_tokens,
            "labels": study.quality and study.quality.labels,
            "calibration_hash": None if calibration is None else calibration.hash,
        }
        | (_scoring(judge) if judge else {}),
    )


def _scoring(judge: Judge) -> dict[str, object]:
    """Return what else a score depends on, of what the study uses."""
    spec, corpus = judge.evaluation.spec, judge.evaluation.corpus
    found = {
        "scored_rows": judge.first_rows < len(judge.evaluation.rows) and judge.first_rows,
        "corpus": corpus and {"set": corpus.source, "rows": len(corpus), "hash": corpus.hash},
        "annotations_hash": spec.annotations and sha256(spec.annotations),
        "pooling": spec.pooling,
        "unnormalized": not spec.normalize,
        "detection": spec.detection and spec.detection.model_dump(),
    }
    return {key: value for key, value in found.items() if value}


def _conversion(model: Model) -> dict[str, object]:
    """Say how a model came to be ONNX, if it was given in another format."""
    if (own := model.conversion) is None:
        return {}
    return {
        "conversion": {"key": own.folder.name}
        | own.model_dump(include={"library", "task", "difference"})
    }


def _hash(model: Model) -> str:
    return digest([model.hash, pbtxt.text(model.config)])


def _axes(shapes: list[tuple[int, ...]]) -> list[int | list[int]]:
    """Summarise shapes by axis. One that varies is given as its least size and its greatest."""
    return [min(a) if min(a) == max(a) else [min(a), max(a)] for a in zip(*shapes, strict=True)]

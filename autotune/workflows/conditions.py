"""The conditions that go with every figure."""

import platform
from dataclasses import asdict
from importlib.metadata import version

from autotune import __version__
from autotune.measure.rig import WARMUP_SHARE
from autotune.model import pbtxt
from autotune.model.files import sha256
from autotune.study.words import Conditions, digest
from autotune.variants.catalogue import BACKENDS
from autotune.workflows.prepare import Prepared


def conditions(job: Prepared, duration: str, headroom: float | None = None) -> Conditions:
    study, model, judge = job.study, job.model, job.judge
    workload, evaluation = job.data.workload, job.data.evaluation
    used = {variant.backend for variant in (job.space.baseline, *job.space.variants)}
    packages = ["numpy", *(BACKENDS[name].package for name in BACKENDS if name in used)]
    calibration, arrivals = job.data.calibration, study.workload.arrivals
    return Conditions(
        model={
            "name": model.name,
            "version": model.version,
            "source": model.source,
            "revision": model.revision,
            "origin": model.graph and model.graph.origin,
            "hash": model.hash,
            "config_hash": digest(pbtxt.render(model.config, job.space.baseline)),
        },
        hardware=asdict(job.host) | {"device": "cpu"},
        software={"autotune": __version__, "python": platform.python_version()}
        | job.server.software
        | {name: version(name) for name in packages},
        workload={
            "inputs": workload.source,
            "hash": workload.hash,
            "rows": len(workload),
            "shapes": {name: list(array.shape[1:]) for name, array in workload.inputs.items()},
            "arrivals": str(arrivals),
            "trace_hash": arrivals.trace and sha256(arrivals.trace),
            "target": study.target.model_dump(exclude_none=True, exclude={"headroom"}),
            "timeout_ms": study.timeout_ms,
        },
        measurement={
            "load": "open loop",
            "protocol": study.server.protocol,
            "generator": "on the server's host",
            "warmup": f"a ramp through the batch sizes, then up to {WARMUP_SHARE:.0%} more load",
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
            "output": judge and judge.output,
            "labels": study.quality and study.quality.labels,
            "calibration_hash": None if calibration is None else calibration.hash,
        },
    )

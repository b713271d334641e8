"""Sets up the lab around the model as given. Without a working baseline nothing can go on."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from autotune.errors import AutotuneError, BadInput
from autotune.hardware.host import usable_cores
from autotune.load.payloads import encode_rotation
from autotune.measure.deployer import Deployer
from autotune.measure.lab import Lab
from autotune.measure.rig import Load
from autotune.measure.scoring import Scorer
from autotune.serving.process import run_command
from autotune.serving.server import ConfigFailed, FellBack, RequestRefused
from autotune.study.words import Variant
from autotune.variants.backend import Unbuildable
from autotune.variants.builder import Builder
from autotune.variants.cache import Built
from autotune.variants.profile import shape_profile
from autotune.workflows.prepare import Prepared


def make_load(job: Prepared) -> Load:
    study, wire = job.study, job.server.wire
    payloads = encode_rotation(wire, job.model.name, job.data.workload)
    asked = study.workload.client_processes
    # The generator shares the host, so unless told otherwise it leaves half to the server.
    processes = (asked or 1, asked or max(1, usable_cores() // 2))
    return Load(wire, payloads, job.pattern, study.target, study.timeout_ms / 1e3, processes)


def build(job: Prepared, variant: Variant, cache: Path, timeout_s: float) -> Built:
    builder, data = Builder(cache, job.server.site, run_command, job.server.trtexec), job.data
    if variant == job.space.baseline.variant or variant in job.own_variants:
        return builder.build(job.own_variants.get(variant, job.model), variant, timeout_s, True)
    profile = None
    if "tensorrt" in (variant.backend, variant.provider):
        sets = [rows for rows in (data.workload, data.evaluation) if rows is not None]
        profile = shape_profile(job.model, sets, job.space.menus[variant].batch_sizes)
    return builder.build(job.model, variant, timeout_s, False, data.calibration, profile)


def open_lab(job: Prepared, cache: Path) -> Lab:
    variant = job.space.baseline.variant
    try:
        built = build(job, variant, cache, timeout_s=3600)
    except Unbuildable as error:
        cause = f"cannot copy the model into the cache: {error}"
        raise AutotuneError(cache, cause, "free some space, or move AUTOTUNE_HOME") from None
    rows = job.data.workload if job.data.evaluation is None else job.data.evaluation
    scorer = Scorer(job.model, rows, job.judge)
    return Lab(job.study, Deployer(job.server, make_load(job), {variant: built}), scorer)


@contextmanager
def baseline_must_work(job: Prepared, lab: Lab) -> Iterator[None]:
    """Turns the failure of a config into an error that ends the command."""
    made_up = job.data.workload.source == "generated"
    try:
        yield
    except RequestRefused as error:
        scored = error.row is not None
        row = lab.scorer.rows.place(error.row or 0) if scored else job.data.workload.place(0)
        own_inputs = job.data.evaluation is None or (job.study.workload.inputs and not scored)
        raise BadInput(
            job.file.place("workload.inputs" if own_inputs else "quality.data"),
            f"the model fails on {'a generated request' if made_up else row}: {error}",
            "give real requests here" if made_up else "correct that row, or the model",
        ) from None
    except FellBack:
        cause = "its instance_group asks for a GPU, and it computes on the CPU"
        fix = "have its code use the GPU that it is given, or set KIND_CPU"
        raise AutotuneError(job.file.place("model"), cause, fix) from None
    except ConfigFailed as error:
        fix = {
            "hang": "mend the model; if it is only slow, raise server.load_timeout_s or "
            "workload.timeout_ms",
            "quality": "give real requests in workload.inputs" if made_up else "check the data",
        }.get(error.failure, "mend the model, so that it serves as it is given")
        cause = f"the model as given does not work: {error}"
        raise AutotuneError(job.file.place("model"), cause, fix) from None

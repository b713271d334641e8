"""Builds one variant: `python -m autotune.variants.worker JOB.json`.

Converters crash, hang and hold on to memory, so each build has a process of its own.
"""

import shutil
import sys
from pathlib import Path

import numpy as np

from autotune.data.rows import Rows
from autotune.model.files import files_under, hashes
from autotune.variants import runner
from autotune.variants.backend import Unbuildable
from autotune.variants.cache import BuildJob, Entry
from autotune.variants.catalogue import BACKENDS


def build(job: BuildJob, scratch: Path) -> None:
    entry = scratch / "entry"
    for name, source in job.files.items():
        (entry / "model" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, entry / "model" / name)
        (entry / "model" / name).chmod(source.stat().st_mode & 0o111 | 0o644)
    if job.variant.runtime == "runner":
        folder = entry / "model" / str(job.version)
        if job.quantize:
            _quantize(folder, scratch, job.calibration)
        if not job.as_given:
            BACKENDS[job.variant.backend].finish(folder, job.variant, scratch)
        shutil.copyfile(runner.__file__, folder / "model.py")
    record = Entry(variant=job.variant, files=hashes(files_under(entry / "model")))
    (entry / "variant.json").write_text(record.model_dump_json(indent=2))
    shutil.rmtree(job.destination, ignore_errors=True)
    entry.rename(job.destination)


def _quantize(folder: Path, scratch: Path, calibration: Path | None) -> None:
    from autotune.variants.quantize import quantize

    rows = Rows("calibration", dict(np.load(calibration))) if calibration else None
    source = folder.rename(scratch / "fp32") / "model.onnx"
    folder.mkdir()
    quantize(source, folder / "model.onnx", scratch, rows)


if __name__ == "__main__":
    path = Path(sys.argv[1])
    try:
        build(BuildJob.model_validate_json(path.read_text()), path.parent)
    except Exception as error:
        words = " ".join(str(error).split())
        sys.exit(words if isinstance(error, Unbuildable) else f"{type(error).__name__}: {words}")

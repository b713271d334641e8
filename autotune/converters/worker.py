"""Converts one model: `python -m autotune.converters.worker JOB.json`."""

import json
import sys
from pathlib import Path
from textwrap import shorten

from autotune.converters.cache import FAULT, keep
from autotune.converters.job import Job, Unconvertible
from autotune.errors import described
from autotune.model.conversion import LABELS, Conversion

MOST_WORDS = 400


def convert(job: Job) -> Conversion:
    if job.kind not in ("checkpoint", "tokenizer"):
        from autotune.converters import tabular

        return tabular.convert(job)
    from autotune.converters import networks

    return networks.convert(job) if job.kind == "checkpoint" else networks.convert_tokenizer(job)


def main(path: Path) -> None:
    job = Job.model_validate_json(path.read_text())
    job.into.mkdir()
    try:
        made = convert(job)
    except Unconvertible as error:
        path.with_name(FAULT).write_text(json.dumps(error.args))
    except Exception as error:
        cause = (
            f"it cannot be converted: {shorten(described(error.__cause__ or error), MOST_WORDS)}"
        )
        fix = "if its own library loads it here, export it to ONNX yourself, and give that file"
        path.with_name(FAULT).write_text(json.dumps([cause, fix]))
    else:
        classes = tuple(" ".join(name.split()) for name in made.classes)
        if classes:
            (job.into / LABELS).write_text("".join(f"{n}\n" for n in classes), encoding="utf-8")
        keep(made.but(classes=classes), job.into)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

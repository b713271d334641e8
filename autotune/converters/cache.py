"""Runs each conversion once, in a process of its own, and keeps its result in the state's folder.

An entry's key leaves out the libraries' versions. It was checked against the original when it was
made, and a baseline should keep its bytes through an upgrade.
"""

import contextlib
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from autotune.converters.job import Job, Trust
from autotune.errors import BadInput
from autotune.log import converting
from autotune.model.conversion import Conversion
from autotune.model.files import files_under, hashes
from autotune.records import digest
from autotune.study.site import state_folder

RECIPE = 1  # raise it when a converter's result changes
ENTRY, FAULT = "conversion.json", "fault.json"
QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "ORT_DISABLE_TELEMETRY": "1", "CUDA_VISIBLE_DEVICES": ""}


def conversions() -> Path:
    return state_folder() / "converted"


def converted(
    kind: Any, identity: object, trust: Trust, stage: Callable[[Path], Path], name: str, place: str
) -> Conversion:
    """Return a conversion from the cache, or make it. `identity` stands for the original's bytes.
    `stage` is given a scratch folder, and returns the path of the original."""
    entry = conversions() / digest([RECIPE, kind, identity, trust.model_dump()])[:20]
    if found := _intact(entry):
        return found
    entry.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".converting-", dir=entry.parent) as folder:
        scratch = Path(folder)
        job = Job(kind=kind, source=stage(scratch), trust=trust, into=scratch / "entry")
        converting.debug("converting %s, which is done only once", name)
        _run(job, scratch, place)
        if not _intact(entry):  # else another command was first, and may be reading it
            shutil.rmtree(entry, ignore_errors=True)
            with contextlib.suppress(OSError):
                job.into.rename(entry)
    if found := _intact(entry):
        return found
    raise BadInput(place, f"its conversion cannot be kept in {entry}", "make that writable")


def _run(job: Job, scratch: Path, place: str) -> None:
    (scratch / "job.json").write_text(job.model_dump_json())
    command = [sys.executable, "-P", "-m", "autotune.converters.worker", str(scratch / "job.json")]
    offline = {} if job.trust.remote_code else {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(
        command, capture_output=True, stdin=subprocess.DEVNULL, env=os.environ | QUIET | offline
    )
    if (scratch / FAULT).exists():
        cause, fix = json.loads((scratch / FAULT).read_text())
        raise BadInput(place, cause.replace(f"{scratch}/", ""), fix)
    if done.returncode:
        cause = f"its converter ended with {done.returncode}, as it may when memory runs out"
        raise BadInput(place, cause, "free some memory, or export it to ONNX yourself")


def keep(conversion: Conversion, into: Path) -> None:
    """Describe a finished conversion in its folder, with the hashes of its files."""
    about = conversion.model_dump(mode="json", exclude={"folder"})
    (into / ENTRY).write_text(json.dumps({"about": about, "files": hashes(files_under(into))}))


def _intact(entry: Path) -> Conversion | None:
    try:
        kept = json.loads((entry / ENTRY).read_text())
        if hashes({name: entry / name for name in kept["files"]}) == kept["files"]:
            return Conversion(folder=entry, **kept["about"])
    except (OSError, ValueError):
        pass
    return None


def as_file(data: bytes) -> Path:
    """Return the path of a file in the cache that holds these bytes."""
    path = conversions() / hashlib.sha256(data).hexdigest()[:20] / "data"
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}")
    partial.write_bytes(data)
    return partial.replace(path)

"""Finds the study file of a stored run, so that a command that is printed works as it stands."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from os.path import relpath
from pathlib import Path
from typing import Any

from autotune.errors import AutotuneError
from autotune.records import Run
from autotune.study.reader import read_study

UNKNOWN = "STUDY.yaml"
MOST_FILES, MOST_BYTES = 50, 100_000
NOT_PRINTED = ("server.headers", "server.url", "server.env")  # they may hold a secret


def study_arguments(run: Run, ignored: tuple[str, ...] = ()) -> list[str]:
    """Return the path of a run's study, and a --set for each key that the run had otherwise, but
    for those that begin as one of `ignored`. The store does not keep the path, so it is looked for
    here and near the model."""
    found = [
        (list(_differences(spec, run.spec)), path)
        for path, spec in _studies(run)
        if run.study == spec["name"] or run.spec.get("model") == spec["model"]
    ]
    if not found:
        return [UNKNOWN]
    keys, path = min(
        found, key=lambda each: (any(k.startswith("name=") for k in each[0]), len(each[0]))
    )
    shortest = min(relpath(path), str(path), key=len)
    flags = (word for key in keys if not key.startswith(ignored) for word in ("--set", key))
    return [f"./{shortest}" if shortest.startswith("-") else shortest, *flags]


def _studies(run: Run) -> Iterator[tuple[Path, dict[str, Any]]]:
    near = Path(run.model_path).parents[:2]
    for folder in dict.fromkeys([Path.cwd(), *near, Path.cwd() / "studies"]):
        paths = sorted(folder.glob("*.y*ml"), key=lambda path: (path.stem != run.study, path))
        for path in islice(paths, MOST_FILES):
            with suppress(AutotuneError, OSError):
                if path.is_file() and path.stat().st_size <= MOST_BYTES:
                    yield path, read_study(path).study.model_dump(mode="json")


def _differences(written: dict[str, Any], ran: dict[str, Any], above: str = "") -> Iterator[str]:
    """Yield KEY=VALUE for each key whose value in the run is not the one in the file."""
    for name, value in ran.items():
        key, own = f"{above}{name}", written.get(name)
        if value == own or key in NOT_PRINTED:
            continue
        if isinstance(value, dict) and "." not in "".join(value):
            if key == "workload.arrivals":  # its keys exclude each other, so are set together
                kept = ("trace", "column") if value.get("trace") else ("burstiness",)
                yield f"{key}={json.dumps({k: value[k] for k in kept if value.get(k) is not None})}"
            elif isinstance(own, dict):
                yield from _differences(own, value, f"{key}.")
            else:
                given = {k: v for k, v in value.items() if v not in (None, [], {})}
                yield f"{key}={json.dumps(given)}"
        else:
            yield f"{key}={yaml_value(value)}"


def yaml_value(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.12g}"
    is_word = isinstance(value, str) and value.isalpha() and len(value) > 5
    return str(value) if is_word else json.dumps(value)

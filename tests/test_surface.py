"""What users' programs rely on. surface.json lists it as released, and may only be added to."""

import inspect
import json
import pickle
from pathlib import Path

import pytest
from typer.main import get_command

import autotune
from autotune.cli.commands import app
from autotune.records import Config, Night, digest
from autotune.report import documents
from autotune.report.metrics import metrics_text
from autotune.report.records import records as csv_records
from autotune.workflows.tune import as_fingerprinted
from tests import records

SCHEMA = Path(__file__).parents[1] / "docs" / "study.schema.json"


def commands():
    group = get_command(app)
    return [
        f"{name} {flag}={option.default}"
        for name, command in {"": group, **group.commands}.items()
        for option in command.params
        for flag in (*option.opts, *option.secondary_opts)
    ]


def python_api():
    found = [autotune.load_study, autotune.load_result, autotune.Study.run]
    found += [getattr(autotune.Result, name) for name in ("front", "trials", "export", "report")]
    return [
        *autotune.__all__,
        *(
            name
            for kind in (autotune.Study, autotune.Result)
            for name in vars(kind)
            if name[0] != "_"
        ),
        *(
            f"{function.__qualname__} {place} {p.name} {p.kind.name} {p.default}"
            for function in found
            for place, p in enumerate(inspect.signature(function).parameters.values())
        ),
    ]


def paths(value, path):
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from paths(inner, f"{path}.{key}")
    elif isinstance(value, list) and value:
        yield from paths(value[0], path)
    yield path


def finished_run():
    trial = records.trial(1).but(probes=[records.probe(100)])
    return records.run(status="finished", front=[trial], baseline=records.trial(0))


def json_fields():
    run = finished_run()
    [trial] = run.front
    printed = {
        "result": documents.result(run),
        "trials": documents.journal(run, [trial]),
        "list": documents.listing([run.but(front=())]),
        "measure": documents.measurement(trial.probes[0], trial, run.conditions, []),
        "export": documents.exported(run, trial, Path(), None, []),
        "nightly": documents.nights([Night(study="s", action="kept", reason="")]),
    }
    found = (path for name, document in printed.items() for path in paths(document, name))
    return [path for path in found if ".conditions." not in path and ".baseline." not in path]


def study_keys():
    schema = json.loads(SCHEMA.read_text())
    sections = {"Study": schema, **schema["$defs"]}
    return [f"{name}.{key}" for name, own in sections.items() for key in own.get("properties", ())]


def gauges():
    text = metrics_text([Night(study="s", action="kept", reason="", run=finished_run())], 0)
    return [line.split()[2] for line in text.splitlines() if line.startswith("# TYPE")]


def csv_columns():
    return csv_records(finished_run(), [])[0]


PARTS = [commands, python_api, json_fields, study_keys, gauges, csv_columns]


@pytest.mark.parametrize("part", PARTS)
def test_nothing_that_was_released_is_gone(part):
    released = json.loads(Path(__file__).with_name("surface.json").read_text())[part.__name__]
    assert len(released) > 10 and set(released) - set(part()) == set()


def test_config_ids():
    config = Config(
        backend="onnxruntime",
        precision="fp32",
        max_batch_size=8,
        dynamic_batching=True,
        queue_delay_us=0,
        instance_count=2,
    )
    others = [config.but(continuous_batching=True), config.but(members={"b": config})]
    assert [c.id for c in (config, *others)] == ["f72c888b6ebb", "57bc7a614a29", "8c71eb694c9f"]


def test_a_studys_defaults_which_decide_whether_a_run_is_resumed():
    study = records.study(search_space={"max_batch_size": [1, 8], "cuda_graphs": True})
    kept = study.model_dump(exclude={"budget": True, "target": {"max_error_rate"}})
    assert digest(as_fingerprinted(kept))[:12] == "ca7184a567cc"


@pytest.mark.parametrize(
    ("name", "code"), [("AutotuneError", 1), ("BadInput", 2), ("NothingMeetsStudy", 3)]
)
def test_errors(name, code):
    error = pickle.loads(pickle.dumps(getattr(autotune, name)("here", "why", "how")))
    assert (error.place, error.cause, error.fix, error.exit_code) == ("here", "why", "how", code)


def test_a_misspelt_field_is_refused():
    with pytest.raises(TypeError, match="Trial has no field limit_rsp"):
        records.trial(0).but(limit_rsp=5)

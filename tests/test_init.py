"""First studies: written for a model, converted from Model Analyzer's, and checked by editors."""

import json
from pathlib import Path

import jsonschema
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from autotune.errors import BadInput
from autotune.ops.home import Home
from autotune.study.document import parse_document
from autotune.study.presets import presets
from autotune.study.reader import read_study
from autotune.study.writer import study_text
from autotune.workflows.init import from_model_analyzer, init
from scripts.write_schema import schema
from tests.models import classifier, known_model

ROOT = Path(__file__).resolve().parent.parent
SCHEMA = json.loads((ROOT / "docs" / "study.schema.json").read_text())
ANALYZER = """
model_repository: models
triton_launch_mode: remote
triton_http_endpoint: triton:9000
export_path: reports
run_config_search_max_model_batch_size: 8
latency_budget: 20
profile_models:
  plain:
  tuned:
    objectives: {perf_throughput: 1, gpu_used_memory: 5, gpu_utilization: 1}
    constraints: {perf_latency_p95: {max: 15}, perf_latency_p99: {max: 50},
       perf_throughput: {min: 100}}
    parameters: {concurrency: [8, 16]}
    model_config_parameters:
      max_batch_size: [0, 8, 16]
      dynamic_batching: {max_queue_delay_microseconds: [100, 200]}
      instance_group: [{kind: KIND_GPU, count: [1, 2]}]
      optimization: {cuda: {graphs: [true]}}
    perf_analyzer_flags: {input-data: data.json, shape: ["ids:128"]}
"""


@pytest.mark.slow
def test_init_writes_a_study_that_needs_no_change(cli, tmp_path):
    classifier(tmp_path / "models" / "my net.onnx")
    embedded = ("--set", "server.launch=embedded")
    assert cli.json("init", "models/my net.onnx", *embedded)["studies"][0]["path"] == "my_net.yaml"
    text = (tmp_path / "my_net.yaml").read_text()
    assert len(text.splitlines()) < 40 and "x [1, 32]" in text
    jsonschema.validate(yaml.safe_load(text), SCHEMA)
    assert cli.json("check", "my_net.yaml")["knobs"]["max_batch_size"] == [1, 2, 4, 8, 16, 32]
    assert "this file exists" in cli("init", "models/my net.onnx", code=2).stderr

    known_model(tmp_path / "slow", max_batch_size=0, base_ms=30)
    cli("init", "slow", "-o", "models/s.yaml", *embedded)
    study = read_study(tmp_path / "models" / "s.yaml").study
    assert (study.model, study.search_space.max_batch_size) == ("../slow", None)
    assert study.target.p99_ms >= 500


@pytest.mark.parametrize("source", ["s3://bucket/models/llama/", "hf://org/llama"])
def test_a_url_reaches_the_models_kind_as_it_was_given(source, tmp_path, monkeypatch):
    def stop(file):
        raise BadInput(file.path.name, file.study.model, "")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("autotune.workflows.init.prepare", stop)
    with pytest.raises(BadInput) as raised:
        init(source, None, [], Home(tmp_path), 0)
    assert (raised.value.place, raised.value.cause) == ("llama.yaml", source)


def test_model_analyzers_yaml(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("ma.yaml").write_text(ANALYZER)
    first, second = from_model_analyzer(Path("ma.yaml"), None, [])
    plain, tuned = (read_study(written.path).study for written in (first, second))
    assert (plain.model, plain.server.url) == ("models/plain", "http://triton:9000")
    assert plain.search_space.max_batch_size == (1, 2, 4, 8)
    assert (plain.search_space.instance_count, plain.target.p99_ms) == ((1, 2, 3, 4, 5), 20)
    space = tuned.search_space
    assert (space.max_batch_size, space.queue_delay_us, space.device) == (
        (8, 16),
        (100, 200),
        ("gpu",),
    )
    assert (space.instance_count, space.config) == ((1, 2), {"optimization.cuda.graphs": ("true",)})
    assert (tuned.pick, tuned.target.p95_ms) == ("memory", 15)
    assert tuned.workload.inputs == tmp_path / "data.json"
    assert set(second.not_carried_over) == {
        "export_path",
        "constraints.perf_latency_p99.max",
        "model_config_parameters.max_batch_size: 0",
        "objectives.gpu_utilization",
        "constraints.perf_throughput.min",
        "parameters.concurrency",
        "perf_analyzer_flags.shape",
    }
    assert "# Not carried over: export_path" in first.path.read_text()
    Path("plain.yaml").unlink()
    with pytest.raises(BadInput, match=r"tuned\.yaml: this file exists"):
        from_model_analyzer(Path("ma.yaml"), None, [])
    assert not Path("plain.yaml").exists()


@given(st.text(), st.lists(st.text() | st.sampled_from(["null", "010", "no", "~"]), max_size=3))
def test_any_text_is_written_as_it_is_read(heading, words):
    values = {"model": heading, "quality": {"classes": words}}
    assert parse_document(study_text(values, [heading], {"workload": heading}), "s")[0] == values


def test_the_schema_is_current_and_takes_our_own_studies():
    assert schema() == SCHEMA, "run scripts/write_schema.py"
    studies = [yaml.safe_load(path.read_text()) for path in (ROOT / "studies").glob("*.yaml")]
    least = {"model": "m", "target": {"p99_ms": "50ms"}}
    studies += [least | {"search_space": yaml.safe_load(p.read_text())} for p in presets().values()]
    for study in [
        *studies,
        least | {"search_space": {"precision": "FP16"}, "variants": {"a": "b"}},
    ]:
        jsonschema.validate(study, SCHEMA)
    for fault in ({"targte": {}}, {"search_space": {"precision": ["fp12"]}}, {"seed": "many"}):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(least | fault, SCHEMA)


def test_a_bls_models_members_and_a_repeated_key_are_carried_over(cli, tmp_path):
    text = """
model_repository: models
profile_models: bls
latency_budget: 20
latency_budget: 20
bls_composing_models:
  add:
    model_config_parameters: {instance_group: [{kind: KIND_CPU, count: [1, 2]}]}
    parameters: {batch_sizes: 4}
  sub:
"""
    (tmp_path / "ma.yaml").write_text(text)
    done = cli("init", "--from-model-analyzer", "ma.yaml", "-o", "-")
    assert [path.name for path in tmp_path.iterdir()] == ["ma.yaml"]
    assert "bls_composing_models.add.parameters.batch_sizes" in done.stderr
    (tmp_path / "s.yaml").write_text(done.stdout)
    study = read_study(tmp_path / "s.yaml").study
    assert study.members == ("add", "sub")
    assert study.search_space.members["add"].instance_count == (1, 2)
    (tmp_path / "ma.yaml").write_text(text.replace("20", "30", 1))
    assert "already set" in cli("init", "--from-model-analyzer", "ma.yaml", code=2).stderr


def test_every_key_of_the_schema_has_a_description():
    sections = [SCHEMA, *SCHEMA["$defs"].values()]
    keys = [key for section in sections for key in section.get("properties", {}).values()]
    assert len(keys) > 200 and all(key["description"].endswith(".") for key in keys)

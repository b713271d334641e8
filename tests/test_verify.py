"""autotune verify against a plain tritonserver, and the alert rules that an export has."""

import json
import re
import shutil
import subprocess
from types import SimpleNamespace

import onnx
import pytest
import yaml
from onnx import numpy_helper
from prometheus_client.parser import text_string_to_metric_families

from autotune.errors import BadInput
from autotune.export.alerts import SUMMARY_FLAG, alert_rules
from autotune.export.manifest import MANIFEST, open_export
from autotune.model import pbtxt
from autotune.model.source import ALERTS, EXAMPLES
from autotune.ops.verifying.connection import Connection
from autotune.ops.verifying.contents import check_files, config_differences, exported_models
from autotune.ops.verifying.timing import StopWhenSwamped, check_latency, check_speed, judge_load
from autotune.serving.live import Statistics
from autotune.workflows.verify import VerifyOptions, verify
from tests import records
from tests.conftest import Cli
from tests.exports import differences, exported, kept_project, outcomes, replace_in
from tests.models import classifier, classifier_data
from tests.servers import QUALITY, running_triton, tuned

slow = pytest.mark.slow
# A busy machine must not fail a sound model. The slowed one takes 30 times as long.
LENIENT = "--max-slowdown", 15
SLOWED = "        return responses", "        time.sleep(0.3)\n        return responses"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return kept_project(tmp_path_factory.mktemp("project"))


@pytest.fixture(scope="module")
def sound(project):
    """A model that takes 10 ms, promised at p90 <= 150 ms."""
    return exported(project, "plain", project / "sound", run=1)


@pytest.fixture(scope="module")
def production(project, tmp_path_factory):
    """Sound exports in `ours`, with no store beside them, and a server that has a copy of them in
    which some were tampered with."""
    folder, study = tmp_path_factory.mktemp("production"), tmp_path_factory.mktemp("study")
    classifier(study / "net.onnx", width=64)
    classifier_data(study / "eval.npz", rows=40)
    brief = {"target": {"p50_ms": 1000}, "budget": {"minutes": 0.02, "trials": 1}}
    tuned(study, "net.onnx", quality=QUALITY | {"max_drop": 0.5}, **brief)
    ours, theirs = folder / "ours", folder / "theirs"
    for alias in (None, "swapped"):
        exported(study, "s", ours, alias, trial=0)
    for alias in ("edited", "slowed"):
        exported(project, "plain", ours, alias, run=1)
    shutil.copytree(project / "live" / "m", ours / "m")
    shutil.copytree(ours, theirs)
    graph = onnx.load(weights := theirs / "swapped" / "1" / "model.onnx")
    for tensor in (each for each in graph.graph.initializer if each.name == "gather"):
        other = numpy_helper.to_array(tensor)[:, ::-1].copy()
        tensor.CopyFrom(numpy_helper.from_array(other, tensor.name))
    onnx.save(graph, weights)
    replace_in(theirs / "edited" / "config.pbtxt", "max_batch_size: 2", "max_batch_size: 3")
    replace_in(theirs / "slowed" / "1" / "model.py", *SLOWED)
    with running_triton(theirs, *SUMMARY_FLAG.split()) as triton:

        def verify(path, *flags, code=0):
            return Cli(folder).json(
                "verify", path, "--url", triton.url, *LENIENT, *flags, code=code
            )

        yield SimpleNamespace(verify=verify, triton=triton, folder=folder)


@slow
def test_a_sound_export_passes_and_is_sent_load_only_with_a_rate(production):
    def requests():
        [own] = production.triton.http.json("/v2/models/net/stats")["model_stats"]
        return own["inference_stats"]["success"]["count"]

    done = production.verify("ours/net", "--max-slowdown", "inf")
    every = ("files", "served", "config", "answers", "speed", "latency")
    assert outcomes(done) == dict.fromkeys(every, "ok") and done["passed"]
    assert requests() == 16 and done["probe"] is None
    done = production.verify("ours/net", "--max-slowdown", "inf", "--rate", 60, "--seconds", 0.5)
    assert outcomes(done)["load"] == "ok" and done["probe"]["requests"] == 30
    assert requests() == 2 * 16 + 30
    assert not (production.folder / ".autotune").exists()


@slow
def test_swapped_weights_are_caught_by_their_answers_and_in_place_by_their_hash(production):
    flags = "--max-slowdown", "inf"
    found = differences(production.verify("ours/swapped", *flags, code=4))
    assert found.keys() == {"answers"} and "8 of 8 examples" in found["answers"]
    found = differences(production.verify("theirs/swapped", *flags, code=4))
    assert found["files"] == "swapped/1/model.onnx has changed"


@slow
@pytest.mark.parametrize("side", ["ours", "theirs"])
def test_an_edited_config_is_caught(production, side):
    found = differences(production.verify(f"{side}/edited", code=4))
    assert found.pop("config") == "max_batch_size is 3, not 2"
    assert found == ({"files": "edited/config.pbtxt has changed"} if side == "theirs" else {})


@slow
def test_a_slowed_model_is_caught(production, monkeypatch):
    monkeypatch.setattr("autotune.workflows.verify.TIMING_PASSES", 1)
    folder, server = production.folder / "ours" / "slowed", Connection.to(production.triton.url)
    done = verify(folder, server, VerifyOptions(None, None, LENIENT[1]))
    speed, latency = done.differences
    assert (speed.name, latency.name) == ("speed", "latency") and speed.figures["ms"] > 300


@slow
def test_an_export_of_an_earlier_release_says_what_cannot_be_checked(production):
    done = production.verify("ours/m")
    assert [name for name, outcome in outcomes(done).items() if outcome == "unchecked"] == [
        "answers",
        "speed",
        "latency",
    ]
    request = {"inputs": [{"name": "INPUT", "datatype": "FP32", "shape": [1, 4], "data": [0] * 4}]}
    for _ in range(20 + 1):  # the last may not have been counted yet
        production.triton.http.json("/v2/models/m/infer", request)
    done = production.verify("ours/m")
    assert outcomes(done)["speed"] == outcomes(done)["latency"] == "ok"


@slow
def test_a_model_that_is_not_served_differs(production, project):
    absent = exported(project, "plain", production.folder / "other", "absent", run=1)
    assert differences(production.verify(absent, code=4)).keys() == {"served"}


@slow
def test_the_alerts_name_series_that_triton_has(production):
    page = production.triton.metrics.call("/metrics").decode()
    series = [
        (sample.name.removesuffix("_total"), sample.labels)
        for family in text_string_to_metric_families(page)
        for sample in family.samples
    ]
    rules = yaml.safe_load((production.folder / "ours" / "edited" / ALERTS).read_text())
    expressions = " ".join(rule["expr"] for rule in rules["groups"][0]["rules"])
    selectors = re.findall(r"(nv_\w+)\{(.*?)\}", expressions)
    assert len(selectors) == 5
    for name, matchers in selectors:
        wanted = dict(re.findall(r'(\w+)="(.*?)"', matchers)).items()
        assert any(own == name and wanted <= labels.items() for own, labels in series), name


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")
def test_each_alert_fires_for_the_replica_that_breaks_the_promise(sound, tmp_path):
    rps, series = open_export(sound).promised_rps, []
    for instance, share in {"within": 0.95, "over": 1.05}.items():
        count, us = round(60 * rps * share), round(150_000 * share)
        labels = f'model="m",version="1",instance="{instance}"'
        series += [
            (f"nv_inference_request_success{{{labels}}}", f"0+{count}x20"),
            (f"nv_inference_request_duration_us{{{labels}}}", f"0+{count * us}x20"),
            (f'nv_inference_request_summary_us{{{labels},quantile="0.9"}}', f"{us}+0x20"),
        ]
    names = ("RateAbovePromise", "P90AboveTarget", "MeanLatencyAboveTarget")
    firing = {15: [f'{{alertname="Autotune{name}",instance="over"}}' for name in names]}
    firing[40] = ['{alertname="AutotuneModelAbsent"}']
    checks = [
        {
            "expr": 'count by (alertname, instance) (ALERTS{alertstate="firing"})',
            "eval_time": f"{minute}m",
            "exp_samples": [{"labels": labels, "value": 1} for labels in alerts],
        }
        for minute, alerts in firing.items()
    ]
    given = [{"series": name, "values": values} for name, values in series]
    test = {"interval": "1m", "input_series": given, "promql_expr_test": checks}
    plan = {"rule_files": [str(sound / ALERTS)], "tests": [test]}
    (tmp_path / "test.yml").write_text(yaml.safe_dump(plan))
    subprocess.run(["promtool", "test", "rules", tmp_path / "test.yml"], check=True)


def alerts_of(manifest):
    return {
        r["alert"]: r["expr"] for r in yaml.safe_load(alert_rules(manifest))["groups"][0]["rules"]
    }


def with_workload(manifest, **keys):
    conditions = manifest.conditions
    return manifest.but(conditions=conditions.but(workload=conditions.workload | keys))


def test_alerts_promise_only_what_was_measured(sound, project):
    manifest = open_export(sound)
    manifest = manifest.but(measured=manifest.measured.but(throughput_rps=200))
    assert alerts_of(manifest)["AutotuneRateAbovePromise"].endswith("> 200.0")
    shared = with_workload(manifest, shared_with={"b": {"share": 0.25}}, arrivals="trace a\nb: [")
    assert alerts_of(shared)["AutotuneRateAbovePromise"].endswith("> 150.0")
    unconfirmed = manifest.but(measured=manifest.measured.but(throughput_rps=None))
    assert "AutotuneRateAbovePromise" not in alerts_of(unconfirmed)
    streams = manifest.but(config_pbtxt="model_transaction_policy { decoupled: true }")
    assert alerts_of(streams).keys() == {"AutotuneRateAbovePromise", "AutotuneModelAbsent"}
    llm = exported(project, "llm", project / "llms")
    assert (llm / EXAMPLES).exists() and not (llm / ALERTS).exists()


BASE = 'max_batch_size: 8 instance_group { count: 2 kind: KIND_CPU } input { name: "x" dims: 4 }'
THREADS = 'parameters { key: "threads" value { string_value: "%d" } }'


@pytest.mark.parametrize(
    ("ours", "theirs", "words"),
    [
        ("dynamic_batching {}", "dynamic_batching { preferred_batch_size: 8 }", None),
        ("", "optimization { input_pinned_memory { enable: true } }", None),
        ("", 'backend: "b" version_policy { latest { num_versions: 1 } }', None),
        ("dynamic_batching {}", "", "dynamic_batching is unset, not set"),
        ("", "dynamic_batching {}", "dynamic_batching is set, not unset"),
        (
            "dynamic_batching {}",
            "dynamic_batching { max_queue_delay_microseconds: 9 }",
            "dynamic_batching.max_queue_delay_microseconds is 9, not unset",
        ),
        (THREADS % 1, THREADS % 2, "parameters.threads is 2, not 1"),
        ("", THREADS % 2, "parameters.threads is 2, not unset"),
        ("", "instance_group { count: 1 }", "instance_group is a list of 2, not a list of 1"),
        ("", "response_cache { enable: true }", "response_cache.enable is True, not unset"),
        ("", "model_transaction_policy {}", None),
        (
            "ensemble_scheduling {}",
            "ensemble_scheduling {} model_transaction_policy { decoupled: true }",
            None,
        ),
        (
            "",
            "optimization { cuda { graphs: true } }",
            "optimization.cuda.graphs is True, not unset",
        ),
    ],
)
def test_a_config_differs_in_all_but_what_triton_fills_in(ours, theirs, words):
    configs = (pbtxt.parse(f"{BASE} {each}") for each in (ours, theirs))
    assert list(config_differences(*configs)) == ([words] if words else [])


def test_only_files_that_bear_on_serving_are_held_to_their_hashes(sound, tmp_path):
    folder = shutil.copytree(sound, tmp_path / "downloaded")
    (folder / "README.md").touch()
    (folder / ALERTS).write_text("ours")
    (folder / "1" / "__pycache__").unlink()
    assert check_files(exported_models(folder, open_export(folder))).outcome == "ok"
    (folder / "1").rename(folder / "2")
    found = check_files(exported_models(folder, open_export(folder)))
    assert found.words == "m/1/model.py is missing; m/2/model.py was added"


def batch(rows, ms):
    return Statistics(rows, 0, 0, rows * ms, rows * ms, {rows: (ms, 1)})


@pytest.mark.parametrize(
    ("measured", "samples", "outcome"),
    [
        (10, [batch(1, 14)], "ok"),
        (10, [batch(1, 16)], "differs"),
        (10, [batch(1, 10), batch(1, 900), batch(1, 11)], "ok"),  # one stall
        (10, [batch(8, 40)], "ok"),  # other traffic made the batch larger
        (10, [batch(8, 70)], "differs"),
        (0.1, [batch(1, 0.4)], "ok"),
        (10, [Statistics(1, 0, 1, 0.1, 0, {})], "unchecked"),  # the cache answered
        (10, [batch(1, 10).since(batch(8, 10))], "unchecked"),  # it was reloaded
    ],
)
def test_speed_is_judged_batch_size_by_batch_size(sound, measured, samples, outcome):
    manifest = open_export(sound).but(batch_ms={1: (measured, 99), 8: (4 * measured, 99)})
    assert check_speed(samples, manifest, 1.5).outcome == outcome


def test_latency_and_load_are_judged_by_the_target(sound):
    manifest = open_export(sound)
    assert check_latency([batch(1, 149)], manifest.target, "").outcome == "ok"
    assert check_latency([batch(1, 151)], manifest.target, "").outcome == "differs"
    missed = records.probe(1000, met=False)
    assert "promised only up to" in (over := judge_load(missed, manifest, is_sure=True)).words
    assert over.outcome == "differs"
    assert judge_load(missed, manifest, is_sure=False).outcome == "unchecked"
    assert judge_load(missed.but(client_limited=True), manifest, True).outcome == "unchecked"


def test_load_stops_on_a_swamped_server_but_not_after_a_stall():
    rule = StopWhenSwamped(0.1, False, allowed_share=0.1, most_excess=200)
    assert rule.decide(300, 300) == "hopeless"
    assert rule.decide(150, 150) is rule.decide(100_000, 12_000) is None


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda own: "{", "it is damaged"),
        (lambda own: [], "it is damaged"),
        (lambda own: own | {"schema_version": 2}, "a later release"),
        (lambda own: own | {"files": {"../secret": ""}}, "outside the folder"),
        (lambda own: own | {"models": ["../m"]}, "it is damaged: models"),
        (lambda own: own | {"conditions": own["conditions"] | {"workload": {}}}, "no 'target'"),
        (lambda own: own | {"member": "step"}, "as a part of m"),
    ],
)
def test_a_manifest_that_cannot_be_used_is_refused(sound, tmp_path, damage, words):
    damaged = damage(json.loads((sound / MANIFEST).read_text()))
    (tmp_path / MANIFEST).write_text(damaged if damaged == "{" else json.dumps(damaged))
    with pytest.raises(BadInput, match=words):
        open_export(tmp_path)


def test_bad_arguments_are_refused_before_anything_is_sent(sound):
    with pytest.raises(BadInput, match="a repository, not a model"):
        open_export(sound.parent)
    with pytest.raises(BadInput, match="did you mean 'm'"):
        open_export(sound.with_name("mm"))
    with pytest.raises(BadInput, match="--url: a URL here holds no password") as refusal:
        Connection.to("user:hunter2@127.0.0.1:1")
    assert "hunter2" not in str(refusal.value)
    for numbers in [(0, None, 2), (float("nan"), 1, 2), (1, 0, 2), (0.01, 1, 2), (None, None, 0.5)]:
        with pytest.raises(BadInput):
            VerifyOptions(*numbers)

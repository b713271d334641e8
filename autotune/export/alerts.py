"""Writes Prometheus alert rules for the rate and the latency that an export promises."""

import json
from collections.abc import Iterator
from typing import Any

import yaml

from autotune.export.manifest import Manifest
from autotune.model import pbtxt

WINDOW = "5m"
SUMMARY_FLAG = "--metrics-config summary_latencies=true"
# Annotations are Go templates, so the model's name reaches them as a label, never as text.
WHERE = "{{ $labels.model }} on {{ $labels.instance }}"
VALUE = '{{ $value | printf "%.1f" }}'


def alert_rules(manifest: Manifest) -> str:
    """Return a rule file for a model that Triton serves. Each replica is judged by itself."""
    rate = f"{manifest.promised_rps:g} requests/s" if manifest.promised_rps else "no confirmed rate"
    heading = [
        f"Prometheus alert rules for {manifest.name}: {rate} a replica, at {manifest.target}.",
        f"Measured on {manifest.measured_on}"
        + ("." if manifest.as_measured else ", in another backend than this export's."),
        f"The rules on percentiles need: tritonserver {SUMMARY_FLAG}",
    ]
    group = {"name": f"autotune-{manifest.name}", "rules": list(_rules(manifest))}
    comments = "".join(f"# {json.dumps(line)[1:-1]}\n" for line in heading)
    return comments + yaml.safe_dump({"groups": [group]}, sort_keys=False, width=1000)


def _rules(manifest: Manifest) -> Iterator[dict[str, Any]]:
    model = f"model={json.dumps(manifest.name)}"

    def per_second(counter: str) -> str:
        return f"sum by (job, instance, model) (rate({counter}{{{model}}}[{WINDOW}]))"

    answered = per_second("nv_inference_request_success")
    if rps := manifest.promised_rps:
        words = f"{WHERE} answers {VALUE} requests/s, over the {rps:g} that were confirmed"
        yield _rule("AutotuneRateAbovePromise", f"{answered} > {rps}", "warning", words)
    # The time that Triton counts for a stream is not the time until its last response.
    streams = pbtxt.parse(manifest.config_pbtxt or "").model_transaction_policy.decoupled
    bounds = {} if streams else manifest.target.bounds_ms
    for quantile, ms in bounds.items():
        summary = f'nv_inference_request_summary_us{{{model},quantile="{quantile:g}"}}'
        expression = f"max by (job, instance, model, quantile) ({summary}) / 1000 > {ms}"
        words = f"{WHERE} has a p{quantile * 100:g} of {VALUE} ms, over its target of {ms:g} ms"
        yield _rule(f"AutotuneP{quantile * 100:g}AboveTarget", expression, "critical", words)
    if bounds:
        ms = max(bounds.values())
        expression = f"{per_second('nv_inference_request_duration_us')} / {answered} / 1000 > {ms}"
        words = f"{WHERE} takes {VALUE} ms on average, over its target of {ms:g} ms"
        yield _rule("AutotuneMeanLatencyAboveTarget", expression, "critical", words)
    words = "No server reports {{ $labels.model }}, so its other alerts cannot fire"
    absent = f"absent(nv_inference_request_success{{{model}}})"
    yield _rule("AutotuneModelAbsent", absent, "warning", words)


def _rule(name: str, expression: str, severity: str, summary: str) -> dict[str, Any]:
    rule = {"alert": name, "expr": expression, "for": WINDOW}
    return rule | {"labels": {"severity": severity}, "annotations": {"summary": summary}}

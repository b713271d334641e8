"""Installs and runs NVIDIA's Model Analyzer and Perf Analyzer, against the embedded Triton."""

import json
import os
import subprocess
import sys
import time
import uuid
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import yaml

from autotune.serving import wheel
from autotune.serving.launched import LOOPBACK, free_ports
from autotune.serving.process import Guarded, server_environment
from autotune.serving.triton import Endpoint

MODEL_ANALYZER = "triton-model-analyzer==1.58.0"
PROTOBUF = "protobuf<7"  # it reads a field of descriptors that 7 has removed
# The last release that carries a Perf Analyzer for glibc older than 2.38.
PERF_ANALYZER = "tritonclient==2.51.0"
MODES = ("optuna", "quick", "brute")
LONGEST_S = 1200
# Quick mode can cycle for ever over configs that it has measured.
STALLED_S = 20


@dataclass(frozen=True)
class Tools:
    model_analyzer: Path
    perf_analyzer: Path
    environment: dict[str, str]


def install(folder: Path) -> Tools:
    """Model Analyzer pins an old Optuna, so it gets an environment of its own."""
    analyzer, perf = folder / "bin" / "model-analyzer", folder / "pa" / "perf_analyzer"
    if not perf.exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        pip = [folder / "bin" / "python", "-m", "pip", "--quiet"]
        subprocess.run([*pip, "install", MODEL_ANALYZER, PROTOBUF], check=True)
        subprocess.run(
            [*pip, "download", "--no-deps", "-d", perf.parent, PERF_ANALYZER], check=True
        )
        libraries = wheel.find_server().parent.with_name("nvidia_pytriton.libs")
        for name, pattern in {"libcudart.so.12": "libcudart-*", "libb64.so.0d": "libb64-*"}.items():
            (perf.parent / name).unlink(missing_ok=True)
            (perf.parent / name).symlink_to(next(libraries.glob(pattern)))
        with zipfile.ZipFile(next(perf.parent.glob("*.whl"))) as archive:
            perf.write_bytes(archive.read("tritonclient-2.51.0.data/data/bin/perf_analyzer"))
        perf.chmod(0o755)
    return Tools(analyzer, perf, os.environ | {"LD_LIBRARY_PATH": str(perf.parent)})


@contextmanager
def triton(repository: Path, scratch: Path) -> Iterator[dict[str, int]]:
    """With the flags that autotune's own server has, and the ports that Model Analyzer needs."""
    ports = dict(zip(("http", "grpc", "metrics"), free_ports(3), strict=True))
    root, identity = wheel.find_server(), f"autotune_{uuid.uuid4().hex}"
    wheel.link_backends(root, scratch / "backends")
    command = [
        str(root / "bin" / "tritonserver"),
        f"--id={identity}",
        f"--model-repository={repository}",
        f"--backend-directory={scratch / 'backends'}",
        f"--backend-config=python,shm-region-prefix-name={identity}",
        "--model-control-mode=explicit",
        "--disable-auto-complete-config",
        "--log-info=false",
        *(f"--{name}-address={LOOPBACK}" for name in ports),
        *(f"--{name}-port={port}" for name, port in ports.items()),
    ]
    with Guarded(
        command, scratch, wheel.environment(scratch) | server_environment(None), identity
    ) as server:
        address = (LOOPBACK, ports["http"])
        while Endpoint(address).metadata().get("name") != identity:
            if server.exit_code(0.05) is not None:
                raise RuntimeError("\n".join(server.output()))
        yield ports


def fastest_mode(
    tools: Tools,
    model: Path,
    work: Path,
    instances: int,
    target_ms: float,
    inputs: Path | None,
    decisive_s: float,
) -> dict:
    """Once a mode has finished, the others get as long as it took, or `decisive_s` if that is
    less: finishing later than that would not change the verdict."""
    outcomes, best, limit_s = {}, {}, float(LONGEST_S)
    for mode in MODES:
        folder = work / mode
        with triton(model.parent, folder / "server") as ports:
            settings = {
                "model_repository": str(model.parent),
                "triton_launch_mode": "remote",
                "triton_http_endpoint": f"{LOOPBACK}:{ports['http']}",
                "triton_grpc_endpoint": f"{LOOPBACK}:{ports['grpc']}",
                "triton_metrics_url": f"http://{LOOPBACK}:{ports['metrics']}/metrics",
                "client_protocol": "http",
                "dcgm_disable": True,
                "perf_analyzer_path": str(tools.perf_analyzer),
                "skip_summary_reports": True,
                "skip_detailed_reports": True,
                "run_config_search_mode": mode,
                "run_config_search_max_model_batch_size": 32,
                "run_config_search_max_instance_count": instances,
                "run_config_search_max_concurrency": 64 * instances,
                "latency_budget": round(target_ms),
                "profile_models": {model.name: {"cpu_only": True}},
            } | ({"perf_analyzer_flags": {"input-data": str(inputs)}} if inputs else {})
            (folder / "config.yaml").write_text(yaml.safe_dump(settings))
            seconds, outcomes[mode] = _profile(tools, folder, limit_s)
        if seconds:
            limit_s, best = min(seconds, decisive_s), {"mode": mode, "seconds": seconds}
            best |= _winner(folder, model.name, target_ms)
        print(f"Model Analyzer on {model.name}, {mode}: {outcomes[mode]}", file=sys.stderr)
    if not best:
        raise RuntimeError(f"No mode of Model Analyzer finished: {outcomes}")
    return best | {"modes": outcomes}


def _profile(tools: Tools, folder: Path, limit_s: float) -> tuple[float | None, str]:
    """The seconds, if it finished; and what became of it."""
    (folder / "guard").mkdir()
    command = ["env", "-C", str(folder), str(tools.model_analyzer), "profile", "-f", "config.yaml"]
    began = progressed = time.time()
    with Guarded(command, folder / "guard", tools.environment) as analyzer:
        while (code := analyzer.exit_code(1)) is None:
            now = time.time()
            if len(analyzer.processes()) > 1:  # a Perf Analyzer is running
                progressed = now
            if now - began > limit_s:
                return None, f"not finished in {limit_s:.0f} s"
            if now - progressed > STALLED_S:
                return None, f"stalled after {progressed - began:.0f} s"
        seconds = time.time() - began
        if code:
            return None, f"failed: {' '.join(analyzer.output()[-3:])}"
    return seconds, f"{seconds:.0f} s"


def _winner(folder: Path, name: str, target_ms: float) -> dict:
    newest = max(folder.glob("checkpoints/*.ckpt"), key=lambda path: int(path.stem))
    found = []
    results = json.loads(newest.read_text())["ResultManager.results"]["_results"][name]
    for run_config, measurements in results.values():
        config = run_config["_model_run_configs"][0]["_model_config_variant"]["model_config"]
        for measurement in measurements.values():
            records = measurement["_model_config_measurements"][0]["_non_gpu_data"]
            values = {tag: record["_value"] for tag, record in records}
            if values["perf_latency_p99"] <= target_ms:
                found.append(
                    {
                        "reported_rps": values["perf_throughput"],
                        "max_batch_size": config.get("maxBatchSize", 0),
                        "dynamic_batching": "dynamicBatching" in config,
                        "instance_count": config["instanceGroup"][0]["count"],
                    }
                )
    return max(found, key=lambda entry: entry["reported_rps"])

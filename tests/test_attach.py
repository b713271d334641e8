"""The real Triton, running already with a model of its user's."""

import json
import subprocess
import threading
from contextlib import contextmanager

import numpy as np
import pytest
import trustme

from autotune.errors import BadInput
from autotune.kinds.baseline import open_bench
from autotune.load.mix import Traffic
from autotune.records import MAIN, Trial
from autotune.serving import attached, guest
from tests.models import classifier, classifier_data, known_model
from tests.servers import (
    QUALITY,
    bench_for,
    eventually,
    job_for,
    measure_on,
    running_triton,
    study_in,
)
from tests.stand_ins.gateway import Gateway

pytestmark = pytest.mark.slow
TOKEN = "s3cr3t-t0ken"
ROW = {"inputs": [{"name": "INPUT", "datatype": "FP32", "shape": [1, 4], "data": [1, 2, 3, 4]}]}
BEARER = {"Authorization": "Bearer ${TRITON_TOKEN}"}


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(attached, "QUIET_S", 0)
    monkeypatch.setenv("TRITON_TOKEN", TOKEN)


@pytest.fixture(scope="module")
def users(tmp_path_factory):
    repository = tmp_path_factory.mktemp("theirs") / "models"
    known_model(repository / "m")
    with running_triton(repository, "--model-control-mode=explicit", "--load-model=m") as running:
        yield running


@pytest.fixture
def triton(users):
    """Whatever a test does, it is left ready, and with its own model as it was."""
    config = users.http.json("/v2/models/m/config")
    yield users
    assert users.loaded() == ["m"]
    assert users.http.json("/v2/models/m/config") == config
    users.http.call("/v2/health/ready")
    assert users.http.json("/v2/models/m/infer", ROW)["outputs"][0]["data"] == [1, 2, 3, 4]


@pytest.fixture
def authority(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    return authority


@pytest.fixture
def gateway(triton, authority):
    with Gateway(triton.ports["http"], TOKEN, authority.issue_cert("127.0.0.1")) as gateway:
        yield gateway
        gateway.shutdown()


@contextmanager
def traffic(triton):
    done = threading.Event()

    def send():
        while not done.wait(0.02):
            triton.http.json("/v2/models/m/infer", ROW)

    thread = threading.Thread(target=send)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def test_a_run_through_tls_leaves_its_secret_nowhere(tmp_path, cli, triton, gateway):
    known_model(tmp_path / "m", base_ms=20, max_batch_size=1)
    server = {"url": gateway.url, "headers": BEARER, "ca_file": "ca.pem"}
    server["metrics_url"] = f"http://127.0.0.1:{triton.ports['metrics']}"
    keys = {"target": {"p90_ms": 150}, "search_space": {"instance_count": 1}}
    study_in(tmp_path, server=server, **keys)
    calls = triton.http.json("/v2/models/m/stats")
    done = cli("run", "s.yaml", "--json")
    assert triton.http.json("/v2/models/m/stats") == calls
    result = json.loads(done.stdout)
    assert result["front"][0]["throughput_rps"] > 0 and result["front"][0]["host_memory_mb"] is None
    probes = [p for t in cli.json("trials", "s")["trials"] for p in t["probes"]]
    assert not any(p["errors"] for p in probes if p["proven"])
    assert not any("HTTP 4" in (p["first_error"] or "") for p in probes)
    assert result["conditions"]["hardware"]["url"] == gateway.url
    cli("export", "s", "out")
    assert 'name: "m"' in (tmp_path / "out" / "m" / "config.pbtxt").read_text()
    shown = done.stdout + done.stderr + cli("front", "s").stdout
    files = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(TOKEN.encode() in data for data in (shown.encode(), *files))


def test_a_refused_token_is_not_quoted(tmp_path, gateway, monkeypatch):
    known_model(tmp_path / "m")
    server = {"url": gateway.url, "headers": BEARER, "ca_file": "ca.pem", "backends": "python"}
    bench, baseline = bench_for(tmp_path, server=server)
    with bench.open(baseline) as session:
        gateway.token = "revoked"
        sent = session.send(Traffic(np.zeros(1), session.load.mix.payloads), None, checked=False)
        gateway.token = TOKEN
    assert sent.ledger.errors[0] == "HTTP 401: Bearer *** is not known here"
    monkeypatch.setenv("TRITON_TOKEN", "wrong-token")
    with pytest.raises(BadInput, match=r"HTTP 401: Bearer \*\*\* is not"):
        job_for(tmp_path, server=server)
    with pytest.raises(BadInput, match="CERTIFICATE_VERIFY_FAILED"):
        job_for(tmp_path, server={"url": gateway.url, "headers": BEARER})
    monkeypatch.delenv("TRITON_TOKEN")
    with pytest.raises(BadInput, match="variable TRITON_TOKEN is not set"):
        job_for(tmp_path, server=server)


def test_grpc_under_mutual_tls_carries_requests_and_a_large_model(tmp_path, authority, monkeypatch):
    for name in ("server", "client"):
        issued = authority.issue_cert("127.0.0.1")
        issued.cert_chain_pems[0].write_to_path(tmp_path / f"{name}.pem")
        issued.private_key_pem.write_to_path(tmp_path / f"{name}.key")
    flags = [
        "--model-control-mode=explicit",
        "--grpc-use-ssl=true",
        "--grpc-use-ssl-mutual=true",
        f"--grpc-root-cert={tmp_path / 'ca.pem'}",
        f"--grpc-server-cert={tmp_path / 'server.pem'}",
        f"--grpc-server-key={tmp_path / 'server.key'}",
        f"--grpc-restricted-protocol=inference,model-repository:key={TOKEN}",
    ]
    known_model(tmp_path / "m")
    (tmp_path / "m" / "1" / "weights").write_bytes(bytes(guest.MOST_HTTP_BYTES + 2**21))
    with running_triton(tmp_path / "none", *flags) as triton:
        server = {"url": triton.url, "backends": "python"}
        bench, baseline = bench_for(tmp_path, server=server)
        with pytest.raises(BadInput, match=r"server\.grpc_url: 49 MB"):
            bench.score(baseline)
        server |= {"grpc_url": f"https://127.0.0.1:{triton.ports['grpc']}", "protocol": "grpc"}
        server |= {"ca_file": "ca.pem", "cert_file": "client.pem", "key_file": "client.key"}
        server["headers"] = {"triton-grpc-protocol-key": "${TRITON_TOKEN}"}
        bench, baseline = bench_for(tmp_path, server=server, quality=QUALITY)
        assert bench.score(baseline).score == 1
        assert triton.loaded() == []


def test_it_finds_the_backends_and_new_weights_replace_the_old(tmp_path, triton):
    classifier(tmp_path / "m.onnx")
    classifier(tmp_path / "other.onnx", width=2)
    classifier_data(tmp_path / "eval.npz", rows=100)
    keys = {"variants": {"narrow": "other.onnx"}, "quality": QUALITY}
    job = job_for(tmp_path, "m.onnx", server={"url": triton.url}, **keys)
    assert job.server.site.backends == {"python"}
    assert any(
        "shows no GPU" in note.words and "server.metrics_url" in note.words for note in job.notes
    )
    triton.http.call("/v2/health/ready")

    bench, narrow = open_bench(job, tmp_path / "cache"), job.space.variants[-1]
    bench.build(MAIN, narrow, 600)
    assert bench.score(job.space.baseline).score > 0.95
    assert bench.score(job.space.by_variant[narrow].given).verdict == "fail"


def test_a_failed_load_leaves_the_server_ready(tmp_path, triton):
    known_model(tmp_path / "m", no_memory_at_instances=2)
    bench, baseline = bench_for(tmp_path, server={"url": triton.url, "backends": "python"})
    trial = measure_on(bench, Trial(trial=1, config=baseline.but(instance_count=2)), False)
    assert trial.failure == "load" and "cannot allocate the weights" in trial.reason


def test_live_traffic_is_refused_unless_allowed(tmp_path, triton, monkeypatch):
    known_model(tmp_path / "m")
    server = {"url": triton.url, "backends": "python"}
    bench, baseline = bench_for(tmp_path, server=server)
    with (
        pytest.raises(BadInput, match="live traffic, to m version 1"),
        bench.open(baseline) as session,
    ):
        triton.http.json("/v2/models/m/infer", ROW)
        session.probe(100, 10, 0, "search")
    monkeypatch.setattr(attached, "QUIET_S", 2)
    with traffic(triton):
        with pytest.raises(BadInput, match=r"server\.allow_shared"):
            job_for(tmp_path, server=server)
        job = job_for(tmp_path, server=server | {"allow_shared": True})
        assert any("other traffic" in note.words for note in job.notes)


def test_the_scratch_model_goes_when_the_command_is_killed(tmp_path, cli, triton):
    known_model(tmp_path / "m")
    study_in(tmp_path, server={"url": triton.url, "backends": "python", "allow_shared": True})
    command = cli.command("measure", "s.yaml", "--rate", 10, "--seconds", 600)
    with subprocess.Popen(command, cwd=tmp_path) as measuring:
        eventually(lambda: len(triton.loaded()) == 2)
        measuring.kill()
    eventually(lambda: len(triton.loaded()) == 1)
    eventually(lambda: len(triton.process.processes()) == 2)  # the server, and its user's model


def test_a_server_that_is_not_in_explicit_mode(tmp_path):
    known_model(tmp_path / "m")
    with (
        running_triton(tmp_path / "none") as triton,
        pytest.raises(BadInput, match="--model-control-mode=explicit"),
    ):
        job_for(tmp_path, server={"url": triton.url})
    with pytest.raises(BadInput, match="cannot be reached"):
        job_for(tmp_path, server={"url": triton.url})

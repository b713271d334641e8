"""A Triton that is installed, on the real binary; and one in Docker, whose stand-in starts it."""

import json
import os
import subprocess
from contextlib import ExitStack

import pytest

from autotune.errors import AutotuneError, BadInput
from autotune.kinds.baseline import open_bench
from autotune.model import pbtxt
from autotune.model.files import files_under
from autotune.records import MAIN
from autotune.serving import choice, launched
from autotune.serving.choice import choose_launch
from autotune.study.server import ServerSpec
from tests.models import classifier, classifier_data, known_model
from tests.servers import (
    QUALITY,
    bench_for,
    eventually,
    install_triton,
    job_for,
    nothing_left,
    running_triton,
    study_in,
)
from tests.stand_ins.docker import IMAGE, Docker
from tests.stand_ins.nvml import Device, Nvml

pytestmark = pytest.mark.slow
NATIVE = {"onnxruntime": "stand_ins/onnxruntime_backend.py", "custom": "known_model.py"}


@pytest.fixture
def triton(tmp_path):
    return install_triton(tmp_path / "triton", tensorrt=110100, **NATIVE)


@pytest.fixture
def docker(tmp_path, triton, monkeypatch):
    daemon = Docker(tmp_path / "bin", triton.parent.parent, gpus=[Device.uuid])
    monkeypatch.setenv("PATH", f"{daemon.bin}:{os.environ['PATH']}")
    yield daemon
    left = list(daemon.containers)
    daemon.close()
    assert left == []


@pytest.fixture(params=["local", "docker"])
def server(request, triton):
    if request.param == "local":
        return {"binary": str(triton), "trtexec": str(triton.with_name("trtexec"))}
    request.getfixturevalue("docker")
    return {"launch": "docker"}


def test_auto_says_which_and_why(docker, triton, tmp_path, monkeypatch):
    monkeypatch.setattr(choice, "INSTALLATION", tmp_path)
    monkeypatch.setenv("PATH", str(docker.bin))
    assert choose_launch(ServerSpec(), False) == ("docker", f"Docker has {IMAGE}")
    assert choose_launch(ServerSpec(), True)[0] == "embedded"
    assert choose_launch(ServerSpec(url="http://h:1"), True) == ("attach", "server.url is set")
    docker.images.clear()
    assert choose_launch(ServerSpec(), False) == (
        "embedded",
        "there is no tritonserver on PATH, and Docker has no nvidia/tritonserver image",
    )
    monkeypatch.setenv("PATH", str(triton.parent))
    assert choose_launch(ServerSpec(), True) == ("local", f"{triton} is installed")


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_a_backend_that_the_server_has_is_used_natively(tmp_path, server, protocol):
    classifier(tmp_path / "m.onnx", save_as_external_data=True, location="w.bin")
    classifier_data(tmp_path / "eval.npz", rows=50)
    job = job_for(tmp_path, "m.onnx", quality=QUALITY, server=server | {"protocol": protocol})
    bench, baseline = open_bench(job, tmp_path / "cache"), job.space.baseline
    assert {(v.backend, v.runtime) for v in job.space.variants} == {
        ("onnxruntime", "native"),
        ("openvino", "runner"),
    }
    artifact = bench.deployer.artifact(baseline.but(threads_per_instance=3))
    assert sorted(artifact.files) == ["1/model.onnx/model.onnx", "1/model.onnx/w.bin"]
    config = pbtxt.parse(artifact.config_pbtxt)
    assert config.backend == "onnxruntime" and artifact.requirements == ()
    assert config.parameters["intra_op_thread_count"].string_value == "3"
    with nothing_left(), bench.open(baseline.unbatched) as session:
        assert bench.scorer.alone(session).score > 0.95
        assert session.deployment.memory_mb() > 10 and session.deployment.cold_start_s > 0
    assert job.server.software["triton"] == "2.51.0"


def test_any_other_backend_is_tuned_within_its_batch_limit(tmp_path, triton, cli):
    config = known_model(tmp_path / "m", max_batch_size=4, base_ms=10) / "config.pbtxt"
    config.write_text(config.read_text().replace('"python"', '"custom"'))
    (tmp_path / "m" / "1" / "model.py").rename(tmp_path / "m" / "1" / "weights")
    space = {"max_batch_size": [4, 64], "precision": ["fp16"], "max_queue_size": [0, 500]}
    keys = {"target": {"p90_ms": 100}, "objectives": "throughput", "budget": {"minutes": 5}}
    study_in(tmp_path, search_space=space, server={"binary": str(triton)}, **keys)
    done = cli("run", "s.yaml", "--json")
    assert "server: local, since server.binary is set" in done.stderr
    assert "keeps to batches of 4" in done.stderr
    assert "serving knobs alone" in json.loads(done.stdout)["left_out"][0]["reason"]
    configs = [trial["config"] for trial in cli.json("trials", "s")["trials"]]
    assert [(c["max_batch_size"], c["max_queue_size"]) for c in configs] == [
        (4, None),
        (4, 0),
        (4, 500),
    ]
    assert (
        "no 'custom' backend"
        in cli("check", "s.yaml", "--set", "server.launch=embedded", code=2).stderr
    )


def test_a_container_is_on_loopback_and_passes_over_a_taken_port(tmp_path, docker, monkeypatch):
    known_model(tmp_path / "m")
    (tmp_path / "a,b:c").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "a,b:c"))
    bench, baseline = bench_for(tmp_path, server={"image": IMAGE, "backend_config": "python,a=b"})
    with launched.socket.create_server(("127.0.0.1", 0)) as taken:
        ports = [launched.free_ports(2), [taken.getsockname()[1], 0]]
        monkeypatch.setattr(launched, "free_ports", lambda count: ports.pop())
        with bench.open(baseline) as session:
            run = docker.runs[-1]
            assert run.publish == [f"127.0.0.1:{session.deployment.address[1]}:8000"]
            assert (run.gpus, run.pull, run.shm_size) == (None, "never", "1g")
            assert "--backend-config=python,a=b" in run.command
            assert not any(path.is_symlink() for path in (tmp_path / "a,b:c").rglob("*"))


def test_a_container_is_removed_when_the_command_is_killed(tmp_path, docker, cli):
    known_model(tmp_path / "m", hang_at_instances=1)
    study_in(tmp_path, server={"launch": "docker"})
    with subprocess.Popen(cli.command("check", "s.yaml"), cwd=tmp_path) as command:
        eventually(lambda: docker.containers and docker.runs[-1].publish)
        command.kill()
    eventually(lambda: not docker.containers)


def test_what_docker_refuses_is_told(tmp_path, docker, monkeypatch):
    known_model(tmp_path / "m", extra="instance_group { kind: KIND_GPU }")
    with pytest.raises(BadInput, match=r"server.image: .*No such image: other:1\n.*docker pull"):
        job_for(tmp_path, server={"image": "other:1"})
    Nvml(monkeypatch, tmp_path / "gpu", [Device(uuid="GPU-ff")])
    bench, baseline = bench_for(tmp_path, server={"launch": "docker"})
    with pytest.raises(AutotuneError, match=r"could not select device driver(.|\n)*Toolkit"):
        bench.score(baseline)
    assert docker.runs[-1].gpus == "device=GPU-ff"


def test_engines_are_built_by_the_servers_own_trtexec(tmp_path, server, monkeypatch):
    Nvml(monkeypatch, tmp_path / "gpu", [Device()])
    classifier(tmp_path / "m" / "3" / "model.onnx")
    (tmp_path / "m" / "labels.txt").write_text("a\n")
    space = {"backend": "tensorrt", "max_batch_size": [2, 8, 16], "cuda_graphs": True}
    job = job_for(tmp_path, server=server, search_space=space)
    assert job.space.baseline.label == "onnxruntime cuda tf32"
    assert job.server.software["tensorrt"] == "11.1.0"
    [variant] = job.space.variants
    built = job.build(tmp_path / "cache", MAIN, variant, 600)
    assert list(files_under(built.folder)) == ["3/model.plan", "labels.txt"]
    engine = json.loads((built.folder / "3" / "model.plan").read_text())
    assert engine["gpu"] == Device.uuid
    shapes = [engine["flags"][f"{bound}Shapes"] for bound in ("min", "opt", "max")]
    assert shapes == ["x:1x32", "x:8x32", "x:16x32"]
    assert not list((tmp_path / "cache").glob(".*"))


def test_a_server_reads_the_tensors_that_a_config_leaves_out(tmp_path):
    folder = known_model(tmp_path / "m")
    (folder / "config.pbtxt").write_text('parameters { key: "a" value { string_value: "1" } }')
    with pytest.raises(BadInput, match="not declared, and the server cannot find them out"):
        job_for(tmp_path)
    with (folder / "1" / "model.py").open("a") as code:
        code.write(
            "\n    @staticmethod\n    def auto_complete_config(config):\n"
            "        config.add_input(dict(name='INPUT', data_type='TYPE_FP32', dims=[4]))\n"
            "        config.add_output(dict(name='OUTPUT', data_type='TYPE_FP32', dims=[4]))\n"
            "        config.set_max_batch_size(6)\n        return config\n"
        )
    bench, baseline = bench_for(tmp_path, quality=QUALITY)
    assert (baseline.max_batch_size, bench.score(baseline).score) == (6, 1)


ADDS_BATCHING = """
    @staticmethod
    def auto_complete_config(config):
        config.set_max_batch_size(6)
        config.set_dynamic_batching()
        return config
"""


@pytest.mark.parametrize("launch", ["embedded", "docker", "attach"])
def test_a_full_config_gets_what_its_backend_adds_in_each_launch_mode(tmp_path, launch, request):
    with (known_model(tmp_path / "m", max_batch_size=0) / "1" / "model.py").open("a") as code:
        code.write(ADDS_BATCHING)
    with ExitStack() as stack:
        server = {"launch": launch}
        if launch == "docker":
            request.getfixturevalue("docker")
        if launch == "attach":
            explicit = running_triton(tmp_path / "none", "--model-control-mode=explicit")
            server = {"url": stack.enter_context(explicit).url, "backends": "python"}
            server["allow_shared"] = True
        bench, baseline = bench_for(tmp_path, quality=QUALITY, server=server)
        assert (baseline.max_batch_size, baseline.dynamic_batching) == (6, True)
        assert bench.score(baseline).score == 1


def test_an_engine_that_outgrows_the_gpu_is_built_for_smaller_batches(
    tmp_path, triton, monkeypatch
):
    Nvml(monkeypatch, tmp_path / "gpu", [Device()])
    classifier(tmp_path / "m.onnx")
    server = {"binary": str(triton), "trtexec": str(triton.with_name("trtexec"))}
    space = {"backend": "tensorrt", "max_batch_size": [8, 16, 24, 64]}
    monkeypatch.setenv("MOST_BATCH", "30")
    job = job_for(tmp_path, "m.onnx", server=server, search_space=space)
    [variant] = job.space.variants
    built = job.build(tmp_path / "cache", MAIN, variant, 600)
    engine = json.loads((built.folder / "1" / "model.plan").read_text())
    assert (built.most_batch, engine["flags"]["maxShapes"]) == (24, "x:24x32")
    assert job.space.by_variant[variant].up_to(built.most_batch).batch_sizes == [8, 16, 24]
    assert job.server.site.triton == (2, 51)


def test_a_rate_limiter_is_obeyed(tmp_path):
    known_model(tmp_path / "m", max_batch_size=0, base_ms=100)
    bench, baseline = bench_for(tmp_path)
    limiter = {"instance_group.rate_limiter": '{ resources { name: "r" count: 1 } }'}
    with bench.open(baseline.but(instance_count=4, fields=limiter)) as session:
        assert session.closed([4] * 4).ended.max() >= 0.4


def test_knobs_that_would_do_nothing_are_named(tmp_path):
    classifier(tmp_path / "m.onnx")
    space = {"provider": "tensorrt", "max_batch_size": 8, "preferred_batch_size": [[64]]}
    space |= {"backends": {"openvino": {"instance_count": 2}}, "cuda_graphs": True}
    space["config"] = {"optimization.graph.level": [1]}
    notes = " ".join(map(str, job_for(tmp_path, "m.onnx", search_space=space).notes))
    for words in ("provider", "above 8", "backends.openvino", "cuda_graphs", "graph.level"):
        assert words in notes
